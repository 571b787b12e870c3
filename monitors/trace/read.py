"""Read a trace of any length in bounded memory, with the same peaks and gaps as if read whole."""

import io
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from .coverage import Coverage, CoverageCount
from .coverage import Floats as Floats
from .format import DEVICE_COLUMNS, trace_header

WHOLE_BYTES = 2 * 2**20  # a longer trace is condensed
BLOCK_BYTES = 2**19
SPANS = 5000  # far more than a figure has pixels
_TAIL_BYTES = 2**16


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
    highest = float(np.fmax.reduce(values, axis=None, initial=np.nan))
    return None if math.isnan(highest) else highest


def parse_trace(content: bytes, device_count: int, memory_only: bool = False) -> Trace:
    """Parse a trace file. Lines with a damaged time or memory are left out, and show as gaps."""
    header = trace_header(device_count).encode()
    body = content[len(header) : content.rfind(b"\n") + 1] if content.startswith(header) else b""
    used_columns = [2 + device * len(DEVICE_COLUMNS) for device in range(device_count)]
    power_columns = [] if memory_only else [column + 1 for column in used_columns]
    table = _read_columns(body, [0, 1, *used_columns], power_columns)
    # Stored by column: with so few columns, numpy is several times slower on rows.
    table = np.asfortranarray(table[np.isfinite(table[:, 0])])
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


@dataclass(frozen=True)
class CondensedTrace(Trace):
    """Two rows for each short span of samples: its lowest readings, and then its highest.

    No span reaches across a cut, so the peak between any two cuts is exact. The first and the last
    row are real samples. Gaps and rises were counted from all the samples as they were read.
    """

    run_coverage: Coverage = field(default_factory=Coverage)
    run_seconds: tuple[float, float] = (0, 0)
    largest_rises_mib: list[float] = field(default_factory=list)
    power_counts: Floats | None = None  # how many readings each row's mean power stands for

    def coverage(self, start_seconds: float, end_seconds: float) -> Coverage:
        if (start_seconds, end_seconds) != self.run_seconds:
            raise ValueError("the trace was read for a run between other times")
        return self.run_coverage

    def rises_mib(self) -> list[float]:
        return self.largest_rises_mib

    def mean_power_watts(self, samples: slice, device: int) -> float | None:
        if self.power_watts is None or self.power_counts is None:
            return None
        watts, counts = self.power_watts[samples, device], self.power_counts[samples, device]
        return float(np.nansum(watts * counts) / counts.sum()) if counts.any() else None


def read_trace(
    path: Path,
    device_count: int,
    run_seconds: tuple[float, float],
    cuts_seconds: Sequence[float],
    memory_only: bool = False,
) -> Trace:
    """Read a run's trace, and condense it if it is long.

    `run_seconds` are the run's start and end. Peaks stay exact between `cuts_seconds`, and a sample
    at the time of a cut belongs after it.
    """
    if not path.is_file() or path.stat().st_size <= WHOLE_BYTES:
        return parse_trace(path.read_bytes() if path.is_file() else b"", device_count, memory_only)
    span_seconds = run_seconds[1] / SPANS
    cuts = np.sort(np.append(cuts_seconds, np.arange(SPANS + 1) * span_seconds))
    count = CoverageCount(device_count, *run_seconds)
    lowest_mib, rises_mib = np.full((1, device_count), np.nan), np.zeros(device_count)
    parts = []
    for block in _blocks(path, device_count, memory_only):
        count.add(block.seconds, block.used_mib)
        lowest_mib = np.fmin.accumulate(np.vstack([lowest_mib[-1], block.used_mib]))[1:]
        rises_mib = np.fmax(rises_mib, np.fmax.reduce(block.used_mib - lowest_mib))
        parts.append(_condense(block, cuts))
    if not parts:
        return parse_trace(b"", device_count, memory_only)
    seconds, host_mib, used_mib, *power = map(np.concatenate, zip(*parts, strict=True))
    return CondensedTrace(
        seconds=seconds,
        host_mib=host_mib,
        used_mib=used_mib,
        power_watts=power[0] if power else None,
        power_counts=power[1] if power else None,
        span_seconds=span_seconds,
        run_coverage=count.finish(),
        run_seconds=run_seconds,
        largest_rises_mib=rises_mib.tolist(),
    )


def last_sample_seconds(path: Path, device_count: int) -> float:
    """The time of the trace's last sample, or 0 if the end of the file holds none."""
    if not path.is_file():
        return 0
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        whole_lines = file.read(_TAIL_BYTES).partition(b"\n")[2]
    tail = parse_trace(trace_header(device_count).encode() + whole_lines, device_count, True)
    return float(tail.seconds[-1]) if tail.seconds.size else 0


def _blocks(path: Path, device_count: int, memory_only: bool) -> Iterator[Trace]:
    with path.open("rb") as file:
        header, unfinished = file.readline(BLOCK_BYTES), b""
        while content := file.read(BLOCK_BYTES):
            lines, newline, unfinished = (unfinished + content).rpartition(b"\n")
            if len(unfinished) > BLOCK_BYTES:
                unfinished = b"damaged"
            block = parse_trace(header + lines + newline, device_count, memory_only)
            if block.seconds.size:
                yield block


def _condense(block: Trace, cuts: Floats) -> list[Floats]:
    """A block's condensed columns: seconds, host and device memory, mean power and its counts."""
    begins_span = np.diff(np.searchsorted(cuts, block.seconds, side="right"), prepend=-1) != 0
    begins_span[:2] = begins_span[-1] = True  # the trace's first and last sample are kept
    firsts = np.flatnonzero(begins_span)
    # np.minimum keeps a failed reading, so that a figure shows the gap.
    columns = [
        _interleave(np.minimum.reduceat(values, firsts), np.fmax.reduceat(values, firsts))
        for values in (block.seconds, block.host_mib, block.used_mib)
    ]
    if block.power_watts is not None:
        counts = np.add.reduceat(~np.isnan(block.power_watts), firsts, dtype=np.float64)
        sums = np.add.reduceat(np.nan_to_num(block.power_watts), firsts)
        means = sums / np.where(counts > 0, counts, np.nan)
        columns += [_interleave(means, means), _interleave(counts / 2, counts / 2)]
    return columns


def _interleave(first: Floats, second: Floats) -> Floats:
    return np.stack([first, second], axis=1).reshape(-1, *first.shape[1:])
