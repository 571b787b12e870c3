"""Compare the speeds of whole runs with the baseline's, allowing for their noise."""

import math
from collections.abc import Iterable
from functools import cached_property
from statistics import NormalDist, fmean

from ..probing.intervals import Interval, scatter, t_quantile
from .evidence import Evidence

# These are standard deviations of the logarithm of a speed.
_WORST_STEP_NOISE = 0.10  # nine in ten public logs of verl show less
_RUN_OFFSET = 0.03  # what all steps of one run may share, and its steps cannot show
_LEAST_NOISE = 0.005
# The chance that an equally fast candidate seems faster at one look. A search looks many times.
_FALSE_GAIN_CHANCE = 0.02
_MEASURED_NOISE_SHARE = 0.25  # of that chance, where the noise is measured: it may be low by luck


class Speeds:
    """The measured speeds of a search's candidates. Each run is one sample."""

    def __init__(self, evidence: Evidence) -> None:
        self._baseline = evidence.space.baseline
        self._logs: dict[str, list[float]] = {}
        self._step_logs: list[list[float]] = []
        self._tried: dict[str, int] = {}  # how many rivals had been timed by each one's last run
        self._reaches: dict[int, float] = {}
        for _, result, _ in evidence.runs:
            name = result.configuration_id
            if result.tokens_per_second and name in evidence.space.by_id:
                self._logs.setdefault(name, []).append(math.log(result.tokens_per_second))
                self._step_logs.append([math.log(s) for s in result.step_speeds or () if s > 0])
                self._tried[name] = len(self._logs.keys() - {self._baseline})

    def count(self, name: str | None) -> int:
        return len(self._logs.get(name or "", ()))

    def gain(self, name: str) -> Interval | None:
        """A candidate's speed as a multiple of the baseline's. None unless both were timed."""
        return self.ratio(name, self._baseline) if self._baseline else None

    def ratio(self, above: str, below: str) -> Interval | None:
        """The ratio of two speeds. The more candidates `above` was picked from, the wider it is."""
        if not (self.count(above) and self.count(below)):
            return None
        if above == below:
            return Interval(1.0, 1.0, 1.0)
        difference = fmean(self._logs[above]) - fmean(self._logs[below])
        scale = math.sqrt(1 / self.count(above) + 1 / self.count(below))
        if (tried := max(1, self._tried[above])) not in self._reaches:
            # All are compared with the same timings of the baseline, so their errors overlap.
            self._reaches[tried] = self._reach(_FALSE_GAIN_CHANCE / math.sqrt(tried))
        width = scale * self._reaches[tried]
        return Interval(*(math.exp(difference + side * width) for side in (-1, 0, 1)))

    @property
    def is_quiet(self) -> bool:
        """Whether repeats have shown so little noise that two runs time a candidate well."""
        noise, degrees = self._between_runs
        return degrees >= 2 and noise < 0.01

    @cached_property
    def _between_runs(self) -> tuple[float, int]:
        return _pooled(self._logs.values())

    def _reach(self, chance: float) -> float:
        """How far noise moves one run's figure, by the best of three ways to know the noise.

        Without data it is as bad as real jobs get. The steps of each run show all but its offset,
        and repeated runs show all of it. No way may claim less noise than the data show.
        """
        steps = max(1, min(map(len, self._step_logs)))
        between, run_degrees = self._between_runs
        within, step_degrees = _pooled(self._step_logs)
        shown = max(between, within / math.sqrt(steps), _LEAST_NOISE)
        assumed = math.hypot(_WORST_STEP_NOISE / math.sqrt(steps), _RUN_OFFSET)
        reaches = [NormalDist().inv_cdf(1 - chance) * max(shown, assumed)]
        probability = 1 - chance * _MEASURED_NOISE_SHARE
        if step_degrees:
            noise = max(shown, math.hypot(within / math.sqrt(steps), _RUN_OFFSET))
            reaches.append(t_quantile(probability, step_degrees) * noise)
        if run_degrees > 1:  # two runs agree by chance too often
            reaches.append(t_quantile(probability, run_degrees) * shown)
        return min(reaches)


def _pooled(groups: Iterable[list[float]]) -> tuple[float, int]:
    """The standard deviation within groups, and its degrees of freedom."""
    squares, degrees = scatter(groups)
    return math.sqrt(squares / degrees) if degrees else 0, degrees
