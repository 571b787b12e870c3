"""Where the sealed candidates of a search stand, and what peak to expect of each."""

from collections.abc import Sequence
from functools import cached_property
from statistics import fmean

from ..vocabulary import Label
from .candidates import Candidate
from .evidence import Evidence
from .runs import TOO_LARGE, Purpose
from .speeds import Speeds

_EQUALLY_FAST_SHARE = 0.98


class Standings:
    """Which candidates are confirmed, ruled out or still open. An unresolved run rules none out."""

    def __init__(self, evidence: Evidence) -> None:
        self.evidence, self.space = evidence, evidence.space
        self._by_id = self.space.by_id
        self.runs = [run for run in evidence.runs if run.chosen.configuration_id in self._by_id]
        self.results = [run.result for run in self.runs]
        self.speeds = Speeds(evidence)
        self.baseline = self._by_id.get(self.space.baseline or "")

    def has_passed(self, candidate: Candidate) -> bool:
        return bool(self.evidence.passed(candidate.configuration_id))

    def is_excluded(self, candidate: Candidate) -> bool:
        """Whether it needs at least as much memory as a candidate that was too large."""
        return any(candidate.needs_at_least(ceiling) for ceiling in self._ceilings)

    def _is_out(self, candidate: Candidate) -> bool:
        """Whether it is excluded, and has not disproved that by passing every seed."""
        lacks_seeds = bool(self.evidence.missing_seeds(candidate.configuration_id))
        return lacks_seeds and self.is_excluded(candidate)

    def merit(self, candidate: Candidate) -> float | None:
        """The figure that the search maximizes. None for a speed that has not been measured."""
        if not self.space.for_speed:
            return candidate.value
        return mean_speed(self.evidence, candidate.configuration_id)

    @cached_property
    def open(self) -> list[Candidate]:
        """The candidates that are confirmed, or still can be with the runs that are left."""
        evidence = self.evidence
        possible = [
            each
            for each in self.space.candidates
            if not (evidence.has_failed(each.configuration_id) or self._is_out(each))
        ]
        # A fault does not show that the others do not fit, so it lets no last resort run.
        usual = (each for each in self.space.candidates if not each.is_last_resort)
        if not all(evidence.is_too_large(c.configuration_id) or self._is_out(c) for c in usual):
            possible = [each for each in possible if not each.is_last_resort]
        return [each for each in possible if evidence.is_open(each.configuration_id)]

    @cached_property
    def answer(self) -> Candidate | None:
        """The best of the candidates that have passed every run that an answer needs."""
        return self.best([c for c in self.open if self.evidence.is_confirmed(c.configuration_id)])

    @cached_property
    def must_beat_baseline(self) -> bool:
        """Whether the baseline was timed and seems to fit, so that a change needs a clear gain."""
        baseline = self.baseline
        if not (self.space.for_speed and baseline and self.speeds.count(baseline.configuration_id)):
            return False
        return not (
            self.evidence.has_failed(baseline.configuration_id) or self.is_excluded(baseline)
        )

    def best(self, candidates: Sequence[Candidate]) -> Candidate | None:
        """The one to advise. Beside a baseline that fits, it is that unless a gain is clear."""
        if not self.must_beat_baseline:
            return self.leader(candidates)
        gains = {each: self.speeds.gain(each.configuration_id) for each in candidates}
        # The sure part of a gain favours a candidate that was timed often over a lucky one.
        clear = {each: gain.low for each, gain in gains.items() if gain and gain.low > 1}
        return self._smallest_change(clear) or (self.baseline if self.baseline in gains else None)

    def leader(self, candidates: Sequence[Candidate]) -> Candidate | None:
        """The one with the highest merit. A tie goes to more runs, and then to more headroom."""
        merits = {each: merit for each in candidates if (merit := self.merit(each)) is not None}
        if self.space.for_speed and self.baseline:
            return self._smallest_change(merits)

        def rank(each: Candidate) -> tuple[float, int, float]:
            name = each.configuration_id
            return merits[each], len(self.evidence.passed(name)), -self.evidence.peak_mib(name)

        return max(merits, key=rank, default=None)

    def _smallest_change(self, speeds: dict[Candidate, float]) -> Candidate | None:
        """Of those that are as fast as the fastest, the smallest change, then the most headroom."""
        least = _EQUALLY_FAST_SHARE * max(speeds.values(), default=0)
        return min(
            (each for each, speed in speeds.items() if speed >= least),
            key=lambda each: (each.change, self.evidence.peak_mib(each.configuration_id)),
            default=None,
        )

    @cached_property
    def screening_seed(self) -> int:
        """The seed on which new candidates are tried.

        It is the first seed, until one fails where another had passed, and so peaks higher.
        """
        for run in reversed(self.results):
            if run.is_too_large and self.evidence.passed(run.configuration_id):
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

    def may_fit(self, candidate: Candidate) -> bool:
        return (self.expected_mib(candidate) or 0) <= self.space.limit_mib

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

        latest = {
            self._by_id[run.configuration_id]: run.peak_mib
            for run in self.results
            if run.seed == seed and run.peak_mib
        }
        return sorted(latest.items(), key=distance)

    @cached_property
    def _ceilings(self) -> list[Candidate]:
        """The candidates that were too large, except where the same test fitted a heavier one."""
        runs = [(self._by_id[run.chosen.configuration_id], run) for run in self.runs]
        fitted = [(c, run.chosen) for c, run in runs if run.result.label == Label.WITHIN_MARGIN]
        return [
            each
            for each, (failed, result, _) in runs
            if result.label in TOO_LARGE
            and not result.cache_too_small
            and not any(
                other is not each
                and other.needs_at_least(each)
                and passed.seed == failed.seed
                and (passed.purpose == Purpose.PROOF or failed.purpose != Purpose.PROOF)
                for other, passed in fitted
            )
        ]


def mean_speed(evidence: Evidence, name: str) -> float | None:
    speeds = [each.tokens_per_second for each in evidence.results(name) if each.tokens_per_second]
    return fmean(speeds) if speeds else None
