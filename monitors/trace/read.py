"""Read a trace, and decide whether it covers a run."""

import io
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .format import DEVICE_COLUMNS, trace_header

Floats = NDArray[np.float64]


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

    def flaw(self, start_seconds: float, end_seconds: float, max_gap_ms: float) -> str:
        """Why the trace is not valid for a run between these times; empty if it is."""
        if (np.diff(self.seconds) < 0).any():
            return "The trace's times go backwards."
        for number, column in enumerate(self.used_mib.T):
            times = self.seconds[~np.isnan(column)]
            first = int(np.searchsorted(times, start_seconds, side="right")) - 1
            last = int(np.searchsorted(times, end_seconds, side="left"))
            if first < 0:
                return f"Device {number} has no sample from before the run."
            if last == len(times):
                return f"The samples of device {number} stop at {times[-1]:.1f} s, before the end."
            gaps_ms = np.round(np.diff(times[first : last + 1]) * 1000)
            if gaps_ms.size and gaps_ms.max() > max_gap_ms:
                at = times[first + gaps_ms.argmax()]
                return f"Device {number} has no sample for {gaps_ms.max():,.0f} ms from {at:.1f} s."
        return ""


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
