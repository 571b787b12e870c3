"""The rule of a search: from what is sealed and the runs so far, the next slot. It is pure."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from ..vocabulary import Label
from .candidates import Candidate, Space
from .findings import Findings, Trial

# Raise it with any change to what is chosen: an audit replays only choices of its own version.
SEARCH_RULE_VERSION = 1

_SPARE_PROBES = 2  # over bisection's, for following a prediction or another seed's peaks
_TIGHT_SHARE = 0.95  # of the limit: above it, another seed may well fail


class Step(NamedTuple):
    """A slot to run, and what for."""

    configuration_id: str
    seed: int
    purpose: Literal["baseline", "screen", "confirm"]


def next_step(space: Space, trials: Sequence[Trial]) -> Step | None:
    """None when the search is over."""
    found = Findings(space, trials)
    if found.runs_left <= 0:
        return None
    return _towards_fastest(found) if space.for_speed else _towards_largest(found)


def _towards_largest(found: Findings) -> Step | None:
    floor = found.best([each for each in found.open if _is_screened(found, each)])
    higher = [each for each in found.open if floor is None or each.value > floor.value]
    # What would be proven if the runs were to end: it keeps the runs that it needs.
    fallback = floor or found.best([each for each in found.open if found.runs(each)])
    if higher and found.runs_left > _runs_to_keep(found, fallback):
        return _screen(found, _probe(found, higher))
    return _confirm(found, fallback or (higher[0] if higher else None))


def _towards_fastest(found: Findings) -> Step | None:
    leader = found.best(found.open)
    completed = [trial for trial in found.trials if trial.label == Label.WITHIN_MARGIN]
    if len(completed) > 1 and not any(trial.tokens_per_second for trial in completed):
        return None  # the trainer reports no speed, so more runs would tell nothing
    untimed = [each for each in found.open if not found.runs(each)]
    baseline = next((c for c in untimed if c.configuration_id == found.space.baseline), None)
    likely = [each for each in untimed if not each.is_ruled_out or each is baseline]
    untimed = likely if likely or leader else untimed
    reserve = _runs_to_keep(found, leader)
    if leader and found.highest_peak_mib(leader) > _TIGHT_SHARE * found.space.limit_mib:
        reserve *= 1 if found.answer else 2
    if not untimed or found.runs_left <= reserve:
        return _confirm(found, leader or _last_chance(found, untimed, baseline))
    if baseline:
        return Step(baseline.configuration_id, found.screening_seed, "baseline")
    return _screen(found, _next_to_time(found, untimed, leader))


def _last_chance(
    found: Findings, untimed: list[Candidate], baseline: Candidate | None
) -> Candidate | None:
    """With runs for one candidate: the baseline, the heaviest that should fit, or the least."""
    if baseline and not baseline.is_ruled_out:
        return baseline
    hopeful = [each for each in untimed if found.expected_mib(each) and _may_fit(found, each)]
    return hopeful[-1] if hopeful else next(iter(untimed), None)


def _next_to_time(found: Findings, untimed: list[Candidate], leader: Candidate | None) -> Candidate:
    """First the heaviest that fits, then other trade-offs near the fastest, and then the rest."""
    floor = max((each.value for each in found.open if found.runs(each)), default=-math.inf)
    closed = (each for each in found.space.candidates if found.runs(each) and each.value > floor)
    ceiling = min((each.value for each in closed), default=math.inf)
    between = [each for each in untimed if floor < each.value < ceiling]
    if any(_may_fit(found, each) for each in between):
        return _probe(found, between)
    centre, timed = leader.value if leader else 0, [c for c in found.open if found.runs(c)]

    def doubt(each: Candidate) -> tuple[bool, bool, float]:
        is_lighter = any(other.needs_at_least(each) for other in timed)
        return not _may_fit(found, each), is_lighter, abs(each.value - centre)

    return min(untimed, key=doubt)


def _probe(found: Findings, rising: list[Candidate]) -> Candidate:
    """The largest that should fit, but never so far from the middle that bisection is beaten."""
    count, expected = len(rising), [found.expected_mib(each) for each in rising]
    reach = 2 ** max(0, _probes_left(found) - 1)
    lowest, highest = count - reach, reach - 1
    if None in expected or found.is_misled or lowest > highest:
        return rising[(count - 1) // 2]
    fitting = [index for index, each in enumerate(rising) if _may_fit(found, each)]
    return rising[min(max(max(fitting, default=0), lowest), highest)]


def _probes_left(found: Findings) -> int:
    space, seed = found.space, found.screening_seed
    has_guide = space.candidates[0].predicted_mib is not None or seed != space.seeds[0]
    unresolved = sum(trial.label == Label.UNRESOLVED for trial in found.trials)
    spare = _SPARE_PROBES * (has_guide + unresolved)
    return len(space.candidates).bit_length() + spare - sum(t.seed == seed for t in found.trials)


def _may_fit(found: Findings, candidate: Candidate) -> bool:
    return (found.expected_mib(candidate) or 0) <= found.space.limit_mib


def _is_screened(found: Findings, candidate: Candidate) -> bool:
    return found.screening_seed in found.runs(candidate)


def _runs_to_keep(found: Findings, candidate: Candidate | None) -> int:
    return len(found.missing_seeds(candidate) if candidate else found.space.seeds)


def _screen(found: Findings, candidate: Candidate) -> Step:
    return Step(candidate.configuration_id, found.screening_seed, "screen")


def _confirm(found: Findings, candidate: Candidate | None) -> Step | None:
    if candidate is None or not (missing := found.missing_seeds(candidate)):
        return None
    seed = found.screening_seed if found.screening_seed in missing else missing[0]
    return Step(candidate.configuration_id, seed, "confirm")
