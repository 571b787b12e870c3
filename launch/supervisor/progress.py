"""Whether a trainer has done a step since some moment, by its evidence files."""

from pathlib import Path
from typing import NamedTuple

from ...results.store.records import EVENTS, METRICS

_MOST_BYTES_READ = 2**20


class Progress(NamedTuple):
    """How much a run had written at one moment."""

    folder: Path
    events_bytes: int
    metrics_bytes: int

    @classmethod
    def now(cls, folder: Path) -> "Progress":
        return cls(folder, _size(folder / EVENTS), _size(folder / METRICS))

    def a_step_has_followed(self) -> bool:
        now = Progress.now(self.folder)
        if now.metrics_bytes > self.metrics_bytes:
            return True
        if now.events_bytes <= self.events_bytes:
            return False
        try:
            with (self.folder / EVENTS).open("rb") as events:
                events.seek(max(self.events_bytes, now.events_bytes - _MOST_BYTES_READ))
                return b'"step"' in events.read(_MOST_BYTES_READ)
        except OSError:
            return False


def _size(path: Path) -> int:
    try:
        return path.stat().st_size  # 0 for a pipe, which is thus never opened
    except OSError:
        return 0
