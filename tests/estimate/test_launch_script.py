"""Launch scripts are read as bash reads them, and never run."""

import os
import random
import subprocess

import pytest
import yaml
from support.verl import NEWEST, VERSIONS, verl_folder

from rlvram.protocols.errors import InputError
from rlvram.protocols.verl.keys import FIXED_OVERRIDES, VERL_DEFAULTS
from rlvram.protocols.verl.launch_script import launch_arguments
from rlvram.protocols.verl.read_settings import read_changes, read_launch
from rlvram.protocols.verl.shell_words import UNKNOWN
from rlvram.protocols.verl.stack import Stack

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


def read(text, **environment):
    return launch_arguments(text, "run.sh", environment)


@pytest.mark.parametrize("environment", [{}, {"NGPUS": "2", "MODEL": "other"}])
def test_the_arguments_are_those_that_bash_gives(environment):
    printing = "python3() { shift 2; printf '%s\\n' \"$@\"; }\n" + SCRIPT
    env = {"PATH": os.environ["PATH"], **environment}
    bash = subprocess.run(["bash", "-c", printing], env=env, capture_output=True, check=True)
    assert read(SCRIPT, **environment) == bash.stdout.decode().splitlines()


def test_a_script_predicts_like_its_settings_with_verls_defaults(cli, tmp_path):
    script = tmp_path / "run.sh"
    script.write_text(SCRIPT, newline="\r\n")
    [read_from] = cli("predict", script, "trainer.n_gpus_per_node=2")
    flags = (
        "--model Qwen/Qwen2.5-3B-Instruct --gpus 2 --batch-size 64 --rollout-n 4 --steps 100 "
        "--max-prompt-length 512 --max-response-length 2048 "
        "--utilization 0.5 --tensor-parallel 2 --max-num-seqs 256"
    )
    assert [read_from | {"configuration_id": "settings"}] == cli("predict", *flags.split())


def test_nothing_is_executed(tmp_path):
    marker = tmp_path / "ran"
    text = f'touch {marker}\nA=$(touch {marker})\n{LAUNCH} a="$A" b=`touch {marker}`'
    assert read(text) == [f"a={UNKNOWN}", f"b={UNKNOWN}"]
    assert not marker.exists()


@pytest.mark.parametrize(
    "assignment",
    [
        "N=$(nvidia-smi -L | wc -l)",
        'N=2\nif [ -n "$BIG" ]; then N=8; fi',
        'N=2\n[ -n "$BIG" ] && N=8',
        'case "$DEVICE" in\n gpu) N=2 ;;\n *) N=8 ;;\nesac',
        "for N in 2 4; do :; done",
    ],
)
def test_a_value_that_only_running_would_tell_is_asked_for(assignment):
    arguments = read(SCRIPT.replace("PYTHONUNBUFFERED=1", f"{assignment}\nNGPUS=$N\n"))
    with pytest.raises(InputError, match=r"add trainer\.n_gpus_per_node=VALUE"):
        read_launch(arguments, {})
    assert read_launch(arguments, {"gpu_count": 4})[0]["gpu_count"] == 4


@pytest.mark.parametrize(
    "text",
    ["a.b=1\nc.d=2\n", f'srun apptainer exec x.sif bash -c "{LAUNCH} a.b=1 c.d=2" > log'],
)
def test_bare_overrides_and_nested_shells_are_read(text):
    assert read(text) == ["a.b=1", "c.d=2"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("echo hello", "does not start"),
        (f"{LAUNCH} a=1\n{LAUNCH} a=2", "in 2 ways"),
        (f"\n{LAUNCH} a='1", "line 2: lacks a closing '"),
        ("A=xx\n" + "A=$A$A\n" * 60, "expands to more than"),
        ("A=" + "${B:-" * 5000, "nests too deeply"),
    ],
)
def test_an_unreadable_script_is_refused(text, expected):
    with pytest.raises(InputError, match=expected):
        read(text)


def test_mutated_scripts_are_read_or_refused():
    draw = random.Random(4)
    pieces = [*"'\"`\\$(){}[]<>|&;#=\n ", "$((", "${", "<<", "if ", "for ", "fi ", "/0", "9" * 30]
    outcomes = set()
    for _ in range(1500):
        text = SCRIPT
        for _ in range(draw.randint(1, 4)):
            at = draw.randrange(len(text))
            text = text[:at] + draw.choice(pieces) + text[at + draw.choice((0, 0, 1, 9)) :]
        try:
            read_launch(read(text), {})
            outcomes.add("read")
        except InputError:
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}


def test_rlvrams_own_launch_is_the_measured_stack():
    assert read_changes(f"{key}={value}" for key, value in FIXED_OVERRIDES.items()) == ({}, Stack())


@pytest.mark.parametrize(
    ("override", "stage"),
    [
        ("actor_rollout_ref.model.enable_gradient_checkpointing=False", "actor_update"),
        ("actor_rollout_ref.model.use_remove_padding=False", "actor_update"),
        ("actor_rollout_ref.actor.use_dynamic_bsz=True", "actor_update"),
        ("actor_rollout_ref.rollout.layered_summon=False", "weight_sync"),
    ],
)
def test_a_costly_override_raises_its_stage_and_is_named(cli, override, stage):
    base = ("predict", "--model", "microsoft/Phi-4-mini-instruct", "--gpus", 2, "--offload")
    [before], [after] = cli(*base), cli(*base, override)
    assert after["stages"][stage] > before["stages"][stage] + 2000
    assert after["outside"] == [override.rpartition(".")[2].lower()]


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
    assert read_changes(f"{key}=null" for key in others)[1].bucket_mib == 2048
