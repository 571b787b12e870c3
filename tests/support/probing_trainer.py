"""A stand-in trainer that probes by the real rule, on a simulated job and the stand-in GPU.

The job's peaks are scaled to that GPU. Its clock is simulated too, so a probe takes no time.
"""

import json
import os
import sys
import time
from pathlib import Path

from rlvram.protocols.probing.rule import next_probe

from .fake_gpu import OUT_OF_MEMORY, hold, stage, step, until_sampled
from .simulated_jobs import CAPACITY_MIB, SHARES, Job, StartUp

MOST_MIB, RESERVED_MIB = 40960, 490  # as in nvml.py, which would import pytest into every run
_PEAKS = ("peak_mib", "worker_peak_mib", "resting_mib")


def scaled_mib(mib):
    return round(mib * MOST_MIB / CAPACITY_MIB)


def true_peak_mib(job, settings):
    return scaled_mib(max(job.peak_mib(name, settings) for name in SHARES if name != "other"))


def train(config, after_probe=lambda count: None, probe_seconds=0):
    """Probe if the run has orders to, and otherwise do two steps at the row's true peak."""
    job = Job(config["job_seed"], config["job_kind"])
    folder = Path(os.environ["RLVRAM_CONFIG"]).parent
    settings, orders = {name: config[name] for name in job.own}, folder / "probe-orders.json"
    stage("rollout")
    if orders.exists():
        hold(1000)
        until_sampled()
        start_up = StartUp(job, settings, int(folder.parent.name))
        _probe(start_up, json.loads(orders.read_text()), folder, after_probe, probe_seconds)
        return
    hold(min(peak_mib := true_peak_mib(job, settings), MOST_MIB) - RESERVED_MIB)
    for number in 1, 2:
        until_sampled()
        if peak_mib > MOST_MIB:
            sys.exit(OUT_OF_MEMORY)
        step(number, tokens=1000)


def _probe(start_up, orders, folder, after_probe, probe_seconds):
    def record(event, fields):
        with (folder / "probes.jsonl").open("a") as log:
            log.write(json.dumps({"event": event, **fields}) + "\n")
        return json.loads(json.dumps(fields))

    job, results = record("job", start_up.described() | {"followers": {}}), []
    while probe := next_probe(orders, job, results):
        record("started", probe)
        time.sleep(probe_seconds)
        result = start_up.probe(probe)
        result |= {key: result[key] and scaled_mib(result[key]) for key in _PEAKS}
        results.append(record("done", result))
        with Path("probes-done.txt").open("a") as ledger:
            ledger.write(f"{int(folder.parent.name)}\n")
        after_probe(len(results))
        if result["outcome"] != "ok":
            sys.exit(OUT_OF_MEMORY)
    record("ended", {})
