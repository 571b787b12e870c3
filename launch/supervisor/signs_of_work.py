"""Tell a trainer that is at work from one that only waits, while it reports no progress."""

import csv
import math
import os
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ...monitors.process_tree import ProcessTree
from ...monitors.trace.format import TRACE_FILE

_BUSY_CORE_SHARE = 0.2  # of one process; an idle Ray daemon and our sampler take less
_MOVED_MIB = 16  # an idle GPU's reading drifts by less
_MOVED_PERCENT = 10
_BUSY_WRITTEN_BYTES = 2**20


class _Effort(NamedTuple):
    cpu_seconds: float = 0
    written_bytes: int = 0
    waits_for_disk: bool = False


class WorkWatch:
    """What the run's processes and devices have done since this was made."""

    def __init__(self, folder: Path) -> None:
        self._trace = folder / TRACE_FILE
        self._trace_bytes = self._trace_size()
        self._started, self._efforts = time.monotonic(), _efforts()

    def memory_moved(self) -> bool:
        return any(max(mib) - min(mib) >= _MOVED_MIB for mib in self._readings("used_mib"))

    def load_varied(self) -> bool:
        """Whether a device's memory or utilisation moved, as they do not in a wait."""
        spreads = (max(percents) - min(percents) for percents in self._readings("percent"))
        return self.memory_moved() or any(spread >= _MOVED_PERCENT for spread in spreads)

    def was_idle(self) -> bool:
        if 0 < self._trace_bytes == self._trace_size():
            return False  # no sample has come since, so it is not known
        on_a_gpu = any(max(percents) > 0 for percents in self._readings("percent"))
        return not on_a_gpu and not self.busy_processes()

    def busy_processes(self, core_share: float = _BUSY_CORE_SHARE) -> set[int]:
        """Those that used over this share of a core, wrote much, or wait for a disk now."""
        least_seconds = core_share * (time.monotonic() - self._started)
        busy = set()
        for pid, now in _efforts().items():
            before = self._efforts.get(pid, _Effort())
            computed = now.cpu_seconds - before.cpu_seconds > least_seconds
            wrote = now.written_bytes - before.written_bytes >= _BUSY_WRITTEN_BYTES
            if computed or wrote or now.waits_for_disk:
                busy.add(pid)
        return busy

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


def _efforts() -> dict[int, _Effort]:
    """Of each process of the run, with its children that have ended."""
    import psutil  # most runs never need it

    efforts = {}
    for pid in ProcessTree(os.getpid()).members():
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            spent = process.cpu_times()
            efforts[pid] = _Effort(
                cpu_seconds=spent.user + spent.system + spent.children_user + spent.children_system,
                waits_for_disk=process.status() == psutil.STATUS_DISK_SLEEP,
            )
            # Last, since a setuid process does not show this.
            efforts[pid] = efforts[pid]._replace(written_bytes=process.io_counters().write_chars)
    return efforts
