"""Read a trace, and decide whether it covers a run."""

import io
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .format import DEVICE_COLUMNS, trace_header

Floats = NDArray[np.float64]
_SLOW_FACTOR = 1.5
_FEW_GAPS = 10
_JITTER_MS = 10


@dataclass(frozen=True)
class Trace:
    """One row a sample, one column a device. A reading that failed is NaN."""

    seconds: Floats
    host_mib: Floats
    used_mib: Floats
    power_watts: Floats | None = None
    utilization_percent: Floats | None = None

    def fullest_mib(self) -> Floats:
        """At each sample, the used memory of the device that holds the most."""
        return np.asarray(np.fmax.reduce(self.used_mib, axis=1))

    def device_peaks_mib(self) -> list[float | None]:
        return [largest(column) for column in self.used_mib.T]

    def rises_mib(self) -> list[float]:
        """For each device, the most that its memory grew over any earlier sample."""
        growth = self.used_mib - np.fmin.accumulate(self.used_mib, axis=0)
        return [largest(column) or 0 for column in growth.T]

    def coverage(self, start_seconds: float, end_seconds: float) -> "Coverage":
        """How well the samples cover a run between these times."""
        if (np.diff(self.seconds) < 0).any():
            return Coverage(damage="The trace's times go backwards.")
        coverage = Coverage()
        for number, column in enumerate(self.used_mib.T):
            coverage.add(number, self.seconds[~np.isnan(column)], start_seconds, end_seconds)
        return coverage


@dataclass
class Coverage:
    """The worst of a trace's devices, during one run."""

    damage: str = ""  # the samples themselves cannot be trusted
    longest_gap_ms: int | None = None
    _longest_gap: str = ""
    _missing_end: str = ""
    _usual_gap_ms: float = 0

    def add(self, number: int, times: Floats, start_seconds: float, end_seconds: float) -> None:
        first = int(np.searchsorted(times, start_seconds, side="right")) - 1
        last = int(np.searchsorted(times, end_seconds, side="left"))
        covering = times[max(0, first) : last + 1]
        if first < 0:
            self._missing_end = f"Device {number} has no sample from before the run."
            covering = np.append(start_seconds, covering)
        if last == len(times):
            stop = f"The samples of device {number} stop at {covering[-1]:.1f} s, before the end."
            self._missing_end = self._missing_end or stop
            covering = np.append(covering, end_seconds)
        gaps_ms = np.round(np.diff(covering) * 1000)
        if gaps_ms.size and gaps_ms.max() > (self.longest_gap_ms or 0):
            self.longest_gap_ms, at = int(gaps_ms.max()), covering[gaps_ms.argmax()]
            self._longest_gap = (
                f"Device {number} has no sample for {self.longest_gap_ms:,} ms from {at:.1f} s."
            )
        if gaps_ms.size > 1:
            self._usual_gap_ms = max(self._usual_gap_ms, _usual_gap_ms(np.sort(gaps_ms)))

    def flaw(self, interval_ms: int, max_gap_ms: float) -> str:
        """Why a peak could have gone unseen; empty if the trace is valid."""
        if self.damage or self._missing_end:
            return self.damage or self._missing_end
        if (self.longest_gap_ms or 0) > max_gap_ms:
            return self._longest_gap
        if self._usual_gap_ms > max(_SLOW_FACTOR * interval_ms, interval_ms + _JITTER_MS):
            return (
                f"Most samples are {self._usual_gap_ms:,.0f} ms apart or more, not {interval_ms}."
            )
        return ""


def _usual_gap_ms(sorted_ms: Floats) -> float:
    """The median gap, or if it is longer, the median over time: a quick start-up has many gaps.

    A few long blocks do not decide the latter, since `max_trace_gap_ms` is what limits those.
    """
    by_count = sorted_ms[(sorted_ms.size - 1) // 2]
    elapsed = np.cumsum(np.minimum(sorted_ms, 10 * by_count))
    middle = min(int(np.searchsorted(elapsed, elapsed[-1] / 2)), sorted_ms.size - _FEW_GAPS)
    return float(max(by_count, sorted_ms[max(0, middle)]))


def largest(values: Floats) -> float | None:
    known = values[~np.isnan(values)]
    return float(known.max()) if known.size else None


def parse_trace(content: bytes, device_count: int, memory_only: bool = False) -> Trace:
    """Torn and damaged lines are left out, so they show as gaps."""
    header = trace_header(device_count).encode()
    body = content[len(header) : content.rfind(b"\n") + 1] if content.startswith(header) else b""
    step = len(DEVICE_COLUMNS)
    width = 2 + step * device_count
    table = _table(body, [0, 1, *range(2, width, step if memory_only else 1)])
    table = table[np.isfinite(table[:, 0])]
    table[np.isinf(table)] = np.nan
    if memory_only:
        return Trace(table[:, 0], table[:, 1], table[:, 2:])
    return Trace(table[:, 0], table[:, 1], *(table[:, 2 + n :: step] for n in range(step)))


def _table(body: bytes, columns: list[int]) -> Floats:
    if body[:1].isdigit():
        with suppress(ValueError):
            text = io.StringIO(body.decode("ascii"))
            return np.loadtxt(text, delimiter=",", usecols=columns, comments=None, ndmin=2)
    rows = []
    for line in body.split(b"\n"):
        cells = line.split(b",")
        with suppress(ValueError, IndexError):
            rows.append([float(cells[column]) for column in columns])
    return np.array(rows, dtype=np.float64).reshape(-1, len(columns))
