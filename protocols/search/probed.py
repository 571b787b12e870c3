"""Pick the slots of a search that probes: its start-ups, and then the proofs of their advice."""

from itertools import count
from typing import NamedTuple

from ..probing.advice import advise, speedup
from ..probing.history import RESPONSE_LENGTH, Advice, ProbeSpace, Startup
from ..probing.records import Settings
from ..probing.startups import failure, next_startup
from .durations import affordable_runs, planned_seconds
from .evidence import Evidence
from .runs import NextSlot, Purpose
from .standings import Standings
from .startups import advised_changes, is_flake, seen_proofs, seen_startups

_TIMEOUT_SHARE = 0.8  # of a run's time limit: the last probe and the shutdown need the rest
_MOST_FAILED_LENGTHS = 2  # after these, bisection narrows down faster than the probes' line


class Advised(NamedTuple):
    """The configuration that the probes advise now."""

    configuration_id: str
    settings: Settings | None  # None for a sealed candidate
    advice: Advice


def next_probing(
    evidence: Evidence, probes: ProbeSpace, seconds_left: float | None
) -> NextSlot | None:
    """The next start-up to probe in. It gets only the time and runs that the proof can spare."""
    space, number = evidence.space, len(evidence.runs)
    after_flake = bool(number) and is_flake(evidence, number)
    if evidence.by_name or (after_flake and not evidence.has_spare):
        return None
    startups = seen_startups(evidence)
    to_keep, to_keep_time_for = _runs_to_keep(evidence, probes, startups)
    if evidence.runs_left <= to_keep:
        return None
    all_seconds, planned = seconds_left, planned_seconds(evidence)
    if seconds_left is not None:
        each = planned or seconds_left / (1 + to_keep_time_for)
        if (seconds_left := seconds_left - to_keep_time_for * each) <= 0:
            return None
    wanted = next_startup(probes, startups, seconds_left, evidence.runs_left - to_keep)
    if wanted is None:
        return None
    orders = wanted.orders.copy()
    orders["seconds"] = min(orders["seconds"], _TIMEOUT_SHARE * space.timeout_seconds)
    if all_seconds is not None and not planned:  # only the probes can show how long a proof takes
        orders["seconds_with_proof"] = all_seconds
    return NextSlot(
        configuration_id=_new_name(evidence, "probe"),
        seed=space.seeds[0],
        purpose=Purpose.PROBE.value,
        settings=wanted.settings,
        probe_orders=orders,
        replaces=number if after_flake else None,
    )


def advised(known: Standings, probes: ProbeSpace) -> Advised | str:
    """What the probes advise after the proofs so far; or why whole runs must decide instead."""
    evidence, space = known.evidence, known.space
    if not (startups := seen_startups(evidence)):
        if any(run.chosen.purpose == Purpose.PROBE for run in evidence.runs):
            return "Faults ended each start-up before it could probe."
        return "There were too few runs or too little time to probe."
    if why := failure(probes, startups):
        return why
    proofs = seen_proofs(evidence)
    advice = _with_proven_changes(evidence, advise(probes, startups, proofs))
    if advice is None:
        return "The probes found no further settings that should fit."
    if not space.for_speed:
        return _advised_length(known, advice)
    name = space.baseline or ""
    is_timed = any(proof.changes == advice.changes for proof in proofs)
    if advice.changes and is_timed and advice.own_fits is not False and evidence.is_open(name):
        # A proof shows each stage's real share of a step, and that can undo a gain.
        gain = speedup(probes, startups, advice.changes, proofs)
        if gain and gain.low <= 1:
            advice = advice._replace(changes={})
    settings = advice.changes or None
    if settings:
        runs = (run for run in evidence.runs if advised_changes(evidence, run) == settings)
        name = next((run.chosen.configuration_id for run in runs), _new_name(evidence, "advice"))
    has_turned_away = any(run.chosen.configuration_id != space.baseline for run in known.runs)
    if has_turned_away or not evidence.is_open(name):
        return "The settings that the probes advised could not be confirmed."
    return Advised(name, settings, advice)


def _with_proven_changes(evidence: Evidence, advice: Advice | None) -> Advice | None:
    """Keep to advice that has passed its proof, even if a later release would advise otherwise."""
    chosen, changes = evidence.runs[-1].chosen, advised_changes(evidence, evidence.runs[-1])
    purposes = {run.chosen.purpose for run in evidence.runs}
    only_proved = purposes.isdisjoint((Purpose.BASELINE, Purpose.SCREEN)) and all(
        evidence.is_confirmed(name) or evidence.is_too_large(name) for name in evidence.by_name
    )
    if changes is None or not only_proved or not evidence.is_confirmed(chosen.configuration_id):
        return advice
    if advice is None:
        return Advice(changes, None, None, []) if chosen.settings else None
    if changes == advice.changes:
        return advice
    left_alone = [effect for effect in advice.loss_effects if not effect.changed]
    return Advice(changes, advice.own_fits, None, left_alone)


def next_proof(evidence: Evidence, target: Advised, seconds_left: float | None) -> NextSlot | None:
    """The next run of the advised configuration. None once it has had all that it wants."""
    name = target.configuration_id
    affordable = affordable_runs(evidence, seconds_left, evidence.is_confirmed(name), name)
    # The seed that last failed is the likeliest to fail again, so it goes first.
    failed = (run.chosen.seed for run in reversed(evidence.runs) if run.result.is_too_large)
    first_seed = next(failed, evidence.space.seeds[0])
    return evidence.confirm(name, affordable, first_seed, target.settings)


def _runs_to_keep(
    evidence: Evidence, probes: ProbeSpace, startups: list[Startup]
) -> tuple[int, int]:
    """The runs that probing must leave to the proofs, and for how many it must leave the time."""
    least, seeds = evidence.space.least_seeds, len(evidence.space.seeds)
    advice = advise(probes, startups) if startups and not failure(probes, startups) else None
    if advice is None:
        return least, least
    # There is something to prove, so the other seeds and a run for a flake come before more probes.
    usual = least + evidence.runs_in_hand
    if evidence.is_near_limit(advice.peak_mib or 0):
        return seeds + evidence.runs_in_hand, max(seeds, usual)
    return max(seeds, usual), usual  # another start-up may still bring the peak near the limit


def _advised_length(known: Standings, advice: Advice) -> Advised | str:
    evidence = known.evidence
    length = advice.changes.get(RESPONSE_LENGTH, known.baseline.value if known.baseline else 0)
    shorter = [each for each in known.open if each.value <= length]
    if sum(map(evidence.has_failed, evidence.by_name)) > _MOST_FAILED_LENGTHS or not shorter:
        return "The length that the probes gave could not be confirmed."
    longest = max((*shorter[-1:], *filter(known.has_passed, known.open)), key=lambda c: c.value)
    return Advised(longest.configuration_id, None, advice)


def _new_name(evidence: Evidence, stem: str) -> str:
    taken = {run.chosen.configuration_id for run in evidence.runs} | evidence.space.by_id.keys()
    return next(name for number in count(1) if (name := f"{stem}{number}") not in taken)
