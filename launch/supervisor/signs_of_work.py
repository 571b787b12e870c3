"""Tell a trainer that is at work from one that only waits, while it reports no progress."""

import csv
import math
import os
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from ...monitors.process_tree import ProcessTree
from ...monitors.trace.format import TRACE_FILE

_BUSY_CORE_SHARE = 0.2  # of one process; an idle Ray daemon and our sampler take less
_MOVED_MIB = 16  # an idle GPU's reading drifts by less
_MOVED_PERCENT = 10


class WorkWatch:
    """What the run's processes and devices have done since this was made."""

    def __init__(self, folder: Path) -> None:
        self._trace = folder / TRACE_FILE
        self._trace_bytes = self._trace_size()
        self._started, self._cpu_seconds = time.monotonic(), _cpu_seconds()

    def load_varied(self) -> bool:
        """Whether a device's memory or utilisation moved, as it does not in a wait."""
        return any(
            max(values) - min(values) >= least
            for quantity, least in (("used_mib", _MOVED_MIB), ("percent", _MOVED_PERCENT))
            for values in self._readings(quantity)
        )

    def was_idle(self) -> bool:
        if 0 < self._trace_bytes == self._trace_size():
            return False  # no sample has come since, so it is not known
        least_seconds = _BUSY_CORE_SHARE * (time.monotonic() - self._started)
        spent = (now - self._cpu_seconds.get(pid, 0) for pid, now in _cpu_seconds().items())
        on_a_gpu = any(max(percents) > 0 for percents in self._readings("percent"))
        return not on_a_gpu and all(seconds <= least_seconds for seconds in spent)

    def _trace_size(self) -> int:
        return self._trace.stat().st_size if self._trace.is_file() else 0

    def _readings(self, quantity: str) -> list[set[float]]:
        """Each device's values in the column that ends so. `parse_trace` would import numpy."""
        found: dict[str, set[float]] = defaultdict(set)
        with suppress(OSError, ValueError, csv.Error), self._trace.open() as file:
            columns = file.readline().strip().split(",")
            file.seek(max(file.tell(), self._trace_bytes))
            for row in csv.reader(line for line in file if line.endswith("\n")):
                for column, cell in zip(columns, row, strict=False):
                    is_wanted = len(row) == len(columns) and column.endswith(quantity)
                    if is_wanted and math.isfinite(value := float(cell)):
                        found[column].add(value)
        return list(found.values())


def _cpu_seconds() -> dict[int, float]:
    """Of each process of the run, with its children that have ended."""
    import psutil  # most runs never need it

    seconds = {}
    for pid in ProcessTree(os.getpid()).members():
        with suppress(psutil.Error):
            spent = psutil.Process(pid).cpu_times()
            seconds[pid] = spent.user + spent.system + spent.children_user + spent.children_system
    return seconds
