"""A trace's samples, as arrays."""

import io
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .coverage import Coverage, CoverageCount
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
    span_seconds: float = 0  # if a long trace was condensed: rows this far apart are no gap

    def fullest_mib(self) -> Floats:
        """At each sample, the used memory of the device that holds the most."""
        return np.asarray(np.fmax.reduce(self.used_mib, axis=1))

    def device_peaks_mib(self) -> list[float | None]:
        return [largest(column) for column in self.used_mib.T]

    def rises_mib(self) -> list[float]:
        """For each device, the most that its memory grew over any earlier sample."""
        growth = self.used_mib - np.fmin.accumulate(self.used_mib, axis=0)
        return [largest(column) or 0 for column in growth.T]

    def coverage(self, start_seconds: float, end_seconds: float) -> Coverage:
        """How well the samples cover a run between these times."""
        count = CoverageCount(self.used_mib.shape[1], start_seconds, end_seconds)
        count.add(self.seconds, self.used_mib)
        return count.finish()

    def mean_power_watts(self, samples: slice, device: int) -> float | None:
        if self.power_watts is None or np.isnan(self.power_watts[samples, device]).all():
            return None
        return float(np.nanmean(self.power_watts[samples, device]))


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
    used_mib, power_watts, utilization_percent = (table[:, 2 + n :: step] for n in range(step))
    return Trace(table[:, 0], table[:, 1], used_mib, power_watts, utilization_percent)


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
