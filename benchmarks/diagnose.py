"""Time and peak memory of `rlvram diagnose` on a huge log, beside grep on the same file.

    python benchmarks/diagnose.py [--megabytes 1000] [--only verl]

Each log is composed: a filler, with one out-of-memory traceback in the middle.
"""

import argparse
import json
import os
import random
import string
import subprocess
import sys
import tempfile
from pathlib import Path

LOGS = Path(__file__).parents[1] / "tests" / "data" / "logs"
FAILURE = (LOGS / "torch_oom_actor_update.log").read_bytes()
MEMORY_LIMIT_MIB = 200
# Repeated to size. Far larger than what the scanner can remember, so that repeating helps nothing.
FILLER_BYTES = 5_000_000
BASELINE = ["grep", "-aciE", "error|exception|out of memory|cancelled|killed|no space"]


def verl_output(draw):
    metrics = ("actor/pg_loss", "actor/grad_norm", "perf/max_memory_allocated_gb", "timing_s/step")
    values = " - ".join(f"{name}:{draw.uniform(0, 50):.4f}" for name in metrics)
    line = f"\x1b[36m(TaskRunner pid=40881)\x1b[0m step:{draw.randrange(999)} - {values}\n".encode()
    if draw.random() < 0.01:
        return line + draw.choice(sorted(LOGS.glob("ok_*.log"))).read_bytes()
    return line


def unique_lines(draw):
    words = "".join(draw.choices(string.ascii_lowercase + " " * 5, k=120))
    return f"(TaskRunner pid=40881) {words}\n".encode()


FILLERS = {
    "verl": verl_output,
    "unique lines": unique_lines,
    "one line": lambda draw: b"x" * 1000,
    "errors": lambda draw: FAILURE,
}


def write_log(path, filler, size_bytes):
    draw = random.Random(0)
    block = bytearray()
    while len(block) < FILLER_BYTES:
        block += filler(draw)
    count = max(2, round(size_bytes / len(block)))
    with path.open("wb") as log:
        for index in range(count):
            if index == count // 2:
                log.write(b"\n" + FAILURE)
            log.write(block)


def measured(argv):
    """Output, CPU seconds and peak resident MiB."""
    with subprocess.Popen(argv, stdout=subprocess.PIPE, env=os.environ | {"LC_ALL": "C"}) as child:
        output = child.stdout.read()
        _, _, usage = os.wait4(child.pid, 0)
    return output, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--only", choices=FILLERS)
    options = parser.parse_args()
    print(f"{'filler':14}{'CPU s':>8}{'MiB':>7}{'grep s':>8}{'MiB':>7}{'× grep':>8}  kind")
    held = True
    for name in [options.only] if options.only else FILLERS:
        with tempfile.TemporaryDirectory() as folder:
            log = Path(folder) / "log"
            write_log(log, FILLERS[name], options.megabytes * 10**6)
            _, grep_seconds, grep_mib = measured([*BASELINE, log])
            argv = [sys.executable, "-m", "rlvram", "diagnose", log, "--exit-code=1", "--json"]
            output, seconds, mib = measured(argv)
        kind = json.loads(output)["kind"]
        held &= kind == "gpu_memory" and mib < MEMORY_LIMIT_MIB
        figures = f"{seconds:8.1f}{mib:7.0f}{grep_seconds:8.1f}{grep_mib:7.0f}"
        print(f"{name:14}{figures}{seconds / grep_seconds:8.1f}  {kind}", flush=True)
    sys.exit(0 if held else 1)


if __name__ == "__main__":
    main()
