"""Decide whether a run hangs after a fatal error, or has caught it and is in a long step."""

import math
import time
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from ...results.run.events import json_lines
from ...results.store.records import EVENTS
from .progress import Progress, WorkWatch, output_sizes

_UNWINDING_SHARE = 0.1  # the share of the timeout that an error gets to unwind
_PAUSE_FACTOR = 2  # a stage may take this much longer than it ever did before
_SPINNING_FACTOR = 10  # times the timeout: by default, torch's own limit for a collective
_LAST_CHECK_SECONDS = 1  # before the run's time limit


class _Settled(NamedTuple):
    """The state of the run once its error had unwound."""

    sizes: list[tuple[int, int]]
    fatal_count: int
    work: WorkWatch


class HangWatch:
    """Watches a run for progress after a fatal error.

    A step always counts as progress, and a new stage only once the error has unwound. A run with no
    progress hangs as soon as it is idle. A steady load may be a long step or ranks that spin in
    NCCL, so it counts as a hang only much later, or at the time limit if it filled most of the run.
    """

    def __init__(
        self,
        folder: Path,
        timeout_seconds: float,
        head: Path | None = None,
        deadline: float = math.inf,
    ) -> None:
        """`head` is the folder of the node that reports the run's steps, if that is another.

        `deadline` is the run's time limit, on the monotonic clock.
        """
        self._folder, self._head = folder, head
        self._timeout_seconds = timeout_seconds
        self._started = self._stalled_since = math.inf
        self._varied_at = -math.inf
        self._last_check = deadline - _LAST_CHECK_SECONDS
        self._fatal_count = 0
        self._at_error: list[Progress] = []
        self._settled: _Settled | None = None
        self.next_check = math.inf

    def hung(self, fatal_count: int) -> bool:
        """Whether the run hangs. Call it at the start, at each error, and at `next_check`."""
        now = time.monotonic()
        self._started = min(self._started, now)
        if fatal_count > self._fatal_count:
            self._note_error(fatal_count, now)
        if now < self.next_check:
            return False
        self.next_check = math.inf
        if any(progress.went_on() for progress in self._at_error):
            return False
        settled = self._settled
        sizes = [output_sizes(folder) for folder in (self._folder, self._head) if folder]
        if settled and settled.sizes == sizes:
            if self._is_stuck(settled.work, now):
                return True
            if now + self._timeout_seconds <= self._last_check:
                self._settled = settled._replace(work=self._watch_work())
                self.next_check = now + self._timeout_seconds
            elif now < self._last_check:
                self.next_check = self._last_check
        elif settled is None or settled.fatal_count < fatal_count:
            if settled:
                self._stalled_since = now
            self._settled = _Settled(sizes, fatal_count, self._watch_work())
            self.next_check = now + (1 - _UNWINDING_SHARE) * self._timeout_seconds
        return False

    def _note_error(self, fatal_count: int, now: float) -> None:
        self._fatal_count = fatal_count
        self._at_error = [Progress(self._folder, output_sizes(self._folder), time.time())]
        if self._head:  # the head's clock may differ, so its steps count at any stated time
            self._at_error.append(Progress(self._head, output_sizes(self._head), error_at=0))
        if self.next_check == math.inf:
            self._settled, self._stalled_since = None, now
            self.next_check = now + _UNWINDING_SHARE * self._timeout_seconds

    def _watch_work(self) -> WorkWatch:
        # A pool of workers may outnumber the cores so far that none gets much of one.
        return WorkWatch(self._folder, counts_waiting=True)

    def _is_stuck(self, work: WorkWatch, now: float) -> bool:
        if work.load_varied():
            self._varied_at = now
            return False
        stalled_seconds = now - self._stalled_since
        lived_seconds = self._stalled_since - self._started
        stated = (each.get("time") for _, each in json_lines((self._head or self._folder) / EVENTS))
        times = (at for at in stated if isinstance(at, float) and math.isfinite(at))
        pause_seconds = max((later - earlier for earlier, later in pairwise(times)), default=0)
        if stalled_seconds < _PAUSE_FACTOR * min(pause_seconds, lived_seconds):
            return False
        steady_seconds = now - max(self._stalled_since, self._varied_at)
        is_spinning = steady_seconds >= _SPINNING_FACTOR * self._timeout_seconds
        is_last_check = now >= self._last_check and stalled_seconds > lived_seconds
        return is_spinning or is_last_check or work.was_idle()
