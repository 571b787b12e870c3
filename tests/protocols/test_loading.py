"""What a protocol may say, and what is refused before anything runs."""

import hashlib
import json
import re
from pathlib import Path

import pytest
from protocol_files import CAP, PROTOCOL, plan_of, plan_of_text, refusal

from rlvram.protocols.configuration import Configuration
from rlvram.protocols.planning.load import load_plan
from rlvram.protocols.schema import OwnWorkload, Protocol, ResourceCap

COMMAND = {"command": ["python", "train.py"]}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"evaluation_seed": [1]}, "did you mean 'evaluation_seeds'"),
        ({"resource_cap": CAP | {"retry": 0}}, "did you mean 'retries'"),
        ({"configurations": {"gpu_cont": 2}}, "did you mean 'gpu_count'"),
        ({"resource_cap": CAP | {"retries": 1}}, "a claim runs once"),
        ({"resource_cap": CAP | {"requeue": True}}, "a claim runs once"),
        ({"resource_cap": CAP | {"maximum_reserved_gpu_hours": 11.9}}, "reserve 12 GPU-hours"),
        ({"resource_cap": CAP | {"payload_timeout_seconds": 3590}}, "no time for a run"),
        ({"resource_cap": CAP | {"initial_allocations": 2}}, "states 2, but the plan has 3"),
        ({"resource_cap": CAP | {"gpus_per_allocation": 8}}, "states 8, but the plan has 4"),
        ({"planned_pairs": 4}, "planned_pairs: states 4, but the plan has 3"),
        ({"planned_processes": 3}, "planned_processes: states 3, but the plan has 6"),
        ({"target_configurations": 1}, "target_configurations: states 1, but the plan has 2"),
        ({"evaluation_seeds": [1, 1]}, "each seed once"),
        ({"evaluation_seeds": []}, "evaluation_seeds"),
        ({"evaluation_seeds": [1, None]}, "evaluation_seeds.1: is blank"),
        ({"device_capacity_mib": ""}, "device_capacity_mib: is blank"),
        ({"device_capacity_mib": None}, "device_capacity_mib: is missing"),
        ({"device_capacity_mib": True}, "should be a number"),
        ({"memory_margin_limit_mib": 50000}, "above device_capacity_mib"),
        ({"allocation_gpus": 2}, "gpu_count 4 is more than allocation_gpus"),
        ({"gpu_monitor_interval_ms": 10_000}, "no trace can be valid"),
        ({"trainer": "nemo"}, '"verl", "trl"'),
        ({"trainer": {"command": "python train.py"}}, "trainer.command"),
        ({"trainer": "trl", "verl_overrides": ["a=1"]}, "no effect"),
        ({"model": None}, "model: is missing"),
        ({"configurations": None}, "configurations: is missing"),
        ({"configurations": "absent.csv"}, "absent.csv: cannot be read"),
        ({"configurations": "a\0.csv"}, "cannot be read"),
        ({"configurations": {"gpu_count": []}}, "a grid of 0 rows"),
        ({"configurations": {"gpu_count": [1, 2, 4]}}, "does not form a pair"),
        ({"configurations": [{"gpu_count": 2}, {"lora_rank": 8}]}, "does not form a pair"),
        ({"configurations": {"gpu_count": [2, 4], "model_id": "a/b"}}, "not the protocol's model"),
        ({"configurations": {"gpu_count": [2, 4], "workload_id": "chess"}}, "'chess' is unknown"),
        ({"configurations": [{"configuration_id": n} for n in "aA"]}, "is a duplicate"),
        ({"prediction_origins": {"new": "gpu3"}}, "which is not a configuration"),
        ({"data_sha256": {"train.parquet": "abc"}}, "64 hex digits"),
    ],
)
def test_a_mistake_is_named(tmp_path, changes, words):
    assert words in refusal(plan_of, tmp_path, **changes)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"train_batch_size": 3}, "= 6 is not divisible by gpu_count 4"),
        ({"actor_micro_batch": 7}, "7 does not divide the 16 sequences"),
        ({"actor_micro_batch": 32}, "use one of 1, 2, 4, 8, 16."),
        ({"rollout_logprob_micro_batch": 3}, "rollout_logprob_micro_batch 3 does not divide"),
        ({"ref_logprob_micro_batch": 3}, "ref_logprob_micro_batch 3 does not divide"),
        ({"rollout_tp_size": 8}, "8 does not divide 4 GPUs"),
        ({"max_model_len": 3071}, "set it to 3072 or more"),
        ({"train_max_samples": 31}, "set it to 32 or more"),
        ({"train_max_samples": 32, "total_training_steps": 21}, "set it to 64 or more"),
        ({"lora_rank": 1024}, "more than vLLM serves"),
        ({"vllm_gpu_memory_utilization": "abc"}, "should be a number"),
        ({"vllm_gpu_memory_utilization": 60}, "less than or equal to 1"),
    ],
)
def test_a_batch_that_verl_would_fail_on_is_refused(tmp_path, settings, words):
    assert words in refusal(plan_of, tmp_path, design="single", configurations=settings)


def test_verl_may_run_on_the_host(tmp_path):
    assert plan_of(tmp_path, device="host").protocol.device == "host"


def test_batch_rules_depend_on_the_trainer(tmp_path):
    study = {"design": "single", "configurations": {"rollout_n": 1, "ref_logprob_micro_batch": 3}}
    (problem,) = refusal(plan_of, tmp_path, trainer="trl", **study).splitlines()
    assert "rollout_n is 1" in problem
    assert plan_of(tmp_path, trainer=COMMAND, **study).run_count == 3


def test_problems_come_all_at_once(tmp_path):
    grid = {"gpu_count": [2, 4], "actor_micro_batch": 32}
    changes = {"planned_pairs": 9, "memory_margin_limit_mib": 50000, "configurations": grid}
    places = [line.split(":")[0] for line in refusal(plan_of, tmp_path, **changes).splitlines()]
    assert places == ["memory_margin_limit_mib", "configuration gpu4", "planned_pairs"]


@pytest.mark.parametrize(
    "name", ["../up", "..", "/etc", "a b", "$(id)", "a;b", "-rf", "%j", "a\nb"]
)
def test_no_name_can_leave_a_folder_or_become_shell(tmp_path, name):
    assert "group" in refusal(plan_of, tmp_path, group=name)
    rows = [{"configuration_id": name}]
    assert "configuration_id" in refusal(plan_of, tmp_path, design="single", configurations=rows)


def test_the_file_gives_a_safe_name_and_the_hash(tmp_path):
    text = json.dumps(PROTOCOL)
    plan = plan_of_text(tmp_path / "my 100% 'study'.json", text)
    assert plan.name == "my_100_study_"
    assert plan.protocol_sha256 == hashlib.sha256(text.encode()).hexdigest()


@pytest.mark.parametrize("name", ["host-capacity", "~no-such-user/study.json"])
def test_an_unknown_protocol_gets_the_shipped_names(name):
    assert "host_capacity, quickstart" in refusal(load_plan, name)


def test_a_grid_names_its_rows_and_takes_the_defaults_of_each_workload(tmp_path):
    grid = {"workload_id": ["gsm8k", "MATH"], "gpu_count": [2, 4], "parameter_offload": True}
    rows = plan_of(tmp_path, configurations=grid).configurations
    assert list(rows) == ["gsm8k-gpu2", "gsm8k-gpu4", "MATH-gpu2", "MATH-gpu4"]
    row = rows["MATH-gpu2"]
    assert (row.workload_id, row.max_model_len, row.train_batch_size) == ("math", 1024, 64)
    assert (row.parameter_offload, row.device_capacity_mib) == (True, 40960)


def test_an_own_command_gets_its_own_settings(tmp_path):
    grid = {"gpu_count": [2, 4], "Depth": [3, 5]}
    plan = plan_of(tmp_path, trainer=COMMAND, configurations=grid)
    assert plan.pair_count == 2 * 3
    assert plan.configurations["gpu2-Depth5"].model_dump()["Depth"] == 5


def test_settings_that_change_nothing_for_the_trainer_are_pointed_out(tmp_path):
    grid = {"gpu_count": [2, 4], "parameter_offload": [True, False]}
    warnings = plan_of(tmp_path, trainer="trl", configurations=grid).warnings
    assert warnings == ["The trl trainer does not use parameter_offload."]


def test_a_revision_that_a_scripts_model_would_not_get_is_refused(tmp_path):
    keys = {"script": ["bash", "run.sh"], "model_revision": "v2"}
    assert "no effect on the script's own model" in refusal(plan_of, tmp_path, model=None, **keys)
    assert plan_of(tmp_path, **keys).protocol.model_revision == "v2"


def test_a_pair_that_may_outlast_its_allocation_is_pointed_out(tmp_path):
    (warning,) = plan_of(tmp_path, resource_cap=CAP | {"payload_timeout_seconds": 2000}).warnings
    assert "no_time_left" in warning


def test_origins_take_their_settings_from_the_original_protocol(tmp_path):
    first = PROTOCOL | {"configurations": {"gpu_count": [2, 4], "lora_rank": 16}}
    plan_of_text(tmp_path / "first.json", json.dumps(first))
    follow_up = {"configurations": None, "prediction_origins": {"a": "gpu2", "b": "gpu4"}}
    rows = plan_of(tmp_path, original_protocol="first.json", **follow_up).configurations
    assert [(k, row.gpu_count, row.lora_rank) for k, row in rows.items()] == [
        ("a", 2, 16),
        ("b", 4, 16),
    ]
    assert "leads back" in refusal(plan_of, tmp_path, original_protocol="study.json", **follow_up)


def test_too_many_claims_are_refused_before_their_rows_are_read(tmp_path):
    grid = {"gpu_count": [2, 4], "max_num_seqs": ["never read"] * 200}
    seeds = list(range(501))
    assert "100,200 claims" in refusal(
        plan_of, tmp_path, configurations=grid, evaluation_seeds=seeds
    )
    grid = dict.fromkeys(("max_num_seqs", "lora_rank", "lora_alpha"), seeds)
    assert "a grid of 125,751,501 rows" in refusal(plan_of, tmp_path, configurations=grid)


def test_ten_thousand_runs_plan(tmp_path):
    assert plan_of(tmp_path, evaluation_seeds=list(range(5000))).run_count == 10_000


MANUAL = Path(__file__).parents[2] / "docs" / "protocol.md"


@pytest.mark.parametrize("model", [Protocol, ResourceCap, OwnWorkload, Configuration])
def test_the_manual_has_every_key(model):
    keys = {field.alias or name for name, field in model.model_fields.items()}
    assert keys - set(re.findall(r"`([^`\s]+)`", MANUAL.read_text())) == set()


def test_the_example_of_the_manual_plans(tmp_path):
    example = re.search(r"```yaml\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]
    plan = plan_of_text(tmp_path / "study.yaml", example)
    assert (plan.pair_count, plan.max_reserved_gpu_hours, plan.warnings) == (12, 48, [])
