"""`measure` in front of a script that trains with real verl, Ray and vLLM."""

import json
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from support.campaigns import RLVRAM, rlvram_json
from support.ray_runs import LOOPBACK_ONLY, SCRATCH, lines, watched, write_study
from support.verl import make_run

from rlvram.launch.trainers.verl.trainer import VerlTrainer
from rlvram.protocols.planning.load import load_plan
from rlvram.slurm.site import Site

pytestmark = [pytest.mark.ray, pytest.mark.verl, pytest.mark.slow]

# The user's own module: what puts verl on a CPU and keeps Ray private, but with no stages.
USERS_MODULE = """
import rlvram_verl.stages
rlvram_verl.stages.follow_stages = rlvram_verl.stages.add_to_metrics = lambda patches: None
import rlvram_verl_hook
"""


def write_script(folder, model, ending, *before):
    protocol, _, site_file, *_ = write_study(folder, model, [{"allocator_trace_enabled": False}])
    trainer = VerlTrainer(load_plan(protocol), Site(**json.loads(Path(site_file).read_text())))
    run = replace(make_run(trainer, folder), scratch=SCRATCH / folder.name[-8:])
    for path in (run.evidence, run.work, run.scratch):
        path.mkdir(parents=True)
    invocation = trainer.invocation(run)
    (folder / "modules/users_module.py").write_text(USERS_MODULE)
    variables = invocation.variables | {"VERL_USE_EXTERNAL_MODULES": "users_module"}
    del variables["RLVRAM_EVENTS"]
    # These would name a campaign's hook and events file in Ray's workers, which inherit the rest.
    argv = [word for word in invocation.argv if ".runtime_env.env_vars." not in word]
    search_path = shlex.quote(f"{variables.pop('PYTHONPATH')}:{folder / 'modules'}")
    exports = [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
    script = [*exports, f'export PYTHONPATH={search_path}:"$PYTHONPATH"', f"cd {run.scratch}"]
    (folder / "run.sh").write_text("\n".join([*script, *before, f"{shlex.join(argv)} {ending}"]))
    return folder / "run.sh"


def measure(script):
    out = script.with_name("m")
    command = [*RLVRAM, "measure", "--device", "host", "--out", out, "--", "bash", script]
    with watched():
        subprocess.run([*LOOPBACK_ONLY, *command], timeout=900, check=False)
    return rlvram_json("status", out)


def test_a_trainer_that_runs_out_of_memory_behind_its_own_log_and_an_echo(tmp_path, tiny_model):
    fault = "export TEST_FAULT=cuda_out_of_memory"
    found = measure(write_script(tmp_path, tiny_model, "> /dev/null 2>&1; echo done", fault))
    # On the host, running out of a GPU's memory is a reason, and no label.
    assert (found["reason"], found["exit_code"], found["steps_done"]) == ("gpu_memory", 0, 1)
    assert "CUDA out of memory" in found["detail"]


def test_a_background_trainer_gives_its_stages_and_steps_and_keeps_its_metrics(
    tmp_path, tiny_model
):
    server = f"{sys.executable} -m http.server --bind 127.0.0.1 8099 &"
    found = measure(write_script(tmp_path, tiny_model, "> log 2>&1 &", server))
    assert found["reason"] == "completed"
    assert "http.server" in found["notes"][-1]
    assert (found["exit_code"], found["steps_done"]) == (0, 2)
    assert {"rollout", "actor_update", "weight_sync"} <= set(found["stages"])
    assert found["tokens_per_second"] > 0
    own = lines(tmp_path / "evidence/metrics.jsonl")
    assert [step["step"] for step in own] == [1, 2]
    assert not [name for step in own for name in step["data"] if name.startswith("rlvram")]
