"""Tell whether a trainer still works: by its steps, or else by its processes and devices."""

import csv
import json
import math
import os
import re
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ...frameworks.log_format import step_line_pattern, step_number
from ...monitors.process_tree import ProcessTree, read_kernel_file
from ...monitors.trace.format import TRACE_FILE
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
_BUSY_CORE_SHARE = 0.2  # an idle Ray daemon, or our sampler, uses less of a core
_MOVED_MIB = 16  # an idle GPU's reading drifts by less
_MOVED_PERCENT = 10
_BUSY_WRITTEN_BYTES = 2**20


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


class _Effort(NamedTuple):
    cpu_seconds: float = 0
    waited_seconds: float = 0  # for a core
    written_bytes: int = 0
    waits_for_disk: bool = False


class WorkWatch:
    """Tracks what the run's processes and devices do from the moment that it is created."""

    def __init__(self, folder: Path, counts_waiting: bool = False) -> None:
        """With `counts_waiting`, time spent waiting for a core counts as time on one."""
        self._counts_waiting = counts_waiting
        self._trace = folder / TRACE_FILE
        self._trace_bytes = _size(self._trace)
        self._started, self._efforts = self._latest = time.monotonic(), _efforts(counts_waiting)

    def memory_moved(self) -> bool:
        return any(max(mib) - min(mib) >= _MOVED_MIB for mib in self._readings("used_mib"))

    def load_varied(self) -> bool:
        """Whether a device's memory or utilisation changed. Neither does during a wait."""
        spreads = (max(percents) - min(percents) for percents in self._readings("percent"))
        return self.memory_moved() or any(spread >= _MOVED_PERCENT for spread in spreads)

    def was_idle(self) -> bool:
        if 0 < self._trace_bytes == _size(self._trace):
            return False  # no sample has been written since, so it is not known
        on_a_gpu = any(max(percents) > 0 for percents in self._readings("percent"))
        return not on_a_gpu and max(self.core_shares().values(), default=0) <= _BUSY_CORE_SHARE

    def core_shares(self) -> dict[int, float]:
        """The share of a core that each process used. Much disk work counts as infinite."""
        self._latest = time.monotonic(), _efforts(self._counts_waiting)
        elapsed_seconds, shares = max(self._latest[0] - self._started, 1e-9), {}
        for pid, now in self._latest[1].items():
            before = self._efforts.get(pid, _Effort())
            waited_seconds = max(0, now.waited_seconds - before.waited_seconds)  # threads may end
            shares[pid] = (now.cpu_seconds - before.cpu_seconds + waited_seconds) / elapsed_seconds
            wrote = now.written_bytes - before.written_bytes >= _BUSY_WRITTEN_BYTES
            if wrote or now.waits_for_disk:
                shares[pid] = math.inf
        return shares

    def restart(self) -> None:
        """Begin a new period at the last call of `core_shares`."""
        self._trace_bytes = _size(self._trace)
        self._started, self._efforts = self._latest

    def _readings(self, quantity: str) -> list[set[float]]:
        """Each device's new values of one quantity. `parse_trace` would import numpy."""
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


def _efforts(counts_waiting: bool) -> dict[int, _Effort]:
    """The work of each of the run's processes so far, including that of its ended children."""
    import psutil  # most runs never need it

    efforts = {}
    for pid in ProcessTree(os.getpid()).members():
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            spent = process.cpu_times()
            efforts[pid] = _Effort(
                cpu_seconds=spent.user + spent.system + spent.children_user + spent.children_system,
                waited_seconds=_waited_seconds(pid) if counts_waiting else 0,
                waits_for_disk=process.status() == psutil.STATUS_DISK_SLEEP,
            )
            # This is read last, because a setuid process refuses it.
            efforts[pid] = efforts[pid]._replace(written_bytes=process.io_counters().write_chars)
    return efforts


def _waited_seconds(pid: int) -> float:
    """How long a process's threads have been ready to run, but had no core. 0 if unknown."""
    threads = []
    with suppress(OSError):
        threads = list(Path(f"/proc/{pid}/task").iterdir())
    counters = (read_kernel_file(f"{thread}/schedstat").split() for thread in threads)
    return sum(int(each[1]) for each in counters if each) / 1e9
