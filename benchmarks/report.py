"""Time, memory and size of `rlvram report` and `export`, beside `audit` of the same campaign.

    python benchmarks/report.py [--keep DIR]

The campaigns are SIMULATED (composed, not run):
pairs on 2 and 4 GPUs, five steps in five minutes a run.
"""

import argparse
import tempfile
from pathlib import Path

from common import RLVRAM, usage_of
from support.composed import Script, compose_campaign
from support.fake_gpu import OUT_OF_MEMORY

STEPS = 5


def compose(folder, runs):
    def script(row, seed):
        budget_mib = 40000 * row["vllm_gpu_memory_utilization"]
        mib = budget_mib + 16000 / row["gpu_count"] + 900 * row["actor_micro_batch"] + 60 * seed
        ending = {"exit_code": 1, "log": OUT_OF_MEMORY} if mib > 40800 else {}
        return Script(min(mib, 40800), STEPS, 7 * seed, stage_samples=150, **ending)

    grid = {
        "gpu_count": [2, 4],
        "actor_micro_batch": list(range(1, 1 + runs // 100)),
        "vllm_gpu_memory_utilization": [n / 100 for n in range(45, 95, 5)],
        "total_training_steps": STEPS,
    }
    keys = {"design": "paired", "allocation_gpus": 4, "evaluation_seeds": [1, 2, 3, 4, 5]}
    return compose_campaign(folder, script, configurations=grid, **keys)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="leave the campaigns and their reports here")
    keep = parser.parse_args().keep
    with tempfile.TemporaryDirectory() as scratch:
        print(" runs  command seconds × audit  memory MiB  output MB")
        for runs in (100, 1000):
            folder = (keep or Path(scratch)) / str(runs)
            campaign = compose(folder, runs)
            baseline, mib = usage_of([*RLVRAM, "audit", campaign], repeats=2)
            print(f"{runs:5}  audit   {baseline:6.1f}  {1:7.1f}  {mib:10.0f}")
            for name, out in (("report", folder / "report.html"), ("export", folder / "tables")):
                seconds, mib = usage_of([*RLVRAM, name, campaign, "--out", out], repeats=2)
                size = sum(file.stat().st_size for file in [*out.glob("*")] or [out])
                figures = f"{seconds:6.1f}  {seconds / baseline:7.1f}  {mib:10.0f}"
                print(f"{runs:5}  {name}  {figures}  {size / 1e6:9.2f}", flush=True)


if __name__ == "__main__":
    main()
