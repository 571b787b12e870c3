"""Tell from a trainer's evidence files and output whether it has progressed since an error."""

import json
import re
import time
from pathlib import Path

from ...frameworks.log_format import step_line_pattern, step_number
from ...results.store.records import EVENTS, METRICS

_MOST_BYTES_READ = 2**20
# A buffer can hold earlier lines until after the error, and release them when the trainer flushes
# and again when it exits. So only a third delivery shows that new steps are being done.
_CONVINCING_DELIVERIES = 3
_SHORTEST_STEP_SECONDS = 0.05
_IMPLAUSIBLE_AGE_SECONDS = 10**7  # such a `time` is not in Unix seconds
# The frameworks' step lines count, and so does any line that looks like one, since the times at
# which they arrive are checked too.
_STEP_LINE = re.compile(
    rb"(?im)^(?:\x1b\[[\d;]*m|\([^()\n]{0,80}\)|\[[^\[\]\n]{0,80}\]| ){0,12}(?:%s|"
    rb"(?:global[_ ])?(?:step|iter|iteration|epoch)[ :=]{1,3}(\d{1,9})\b)"
    % step_line_pattern().encode()
)


def output_sizes(folder: Path) -> tuple[int, int]:
    return _size(folder / EVENTS), _size(folder / METRICS)


class Progress:
    """The progress since one error. `sizes` are the `output_sizes` at the time of the error."""

    def __init__(self, folder: Path, sizes: tuple[int, int], error_at: float) -> None:
        self._folder = folder
        self._events_bytes, self._metrics_bytes = sizes
        self._error_at = error_at
        self._delivered = time.monotonic()
        self._highest_step = -1
        self.printed_steps = 0  # lines that came together count once

    def note_output(self, lines: bytes) -> None:
        if not (numbers := list(map(step_number, _STEP_LINE.finditer(lines)))):
            return
        highest = max(self._highest_step + 1 if number is None else number for number in numbers)
        apart = time.monotonic() - self._delivered >= _SHORTEST_STEP_SECONDS
        if apart and highest > self._highest_step:
            self.printed_steps += 1
            self._delivered = time.monotonic()
        self._highest_step = max(highest, self._highest_step)

    def went_on(self) -> bool:
        events_bytes, metrics_bytes = output_sizes(self._folder)
        if self.printed_steps >= _CONVINCING_DELIVERIES or metrics_bytes > self._metrics_bytes:
            return True
        if events_bytes <= self._events_bytes:
            return False
        try:
            with (self._folder / EVENTS).open("rb") as events:
                events.seek(max(self._events_bytes, events_bytes - _MOST_BYTES_READ))
                lines = events.read(_MOST_BYTES_READ).splitlines()
        except OSError:
            return False
        return any(self._is_later_step(line) for line in lines if b'"step"' in line)

    def _is_later_step(self, line: bytes) -> bool:
        """Whether an event is a step after the error. Earlier ones may be written only at exit."""
        try:
            event = json.loads(line)
            age = self._error_at - event.get("time", self._error_at)
            return "step" in event and not _SHORTEST_STEP_SECONDS < age < _IMPLAUSIBLE_AGE_SECONDS
        except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
            return False


def _size(path: Path) -> int:
    try:
        return path.stat().st_size  # 0 for a pipe, which is thus never opened
    except OSError:
        return 0
