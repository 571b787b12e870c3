"""A new column needs only its field in `Configuration` and its row in the table of keys."""

import subprocess
import sys

import pytest
from support.campaigns import rlvram, rlvram_json
from support.changed_copy import changed_copy
from support.verl import write_protocol

KEY = "actor_rollout_ref.actor.ppo_epochs"
OLD_KEY = "actor_rollout_ref.actor.epochs"
FIRST = "\n    configuration_id: Name\n"
LAST_ROW = '    "max_actor_ckpt_to_keep": Setting("trainer.max_actor_ckpt_to_keep"),\n'
LAUNCH = """python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo \\
    actor_rollout_ref.model.path=Qwen/Qwen2.5-3B-Instruct actor_rollout_ref.model.lora_rank=64 \\
    actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=8 \\
    actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=4"""
READ_SCRIPT = """
import sys
from rlvram.estimate.predict import prepare_cases
[case], _ = prepare_cases(sys.argv[1])
print(case.row.epochs)
"""


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    field = "    epochs: Annotated[Count, MEMORY] = 2\n"
    row = f'    "epochs": Setting("{KEY}", 1, aliases=("{OLD_KEY}",)),\n'
    edits = [
        ("protocols/configuration.py", FIRST, FIRST + field),
        ("frameworks/verl/keys.py", LAST_ROW, LAST_ROW + row),
    ]
    return changed_copy(tmp_path_factory.mktemp("column"), edits)


def test_it_reaches_verls_command(env, tmp_path):
    protocol = write_protocol(tmp_path, [{"epochs": 5}, {}])
    commands = rlvram("plan", protocol, "--json", env=env).stdout
    assert f'"{KEY}=5"' in commands
    assert f'"{KEY}=2"' in commands


@pytest.mark.parametrize("key", [KEY, OLD_KEY])
def test_it_is_refused_as_an_override(env, tmp_path, key):
    protocol = write_protocol(tmp_path, verl_overrides=[f"{key}=3"])
    [problem] = rlvram_json("plan", protocol, env=env, exit_code=2)["problems"]
    assert problem["cause"] == f"{key} would contradict the column epochs."


@pytest.mark.parametrize(("added", "expected"), [(f" {KEY}=7", 7), ("", 1)])
def test_it_is_read_from_a_script_or_takes_verls_default(env, tmp_path, added, expected):
    script = tmp_path / "run.sh"
    script.write_text(LAUNCH + added)
    printed = subprocess.check_output([sys.executable, "-c", READ_SCRIPT, script], env=env)
    assert int(printed) == expected
