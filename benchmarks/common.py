"""What the benchmarks share: the tests' stand-in GPUs, and timing a command."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.nvml import FakeNvml, build_library

RLVRAM = [str(Path(sys.executable).with_name("rlvram"))]
# A child inherits its parent's peak memory at the fork, so its parent must be small.
TIMER = """
import resource, subprocess, sys, time
start = time.monotonic()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(time.monotonic() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


class Usage(NamedTuple):
    seconds: float
    peak_mib: float


@contextmanager
def simulated_gpus(count=4):
    """A scratch folder, with the real pynvml pointed at stand-in GPUs for every child process."""
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(FakeNvml(build_library(scratch), scratch, count).variables)
        print(f"{count} SIMULATED GPUs (a stand-in NVML library), {os.cpu_count()} cores")
        yield Path(scratch)


def usage_of(argv, repeats=3):
    """The fastest of a few runs."""
    usages = []
    for _ in range(repeats):
        said = subprocess.check_output([sys.executable, "-c", TIMER, *map(str, argv)]).split()
        usages.append(Usage(float(said[0]), int(said[1]) / 1024))
    return min(usages)


def verdict(held):
    return "holds" if held else "MISSED"
