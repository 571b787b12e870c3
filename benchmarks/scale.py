"""`--help`, `plan`, `status` and `audit` on large campaigns, each beside a baseline.

    python benchmarks/scale.py [help] [plan] [status] [audit]

The campaigns are SIMULATED: copies of one small real run, with composed traces and logs.
"""

import json
import os
import random
import shutil
import sys
from pathlib import Path

from common import RLVRAM, simulated_gpus, usage_of, verdict
from support.campaigns import rlvram, write_protocol

from rlvram.monitors.trace_format import row_format, trace_header
from rlvram.protocols.loading import SHIPPED, load_plan
from rlvram.results import records
from rlvram.results.campaign import ensure_campaign, open_campaign
from rlvram.results.evidence import read_evidence, run_result
from rlvram.results.run_files import hash_run_files
from rlvram.results.store import numbered

LOGS = Path(__file__).parents[1] / "tests/data/logs"
LOG_BYTES = 100_000
FAILING_SHARE = 1 / 3
READ_FILES = """
import hashlib, pathlib, sys
for path in pathlib.Path(sys.argv[1]).rglob(sys.argv[2]):
    path.is_file() and hashlib.sha256(path.read_bytes())
"""


def paired_protocol(scratch, runs):
    """The published protocol, widened to this many verl runs: five seeds a configuration."""
    protocol = json.loads((SHIPPED / "host_capacity.json").read_text())
    for key in (
        "planned_pairs",
        "planned_processes",
        "target_configurations",
        "prediction_origins",
    ):
        del protocol[key]
    del protocol["resource_cap"]["initial_allocations"]
    shares = [round(0.3 + n / 2000, 4) for n in range(runs // 10)]
    protocol["configurations"] = {"gpu_count": [2, 4], "vllm_gpu_memory_utilization": shares}
    protocol["evaluation_seeds"] = [1, 2, 3, 4, 5]
    protocol["resource_cap"]["maximum_reserved_gpu_hours"] = 1e6
    path = scratch / f"protocol-{runs}.json"
    path.write_text(json.dumps(protocol))
    return path


def composed_trace(seconds, gpus):
    draw, form = random.Random(0), row_format(gpus)
    rows = (
        form % (n / 10, 90_000, *(draw.randrange(20_000, 38_000) + 0.4375, 250, 90) * gpus)
        for n in range(seconds * 10 + 3)
    )
    return trace_header(gpus) + "".join(rows)


def finished_campaign(scratch, runs, seconds):
    if not (scratch / "model").exists():
        rlvram(
            "run", write_protocol(scratch / "one", allocation_gpus=4), "--out", scratch / "model"
        )
    model = open_campaign(scratch / "model").store
    launch, ended = (
        model.read(f"{records.run_folder(0, 0)}/{n}") for n in (records.LAUNCH, records.EXIT)
    )
    allocation = model.read(numbered(records.ALLOCATIONS, 1)) | {"submission": None}
    end = model.read(numbered(records.ALLOCATIONS, 1, "end")) | {
        "records": [],
        "seconds": 2 * seconds + 9,
    }
    taken = model.read(records.claim_record(0))
    traces = {gpus: composed_trace(seconds, gpus) for gpus in (2, 4)}
    chatter = b"".join(path.read_bytes() for path in sorted(LOGS.glob("ok_*.log")))
    log = chatter * max(1, LOG_BYTES * seconds // 300 // len(chatter))
    failure = (LOGS / "torch_oom_actor_update.log").read_bytes()
    plan, draw = load_plan(paired_protocol(scratch, runs)), random.Random(0)
    store = ensure_campaign(scratch / f"campaign-{runs}", plan, rehearsal=False).store
    for claim in plan.claims:
        number = claim.index + 1
        start = {"claim": claim.index, "started_monotonic": number * 1000}
        store.create(numbered(records.ALLOCATIONS, number), allocation | start)
        store.create(numbered(records.ALLOCATIONS, number, "end"), end)
        store.create(records.claim_record(claim.index), taken | {"allocation": number})
        for position, planned in enumerate(claim.runs):
            run, fails = records.run_folder(claim.index, position), draw.random() < FAILING_SHARE
            store.create(
                f"{run}/{records.LAUNCH}",
                launch | {"devices": launch["devices"][: planned.gpu_count]},
            )
            folder = store.root / run
            (folder / "trace.csv").write_text(traces[planned.gpu_count])
            (folder / records.LOG).write_bytes(log + failure * fails)
            (folder / records.EVENTS).write_text(
                '{"stage": "rollout"}\n' * 8 + '{"step": 1}\n' * (not fails)
            )
            ending = {
                "end_seconds": seconds,
                "exit_code": int(fails),
                "files": hash_run_files(folder),
            }
            store.create(f"{run}/{records.EXIT}", ended | ending)
            store.create(f"{run}/{records.RESULT}", run_result(read_evidence(store, run, True)))
    return store.root


def compare(name, argv, baseline_name, baseline, limit_seconds, repeats=3):
    ours, theirs = usage_of([*RLVRAM, *argv], repeats), usage_of([sys.executable, *baseline])
    print(
        f"  {name}: {ours.seconds:.2f} s, {ours.peak_mib:.0f} MiB, "
        f"{ours.seconds / theirs.seconds:.1f} × "
        f"{baseline_name}; at most {limit_seconds} s: {verdict(ours.seconds <= limit_seconds)}"
    )
    return ours


def show_help(_):
    compare("--help", ["--help"], "importing click", ["-c", "import click"], 0.3, repeats=9)


def plan(scratch):
    argv, small = (
        ["plan", paired_protocol(scratch, 10_000), "--json"],
        [*RLVRAM, "plan", "host_capacity"],
    )
    compare("10,000 runs, with every command", argv, "18 runs", small, 3)


def status(scratch):
    folder = finished_campaign(scratch, 10_000, seconds=1)
    baseline = ["-c", READ_FILES, folder, "*.json"]
    compare(
        "10,000 finished runs", ["status", folder, "--json"], "hashing its records", baseline, 3
    )
    shutil.rmtree(folder)


def audit(scratch):
    usages = []
    for runs in 180, 1800:
        folder = finished_campaign(scratch, runs, seconds=300)
        baseline = ["-c", READ_FILES, folder, "*"]
        usages.append(
            compare(
                f"{runs:,} runs of 5 min", ["audit", folder], "hashing its files", baseline, 30, 2
            )
        )
    growth = usages[1].seconds / usages[0].seconds
    print(f"  10 × the runs take {growth:.1f} × the time; linear: {verdict(growth <= 11)}")
    print(f"  at most 300 MiB: {verdict(usages[1].peak_mib <= 300)}")


if __name__ == "__main__":
    os.fsync = lambda _: None  # only for composing the campaigns, in this process
    parts = {"help": show_help, "plan": plan, "status": status, "audit": audit}
    with simulated_gpus() as scratch:
        for name in sys.argv[1:] or parts:
            print(name, flush=True)
            parts[name](scratch)
