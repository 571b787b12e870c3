"""Decide how long to wait for what a script leaves behind: its trainer, but not its servers."""

import math
import time
from collections.abc import Callable
from pathlib import Path

from ..signs_of_work import WorkWatch
from .kinds import WORKING_KINDS, Kind, is_ray_actor, kind_of
from .program import Program
from .programs import Programs
from .verdict import ended_trainers

# How long the job may show no work before a program is ended.
UNKNOWN_SECONDS = 600  # one that may be the job itself
GPU_SERVER_SECONDS = 30  # one that holds a GPU, and ran beside a trainer that has ended
SERVER_SECONDS = 5  # one that only ran beside such a trainer
_WINDOW_SECONDS = 2
_BUSY_CORE_SHARE = 0.05


class Leftovers:
    """Follows the job from the exit of its script."""

    def __init__(self, programs: Programs, folder: Path, progress: Callable[[], object]) -> None:
        """`progress` gives another value after each step that the job reports or prints."""
        self._programs, self._folder, self._progress = programs, folder, progress
        self._worked_at = self._window_at = time.monotonic()
        self._window, self._progress_before = WorkWatch(folder), progress()

    def awaited(self) -> list[Program]:
        self._look_for_work()
        quiet_seconds = time.monotonic() - self._worked_at
        return [p for p in self._programs.live if quiet_seconds < self._patience_seconds(p)]

    def cut_short(self) -> list[Program]:
        """Those that may be the job, if they were ended now."""
        return [p for p in self._programs.live if self._patience_seconds(p) >= UNKNOWN_SECONDS]

    def _patience_seconds(self, program: Program) -> float:
        if program.is_part and program.parent and program.parent.ended is None:
            return 0  # it shares the lot of its parent
        if program.kind is Kind.VERL:
            return math.inf
        if program.kind is Kind.RAY and self._programs.queued_ray_jobs:
            return UNKNOWN_SECONDS
        is_script = program.kind is Kind.SHELL and program.is_orphan
        if not (is_script or program.kind in WORKING_KINDS) or _lost_its_trainer(program):
            return 0
        if not self._ran_beside_a_trainer(program):
            return math.inf if program.kind is Kind.REMOTE else UNKNOWN_SECONDS
        if is_script:  # a loop that logs the GPUs' use; its programs are judged themselves
            return 0
        return GPU_SERVER_SECONDS if program.is_trainer else SERVER_SECONDS

    def _ran_beside_a_trainer(self, program: Program) -> bool:
        """A server is started before its trainer ends. What comes later is the job's next part."""
        while (shell := program.parent) and shell.kind is Kind.SHELL and shell.ended is None:
            if shell.is_trainer:
                break
            program = shell
        if program.kind is Kind.SHELL and program.is_trainer:
            return False
        ended = self._programs.ended
        # A trainer that fails as it starts is never seen on a GPU.
        failed = [p for p in ended if p.kind in WORKING_KINDS and p.exit_code]
        trainers = ended_trainers([*ended, *self._programs.live])
        return any(program.started < each.last_seen for each in (*trainers, *failed))

    def _look_for_work(self) -> None:
        now = time.monotonic()
        if now - self._window_at < _WINDOW_SECONDS:
            return
        busy = filter(self._is_work, self._window.busy_processes(core_share=_BUSY_CORE_SHARE))
        progress = self._progress()
        if any(busy) or self._window.memory_moved() or progress != self._progress_before:
            self._worked_at = now
        self._window, self._window_at, self._progress_before = (
            WorkWatch(self._folder),
            now,
            progress,
        )

    def _is_work(self, pid: int) -> bool:
        if (owner := self._programs.owner_of(pid)) is None or _lost_its_trainer(owner):
            return False
        words = self._programs.words_of(pid)
        # A server's CPU time tells nothing, as some engines spin while they wait.
        is_own_work = owner.kind in WORKING_KINDS and kind_of(words) in WORKING_KINDS
        return is_own_work or is_ray_actor(words)


def _lost_its_trainer(program: Program) -> bool:
    """The ranks of a trainer that failed may spin for ever."""
    left_by = program.parent
    if left_by is None or left_by.kind is Kind.SHELL or left_by.ended is None:
        return False
    return left_by.is_trainer and not left_by.ended_well
