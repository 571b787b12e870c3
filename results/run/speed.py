"""How fast a run trained. The first step is left out: it compiles, and fills the caches."""

from collections.abc import Mapping
from statistics import fmean
from typing import NamedTuple

from .events import Step

_OWN_SECONDS = "timing_s/step"  # verl's, which leaves out its validation
_TOKENS_IN_STEP = ("perf/total_num_tokens", "tokens")
_TOKENS_SO_FAR = "num_tokens"  # trl's


class Speed(NamedTuple):
    """Of all of a run's GPUs together. None where some step does not say."""

    tokens_per_second: float | None = None
    step_seconds: float | None = None


def run_speed(steps: Mapping[int, Step]) -> Speed:
    pairs = [(steps[n - 1], step) for n, step in steps.items() if n > 1 and n - 1 in steps]
    seconds = [value for pair in pairs if (value := _seconds(*pair)) > 0]
    tokens = [value for pair in pairs if (value := _tokens(*pair)) > 0]
    if not pairs or len(seconds) < len(pairs):
        return Speed()
    rate = _rounded(sum(tokens) / sum(seconds)) if len(tokens) == len(pairs) else None
    return Speed(rate, _rounded(fmean(seconds)))


def mean_speed(values: list[float | None]) -> float | None:
    """Over several runs, if every one has a figure."""
    known = [value for value in values if value is not None]
    return _rounded(fmean(known)) if known and len(known) == len(values) else None


def _seconds(before: Step, step: Step) -> float:
    if _OWN_SECONDS in step.metrics:
        return step.metrics[_OWN_SECONDS]
    return 0 if before.seconds is None or step.seconds is None else step.seconds - before.seconds


def _tokens(before: Step, step: Step) -> float:
    for name in _TOKENS_IN_STEP:
        if name in step.metrics:
            return step.metrics[name]
    is_counted = _TOKENS_SO_FAR in before.metrics and _TOKENS_SO_FAR in step.metrics
    return step.metrics[_TOKENS_SO_FAR] - before.metrics[_TOKENS_SO_FAR] if is_counted else 0


def _rounded(value: float) -> float | None:
    return float(f"{value:.5g}") if value < float("inf") else None
