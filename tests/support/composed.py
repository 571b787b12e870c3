"""Compose a campaign's records without running anything: any size, any trace, in moments."""

import json
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from rlvram.monitors.trace.format import TRACE_FILE, row_format, trace_header
from rlvram.orchestrator.turns import choose, search_state
from rlvram.protocols.planning.load import load_plan
from rlvram.results.run.evidence import read_evidence
from rlvram.results.run.result import run_result
from rlvram.results.store import records
from rlvram.results.store.campaign import ensure_campaign
from rlvram.results.store.files import hash_run_files

from .campaigns import write_protocol

ORIGIN_AT = 1_800_000_000.0
START_SECONDS = 0.05
STAGE_SHARES = {"rollout": 1.0, "reference_logprob": 0.4, "actor_update": 0.6, "weight_sync": 0.9}


@dataclass
class Script:
    """What a run does. Its first GPU peaks at `peak_mib`; each further one, 500 MiB lower."""

    peak_mib: float = 20000
    steps: int = 1
    growth_mib: float = 0  # added with each step
    stage_samples: int = 3
    stages: dict = field(default_factory=STAGE_SHARES.copy)
    exit_code: int = 0  # if not 0, the last step is never done
    log: str = ""
    metrics: dict = field(default_factory=dict)  # in each step's event
    files: dict = field(default_factory=dict)  # name to lines of JSON
    step_events: bool = True


def compose_campaign(folder, script=lambda row, seed: Script(), taken=None, **keys):
    """`script` gets a configuration's row and a seed. `taken` limits the claims that ran."""
    rehearsal = keys.pop("rehearsal", False)
    protocol = write_protocol(folder, cap={"maximum_reserved_gpu_hours": 1e6}, **keys)
    return compose_records(protocol, folder / "campaign", script, taken, rehearsal)


def compose_records(protocol, folder, script, taken=None, rehearsal=False):
    plan = load_plan(protocol)
    campaign = ensure_campaign(folder, plan, rehearsal)
    store, clock = campaign.store, 0.0
    choices = iter(lambda: choose(search_state(campaign), None), None)
    if not plan.design.is_adaptive:
        choices = ({"claim": claim.index} for claim in plan.claims)
    for number, choice in enumerate(islice(choices, taken), 1):
        plan = campaign.plan
        claim = plan.claims[choice["claim"]]
        purpose = {"purpose": choice["purpose"]} if "purpose" in choice else {}
        seconds = 2.0
        for position, run in enumerate(claim.runs):
            row = plan.configurations[run.configuration_id]
            name, does = records.run_folder(claim.index, position), script(vars(row), claim.seed)
            store.create(f"{name}/{records.LAUNCH}", _launch(plan, row, run, claim.seed) | purpose)
            if orders := choice.get("probe_orders"):
                (store.root / name / records.PROBE_ORDERS).write_text(json.dumps(orders))
            seconds += write_run(store, name, does, run.gpu_count)
        process = {"host": "node-1", "boot": "composed", "pid": 1, "start_ticks": 0}
        allocation = {"claim": claim.index, "submission": None, "job_id": None, "process": process}
        allocation |= {"gpu_uuids": [], "started_at": ORIGIN_AT + clock, "started_monotonic": clock}
        store.create(f"{records.ALLOCATIONS}/{number:05d}.json", allocation)
        taker = {"allocation": number, "devices": [], "host_memory_mib": 0, "after_seconds": 1}
        store.create(records.claim_record(claim.index), taker)
        end = {"took_claim": True, "records": [], "reason": "completed", "detail": ""}
        store.create(f"{records.ALLOCATIONS}/{number:05d}.end.json", end | {"seconds": seconds})
        clock += seconds + 1
    return campaign.folder


def _launch(plan, row, run, seed):
    protocol, on_host = plan.protocol, plan.protocol.device == "host"
    capacity_mib = protocol.device_capacity_mib
    device = {"name": "host memory" if on_host else "NVIDIA A100-SXM4-40GB", "mig": False}
    device |= {"capacity_mib": capacity_mib, "reserved_mib": None}
    return records.Launch(
        configuration_id=row.configuration_id,
        seed=seed,
        command=["composed"],
        variables={},
        cwd="/",
        source=protocol.device,
        devices=[device | {"uuid": f"composed-{n}", "index": n} for n in run.ordinals],
        versions={"rlvram": "composed"},
        interval_ms=100,
        rule=records.RunLimits(
            required_steps=row.total_training_steps,
            limit_mib=protocol.memory_margin_limit_mib,
            max_gap_ms=protocol.max_trace_gap_ms,
            enforced_capacity_mib=capacity_mib if on_host else None,
        ),
        idle_before=None,
        launched_at=ORIGIN_AT,
    )


def write_run(store, name, script, gpus):
    used, events = [0.0], []

    def now():  # just after the latest sample
        return ORIGIN_AT + len(used) / 10 - 0.04

    for step in range(1, script.steps + 1):
        for stage, share in script.stages.items():
            events.append({"stage": stage, "time": now()})
            top = round(share * (script.peak_mib + (step - 1) * script.growth_mib))
            used += np.linspace(0.8 * top, top, script.stage_samples).round().tolist()
        if script.step_events and not (script.exit_code and step == script.steps):
            events.append({"step": step, "time": now(), **script.metrics})
    end_seconds, line = now() - ORIGIN_AT, row_format(gpus)
    rows = (
        line % (n / 10, 900, *(x for g in range(gpus) for x in (max(0, mib - 500 * g), 250, 90)))
        for n, mib in enumerate([*used, 0])
    )
    folder = store.root / name
    (folder / TRACE_FILE).write_text(trace_header(gpus) + "".join(rows))
    (folder / records.LOG).write_text(script.log)
    for file, lines in {records.EVENTS: events, **script.files}.items():
        (folder / file).write_text("".join(json.dumps(each) + "\n" for each in lines))
    ended = records.Exit(
        origin_at=ORIGIN_AT,
        clock_step_seconds=0,
        start_seconds=START_SECONDS,
        end_seconds=end_seconds,
        cleaned_seconds=end_seconds,
        last_fatal_seconds=None,
        exit_code=script.exit_code,
        ended_by="exit",
        detail="",
        survivors=[],
        host_memory_kills=0,
        sampler_error="",
        write_error="",
        changed_pins=[],
        files=hash_run_files(folder),
    )
    store.create(f"{name}/{records.EXIT}", ended)
    store.create(f"{name}/{records.RESULT}", run_result(read_evidence(store, name, True)))
    return end_seconds
