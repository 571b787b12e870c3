"""Pick the next whole run among a search's sealed candidates."""

import math

from ..vocabulary import Label
from .candidates import Candidate
from .durations import affordable_runs
from .rivals import has_safe_gain, runs_to_compare, to_time_again, unsettled_rival
from .runs import NextSlot, Purpose
from .standings import Standings

_DETOUR_RUNS = 2  # following a prediction or another seed's peaks may cost this many over bisection


def next_whole_run(known: Standings, seconds_left: float | None) -> NextSlot | None:
    """The run to make next. When time is short, it is one that confirms the best so far."""
    affordable = affordable_runs(known.evidence, seconds_left, known.answer is not None)
    if known.space.for_speed:
        return _towards_fastest(known, affordable)
    return _towards_largest(known, affordable)


def reports_no_speed(known: Standings) -> bool:
    """Whether a search for speed has seen that more runs would tell it nothing."""
    completed = [run for run in known.results if run.label == Label.WITHIN_MARGIN]
    has_speed = any(run.tokens_per_second for run in completed)
    return known.space.for_speed and len(completed) > 1 and not has_speed


def _towards_largest(known: Standings, affordable: int) -> NextSlot | None:
    seeds_of = known.evidence.passed_seeds
    floor = known.best(
        [c for c in known.open if known.screening_seed in seeds_of(c.configuration_id)]
    )
    higher = [each for each in known.open if floor is None or each.value > floor.value]
    fallback = floor or known.best([each for each in known.open if known.has_passed(each)])
    higher = _worth_starting(known, higher, affordable, fallback)
    if higher and affordable > _runs_to_keep(known, fallback):
        candidate = _bisect(known, higher)
        above = [each for each in higher if each.value > candidate.value]
        is_last = not any(map(known.may_fit, above))
        return _screen(known, candidate, Purpose.SCREEN, is_last or affordable <= 2)
    last_chance = known.baseline if known.baseline in higher else next(iter(higher), None)
    return _confirm(known, fallback or last_chance, affordable)


def _towards_fastest(known: Standings, affordable: int) -> NextSlot | None:
    if reports_no_speed(known):
        return None
    best = known.best(known.open)
    untimed = [each for each in known.open if not known.has_passed(each)]
    baseline = known.baseline if known.baseline in untimed else None
    likely = [each for each in untimed if not each.is_ruled_out or each is baseline]
    if likely or best:
        untimed = likely
    untimed = _worth_starting(known, untimed, affordable, best)
    to_keep = _runs_to_keep(known, best)
    if baseline and baseline in untimed and affordable > to_keep:
        # It is the answer unless a gain is clear, so its proof puts an answer in hand.
        return _screen(known, baseline, Purpose.BASELINE, is_last=True)
    rival = unsettled_rival(known, best)
    # Later timings may undo a gain, and the baseline must then be confirmed instead.
    for_baseline = 0
    if known.must_beat_baseline and known.baseline and best is not known.baseline:
        for_baseline = known.evidence.required_runs(known.baseline.configuration_id)
    to_compare = runs_to_compare(known, best, rival, affordable)
    for_screening = affordable - max(to_keep + for_baseline, to_compare)
    is_tight = best and known.evidence.is_near_limit(known.evidence.peak_mib(best.configuration_id))
    if is_tight and not known.answer:  # if it fails on another seed, the runner-up needs its runs
        for_screening = min(for_screening, affordable - to_keep - (known.space.least_seeds - 1))
    if untimed and for_screening > 0:
        candidate = _next_to_time(known, untimed, known.leader(known.open))
        return _screen(known, candidate, Purpose.SCREEN, is_last=affordable <= 2)
    if rival and (again := to_time_again(known, rival)):
        to_keep += max(0, for_baseline - (again is known.baseline))
        if affordable > to_keep:
            return known.evidence.repeat(again.configuration_id, known.screening_seed)
    if best and for_baseline and not (known.answer or has_safe_gain(known, best)):
        for_both = known.evidence.required_runs(best.configuration_id) + for_baseline
        if for_baseline <= affordable < for_both and known.baseline in known.open:
            best = known.baseline
    return _confirm(known, best or _last_chance(known, untimed), affordable)


def _runs_to_keep(known: Standings, best: Candidate | None) -> int:
    """Reserve enough runs to confirm the best candidate so far, and one for a flake."""
    evidence = known.evidence
    if best is None:
        return known.space.least_seeds
    in_hand = 0 if known.answer else evidence.runs_in_hand
    return evidence.wanted_runs(best.configuration_id) + in_hand


def _worth_starting(
    known: Standings, candidates: list[Candidate], affordable: int, best: Candidate | None
) -> list[Candidate]:
    """Once something fits, leave out the candidates that there is no time or run to confirm."""
    space, evidence = known.space, known.evidence
    runnable = [each for each in candidates if evidence.can_run(each.configuration_id)]
    if best is None or affordable >= len(space.seeds):
        return runnable

    def runs_needed(each: Candidate) -> int:
        name = each.configuration_id
        # A small budget must explore all the same, and the answer then says which seeds it lacks.
        has_room = space.max_runs >= 2 * len(space.seeds)
        if has_room and evidence.is_near_limit(known.expected_mib(each) or 0):
            return len(evidence.missing_seeds(name))
        return evidence.required_runs(name)

    return [each for each in runnable if runs_needed(each) <= affordable]


def _last_chance(known: Standings, untimed: list[Candidate]) -> Candidate | None:
    """Pick the last candidate: the baseline, the heaviest that should fit, or else the lightest."""
    if known.baseline and known.baseline in untimed and not known.baseline.is_ruled_out:
        return known.baseline
    hopeful = [each for each in untimed if known.expected_mib(each) and known.may_fit(each)]
    return hopeful[-1] if hopeful else next(iter(untimed), None)


def _next_to_time(
    known: Standings, untimed: list[Candidate], leader: Candidate | None
) -> Candidate:
    """Look for the heaviest candidate that fits, and then try other trade-offs near the fastest."""
    evidence = known.evidence
    timed = [each for each in known.open if known.has_passed(each)]
    floor = max((each.value for each in timed), default=-math.inf)
    closed = (c for c in known.space.candidates if not evidence.can_run(c.configuration_id))
    ceiling = min((each.value for each in closed if each.value > floor), default=math.inf)
    between = [each for each in untimed if floor < each.value < ceiling]
    if any(map(known.may_fit, between)):
        return _bisect(known, between)
    centre = leader.value if leader else 0

    def least_promising_last(each: Candidate) -> tuple[bool, bool, float]:
        is_lighter = any(other.needs_at_least(each) for other in timed)
        return not known.may_fit(each), is_lighter, abs(each.value - centre)

    return min(untimed, key=least_promising_last)


def _bisect(known: Standings, rising: list[Candidate]) -> Candidate:
    """Pick the largest candidate that should fit, but stay near the middle.

    Either outcome must leave few enough candidates for plain bisection to finish in the runs that
    it would have needed from the start, plus those allowed for a detour.
    """
    space, seed, count = known.space, known.screening_seed, len(rising)
    allowed = len(space.candidates).bit_length()
    allowed += _DETOUR_RUNS * sum(run.label == Label.UNRESOLVED for run in known.results)
    if space.candidates[0].predicted_mib is not None or seed != space.seeds[0]:
        allowed += _DETOUR_RUNS
    runs_left = allowed - sum(run.seed == seed for run in known.results)
    reach = 2 ** max(0, runs_left - 1)
    lowest, highest = count - reach, reach - 1
    is_guided = all(known.expected_mib(each) is not None for each in rising)
    if not is_guided or known.has_wrong_expectations or lowest > highest:
        return rising[(count - 1) // 2]
    fitting = [index for index, each in enumerate(rising) if known.may_fit(each)]
    return rising[min(max(max(fitting, default=0), lowest), highest)]


def _screen(known: Standings, candidate: Candidate, purpose: Purpose, is_last: bool) -> NextSlot:
    """Try a candidate, as a proof if the run is likely its last or a proof has been too large."""
    name = candidate.configuration_id
    proofs = (run for run in known.runs if run.chosen.purpose == Purpose.PROOF)
    needs_proofs = any(
        run.result.is_too_large and known.evidence.passed(run.result.configuration_id)
        for run in proofs
    )
    is_last = is_last and known.space.least_seeds == 1
    if known.evidence.lacks_proof(name) and (is_last or needs_proofs):
        purpose = Purpose.PROOF
    return known.evidence.slot(name, purpose, known.screening_seed)


def _confirm(known: Standings, candidate: Candidate | None, affordable: int) -> NextSlot | None:
    if candidate is None:
        return None
    return known.evidence.confirm(candidate.configuration_id, affordable, known.screening_seed)
