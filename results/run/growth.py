"""How a run's peaks grow from step to step, and when that would take one past the margin limit.

Each stage is followed apart, since a stage can grow for long under another's higher peak.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass, field, replace

import numpy as np

from ...monitors.trace.read import largest
from .events import Step
from .evidence import Evidence
from .speed import run_speed
from .stage_visits import own_peaks_mib, visit_bounds
from .trend import fit_growth


@dataclass(frozen=True)
class Forecast:
    """When the peak passes the margin limit: if it has not yet, supposing that the growth lasts."""

    step: int
    seconds: float | None  # since the command began
    at: float | None  # the same moment, in Unix seconds
    passed: bool
    stage: str | None = None  # None if no stage is known to be the one


@dataclass(frozen=True)
class StageGrowth:
    """Peaks by step, and their trend. The first step, with the start-up, is not fitted."""

    step_peaks_mib: dict[int, float]  # of the fullest device of any node
    mib_per_step: float | None  # None with too few steps; 0 if noise could explain the trend
    limit: Forecast | None  # None unless the peak has passed the limit, or still grows


@dataclass(frozen=True)
class Growth(StageGrowth):
    """The same for whole steps, and for each stage. `limit` is the earliest of the stages'."""

    stages: dict[str, StageGrowth] = field(default_factory=dict)

    def growing_stages(self) -> dict[str, StageGrowth]:
        """The fastest first."""
        growing = [pair for pair in self.stages.items() if (pair[1].mib_per_step or 0) > 0]
        return dict(sorted(growing, key=lambda pair: -(pair[1].mib_per_step or 0)))


def run_growth(evidence: Evidence) -> Growth:
    steps = {number: step for number, step, _ in evidence.sampled_steps() if number > 0}
    ends = _step_ends(steps)
    peaks_mib = _step_peaks_mib(evidence)
    by_stage, unfinished_mib = _stage_peaks_mib(evidence, ends)
    limit_mib, latest_step = evidence.launch["rule"]["limit_mib"], max(ends, default=0)
    # By the clock: validation and checkpoints take time too, which verl's own figure leaves out.
    pace_seconds = run_speed({n: Step(step.seconds) for n, step in steps.items()}).step_seconds

    def forecast(stage: str | None, step: int, passed: bool) -> Forecast:
        if passed:
            seconds = ends.get(step, evidence.ended["end_seconds"])
        elif pace_seconds is None:
            return Forecast(step, None, None, passed, stage)
        else:
            seconds = ends[latest_step] + (step - latest_step) * pace_seconds
        since_start = round(seconds - evidence.ended["start_seconds"], 1)
        at = round(evidence.ended["origin_at"] + seconds, 1)
        return Forecast(step, since_start, at, passed, stage)

    def growth(stage: str | None, peaks: dict[int, float], since_mib: float) -> StageGrowth:
        mib_per_step, step = fit_growth(peaks, limit_mib, latest_step)
        passed = step in peaks
        # A step that failed or still runs may yet go higher, so it counts only above the limit.
        if not passed and since_mib > limit_mib and ends:
            has_no_more_steps = evidence.ended["exit_code"] == 0
            step, passed = latest_step if has_no_more_steps else latest_step + 1, True
        return StageGrowth(peaks, mib_per_step, forecast(stage, step, passed) if step else None)

    whole = growth(None, peaks_mib, max(unfinished_mib.values(), default=0))
    names = dict.fromkeys([*by_stage, *unfinished_mib] if evidence.events.last_stage else [])
    stages = {
        name: growth(name, by_stage.get(name, {}), unfinished_mib.get(name, 0)) for name in names
    }
    return Growth(peaks_mib, whole.mib_per_step, _earliest_limit(whole, stages), stages)


def _earliest_limit(whole: StageGrowth, stages: dict[str, StageGrowth]) -> Forecast | None:
    """That of the whole steps serves where the stages' own samples do not show it."""
    limits = [each.limit for each in stages.values() if each.limit]
    if whole.limit and (whole.limit.passed or not limits):
        limits.append(whole.limit)
    return min(limits, key=lambda limit: (not limit.passed, limit.step), default=None)


def _step_peaks_mib(evidence: Evidence) -> dict[int, float]:
    peaks_mib: dict[int, float] = {}
    for node, shift_seconds in evidence.nodes():
        fullest = node.trace.fullest_mib()
        for number, _, samples in evidence.steps_on(node, shift_seconds):
            if number > 0 and (mib := largest(fullest[samples])) is not None:
                peaks_mib[number] = max(mib, peaks_mib.get(number, mib))
    return dict(sorted(peaks_mib.items()))


def _step_ends(steps: dict[int, Step]) -> dict[int, float]:
    """Leaves out steps whose times go back, as after a restart from a checkpoint."""
    ends, latest_seconds = {}, -math.inf
    for number, step in steps.items():
        if step.seconds is not None and step.seconds > latest_seconds:
            ends[number] = latest_seconds = step.seconds
    return ends


def _stage_peaks_mib(
    evidence: Evidence, step_ends: dict[int, float]
) -> tuple[dict[str, dict[int, float]], dict[str, float]]:
    """Each stage's own peak in each finished step, and its own peak since the last of them."""
    times, names = zip(*evidence.events.stage_changes, strict=True)
    entered_at = np.round(times, 3).tolist()
    # A sample at the very time of a step's end belongs to that step.
    numbers, left_at = list(step_ends), [math.nextafter(s, math.inf) for s in step_ends.values()]
    bounds = visit_bounds([*entered_at, *left_at], evidence.ended["end_seconds"])
    starts, lengths = bounds[:-1].tolist(), np.diff(bounds).tolist()
    entries = [max(0, bisect_right(entered_at, start) - 1) for start in starts]
    # Rounding may have moved a stage's start to just before the end of the last step.
    ends_at = list(step_ends.values())
    steps_before = [
        bisect_right(ends_at, max(start, times[entry]))
        for start, entry in zip(starts, entries, strict=True)
    ]
    stages = [str(names[entry]) for entry in entries]
    goes_on, tails = [False] * len(starts), set()
    for n in range(1, len(starts)):
        begins_step = steps_before[n] > steps_before[n - 1]
        goes_on[n] = begins_step and stages[n] == stages[n - 1]
        # Between a step's end and the next stage, the trainer is still in that step's last stage.
        ends_within_step = n + 1 < len(starts) and steps_before[n + 1] == steps_before[n]
        if begins_step and entries[n] == entries[n - 1] and ends_within_step:
            tails.add(n)
    for n in tails:
        steps_before[n], goes_on[n] = steps_before[n - 1], False

    traces = (replace(node.trace, seconds=node.trace.seconds + s) for node, s in evidence.nodes())
    peaks_mib = np.fmax.reduce([own_peaks_mib(trace, bounds, goes_on) for trace in traces])
    finished: dict[str, dict[int, float]] = defaultdict(dict)
    unfinished: dict[str, float] = {}
    for n, (stage, mib) in enumerate(zip(stages, peaks_mib.tolist(), strict=True)):
        # A short tail may hold what the next stage took just before it was reported.
        if math.isnan(mib) or (n in tails and lengths[n] < lengths[n - 1]):
            continue
        if steps_before[n] < len(numbers):
            step = numbers[steps_before[n]]
            finished[stage][step] = max(mib, finished[stage].get(step, mib))
        else:
            unfinished[stage] = max(mib, unfinished.get(stage, mib))
    return finished, unfinished
