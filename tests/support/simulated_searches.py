"""Run the real rules of a search on a simulated job, within one allocation's time."""

import json
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from rlvram.protocols.planning.load import plan_from_document
from rlvram.protocols.planning.search_space import search_space
from rlvram.protocols.probing import records
from rlvram.protocols.probing.rule import next_probe
from rlvram.protocols.probing.stages import ROLLOUT, SPLIT_COLUMNS, UTILIZATION, WEIGHT_SYNC
from rlvram.protocols.search.conclusion import conclude
from rlvram.protocols.search.findings import Conclusion
from rlvram.protocols.search.rule import next_slot
from rlvram.protocols.search.runs import Run, SlotResult

from . import simulated_jobs as jobs

BETWEEN_RUNS_SECONDS, VALIDATION_AND_SAVE_SECONDS = 10, 90
AWAKE = (WEIGHT_SYNC, ROLLOUT)


@dataclass
class Search:
    job: jobs.Job
    runs: list[Run]
    conclusion: Conclusion
    answer: dict | None  # all of its settings
    seconds: float


def candidates(job):
    """What `fit` seals for whole runs: sizes around the job's own, utilization and offload."""
    own, rows = job.own, [{"configuration_id": "own", **job.own}]
    factors = [1] if job.split_changes_loss else [0.25, 0.5, 1, 2, 4, 8]
    sizes = [
        (columns.token_budget, jobs.BUDGETS)
        if own[columns.dynamic]
        else (columns.micro_batch, jobs.MICRO_BATCHES)
        for columns in map(SPLIT_COLUMNS.get, jobs.STAGES)
    ]
    for factor, step, *offloads in product(
        factors, [-0.2, -0.1, 0, 0.1, 0.2], *[[False, True]] * 2
    ):
        row = own | dict(zip(jobs.OFFLOADS, offloads, strict=True))
        row[UTILIZATION] = min(0.9, round(own[UTILIZATION] + step, 2))
        for column, values in sizes:
            row[column] = int(min(max(own[column] * factor, values[0]), values[-1]))
        if all(row.items() - known.items() for known in rows):
            rows.append({"configuration_id": f"c{len(rows)}", **row})
    return rows


def starts(job):
    safe = dict.fromkeys(jobs.OFFLOADS, True) | {"train_batch_size": jobs.PROMPTS // 16}
    for columns in map(SPLIT_COLUMNS.get, jobs.STAGES):
        safe |= {columns.micro_batch: 1, columns.token_budget: jobs.LONGEST}
    return [safe, safe | {UTILIZATION: round(job.own[UTILIZATION] - 0.1, 2), "enforce_eager": True}]


def space_of(job, whole_runs, minutes, max_runs):
    search = {"maximize": "tokens_per_second", "baseline": "own", "max_runs": max_runs}
    search |= {"one_allocation": True, "worst_case": True, "least_seeds": 1}
    if not whole_runs:
        search["probes"] = {"starts": starts(job), "restarts": jobs.RESTARTS}
    rows = [row | {"total_training_steps": 2} for row in candidates(job)]
    document = {
        "script": ["bash", "run.sh"],
        "design": "search",
        "search": search,
        "configurations": rows,
        "evaluation_seeds": [1, 2, 3],
        "allocation_gpus": jobs.GPUS,
        "device_capacity_mib": jobs.CAPACITY_MIB,
        "memory_margin_limit_mib": jobs.LIMIT_MIB,
        "resource_cap": {
            "wall_minutes_per_allocation": minutes,
            "payload_timeout_seconds": 60 * minutes - 120,
            "maximum_reserved_gpu_hours": 10_000,
        },
    }
    plan = plan_from_document(document, Path("/simulated.json"))
    return search_space(plan.protocol, plan.configurations, {}), rows


def search(job, whole_runs=False, minutes=120, max_runs=10):
    space, rows = space_of(job, whole_runs, minutes, max_runs)
    sealed = {row.pop("configuration_id"): row for row in rows}
    runs, used, deadline = [], 0, 60 * minutes - 90
    while chosen := next_slot(space, runs, deadline - used):
        settings = sealed.get(chosen.configuration_id, sealed["own"]) | (chosen.settings or {})
        start_up = jobs.StartUp(job, with_followers(job, settings, chosen.settings), len(runs))
        run = probing_run if chosen.probe_orders else whole_run
        facts = _fails_to_start(start_up) or run(start_up, chosen, deadline - used)
        if start_up.seconds > deadline - used:
            facts = {"reason": "no_time_left", "probes": facts.get("probes")}
        seconds = min(start_up.seconds, deadline - used)
        if chosen.probe_orders:
            facts.pop("label", None)
        stored = json.loads(json.dumps(facts))
        result = SlotResult(chosen.configuration_id, chosen.seed, seconds=seconds, **stored)
        runs.append(Run(chosen, result))
        used += seconds + BETWEEN_RUNS_SECONDS
    found = conclude(space, runs)
    answer = None
    if found.configuration_id:
        answer = sealed.get(found.configuration_id, job.own) | (found.settings or {})
        answer = with_followers(job, {name: answer[name] for name in job.own}, found.settings)
    return Search(job, runs, found, answer, used)


def with_followers(job, settings, changes):
    """verl's config copies some of the actor's values to stages whose own are not given."""
    copied = {
        follower: value
        for leader, value in (changes or {}).items()
        for follower in jobs.FOLLOWERS.get(leader, ())
    }
    return settings | copied | (changes or {})


def _out_of_memory(stage, **more):
    return {"label": "memory_failure", "reason": "gpu_memory", "failed_stage": stage, **more}


def _fails_to_start(start_up):
    job, settings = start_up.job, start_up.launched
    if job.cache_mib(settings) <= 1000:
        return _out_of_memory("initializing", cache_too_small=True)
    failed = [stage for stage in AWAKE if job.peak_mib(stage, settings) > jobs.CAPACITY_MIB]
    return _out_of_memory(failed[0]) if failed else None


def probing_run(start_up, chosen, seconds_left):
    job, results = start_up.described(), []
    log = records.ProbeLog(job=job, results=results, unfinished=None, ended=False, unavailable="")
    while probe := next_probe(chosen.probe_orders, job, results):
        result = start_up.probe(probe)
        if start_up.seconds > seconds_left:
            return {"probes": log | {"unfinished": probe}}
        results.append(result)
        if result["outcome"] != records.OK:  # the other ranks are stranded
            return _out_of_memory(probe["stage"], probes=log)
    return {"reason": "probed", "probes": log | {"ended": True}}


def whole_run(start_up, chosen, _seconds_left):
    job, settings = start_up.job, start_up.launched
    _, *timed = [start_up.step() for _ in range(settings["total_training_steps"])]
    peaks = {stage: start_up.peak_mib(stage, settings) for stage in (*jobs.STAGES, *AWAKE)}
    if failed := [stage for stage, peak in peaks.items() if peak > jobs.CAPACITY_MIB]:
        return _out_of_memory(failed[0])
    for stage in jobs.STAGES:
        worst_case = {"batch": records.WORST_CASE, "sequences": None, "response_tokens": None}
        start_up.probe({"stage": stage, "settings": {}, **worst_case})
    if chosen.purpose == "proof":
        start_up.seconds += VALIDATION_AND_SAVE_SECONDS
    tokens = job.mean_tokens * jobs.SEQUENCES * jobs.GPUS
    seconds = {stage: sum(step[stage] for step in timed) / len(timed) for stage in timed[0]}
    del seconds["other"]
    return {
        "label": "within_margin" if max(peaks.values()) <= jobs.LIMIT_MIB else "above_margin",
        "reason": "completed",
        "peak_mib": max(peaks.values()),
        "tokens_per_second": tokens / seconds["step"],
        "step_speeds": [tokens / step["step"] for step in timed],
        "stage_seconds": seconds,
        "stage_peaks_mib": peaks,
        "coverage": {"worst_case": True, "stages": [*jobs.STAGES, WEIGHT_SYNC], "not_covered": []},
    }
