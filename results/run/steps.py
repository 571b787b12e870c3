"""A run's steps, each with the samples that were taken during it."""

from dataclasses import dataclass

import numpy as np

from ...monitors.trace.read import Floats, largest
from .events import Step, clock_was_steady
from .evidence import Evidence

_LOGGED_AT = "rlvram/logged_at"  # our hook adds it to verl's metrics


@dataclass(frozen=True)
class SampledStep:
    """A training step, and the part of the trace that belongs to it."""

    number: int
    metrics: dict[str, float]
    seconds: float | None  # when it ended, if known
    samples: slice  # of the trace: since the step before, so the first includes the start-up

    def peak(self, readings: Floats) -> float | None:
        return largest(readings[self.samples])

    def mean(self, readings: Floats) -> float | None:
        known = readings[self.samples][~np.isnan(readings[self.samples])]
        return float(known.mean()) if known.size else None


def sampled_steps(evidence: Evidence) -> list[SampledStep]:
    steps, start = [], 0
    for number, step in sorted(evidence.events.steps.items()):
        end = start
        if (seconds := _end_seconds(step, evidence)) is not None:
            end = max(start, int(np.searchsorted(evidence.trace.seconds, seconds, "right")))
        steps.append(SampledStep(number, step.metrics, seconds, slice(start, end)))
        start = end
    return steps


def _end_seconds(step: Step, evidence: Evidence) -> float | None:
    if step.seconds is not None or _LOGGED_AT not in step.metrics:
        return step.seconds
    ended = evidence.ended
    seconds = step.metrics[_LOGGED_AT] - ended["origin_at"]
    return seconds if clock_was_steady(ended) and 0 <= seconds <= ended["cleaned_seconds"] else None
