"""How a run's peaks grow from step to step, and when that would take one past the margin limit.

Each stage and GPU is followed separately, since one can grow unseen below another's higher peak.
"""

import math
from bisect import bisect_right
from dataclasses import dataclass, field, replace

import numpy as np

from ...monitors.trace.read import Floats
from ..store.records import PROOF
from .events import Step
from .evidence import Evidence
from .speed import run_speed
from .stage_visits import own_peaks_mib, visit_bounds
from .trend import GpuPeaks, fit_gpus


@dataclass(frozen=True)
class Forecast:
    """When the peak passed the margin limit, or will pass it if the growth lasts."""

    step: int
    seconds: float | None  # since the command began
    at: float | None  # the same moment, in Unix seconds
    passed: bool
    stage: str | None = None  # None if no stage is known to be the one


@dataclass(frozen=True)
class GrowingGpu:
    """A GPU whose growth the peaks of the fullest one do not show."""

    node: str | None  # None if the run has only one
    index: int
    step_peaks_mib: dict[int, float]


def gpu_words(node: str | None, index: int) -> str:
    return f"on GPU {index} of {node}" if node else f"on GPU {index}"


@dataclass(frozen=True)
class StageGrowth:
    """Peaks by step, and their trend. The first step, with the start-up, is not fitted."""

    step_peaks_mib: dict[int, float]  # of the fullest device of any node
    mib_per_step: float | None  # None with too few steps; 0 if noise could explain the trend
    limit: Forecast | None  # None unless the peak has passed the limit, or still grows
    gpu: GrowingGpu | None = None  # set if the trend is one GPU's, not that of `step_peaks_mib`

    def with_gpu(self, subject: str) -> str:
        """`subject`, followed by the GPU that grows if one is named."""
        return f"{subject} {gpu_words(self.gpu.node, self.gpu.index)}" if self.gpu else subject


@dataclass(frozen=True)
class Growth(StageGrowth):
    """The growth of whole steps, and of each stage. `limit` is the earliest of them all."""

    stages: dict[str, StageGrowth] = field(default_factory=dict)

    def growing_stages(self) -> dict[str, StageGrowth]:
        """The stages that grow, the fastest first."""
        growing = [pair for pair in self.stages.items() if (pair[1].mib_per_step or 0) > 0]
        return dict(sorted(growing, key=lambda pair: -(pair[1].mib_per_step or 0)))


def run_growth(evidence: Evidence) -> Growth:
    steps = {number: step for number, step, _ in evidence.sampled_steps() if number > 0}
    ends, latest_seconds = {}, -math.inf
    for number, step in steps.items():
        if step.seconds is not None and step.seconds > latest_seconds:  # a restart may go back
            ends[number] = latest_seconds = step.seconds
    by_stage, unfinished_mib = _stage_peaks(evidence, ends)
    if (evidence.folder / PROOF).exists():  # made-up sequences followed the last step
        unfinished_mib = {}
    limit_mib, latest_step = evidence.launch["rule"]["limit_mib"], max(ends, default=0)
    # Use the clock, because a trainer's own step time may leave out validation and checkpoints.
    pace_seconds = run_speed({n: Step(step.seconds) for n, step in steps.items()}).step_seconds
    places = [
        (node.launch["node"] if evidence.peers else None, device["index"])
        for node, _ in evidence.nodes()
        for device in node.launch["devices"]
    ]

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

    def growth(stage: str | None, peaks: GpuPeaks, unfinished_peak_mib: float) -> StageGrowth:
        mib_per_step, step, column = fit_gpus(peaks, limit_mib, latest_step)
        fullest_mib = peaks.by_step()
        passed = step in fullest_mib
        # A step that failed or still runs may yet go higher, so it counts only above the limit.
        if not passed and unfinished_peak_mib > limit_mib and ends:
            has_no_more_steps = evidence.ended["exit_code"] == 0
            step, passed = latest_step if has_no_more_steps else latest_step + 1, True
        limit = forecast(stage, step, passed) if step else None
        gpu = None if column is None else GrowingGpu(*places[column], peaks.by_step(column))
        return StageGrowth(fullest_mib, mib_per_step, limit, gpu)

    whole = growth(None, _step_peaks(evidence), max(unfinished_mib.values(), default=0))
    names = by_stage if evidence.events.last_stage else ()
    stages = {name: growth(name, by_stage[name], unfinished_mib.get(name, 0)) for name in names}
    limits = [each.limit for each in stages.values() if each.limit]
    if whole.limit and (whole.limit.passed or not limits):  # the stages' samples may not show it
        limits.append(whole.limit)
    limit = min(limits, key=lambda each: (not each.passed, each.step), default=None)
    return Growth(whole.step_peaks_mib, whole.mib_per_step, limit, whole.gpu, stages)


def _step_peaks(evidence: Evidence) -> GpuPeaks:
    steps = np.array(sorted(evidence.events.steps), dtype=np.float64)
    by_node = []
    for node, shift_seconds in evidence.nodes():
        used_mib = node.trace.used_mib
        peaks_mib = np.empty((len(steps), used_mib.shape[1]))
        for row, (_, _, samples) in enumerate(evidence.steps_on(node, shift_seconds)):
            peaks_mib[row] = np.fmax.reduce(used_mib[samples], initial=np.nan)
        by_node.append(peaks_mib)
    return _highest_in_each_step(steps[steps > 0], np.hstack(by_node)[steps > 0])


def _highest_in_each_step(steps: Floats, peaks_mib: Floats) -> GpuPeaks:
    """Merge the consecutive rows of each step, and leave out rows with no sample."""
    is_sampled = ~np.isnan(peaks_mib).all(axis=1)
    distinct, firsts = np.unique(steps[is_sampled], return_index=True)
    return GpuPeaks(distinct, np.fmax.reduceat(peaks_mib[is_sampled], firsts))


def _stage_peaks(
    evidence: Evidence, step_ends: dict[int, float]
) -> tuple[dict[str, GpuPeaks], dict[str, float]]:
    """Each stage's own peaks in each finished step, and its highest since the last of them."""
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
    continues, tails = [False] * len(starts), set()
    for n in range(1, len(starts)):
        begins_step = steps_before[n] > steps_before[n - 1]
        continues[n] = begins_step and stages[n] == stages[n - 1]
        # Between a step's end and the next stage, the trainer is still in that step's last stage.
        ends_within_step = n + 1 < len(starts) and steps_before[n + 1] == steps_before[n]
        if begins_step and entries[n] == entries[n - 1] and ends_within_step:
            tails.add(n)
    for n in tails:
        steps_before[n], continues[n] = steps_before[n - 1], False

    traces = (replace(node.trace, seconds=node.trace.seconds + s) for node, s in evidence.nodes())
    peaks_mib = np.hstack([own_peaks_mib(trace, bounds, continues) for trace in traces])
    fullest_mib = np.fmax.reduce(peaks_mib, axis=1).tolist()
    finished: dict[str, list[int]] = {}  # each stage's visits
    unfinished: dict[str, float] = {}
    for n, (stage, mib) in enumerate(zip(stages, fullest_mib, strict=True)):
        # A short tail may hold what the next stage took just before it was reported.
        if math.isnan(mib) or (n in tails and lengths[n] < lengths[n - 1]):
            continue
        visits = finished.setdefault(stage, [])
        if steps_before[n] < len(numbers):
            visits.append(n)
        else:
            unfinished[stage] = max(mib, unfinished.get(stage, mib))
    steps = np.array([*numbers, math.nan])[steps_before]
    by_stage = {
        stage: _highest_in_each_step(steps[visits], peaks_mib[visits])
        for stage, visits in finished.items()
    }
    return by_stage, unfinished
