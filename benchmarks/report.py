"""Time, memory and size of `rlvram report` and `export`, beside `audit` of the same campaign.

    python benchmarks/report.py [--keep DIR]

The campaigns are composed, not run: pairs on 2 and 4 GPUs, five steps in five minutes a run.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

STEPS = 5


def compose(folder, runs):
    from support.composed import Script, compose_campaign
    from support.fake_gpu import OUT_OF_MEMORY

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


def cost(*arguments):
    """CPU seconds, and the peak of resident memory in MiB."""
    command = [sys.executable, "-m", "rlvram", *map(str, arguments)]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(f"{command} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="leave the campaigns and their reports here")
    keep = parser.parse_args().keep
    with tempfile.TemporaryDirectory() as scratch:
        print(" runs  command  CPU s  × audit  memory MiB  output MB")
        for runs in (100, 1000):
            folder = (keep or Path(scratch)) / str(runs)
            campaign = compose(folder, runs)
            baseline, mib = cost("audit", campaign)
            print(f"{runs:5}  audit   {baseline:6.1f}  {1:7.1f}  {mib:10.0f}")
            for name, out in (("report", folder / "report.html"), ("export", folder / "tables")):
                seconds, mib = cost(name, campaign, "--out", out)
                size = sum(file.stat().st_size for file in [*out.glob("*")] or [out])
                figures = f"{seconds:6.1f}  {seconds / baseline:7.1f}  {mib:10.0f}"
                print(f"{runs:5}  {name}  {figures}  {size / 1e6:9.2f}", flush=True)


if __name__ == "__main__":
    main()
