"""How fast a run trained. The first step is left out: it compiles, and fills the caches."""

from collections.abc import Mapping
from statistics import fmean
from typing import NamedTuple

from ...protocols.trainers import first_reported, known_metrics
from .events import Step


class Speed(NamedTuple):
    """The speed of all of a run's GPUs together. A figure is None unless every step gives it."""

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
    """The mean over several runs, or None unless every run has a figure."""
    known = [value for value in values if value is not None]
    return _rounded(fmean(known)) if known and len(known) == len(values) else None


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
