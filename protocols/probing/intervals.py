"""Confidence intervals of ratios of times, from Student's t."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from statistics import NormalDist
from typing import NamedTuple


class Interval(NamedTuple):
    """A ratio, and the range that holds it."""

    low: float
    estimate: float
    high: float


def t_quantile(probability: float, degrees: float) -> float:
    """The value that Student's t stays under with this probability, which is at least a half."""
    whole = max(1, int(min(degrees, 200)))  # rounding down only widens an interval
    low, high = 0.0, math.pi / 2
    for _ in range(44):
        angle = (low + high) / 2
        if _central_share(angle, whole) < 2 * probability - 1:
            low = angle
        else:
            high = angle
    return math.sqrt(whole) * math.tan(low)


def _central_share(angle: float, degrees: int) -> float:
    """The chance that |t| is under sqrt(degrees) × tan(angle), which is a finite series."""
    cosine, odd = math.cos(angle), degrees % 2
    term, total = (cosine if odd else 1.0), 0.0
    for power in range(odd, degrees - 1, 2):
        total += term
        term *= cosine * cosine * (power + 1) / (power + 2)
    total *= math.sin(angle)
    return (angle + total) * 2 / math.pi if odd else total


def expected_best(count: int) -> float:
    """By how many standard errors the best of so many equals is expected to lead their mean."""
    return NormalDist().inv_cdf((count - 0.375) / (count + 0.25)) if count > 1 else 0.0


def mean(values: Sequence[float]) -> float:
    return math.fsum(values) / len(values)


def scatter(groups: Iterable[Sequence[float]]) -> tuple[float, int]:
    """The sum of squares about each group's own mean, and its degrees of freedom."""
    squares, degrees = 0.0, 0
    for group in groups:
        if len(group) > 1:
            centre = mean(group)
            squares += math.fsum((value - centre) ** 2 for value in group)
            degrees += len(group) - 1
    return squares, degrees


def joint_degrees(parts: Sequence[tuple[float, float]]) -> float:
    """The degrees of freedom of a sum of variances, each given with its own (Satterthwaite)."""
    spread = math.fsum(variance**2 / degrees for variance, degrees in parts)
    return math.fsum(variance for variance, _ in parts) ** 2 / spread + 1e-9 if spread else math.inf


def ratio_interval(
    above: Sequence[float],
    below: Sequence[float],
    confidence: float = 0.95,
    least_noise: float = 0.0,
) -> Interval | None:
    """The ratio of two geometric means, with Welch's interval. None if nothing shows the noise.

    A side with one value borrows the other's noise. `least_noise` is a floor under the standard
    deviation of one value's logarithm.
    """
    sides = [[math.log(value) for value in side] for side in (above, below)]
    pooled_squares, pooled_degrees = scatter(sides)
    if not (above and below and pooled_degrees):
        return None
    parts = []
    for side in sides:
        squares, degrees = scatter([side]) if len(side) > 1 else (pooled_squares, pooled_degrees)
        parts.append((max(squares / degrees, least_noise**2) / len(side), degrees))
    reach = t_quantile((1 + confidence) / 2, min(joint_degrees(parts), pooled_degrees))
    reach *= math.sqrt(parts[0][0] + parts[1][0])
    centre = mean(sides[0]) - mean(sides[1])
    return Interval(math.exp(centre - reach), math.exp(centre), math.exp(centre + reach))
