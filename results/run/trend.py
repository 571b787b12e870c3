"""The present trend of a series of peaks, and the step in which it would pass a limit.

The trend is a straight line through the longest stretch of latest steps that agrees with every
shorter one. So a steady leak is measured over all steps, and a new one over those since it began.

A fuller GPU may hide one that grows. Each step's highest peak is always fitted. A single GPU is
fitted only if it passes a quick, stricter test, because every fit costs time and false alarms.
benchmarks/growth.py measures its false alarms and its errors.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median_low
from typing import NamedTuple

import numpy as np

from ...monitors.trace.read import Floats

LEAST_STEPS = 4  # not counting the first; with fewer, a steady rise is often chance
_MOST_FITTED_STEPS = 400  # the fit looks at every pair of them
_SHORTER = 0.7  # each stretch has this share of the steps of the one before
# Thresholds in standard errors. They are strict, as every stage and stretch can raise an alarm.
_GROWS_Z, _CHANGED_Z, _STILL_GROWS_Z = 3, 4, 1
_FEW_STEPS = 6  # this few can rise in a row by chance, so they must also rise evenly
_EVEN_SHARE = 0.4  # an even rise: the least slope is at least this share of the median
_LEAST_NOISE_OF_SLOPE = 0.4
_MAD_TO_DEVIATION = 1.4826
_MOST_FITTED_GPUS = 4
# Each quarter of a stretch of steps must lie above the one before by both of these.
_LEAST_RISE_IN_NOISES = 2.5
_LEAST_RISE_OF_ROOM = 0.01


@dataclass(frozen=True)
class _Line:
    """A Theil-Sen line through some steps: its slope is the median over all their pairs."""

    steps: Floats
    mib: Floats
    pair_slopes: Floats  # in rising order

    @classmethod
    def through(cls, steps: Floats, mib: Floats) -> "_Line":
        count = min(len(steps), _MOST_FITTED_STEPS)
        later, earlier = np.tri(count, k=-1, dtype=bool).nonzero()
        if count < len(steps):
            chosen = np.linspace(0, len(steps) - 1, count).round().astype(int)
            later, earlier = chosen[later], chosen[earlier]
        slopes = (mib[later] - mib[earlier]) / (steps[later] - steps[earlier])
        return cls(steps, mib, np.sort(slopes))

    def latest(self, count: int) -> "_Line":
        return _Line.through(self.steps[-count:], self.mib[-count:])

    @property
    def slope(self) -> float:
        return _middle(self.pair_slopes)

    def interval(self, z: float) -> tuple[float, float]:
        """Sen's interval of the slope. It rests on ranks, so one jump or spike cannot move it."""
        count = min(len(self.steps), _MOST_FITTED_STEPS)
        spread = z * math.sqrt(count * (count - 1) * (2 * count + 5) / 18)
        rank = max(0, round((len(self.pair_slopes) - spread) / 2) - 1)
        return float(self.pair_slopes[rank]), float(self.pair_slopes[-1 - rank])

    def slope_error(self, noise_mib: float) -> float:
        """The standard error that this much noise in each step gives the slope."""
        return noise_mib / (float(self.steps.std()) * math.sqrt(len(self.steps)))

    def levels_mib(self) -> Floats:
        """Each peak with the trend taken out, as if it had been measured in the latest step."""
        return np.asarray(self.mib - self.slope * (self.steps - self.steps[-1]))


def fit_growth(
    peaks_mib: dict[int, float], limit_mib: float, latest_step: int = 0
) -> tuple[float | None, int | None]:
    """The growth in MiB for each step, and the first step that is or would be above the limit.

    `latest_step` is the job's latest step, which matters for a stage that only some steps have.
    """
    passed_in = min((step for step, mib in peaks_mib.items() if mib > limit_mib), default=None)
    if len(peaks_mib) <= LEAST_STEPS:
        return None, passed_in
    whole = _Line.through(*np.array(sorted(peaks_mib.items())[1:], dtype=np.float64).T)
    if latest_step - whole.steps[-1] > 3 * np.diff(whole.steps).max():
        return 0.0, passed_in  # the stage no longer occurs
    line = _without_a_jump(_present_line(whole))
    recent = line.latest(max(LEAST_STEPS, len(line.steps) // 2))
    # It is a trend if noise cannot explain the slope, and a rise goes on in the recent half.
    low, high = line.interval(_GROWS_Z)
    least = _EVEN_SHARE * abs(line.slope) if len(line.steps) <= _FEW_STEPS else 0
    is_trend = high < -least or (low > least and recent.interval(_STILL_GROWS_Z)[0] > 0)
    slope = float(f"{line.slope:.4g}") if is_trend else 0.0
    if passed_in is not None or slope <= 0:
        return slope, passed_in
    # It is the highest steps that pass the limit first, so the line goes through those.
    room_mib = limit_mib - float(np.quantile(line.levels_mib()[-len(recent.steps) :], 0.9))
    if _growth_left_mib(whole) < room_mib:
        return slope, None
    last, period = int(line.steps[-1]), int(median_low(np.diff(line.steps)))
    steps_left = max(room_mib / slope + 1e-9, latest_step - last)
    return slope, last + period * (math.floor(steps_left / period) + 1)


def _present_line(whole: _Line) -> _Line:
    line, noise_mib = whole, _deviation(np.diff(whole.mib)) / math.sqrt(2)
    # Memory taken near a step's end counts in that step or the next, which few steps may show.
    noise_mib = max(noise_mib, _LEAST_NOISE_OF_SLOPE * whole.slope)
    for count in _stretches(len(whole.steps)):
        shorter, slope = whole.latest(count), max(0, line.slope)
        # A cache that is emptied now and then climbs only to where it has been before.
        usual_top_mib = np.quantile(whole.mib[:-count], 0.98, method="lower")
        is_faster = (
            shorter.interval(_GROWS_Z)[0] > slope
            and shorter.slope - slope > _CHANGED_Z * shorter.slope_error(noise_mib)
            and shorter.mib[-1] > usual_top_mib
        )
        # A leak that takes its memory in blocks pauses between them, so a short pause shows little.
        pause_mib = _deviation(line.levels_mib()) if count < 0.4 * len(line.steps) else 0
        least_fall = _CHANGED_Z * shorter.slope_error(max(noise_mib, pause_mib))
        has_fallen = line.slope - shorter.slope > least_fall
        if is_faster or (has_fallen and shorter.interval(_STILL_GROWS_Z)[1] < line.slope):
            line = shorter
    return line


def _stretches(count: int) -> Iterator[int]:
    """The lengths of ever shorter stretches, starting below `count` steps."""
    while count > LEAST_STEPS:
        count = max(LEAST_STEPS, int(count * _SHORTER))
        yield count


def _without_a_jump(line: _Line) -> _Line:
    """Take out one lasting jump if it makes up much of the rise, since it is not a trend."""
    mib = line.mib
    lasting_mib = np.minimum(mib[2:-1], mib[3:]) - np.maximum(mib[:-3], mib[1:-2])
    rise_mib = line.slope * (line.steps[-1] - line.steps[0])
    if len(mib) <= _FEW_STEPS or not 0 < rise_mib < 2 * lasting_mib.max():
        return line
    at = int(lasting_mib.argmax()) + 2
    before, after = mib[max(0, at - 3) : at], mib[at : at + 3]
    raised = mib[:at] + np.median(after) - np.median(before)
    return _Line.through(line.steps, np.append(raised, mib[at:]))


def _growth_left_mib(whole: _Line) -> float:
    """How much more a peak grows if it goes on slowing as it has. Infinite if it does not slow."""
    length, last = max(1, len(whole.steps) // 4), len(whole.steps) - 1
    quarters = (slice(last - n * length, last - (n - 1) * length + 1) for n in (3, 2, 1))
    first, second, third = (_Line.through(whole.steps[at], whole.mib[at]) for at in quarters)
    noise_mib = _deviation(np.diff(whole.mib[-3 * length - 1 :], 2)) / math.sqrt(6)
    # Among single steps, the bend itself is most of what looks like noise.
    least_fall = (2 if length == 1 else _GROWS_Z) * third.slope_error(noise_mib)
    if min(first.slope - second.slope, second.slope - third.slope) <= least_fall:
        return math.inf
    if third.slope <= 0:
        return 0
    ratio = max(second.slope / first.slope, third.slope / second.slope)
    return third.slope * float(third.steps[-1] - second.steps[-1]) * ratio / (1 - ratio)


def _deviation(values: Floats) -> float:
    """The standard deviation, estimated so that a few far values do not move it."""
    return _MAD_TO_DEVIATION * _middle(np.sort(np.abs(values - _middle(np.sort(values)))))


def _middle(rising: Floats) -> float:
    """The median of sorted values. np.median takes ten times as long on a few."""
    middle = len(rising) // 2
    return float(rising[middle] + rising[-1 - middle]) / 2


@dataclass(frozen=True)
class GpuPeaks:
    """A row for each step, in order, and a column for each GPU. NaN where there is no sample."""

    steps: Floats
    mib: Floats

    def by_step(self, column: int | None = None) -> dict[int, float]:
        """One GPU's peak in each step, or by default the highest of all GPUs."""
        mib = np.fmax.reduce(self.mib, axis=1) if column is None else self.mib[:, column]
        is_known = ~np.isnan(mib)
        steps = self.steps[is_known].astype(int)
        return dict(zip(steps.tolist(), mib[is_known].tolist(), strict=True))


class Trend(NamedTuple):
    """The result of `fit_growth`, with the GPU that it is for."""

    mib_per_step: float | None
    limit_step: int | None
    column: int | None  # None for the fullest GPU of each step


def fit_gpus(peaks: GpuPeaks, limit_mib: float, latest_step: int = 0) -> Trend:
    """The trend of the growing GPU that passes the limit first, or else that grows most."""
    fullest_mib = peaks.by_step()
    fullest = Trend(*fit_growth(fullest_mib, limit_mib, latest_step), None)
    trends = [fullest]
    for column in _rising_columns(peaks, limit_mib)[:_MOST_FITTED_GPUS]:
        if (own_mib := peaks.by_step(column)) != fullest_mib:
            trends.append(Trend(*fit_growth(own_mib, limit_mib, latest_step), column))
    first = min(
        (trend for trend in trends if (trend.mib_per_step or 0) > 0),
        key=lambda trend: (trend.limit_step or math.inf, -(trend.mib_per_step or 0)),
        default=fullest,
    )
    # A limit that has been passed stays so, even by a GPU that does not grow.
    has_passed = fullest.limit_step in fullest_mib
    return first._replace(limit_step=fullest.limit_step) if has_passed else first


def _rising_columns(peaks: GpuPeaks, limit_mib: float) -> list[int]:
    """The GPUs that rise clearly throughout some stretch of latest steps, the most urgent first."""
    steps, mib = peaks.steps[1:], peaks.mib[1:]  # the first step holds the start-up
    if len(steps) < LEAST_STEPS or mib.shape[1] == 1:
        return []
    latest_rows = len(mib) - 1 - np.isnan(mib[::-1]).argmin(axis=0)
    room_mib = np.maximum(0, limit_mib - mib[latest_rows, np.arange(mib.shape[1])])
    if not (np.fmax.reduce(mib) - np.fmin.reduce(mib) > 2 * _LEAST_RISE_OF_ROOM * room_mib).any():
        return []  # most stages are too level for the three rises that are asked for below
    changes = np.diff(mib, axis=0)
    noise_mib = _medians(np.abs(changes - _medians(changes))) * _MAD_TO_DEVIATION / math.sqrt(2)
    # Over a few steps, one GPU of many looks quiet by chance.
    noise_mib = np.fmax(noise_mib, _medians(noise_mib[:, None]))
    least_mib = np.fmax(_LEAST_RISE_IN_NOISES * noise_mib, _LEAST_RISE_OF_ROOM * room_mib)

    slopes = np.zeros(mib.shape[1])
    for count in (len(steps), *_stretches(len(steps))):
        levels_mib = np.array([_medians(part) for part in np.array_split(mib[-count:], 4)])
        middles = np.array([part.mean() for part in np.array_split(steps[-count:], 4)])
        rises_mib = np.diff(levels_mib, axis=0)
        is_rising = (rises_mib > least_mib).all(axis=0)
        if is_rising.any() and count < len(steps):
            # A cache that is emptied now and then climbs only to where it has been before.
            is_rising &= ~(levels_mib[-1] <= _quantiles(mib[:-count], 0.98) + least_mib)
        least_slopes = (rises_mib / np.diff(middles)[:, None]).min(axis=0)
        slopes = np.maximum(slopes, np.where(is_rising, least_slopes, 0))
    rising: list[int] = np.flatnonzero(slopes).tolist()
    return sorted(rising, key=lambda column: (room_mib[column] / slopes[column], -slopes[column]))


def _medians(rows: Floats) -> Floats:
    return _quantiles(rows, 0.5)


def _quantiles(rows: Floats, share: float) -> Floats:
    """A quantile of each column, without NaNs. np.nanquantile is far slower, and warns."""
    ranks = share * ((~np.isnan(rows)).sum(axis=0) - 1)
    neighbours = np.array([np.floor(ranks), np.ceil(ranks)], dtype=int)
    return np.asarray(np.take_along_axis(np.sort(rows, axis=0), neighbours, axis=0).mean(axis=0))
