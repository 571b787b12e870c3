"""Compose the records of a whole `fit` of a simulated job, by the real rules and in moments."""

import json

from rlvram.frameworks.verl.keys import SCRIPT_COLUMN_KEYS
from rlvram.protocols.search.runs import NextSlot
from rlvram.protocols.trainers import known_metrics
from rlvram.results.store import records
from rlvram.results.store.campaign import open_campaign
from rlvram.results.store.history import History

from . import simulated_jobs as jobs
from . import simulated_searches as searches
from .composed import Script, compose_records

OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory.\n"


def compose_fit(folder, job, taken=None, change=lambda script, number: script, rows=(), **search):
    """`change` may alter what each run does. `search` replaces keys of the protocol's search."""
    rows = [row | {"total_training_steps": 2} for row in rows or searches.candidates(job)]
    document = {
        "script": ["bash", "run.sh"],
        "design": "search",
        "search": {"maximize": "tokens_per_second", "baseline": "own", "max_runs": 10}
        | {"one_allocation": True, "worst_case": True, "least_seeds": 1}
        | {"probes": {"starts": searches.starts(job), "restarts": jobs.RESTARTS}}
        | search,
        "configurations": rows,
        "evaluation_seeds": [1, 2, 3],
        "allocation_gpus": 1,
        "device_capacity_mib": jobs.CAPACITY_MIB,
        "memory_margin_limit_mib": jobs.LIMIT_MIB,
        "resource_cap": {
            "wall_minutes_per_allocation": 120,
            "payload_timeout_seconds": 3600,
            "maximum_reserved_gpu_hours": 10_000,
        },
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "run.sh").write_text("python3 -m verl.trainer.main_ppo\n")
    (folder / "fit.json").write_text(json.dumps(document))
    sealed = {row["configuration_id"]: {name: row[name] for name in job.own} for row in rows}

    def script(*_):
        number, choice = max(History(open_campaign(folder / "campaign")).choices.items())
        chosen = NextSlot(**{key: choice[key] for key in NextSlot._fields})
        settings = sealed.get(chosen.configuration_id, job.own) | (chosen.settings or {})
        settings = searches.with_followers(job, settings, chosen.settings)
        start_up = jobs.StartUp(job, settings | {"total_training_steps": 2}, number)
        return change((_probing if chosen.probe_orders else _whole)(start_up, chosen), number)

    return compose_records(folder / "fit.json", folder / "campaign", script, taken, rehearsal=True)


def _failing(stage, **files):
    return Script(jobs.CAPACITY_MIB, stages={stage: 1}, exit_code=1, log=OUT_OF_MEMORY, files=files)


def _probing(start_up, chosen):
    if facts := searches._fails_to_start(start_up):
        return _failing(facts["failed_stage"])
    facts = searches.probing_run(start_up, chosen, float("inf"))
    lines = [{"event": "job", **facts["probes"]["job"]}]
    for result in facts["probes"]["results"]:
        lines += [{"event": "started", **result}, {"event": "done", **result}]
    if "failed_stage" in facts:
        return _failing(facts["failed_stage"], **{records.PROBES: lines})
    peak_mib = max(result["peak_mib"] for result in facts["probes"]["results"])
    return Script(peak_mib, step_events=False, files={records.PROBES: [*lines, {"event": "ended"}]})


def _whole(start_up, chosen):
    facts = searches._fails_to_start(start_up) or searches.whole_run(start_up, chosen, None)
    if "failed_stage" in facts:
        return _failing(facts["failed_stage"])
    seconds, peak_mib = facts["stage_seconds"], facts["peak_mib"]
    metrics = {name: seconds[s] for s, name in known_metrics().stage_seconds if s in seconds}
    metrics["timing_s/step"] = seconds["step"]
    metrics["perf/total_num_tokens"] = facts["tokens_per_second"] * seconds["step"]
    stages = facts["coverage"]["stages"]
    proof = [{"event": "planned", "worst_case": stages, "not_covered": ["Resuming was not run."]}]
    proof += [{"event": event, "stage": s} for s in stages for event in ("started", "done")]
    columns = {
        SCRIPT_COLUMN_KEYS[name][0]: {"value": start_up.launched[name], "existed": True}
        for name, value in start_up.job.own.items()
        if start_up.launched[name] != value
    }
    return Script(
        peak_mib,
        steps=2,
        stages={stage: mib / peak_mib for stage, mib in facts["stage_peaks_mib"].items()},
        metrics=metrics,
        files={
            records.PROOF: [*proof, {"event": "ended"}],
            records.SETTINGS: [{"columns": columns}],
        },
    )
