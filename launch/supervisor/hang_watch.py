"""After a fatal error, a run must show progress in its evidence files or be ended."""

import math
import time
from pathlib import Path

from .progress import Progress, output_sizes

_UNWINDING_SHARE = 0.1  # of the timeout


class HangWatch:
    """A step always counts as progress. A stage counts only after the error has unwound."""

    def __init__(self, folder: Path, timeout_seconds: float) -> None:
        self._folder = folder
        self._timeout_seconds = timeout_seconds
        self._fatal_count = 0
        self._at_error = Progress(folder, (0, 0), came_at=0)
        self._settled: tuple[tuple[int, int], int] | None = None  # the sizes and errors by then
        self.next_look = math.inf

    def hung(self, fatal_count: int) -> bool:
        now = time.monotonic()
        if fatal_count > self._fatal_count:
            self._fatal_count = fatal_count
            self._at_error = Progress(self._folder, output_sizes(self._folder), time.time())
            if self.next_look == math.inf:
                self._settled, self.next_look = None, now + _UNWINDING_SHARE * self._timeout_seconds
        if now < self.next_look:
            return False
        self.next_look = math.inf
        if self._at_error.went_on():
            return False
        if self._settled and self._settled[0] == output_sizes(self._folder):
            return True
        if self._settled is None or self._settled[1] < fatal_count:
            self._settled = output_sizes(self._folder), fatal_count
            self.next_look = now + (1 - _UNWINDING_SHARE) * self._timeout_seconds
        return False
