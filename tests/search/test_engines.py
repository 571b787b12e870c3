"""Searches over scripts for each engine and release, held against verl's real configs."""

import json
import os
import subprocess
import sys

import pytest
from support.campaigns import rlvram, rlvram_json
from support.engines import A, composed, search, values_of, words, write_launch
from support.scripts import write_script, write_stand_in
from support.verl import NEWEST, search_path, verl_folder

from rlvram.frameworks.verl.overrides import spell
from rlvram.frameworks.verl.scripts.columns import column_orders, script_changes
from rlvram.launch.payload.rlvram_verl.changed_keys import changed_keys
from rlvram.launch.payload.rlvram_verl.columns import choose
from rlvram.protocols.configuration import Configuration
from rlvram.protocols.errors import InputError
from rlvram.protocols.planning.load import load_plan
from rlvram.results.audit.overrides import applied_overrides

# A mini batch has 32 sequences, and a step 128.
BATCHES = words(
    "data.train_batch_size=32 A.actor.ppo_mini_batch_size=8 A.rollout.n=4 A.rollout.name=vllm "
    "trainer.n_gpus_per_node=8 algorithm.adv_estimator=grpo"
)
MICRO = words(
    "A.actor.ppo_micro_batch_size_per_gpu=4 A.rollout.log_prob_micro_batch_size_per_gpu=4"
)
MEGATRON = words(
    "A.actor.megatron.tensor_model_parallel_size=2 A.actor.megatron.context_parallel_size=2"
)
TITAN = "A.actor.torchtitan.tensor_parallel_size=2 A.actor.torchtitan.data_parallel_shard_size=4"
VEOMNI = "A.actor.veomni.ulysses_parallel_size=2"
# The release, its config, the arguments, the engine's section, and a GPU's share of a mini batch.
LAUNCHES = [
    (NEWEST, "ppo_trainer", words("A.rollout.name=sglang"), "fsdp_config", 4),
    (NEWEST, "ppo_trainer", ["model_engine=megatron", *MEGATRON], "megatron", 16),
    (NEWEST, "ppo_trainer", words(f"model_engine=veomni {VEOMNI}"), "veomni", 8),
    (NEWEST, "ppo_trainer", words(f"model_engine=torchtitan {TITAN}"), "torchtitan", 8),
    ("0.4.1", "ppo_megatron_trainer", MEGATRON, "megatron", 16),
    ("0.2", "ppo_trainer", words("A.actor.ulysses_sequence_parallel_size=2"), "fsdp_config", 8),
]
VALIDATE = """
import json, sys
from omegaconf import OmegaConf
from verl.utils.config import validate_config
for config in json.load(sys.stdin):
    try:
        validate_config(OmegaConf.create(config), False, False)
        print("verl accepts it")
    except AssertionError:
        print("verl refuses it")
"""


def configs_of(version):
    return verl_folder(version) / "verl/trainer/config"


def row_of(**columns):
    written = {"configuration_id": "c", "gpu_count": 8, **columns}
    return script_changes(Configuration(**written), written)


def chosen_for(row, tree):
    return choose(json.loads(json.dumps(column_orders(row, 1, ()))), tree)


def plain_overrides(chosen):
    """With no `+`, so that Hydra refuses a key that the config lacks."""
    return [f"{key}={spell(value)}" for key, value in chosen.items()]


@pytest.mark.verl
@pytest.mark.parametrize(("version", "name", "own", "section", "sequences"), LAUNCHES)
@pytest.mark.parametrize("step", [100, pytest.param(1, marks=pytest.mark.slow)])
def test_candidates_reach_the_engines_own_keys(
    tmp_path, version, name, own, section, sequences, step
):
    arguments = [*BATCHES, *MICRO, *own]
    write_launch(tmp_path / "seen", [f"--config-name={name}", *arguments], version)
    write_launch(tmp_path / "unseen", [f"--config-name={name}", *arguments])
    plan, without_verl = (
        search(tmp_path / "seen"),
        search(tmp_path / "unseen", verl_version=version),
    )
    assert plan.configurations.keys() == without_verl.configurations.keys()
    if version != NEWEST:  # there the split changes the loss, so it grows only if that is asked for
        assert values_of(plan, "actor_micro_batch") == {1, 2, 4}
        plan = search(tmp_path / "seen", varied={"actor_micro_batch": [1, 2, 4, 8, 16, 32]})
    assert values_of(plan, "actor_micro_batch") == {n for n in (1, 2, 4, 8, 16) if n <= sequences}
    _, tree = composed(configs_of(version), name, arguments)
    rows = list(plan.configurations.values())
    for row in rows[::-step]:
        overrides = plain_overrides(chosen_for(row, tree))
        keys, _ = composed(configs_of(version), name, [*arguments, *overrides])
        assert keys[f"{A}.actor.{section}.param_offload"] == row.parameter_offload
        assert keys[f"{A}.actor.{section}.optimizer_offload"] == row.optimizer_offload
        assert keys[f"{A}.actor.ppo_micro_batch_size_per_gpu"] == row.actor_micro_batch
        assert keys[f"{A}.rollout.gpu_memory_utilization"] == row.vllm_gpu_memory_utilization


@pytest.mark.verl
@pytest.mark.slow
def test_verl_accepts_each_engines_largest_candidate_and_refuses_what_is_left_out(tmp_path):
    trees = []
    for version, name, own, section, _ in LAUNCHES[:4]:
        arguments = [*BATCHES, *MICRO, *own]
        write_launch(tmp_path / section, arguments)
        *_, largest = search(tmp_path / section).configurations.values()
        _, tree = composed(configs_of(version), name, arguments)
        for row in [largest, row_of(actor_micro_batch=3)] if section == "megatron" else [largest]:
            overrides = plain_overrides(chosen_for(row, tree))
            trees.append(composed(configs_of(version), name, [*arguments, *overrides])[1])
    plan = search(tmp_path / "megatron", varied={"actor_micro_batch": [3, 16]})
    assert values_of(plan, "actor_micro_batch") == {4, 16}
    done = subprocess.run(
        [sys.executable, "-c", VALIDATE],
        input=json.dumps(trees),
        env=os.environ | {"PYTHONPATH": search_path(tmp_path, NEWEST)},
        capture_output=True,
        text=True,
        check=False,
    )
    verdicts = [line.split()[1] for line in done.stdout.splitlines() if line.startswith("verl ")]
    assert verdicts == ["accepts", "accepts", "refuses", "accepts", "accepts"], done.stderr


@pytest.mark.verl
@pytest.mark.parametrize(
    ("own", "column", "key"),
    [
        ("megatron", {"sequence_parallel_size": 2}, "actor.megatron.context_parallel_size"),
        ("megatron", {"lora_rank": 2}, "model.lora.rank"),
        ("veomni", {"sequence_parallel_size": 2}, "actor.veomni.ulysses_parallel_size"),
    ],
)
def test_a_column_has_one_key_in_another_engine(own, column, key):
    _, tree = composed(configs_of(NEWEST), "ppo_trainer", [f"model_engine={own}"])
    chosen = chosen_for(row_of(**column), tree)
    assert {k: v for k, v in chosen.items() if k.startswith(A)} == {f"{A}.{key}": 2}


@pytest.mark.verl
@pytest.mark.parametrize(
    ("version", "name", "own", "column", "value"),
    [
        (NEWEST, "ppo_trainer", "model_engine=megatron", "activation_offload", True),
        (NEWEST, "ppo_trainer", "A.rollout.name=sglang", "force_response_length", True),
        (NEWEST, "ppo_trainer", "A.rollout.name=hf", "vllm_gpu_memory_utilization", 0.3),
        ("0.2", "ppo_trainer", "", "lora_rank", 8),
        ("0.2", "ppo_megatron_trainer", "", "parameter_offload", True),
    ],
)
def test_a_column_without_effect_is_left_alone_and_refused_if_asked_for(
    tmp_path, version, name, own, column, value
):
    arguments = [*BATCHES, *MICRO, *words(own)]
    write_launch(tmp_path, [f"--config-name={name}", *arguments], version)
    assert values_of(search(tmp_path), column) == {None}
    for options in ({"fixed": {column: value}}, {"varied": {column: [value]}}):
        with pytest.raises(InputError, match=f"{column} (has no effect|needs)"):
            search(tmp_path, **options)
    _, tree = composed(configs_of(version), name, arguments)
    with pytest.raises(ValueError, match=f"{column} would have no effect"):
        chosen_for(row_of(**{column: value}), tree)


def test_offload_is_not_varied_where_fsdp2_offloads_by_itself(tmp_path):
    policy = words("A.actor.strategy=fsdp2 A.actor.fsdp_config.offload_policy=True")
    write_launch(tmp_path, [*BATCHES, *MICRO, *policy])
    assert values_of(search(tmp_path), "parameter_offload") == {None}


@pytest.mark.verl
@pytest.mark.parametrize(
    ("version", "is_refused"), [("0.2", False), ("0.7.1", False), (NEWEST, True), (None, False)]
)
def test_a_batch_rule_applies_only_to_releases_that_have_it(tmp_path, version, is_refused):
    odd = words("A.rollout.log_prob_micro_batch_size_per_gpu=5")
    write_launch(tmp_path, [*BATCHES, *MICRO, *odd], version)
    if is_refused:
        with pytest.raises(InputError, match="logprob_micro_batch 5 does not divide the 16"):
            search(tmp_path)
    else:
        assert values_of(search(tmp_path), "rollout_logprob_micro_batch") == {1, 2, 5}


def test_megatrons_parallel_sizes_must_divide_the_gpus(tmp_path):
    deeper = words("model_engine=megatron A.actor.megatron.pipeline_model_parallel_size=4")
    write_launch(tmp_path, [*BATCHES, *MICRO, *MEGATRON, *deeper])
    with pytest.raises(InputError, match="over 16 GPUs, which does not divide 8"):
        search(tmp_path)


@pytest.mark.verl
def test_verl_0_1_gets_micro_batches_for_all_its_gpus(tmp_path):
    arguments = words("trainer.n_gpus_per_node=8 A.rollout.log_prob_micro_batch_size=40")
    write_launch(tmp_path, arguments, "0.1")
    plan = search(tmp_path)
    own = plan.configurations["own"]
    assert (own.actor_micro_batch, own.ref_logprob_micro_batch) == (8, 16)  # from its own YAML
    largest = search(tmp_path, maximize="actor_micro_batch")
    assert values_of(largest, "actor_micro_batch") == {2, 4, 8, 16, 32}
    _, tree = composed(configs_of("0.1"), "ppo_trainer", arguments)
    chosen = chosen_for(own, tree)
    keys, _ = composed(configs_of("0.1"), "ppo_trainer", [*arguments, *plain_overrides(chosen)])
    assert keys == composed(configs_of("0.1"), "ppo_trainer", arguments)[0]
    tree[A]["rollout"]["n"] = 4  # as in the copies that multiply a micro batch by it
    assert chosen_for(row_of(actor_micro_batch=8), tree)[f"{A}.actor.ppo_micro_batch_size"] == 16
    with pytest.raises(ValueError, match="multiple of 4"):
        chosen_for(row_of(actor_micro_batch=2), tree)


@pytest.mark.verl
def test_pasted_overrides_compose_to_the_runs_settings_whatever_the_yaml_spells(tmp_path):
    (tmp_path / "mine.yaml").write_text(
        f"hydra: {{searchpath: ['file://{configs_of(NEWEST)}']}}\n"
        "defaults: [ppo_trainer, _self_]\n"
        f"critic: {{ppo_micro_batch_size: '${{{A}.actor.ppo_micro_batch_size}}'}}\n"
        f"{A}:\n  actor: {{ppo_micro_batch_size: 8}}\n"
        "  rollout:\n    log_prob_micro_batch_size: 16\n"
        "    engine_kwargs: {vllm: {gpu_memory_utilization: 0.8}}\n"
    )
    write_launch(tmp_path, [f"--config-path={tmp_path}", "-cn", "mine", *BATCHES])
    rows = search(tmp_path).configurations
    own = rows["own"]
    assert (own.actor_micro_batch, own.vllm_gpu_memory_utilization) == (1, 0.8)
    before, tree = composed(tmp_path, "mine", BATCHES)
    chosen = chosen_for(rows["mb2-util0.6-offload1-optimizer_offload0"], tree)
    changed = changed_keys(tree, chosen)
    assert changed < chosen.keys()
    applied = {
        key: {"value": value, "existed": key in before, "changed": key in changed}
        for key, value in chosen.items()
    }
    as_run = [f"++{each}" for each in plain_overrides(chosen)]
    pasted, _ = composed(tmp_path, "mine", [*BATCHES, *applied_overrides(applied)])
    assert pasted == composed(tmp_path, "mine", [*BATCHES, *as_run])[0]
    assert pasted[f"{A}.rollout.engine_kwargs.vllm.gpu_memory_utilization"] == 0.6
    assert pasted[f"{A}.actor.ppo_micro_batch_size"] is None
    assert pasted["critic.ppo_micro_batch_size"] == 8


@pytest.mark.verl
def test_an_asynchronous_trainer_keeps_its_own_gpus_and_stops_after_its_steps(tmp_path):
    arguments = words(
        "data.train_batch_size=0 A.actor.ppo_mini_batch_size=6 A.rollout.n=8 "
        "trainer.n_gpus_per_node=6 rollout.n_gpus_per_node=2"
    )
    arguments += MICRO
    entry = "verl.experimental.fully_async_policy.fully_async_main"
    write_launch(tmp_path, arguments, entry=entry)
    plan = search(tmp_path)
    assert values_of(plan, "gpu_count") == {8}
    assert values_of(plan, "actor_micro_batch") == {1, 2, 4, 8}
    folder = verl_folder(NEWEST) / "verl/experimental/fully_async_policy/config"
    found = f"hydra.searchpath=['file://{configs_of(NEWEST)}']"
    _, tree = composed(folder, "fully_async_ppo_trainer", [found, *arguments])
    chosen = chosen_for(plan.configurations["own"], tree)
    assert not any(key.startswith("trainer.") for key in chosen)
    assert chosen["rollout.total_rollout_steps"] == 2 * 6 * 4  # four updates to a step
    applied = {key: {"value": value, "existed": True} for key, value in chosen.items()}
    assert not any("total_rollout" in each for each in applied_overrides(applied))


@pytest.mark.parametrize(
    "more",
    [
        "A.model.path=$(ls) A.actor.optim.lr=$(cat /lr) data.max_response_length=$(cat /length)",
        "--config-path=config --config-name=ppo_megatron_trainer.yaml A.rollout.name=trtllm",
        "model_engine=mindspeed A.actor.mindspeed.tensor_model_parallel_size=4 trainer.device=npu",
        "distillation.enabled=True distillation.nnodes=1 distillation.n_gpus_per_node=4",
        "'A.actor.ppo_mini_batch_size=${data.train_batch_size}' data.gen_batch_size=96",
    ],
)
def test_a_search_needs_no_prediction(tmp_path, more):
    arguments = " ".join([*BATCHES, *MICRO, more.replace("A.", f"{A}.")])
    (tmp_path / "run.sh").write_text(f"python3 -m verl.trainer.main_ppo {arguments}")
    assert values_of(search(tmp_path), "actor_micro_batch") >= {1, 2, 4}


def test_init_plan_and_freeze_take_megatron(tmp_path):
    write_launch(tmp_path, ["model_engine=megatron", *BATCHES, *MICRO, *MEGATRON])
    rlvram("init", "p.yaml", "--script", "run.sh", "--micro-batch", "8,16", cwd=tmp_path)
    frozen = load_plan(tmp_path / rlvram_json("freeze", "p.yaml", cwd=tmp_path)["path"])
    assert (values_of(frozen, "actor_micro_batch"), frozen.protocol.predictions) == ({8, 16}, {})


@pytest.mark.verl
@pytest.mark.nvml
def test_fit_proves_a_megatron_script_and_its_overrides_give_the_recorded_settings(tmp_path, nvml):
    stronger = f"+{A}.rollout.engine_kwargs.vllm.gpu_memory_utilization=0.8"
    write_script(tmp_path, entry="entry", more=f"model_engine=megatron {stronger}")
    (tmp_path / "site.json").write_text(json.dumps(write_stand_in(tmp_path)))
    options = ["--site", "site.json", "--seeds", 1, "--out", "out", "--maximize", "max_num_seqs"]
    options += ["--vary", "max_num_seqs=4", "--set", "parameter_offload=true"]
    options += ["--set", "actor_micro_batch=2", "--set", "vllm_gpu_memory_utilization=0.4"]
    overrides = rlvram_json("fit", "run.sh", *options, cwd=tmp_path)["overrides"]
    assert f"{A}.actor.megatron.param_offload=True" in overrides

    [record] = (tmp_path / "out").rglob("settings.jsonl")
    lines = [json.loads(line) for line in record.read_text().splitlines()]
    [own] = [line["script_overrides"] for line in lines if "script_overrides" in line]
    *_, recorded = (line["config"][A] for line in lines if "config" in line)
    _, pasted = composed(configs_of(NEWEST), "ppo_trainer", [*own, *overrides], resolve=True)
    assert lasting_settings(pasted[A]) == lasting_settings(recorded)


def lasting_settings(tree):
    """Every trial has its own seeds and output folders."""
    return {
        name: lasting_settings(value) if isinstance(value, dict) else value
        for name, value in tree.items()
        if not name.endswith(("seed", "save_path"))
    }


@pytest.mark.verl
@pytest.mark.parametrize(
    ("version", "size", "is_changed"), [("0.4.1", 4, False), ("0.4.1", 2, True), (NEWEST, 4, True)]
)
def test_a_value_that_verl_reads_from_another_key_is_not_set_again(version, size, is_changed):
    own = "A.actor.ppo_micro_batch_size=32 A.rollout.log_prob_micro_batch_size=64 "
    own += "A.rollout.name=vllm +A.rollout.engine_kwargs.vllm.gpu_memory_utilization=0.7"
    _, tree = composed(configs_of(version), "ppo_trainer", words(own))
    row = row_of(
        actor_micro_batch=size, rollout_logprob_micro_batch=8, vllm_gpu_memory_utilization=0.7
    )
    sizes = {f"{A}.actor.ppo_micro_batch_size": size, f"{A}.rollout.log_prob_micro_batch_size": 8}
    changes = dict.fromkeys(sizes) | {f"{key}_per_gpu": value for key, value in sizes.items()}
    chosen = {key: value for key, value in chosen_for(row, tree).items() if key.startswith(A)}
    assert chosen == (changes if is_changed else {})
