"""What the runs so far show about each candidate of a search."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

from ..vocabulary import Label
from .candidates import Candidate, SearchSpace

_TOO_LARGE = (Label.ABOVE_MARGIN, Label.MEMORY_FAILURE)


class SlotResult(NamedTuple):
    """How one slot's run ended. A choice record stores these fields under `previous`."""

    configuration_id: str
    seed: int
    label: str = Label.UNRESOLVED.value
    peak_mib: float | None = None
    tokens_per_second: float | None = None
    cache_too_small: bool = False  # it failed because the KV cache got too little of the GPU


class Standings:
    """Which candidates are proven, ruled out or still open, after the given runs.

    An unresolved run rules out no other candidate, but its own can no longer be proven.
    """

    def __init__(self, space: SearchSpace, results: Sequence[SlotResult]) -> None:
        self.space, self.results = space, results
        self.runs_left = space.max_runs - len(results)
        self._by_id = {each.configuration_id: each for each in space.candidates}
        self._runs: dict[Candidate, dict[int, SlotResult]] = defaultdict(dict)
        for run in results:
            self._runs[self._by_id[run.configuration_id]][run.seed] = run

    def runs(self, candidate: Candidate) -> dict[int, SlotResult]:
        """The candidate's results, by seed."""
        return self._runs.get(candidate, {})

    def missing_seeds(self, candidate: Candidate) -> list[int]:
        return [seed for seed in self.space.seeds if seed not in self.runs(candidate)]

    def is_too_large(self, candidate: Candidate) -> bool:
        return any(run.label in _TOO_LARGE for run in self.runs(candidate).values())

    def is_excluded(self, candidate: Candidate) -> bool:
        """Whether it needs at least as much memory as a candidate that was too large."""
        return any(candidate.needs_at_least(ceiling) for ceiling in self._ceilings)

    def speed(self, candidate: Candidate) -> float | None:
        speeds = [r.tokens_per_second for r in self.runs(candidate).values() if r.tokens_per_second]
        return fmean(speeds) if speeds else None

    def merit(self, candidate: Candidate) -> float | None:
        """The figure that the search maximizes. None for a speed that has not been measured."""
        return self.speed(candidate) if self.space.for_speed else candidate.value

    def highest_peak_mib(self, candidate: Candidate) -> float:
        return max((run.peak_mib or 0 for run in self.runs(candidate).values()), default=0)

    @cached_property
    def open(self) -> list[Candidate]:
        """The candidates that are proven, or still can be with the runs that are left."""
        return [
            each
            for each in self.space.candidates
            if all(run.label == Label.WITHIN_MARGIN for run in self.runs(each).values())
            and (missing := len(self.missing_seeds(each))) <= max(0, self.runs_left)
            and not (missing and self.is_excluded(each))
        ]

    @cached_property
    def answer(self) -> Candidate | None:
        """The best candidate that is within the margin on every seed."""
        return self.best([each for each in self.open if not self.missing_seeds(each)])

    def best(self, candidates: Sequence[Candidate]) -> Candidate | None:
        """The one with the highest merit. A tie goes to more runs, and then to more headroom."""
        return max(
            (each for each in candidates if self.merit(each) is not None),
            key=lambda each: (self.merit(each), len(self.runs(each)), -self.highest_peak_mib(each)),
            default=None,
        )

    @cached_property
    def screening_seed(self) -> int:
        """The seed on which new candidates are tried.

        It is the first seed, until one fails where another had passed, and so peaks higher.
        """
        for run in reversed(self.results):
            others = self.runs(self._by_id[run.configuration_id]).values()
            if run.label in _TOO_LARGE and any(r.label == Label.WITHIN_MARGIN for r in others):
                return run.seed
        return self.space.seeds[0]

    def expected_mib(self, candidate: Candidate) -> float | None:
        """The peak to expect on the screening seed: the estimate, less its nearest known error."""
        estimate = self._estimate_mib(candidate)
        if peaks := self._peaks_near(candidate, self.screening_seed):
            nearest, peak_mib = peaks[0]
            there = self._estimate_mib(nearest)
            return None if estimate is None or there is None else estimate + peak_mib - there
        is_first = self.screening_seed == self.space.seeds[0]
        return estimate if is_first or candidate.predicted_mib else None

    @cached_property
    def has_wrong_expectations(self) -> bool:
        """Whether a candidate that ran out of memory is still expected to fit."""
        failed = (
            r for r in self.results if r.label == Label.MEMORY_FAILURE and not r.cache_too_small
        )
        expected = (self.expected_mib(self._by_id[run.configuration_id]) for run in failed)
        return any(mib is not None and mib <= self.space.limit_mib for mib in expected)

    def _estimate_mib(self, candidate: Candidate) -> float | None:
        """The sealed prediction, or else the line through the two nearest peaks of one seed."""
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
        """The peaks measured on one seed, starting with that of the most similar candidate."""
        own = candidate.predicted_mib or candidate.value

        def distance(peak: tuple[Candidate, float]) -> tuple[bool, float]:
            other = peak[0]
            return other.kind != candidate.kind, abs((other.predicted_mib or other.value) - own)

        runs = ((other, by_seed.get(seed)) for other, by_seed in self._runs.items())
        peaks = [(other, run.peak_mib) for other, run in runs if run and run.peak_mib]
        return sorted(peaks, key=distance)

    @cached_property
    def _ceilings(self) -> list[Candidate]:
        """The candidates that were too large, except where the same seed fitted a heavier one."""
        runs = [(self._by_id[run.configuration_id], run) for run in self.results]
        fitted = [(each, run.seed) for each, run in runs if run.label == Label.WITHIN_MARGIN]
        return [
            each
            for each, run in runs
            if run.label in _TOO_LARGE
            and not run.cache_too_small
            and not any(seed == run.seed and other.needs_at_least(each) for other, seed in fitted)
        ]
