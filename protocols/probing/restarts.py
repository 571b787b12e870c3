"""Choose the engine and kernels that another start-up promises most for."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import product
from statistics import NormalDist
from typing import Any, NamedTuple

from .advice import chosen_plan
from .engines import ENGINE_COLUMNS, FUSED_KERNELS, Engine
from .evidence import Evidence
from .plans import Leeway, Plan, Planner

_WORTH_A_STARTUP = 0.001  # of a step: the least expected gain to restart for
_USUAL_TIMINGS = 6


class Restart(NamedTuple):
    """An engine to start, and the share of a step that this is expected to gain."""

    promise: float
    engine: Engine


def best_restart(evidence: Evidence) -> Restart | None:
    """The most promising engine to time, for the first time or again."""
    planner, own = Planner(evidence), evidence.own_engine
    if not any(
        planner.plan(fused, own, o) for fused in evidence.studies for o in evidence.choices.offloads
    ):
        planner = Planner(evidence, leeway=Leeway(change_loss=True))  # as the advice will have to
    plans, failed = planner.plans(), [engine for engine, _ in evidence.unstarted]
    trials = [each for each in _trials(planner, bool(plans)) if each[1].engine not in failed]
    if not plans:  # nothing that was tried fits, so speed comes second
        untried = [each for each in trials if each[1].engine not in evidence.engines]
        return Restart(math.inf, min(untried, key=_cost)[1].engine) if untried else None
    if not evidence.speeds.measured:
        return None
    is_untried = own not in evidence.engines and own not in failed
    if is_untried and planner.has_room(own, evidence.choices.launched_offload):
        return Restart(math.inf, own)  # every gain is measured from it
    best_cost, best = plans[0]
    found = [_explored(planner, best_cost, best, *each) for each in trials]
    chosen = chosen_plan(planner)
    if chosen and chosen.engine != best.engine:
        # The fastest so far has yet to show a clear gain, which the less certain side holds back.
        held_back = planner.plan(chosen.fused, chosen.engine, chosen.offload)
        lost = (held_back[0] - best_cost) / planner.step_seconds if held_back else 0
        found.append(Restart(lost / 2, _less_certain(evidence, best.engine, own)))
    found = [
        each
        for each in found
        if each.promise > _WORTH_A_STARTUP and _can_time(evidence, each.engine)
    ]
    return max(found, key=lambda each: each.promise, default=None)


def other_kernels(evidence: Evidence, tried: list[Any]) -> Any:
    """The value of use_fused_kernels that is yet to be tried, or None."""
    return next((each for each in evidence.values(FUSED_KERNELS) if each not in tried), None)


def _variants(evidence: Evidence, for_speed: bool) -> Iterator[Engine]:
    """Engines at the script's utilization. Eager mode and too few sequences only save memory."""
    own, per_gpu = evidence.own_engine, min(evidence.choices.job["step_sequences"].values())
    sizes, modes, counts = map(evidence.values, ENGINE_COLUMNS[1:])
    for size, eager, count in product(sizes, modes, counts):
        enough = next((n for n in counts if n and n >= per_gpu * (size or 1)), counts[-1])
        is_slower = (eager and not own.eager) or count not in (own.sequences, enough)
        if not (for_speed and is_slower):
            yield Engine(own.utilization, size, eager, count)


def _trials(planner: Planner, for_speed: bool) -> list[tuple[float, Plan]]:
    """Each engine that should fit beside some offload, at its own and its largest utilization."""
    evidence, found = planner.evidence, []
    for offload in evidence.choices.offloads:
        engines: list[Engine | None] = list(evidence.engines)
        for engine in _variants(evidence, for_speed):
            engines += [engine, planner.solved(engine, offload)]
        for each in dict.fromkeys(engines):
            if each and planner.has_room(each, offload):
                costed = (planner.plan(fused, each, offload) for fused in evidence.studies)
                found += sorted(filter(None, costed), key=_cost)[:1]
    return found


def _explored(planner: Planner, best_cost: float, best: Plan, cost: float, plan: Plan) -> Restart:
    """The expected gain from timing a plan's engine, and then keeping the better of the two."""
    evidence = planner.evidence
    if plan.engine == best.engine:
        return Restart(0, plan.engine)
    lead = best_cost - cost
    doubt = evidence.speeds.doubt(plan.engine, best.engine)
    # Only a part of the doubt is removed by one more start-up.
    learned = doubt**2 / math.hypot(doubt, evidence.speeds.startup_error(_USUAL_TIMINGS))
    spread = max(1e-9, learned * evidence.rollout_seconds(best.engine))
    normal = NormalDist()
    promise = lead * normal.cdf(lead / spread) + spread * normal.pdf(lead / spread)
    engine = plan.engine
    if engine in evidence.speeds.measured:
        engine = _less_certain(evidence, engine, best.engine)
    return Restart(promise / planner.step_seconds, engine)


def _less_certain(evidence: Evidence, *engines: Engine) -> Engine:
    measured = evidence.speeds.measured
    return max(engines, key=lambda each: measured[each].error if each in measured else -1)


def _can_time(evidence: Evidence, engine: Engine) -> bool:
    """Whether each start-up that it had so far gave a timing."""
    startups = sum(each.engine == engine for each in evidence.probed)
    return startups <= max(0, evidence.speeds.startups_of(engine))


def _cost(costed: tuple[float, Plan]) -> float:
    return costed[0]
