"""How a run's peak grows from step to step, and when that would take it past the margin limit."""

import math
from dataclasses import dataclass

import numpy as np

from ...monitors.trace.read import Floats, largest
from .events import Step
from .evidence import Evidence
from .speed import run_speed

LEAST_STEPS = 4  # after the first; with fewer, a steady rise is often chance
_MOST_FITTED_STEPS = 400  # the fit looks at every pair of them
_CONFIDENCE_Z = 1.96


@dataclass(frozen=True)
class Forecast:
    """When the peak passes the margin limit: if it has not yet, supposing that the growth lasts."""

    step: int
    seconds: float | None  # since the command began
    at: float | None  # the same moment, in Unix seconds
    passed: bool


@dataclass(frozen=True)
class Growth:
    """Peaks by step, and their trend. The first step, with the start-up, is not fitted."""

    step_peaks_mib: dict[int, float]  # of the fullest device of any node
    mib_per_step: float | None  # None with too few steps; 0 if noise could explain the trend
    limit: Forecast | None  # None unless the peak has passed the limit, or still grows


def run_growth(evidence: Evidence) -> Growth:
    limit_mib, peaks_mib = evidence.launch["rule"]["limit_mib"], _step_peaks_mib(evidence)
    steps = {number: step for number, step, _ in evidence.sampled_steps() if number > 0}
    mib_per_step, limit_step = fit_growth(peaks_mib, limit_mib)
    if limit_step is None:
        return Growth(peaks_mib, mib_per_step, None)
    passed = limit_step in peaks_mib
    known_step = limit_step if passed else max(peaks_mib)
    known_seconds = steps[known_step].seconds
    # By the clock: validation and checkpoints take time too, which verl's own figure leaves out.
    pace_seconds = run_speed(
        {number: Step(step.seconds) for number, step in steps.items()}
    ).step_seconds
    if known_seconds is None or (pace_seconds is None and not passed):
        return Growth(peaks_mib, mib_per_step, Forecast(limit_step, None, None, passed))
    seconds = known_seconds + (limit_step - known_step) * (pace_seconds or 0)
    since_start = round(seconds - evidence.ended["start_seconds"], 1)
    at = round(evidence.ended["origin_at"] + seconds, 1)
    return Growth(peaks_mib, mib_per_step, Forecast(limit_step, since_start, at, passed))


def _step_peaks_mib(evidence: Evidence) -> dict[int, float]:
    peaks_mib: dict[int, float] = {}
    for node, shift_seconds in evidence.nodes():
        fullest = node.trace.fullest_mib()
        for number, _, samples in evidence.steps_on(node, shift_seconds):
            if number > 0 and (mib := largest(fullest[samples])) is not None:
                peaks_mib[number] = max(mib, peaks_mib.get(number, mib))
    return dict(sorted(peaks_mib.items()))


def fit_growth(peaks_mib: dict[int, float], limit_mib: float) -> tuple[float | None, int | None]:
    """The growth in MiB for each step, and the first step that is or would be above the limit."""
    passed_in = min((step for step, mib in peaks_mib.items() if mib > limit_mib), default=None)
    if len(peaks_mib) <= LEAST_STEPS:
        return None, passed_in
    steps, mib = np.array(sorted(peaks_mib.items())[1:], dtype=np.float64).T
    slope = _trend(steps, mib)
    recent = slice(-max(LEAST_STEPS, len(steps) // 2), None)
    # An allocator's cache grows for a while and then stays.
    has_levelled_off = _slopes(steps[recent], mib[recent])[1] <= 0
    if passed_in is not None or slope <= 0 or has_levelled_off:
        return slope, passed_in
    # It is the highest steps that pass the limit first, so the line goes through those.
    level_mib = float(np.quantile(mib[recent] - slope * (steps[recent] - steps[-1]), 0.9))
    return slope, int(steps[-1]) + max(1, math.floor((limit_mib - level_mib) / slope + 1e-9) + 1)


def _trend(steps: Floats, mib: Floats) -> float:
    low, median, high = _slopes(steps, mib)
    return 0.0 if low <= 0 <= high else float(f"{median:.4g}")


def _slopes(steps: Floats, mib: Floats) -> tuple[float, float, float]:
    """Theil and Sen's slope, the median over all pairs, between the ends of its 95% interval."""
    count = min(len(steps), _MOST_FITTED_STEPS)
    chosen = np.linspace(0, len(steps) - 1, count).round().astype(int)
    earlier, later = (chosen[side] for side in np.triu_indices(count, 1))
    slopes = np.sort((mib[later] - mib[earlier]) / (steps[later] - steps[earlier]))
    spread = _CONFIDENCE_Z * math.sqrt(count * (count - 1) * (2 * count + 5) / 18)
    rank = max(0, round((len(slopes) - spread) / 2) - 1)
    return float(slopes[rank]), float(np.median(slopes)), float(slopes[-1 - rank])
