"""Each role and setting moves the stages that it should, by what its tensors weigh."""

from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlvram.estimate.memory.case import Case
from rlvram.estimate.metadata.model_metadata import known_models
from rlvram.estimate.observations import calibrated_estimator
from rlvram.estimate.predict import predict
from rlvram.frameworks.verl.stack import Critic, RewardModel, Stack
from rlvram.protocols.configuration import Configuration

QWEN_3B, QWEN_7B = "Qwen/Qwen2.5-3B-Instruct", "Qwen/Qwen2.5-7B-Instruct"
FP32_MIB = known_models()[QWEN_3B].parameter_count * 4 / 2**20
FULL = {"lora_rank": 0, "total_training_steps": 2, "verl_version": "0.9.1"}

estimator = cache(calibrated_estimator)


def one(stack=None, model=QWEN_3B, **columns):
    columns = {"configuration_id": "c", "gpu_count": 4, "accelerator": "H200", **columns}
    case = Case(Configuration(model_id=model, **columns), known_models()[model], stack or Stack())
    return estimator().predict(case)


def moved(stage, changed, base):
    return changed.stages[stage] - base.stages[stage]


def test_adams_state_rests_under_the_rollout_unless_it_is_offloaded():
    offloaded = one(**FULL, optimizer_offload=True)
    assert moved("rollout", one(**FULL), offloaded) == pytest.approx(2 * FP32_MIB / 4, abs=2)
    assert moved("actor_update", one(**FULL), offloaded) == 0


def test_partial_sharding_holds_what_fewer_gpus_would():
    halves = one(Stack(fsdp_size=2), **FULL)
    assert moved("rollout", halves, one(**FULL)) == pytest.approx(3 * FP32_MIB / 4, abs=2)
    assert one(Stack(fsdp_size=8), **FULL).stages == one(**FULL).stages


def test_a_deferred_reduction_holds_a_whole_gradient():
    def added_mib(**columns):
        deferred = one(Stack(defer_gradient_reduction=True), **FULL, **columns)
        return moved("actor_update", deferred, one(**FULL, **columns))

    # It needs fewer buffers for reducing, which takes a little off.
    assert added_mib() == pytest.approx(FP32_MIB / 2, rel=0.1)
    assert added_mib(strategy="fsdp2") == pytest.approx(FP32_MIB, rel=0.1)


def test_each_release_holds_the_logits_that_its_temperature_needs():
    def update_mib(version, scales=False):
        return one(Stack(scales_logits=scales), verl_version=version).stages["actor_update"]

    assert update_mib("0.9.1") < update_mib("0.9.1", scales=True) < update_mib("0.8.0")


def test_an_uncompiled_entropy_raises_the_pass_without_gradients():
    assert moved("reference_logprob", one(Stack(torch_compile=False)), one()) > 2000


def test_older_releases_collect_adapters_without_copying_the_shard():
    columns = {"model": QWEN_7B, "gpu_count": 2, "vllm_gpu_memory_utilization": 0.12}
    older, newer = one(verl_version="0.8.0", **columns), one(verl_version="0.9.1", **columns)
    assert moved("weight_sync", newer, older) > 2000


def test_a_critic_has_a_stage_and_an_offload_of_its_own():
    def with_critic(**keys):
        critic = Critic(micro_batch=4, forward_micro_batch=4, **keys)
        return one(Stack(critic=critic), algorithm="ppo", total_training_steps=2)

    resident, alone = with_critic(), one(total_training_steps=2)
    offloaded = with_critic(parameter_offload=True, optimizer_offload=True)
    assert "critic_update" not in alone.stages
    assert moved("rollout", resident, alone) == pytest.approx(3 * FP32_MIB / 4, abs=2)
    assert moved("rollout", offloaded, alone) == 0
    assert resident.stages["critic_update"] > FP32_MIB


def test_the_published_critic_update_is_near_its_measured_peak():
    """RLVRAMBench's PPO runs on two MI250X failed later, and no fit sees their stages."""
    settings = {"verl_version": "0.9.0", "use_kl_loss": False, "enforce_eager": True}
    stages = one(algorithm="ppo", accelerator="MI250X", gpu_count=2, **settings).stages
    assert stages["critic_update"] == pytest.approx(44_200, rel=0.1)


def test_a_reward_model_needs_memory_only_on_the_actors_gpus():
    served = one(Stack(reward_model=RewardModel(gpu_memory_utilization=0.8)))
    assert served.binding_stage == "reward"
    assert one(Stack(reward_model=RewardModel(own_gpus=True))).stages == one().stages
    assert one(Stack(reward_model=RewardModel(in_engine=False))).stages["reward"] < 20_000


@pytest.mark.parametrize(
    "columns",
    [
        {"sequence_parallel_size": 2},
        {"use_fused_kernels": True},
        {"activation_offload": True},
        {"use_dynamic_bsz": True, "max_tokens_per_gpu": 4096},
    ],
)
def test_a_saving_lowers_the_update_and_is_named_as_unmeasured(columns):
    long = {"force_response_length": True}
    saving, base = one(**long, **columns), one(**long)
    assert moved("actor_update", saving, base) < -1000
    assert len(saving.outside) == len(base.outside) + 1


def test_tensor_parallelism_splits_the_engines_weights():
    assert one(rollout_tp_size=2).kv_cache_mib - one().kv_cache_mib > FP32_MIB / 4


def test_merging_adapters_gathers_the_whole_model_under_fsdp1_alone():
    small = {"vllm_gpu_memory_utilization": 0.06}
    first, second = (
        one(Stack(merge_adapters=True), strategy=name, **small) for name in ("fsdp", "fsdp2")
    )
    assert moved("weight_sync", first, second) > FP32_MIB / 2


def test_sglang_gets_a_wide_bound():
    sglang, vllm = one(Stack(engine="sglang")), one()
    assert "SGLang" in sglang.outside
    assert sglang.upper_mib - sglang.peak_mib > vllm.upper_mib - vllm.peak_mib + 1000


def test_the_legacy_trainer_raises_only_the_bound_on_nvidia():
    legacy, usual = one(verl_trainer="legacy", actor_micro_batch=16), one(actor_micro_batch=16)
    assert legacy.peak_mib == usual.peak_mib
    assert legacy.upper_mib - usual.upper_mib > 5000


@pytest.mark.parametrize(("model", "gpus", "gib"), [(QWEN_3B, 2, 68), (QWEN_7B, 4, 172)])
def test_host_memory_meets_the_published_figures(model, gpus, gib):
    assert one(model=model, gpu_count=gpus).host_memory_mib / 1024 == pytest.approx(gib, rel=0.05)


def test_host_memory_is_that_of_one_node():
    two_nodes, one_node = one(Stack(nodes=2), gpu_count=8), one(gpu_count=4)
    assert two_nodes.host_memory_mib == one_node.host_memory_mib


@pytest.mark.parametrize(
    ("name", "capacity_mib"),
    [("NVIDIA A100-SXM4-80GB", 81920), ("a100", 40960), ("AMD Instinct MI250X", 65520)],
)
def test_a_gpus_name_gives_its_capacity(name, capacity_mib):
    assert one(accelerator=name).device_capacity_mib == capacity_mib


@settings(max_examples=25)
@given(
    model=st.sampled_from(sorted(known_models())),
    columns=st.fixed_dictionaries(
        {
            "gpu_count": st.sampled_from([1, 2, 4]),
            "lora_rank": st.sampled_from([0, 64]),
            "algorithm": st.sampled_from(["grpo", "ppo"]),
            "actor_micro_batch": st.sampled_from([4, 16]),
            "vllm_gpu_memory_utilization": st.sampled_from([0.1, 0.6, 0.9]),
            "accelerator": st.sampled_from(["A100 40GB", "H100", "MI250X"]),
        }
    ),
)
@pytest.mark.lengthy
def test_a_remedy_does_what_it_says(model, columns):
    [before] = predict(model=model, **columns)
    if before.remedy is None:
        assert before.predicted_state == "within_margin" or columns["gpu_count"] == 1
        return
    assert before.predicted_state != "within_margin"
    assert before.excess_mib > 0 or before.retrospective
    [after] = predict(model=model, **columns | before.remedy.settings)
    assert (after.verdict, after.peak_mib) == (before.remedy.verdict, before.remedy.peak_mib)
    assert after.predicted_state == "within_margin"


def test_the_remedy_is_one_small_step_where_that_is_enough(cli):
    options = ("predict", "--model", QWEN_3B, "--gpus", 2, "--utilization", 0.83)
    [answer] = cli(*options)
    assert answer["excess_mib"] == answer["stages"]["initializing"] - 38912
    assert answer["remedy"]["overrides"] == ["actor_rollout_ref.rollout.gpu_memory_utilization=0.7"]
    text = cli(*options, text=True)
    assert f"In initializing it needs {answer['excess_mib']:,} MiB more" in text
    assert "gpu_memory_utilization=0.7" in text
