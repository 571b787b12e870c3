"""A verl campaign from `run` to `audit`: verl's real logger and timers, on simulated GPUs."""

import json
import shlex
import subprocess
import sys

import pytest
from support.verl import NEWEST, ON_CPU, search_path, write_model, write_protocol

pytestmark = [pytest.mark.verl, pytest.mark.nvml]


def write_site(folder, nvml):
    """The trainer's Python is the real one, except that it trains on the CPU stand-in."""
    python, on_cpu = shlex.quote(sys.executable), shlex.quote(str(ON_CPU))
    script = folder / "python"
    script.write_text(f'#!/bin/sh\n[ "$1" = -m ] && set -- {on_cpu} "$@"\nexec {python} "$@"\n')
    script.chmod(0o755)
    (folder / "data" / "gsm8k").mkdir(parents=True)
    for split in ("train", "test"):
        (folder / "data" / "gsm8k" / f"{split}.parquet").touch()
    site = {
        "python": str(script),
        "data_root": str(folder),
        "wrapper": [
            "env",
            "-i",
            f"PYTHONPATH={search_path(folder, NEWEST)}",
            f"FAKE_NVML_STATE={nvml.state_file}",
        ],
    }
    (folder / "site.json").write_text(json.dumps(site))
    return folder / "site.json"


def rlvram(*arguments):
    command = [sys.executable, "-m", "rlvram", *map(str, arguments), "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


def test_only_durable_whole_steps_complete_a_run(tmp_path, nvml):
    write_model(tmp_path / "model")
    rows = [{"configuration_id": name} for name in ("silent", "no_step", "aborted")]
    protocol = write_protocol(tmp_path, rows, model="model", allocation_gpus=1)
    out = tmp_path / "campaign"
    rlvram(
        "run", protocol, "--executor", "local", "--site", write_site(tmp_path, nvml), "--out", out
    )
    audit = rlvram("audit", out)
    slots = {slot["configuration_id"]: slot for slot in audit["slots"]}
    assert {name: (slot["state"], slot["reason"]) for name, slot in slots.items()} == {
        "silent": ("within_margin", "completed"),
        "no_step": ("unresolved", "no_step_evidence"),
        "aborted": ("unresolved", "failed_rollouts"),
    }
    stages = {"rollout", "reference_logprob", "actor_update", "weight_sync"}
    assert stages <= set(slots["silent"]["stages"])
