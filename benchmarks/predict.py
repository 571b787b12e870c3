"""Time of `rlvram predict` and `rlvram benchmark`, beside importing numpy and pydantic.

python benchmarks/predict.py [--repeats 7]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time

RLVRAM = [sys.executable, "-m", "rlvram"]
OPTIONS = ["--model", "Qwen/Qwen2.5-7B-Instruct", "--gpus", "4"]
COMMANDS = {
    "import numpy, pydantic": [sys.executable, "-c", "import numpy, pydantic.main"],
    "rlvram predict": [*RLVRAM, "predict", *OPTIONS],
    "rlvram suggest": [*RLVRAM, "suggest", *OPTIONS],
    "rlvram benchmark": [*RLVRAM, "benchmark"],
}


def seconds(command, env):
    start = time.perf_counter()
    subprocess.run(command, env=env, capture_output=True, check=True)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=7)
    repeats = parser.parse_args().repeats
    with tempfile.TemporaryDirectory() as bytecode:
        # An installed package has its bytecode, so the first repeat may write it.
        env = os.environ | {
            "HF_HUB_OFFLINE": "1",
            "PYTHONDONTWRITEBYTECODE": "",
            "PYTHONPYCACHEPREFIX": bytecode,
        }
        best = {n: min(seconds(c, env) for _ in range(repeats)) for n, c in COMMANDS.items()}
    baseline = next(iter(best.values()))
    for name, fastest in best.items():
        print(f"{name:24} {fastest:5.2f} s {fastest / baseline:5.1f}× the baseline")


if __name__ == "__main__":
    main()
