"""A test trainer's side of the stand-in NVML: hold GPU memory, and write events.

As a module:  fake_gpu.stage("rollout"); fake_gpu.hold(30000); fake_gpu.step(1)
As a script:  python fake_gpu.py --mib 30000 --seconds 0.5 --steps 1
"""

import argparse
import ctypes
import fcntl
import json
import mmap
import os
import sys
import time
from pathlib import Path

STATE_VARIABLE = "FAKE_NVML_STATE"
MAX_GPUS = 16
MAX_HOLDS = 256
LISTS = ("compute", "graphics", "mps_client")
TEXT = ctypes.c_char * 96
OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."

_reads_at_hold = {}  # by GPU: how often its memory had been read at this process's last `hold`


def _integers(*names):
    return [(name, ctypes.c_int64) for name in names]


class Gpu(ctypes.Structure):
    _fields_ = (
        ("uuid", TEXT),
        ("name", TEXT),
        *_integers("capacity_mib", "reserved_mib", "base_mib", "utilization_percent"),
        *_integers("power_milliwatts", "mig", "memory_error", "power_error"),
        *_integers("utilization_error", "processes_error", "blocked_until_ns"),
        *_integers("memory_delay_ms", "power_delay_ms", "processes_delay_ms", "memory_reads"),
    )


class Hold(ctypes.Structure):
    _fields_ = _integers("pid", "gpu", "mib", "list")


class State(ctypes.Structure):
    """The layout that fake_nvml.c reads."""

    _fields_ = (
        ("driver_version", TEXT),
        *_integers("gpu_count", "cuda_version", "init_error"),
        ("gpus", Gpu * MAX_GPUS),
        ("holds", Hold * MAX_HOLDS),
    )


def mapped_state(path):
    with Path(path).open("r+b") as file:
        return State.from_buffer(mmap.mmap(file.fileno(), 0))


def set_hold(path, pid, indices, mib, listed_as="compute"):
    """Make `pid` hold `mib` on each of these GPUs while it lives. None takes it off them."""
    holds = mapped_state(path).holds
    with Path(path).open("rb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for index in indices:
            slot = next((h for h in holds if (h.pid, h.gpu) == (pid, index)), None)
            if slot is None:
                slot = next(h for h in holds if not Path(f"/proc/{h.pid}").exists())
            slot.gpu, slot.mib, slot.list = index, mib or 0, LISTS.index(listed_as)
            slot.pid = 0 if mib is None else pid  # last: readers take no lock


def hold(mib, uuids=None):
    """From now on this process holds `mib` on each GPU of the run. None gives them up."""
    path = os.environ[STATE_VARIABLE]
    gpus = mapped_state(path).gpus
    known = [gpu.uuid.decode() for gpu in gpus]
    uuids = uuids or os.environ["RLVRAM_GPU_UUIDS"].split(",")
    indices = list(map(known.index, uuids))
    set_hold(path, os.getpid(), indices, mib)
    _reads_at_hold.update({index: gpus[index].memory_reads for index in indices})


def until_sampled():
    """Wait until the sampler has seen what this process holds. A sleep alone only hopes so."""
    gpus = mapped_state(os.environ[STATE_VARIABLE]).gpus
    deadline = time.monotonic() + 60
    # A reading is counted as it begins, so the second shows that the first is done and dated.
    while any(gpus[index].memory_reads < reads + 2 for index, reads in _reads_at_hold.items()):
        assert time.monotonic() < deadline, "nothing samples the GPU"
        time.sleep(0.01)


def stage(name):
    _event({"stage": name})


def step(number, **metrics):
    _event({"step": number, **metrics})


def _event(fields):
    with Path(os.environ["RLVRAM_EVENTS"]).open("a") as events:
        events.write(json.dumps({**fields, "time": time.time()}) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=20000, help="held in actor_update")
    parser.add_argument("--seconds", type=float, default=0.4, help="the length of each stage")
    parser.add_argument("--steps", type=int, default=1)
    parser.add_argument("--oom", action="store_true", help="fail in the first actor_update")
    parser.add_argument("--exit-code", type=int, default=0)
    options = parser.parse_args()
    for number in range(1, options.steps + 1):
        hold(options.mib // 2)
        stage("rollout")
        time.sleep(options.seconds)
        stage("actor_update")
        hold(options.mib)
        time.sleep(options.seconds)
        if options.oom:
            sys.exit(OUT_OF_MEMORY)
        step(number)
    sys.exit(options.exit_code)


if __name__ == "__main__":
    main()
