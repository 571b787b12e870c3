"""After a fatal error, a run must show progress in its evidence files or be ended."""

import math
import time
from pathlib import Path

from ...results.store.records import EVENTS, METRICS

_UNWINDING_SHARE = 0.1  # of the timeout
_MOST_BYTES_READ = 2**20


class HangWatch:
    """A step always counts as progress. A stage counts only after the error has unwound."""

    def __init__(self, folder: Path, timeout_seconds: float) -> None:
        self._events, self._metrics = folder / EVENTS, folder / METRICS
        self._timeout_seconds = timeout_seconds
        self._fatal_count = 0
        self._sizes_at_error = (0, 0)
        self._settled: tuple[tuple[int, int], int] | None = None  # sizes, and the errors by then
        self.next_look = math.inf

    def hung(self, fatal_count: int) -> bool:
        now = time.monotonic()
        if fatal_count > self._fatal_count:
            self._fatal_count, self._sizes_at_error = fatal_count, self._sizes()
            if self.next_look == math.inf:
                self._settled, self.next_look = None, now + _UNWINDING_SHARE * self._timeout_seconds
        if now < self.next_look:
            return False
        self.next_look = math.inf
        if self._did_a_step_since_the_error():
            return False
        if self._settled and self._settled[0] == self._sizes():
            return True
        if self._settled is None or self._settled[1] < fatal_count:
            self._settled = self._sizes(), fatal_count
            self.next_look = now + (1 - _UNWINDING_SHARE) * self._timeout_seconds
        return False

    def _did_a_step_since_the_error(self) -> bool:
        events_bytes, metrics_bytes = self._sizes_at_error
        if _size(self._metrics) > metrics_bytes:
            return True
        if _size(self._events) <= events_bytes:
            return False
        with self._events.open("rb") as events:
            events.seek(events_bytes)
            return b'"step"' in events.read(_MOST_BYTES_READ)

    def _sizes(self) -> tuple[int, int]:
        return _size(self._events), _size(self._metrics)


def _size(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0
