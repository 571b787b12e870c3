"""Which of verl's keys wins, what differs between its releases, and that all readers agree."""

import json
import subprocess
import sys

import pytest
from support.engines import A, words, write_launch
from support.scripts import write_script_protocol

from rlvram.estimate.launches import read_script
from rlvram.estimate.predict import prepare_cases
from rlvram.estimate.unmodelled import NotModelledError, modelled
from rlvram.frameworks.verl.keys import (
    COLUMN_KEYS,
    LATER_KEYS,
    STACK_KEYS,
    VERL_DEFAULTS,
    winning_key,
)
from rlvram.frameworks.verl.overrides import Overrides
from rlvram.frameworks.verl.releases import verl_release
from rlvram.frameworks.verl.scripts.batches import Batches
from rlvram.frameworks.verl.scripts.columns import script_changes
from rlvram.frameworks.verl.scripts.settings import script_settings
from rlvram.frameworks.verl.settings.reading import read_config, read_launch
from rlvram.frameworks.verl.settings.values import Values
from rlvram.frameworks.verl.stack import Stack
from rlvram.protocols.configuration import LATER_COLUMNS, Configuration, complete
from rlvram.protocols.errors import InputError
from rlvram.protocols.planning.load import load_plan

UTILIZATION, PARALLEL = "vllm_gpu_memory_utilization", "sequence_parallel_size"
SHARE, ULYSSES = "A.rollout.gpu_memory_utilization", "ulysses_sequence_parallel_size"
VLLM_SHARE = "A.rollout.engine_kwargs.vllm.gpu_memory_utilization"
SGLANG_SHARE = "A.rollout.engine_kwargs.sglang.mem_fraction_static"
LAUNCH = words(
    "algorithm.adv_estimator=grpo A.model.path=Qwen/Qwen2.5-3B-Instruct trainer.n_gpus_per_node=8 "
    "A.actor.ppo_micro_batch_size_per_gpu=4 A.rollout.log_prob_micro_batch_size_per_gpu=4"
)
# A column, the overrides, the key that wins, and the column's value.
WITH_FSDP = [
    (UTILIZATION, "", SHARE, 0.5),
    (UTILIZATION, f"+{VLLM_SHARE}=0.8 {SHARE}=0.3", VLLM_SHARE, 0.8),
    (UTILIZATION, f"+{VLLM_SHARE}=null {SHARE}=0.3", SHARE, 0.3),
    (UTILIZATION, f"A.rollout.name=sglang +{VLLM_SHARE}=0.8 {SHARE}=0.3", SHARE, 0.3),
    (UTILIZATION, f"A.rollout.name=sglang +{SGLANG_SHARE}=0.7", SGLANG_SHARE, 0.7),
    ("max_prompt_length", "A.rollout.prompt_length=999", "A.rollout.prompt_length", 999),
    ("max_prompt_length", "A.rollout.prompt_length=99", "data.max_prompt_length", 512),
    (
        "max_response_length",
        "data.max_response_length=64 A.rollout.response_length=64",
        "data.max_response_length",
        64,
    ),
    (PARALLEL, f"A.actor.fsdp_config.{ULYSSES}=4", f"A.actor.fsdp_config.{ULYSSES}", 4),
    (PARALLEL, f"A.actor.{ULYSSES}=2 A.actor.fsdp_config.{ULYSSES}=4", f"A.actor.{ULYSSES}", 2),
    ("actor_micro_batch", "A.actor.ppo_micro_batch_size=16", "A.actor.ppo_micro_batch_size", 2),
    ("lora_rank", "A.model.lora.rank=8", "A.model.lora_rank", 0),
]
OFFLOAD = "A.actor.megatron.param_offload"
WITH_MEGATRON = [
    ("parameter_offload", f"A.actor.strategy=megatron {OFFLOAD}=True", OFFLOAD, True),
    ("parameter_offload", f"{OFFLOAD}=True", OFFLOAD, True),
    ("lora_rank", "A.actor.strategy=megatron A.model.lora.rank=8", "A.model.lora.rank", 8),
]


def values_with(overrides):
    return Values({}, VERL_DEFAULTS).overridden_by(Overrides([*LAUNCH, *words(overrides)]))


@pytest.mark.parametrize(("column", "overrides", "key", "value"), WITH_FSDP + WITH_MEGATRON)
def test_both_readers_take_the_key_that_wins(tmp_path, column, overrides, key, value):
    values = values_with(overrides)
    assert [winning_key(column, values)] == words(key)
    read = read_launch(values, {}).columns | {"strategy": "fsdp"}  # no row may name Megatron
    assert getattr(Configuration(configuration_id="c", **read), column) == value
    settings = script_settings(write_launch(tmp_path, [*LAUNCH, *words(overrides)]))
    assert Batches(settings, {"gpu_count": 8}).columns[column] == value


@pytest.mark.parametrize("overrides", [each[1] for each in WITH_MEGATRON] + ["A.rollout.name=hf"])
def test_only_the_predictor_refuses_what_is_not_modelled(overrides):
    settings = read_launch(values_with(overrides), {})
    assert (settings.columns["gpu_count"], settings.values.problems) == (8, [])
    with pytest.raises(NotModelledError, match="is not modelled"):
        modelled(settings)


@pytest.mark.parametrize("version", [None, "0.9.1"])
@pytest.mark.parametrize(
    "overrides",
    [f"+{OFFLOAD}=False", f"model_engine=dp ++{OFFLOAD}=False", "+megatron.size=2"],
)
def test_a_key_that_is_added_for_megatron_leaves_a_script_with_fsdp(
    tmp_path, monkeypatch, overrides, version
):
    monkeypatch.chdir(tmp_path)
    arguments = [*LAUNCH, *words(f"A.actor.fsdp_config.param_offload=True {overrides}")]
    settings = script_settings(write_launch(tmp_path, arguments, version))
    assert (settings.strategy, settings.columns["parameter_offload"]) == ("fsdp", True)
    assert read_script(tmp_path / "run.sh", [], {})[0]["parameter_offload"] == "True"


def test_a_printed_config_may_hold_keys_of_an_engine_that_it_does_not_use():
    config = {A: {"actor": {"strategy": "fsdp", "megatron": {"param_offload": True}}}}
    assert modelled(read_config(config, {}, LAUNCH))[0]["parameter_offload"] == "false"


def test_reading_reports_a_value_that_it_cannot_know():
    settings = read_launch(values_with("A.rollout.n=${oc.env:N}"), {})
    assert "rollout_n" not in settings.columns
    assert [each.place for each in settings.values.problems] == [f"{A}.rollout.n"]
    with pytest.raises(InputError, match="only running verl would resolve"):
        modelled(settings)


def test_an_override_reaches_the_key_that_followed_it_in_a_printed_config():
    config = {"data": {"max_prompt_length": 512}, A: {"rollout": {"prompt_length": 512}}}
    columns = read_config(config, {}, [*LAUNCH, "data.max_prompt_length=64"]).columns
    assert columns["max_prompt_length"] == "64"


def test_predict_reads_a_script_as_a_trial_does(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SLURM_SUBMIT_DIR", raising=False)
    (tmp_path / "size.sh").write_text("N=3\n")
    launch = f"python3 -m verl.trainer.main_ppo {' '.join(LAUNCH)} {A}.rollout.n=$N"
    (tmp_path / "run.sh").write_text(f'source "$SLURM_SUBMIT_DIR/size.sh"\n{launch}\n')
    assert read_script(tmp_path / "run.sh", [], {})[0]["rollout_n"] == "3"


def test_the_table_of_keys_names_real_fields_and_needs_no_pydantic():
    assert COLUMN_KEYS.keys() <= Configuration.model_fields.keys()
    assert LATER_KEYS.keys() == LATER_COLUMNS & COLUMN_KEYS.keys()
    assert STACK_KEYS.keys() <= Stack.model_fields.keys()
    code = "import sys, rlvram.frameworks.verl.overrides; print('pydantic' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


@pytest.mark.parametrize(
    ("feature", "versions"),
    [
        ("has_v1_trainer", "0.9.0 0.9.1 0.10.0.dev0"),
        ("has_engine_workers", "0.8.0 0.9.0 0.9.1 0.10.0.dev0"),
        ("is_supported", "0.7.1 0.8.0 0.9.0 0.9.1 0.10.0.dev0"),
        ("can_use_chosen_amd_gpus", "0.1.0 0.2.0 0.7.0 0.7.1 0.8.0 0.9.0 0.9.1 0.10.0.dev0"),
        ("always_has_reference", "0.1.0 0.2.0 0.3.0.post1"),
        ("has_only_global_batches", "0.1.0"),
        ("defaults", "0.1.0 0.2.0 0.3.0.post1 0.7.0 0.7.1 0.8.0"),
    ],
)
def test_a_feature_holds_in_its_releases(feature, versions):
    every = "0.1.0 0.2.0 0.3.0.post1 0.7.0 0.7.1 0.8.0 0.9.0 0.9.1 0.10.0.dev0"
    having = [each for each in every.split() if getattr(verl_release(each), feature)]
    assert having == versions.split()


def test_predict_refuses_a_trainer_that_the_release_lacks():
    with pytest.raises(InputError, match=r"verl_trainer v1, which verl before 0\.9 cannot do"):
        prepare_cases(
            model="Qwen/Qwen2.5-3B-Instruct", gpus=2, verl_version="0.8.0", verl_trainer="v1"
        )


def test_a_scripts_plan_refuses_a_trainer_that_the_release_lacks(tmp_path):
    row = {"gpu_count": 2, "verl_version": "0.8.0", "verl_trainer": "v1"}
    with pytest.raises(InputError, match=r"verl_trainer v1, which verl before 0\.9 cannot do"):
        load_plan(write_script_protocol(tmp_path, [row]))


def test_calibration_refuses_a_trainer_that_the_release_lacks(tmp_path):
    model = "Qwen/Qwen2.5-3B-Instruct"
    row = Configuration(configuration_id="c", model_id=model, gpu_count=2, verl_version="0.8.0")
    cells = row.model_dump(exclude_none=True)
    cells |= {"verl_trainer": "v1", "observed_state": "memory_failure"}
    table = tmp_path / "own.csv"
    table.write_text(f"{','.join(cells)}\n{','.join(map(str, cells.values()))}\n")
    with pytest.raises(InputError, match=r"verl_trainer v1, which verl before 0\.9 cannot do"):
        prepare_cases(model=model, gpus=2, calibrate=[table])


def test_a_scripts_changes_dump_like_a_configuration_with_blanks():
    written = {"configuration_id": "c", "gpu_count": "2", UTILIZATION: "1", "cls": "a note"}
    row = Configuration(**written)
    changes = script_changes(row, written)
    dumped = json.loads(changes.model_dump_json())
    assert list(dumped) == list(row.model_dump())
    assert (dumped["rollout_n"], dumped["workload_id"], dumped["cls"]) == (None, "own", "a note")
    assert (repr(dumped[UTILIZATION]), dumped["gpu_count"]) == ("1.0", 2)
    assert complete(row) is row
    with pytest.raises(TypeError, match="only the changes to a script"):
        complete(changes)
