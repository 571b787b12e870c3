"""The rollout engine's settings, which take a restart, and what timings say of their speed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from .intervals import mean, scatter
from .records import Settings
from .stages import RESTART_COLUMNS
from .timings import LEAST_NOISE, USUAL_NOISE, Estimate

ENGINE_COLUMNS, FUSED_KERNELS = RESTART_COLUMNS[:4], RESTART_COLUMNS[4]
# Two processes differ in speed by a share that no repeat inside one can see. This much is assumed,
# with the weight of so many repeated start-ups, and more if repeated ones show more.
_USUAL_OFFSET, _OFFSET_DEGREES = 0.02, 6

# What is believed before any timing, of the logarithm of the generation's time. For each feature
# (the cache, tensor parallelism, eager mode, the sequences served at once): its slope, the doubt in
# that slope, and the distance over which the curve may bend. These only choose what to try and
# rank what was timed. No interval uses them.
_BELIEFS = ((-0.2, 0.2, 0.5), (0.08, 0.1, 1.5), (0.2, 0.2, 2.0), (-0.2, 0.2, 1.5))
_BEND = 0.05
# The KV cache is what the engine's share leaves beside the weights (as of a 7B model on 80 GB) and
# the few copies of a row of logits that it keeps free for each sequence.
_WEIGHTS_SHARE, _SAMPLER_MIB = 0.17, 4.0


class Engine(NamedTuple):
    """The values of ENGINE_COLUMNS. One that the job does not show is None."""

    utilization: Any
    tensor_parallel: Any
    eager: Any
    sequences: Any

    def columns(self) -> Settings:
        return {name: value for name, value in zip(ENGINE_COLUMNS, self) if value is not None}

    def needs_as_much_as(self, other: Engine) -> bool:
        """Whether it takes at least as much of the card."""
        return (
            self.tensor_parallel == other.tensor_parallel
            and (self.utilization or 0) >= (other.utilization or 0)
            and (self.sequences or 0) >= (other.sequences or 0)
            and bool(self.eager) <= bool(other.eager)
        )

    def has_no_more_cache_than(self, other: Engine) -> bool:
        return (
            (self.tensor_parallel or 1) <= (other.tensor_parallel or 1)
            and (self.utilization or 0) <= (other.utilization or 0)
            and (self.sequences or 0) >= (other.sequences or 0)
        )


def engine_in(settings: Settings) -> Engine:
    return Engine(*(settings.get(name) for name in ENGINE_COLUMNS))


class Speeds:
    """The generation's time by engine, from start-ups with the same prompts and lengths."""

    def __init__(
        self,
        timed: Sequence[tuple[Engine, list[float]]],
        sequences_per_gpu: int,
        capacity_mib: float,
    ) -> None:
        """Each start-up gives its engine, and the logarithms of its timings."""
        self._sequences_per_gpu, self._capacity_mib = sequences_per_gpu, capacity_mib
        squares, self._degrees = scatter(logs for _, logs in timed)
        self.noise = USUAL_NOISE
        if self._degrees:
            self.noise = max(LEAST_NOISE, math.sqrt(squares / self._degrees))
        self._startups: dict[Engine, list[tuple[float, int]]] = {}
        for engine, logs in timed:
            self._startups.setdefault(engine, []).append((mean(logs), len(logs)))
        self.offset = self._offset()
        self.measured = {engine: self._measured(engine) for engine in self._startups}
        self._features = [self._features_of(engine) for engine in self.measured]
        self._fit()

    def startups_of(self, engine: Engine) -> int:
        return len(self._startups.get(engine, ()))

    def startup_error(self, timings: int) -> float:
        """The standard error of one start-up's mean."""
        return math.sqrt(self.offset**2 + self.noise**2 / timings)

    def expected_seconds(self, engine: Engine) -> float:
        """The time that all the timings together suggest, also for an engine that was not tried."""
        features = self._features_of(engine)
        pulls = (_covariance(features, each) for each in self._features)
        return math.exp(self._centre + _believed(features) + _dot(self._weights, list(pulls)))

    def doubt(self, one: Engine, other: Engine) -> float:
        """The standard deviation of the logarithm of the ratio of two engines' expected times."""
        first, second = self._features_of(one), self._features_of(other)
        variance = _covariance(first, first) + _covariance(second, second)
        variance -= 2 * _covariance(first, second)
        pulls = [_covariance(first, each) - _covariance(second, each) for each in self._features]
        return math.sqrt(max(0, variance - math.fsum(x * x for x in _forward(self._factor, pulls))))

    def _offset(self) -> float:
        squares, degrees = _OFFSET_DEGREES * _USUAL_OFFSET**2, _OFFSET_DEGREES
        for startups in self._startups.values():
            more_squares, more = scatter([[centre for centre, _ in startups]])
            squares += more_squares - more * mean([self.noise**2 / n for _, n in startups])
            degrees += more
        return math.sqrt(max(_USUAL_OFFSET**2, squares / degrees))

    def _measured(self, engine: Engine) -> Estimate:
        weights = [self.startup_error(count) ** -2 for _, count in self._startups[engine]]
        centre = _dot(weights, [each for each, _ in self._startups[engine]]) / math.fsum(weights)
        return Estimate(math.exp(centre), math.fsum(weights) ** -0.5, self._degrees)

    def _features_of(self, engine: Engine) -> tuple[float, ...]:
        parallel = engine.tensor_parallel or 1
        # max_num_seqs holds generation back only while an engine has more sequences than that.
        served = min(1, (engine.sequences or math.inf) / (self._sequences_per_gpu * parallel))
        taken = (
            _WEIGHTS_SHARE / parallel + (engine.sequences or 0) * _SAMPLER_MIB / self._capacity_mib
        )
        cache = max((engine.utilization or 1) - taken, (engine.utilization or 1) / 4)
        # Requests run in as many waves as the cache demands, so more of it helps less and less.
        return (
            -math.sqrt(1.6 / cache),
            math.log2(parallel),
            float(bool(engine.eager)),
            math.log(served),
        )

    def _fit(self) -> None:
        """Regress the times on the features, as a Gaussian process."""
        found = list(self.measured.values())
        misses = [math.log(e.seconds) - _believed(f) for e, f in zip(found, self._features)]
        self._centre = mean(misses) if misses else 0
        self._factor: list[list[float]] = []  # Cholesky's, of the timings' covariance
        for features, estimate in zip(self._features, found):
            before = self._features[: len(self._factor)]
            row = _forward(self._factor, [_covariance(features, each) for each in before])
            rest = _covariance(features, features) + estimate.error**2 - _dot(row, row)
            self._factor.append([*row, math.sqrt(rest)])
        self._weights = _forward(self._factor, [miss - self._centre for miss in misses])
        for n in reversed(range(len(found))):
            later = math.fsum(
                self._factor[m][n] * self._weights[m] for m in range(n + 1, len(found))
            )
            self._weights[n] = (self._weights[n] - later) / self._factor[n][n]


def _believed(features: Sequence[float]) -> float:
    return _dot([slope for slope, _, _ in _BELIEFS], features)


def _covariance(one: Sequence[float], other: Sequence[float]) -> float:
    straight, distance = 1.0, 0.0
    for first, second, (_, doubt, reach) in zip(one, other, _BELIEFS):
        straight += doubt**2 * first * second
        distance += ((first - second) / reach) ** 2
    return straight + _BEND**2 * math.exp(-distance / 2)


def _dot(one: Sequence[float], other: Sequence[float]) -> float:
    return math.fsum(first * second for first, second in zip(one, other))


def _forward(factor: Sequence[Sequence[float]], values: Sequence[float]) -> list[float]:
    """Solve a lower triangular system."""
    solved: list[float] = []
    for row, value in zip(factor, values):
        solved.append((value - _dot(row, solved)) / row[-1])
    return solved
