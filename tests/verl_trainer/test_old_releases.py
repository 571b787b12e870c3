"""Trials of a project with its own old verl, whose real training loop runs on made-up tensors."""

import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest
from support import fake_gpu
from support.campaigns import outcomes, rlvram_json
from support.old_verl import calls, write_project
from support.ray_runs import LOOPBACK_ONLY, SCRATCH, kill_own_processes
from support.script_hook import imported_verl, run_entry, trial_orders
from support.scripts import write_script_protocol
from support.verl import OLD_VERSIONS

pytestmark = pytest.mark.verl

TOKENS = 4 * (4 + 6)  # of a step: four prompts of four tokens, with responses of six
STAGES = {"rollout", "critic_values", "advantage", "critic_update", "actor_update"}


def checkpoints(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.glob("checkpoints/**/*"))


def assert_was_a_trial(found, folder):
    assert (found.code, found.record.fault, found.record.failed) == (0, "", False), found.output
    assert calls(folder) == ["generate", "update"] * 3
    assert list(found.steps) == [1, 2, 3]
    for step in found.steps.values():
        assert (step["perf/total_num_tokens"], step["timing_s/step"] > 0) == (TOKENS, True)
    assert set(found.stages) >= STAGES


@pytest.mark.slow
@pytest.mark.parametrize("version", OLD_VERSIONS[:-1])  # the last generates only through servers
def test_the_real_loop_does_the_runs_steps_and_neither_resumes_nor_saves(tmp_path, version):
    overrides, before = write_project(tmp_path, version), checkpoints(tmp_path)
    assert_was_a_trial(run_entry(tmp_path, *overrides), tmp_path)
    assert checkpoints(tmp_path) == before


@pytest.mark.slow
@pytest.mark.parametrize("version", ["0.2", "0.5.0"])
def test_columns_that_ask_for_validation_and_checkpoints_get_them_in_the_runs_folder(
    tmp_path, version
):
    overrides, before = write_project(tmp_path, version), checkpoints(tmp_path)
    orders = trial_orders(tmp_path, {"save_freq": 3, "test_freq": 3, "resume_mode": "auto"})
    found = run_entry(tmp_path, *overrides, orders=orders)
    assert (found.code, list(found.steps)) == (0, [1, 2, 3]), found.output
    assert list(dict.fromkeys(calls(tmp_path))) == ["generate", "update", "validate", "save"]
    assert (tmp_path / "run/work/global_step_3/actor").is_dir()
    assert checkpoints(tmp_path) == before


@pytest.mark.slow
@pytest.mark.ray
@pytest.mark.parametrize("version", ["0.2", "0.5.0"])  # a task of Ray's, and an actor
def test_the_hook_follows_the_trainer_into_a_worker_of_ray(tmp_path, version):
    if not shutil.which("ip") or subprocess.call([*LOOPBACK_ONLY, "true"]):
        pytest.skip("this user may not make a network namespace")
    overrides = write_project(tmp_path, version)
    (tmp_path / "entry.py").write_text(
        "import os, runpy\nopen('driver', 'w').write(str(os.getpid()))\n"
        "runpy.run_module('verl.trainer.main_ppo', run_name='__main__', alter_sys=True)"
    )
    orders = trial_orders(tmp_path, scratch=SCRATCH / "old")
    orders["ray_defaults"] = {"num_cpus": 2, "object_store_memory": 2**27}
    command = [*LOOPBACK_ONLY, sys.executable]
    try:
        found = run_entry(
            tmp_path, *overrides, orders=orders, command=command, RAY_USAGE_STATS_ENABLED="0"
        )
    finally:
        kill_own_processes()  # as a run's supervisor does
        shutil.rmtree(SCRATCH)
    assert_was_a_trial(found, tmp_path)
    assert (tmp_path / "driver").read_text() not in (tmp_path / "calls").read_text().split()


@pytest.mark.nvml
def test_a_campaign_labels_a_script_that_carries_verl_0_2(tmp_path, nvml):
    overrides, before = write_project(tmp_path, "0.2"), checkpoints(tmp_path)
    shutil.copy(fake_gpu.__file__, tmp_path)
    entry = tmp_path / "entry.py"
    holding = "import fake_gpu\nfake_gpu.hold(20_000)\nfake_gpu.until_sampled()"
    entry.write_text(f"{holding}\n{entry.read_text()}")
    (tmp_path / "run.sh").write_text(
        f"export PYTHONPATH=.\npython3 -m entry {shlex.join(overrides)} 2>&1 | tee train.log\n"
    )
    (tmp_path / "site.json").write_text(json.dumps({"python": sys.executable}))
    protocol = write_script_protocol(
        tmp_path, [{"total_training_steps": 2, "actor_micro_batch": 2}]
    )
    options = "--executor", "local", "--site", tmp_path / "site.json", "--out", tmp_path / "out"
    rlvram_json("run", protocol, *options)
    audit = rlvram_json("audit", tmp_path / "out")
    assert outcomes(audit) == [("within_margin", "completed")]
    folder = tmp_path / "out/claims/00000/run-1"
    assert json.loads((folder / "result.json").read_text())["tokens_per_second"] > 0
    assert imported_verl(folder) == {"path": os.path.realpath(tmp_path / "verl"), "version": "0.2"}
    assert (calls(tmp_path), checkpoints(tmp_path)) == (["generate", "update"] * 2, before)
