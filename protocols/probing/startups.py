"""Choose the next start-up that probes, and say when probing has failed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from .engines import ENGINE_COLUMNS, FUSED_KERNELS, Engine
from .evidence import AWAKE, Evidence, probed_startups
from .history import RESPONSE_LENGTH, SPEED, NextStartup, ProbeSpace, Startup
from .memory import Case
from .plans import Planner
from .proof_time import proof_length
from .records import OK, WORST_CASE, ProbeOrders, ProbeResult, Settings
from .restarts import best_restart, other_kernels
from .stages import SPLIT_COLUMNS, UTILIZATION

_MOST_DEATHS = 3  # start-ups that a probe may end before the search makes do with what it has
_FIRST_SHARE = 0.4  # of the time, for the first start-up, if others may follow
_UNLIMITED_SECONDS, _UNLIMITED_AIM_SECONDS = 7 * 86400.0, 7200.0  # for a search with no deadline
_LEAST_ROLLOUTS, _USUAL_ROLLOUTS = 4, 5  # in the time of a restart, with its warm-up


def next_startup(
    space: ProbeSpace, startups: Sequence[Startup], seconds_left: float | None, runs_left: int
) -> NextStartup | None:
    """The next start-up within the time and the runs that probing may use, or None."""
    if (
        runs_left < 1
        or (seconds_left is not None and seconds_left <= 0)
        or _refusal(space, startups)
    ):
        return None
    orders = ProbeOrders(
        goal=space.goal,
        limit_mib=space.limit_mib,
        capacity_mib=space.capacity_mib,
        on_gpus=space.on_gpus,
        seconds=_UNLIMITED_SECONDS if seconds_left is None else seconds_left,
        held=list(space.held),
        values=dict(space.values),
        lengths=None,
        earlier=[],
    )
    aim_seconds = _UNLIMITED_AIM_SECONDS if seconds_left is None else seconds_left
    may_restart = space.on_gpus and space.goal == SPEED
    listed = {**space.restarts, **space.values} if may_restart and runs_left > 1 else {}
    varied = {name for name, each in listed.items() if name not in space.held and each}
    orders["compare_rollout"] = not varied.isdisjoint(ENGINE_COLUMNS)
    orders["compare_kernels"] = FUSED_KERNELS in varied
    is_shared = orders["compare_rollout"] or orders["compare_kernels"]
    orders["aim_seconds"] = round(aim_seconds * (_FIRST_SHARE if is_shared else 1), 1)
    if not probed_startups(startups):
        settings = _next_on_the_ladder(space, startups)
        return None if settings is None else NextStartup(settings, orders)

    evidence = Evidence(space, startups)
    if orders["seconds"] < 1.25 * max(each.job["seconds_to_start"] for each in evidence.probed):
        return None
    orders["lengths"] = evidence.probed[0].job["lengths"]
    has_ended = any(each.startup.log and each.startup.log["ended"] for each in evidence.probed)
    if not has_ended and (going_on := _after_a_death(evidence, startups, orders)):
        return going_on
    if failure(space, startups):
        return None
    if may_restart and (restart := _restart(evidence, startups, orders, aim_seconds, runs_left)):
        return restart
    offloads = evidence.choices.offloads
    if any(evidence.awake_fits(e, o) is not False for e in evidence.engines for o in offloads):
        return None
    settings = _leaner_start(space, startups)  # the engine started, but is above the margin
    return None if settings is None else NextStartup(settings, orders)


def failure(space: ProbeSpace, startups: Sequence[Startup]) -> str:
    """Why the probes give no advice, so that whole runs must. It is empty if they do."""
    if reason := _refusal(space, startups):
        return reason
    if not startups:
        return "No time or run was left for a start-up that probes."
    if not probed_startups(startups):
        if startups[-1].cache_too_small:
            return "The engine's KV cache was too small in each start-up that could be tried."
        if startups[-1].out_of_memory:
            return "Each start-up that could be tried ran out of memory before its first probe."
        return "The start-up ended before its first probe."
    study = Evidence(space, startups).main
    for stage in study.choices.stages:
        if all(case.stage != stage for case in study.memory.measured):
            failed = [r for r in study.results if r["stage"] == stage and r["outcome"] != OK]
            if not failed:
                return f"The start-up ended before it had probed {stage}."
            detail = failed[0]["detail"].strip().partition("\n")[0].rstrip(".")
            return f"No probe of {stage} succeeded ({detail or failed[0]['outcome']})."
    return ""


def proof_seconds(startups: Sequence[Startup], hopeful: bool = False) -> float | None:
    """How long the proof should take, or with `hopeful` the least that it is likely to."""
    if not any(each.results for each in probed_startups(startups)):
        return None
    study = Evidence(ProbeSpace(SPEED, 1, 1, False, [], [], {}, {}), startups).main
    return proof_length(study.choices, study.results, study.timings, hopeful)


def _refusal(space: ProbeSpace, startups: Sequence[Startup]) -> str:
    if space.goal not in (SPEED, RESPONSE_LENGTH):
        return f"Probes cannot look for the largest {space.goal}."
    if probed_startups(startups):
        return ""
    return next(
        (each.log["unavailable"] for each in startups if each.log and each.log["unavailable"]), ""
    )


def _next_on_the_ladder(space: ProbeSpace, startups: Sequence[Startup]) -> Settings | None:
    if not startups:
        return space.starts[0]
    if startups[-1].cache_too_small:
        is_untried = all(each.settings != space.starts[-1] for each in startups)
        return (
            space.starts[-1]
            if is_untried and _last_has_more_cache(space, startups[-1].settings)
            else None
        )
    return _leaner_start(space, startups) if startups[-1].out_of_memory else None


def _last_has_more_cache(space: ProbeSpace, than: Settings) -> bool:
    """A start that names no utilization has the script's, which is not known before a job is."""
    last = space.starts[-1]
    if UTILIZATION in last and UTILIZATION in than:
        return bool(last[UTILIZATION] > than[UTILIZATION])
    before = [each[UTILIZATION] for each in space.starts[:-1] if UTILIZATION in each]
    return "max_model_len" in last or last.get(UTILIZATION, 0) > min(before, default=0)


def _leaner_start(space: ProbeSpace, startups: Sequence[Startup]) -> Settings | None:
    starts, tried = space.starts, [each.settings for each in startups]
    if len(starts) > 1:
        before, last = starts[-2].get(UTILIZATION), starts[-1].get(UTILIZATION, 0)
        if "max_model_len" in starts[-1] or (before is not None and last > before):
            starts = starts[:-1]  # that one is for a cache that was too small
    reached = max((n for n, each in enumerate(space.starts) if each in tried), default=-1)
    return starts[reached + 1] if reached + 1 < len(starts) else None


def _after_a_death(
    evidence: Evidence, startups: Sequence[Startup], orders: ProbeOrders
) -> NextStartup | None:
    """Go on from what the start-ups that ended early have found."""
    if len(evidence.probed) > _MOST_DEATHS:
        return None
    last, launched = evidence.probed[-1], evidence.choices.launched_offload
    memory = evidence.engines[last.engine]
    is_too_full = any(memory.is_barred(Case(s, None, launched), for_memory=True) for s in AWAKE)
    if startups[-1] is not last.startup:
        settings = _next_on_the_ladder(evidence.space, startups)
    elif is_too_full:
        settings = _leaner_start(evidence.space, startups)
    else:
        settings = last.startup.settings
    if settings is None:
        return None
    orders["earlier"] = _earlier(
        evidence, last.fused, last.engine if settings == last.startup.settings else None
    )
    if evidence.prompts and orders["compare_rollout"]:
        orders["rollout_prompts"] = evidence.prompts
    return NextStartup(settings, orders)


def _restart(
    evidence: Evidence,
    startups: Sequence[Startup],
    orders: ProbeOrders,
    seconds: float,
    runs_left: int,
) -> NextStartup | None:
    """Another engine or other kernels, with an even share of the time that is left."""
    source, speeds = evidence.main.source, evidence.speeds
    if sum(not each.out_of_memory for _, each in evidence.unstarted) >= _MOST_DEATHS:
        return None
    restart, plans = best_restart(evidence), Planner(evidence).plans()
    rollout_seconds = evidence.rollout_seconds(source.engine) / evidence.rollout_scale()
    start_seconds = max(each.job["seconds_to_start"] for each in evidence.probed)
    if restart and plans and seconds < start_seconds + _LEAST_ROLLOUTS * rollout_seconds:
        restart = None
    usual_seconds = start_seconds + _USUAL_ROLLOUTS * rollout_seconds
    count = max(1, min(runs_left, int(seconds / usual_seconds)))

    # Other kernels leave the generation alone, so one start-up can try them beside an engine.
    tried = [each.settings.get(FUSED_KERNELS, source.fused) for each in startups]
    tuning_seconds = _tuning_seconds(source.results, source.job["seconds_to_start"])
    fused = other_kernels(evidence, tried)
    is_next = not restart or len(evidence.engines) > 1 or runs_left == 1
    timing_seconds = _LEAST_ROLLOUTS * rollout_seconds if restart else 0
    if not is_next or seconds < start_seconds + tuning_seconds + timing_seconds:
        fused = None
    if not restart and fused is None:
        return None

    engine = restart.engine if restart else source.engine
    orders["tune"], orders["compare_rollout"] = fused is not None, bool(restart)
    orders["compare_kernels"] = fused is not None
    orders["aim_seconds"] = start_seconds + 2 * tuning_seconds
    if restart:
        extra_seconds = 0 if fused is None else tuning_seconds
        orders["aim_seconds"] = (seconds - extra_seconds) / count + extra_seconds
        if evidence.prompts:
            orders["rollout_prompts"] = evidence.prompts
        if speeds.measured and engine != evidence.own_engine:
            fastest = min(map(speeds.expected_seconds, speeds.measured))
            orders["rollout_to_beat_seconds"] = max(0.001, round(fastest, 3))
    orders["aim_seconds"] = round(orders["aim_seconds"], 1)
    orders["earlier"] = _earlier(evidence, source.fused if fused is None else fused, engine)
    settings = dict(source.startup.settings)
    settings.update((n, v) for n, v in engine.columns().items() if v != source.job["launched"][n])
    if fused is not None:
        settings[FUSED_KERNELS] = fused
    return NextStartup(settings, orders)


def _tuning_seconds(results: Sequence[ProbeResult], start_seconds: float) -> float:
    """The time to tune the training stages again: the climb, and half of the timings."""
    ends = [start_seconds, *(each["elapsed_seconds"] for each in results)]
    return math.fsum(  # `sum` rounds in another way from Python 3.12, and this is replayed
        max(0, end - begin) * (1 if result["batch"] == WORST_CASE else 0.5)
        for begin, end, result in zip(ends, ends[1:], results)
        if result["stage"] in SPLIT_COLUMNS
    )


def _earlier(evidence: Evidence, fused: Any, engine: Engine | None) -> list[ProbeResult]:
    """What holds in a new start-up: peaks, gradients and failures, but no timings."""
    if fused in evidence.studies:
        found = list(evidence.studies[fused].results)
    else:
        found = [r for r in evidence.main.results if r["batch"] != WORST_CASE or r["outcome"] != OK]
    same_engine = (r for each in evidence.probed if each.engine == engine for r in each.results)
    return found + [r for r in same_engine if r["stage"] in AWAKE and r["outcome"] != OK]
