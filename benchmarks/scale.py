"""`--help`, `plan`, `status` and `audit` on large campaigns, each beside a baseline.

    python benchmarks/scale.py [help] [plan] [status] [audit]

The campaigns are SIMULATED: their records, traces and logs are composed.
"""

import csv
import json
import os
import random
import shutil
import sys
import tempfile
from pathlib import Path

from common import RLVRAM, usage_of, verdict
from support.composed import STAGE_SHARES, Script, compose_records

from rlvram.protocols.planning.load import SHIPPED, load_plan

LOGS = Path(__file__).parents[1] / "tests/data/logs"
LOG_BYTES_PER_SECOND = 333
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


def finished_campaign(scratch, runs, seconds):
    chatter = b"".join(path.read_bytes() for path in sorted(LOGS.glob("ok_*.log"))).decode()
    log = chatter * (LOG_BYTES_PER_SECOND * seconds // len(chatter))
    failure, draw = (LOGS / "torch_oom_actor_update.log").read_text(), random.Random(0)

    def script(row, seed):
        fails = draw.random() < FAILING_SHARE
        samples = seconds * 10 // len(STAGE_SHARES)
        return Script(30000, stage_samples=samples, exit_code=int(fails), log=log + failure * fails)

    return compose_records(paired_protocol(scratch, runs), scratch / f"campaign-{runs}", script)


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


def table_protocol(scratch, runs):
    """One seed and a CSV row for each run, with every column: the most that a plan has to read."""
    path = paired_protocol(scratch, runs)
    protocol = json.loads(path.read_text())
    [row, *_] = load_plan("host_capacity").configurations.values()
    row = row.model_dump(exclude_none=True)
    with (scratch / "rows.csv").open("w", newline="") as file:
        table = csv.DictWriter(file, list(row))
        table.writeheader()
        for n in range(runs):
            share = round(0.3 + n // 2 / 10_000, 4)
            own = {"gpu_count": 2 + n % 2 * 2, "vllm_gpu_memory_utilization": share}
            table.writerow(row | own | {"configuration_id": f"row-{n}"})
    path.write_text(json.dumps(protocol | {"configurations": "rows.csv", "evaluation_seeds": [1]}))
    return path


def plan(scratch):
    small = [*RLVRAM, "plan", "host_capacity"]
    for source, write in ("a grid", paired_protocol), ("10,000 table rows", table_protocol):
        argv = ["plan", write(scratch, 10_000), "--json"]
        compare(f"10,000 runs from {source}, with every command", argv, "18 runs", small, 3)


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
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[1:] or parts:
            print(name, flush=True)
            parts[name](Path(scratch))
