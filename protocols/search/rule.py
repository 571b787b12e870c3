"""Pick a search's next slot, as a pure function of its candidates and the results so far."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from statistics import fmean
from typing import Literal, NamedTuple

from ..vocabulary import Label
from .candidates import Candidate, SearchSpace

# Raise it with any change to what is chosen: an audit replays only choices of its own version.
SEARCH_RULE_VERSION = 1

_SPARE_RUNS = 2  # following a prediction or another seed's peaks may cost this many over bisection
_TIGHT_SHARE = 0.95  # with a peak above this share of the limit, another seed may well fail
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


class NextSlot(NamedTuple):
    """The slot to run next, and why."""

    configuration_id: str
    seed: int
    purpose: Literal["baseline", "screen", "confirm"]


def next_slot(space: SearchSpace, results: Sequence[SlotResult]) -> NextSlot | None:
    """The slot to run after these results, in their order. None when the search is over."""
    known = Standings(space, results)
    if known.runs_left <= 0:
        return None
    return _towards_fastest(known) if space.for_speed else _towards_largest(known)


def _towards_largest(known: Standings) -> NextSlot | None:
    floor = known.best([each for each in known.open if known.screening_seed in known.runs(each)])
    higher = [each for each in known.open if floor is None or each.value > floor.value]
    # Reserve enough runs to confirm the best candidate so far.
    fallback = floor or known.best([each for each in known.open if known.runs(each)])
    if higher and known.runs_left > _runs_to_confirm(known, fallback):
        return NextSlot(_bisect(known, higher).configuration_id, known.screening_seed, "screen")
    return _confirm(known, fallback or (higher[0] if higher else None))


def _towards_fastest(known: Standings) -> NextSlot | None:
    leader = known.best(known.open)
    completed = [run for run in known.results if run.label == Label.WITHIN_MARGIN]
    if len(completed) > 1 and not any(run.tokens_per_second for run in completed):
        return None  # the trainer reports no speed, so more runs would tell nothing
    untimed = [each for each in known.open if not known.runs(each)]
    baseline = next((c for c in untimed if c.configuration_id == known.space.baseline), None)
    likely = [each for each in untimed if not each.is_ruled_out or each is baseline]
    if likely or leader:
        untimed = likely
    reserve = _runs_to_confirm(known, leader)
    is_tight = leader and known.highest_peak_mib(leader) > _TIGHT_SHARE * known.space.limit_mib
    if is_tight and not known.answer:
        reserve *= 2  # if the leader fails on another seed, the runner-up needs its runs too
    if not untimed or known.runs_left <= reserve:
        return _confirm(known, leader or _last_chance(known, untimed, baseline))
    if baseline:
        return NextSlot(baseline.configuration_id, known.screening_seed, "baseline")
    candidate = _next_to_time(known, untimed, leader)
    return NextSlot(candidate.configuration_id, known.screening_seed, "screen")


def _last_chance(
    known: Standings, untimed: list[Candidate], baseline: Candidate | None
) -> Candidate | None:
    """Pick the last candidate: the baseline, the heaviest that should fit, or else the lightest."""
    if baseline and not baseline.is_ruled_out:
        return baseline
    hopeful = [each for each in untimed if known.expected_mib(each) and _may_fit(known, each)]
    return hopeful[-1] if hopeful else next(iter(untimed), None)


def _next_to_time(
    known: Standings, untimed: list[Candidate], leader: Candidate | None
) -> Candidate:
    """Look for the heaviest candidate that fits, and then try other trade-offs near the fastest."""
    timed = [each for each in known.open if known.runs(each)]
    floor = max((each.value for each in timed), default=-math.inf)
    closed = (each for each in known.space.candidates if known.runs(each) and each.value > floor)
    ceiling = min((each.value for each in closed), default=math.inf)
    between = [each for each in untimed if floor < each.value < ceiling]
    if any(_may_fit(known, each) for each in between):
        return _bisect(known, between)
    centre = leader.value if leader else 0

    def least_promising_last(each: Candidate) -> tuple[bool, bool, float]:
        is_lighter = any(other.needs_at_least(each) for other in timed)
        return not _may_fit(known, each), is_lighter, abs(each.value - centre)

    return min(untimed, key=least_promising_last)


def _bisect(known: Standings, rising: list[Candidate]) -> Candidate:
    """Pick the largest candidate that should fit, but stay near the middle.

    Either outcome must leave few enough candidates for plain bisection to finish in the runs that
    it would have needed from the start, plus the spare ones.
    """
    space, seed, count = known.space, known.screening_seed, len(rising)
    allowed = len(space.candidates).bit_length()
    allowed += _SPARE_RUNS * sum(run.label == Label.UNRESOLVED for run in known.results)
    if space.candidates[0].predicted_mib is not None or seed != space.seeds[0]:
        allowed += _SPARE_RUNS
    runs_left = allowed - sum(run.seed == seed for run in known.results)
    reach = 2 ** max(0, runs_left - 1)
    lowest, highest = count - reach, reach - 1
    is_guided = all(known.expected_mib(each) is not None for each in rising)
    if not is_guided or known.has_wrong_expectations or lowest > highest:
        return rising[(count - 1) // 2]
    fitting = [index for index, each in enumerate(rising) if _may_fit(known, each)]
    return rising[min(max(max(fitting, default=0), lowest), highest)]


def _may_fit(known: Standings, candidate: Candidate) -> bool:
    return (known.expected_mib(candidate) or 0) <= known.space.limit_mib


def _runs_to_confirm(known: Standings, candidate: Candidate | None) -> int:
    return len(known.missing_seeds(candidate) if candidate else known.space.seeds)


def _confirm(known: Standings, candidate: Candidate | None) -> NextSlot | None:
    if candidate is None or not (missing := known.missing_seeds(candidate)):
        return None
    seed = known.screening_seed if known.screening_seed in missing else missing[0]
    return NextSlot(candidate.configuration_id, seed, "confirm")
