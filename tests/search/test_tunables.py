"""The one table of settings that trade memory for speed, and the commands that draw on it."""

import subprocess
import sys
from itertools import product

import pytest
from support.engines import search, values_of, words, write_launch

from rlvram.estimate.metadata import from_checkpoint, local_models
from rlvram.frameworks.verl.tunables import TUNABLE, TUNABLES
from rlvram.orchestrator.authoring.budget import reserved_gpu_hours
from rlvram.orchestrator.authoring.script_protocol import Resources
from rlvram.orchestrator.authoring.suggestion import suggestion_with_plan
from rlvram.protocols.configuration import Configuration
from rlvram.protocols.search.candidates import MAX_CANDIDATES
from rlvram.protocols.trainers import framework_named
from rlvram.protocols.tunables import Memory, Tunable, memory_directions

# Stored searches were chosen with these directions, and their audits replay the choices.
RELEASED_DIRECTIONS = {
    **dict.fromkeys(("actor_micro_batch", "max_tokens_per_gpu", "max_num_seqs", "rollout_n"), 1),
    **dict.fromkeys(("rollout_logprob_micro_batch", "ref_logprob_micro_batch"), 1),
    **dict.fromkeys(("max_prompt_length", "max_response_length", "train_batch_size"), 1),
    **dict.fromkeys(("parameter_offload", "optimizer_offload", "activation_offload"), -1),
    "vllm_gpu_memory_utilization": 1,
    "free_cache_engine": -1,
}
GRPO = (
    "algorithm.adv_estimator=grpo A.rollout.name=vllm A.model.path=Qwen/Qwen2.5-3B-Instruct "
    "data.train_batch_size=1024 data.max_prompt_length=512 data.max_response_length=1024 "
    "A.actor.ppo_mini_batch_size=256 A.rollout.n=5 A.actor.use_kl_loss=True "
    "trainer.n_gpus_per_node=8 trainer.use_v1=True"  # so the split does not change the loss
)
QWEN_7B = "A.model.path=Qwen/Qwen2.5-7B-Instruct"


def micro_batches(actor, logprob):
    return (
        f"A.actor.ppo_micro_batch_size_per_gpu={actor} "
        f"A.rollout.log_prob_micro_batch_size_per_gpu={logprob} "
        f"A.ref.log_prob_micro_batch_size_per_gpu={logprob}"
    )


def suggested(folder):
    options = {"accelerator": "H100"}
    return suggestion_with_plan(folder / "run.sh", options, 1, folder / "check.json")[0]


@pytest.mark.parametrize("trainer", ["verl", "trl", "command"])
def test_the_search_rule_keeps_its_released_directions(trainer):
    assert memory_directions(framework_named(trainer).tunables) == RELEASED_DIRECTIONS


def test_fit_varies_only_columns_that_leave_the_training_alone():
    searched = [each for each in TUNABLES if each.near_values]
    assert searched
    assert all(each.name in Configuration.model_fields for each in searched)
    assert not any(each.changes_training for each in searched)
    assert len(TUNABLE) == len(TUNABLES)


def test_leaner_values_follow_the_direction_and_start_with_the_nearest():
    width = Tunable("width", Memory.RISES, values=lambda _: (1, 2, 4, 8))
    shards = Tunable("shards", Memory.FALLS, values=lambda _: (1, 2, 4, 8))
    assert width.values_around(3) == [1, 2, 3, 4, 8]
    assert (width.leaner_values(3), shards.leaner_values(3)) == ([2, 1], [4, 8])
    assert Tunable("depth", Memory.RISES).leaner_values(3) == []


def test_the_table_loads_no_pydantic():
    code = "import sys, rlvram.frameworks.verl.tunables; sys.exit('pydantic' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize(
    "own",
    [
        f"{QWEN_7B} {micro_batches(40, 40)} A.rollout.gpu_memory_utilization=0.6",
        f"{micro_batches(2, 8)} A.rollout.gpu_memory_utilization=0.35 A.model.lora_rank=32",
        f"{QWEN_7B} A.actor.use_dynamic_bsz=True A.actor.ppo_max_token_len_per_gpu=24000",
        f"{micro_batches(1, 1)} A.actor.use_kl_loss=False A.actor.fsdp_config.param_offload=True",
        f"{micro_batches(4, 4)} A.actor.ulysses_sequence_parallel_size=2 A.actor.strategy=fsdp2 "
        "A.actor.fsdp_config.offload_policy=True A.actor.fsdp_config.param_offload=True",
    ],
)
def test_what_suggest_ranks_is_among_the_candidates_of_fit(tmp_path, own):
    write_launch(tmp_path, words(f"{GRPO} {own}"))
    suggestion = suggested(tmp_path)
    plan = search(tmp_path, resources=Resources(accelerator="H100"))
    assert len(plan.configurations) <= MAX_CANDIDATES

    columns = [each.name for each in TUNABLES if each.name in Configuration.model_fields]
    varied = [column for column in columns if len(values_of(plan, column)) > 1]
    candidates = [[getattr(row, c) for c in varied] for row in plan.configurations.values()]
    rows = [option.case.row for option in [*suggestion.fitting, *suggestion.doubtful]]
    assert suggestion.fitting
    assert all([getattr(row, column) for column in varied] in candidates for row in rows)
    assert {c for c in columns if len({getattr(row, c) for row in rows}) > 1} <= set(varied)


def test_without_predictions_fit_keeps_near_the_script_and_keeps_its_name(tmp_path, monkeypatch):
    write_launch(tmp_path, words(f"{GRPO} {micro_batches(2, 8)}"))
    guided = search(tmp_path)
    monkeypatch.setattr(from_checkpoint, "known_models", dict)
    monkeypatch.setattr(local_models, "known_models", dict)
    monkeypatch.setattr(from_checkpoint, "_from_hub", lambda *_: pytest.fail("It asked the hub."))
    plain = search(tmp_path)
    assert plain.path == guided.path
    assert set(plain.configurations) < set(guided.configurations)
    rows = plain.configurations.values()
    sizes = {row.actor_micro_batch: row.ref_logprob_micro_batch for row in rows}
    assert sizes == {1: 4, 2: 8, 4: 16, 8: 32, 16: 64}
    assert values_of(plain, "vllm_gpu_memory_utilization") == {0.3, 0.4, 0.5, 0.6, 0.7}


def test_what_suggest_adds_to_fit_keeps_the_held_columns(tmp_path):
    write_launch(tmp_path, words(f"{GRPO} {micro_batches(2, 8)}"))
    plan = search(tmp_path, fixed={"parameter_offload": True, "ref_logprob_micro_batch": 4})
    assert any(name.startswith("offload-") for name in plan.configurations)
    assert values_of(plan, "parameter_offload") == {True}
    assert values_of(plan, "ref_logprob_micro_batch") == {4}


def test_suggest_lowers_the_log_probability_batches_and_steps_by_a_twentieth(tmp_path):
    write_launch(tmp_path, words(f"{GRPO} {QWEN_7B} {micro_batches(1, 640)}"))
    rows = [option.case.row for option in suggested(tmp_path).fitting]
    assert all(row.ref_logprob_micro_batch <= row.actor_micro_batch for row in rows)
    assert any(round(100 * row.vllm_gpu_memory_utilization) % 10 == 5 for row in rows)


def test_fit_keeps_near_the_script_with_vary(tmp_path):
    write_launch(tmp_path, words(f"{GRPO} {micro_batches(8, 8)}"))
    plan = search(tmp_path, varied={"max_num_seqs": [8, 16]})
    assert values_of(plan, "actor_micro_batch") == {2, 4, 8, 16, 32, 40}
    assert values_of(plan, "vllm_gpu_memory_utilization") == {0.3, 0.4, 0.5, 0.6, 0.7}


def test_rounded_gpu_hours_cover_their_own_plan():
    for claims, gpus, minutes in product((1, 3, 7, 9999), (1, 3, 8, 1024), range(1, 200)):
        exact = claims * gpus * minutes / 60
        assert exact <= reserved_gpu_hours(claims, gpus, minutes) < exact + 0.01
