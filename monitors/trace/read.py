"""A trace's samples, as arrays."""

import io
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from .coverage import Coverage, CoverageCount
from .coverage import Floats as Floats
from .format import DEVICE_COLUMNS, trace_header


@dataclass(frozen=True)
class Trace:
    """A row for each sample and a column for each device. A reading that failed is NaN."""

    seconds: Floats
    host_mib: Floats
    used_mib: Floats
    power_watts: Floats | None = None
    span_seconds: float = 0  # in a condensed trace, rows this far apart do not mean a gap

    def fullest_mib(self) -> Floats:
        """At each sample, the used memory of the device that holds the most."""
        return np.asarray(np.fmax.reduce(self.used_mib, axis=1))

    def device_peaks_mib(self) -> list[float | None]:
        return [largest(column) for column in self.used_mib.T]

    def rises_mib(self) -> list[float]:
        """For each device, the most that its memory rose above an earlier sample."""
        growth = self.used_mib - np.fmin.accumulate(self.used_mib, axis=0)
        return [largest(column) or 0 for column in growth.T]

    def coverage(self, start_seconds: float, end_seconds: float) -> Coverage:
        """How well the samples cover a run between these times."""
        count = CoverageCount(self.used_mib.shape[1], start_seconds, end_seconds)
        count.add(self.seconds, self.used_mib)
        return count.finish()

    def mean_power_watts(self, samples: slice, device: int) -> float | None:
        if self.power_watts is None:
            return None
        watts = self.power_watts[samples, device]
        known = watts[~np.isnan(watts)]
        return float(known.sum() / known.size) if known.size else None


def largest(values: Floats) -> float | None:
    """The largest value that is not NaN, or None if there is none."""
    known = values[~np.isnan(values)]
    return float(known.max()) if known.size else None


def parse_trace(content: bytes, device_count: int, memory_only: bool = False) -> Trace:
    """Parse a trace file. Lines with a damaged time or memory are left out, and show as gaps."""
    header = trace_header(device_count).encode()
    body = content[len(header) : content.rfind(b"\n") + 1] if content.startswith(header) else b""
    used_columns = [2 + device * len(DEVICE_COLUMNS) for device in range(device_count)]
    power_columns = [] if memory_only else [column + 1 for column in used_columns]
    table = _read_columns(body, [0, 1, *used_columns], power_columns)
    table = table[np.isfinite(table[:, 0])]
    table[np.isinf(table)] = np.nan
    used_mib, power_watts = table[:, 2 : 2 + device_count], table[:, 2 + device_count :]
    return Trace(table[:, 0], table[:, 1], used_mib, None if memory_only else power_watts)


def _read_columns(body: bytes, required: list[int], optional: list[int]) -> Floats:
    """These columns of CSV lines. Damage to an optional one gives NaN, and keeps the line."""
    columns = required + optional
    if body[:1].isdigit():
        with suppress(ValueError):
            text = io.StringIO(body.decode("ascii"))
            return np.loadtxt(text, delimiter=",", usecols=columns, comments=None, ndmin=2)
    rows = []
    for line in body.split(b"\n"):
        cells = line.split(b",")
        with suppress(ValueError, IndexError):
            rows.append([float(cells[column]) for column in required] + [np.nan] * len(optional))
            rows[-1][len(required) :] = [float(cells[column]) for column in optional]
    return np.array(rows, dtype=np.float64).reshape(-1, len(columns))
