"""Write small protocols, and drive the real command line."""

import json
import subprocess
import sys
import textwrap
import time
from pathlib import Path

RLVRAM = [sys.executable, "-m", "rlvram"]
TRAINER_PRELUDE = f"""\
import json, os, signal, subprocess, sys, time
sys.path.insert(0, {str(Path(__file__).parent)!r})
from fake_gpu import OUT_OF_MEMORY, hold, stage, step, until_sampled
config = json.load(open(os.environ["RLVRAM_CONFIG"]))
seed = int(os.environ["RLVRAM_SEED"])
with open("launches.txt", "a") as launches:
    launches.write(f"{{config['configuration_id']}} {{seed}} {{os.getpid()}}\\n")
"""
GOOD_TRAINER = """
stage("rollout")
hold(config.get("mib", 20000))
time.sleep(0.5)
until_sampled()
if config.get("oom"):
    sys.exit(OUT_OF_MEMORY)
step(1)
"""


def rlvram(*arguments, exit_code=0, **options):
    """Run the command. `exit_code=None` accepts any; a traceback is never accepted."""
    done = subprocess.run(
        [*RLVRAM, *map(str, arguments)], capture_output=True, text=True, timeout=400, **options
    )
    assert "Traceback" not in done.stderr, done.stderr
    assert exit_code in (None, done.returncode), done.stdout + done.stderr
    return done


def rlvram_json(command, *arguments, **options):
    return json.loads(rlvram(command, "--json", *arguments, **options).stdout)


def write_protocol(folder, trainer=GOOD_TRAINER, cap=(), **keys):
    """One claim of one run on one GPU, unless `keys` say otherwise. `trainer` is Python code."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "train.py").write_text(TRAINER_PRELUDE + textwrap.dedent(trainer))
    protocol = {
        "trainer": {"command": [sys.executable, "train.py"]},
        "design": "single",
        "configurations": [{"configuration_id": "only"}],
        "evaluation_seeds": [1],
        "device_capacity_mib": 40960,
        "memory_margin_limit_mib": 38912,
        "resource_cap": {
            "wall_minutes_per_allocation": 10,
            "payload_timeout_seconds": 120,
            "maximum_reserved_gpu_hours": 1000,
            **dict(cap),
        },
        **keys,
    }
    path = folder / "study.json"
    path.write_text(json.dumps(protocol))
    return path


def pair(**settings):
    """Protocol keys for a pair of runs on one and on two GPUs."""
    rows = [{"configuration_id": f"on-{n}", "gpu_count": n, **settings} for n in (1, 2)]
    return {"design": "paired", "allocation_gpus": 2, "configurations": rows}


def launches(protocol):
    """Each start of the trainer, as it noted itself: (configuration_id, seed, pid)."""
    path = protocol.parent / "launches.txt"
    rows = [line.split() for line in path.read_text().splitlines()] if path.exists() else []
    return [(name, int(seed), int(pid)) for name, seed, pid in rows]


def outcomes(audit):
    return [(slot["state"], slot["reason"]) for slot in audit["slots"]]


def wait_for(condition, timeout_seconds=90):
    deadline = time.monotonic() + timeout_seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return found
