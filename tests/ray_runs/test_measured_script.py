"""`measure` in front of a script that trains with real verl, Ray and vLLM."""

import json
import shlex
import subprocess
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
import rlvram_verl_stages
rlvram_verl_stages.follow_stages = rlvram_verl_stages.add_to_metrics = lambda patches: None
import rlvram_verl_hook
"""


def write_script(folder, model):
    protocol, _, site_file, *_ = write_study(folder, model, [{"allocator_trace_enabled": False}])
    trainer = VerlTrainer(load_plan(protocol), Site(**json.loads(Path(site_file).read_text())))
    run = replace(make_run(trainer, folder), scratch=SCRATCH / "measured")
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
    (folder / "run.sh").write_text("\n".join([*script, f"{shlex.join(argv)} | tee log"]))
    return folder / "run.sh"


def test_a_script_gives_its_stages_steps_and_speed_and_keeps_its_metrics(tmp_path, tiny_model):
    script = write_script(tmp_path, tiny_model)
    measure = [
        *RLVRAM,
        "measure",
        "--device",
        "host",
        "--out",
        tmp_path / "m",
        "--",
        "bash",
        script,
    ]
    with watched():
        subprocess.run([*LOOPBACK_ONLY, *measure], timeout=900, check=False)
    found = rlvram_json("status", tmp_path / "m")
    assert (found["exit_code"], found["steps_done"]) == (0, 2)
    assert {"rollout", "actor_update", "weight_sync"} <= set(found["stages"])
    assert found["tokens_per_second"] > 0
    own = lines(tmp_path / "evidence/metrics.jsonl")
    assert [step["step"] for step in own] == [1, 2]
    assert not [name for step in own for name in step["data"] if name.startswith("rlvram")]
