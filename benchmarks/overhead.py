"""Allocation time outside the runs, idle checks included, beside the published campaign's.

python benchmarks/overhead.py    (as root, on a one-machine Slurm; else on the local executor)
"""

import os
from contextlib import ExitStack

from common import simulated_gpus, verdict
from support.campaigns import pair, rlvram_json, write_protocol
from support.slurm import one_machine_slurm, unavailable

PUBLISHED_SECONDS = 8.7  # on a real cluster, with idle polls 2 s apart
TARGET_SECONDS = 2.5
TRAINER = "hold(1000); time.sleep(1); step(1)"


def seconds_outside_a_run(audit):
    """The allocations' time that no run used, divided by the number of runs."""
    slots = audit["slots"]
    assert {slot["reason"] for slot in slots} == {"completed"}
    held_seconds = sum(allocation["seconds"] for allocation in audit["allocations"])
    return (held_seconds - sum(slot["seconds"] for slot in slots)) / len(slots)


def main():
    with simulated_gpus(12) as scratch, ExitStack() as stack:
        executors = ["local"] if unavailable() else ["local", "slurm"]
        if "slurm" in executors:
            os.environ.update(stack.enter_context(one_machine_slurm(scratch / "slurm")).variables)
        for executor in executors:
            for design, keys in ("paired", pair()), ("single", {}):
                folder = scratch / f"{executor}-{design}"
                protocol = write_protocol(folder, TRAINER, evaluation_seeds=[*range(12)], **keys)
                audit = rlvram_json(
                    "run", protocol, "--executor", executor, "--out", folder / "out"
                )
                outside = seconds_outside_a_run(audit)
                print(
                    f"  {executor:6}{design:7}{outside:5.2f} s a run, "
                    f"{outside / PUBLISHED_SECONDS:.2f} × "
                    f"published; at most {TARGET_SECONDS} s: {verdict(outside <= TARGET_SECONDS)}"
                )


if __name__ == "__main__":
    main()
