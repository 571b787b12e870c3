"""What `fit` lets a search try inside verl, and the candidates for the longest responses."""

import json

import pytest
from support.engines import search, words, write_launch
from support.scripts import write_script_protocol

from rlvram.orchestrator.authoring.script_protocol import Resources
from rlvram.protocols.errors import InputError
from rlvram.protocols.planning.load import load_plan

UTILIZATION, LENGTH = "vllm_gpu_memory_utilization", "max_response_length"
GRPO = (
    "algorithm.adv_estimator=grpo A.rollout.name=vllm A.model.path=model trainer.n_gpus_per_node=8 "
    "data.train_batch_size=1024 A.actor.ppo_mini_batch_size=256 A.rollout.n=5 "
    "data.max_prompt_length=512 data.max_response_length=1000 A.actor.use_kl_loss=True"
)
FIXED = (
    "A.actor.ppo_micro_batch_size_per_gpu=8 A.rollout.log_prob_micro_batch_size_per_gpu=16 "
    "A.ref.log_prob_micro_batch_size_per_gpu=16"
)
DYNAMIC = "A.actor.use_dynamic_bsz=True A.actor.ppo_max_token_len_per_gpu=2048"
SHAPE = {
    "model_type": "qwen2",
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
}


def drafted(folder, more=FIXED, shape=SHAPE, **options):
    write_launch(folder, words(f"{GRPO} {more}"))
    if shape:
        (folder / "model").mkdir(exist_ok=True)
        (folder / "model" / "config.json").write_text(json.dumps(shape))
    return search(folder, **options)


def probes_of(folder, more=FIXED, **options):
    return drafted(folder, more, **options).protocol.search.probes


def lengths_of(folder, more=DYNAMIC, **options):
    """The draft, and each candidate's settings by its length."""
    plan = drafted(folder, more, maximize=LENGTH, **options)
    rows = sorted(plan.configurations.values(), key=lambda row: row.max_response_length)
    return plan, {row.max_response_length: row.settings() for row in rows}


def test_the_first_start_is_lean_but_keeps_the_rollout_and_later_ones_are_leaner(tmp_path):
    probes = probes_of(tmp_path)
    first, *leaner, for_cache = probes.starts
    assert first == {
        "total_training_steps": 1,
        "train_batch_size": 32,
        "actor_micro_batch": 1,
        "rollout_logprob_micro_batch": 1,
        "ref_logprob_micro_batch": 1,
        "parameter_offload": True,
        "optimizer_offload": True,
    }
    assert all(start.items() >= first.items() for start in probes.starts)
    assert [start[UTILIZATION] for start in (*leaner, for_cache)] == [0.35, 0.2, 0.8]
    assert [start.get("rollout_tp_size") for start in leaner] == [None, 4]
    assert for_cache["max_model_len"] == 1512
    assert probes.restarts["rollout_tp_size"] == [1, 2, 4]  # 8 GPUs cannot share 12 heads
    assert probes.restarts["use_fused_kernels"] == [False, True]


def test_a_cpu_has_one_start_with_no_offload(tmp_path):
    more = f"{DYNAMIC} trainer.n_gpus_per_node=1 A.rollout.tensor_model_parallel_size=1"
    probes = probes_of(tmp_path, more, resources=Resources(device="host"))
    budgets = ("max_tokens_per_gpu", "rollout_logprob_max_tokens", "ref_logprob_max_tokens")
    start = {"total_training_steps": 1, "train_batch_size": 8} | dict.fromkeys(budgets, 1512)
    assert (probes.starts, probes.restarts) == ([start], {})


@pytest.mark.parametrize(
    ("more", "fixed", "expected"),
    [
        ("data.train_batch_size=16 A.actor.ppo_mini_batch_size=16 A.rollout.n=8", {}, {}),
        ("trainer.nnodes=8 A.actor.ppo_micro_batch_size_per_gpu=4", {}, {"train_batch_size": 64}),
        ("", {"ref_logprob_micro_batch": 16}, {"train_batch_size": 128}),
        (
            "algorithm.adv_estimator=gae critic.ppo_mini_batch_size=512 +data.gen_batch_size=3072",
            {},
            {"train_batch_size": 32, "critic_mini_batch_size": 32, "generation_batch_size": 96},
        ),
    ],
)
def test_the_batch_is_cut_only_to_a_size_that_verl_accepts(tmp_path, more, fixed, expected):
    start = probes_of(tmp_path, f"{FIXED} {more}", fixed=fixed).starts[0]
    assert {name: size for name, size in start.items() if name.endswith("batch_size")} == expected


def test_starts_keep_what_is_set_and_restarts_try_only_what_is_varied(tmp_path):
    fixed = {"actor_micro_batch": 2, "enforce_eager": False, "optimizer_offload": False}
    probes = probes_of(tmp_path, fixed=fixed, varied={UTILIZATION: [0.3, 0.4]})
    assert (probes.held, probes.values) == (sorted(fixed), {UTILIZATION: [0.3, 0.4]})
    assert not any(start.keys() & fixed.keys() for start in probes.starts)
    assert {start[UTILIZATION] for start in probes.starts} == {0.3, 0.4}
    assert not probes.restarts.keys() & fixed.keys()


def test_no_start_up_is_spent_on_a_varied_value_that_verl_would_refuse(tmp_path):
    assert probes_of(tmp_path, varied={"rollout_tp_size": [3, 4, 8]}).values == {
        "rollout_tp_size": [4]
    }
    probes = probes_of(tmp_path, varied={"rollout_tp_size": [3]})
    assert (probes.values, probes.held) == ({}, ["rollout_tp_size"])


@pytest.mark.parametrize(
    "shape", [None, SHAPE | {"model_type": "gemma2", "num_attention_heads": 2}]
)
def test_restarts_risk_nothing_that_the_model_may_refuse(tmp_path, shape):
    restarts = probes_of(tmp_path, shape=shape).restarts
    assert restarts["rollout_tp_size"] == [1, 2]
    assert "use_fused_kernels" not in restarts


@pytest.mark.parametrize(("own", "is_kept"), [(0.6, True), (0.99, False), (0.03, False)])
def test_the_first_start_changes_only_a_rollout_that_is_predicted_to_fail(tmp_path, own, is_kept):
    more = f"{FIXED} A.model.path=Qwen/Qwen2.5-7B-Instruct A.rollout.gpu_memory_utilization={own}"
    first = probes_of(tmp_path, more, resources=Resources(accelerator="H100")).starts[0]
    assert (UTILIZATION not in first) == is_kept
    assert 0.03 < first.get(UTILIZATION, own) < 0.95


@pytest.mark.parametrize(
    ("options", "note"),
    [
        ({"verl_version": "0.7.1"}, "need verl 0.8 or later, and the script's is 0.7.1"),
        ({"maximize": "actor_micro_batch"}, "cannot maximize actor_micro_batch"),
        ({"varied": {"lora_rank": [8]}}, "cannot vary lora_rank"),
        ({"max_runs": 3, "seeds": 3}, "leaves no start-up for probes"),
        ({"whole_runs": True}, ""),
    ],
)
def test_a_search_that_cannot_probe_says_why(tmp_path, options, note):
    plan = drafted(tmp_path, **options)
    assert plan.protocol.search.probes is None
    assert [note in each for each in plan.warnings if "whole runs" in each] == [True] * bool(note)


def test_lengths_step_up_to_the_context_and_what_must_hold_them_follows(tmp_path):
    more = f"{DYNAMIC} A.ref.log_prob_max_token_len_per_gpu=3000 A.rollout.max_model_len=1600"
    plan, rows = lengths_of(tmp_path, more)
    assert list(rows) == sorted([1000, *range(256, 3584 + 1, 256)])
    assert plan.configurations["own"].max_response_length == 1000
    assert plan.protocol.search.probes
    for length, row in rows.items():
        assert row["max_tokens_per_gpu"] == max(2048, 512 + length)
        assert row["ref_logprob_max_tokens"] == max(3000, 512 + length)
        assert row["max_model_len"] == max(1600, 512 + length)
        assert not row.keys() & {"rollout_logprob_max_tokens", "max_num_batched_tokens"}
    assert plan.configurations[f"{LENGTH}1024"].max_response_length == 1024


def test_older_releases_and_a_critic_need_more_to_follow(tmp_path):
    more = f"{DYNAMIC} algorithm.adv_estimator=gae critic.ppo_max_token_len_per_gpu=2048 "
    more += "A.rollout.max_num_batched_tokens=2000 critic.model.fsdp_config.param_offload=True "
    plan, rows = lengths_of(
        tmp_path, f"{more} A.actor.ulysses_sequence_parallel_size=2", verl_version="0.6.1"
    )
    longest = rows[3584]
    assert (longest["max_num_batched_tokens"], longest["critic_max_tokens"]) == (4096, 4096)
    assert longest["max_tokens_per_gpu"] is None  # two GPUs share each sequence
    assert "changes the training" in plan.protocol.search.loss_changes[f"{LENGTH}3584"]


@pytest.mark.parametrize(
    ("context", "fixed", "longest", "count", "note"),
    [
        (None, {}, 7936, 32, "context is not known"),
        (700, {}, 1000, 2, "exceed the model's context of 700"),
        (512, {}, 1000, 1, "exceed the model's context of 512"),
        (4096, {"max_tokens_per_gpu": 2048}, 1536, 7, "max_tokens_per_gpu is held"),
        pytest.param(2**20, {}, 999 * 256, 1000, "has room only for", marks=pytest.mark.lengthy),
    ],
)
def test_the_range_of_lengths_is_bounded(tmp_path, context, fixed, longest, count, note):
    plan, rows = lengths_of(tmp_path, shape={"max_position_embeddings": context}, fixed=fixed)
    assert (max(rows), len(rows)) == (longest, count)
    assert any(note in each for each in plan.warnings)


def test_lengths_that_the_user_names_have_their_budget_too(tmp_path):
    plan, rows = lengths_of(tmp_path, varied={LENGTH: [3000]})
    assert plan.protocol.search.probes.values == {LENGTH: [3000]}  # no step of 256 meets it
    assert {length: row["max_tokens_per_gpu"] for length, row in rows.items()} == {
        1000: 2048,
        3000: 3512,
    }


@pytest.mark.parametrize(
    ("probes", "expected"),
    [
        ({"held": ["optimiser_offload"]}, "did you mean 'optimizer_offload'"),
        ({"starts": [{"actor_mikro_batch": 1}]}, "did you mean 'actor_micro_batch'"),
        ({"starts": [{"parameter_offload": "false"}]}, "give true or false"),
        ({"values": {"actor_micro_batch": [2, "4"]}}, "has '4'"),
        ({"restarts": {UTILIZATION: [0.4, 50]}}, "has 50"),
        ({"restarts": {"actor_micro_batch": [2]}}, "cannot take"),
    ],
)
def test_a_mistake_in_a_protocols_probes_is_refused(tmp_path, probes, expected):
    keys = {"maximize": "tokens_per_second", "baseline": "c0", "probes": {"starts": [{}]} | probes}
    rows = [{"total_training_steps": 2}]
    with pytest.raises(InputError, match=expected):
        load_plan(write_script_protocol(tmp_path, rows, design="search", search=keys))
