"""Decide how long to wait for what a script leaves behind: its trainer, but not its servers."""

import math
import time
from collections.abc import Callable
from pathlib import Path

from ..signs_of_work import WorkWatch
from .kinds import WORKING_KINDS, Kind, is_ray_actor, kind_of, program_name
from .program import Program, seconds_since_boot
from .programs import Programs
from .verdict import ended_trainers

# How long the job may show no work before a program is ended.
UNKNOWN_SECONDS = 600  # one that may be the job itself
COMPANION_SECONDS = 30  # one that ran beside a trainer that has ended
SERVER_SECONDS = 10  # the same, if it began before that trainer and holds no GPU
_SLEEPS_OF_A_LOOP = 3  # a shell that only waited for the trainer goes on sooner
_WINDOW_SECONDS = 2
_BUSY_CORE_SHARE = 0.05
_BUSY_COMPANION_SHARE = 0.3  # a monitor that calls nvidia-smi takes less


class Leftovers:
    """Follows the job from the exit of its script."""

    def __init__(self, programs: Programs, folder: Path, progress: Callable[[], object]) -> None:
        """`progress` gives another value after each step that the job reports or prints."""
        self._programs, self._folder, self._progress = programs, folder, progress
        self._worked_at = seconds_since_boot()
        self._start_window()

    def awaited(self) -> list[Program]:
        self._look_for_work()
        now = seconds_since_boot()
        return [
            program
            for program in self._programs.live
            if now - max(self._worked_at, program.started) < self._patience_seconds(program)
        ]

    def cut_short(self) -> list[Program]:
        """Those that may be the job, if they were ended now."""
        return [p for p in self._programs.live if self._patience_seconds(p) >= UNKNOWN_SECONDS]

    def _patience_seconds(self, program: Program) -> float:
        above = program.parent
        if above and program.is_part and above.ended is None:
            return 0  # it shares the lot of its parent
        if above and _is_left_by_a_trainer(program):
            return COMPANION_SECONDS if above.ended_well else 0  # its ranks may spin for ever
        if program.kind is Kind.VERL:
            return math.inf
        if program.kind is Kind.RAY and self._programs.queued_ray_jobs:
            return UNKNOWN_SECONDS
        is_script = program.kind is Kind.SHELL and (program.is_orphan or program.is_ray_job)
        if not is_script and program.kind not in WORKING_KINDS:
            return 0
        if not (trainers := self._trainers_beside(program)):
            return math.inf if program.kind is Kind.REMOTE else UNKNOWN_SECONDS
        if is_script:
            return self._patience_with_a_shell(program, max(each.last_seen for each in trainers))
        began_first = any(program.start_ticks < each.start_ticks for each in trainers)
        return SERVER_SECONDS if began_first and not program.is_trainer else COMPANION_SECONDS

    def _patience_with_a_shell(self, shell: Program, trainer_seen: float) -> float:
        """It may be a loop that logs the GPUs' use, or hold the next trainer back."""
        programs = (*self._programs.ended, *self._programs.live)
        sleeps = [p for p in programs if program_name(p.words) == "sleep" and _root(p) is shell]
        if sum(sleep.started > trainer_seen for sleep in sleeps) >= _SLEEPS_OF_A_LOOP:
            return 0
        is_asleep = any(sleep.ended is None for sleep in sleeps)
        return UNKNOWN_SECONDS if is_asleep else SERVER_SECONDS

    def _trainers_beside(self, program: Program) -> list[Program]:
        """The trainers that ended after it began. If there are none, it is the job's next part."""
        root = _root(program)
        if root.kind is Kind.SHELL and root.is_trainer:
            return []
        programs = [*self._programs.ended, *self._programs.live]
        trainers = ended_trainers(programs)
        if not any(each.is_trainer for each in programs):  # it may have failed as it started
            trainers = [p for p in self._programs.ended if p.kind in WORKING_KINDS and p.exit_code]
        return [trainer for trainer in trainers if root.started < trainer.last_seen]

    def _start_window(self) -> None:
        self._window, self._window_at = WorkWatch(self._folder), time.monotonic()
        self._progress_before = self._progress()

    def _look_for_work(self) -> None:
        if time.monotonic() - self._window_at < _WINDOW_SECONDS:
            return
        very_busy = self._window.busy_processes(_BUSY_COMPANION_SHARE)
        busy = self._window.busy_processes(_BUSY_CORE_SHARE)
        computed = any(self._is_work(pid, pid in very_busy) for pid in busy)
        if computed or self._window.memory_moved() or self._progress() != self._progress_before:
            self._worked_at = seconds_since_boot()
        self._start_window()

    def _is_work(self, pid: int, is_very_busy: bool) -> bool:
        """A server's CPU time tells nothing, as some engines spin while they wait."""
        if (owner := self._programs.owner_of(pid)) is None:
            return False
        words = self._programs.words_of(pid)
        if owner.kind not in WORKING_KINDS or kind_of(words) not in WORKING_KINDS:
            return is_ray_actor(words)
        if owner.parent and _is_left_by_a_trainer(owner) and not owner.parent.ended_well:
            return False
        return is_very_busy or owner.is_trainer or not self._trainers_beside(owner)


def _root(program: Program) -> Program:
    """The outermost shell that it runs in, short of one that has also run a trainer."""
    shell = program.parent
    is_inside = shell and shell.kind is Kind.SHELL and shell.ended is None and not shell.is_trainer
    return _root(shell) if shell and is_inside else program


def _is_left_by_a_trainer(program: Program) -> bool:
    above = program.parent
    return bool(above and above.kind in WORKING_KINDS and above.is_trainer and above.ended)
