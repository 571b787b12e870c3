"""What the runs so far show of each candidate."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

from ..vocabulary import Label
from .candidates import Candidate, Space

_TOO_LARGE = (Label.ABOVE_MARGIN, Label.MEMORY_FAILURE)


class Trial(NamedTuple):
    """What came of one slot."""

    configuration_id: str
    seed: int
    label: str
    peak_mib: float | None = None
    tokens_per_second: float | None = None
    cache_too_small: bool = False  # it failed for too *small* a share of the GPU


class Findings:
    """An unresolved run counts neither way. Its candidate can never be proven, so it is left."""

    def __init__(self, space: Space, trials: Sequence[Trial]) -> None:
        self.space, self.trials = space, trials
        self.runs_left = space.max_runs - len(trials)
        self._by_id = {each.configuration_id: each for each in space.candidates}
        self._runs: dict[Candidate, dict[int, Trial]] = defaultdict(dict)
        for trial in trials:
            self._runs[self._by_id[trial.configuration_id]][trial.seed] = trial

    def runs(self, candidate: Candidate) -> dict[int, Trial]:
        return self._runs.get(candidate, {})

    def missing_seeds(self, candidate: Candidate) -> list[int]:
        return [seed for seed in self.space.seeds if seed not in self.runs(candidate)]

    def is_too_large(self, candidate: Candidate) -> bool:
        return any(trial.label in _TOO_LARGE for trial in self.runs(candidate).values())

    def is_excluded(self, candidate: Candidate) -> bool:
        """Whether it needs at least as much as one that was too large."""
        return any(candidate.needs_at_least(ceiling) for ceiling in self._ceilings)

    def speed(self, candidate: Candidate) -> float | None:
        speeds = [t.tokens_per_second for t in self.runs(candidate).values() if t.tokens_per_second]
        return fmean(speeds) if speeds else None

    def highest_peak_mib(self, candidate: Candidate) -> float:
        return max((trial.peak_mib or 0 for trial in self.runs(candidate).values()), default=0)

    @cached_property
    def open(self) -> list[Candidate]:
        """Those that are proven, or still can be with the runs that are left."""
        return [
            each
            for each in self.space.candidates
            if all(trial.label == Label.WITHIN_MARGIN for trial in self.runs(each).values())
            and (missing := len(self.missing_seeds(each))) <= max(0, self.runs_left)
            and not (missing and self.is_excluded(each))
        ]

    @cached_property
    def answer(self) -> Candidate | None:
        """The best of those that are within the margin on every seed."""
        return self.best([each for each in self.open if not self.missing_seeds(each)])

    def best(self, candidates: Sequence[Candidate]) -> Candidate | None:
        """Of equals, the one with more runs, and then with more room."""

        def merit(each: Candidate) -> tuple[float, int, float]:
            goal = self.speed(each) if self.space.for_speed else each.value
            return goal or 0, len(self.runs(each)), -self.highest_peak_mib(each)

        rated = [each for each in candidates if self.speed(each) or not self.space.for_speed]
        return max(rated, key=merit, default=None)

    @cached_property
    def screening_seed(self) -> int:
        """The first; or the latest to fail where another had passed, as it peaks higher."""
        for trial in reversed(self.trials):
            others = self.runs(self._by_id[trial.configuration_id]).values()
            if trial.label in _TOO_LARGE and any(t.label == Label.WITHIN_MARGIN for t in others):
                return trial.seed
        return self.space.seeds[0]

    def expected_mib(self, candidate: Candidate) -> float | None:
        """On the screening seed: the curve, moved to meet that seed's nearest peak."""
        curve = self._curve_mib(candidate)
        for other, peak_mib in self._peaks_near(candidate, self.screening_seed)[:1]:
            there = self._curve_mib(other)
            return None if curve is None or there is None else curve + peak_mib - there
        is_first = self.screening_seed == self.space.seeds[0]
        return curve if is_first or candidate.predicted_mib else None

    @cached_property
    def is_misled(self) -> bool:
        """Whether a candidate that ran out of memory is expected to fit."""
        failed = (
            t for t in self.trials if t.label == Label.MEMORY_FAILURE and not t.cache_too_small
        )
        expected = (self.expected_mib(self._by_id[trial.configuration_id]) for trial in failed)
        return any(mib is not None and mib <= self.space.limit_mib for mib in expected)

    def _curve_mib(self, candidate: Candidate) -> float | None:
        """The prediction, or else the line through the two nearest peaks of one seed."""
        if candidate.predicted_mib is not None:
            return candidate.predicted_mib
        near = self._peaks_near(candidate, self.screening_seed)
        if len(near) < 2:
            near = self._peaks_near(candidate, self.space.seeds[0])
        for other, other_mib in near[1:]:
            nearest, mib = near[0]
            if other.value != nearest.value:
                slope = max(0, (other_mib - mib) / (other.value - nearest.value))
                return mib + slope * (candidate.value - nearest.value)
        return None

    def _peaks_near(self, candidate: Candidate, seed: int) -> list[tuple[Candidate, float]]:
        def distance(peak: tuple[Candidate, float]) -> tuple[bool, float]:
            other = peak[0]
            apart = (other.predicted_mib or other.value) - (
                candidate.predicted_mib or candidate.value
            )
            return other.kind != candidate.kind, abs(apart)

        runs = ((other, by_seed.get(seed)) for other, by_seed in self._runs.items())
        peaks = [(other, trial.peak_mib) for other, trial in runs if trial and trial.peak_mib]
        return sorted(peaks, key=distance)

    @cached_property
    def _ceilings(self) -> list[Candidate]:
        """Those that were too large, unless the same seed fitted one that should need more."""
        runs = [(self._by_id[trial.configuration_id], trial) for trial in self.trials]
        fitted = [(each, trial.seed) for each, trial in runs if trial.label == Label.WITHIN_MARGIN]
        return [
            each
            for each, trial in runs
            if trial.label in _TOO_LARGE
            and not trial.cache_too_small
            and not any(seed == trial.seed and other.needs_at_least(each) for other, seed in fitted)
        ]
