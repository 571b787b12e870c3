"""Decide whether a trace's samples cover a run. The samples may be given a block at a time."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
_SLOW_FACTOR = 1.5
_FEW_GAPS = 10
_JITTER_MS = 10
_HOLE_MS = 1000
_HOLE_INTERVALS = 3


@dataclass
class Coverage:
    """The gaps in the samples of one run, on whichever device is worst."""

    damage: str = ""  # why the samples themselves cannot be trusted
    longest_gap_ms: int | None = None
    longest_gap: str = ""
    missing_end: str = ""
    usual_gap_ms: float = 0
    long_gaps: set[tuple[float, float]] = field(default_factory=set)  # any device's, in seconds

    def flaw(self, interval_ms: int, max_gap_ms: float) -> str:
        """Why a peak could have gone unseen; empty if the trace is valid."""
        if self.damage or self.missing_end:
            return self.damage or self.missing_end
        if (self.longest_gap_ms or 0) > max_gap_ms:
            return self.longest_gap
        if self.usual_gap_ms > max(_SLOW_FACTOR * interval_ms, interval_ms + _JITTER_MS):
            return f"Most samples are {self.usual_gap_ms:,.0f} ms apart or more, not {interval_ms}."
        return ""

    def holes(self, interval_ms: int) -> list[tuple[float, float]]:
        """The long spans in which some device had no sample, in order, with overlaps merged."""
        holes: list[tuple[float, float]] = []
        for start, end in sorted(self.long_gaps):
            if (end - start) * 1000 <= _HOLE_INTERVALS * interval_ms:
                continue
            if holes and start <= holes[-1][1]:
                holes[-1] = holes[-1][0], max(end, holes[-1][1])
            else:
                holes.append((start, end))
        return holes


class CoverageCount:
    """Counts the gaps of every device, for a run between two times."""

    def __init__(self, device_count: int, start_seconds: float, end_seconds: float) -> None:
        self._long_gaps: set[tuple[float, float]] = set()  # one set, as devices share most gaps
        self._devices = [
            _Gaps(start_seconds, end_seconds, self._long_gaps) for _ in range(device_count)
        ]
        self._latest_seconds = np.empty(0)
        self._goes_backwards = False

    def add(self, seconds: Floats, used_mib: Floats) -> None:
        seconds_so_far = np.append(self._latest_seconds, seconds)
        self._goes_backwards |= bool((np.diff(seconds_so_far) < 0).any())
        self._latest_seconds = seconds_so_far[-1:]
        for gaps, column in zip(self._devices, used_mib.T, strict=True):
            gaps.add(seconds[~np.isnan(column)])

    def finish(self) -> Coverage:
        if self._goes_backwards:
            return Coverage(damage="The trace's times go backwards.")
        coverage = Coverage(long_gaps=self._long_gaps)
        for number, gaps in enumerate(self._devices):
            gaps.finish(number, coverage)
        return coverage


class _Gaps:
    """The gaps of one device, from its last sample before the run to its first one after."""

    def __init__(
        self, start_seconds: float, end_seconds: float, long_gaps: set[tuple[float, float]]
    ) -> None:
        self._long_gaps = long_gaps
        self._start_seconds, self._end_seconds = start_seconds, end_seconds
        self._latest_seconds = start_seconds
        self._has_start = self._has_end = False
        self._count_by_ms: Counter[int] = Counter()
        self._longest_ms, self._longest_from_seconds = 0, 0.0

    def add(self, times: Floats) -> None:
        if self._has_end:
            return
        first = int(np.searchsorted(times, self._start_seconds, side="right"))
        last = int(np.searchsorted(times, self._end_seconds, side="left"))
        if first > 0:
            self._has_start, self._latest_seconds = True, float(times[first - 1])
        self._has_end = last < len(times)
        self._count(times[first : last + 1])

    def finish(self, number: int, coverage: Coverage) -> None:
        if not self._has_start:
            coverage.missing_end = f"Device {number} has no sample from before the run."
        if not self._has_end:
            at = self._latest_seconds
            stop = f"The samples of device {number} stop at {at:.1f} s, before the end."
            coverage.missing_end = coverage.missing_end or stop
            self._count(np.array([self._end_seconds]))
        if self._longest_ms > (coverage.longest_gap_ms or 0):
            coverage.longest_gap_ms, at = self._longest_ms, self._longest_from_seconds
            coverage.longest_gap = (
                f"Device {number} has no sample for {self._longest_ms:,} ms from {at:.1f} s."
            )
        if self._count_by_ms.total() > 1:
            coverage.usual_gap_ms = max(coverage.usual_gap_ms, self._usual_ms())

    def _count(self, times: Floats) -> None:
        times = np.append(self._latest_seconds, times)
        gaps_ms = np.round(np.diff(times) * 1000)
        if gaps_ms.size and gaps_ms.max() > self._longest_ms:
            self._longest_ms = int(gaps_ms.max())
            self._longest_from_seconds = float(times[gaps_ms.argmax()])
        long = np.flatnonzero(gaps_ms > _HOLE_MS)
        self._long_gaps.update(zip(times[long].tolist(), times[long + 1].tolist(), strict=True))
        lengths_ms, counts = np.unique(gaps_ms, return_counts=True)
        self._count_by_ms.update(dict(zip(lengths_ms.tolist(), counts.tolist(), strict=True)))
        self._latest_seconds = float(times[-1])

    def _usual_ms(self) -> float:
        """The typical gap: the median by count, or the median by time if that is longer.

        A start-up that is sampled quickly has many short gaps, which would decide the first. A few
        long gaps do not decide the second, because `max_trace_gap_ms` limits those.
        """
        lengths_ms, counts = np.array(sorted(self._count_by_ms.items())).T
        ranks = np.cumsum(counts)
        by_count = lengths_ms[np.searchsorted(ranks, (ranks[-1] - 1) // 2, side="right")]
        elapsed = np.cumsum(counts * np.minimum(lengths_ms, 10 * by_count))
        by_time = lengths_ms[np.searchsorted(elapsed, elapsed[-1] / 2)]
        without_the_longest = lengths_ms[
            np.searchsorted(ranks, ranks[-1] - _FEW_GAPS, side="right")
        ]
        return float(max(by_count, min(by_time, without_the_longest)))
