"""From a launch script to a prediction. tests/shell/ holds the reader to bash."""

import pytest
import yaml
from support.damage import outcomes_of_damage
from support.launches import read_script
from support.verl import NEWEST, VERSIONS, verl_folder

from rlvram.estimate.unmodelled import modelled
from rlvram.frameworks.verl.keys import FIXED_OVERRIDES, VERL_DEFAULTS
from rlvram.frameworks.verl.overrides import Overrides
from rlvram.frameworks.verl.settings.reading import read_changes, read_launch
from rlvram.frameworks.verl.settings.values import Values
from rlvram.frameworks.verl.stack import Stack
from rlvram.protocols.configuration import Configuration
from rlvram.protocols.errors import InputError

LAUNCH = "python3 -m verl.trainer.main_ppo"
SCRIPT = rf"""#!/usr/bin/env bash
#SBATCH --gpus=4
set -euo pipefail  # it's strict
export MODEL=${{MODEL:-Qwen/Qwen2.5-3B-Instruct}}
: "${{NGPUS:=4}}"
prompt=512; response=$((1024 * 2))
length=$(( prompt + $response ))
cat > /dev/null <<EOF
don't "parse this
EOF
DATA=(
    algorithm.adv_estimator=grpo  # a comment (with brackets)
    data.train_batch_size=64 "data.train_files=['a b.parquet', 'c']"
    data.max_prompt_length=${{prompt}} data.max_response_length="$response"
)
DATA+=(trainer.logger='["console","file"]')
EXTRA="actor_rollout_ref.rollout.n=4 actor_rollout_ref.rollout.layered_summon=True"
PYTHONUNBUFFERED=1 {LAUNCH} \
    "${{DATA[@]}}" $EXTRA ${{UNSET:+never=1}} \
    actor_rollout_ref.model.path=$MODEL \
    actor_rollout_ref.model.lora_rank=64 \
    actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=8 \
    actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=4 \
    actor_rollout_ref.rollout.max_model_len=$length \
    +actor_rollout_ref.rollout.load_format=safetensors \
    trainer.n_gpus_per_node=${{NGPUS}} "$@" 2>&1 | cat
"""


def to_predict(arguments, stated):
    values = Values({}, VERL_DEFAULTS).overridden_by(Overrides(arguments))
    return modelled(read_launch(values, stated))


@pytest.fixture
def read(tmp_path):
    def arguments_of(text):
        (tmp_path / "run.sh").write_text(text)
        return read_script(tmp_path / "run.sh", {}).arguments

    return arguments_of


def test_a_script_predicts_like_its_settings_with_verls_defaults(cli, tmp_path):
    script = tmp_path / "run.sh"
    script.write_text(SCRIPT, newline="\r\n")
    [read_from] = cli("predict", script, "trainer.n_gpus_per_node=2", "--accelerator=H100")
    flags = (
        "--model Qwen/Qwen2.5-3B-Instruct --gpus 2 --batch-size 64 --rollout-n 4 --steps 100 "
        "--max-prompt-length 512 --max-response-length 2048 "
        "--utilization 0.5 --tensor-parallel 2 --max-num-seqs 256 --accelerator H100"
    )
    assert [read_from | {"configuration_id": "settings"}] == cli("predict", *flags.split())


@pytest.mark.parametrize(
    "assignment", ["N=$(nvidia-smi -L | wc -l)", "N=2\nif grep -q big /etc/motd; then N=8; fi"]
)
def test_a_value_that_only_running_would_tell_is_asked_for(read, assignment):
    arguments = read(SCRIPT.replace("PYTHONUNBUFFERED=1", f"{assignment}\nNGPUS=$N\n"))
    with pytest.raises(InputError, match=r"add trainer\.n_gpus_per_node=VALUE"):
        to_predict(arguments, {})
    assert to_predict(arguments, {"gpu_count": 4})[0]["gpu_count"] == 4


@pytest.mark.lengthy
def test_mutated_scripts_are_read_or_refused(read):
    outcomes = outcomes_of_damage(
        lambda text: to_predict(read(text), {}), SCRIPT, tries=1500, most_edits=4
    )
    assert outcomes == {"read", "refused"}


def test_rlvrams_own_launch_is_the_measured_stack():
    columns, stack = modelled(read_changes(f"{k}={v}" for k, v in FIXED_OVERRIDES.items()))
    published = {"configuration_id": "published", "gpu_count": 2}
    assert (Configuration(**published, **columns).settings(), stack) == (
        Configuration(**published).settings(),
        Stack(),
    )


@pytest.mark.parametrize(
    ("override", "stage", "name"),
    [
        (
            "actor_rollout_ref.model.enable_gradient_checkpointing=False",
            "actor_update",
            "no gradient checkpointing",
        ),
        ("actor_rollout_ref.model.use_remove_padding=False", "actor_update", "padded batches"),
        ("actor_rollout_ref.actor.use_dynamic_bsz=True", "actor_update", "dynamic batches"),
        ("actor_rollout_ref.rollout.layered_summon=False", "weight_sync", "layered_summon off"),
    ],
)
def test_a_costly_override_raises_its_stage_and_is_named(cli, override, stage, name):
    base = ("predict", "--model", "microsoft/Phi-4-mini-instruct", "--gpus", 2, "--offload")
    [before], [after] = cli(*base), cli(*base, override)
    assert after["stages"][stage] > before["stages"][stage] + 2000
    assert after["outside"] == [name]


def verl_config(version):
    path = verl_folder(version) / "verl/trainer/config/_generated_ppo_trainer.yaml"

    def leaves(prefix, node):
        for key, value in node.items():
            if isinstance(value, dict):
                yield from leaves(f"{prefix}{key}.", value)
            else:
                yield prefix + key, str(value).lower()

    return dict(leaves("", yaml.safe_load(path.read_text())))


@pytest.mark.verl
def test_our_copy_of_verls_defaults_is_right():
    real = verl_config(NEWEST)
    assert {key: real[key] for key in VERL_DEFAULTS} == VERL_DEFAULTS


@pytest.mark.verl
@pytest.mark.parametrize("version", VERSIONS)
def test_no_real_key_is_taken_for_a_misspelling(version):
    others = [key for key in verl_config(version) if key not in VERL_DEFAULTS]
    assert modelled(read_changes(f"{key}=null" for key in others))[1].bucket_mib == 2048
