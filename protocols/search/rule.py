"""Pick a search's next slot, as a pure function of its candidates and the results so far."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from ..vocabulary import Label
from .candidates import Candidate, SearchSpace
from .standings import SlotResult, Standings

# Raise it with any change to what is chosen: an audit replays only choices of its own version.
SEARCH_RULE_VERSION = 1

_SPARE_RUNS = 2  # following a prediction or another seed's peaks may cost this many over bisection
_TIGHT_SHARE = 0.95  # with a peak above this share of the limit, another seed may well fail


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
