"""Follow a job's programs on a thread, as reading one that is stuck in the driver can block."""

import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from pathlib import Path

from ....monitors.process_tree import is_running
from ....results.store.records import JobEnding, TrainerFailure
from ..relayed_log import RelayedLog
from .error_output import OutputFile
from .kinds import WORKING_KINDS, Kind
from .leftovers import Leftovers
from .program import Program
from .programs import Programs
from .trainers import trainers_ending

MOST_NAMED = 20
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 1.0
_CALM_PAUSE_SECONDS = 10  # while every trainer will report its own end
_PAUSE_GROWTH = 1.2  # a script starts most of its programs soon after the one before
_LAST_POLL_SECONDS = 60


class JobFollower:
    """Polls the job's programs. The watcher feeds it GPU pids and exits, and reads `awaited`."""

    def __init__(
        self,
        folder: Path,
        log: RelayedLog,
        on_host: bool,
        own_pids: Callable[[], Collection[int]],
        on_change: Callable[[], object],
    ) -> None:
        self._folder, self._log, self._own_pids, self._on_change = folder, log, own_pids, on_change
        self._programs = Programs(log, on_host)
        self.reports_path = self._programs.reports.path
        self._leftovers: Leftovers | None = None
        self._gpu_pids: deque[Collection[int]] = deque()
        self._exit_codes: deque[dict[int, int]] = deque()
        self._script_has_exited = self._closing = False
        self._found_none_to_await = False  # at the latest poll
        self._wake = threading.Event()
        self.awaited: list[Program] | None = None  # None until a poll after the script's exit
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()

    def note_gpu_pids(self, pids: Collection[int]) -> None:
        self._gpu_pids.append(pids)
        self._wake.set()

    def note_exits(self, exit_codes: dict[int, int], includes_script: bool) -> None:
        self._exit_codes.append(exit_codes)
        self._script_has_exited |= includes_script
        self._wake.set()

    def close(self, exit_code: int | None) -> tuple[JobEnding, list[str]]:
        """Return how the job ended, and the names of running programs that may be the job.

        `exit_code` is the script's.
        """
        was_lost, self._closing = not self._thread.is_alive(), True
        self._wake.set()
        self._thread.join(_LAST_POLL_SECONDS)
        if was_lost or self._thread.is_alive():
            detail = "The job's programs could not be followed, so its end is not known."
            return JobEnding(trainer_failure=TrainerFailure(exit_code=None, detail=detail)), []
        live = sorted(self._programs.live, key=lambda program: program.started)
        ending, error = trainers_ending([*self._programs.ended, *live])
        if error and exit_code == 0:  # log it again, or steps printed after it would clear it
            self._log.closing_lines = b"[rlvram: the trainer ended with this error:]\n" + error
        named = (p for p in live if p.is_orphan or p.kind not in (Kind.SHELL, Kind.TOOL))
        ending["leftovers"] = [program.name for program in named][:MOST_NAMED]
        return ending, [p.name for p in self._leftovers.cut_short()] if self._leftovers else []

    @property
    def added_error_at(self) -> float | None:
        return self._programs.added_error_at

    def _follow(self) -> None:
        pause, is_last = _FIRST_PAUSE_SECONDS, False
        while not is_last:
            self._sleep(pause)
            self._wake.clear()
            is_last = self._closing
            changed = self._poll()
            pause = _FIRST_PAUSE_SECONDS if changed else pause * _PAUSE_GROWTH
            live = self._programs.live
            watched = {p.is_watched for p in live if p.is_trainer and p.kind is not Kind.SHELL}
            follows_a_file = any(isinstance(program.output, OutputFile) for program in live)
            is_calm = watched == {True} and not follows_a_file and not self._leftovers
            pause = min(pause, _CALM_PAUSE_SECONDS if is_calm else _LONGEST_PAUSE_SECONDS)

    def _sleep(self, seconds: float) -> None:
        """Sleep until the next poll is due, or until a trainer ends."""
        trainers = (p for p in self._programs.live if p.is_trainer and not p.is_part)
        pids = [trainer.pid for trainer in trainers if trainer.kind in WORKING_KINDS]
        # Only the order of their ends tells a server from a trainer that was killed.
        step = _FIRST_PAUSE_SECONDS if len(pids) > 1 else _LONGEST_PAUSE_SECONDS
        due = time.monotonic() + seconds
        while not self._wake.wait(min(step, due - time.monotonic())):
            if time.monotonic() >= due or not all(map(is_running, pids)):
                return

    def _poll(self) -> bool:
        has_exited = self._script_has_exited  # read first, so that we see all that it started
        on_gpus = {pid for _ in range(len(self._gpu_pids)) for pid in self._gpu_pids.popleft()}
        exit_codes: dict[int, int] = {}
        while self._exit_codes:
            exit_codes |= self._exit_codes.popleft()
        changed = self._programs.update(self._own_pids(), on_gpus, exit_codes)
        if has_exited and (self._leftovers or self._programs.live):
            self._leftovers = self._leftovers or Leftovers(self._programs, self._folder, self._log)
            awaited = self._leftovers.awaited()
            if awaited or self._found_none_to_await:  # one poll can miss a daemon that is forking
                self.awaited = awaited
                self._on_change()
            self._found_none_to_await = not awaited
            changed |= self.awaited != awaited
        return changed
