"""Turn what the probes found into the changes to prove, and say what they gain."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import product

from . import lengths
from .evidence import Evidence, probed_startups
from .gains import gain
from .history import RESPONSE_LENGTH, Advice, LossEffect, ProbeSpace, Proof, Startup
from .intervals import Interval, mean
from .loss import TOLERANCE
from .plans import Leeway, Plan, Planner, changes_of, lacking, peaks_of, plan_of
from .records import Settings
from .stages import ROLLOUT, UPDATES

LEAST_GAIN = 1.015  # a step that is less than this much faster is not worth a change
_CLEAR = 1.003  # the least low end: the proof's own shares of a step still move it a little
_FEWEST_CHANGES = 100.0  # a cost of a changed column that no speed makes up for
_LEEWAYS = [  # the least first
    Leeway(),
    *(
        Leeway(
            tight=True, small_step=small_step, change_loss=change_loss, blame_update=blame_update
        )
        for change_loss, blame_update, small_step in product((False, True), repeat=3)
    ),
]


def advise(
    space: ProbeSpace, startups: Sequence[Startup], proofs: Sequence[Proof] = ()
) -> Advice | None:
    """The changes to prove next, or None if nothing that has not failed should fit."""
    if not probed_startups(startups):
        return None
    evidence = Evidence(space, startups)
    own_fits = _own_fits(evidence, proofs)
    if space.goal == RESPONSE_LENGTH:
        length = _longest_length(evidence, proofs)
        if not length:
            return None
        peak = max(_peaks_at(evidence, {}, length).values())
        return Advice(_changes_at(evidence, length), own_fits, _known(peak), [])
    for leeway in _LEEWAYS:
        if plan := chosen_plan(Planner(evidence, proofs, leeway)):
            peak = max(peaks_of(evidence, plan).values())
            effects = _loss_effects(evidence, plan)
            return Advice(changes_of(evidence, plan), own_fits, _known(peak), effects)
    return None


def chosen_plan(planner: Planner) -> Plan | None:
    """The best plan that clearly gains on the one with the fewest changes, or else that one."""
    evidence, plans = planner.evidence, planner.plans()
    must_change, plainest = _own_fits(evidence, planner.failed) is False, plan_of(evidence, {})
    if must_change:
        if not plans:
            return None
        plainest = (planner.plans(_FEWEST_CHANGES) or plans)[0][1]
    for _, plan in plans:
        if plan == plainest:
            break
        found = gain(evidence, _timed(evidence, plainest, plan) if must_change else plainest, plan)
        if found and found.estimate >= LEAST_GAIN:
            # Where something must change anyway, a gain need only be likely: half the interval.
            is_clear = found.low * (found.estimate if must_change else 1) > _CLEAR
            if is_clear and not _has_idle_engine_change(planner, plainest, plan):
                return plan
    return plainest


def speedup(
    space: ProbeSpace, startups: Sequence[Startup], changes: Settings, proofs: Sequence[Proof] = ()
) -> Interval | None:
    """How many times as fast a whole step is with these changes. None if that was not timed."""
    if not changes:
        return Interval(1.0, 1.0, 1.0)
    if not probed_startups(startups) or RESPONSE_LENGTH in changes:
        return None
    evidence = Evidence(space, startups)
    steps = [p.stage_seconds for p in proofs if p.changes == changes and p.stage_seconds]
    stages = [stage for stage in (steps[0] if steps else ()) if all(stage in s for s in steps)]
    real = {stage: mean([step[stage] for step in steps]) for stage in stages}
    if "step" not in real and not evidence.main.timings.rollouts:
        return None  # the training stages' share of a step is unknown
    return gain(evidence, plan_of(evidence, {}), plan_of(evidence, changes), real)


def holding_length(space: ProbeSpace, startups: Sequence[Startup]) -> int | None:
    """The response tokens up to which the script's own settings hold, where they do not fit."""
    if not probed_startups(startups):
        return None
    evidence = Evidence(space, startups)
    choices, memory = evidence.choices, evidence.main.memory
    if evidence.awake_fits(evidence.own_engine, choices.own_offload) is False:
        return 0  # the cache is allocated beforehand, whatever the length
    if not (too_large := memory.too_large()):
        return None
    shorter = lengths.shorter_lengths(choices)
    length = min(lengths.longest_passed(memory, stage, shorter) for stage in too_large)
    if not length:
        shortest = [lengths.case_at(choices, stage, n) for stage in too_large for n in shorter[:1]]
        return 0 if not shorter or False in map(memory.fits, shortest) else None
    return length if lengths.should_hold(memory, length) else None


def _own_fits(evidence: Evidence, proofs: Sequence[Proof]) -> bool | None:
    if any(not proof.fits and not proof.changes for proof in proofs):
        return False
    if evidence.shorter_context():
        return False
    choices = evidence.choices
    found = [evidence.main.memory.own_fits(stage) for stage in choices.stages]
    found.append(evidence.awake_fits(evidence.own_engine, choices.own_offload))
    return False if False in found else (None if None in found else True)


def _timed(evidence: Evidence, plainest: Plan, plan: Plan) -> Plan:
    """The plainest plan, with the other's splits where its own have no timing to compare."""
    timings = evidence.studies[plainest.fused].timings
    untimed = [
        stage for stage, split in plainest.splits.items() if not timings.working(stage, split)
    ]
    return plainest._replace(splits={**plainest.splits, **{s: plan.splits[s] for s in untimed}})


def _has_idle_engine_change(planner: Planner, plainest: Plan, plan: Plan) -> bool:
    """Whether another engine would only ride on the training's gain, with none of its own."""
    speeds = planner.evidence.speeds
    if plan.engine == plainest.engine or plainest.engine not in planner.engines(plan.offload):
        return False
    old, new = plainest.engine, plan.engine
    lead = math.log(speeds.expected_seconds(old) / speeds.expected_seconds(new))
    return (
        speeds.measured[old].seconds < speeds.measured[new].seconds
        or lead < speeds.doubt(old, new) / 2
    )


def _loss_effects(evidence: Evidence, plan: Plan) -> list[LossEffect]:
    gradients, job, effects = evidence.main.gradients, evidence.choices.job, []
    for stage in UPDATES:
        split = plan.splits.get(stage)
        if split is None:
            continue
        changed = not gradients.is_same(stage, split)
        # A difference within the tolerance is rounding, and would understate the effect.
        found = (gradients.differences[stage].get(split), gradients.largest(stage))
        difference = next((each for each in found if each and each > TOLERANCE), None)
        is_own = split == evidence.choices.own[stage]
        if changed or (is_own and gradients.is_closed(stage)):
            effects.append(LossEffect(stage, difference, changed, job["loss_settings"]))
    return effects


def _longest_length(evidence: Evidence, proofs: Sequence[Proof]) -> int:
    space, choices = evidence.space, evidence.choices
    if evidence.awake_fits(evidence.own_engine, choices.own_offload) is False:
        return 0
    allowed = lengths.goal_lengths(choices, space.values.get(RESPONSE_LENGTH))
    cap = choices.job["max_response_tokens"]
    for stage in choices.stages:
        passed = lengths.longest_passed(evidence.main.memory, stage, allowed)
        allowed = [length for length in allowed if length <= passed]
    for proof in (each for each in proofs if not each.fits):
        failed = proof.changes.get(RESPONSE_LENGTH, cap)
        allowed = [length for length in allowed if length < failed]
        expected = _peaks_at(evidence, {}, failed)
        lacks = lacking(space.limit_mib, space.capacity_mib, proof, expected)
        lighter = []
        if ROLLOUT not in lacks and not proof.cache_too_small:
            for length in allowed:
                peaks = _peaks_at(evidence, {}, length)
                if all(expected[stage] - peaks[stage] >= mib for stage, mib in lacks.items()):
                    lighter.append(length)
        # Where the probes do not show what a shorter length saves, halve what is left.
        halfway = (failed + cap) // 2 if failed > cap else failed // 2
        allowed = lighter or [length for length in allowed if length <= halfway] or allowed[:1]
    return next((n for n in reversed(allowed) if lengths.should_hold(evidence.main.memory, n)), 0)


def _changes_at(evidence: Evidence, length: int) -> Settings:
    choices = evidence.choices
    splits = {stage: lengths.split_at(choices, stage, length) for stage in choices.stages}
    more = {} if length == choices.job["max_response_tokens"] else {RESPONSE_LENGTH: length}
    return choices.changes(splits, choices.own_offload, more)


def _peaks_at(evidence: Evidence, changes: Settings, length: int) -> dict[str, float]:
    plan, choices = plan_of(evidence, changes), evidence.choices
    memory = evidence.studies.get(plan.fused, evidence.main).memory
    peaks = {}
    for stage, split in plan.splits.items():
        case = lengths.case_at(choices, stage, length, split)
        peaks[stage] = memory.peak(case._replace(offload=plan.offload))
    return {**peaks, ROLLOUT: evidence.awake_peak(plan.engine, plan.offload)}


def _known(peak_mib: float) -> float | None:
    return round(peak_mib, 1) if math.isfinite(peak_mib) else None
