"""Memory and time to read a long measurement, beside the same command on a short one.

    python benchmarks/long_trace.py [--hours 24 72]

The measurements are SIMULATED (composed, not run): 8 GPUs at 100 ms, and a step of 4 stages and 80
metrics every 2 minutes. The last line for each length loads the trace whole, as a baseline.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from common import RLVRAM, usage_of, verdict
from support.composed import Script, compose_campaign, write_run

from rlvram.results.store.campaign import open_campaign
from rlvram.results.store.files import Store
from rlvram.results.store.records import LAUNCH, MEASURED_RUN

GPUS, STEPS_AN_HOUR, TARGET_RATIO = 8, 30, 2
LOAD_WHOLE = f"""
import pathlib, sys
from rlvram.monitors.trace.read import parse_trace
parse_trace(pathlib.Path(sys.argv[1], "run/trace.csv").read_bytes(), {GPUS})
"""


def compose(folder, steps):
    campaign = open_campaign(compose_campaign(folder / "model", taken=1))
    launch = campaign.store.read(f"claims/00000/run-1/{LAUNCH}")
    launch["devices"] = [launch["devices"][0] | {"uuid": f"g{n}", "index": n} for n in range(GPUS)]
    store = Store(folder / "measurement")
    store.create(f"{MEASURED_RUN}/{LAUNCH}", launch | {"configuration_id": None})
    metrics = {f"metric/{n}": n / 7 for n in range(80)}
    write_run(store, MEASURED_RUN, Script(30000, steps, 1, 300, metrics=metrics), GPUS)
    return store.root


def usages(folder):
    options = {
        "report": ["--out", folder.parent / "r.html"],
        "export": ["--out", folder.parent / "t"],
    }
    return {
        name: usage_of([*RLVRAM, name, folder, *options.get(name, [])], repeats=1)
        for name in ("status", "report", "export")
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hours", type=int, nargs="+", default=[24, 72])
    lengths = parser.parse_args().hours
    with tempfile.TemporaryDirectory() as scratch:
        short = usages(compose(Path(scratch, "short"), 5))
        print(f"hours  command     seconds   MiB  × the MiB for 10 minutes (target {TARGET_RATIO})")
        for hours in lengths:
            folder = compose(Path(scratch, str(hours)), hours * STEPS_AN_HOUR)
            for name, (seconds, mib) in usages(folder).items():
                ratio = mib / short[name].peak_mib
                figures = f"{seconds:7.1f} {mib:5.0f}  {ratio:.2f} {verdict(ratio <= TARGET_RATIO)}"
                print(f"{hours:5}  {name:10}  {figures}", flush=True)
            seconds, mib = usage_of([sys.executable, "-c", LOAD_WHOLE, folder], repeats=1)
            print(f"{hours:5}  load whole  {seconds:7.1f} {mib:5.0f}", flush=True)


if __name__ == "__main__":
    main()
