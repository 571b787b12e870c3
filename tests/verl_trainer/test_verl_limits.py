"""What verl would refuse after start-up is avoided or refused first, and what works is let be."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.verl import NEWEST, VERSIONS, compose_config, make_run, make_trainer, verl_folder

from rlvram.frameworks.verl import launched, limits
from rlvram.launch.trainer import RunContext
from rlvram.protocols.planning.load import SHIPPED

ACTOR, MODEL = "actor_rollout_ref.actor", "actor_rollout_ref.model"
ROLLOUT, REF = "actor_rollout_ref.rollout", "actor_rollout_ref.ref"
VLLM = f"+{ROLLOUT}.engine_kwargs.vllm"
LAYERED, WORKERS = f"{ROLLOUT}.layered_summon", f"{ROLLOUT}.agent.num_workers"
DYNAMIC, BUDGET = f"{ACTOR}.use_dynamic_bsz=True", f"{ACTOR}.ppo_max_token_len_per_gpu"
PARALLEL, SHARDS = f"{ACTOR}.ulysses_sequence_parallel_size", f"{ACTOR}.fsdp_config.fsdp_size"
CPUS, V1 = "ray_kwargs.ray_init.num_cpus", "trainer.use_v1=True"
ONE = {"gpu_count": 1}
SIX_SEQUENCES = ONE | {
    "train_batch_size": 3,
    "actor_micro_batch": 1,
    "rollout_logprob_micro_batch": 1,
    "ref_logprob_micro_batch": 1,
}
QWEN_7B = {"num_attention_heads": 28, "num_key_value_heads": 4, "max_position_embeddings": 32768}
QWEN_7B |= {"vocab_size": 152064, "hidden_size": 3584}


def on_disk(folder, config, row, overrides=()):
    (folder / "model").mkdir()
    text = config if isinstance(config, str) else json.dumps(config)
    (folder / "model" / "config.json").write_text(text)
    return make_trainer(folder, [row], model=str(folder / "model"), verl_overrides=overrides)


def model_problems(trainer, folder):
    folders = dict.fromkeys(trainer.models, folder / "model")
    return list(limits.model_problems(trainer.plan.configurations.values(), trainer.given, folders))


# Unless a row says otherwise: 4 GPUs, 32 × 2 sequences of up to 1024 + 2048 tokens, 64 at a time.
@pytest.mark.parametrize(
    ("row", "overrides", "said"),
    [
        (ONE, [f"{LAYERED}=true"], "one shard"),
        ({}, [f"{SHARDS}=1"], "one shard"),
        ({}, [f"{ROLLOUT}.load_format=dummy"], "base weights"),
        ({}, [f"{WORKERS}=3"], "rollout_n = 64"),
        ({}, [f"{WORKERS}=0"], "above 0"),
        ({}, [f"{PARALLEL}=two"], "above 0"),
        ({}, [f"{PARALLEL}=3"], "does not divide gpu_count 4"),
        ({}, [f"{PARALLEL}=2", f"{MODEL}.use_remove_padding=False"], "needs"),
        ({}, [f"{SHARDS}=3"], "does not divide gpu_count 4"),
        ({}, [f"{SHARDS}=0"], "-1, or"),
        ({"rollout_tp_size": 4}, [f"{ROLLOUT}.data_parallel_size=2"], "is 8"),
        ({"rollout_tp_size": 2}, [f"{ROLLOUT}.expert_parallel_size=4"], "use 1 or 2"),
        ({}, [f"{ROLLOUT}.pipeline_model_parallel_size=2"], "use 1"),
        ({}, [f"{ROLLOUT}.mode=sync"], "use async"),
        ({}, [f"{ACTOR}.kl_loss_type=full"], "low_var_kl"),
        ({}, [DYNAMIC, f"{BUDGET}=3071"], "3072 or more"),
        ({}, [DYNAMIC, f"{BUDGET}=2048", V1], "3072 or more"),
        ({}, [DYNAMIC, f"{BUDGET}=1535", f"{PARALLEL}=2"], "1536 or more"),
        ({}, [DYNAMIC, f"{REF}.log_prob_max_token_len_per_gpu=1024"], "ref.log_prob_max"),
        ({"max_response_length": 16384}, [DYNAMIC], "17408 or more"),
        ({}, [f"{ROLLOUT}.log_prob_use_dynamic_bsz=True"], "differs"),
        ({}, [f"{ROLLOUT}.log_prob_micro_batch_size=16"], "column rollout_logprob_micro_batch"),
        ({}, [f"{REF}.log_prob_micro_batch_size=16"], "column ref_logprob_micro_batch"),
        ({}, ["++data.gen_batch_size=48"], "train_batch_size 32"),
        ({"total_training_steps": 5, "train_max_samples": 64}, ["trainer.total_epochs=2"], "3 or"),
        ({}, [f"{ROLLOUT}.max_num_batched_tokens=63"], "max_num_seqs 64"),
        ({}, [f"{VLLM}.max_num_batched_tokens=63"], "max_num_seqs 64"),
        ({"max_num_seqs": 8193}, [], "max_num_seqs 8193"),
        ({"max_model_len": 9000}, [f"{VLLM}.enable_chunked_prefill=False"], "max_model_len 9000"),
        ({"vllm_gpu_memory_utilization": 1}, [], "below 1"),
        ({}, [f"{ROLLOUT}.dtype=float32"], "LoRA kernels"),
        ({}, [f"{ROLLOUT}.temperature=2.5"], "0 to 2"),
        ({}, [f"{ROLLOUT}.top_p=0"], "at most 1"),
        ({}, [f"{ROLLOUT}.top_k=-2"], "-1 or more"),
        ({}, [f"{CPUS}=20"], "the 21 that verl reserves"),
        ({}, ["+ray_kwargs.ray_init.num_gpus=2"], "the 4 that verl reserves"),
        ({}, ["reward.reward_model.enable_resource_pool=True"], "beyond the run's own"),
    ],
)
def test_what_would_fail_after_start_up_is_refused(tmp_path, row, overrides, said):
    (problem,) = make_trainer(tmp_path, [row], verl_overrides=overrides).plan_problems()
    assert said in str(problem)
    assert problem.fix


@pytest.mark.parametrize(
    ("row", "overrides"),
    [
        (SIX_SEQUENCES | {"parameter_offload": True, "optimizer_offload": True}, []),
        (ONE, [f"{LAYERED}=True", f"{ACTOR}.strategy=fsdp2"]),
        (ONE, [f"{ROLLOUT}.load_format=dummy"]),
        ({}, [f"{ROLLOUT}.load_format=dummy", f"{MODEL}.lora.merge=True"]),
        ({}, [f"{SHARDS}=1", f"{LAYERED}=False"]),
        ({}, [f"{SHARDS}=7", f"{PARALLEL}=4", f"{WORKERS}=16", f"{CPUS}=21"]),
        ({}, [f"{WORKERS}=3", V1]),
        ({}, [f"{CPUS}=13", "trainer.use_v1=False"]),
        ({}, [f"{CPUS}=null", "++data.gen_batch_size=null", f"{BUDGET}=1"]),
        ({}, [DYNAMIC, f"{BUDGET}=3072", f"{ROLLOUT}.log_prob_use_dynamic_bsz=true"]),
        ({}, [DYNAMIC, f"{BUDGET}=2500", V1]),
        ({"max_response_length": 16384}, [DYNAMIC, f"{BUDGET}=${{{ROLLOUT}.max_model_len}}"]),
        ({}, [f"{ROLLOUT}.max_num_batched_tokens=64", f"{ROLLOUT}.enable_chunked_prefill=False"]),
        ({"total_training_steps": 30, "train_max_samples": -1}, ["trainer.total_epochs=1"]),
        ({}, [f"{ROLLOUT}.temperature=2", f"{ROLLOUT}.top_p=1", f"{ACTOR}.kl_loss_type='k3'"]),
    ],
)
def test_what_works_is_accepted(tmp_path, row, overrides):
    assert make_trainer(tmp_path, [row], verl_overrides=overrides).plan_problems() == []


def test_an_override_that_spoils_many_configurations_is_told_once(tmp_path):
    rows = [ONE, {}, {"actor_micro_batch": 4}, {"actor_micro_batch": 2}]
    (problem,) = make_trainer(tmp_path, rows, verl_overrides=[f"{SHARDS}=3"]).plan_problems()
    assert problem.place == "configuration c1 and 2 more"


def test_the_published_targets_need_no_change(tmp_path):
    plan = make_trainer(tmp_path, configurations=str(SHIPPED / "targets.csv")).plan
    assert [launched.safe_settings(row) for row in plan.configurations.values()] == [{}] * 12


@pytest.mark.parametrize(
    ("config", "row", "overrides", "said"),
    [
        (QWEN_7B, {"max_model_len": 32769}, [], "32768 positions"),
        ({"text_config": QWEN_7B}, {"max_model_len": 32769}, [], "32768 positions"),
        ({"num_attention_heads": 14}, {"rollout_tp_size": 4}, [], "use one of 1, 2."),
        ({"num_attention_heads": 12, "num_key_value_heads": 3}, {}, [f"{PARALLEL}=2"], "3 key"),
    ],
)
def test_what_the_model_rules_out_is_refused(tmp_path, config, row, overrides, said):
    trainer = on_disk(tmp_path, config, row, overrides)
    (problem,) = model_problems(trainer, tmp_path)
    assert said in str(problem)
    assert problem in [*trainer.plan_problems(), *trainer.missing_inputs()]


@pytest.mark.parametrize(
    ("config", "row", "overrides"),
    [
        (QWEN_7B, {"max_model_len": 32768, "rollout_tp_size": 4}, []),
        (QWEN_7B | {"num_key_value_heads": 2}, {"rollout_tp_size": 4}, [f"{PARALLEL}=4"]),
        (
            QWEN_7B,
            {"max_model_len": 40000},
            [f"+{MODEL}.override_config.max_position_embeddings=65536"],
        ),
        (QWEN_7B | {"num_key_value_heads": None}, {}, [f"{PARALLEL}=0"]),
        ("[1]", {}, []),
        ("{", {}, []),
    ],
)
def test_a_model_that_suits_or_says_nothing_is_accepted(tmp_path, config, row, overrides):
    assert model_problems(on_disk(tmp_path, config, row, overrides), tmp_path) == []


@pytest.mark.parametrize(
    ("config", "row", "settings"),
    [
        (QWEN_7B, ONE, {launched.BUCKET_MIB: 2079}),
        (QWEN_7B, ONE | {"free_cache_engine": False}, {}),
        (QWEN_7B, {}, {}),
        (QWEN_7B | {"hidden_size": 2048}, ONE, {}),
    ],
)
def test_the_oldest_release_gets_a_bucket_that_holds_the_embedding(tmp_path, config, row, settings):
    trainer = on_disk(tmp_path, config, row)
    found = launched.bucket_settings(
        trainer.plan.configurations["c0"], trainer.given, tmp_path / "model"
    )
    assert found == settings


def composed(version, overrides):
    config, omegaconf = compose_config(version, overrides), pytest.importorskip("omegaconf")
    return lambda key: omegaconf.OmegaConf.select(config, key)


@pytest.mark.verl
@pytest.mark.parametrize("version", VERSIONS)
def test_the_rules_assume_verls_own_defaults(version):
    at = composed(version, [])
    expected = dict(limits.DEFAULTS)
    if version == VERSIONS[0]:
        expected[limits.STORAGE_UNITS] = None
    assert {key: at(key) for key in expected} == expected
    assert at("trainer.use_v1") is (True if version == NEWEST else None)


@pytest.mark.verl
@pytest.mark.parametrize("version", VERSIONS)
def test_real_verl_runs_the_safe_settings_and_fails_on_the_refused(tmp_path, version):
    trainer = make_trainer(tmp_path, [SIX_SEQUENCES])
    at = composed(version, trainer.overrides(make_run(trainer, tmp_path, version=version)))
    # Label -> (the question, verl's answer).
    cases = {
        "one GPU": (["adapters_sent", at(LAYERED)], 2 * 7 * 2),  # layers, linears, A and B
        # verl asks peft with names that are relative to a layer, which newer peft ignores.
        "layered": (["adapters_sent", True], "NotImplementedError" if version == NEWEST else 0),
        "dummy": (["adapters_sent", True, False], "ValueError"),
        "our workers": (["agent_shares", 6, at(WORKERS)], 2),
        "verl's workers": (["agent_shares", 6, 8], "AssertionError"),
        "budget": (["dynamic_batches", 10], 2),
        "short budget": (["dynamic_batches", 9], "AssertionError"),
        "kl": (["kl", "k3"], 0),
        "full kl": (["kl", "full"], "NotImplementedError"),
        "sync": (["rollout", {"mode": "sync"}], "ValueError"),
        "pipeline": (["rollout", {"pipeline_model_parallel_size": 2}], "NotImplementedError"),
        "experts": (["rollout", {"expert_parallel_size": 4}], "AssertionError"),
        "heads": (["sequence_parallel", 14, 2, 4], "AssertionError"),
        "key-value heads": (["sequence_parallel", 12, 3, 2], "AssertionError"),
        "repeated heads": (["sequence_parallel", 4, 2, 4], True),
    }
    if version == VERSIONS[0]:
        cases["bucket"] = (["base_weights_sent", 32 * 16 * 4], True)
        cases["small bucket"] = (["base_weights_sent", 32 * 16 * 4 - 1], "AssertionError")
    questions = json.dumps({label: question for label, (question, _) in cases.items()})
    variables = {"PYTHONPATH": str(verl_folder(version)), "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("verl_refusals.py"), questions],
        env=os.environ | variables | {"HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    answers = json.loads(done.stdout.splitlines()[-1])
    assert answers == {label: answer for label, (_, answer) in cases.items()}


def test_rows_that_differ_only_in_utilization_keep_their_own_commands_and_problems(tmp_path):
    shares = {"low": 0.5, "whole": 1.0, "high": 0.7}
    rows = [{"configuration_id": k, "vllm_gpu_memory_utilization": v} for k, v in shares.items()]
    trainer = make_trainer(tmp_path, rows)
    assert [problem.place for problem in trainer.plan_problems()] == ["configuration whole"]
    for name, row in trainer.plan.configurations.items():
        overrides = trainer.overrides(RunContext(row, 1, tmp_path, tmp_path, tmp_path))
        assert f"{ROLLOUT}.gpu_memory_utilization={shares[name]}" in overrides
        assert f"trainer.experiment_name={name}" in overrides
