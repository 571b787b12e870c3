"""How fast a run trained. The first step is left out: it compiles, and fills the caches."""

from collections.abc import Mapping
from statistics import fmean
from typing import NamedTuple

from ...protocols.trainers import first_reported, known_metrics
from ...protocols.vocabulary import Stage
from .events import Step

_NOT_TRAINING = (Stage.CHECKPOINT, Stage.VALIDATION)


class Speed(NamedTuple):
    """The speed of all of a run's GPUs together. A figure is None unless every step gives it."""

    tokens_per_second: float | None = None
    step_seconds: float | None = None


def run_speed(steps: Mapping[int, Step], training_only: bool = False) -> Speed:
    """With `training_only`, a step's time leaves out its save and its validation."""
    pairs, timed = _timed_steps(steps), _training_seconds if training_only else _seconds
    seconds = [value for pair in pairs if (value := timed(*pair)) > 0]
    tokens = [value for pair in pairs if (value := _tokens(*pair)) > 0]
    if not pairs or len(seconds) < len(pairs):
        return Speed()
    rate = _rounded(sum(tokens) / sum(seconds)) if len(tokens) == len(pairs) else None
    return Speed(rate, _rounded(fmean(seconds)))


def step_speeds(steps: Mapping[int, Step]) -> list[float] | None:
    """Each timed step's tokens a second, without saves and validation. None unless all give it."""
    speeds = []
    for pair in _timed_steps(steps):
        tokens, seconds = _tokens(*pair), _training_seconds(*pair)
        if tokens <= 0 or seconds <= 0 or not (speed := _rounded(tokens / seconds)):
            return None
        speeds.append(speed)
    return speeds or None


def stage_seconds(steps: Mapping[int, Step]) -> dict[str, float] | None:
    """The time of each stage in a mean timed step, and under `step` that of the whole."""
    if not (whole := run_speed(steps, training_only=True).step_seconds):
        return None
    timed = [_stage_times(step) for _, step in _timed_steps(steps)]
    stages = dict.fromkeys(stage for times in timed for stage in times)
    means = {stage: sum(times.get(stage, 0) / len(timed) for times in timed) for stage in stages}
    of_training = {s: _rounded(mean) or 0 for s, mean in means.items() if s not in _NOT_TRAINING}
    return {**of_training, "step": whole}


def mean_speed(values: list[float | None]) -> float | None:
    """The mean over several runs, or None unless every run has a figure."""
    known = [value for value in values if value is not None]
    return _rounded(fmean(known)) if known and len(known) == len(values) else None


def _timed_steps(steps: Mapping[int, Step]) -> list[tuple[Step, Step]]:
    """Each step but the first, after the step before it."""
    return [(steps[n - 1], steps[n]) for n in sorted(steps) if n > 1 and n - 1 in steps]


def _stage_times(step: Step) -> dict[str, float]:
    names = known_metrics().stage_seconds
    return {stage: step.metrics[name] for stage, name in names if name in step.metrics}


def _training_seconds(before: Step, step: Step) -> float:
    times = _stage_times(step)
    saving, validating = (times.pop(stage, 0) for stage in _NOT_TRAINING)
    seconds = _seconds(before, step) - saving
    # verl timed the validation as a part of the step until 0.5. Only the sum of the parts shows it.
    holds_validation = seconds - sum(times.values()) >= validating
    return seconds - validating if holds_validation else seconds


def _seconds(before: Step, step: Step) -> float:
    if (seconds := first_reported(step.metrics, known_metrics().step_seconds)) is not None:
        return seconds
    return 0 if before.seconds is None or step.seconds is None else step.seconds - before.seconds


def _tokens(before: Step, step: Step) -> float:
    names = known_metrics()
    if (tokens := first_reported(step.metrics, names.step_tokens)) is not None:
        return tokens
    start, end = (first_reported(each.metrics, names.tokens_so_far) for each in (before, step))
    return 0 if start is None or end is None else end - start


def _rounded(value: float) -> float | None:
    return float(f"{value:.5g}") if value < float("inf") else None
