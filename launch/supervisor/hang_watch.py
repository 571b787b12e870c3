"""After a fatal error, a run must show progress in its evidence files or be ended."""

import math
import time
from pathlib import Path

from .progress import Progress, output_sizes

_UNWINDING_SHARE = 0.1  # of the timeout


class HangWatch:
    """A step always counts as progress. A stage counts only after the error has unwound."""

    def __init__(self, folder: Path, timeout_seconds: float, head: Path | None = None) -> None:
        """`head` is the folder of the node that reports the run's steps, if that is another."""
        self._folder, self._head = folder, head
        self._timeout_seconds = timeout_seconds
        self._fatal_count = 0
        self._at_error: list[Progress] = []
        self._settled: tuple[list[tuple[int, int]], int] | None = None  # sizes and errors by then
        self.next_look = math.inf

    def hung(self, fatal_count: int) -> bool:
        now = time.monotonic()
        if fatal_count > self._fatal_count:
            self._fatal_count = fatal_count
            self._at_error = [Progress(self._folder, output_sizes(self._folder), time.time())]
            if self._head:  # its clock may differ, so its steps count whatever time they state
                self._at_error.append(Progress(self._head, output_sizes(self._head), came_at=0))
            if self.next_look == math.inf:
                self._settled, self.next_look = None, now + _UNWINDING_SHARE * self._timeout_seconds
        if now < self.next_look:
            return False
        self.next_look = math.inf
        if any(progress.went_on() for progress in self._at_error):
            return False
        if self._settled and self._settled[0] == self._sizes():
            return True
        if self._settled is None or self._settled[1] < fatal_count:
            self._settled = self._sizes(), fatal_count
            self.next_look = now + (1 - _UNWINDING_SHARE) * self._timeout_seconds
        return False

    def _sizes(self) -> list[tuple[int, int]]:
        return [output_sizes(folder) for folder in (self._folder, self._head) if folder]
