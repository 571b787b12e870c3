"""The present trend of a series of peaks, and the step in which it would pass a limit.

The trend is a straight line through the longest stretch of latest steps that agrees with every
shorter one. So a steady leak is measured over all steps, and a new one over those since it began.
benchmarks/growth.py measures its false alarms and its errors.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median_low

import numpy as np

from ...monitors.trace.read import Floats

LEAST_STEPS = 4  # after the first; with fewer, a steady rise is often chance
_MOST_FITTED_STEPS = 400  # the fit looks at every pair of them
_SHORTER = 0.7  # each stretch has this share of the steps of the one before
# In standard errors. They are strict, since every stage and stretch is a chance of a false alarm.
_GROWS_Z, _CHANGED_Z, _STILL_GROWS_Z = 3, 4, 1
_FEW_STEPS = 6  # so few rise in a row by chance, so they must also rise evenly
_EVEN_SHARE = 0.4  # of the median slope, for the least one
MAD_TO_DEVIATION = 1.4826


@dataclass(frozen=True)
class _Line:
    """Theil and Sen's line through some steps: its slope is the median over all their pairs."""

    steps: Floats
    mib: Floats
    pair_slopes: Floats  # in rising order

    @classmethod
    def through(cls, steps: Floats, mib: Floats) -> "_Line":
        count = min(len(steps), _MOST_FITTED_STEPS)
        chosen = np.linspace(0, len(steps) - 1, count).round().astype(int)
        earlier, later = (chosen[side] for side in np.triu_indices(count, 1))
        slopes = (mib[later] - mib[earlier]) / (steps[later] - steps[earlier])
        return cls(steps, mib, np.sort(slopes))

    def latest(self, count: int) -> "_Line":
        return _Line.through(self.steps[-count:], self.mib[-count:])

    @property
    def slope(self) -> float:
        middle = len(self.pair_slopes) // 2
        return float(self.pair_slopes[middle] + self.pair_slopes[-1 - middle]) / 2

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
        """Each peak, carried along the line to the latest step."""
        return np.asarray(self.mib - self.slope * (self.steps - self.steps[-1]))


def fit_growth(
    peaks_mib: dict[int, float], limit_mib: float, latest_step: int = 0
) -> tuple[float | None, int | None]:
    """The growth in MiB for each step, and the first step that is or would be above the limit.

    `latest_step` is the job's, for a stage that does not come in every step.
    """
    passed_in = min((step for step, mib in peaks_mib.items() if mib > limit_mib), default=None)
    if len(peaks_mib) <= LEAST_STEPS:
        return None, passed_in
    whole = _Line.through(*np.array(sorted(peaks_mib.items())[1:], dtype=np.float64).T)
    if latest_step - whole.steps[-1] > 3 * np.diff(whole.steps).max():
        return 0.0, passed_in  # the stage no longer comes
    line = _apart_from_a_jump(_present_line(whole))
    recent = line.latest(max(LEAST_STEPS, len(line.steps) // 2))
    slope = float(f"{line.slope:.4g}") if _is_trend(line, recent) else 0.0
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
    for count in stretches(len(whole.steps)):
        shorter = whole.latest(count)
        if _is_faster(shorter, line, whole, noise_mib) or _is_slower(shorter, line, noise_mib):
            line = shorter
    return line


def stretches(count: int) -> Iterator[int]:
    """The lengths of ever shorter stretches of that many steps."""
    while count > LEAST_STEPS:
        count = max(LEAST_STEPS, int(count * _SHORTER))
        yield count


def _is_faster(shorter: _Line, line: _Line, whole: _Line, noise_mib: float) -> bool:
    slope = max(0, line.slope)
    # A cache that is emptied now and then climbs only to where it has been before.
    usual_top_mib = np.quantile(whole.mib[: -len(shorter.mib)], 0.98, method="lower")
    return (
        shorter.interval(_GROWS_Z)[0] > slope
        and shorter.slope - slope > _CHANGED_Z * shorter.slope_error(noise_mib)
        and shorter.mib[-1] > usual_top_mib
    )


def _is_slower(shorter: _Line, line: _Line, noise_mib: float) -> bool:
    # A leak that takes its memory in blocks pauses between them, so a short pause shows little.
    if len(shorter.steps) < 0.4 * len(line.steps):
        noise_mib = max(noise_mib, _deviation(line.levels_mib()))
    is_clear = line.slope - shorter.slope > _CHANGED_Z * shorter.slope_error(noise_mib)
    return is_clear and shorter.interval(_STILL_GROWS_Z)[1] < line.slope


def _apart_from_a_jump(line: _Line) -> _Line:
    """One lasting jump is no trend. If it is much of the rise, the steps before it are raised."""
    mib = line.mib
    lasting_mib = np.minimum(mib[2:-1], mib[3:]) - np.maximum(mib[:-3], mib[1:-2])
    rise_mib = line.slope * (line.steps[-1] - line.steps[0])
    if len(mib) <= _FEW_STEPS or not 0 < rise_mib < 2 * lasting_mib.max():
        return line
    at = int(lasting_mib.argmax()) + 2
    before, after = mib[max(0, at - 3) : at], mib[at : at + 3]
    raised = mib[:at] + np.median(after) - np.median(before)
    return _Line.through(line.steps, np.append(raised, mib[at:]))


def _is_trend(line: _Line, recent: _Line) -> bool:
    """Whether noise cannot explain the slope, and a rise goes on in its `recent` half."""
    low, high = line.interval(_GROWS_Z)
    least = _EVEN_SHARE * abs(line.slope) if len(line.steps) <= _FEW_STEPS else 0
    return high < -least or (low > least and recent.interval(_STILL_GROWS_Z)[0] > 0)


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
    return MAD_TO_DEVIATION * float(np.median(np.abs(values - np.median(values))))
