"""Decide how long to wait for what a script leaves running: for its trainer, not its servers."""

import math
from pathlib import Path

from ....monitors.process_tree import seconds_since_boot
from ..progress import WorkWatch, output_sizes
from ..relayed_log import RelayedLog
from .kinds import WORKING_KINDS, Kind, is_ray_actor, kind_of, program_name
from .program import Program
from .programs import Programs
from .trainers import ended_trainers

# How long the job may show no work before a leftover program is ended.
UNKNOWN_SECONDS = 600  # for a program that may be the job itself
COMPANION_SECONDS = 30  # for one that ran beside a trainer that has ended
SERVER_SECONDS = 10  # for a companion that began before that trainer and holds no GPU
_SLEEPS_OF_A_LOOP = 3  # a shell that only waits for the trainer sleeps less often after its end
_WINDOW_SECONDS = 2
_BUSY_CORE_SHARE = 0.05
_BUSY_COMPANION_SHARE = 0.3  # a monitor that calls nvidia-smi takes less


class Leftovers:
    """Follows the programs that are still running after the job's script has exited."""

    def __init__(self, programs: Programs, folder: Path, log: RelayedLog) -> None:
        self._programs, self._folder, self._printed = programs, folder, log.count_printed_steps()
        self._worked_at = self._window_at = seconds_since_boot()
        self._window, self._progress_before = WorkWatch(folder), self._progress()

    def awaited(self) -> list[Program]:
        """The programs that are still worth waiting for."""
        self._look_for_work()
        now = seconds_since_boot()
        return [
            program
            for program in self._programs.live
            if now - max(self._worked_at, program.started) < self._wait_seconds(program)
        ]

    def cut_short(self) -> list[Program]:
        """The running programs that may be the job itself, which ending now would cut short."""
        return [p for p in self._programs.live if self._wait_seconds(p) >= UNKNOWN_SECONDS]

    def _wait_seconds(self, program: Program) -> float:
        """How long the job may show no work before this program is no longer waited for."""
        parent = program.parent
        if parent and program.is_part and parent.ended is None:
            return 0  # its parent is waited for instead
        if parent and _is_left_by_a_trainer(program):
            return COMPANION_SECONDS if parent.ended_well else 0  # failed ranks spin for ever
        if program.kind is Kind.KNOWN_TRAINER:
            return math.inf
        if program.kind is Kind.RAY and self._programs.queued_ray_jobs:
            return UNKNOWN_SECONDS
        is_script = program.kind is Kind.SHELL and (program.is_orphan or program.is_ray_job)
        if not is_script and program.kind not in WORKING_KINDS:
            return 0
        if not (trainers := self._trainers_beside(program)):
            return math.inf if program.kind is Kind.REMOTE else UNKNOWN_SECONDS
        if is_script:  # it may be a loop that logs GPU use, or about to start another trainer
            below = (p for p in self._programs.ended + self._programs.live if _root(p) is program)
            sleeps = [p for p in below if program_name(p.words) == "sleep"]
            trainer_seen = max(each.last_seen for each in trainers)
            if sum(sleep.started > trainer_seen for sleep in sleeps) >= _SLEEPS_OF_A_LOOP:
                return 0
            return UNKNOWN_SECONDS if any(p.ended is None for p in sleeps) else SERVER_SECONDS
        began_first = any(program.start_ticks < each.start_ticks for each in trainers)
        return SERVER_SECONDS if began_first and not program.is_trainer else COMPANION_SECONDS

    def _trainers_beside(self, program: Program) -> list[Program]:
        """The trainers that ended after the program began. With none, it is the job's next part."""
        root = _root(program)
        if root.kind is Kind.SHELL and root.is_trainer:
            return []
        programs = [*self._programs.ended, *self._programs.live]
        trainers = ended_trainers(programs)
        if not any(each.is_trainer for each in programs):  # it may have failed as it started
            trainers = [p for p in self._programs.ended if p.kind in WORKING_KINDS and p.exit_code]
        return [trainer for trainer in trainers if root.began_before(trainer.last_seen)]

    def _progress(self) -> object:
        """A value that changes with each step that the job reports or prints."""
        return output_sizes(self._folder), self._printed.printed_steps

    def _look_for_work(self) -> None:
        if seconds_since_boot() - self._window_at < _WINDOW_SECONDS:
            return
        shares, progress = self._window.core_shares(), self._progress()
        computed = any(self._is_work(pid, share) for pid, share in shares.items())
        if computed or self._window.memory_moved() or progress != self._progress_before:
            self._worked_at = seconds_since_boot()
        self._window.restart()
        self._window_at, self._progress_before = seconds_since_boot(), progress

    def _is_work(self, pid: int, core_share: float) -> bool:
        """Whether a process's CPU time is the job's work. A server's is not: some spin idly."""
        if core_share <= _BUSY_CORE_SHARE or (owner := self._programs.owner_of(pid)) is None:
            return False
        words = self._programs.words_of(pid)
        if owner.kind not in WORKING_KINDS or kind_of(words) not in WORKING_KINDS:
            return is_ray_actor(words)
        if owner.parent and _is_left_by_a_trainer(owner) and not owner.parent.ended_well:
            return False
        is_very_busy = core_share > _BUSY_COMPANION_SHARE
        return is_very_busy or owner.is_trainer or not self._trainers_beside(owner)


def _root(program: Program) -> Program:
    """The outermost shell around a program, stopping below any shell that has run a trainer."""
    shell = program.parent
    is_inside = shell and shell.kind is Kind.SHELL and shell.ended is None and not shell.is_trainer
    return _root(shell) if shell and is_inside else program


def _is_left_by_a_trainer(program: Program) -> bool:
    parent = program.parent
    return bool(parent and parent.kind in WORKING_KINDS and parent.is_trainer and parent.ended)
