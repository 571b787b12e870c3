"""Each engine takes its share, and each release syncs its weights, as their sources say."""

import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlvram.estimate.memory.case import Case, Outlook
from rlvram.estimate.memory.engine_kinds import Share, engine_kinds
from rlvram.estimate.memory.host import host_request_mib
from rlvram.estimate.memory.moments import demand, startup_check_mib
from rlvram.estimate.memory.overheads import TENSORS_ONLY
from rlvram.estimate.memory.volumes import volumes
from rlvram.estimate.metadata.model_metadata import known_models
from rlvram.frameworks.verl.stack import Stack
from rlvram.protocols.configuration import Configuration

LOW, EXPECTED, HIGH = Outlook
MODEL = known_models()["Qwen/Qwen2.5-3B-Instruct"]  # tied, so that loading leaves no holes
BF16_MIB = MODEL.parameter_count * 2 / 2**20
SHARD_MIB = 2 * BF16_MIB / 4
LOGITS_MIB = MODEL.vocab_size * 4 / 2**20
RELEASES = ["0.1", "0.2", "0.3.0", "0.4.1", "0.5.0", "0.6.1", "0.7.0", "0.7.1", "0.8.0", "0.9.1"]
SGLANG = {"engine": "sglang"}


def launch(verl, vllm=None, stack=None, model=None, **columns):
    defaults = {"gpu_count": 4, "accelerator": "H100", "lora_rank": 0, "total_training_steps": 2}
    defaults |= {"vllm_gpu_memory_utilization": 0.5, "verl_version": verl, "vllm_version": vllm}
    row = Configuration(configuration_id="c", model_id=MODEL.model_id, **defaults | columns)
    return Case(row, MODEL.model_copy(update=model), Stack().model_copy(update=stack))


def engine(*versions, outlook=EXPECTED, **changes):
    return volumes(launch(*versions, **changes), outlook).engine


def tensors(*versions, outlook=EXPECTED, **changes):
    case = launch(*versions, **changes)
    return demand(case, volumes(case, outlook), TENSORS_ONLY)


def about(mib):
    return pytest.approx(mib, abs=1)


@pytest.mark.parametrize(
    ("verl", "vllm", "stack", "share"),
    [
        ("0.1", "0.6.3", None, 0.5),
        ("0.4.1", "0.7.3", None, 0),
        ("0.4.1", "0.8.5", None, 1),
        ("0.5.0", "0.9.0", None, 1),
        ("0.5.0", "0.9.1", None, 0),
        ("0.9.1", None, None, 0),
        ("0.7.1", None, SGLANG, 0.5),
    ],
)
def test_how_much_of_the_resident_actor_comes_out_of_the_cache(verl, vllm, stack, share):
    on_four, on_two = (engine(verl, vllm, stack=stack, gpu_count=n) for n in (4, 2))
    assert on_four.kv_cache - on_two.kv_cache == about(share * SHARD_MIB)


def test_the_patched_vllm_holds_its_weights_outside_the_share():
    def held(*versions):
        sizes = engine(*versions, vllm_gpu_memory_utilization=0.05)
        return sizes.kv_cache, sizes.weights > sizes.budget

    assert held("0.1")[0] > 0 > held("0.9.1")[0]
    assert held("0.1")[1]


def test_the_bounds_cover_every_vllm_of_a_release_until_one_is_named():
    def shares(*versions, **changes):
        return {kind.share for kind in engine_kinds(launch(*versions, **changes), HIGH)}

    both_engines = {Share.ALL_OF_DEVICE, Share.ENGINE_OF_DEVICE}
    assert shares("0.4.1") == both_engines | {Share.CACHE_OF_FREE}
    assert shares("0.4.1", "0.8.5") == both_engines
    assert shares("0.4.1", lora_rank=8) == both_engines
    assert shares("0.4.1", model={"model_type": "qwen3"}) == both_engines
    assert shares("0.4.1", "0.6.3.post1") == {Share.CACHE_OF_FREE}
    assert shares("0.6.1", "0.11.0") == {Share.ENGINE_OF_DEVICE}


@pytest.mark.parametrize(
    ("verl", "stack", "checks"),
    [
        ("0.3.0", None, [False, False, False]),
        ("0.5.0", None, [False, False, True]),
        ("0.6.1", None, [False, True, True]),
        ("0.7.1", None, [True, True, True]),
        ("0.9.1", SGLANG, [False, False, False]),
    ],
)
def test_only_newer_vllms_check_the_free_memory(verl, stack, checks):
    case = launch(verl, stack=stack)
    assert [startup_check_mib(case, volumes(case, each)) > 0 for each in Outlook] == checks


def test_the_samplers_profile_shrinks_the_cache_and_returns_at_the_start():
    many, more = (engine("0.7.1", max_num_seqs=n) for n in (512, 1024))
    assert many.kv_cache - more.kv_cache == about(9 * 512 * LOGITS_MIB)
    starts = [tensors("0.7.1", max_num_seqs=n).start for n in (512, 1024)]
    assert starts[0] == about(starts[1])


@pytest.mark.parametrize(
    ("verl", "vllm", "keeps_cache", "keeps_weights"),
    [("0.2", "0.6.3", 1, 0), ("0.4.1", "0.8.5", 0, 0), ("0.5.0", "0.8.5", 1, 1)],
)
def test_what_stays_without_free_cache_engine(verl, vllm, keeps_cache, keeps_weights):
    kept, freed = (tensors(verl, vllm, free_cache_engine=each) for each in (False, True))
    sizes = engine(verl, vllm)
    expected = keeps_cache * sizes.kv_cache + keeps_weights * (sizes.weights + sizes.warm_up)
    assert kept.update - freed.update == about(expected)


def test_the_floor_lets_an_engine_sleep_if_the_launch_looks_older_than_its_release():
    def keeps(load_format):
        stack = {"load_format": load_format}
        changes = {"stack": stack, "free_cache_engine": False}
        return [engine("0.6.1", outlook=each, **changes).keeps_weights for each in Outlook]

    assert keeps("dummy_dtensor") == [False, True, True]
    assert keeps("dummy") == [True, True, True]


@pytest.mark.parametrize(
    ("verl", "at_start", "in_rollout"), [("0.2", 0, 0), ("0.3.0", 0, 1), ("0.4.1", 1, 1)]
)
def test_when_each_release_offloads_the_actor(verl, at_start, in_rollout):
    offloaded, resident = (tensors(verl, "0.7.3", parameter_offload=x) for x in (True, False))
    assert resident.start - offloaded.start == about(at_start * SHARD_MIB)
    assert resident.rollout - offloaded.rollout == about(in_rollout * SHARD_MIB)


def test_an_engine_that_cannot_wake_in_stages_holds_its_cache_during_the_sync():
    def grows(*versions, stack=None):
        low, high = (
            tensors(*versions, stack=stack, vllm_gpu_memory_utilization=u) for u in (0.5, 0.6)
        )
        return round((high.gather - low.gather) / (high.wake - low.wake), 3)

    assert [grows("0.4.1", vllm) for vllm in ("0.6.3", "0.8.2", "0.8.3")] == [0, 1, 0]
    assert grows("0.5.0", stack=SGLANG) == 1
    assert grows("0.5.0", stack=SGLANG | {"multi_stage_wake_up": True}) == 0
    assert grows("0.6.1", stack=SGLANG) == 0


def test_the_patched_vllms_first_sync_meets_its_cache():
    moments = tensors("0.1", optimizer_offload=True)
    assert moments.start - moments.wake > SHARD_MIB


def test_releases_before_0_8_collect_before_the_engine_wakes():
    def gathers(verl):
        changes = {"lora_rank": 8, "layered_summon": False}
        sizes = [launch(verl, rollout_tp_size=tp, **changes) for tp in (1, 2)]
        return [demand(case, volumes(case), TENSORS_ONLY).gather for case in sizes]

    whole, halved = gathers("0.7.1")
    assert whole == about(halved)
    whole, halved = gathers("0.8.0")
    assert whole - halved == about(BF16_MIB / 2)


def test_sending_loras_base_weights_holds_the_whole_model_twice():
    stack = {"load_format": "dummy_dtensor"}
    moments = tensors("0.4.1", stack=stack, lora_rank=1, layered_summon=False, outlook=LOW)
    expected = TENSORS_ONLY.context_mib + SHARD_MIB + 2 * 2 * BF16_MIB
    assert moments.gather == pytest.approx(expected, rel=0.005)


def test_the_hf_load_format_copies_the_whole_model_to_every_gpu():
    hf, sharded = (tensors("0.2", stack={"load_format": f"dummy_{x}"}) for x in ("hf", "dtensor"))
    assert hf.gather - sharded.gather == about(3 * SHARD_MIB)


def test_older_releases_load_an_offloaded_fsdp2_actor_for_the_sync():
    def saved(verl):
        on, off = (tensors(verl, strategy="fsdp2", parameter_offload=x) for x in (True, False))
        return off.gather - on.gather

    assert [saved("0.8.0"), saved("0.9.1")] == [about(0), about(SHARD_MIB)]


def test_only_the_ceiling_lets_the_cache_wake_before_a_peer_has_cleaned_up():
    def late(verl, outlook=HIGH, tp=2):
        return volumes(launch(verl, rollout_tp_size=tp), outlook).unfreed.wake

    assert late("0.8.0") == about(SHARD_MIB)
    assert [late("0.8.0", EXPECTED), late("0.8.0", tp=1), late("0.9.1"), late("0.6.1")] == [0] * 4


def test_offload_frees_nothing_under_the_rollout_of_an_unsharded_fsdp1_actor():
    def saved(**changes):
        on, off = (tensors("0.9.1", gpu_count=1, parameter_offload=x, **changes) for x in (1, 0))
        return off.rollout - on.rollout

    assert saved() == about(0)
    assert saved(strategy="fsdp2") == about(2 * BF16_MIB)


OFFLOAD_ON_ONE_RANK = """
import torch
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing._internal.distributed.fake_pg import FakeStore

torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
cpu, precision = torch.device("cpu"), MixedPrecision(param_dtype=torch.bfloat16)
model = FullyShardedDataParallel(torch.nn.Linear(8, 8), device_id=cpu, mixed_precision=precision)

def offload_frees():
    flat = model._handle.flat_param
    storage = StorageWeakRef(flat.untyped_storage())
    model._handle.flat_param_to(cpu, copy=True)
    flat._local_shard = flat.data
    return storage.expired()

at_start = offload_frees()
model(torch.ones(1, 8)).sum().backward()
after_update = offload_frees()
model.state_dict()
print(at_start, after_update, offload_frees())
"""


@pytest.mark.verl
def test_torch_keeps_an_unsharded_actor_at_the_start_and_after_a_state_dict():
    command = [sys.executable, "-c", OFFLOAD_ON_ONE_RANK]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["False", "True", "False"]


def test_a_sleeping_sglang_is_in_the_floor_and_the_estimate_meets_its_errors():
    changes = {"stack": SGLANG, "rollout_tp_size": 4, "max_num_seqs": 1024}
    low, expected, high = (engine("0.7.1", outlook=x, **changes).residue for x in Outlook)
    context = 500
    assert 0 < low < 3.8 * 1024
    assert high + context >= 4.49 * 1024
    assert expected + context == pytest.approx(3.8 * 1024, rel=0.05)
    with_vllm = tensors("0.7.1", outlook=LOW, rollout_tp_size=4)
    assert tensors("0.7.1", outlook=LOW, **changes).update - with_vllm.update == about(low)


def test_graphs_follow_the_captured_sizes_and_the_layers():
    def captured(vllm="0.11.0", **changes):
        return engine("0.6.1", vllm, **{"max_num_seqs": 32} | changes).captured_sequences

    assert [captured(), captured(max_num_seqs=1024), captured(enforce_eager=True)] == [32, 256, 0]
    assert captured("0.8.5") == 256
    assert captured(stack={"graph_sizes": (8, 16, 32)}) == 12
    assert captured(model={"num_hidden_layers": 80}) == 64


def test_graphs_come_out_of_the_cache_from_vllm_0_20():
    def cost(vllm):
        eager, graphs = (engine("0.9.1", vllm, enforce_eager=x) for x in (True, False))
        return eager.kv_cache - graphs.kv_cache

    assert [cost("0.19.1"), cost("0.20.0")] == [0, about(6 * 64)]


def test_validation_fills_the_engine_however_small_the_batch():
    def running(validation, outlook=EXPECTED, verl="0.9.1", **columns):
        columns |= {"train_batch_size": 4, "rollout_n": 2, "max_num_seqs": 512}
        stack = {"validation_sequences": validation}
        sizes = engine(verl, stack=stack, outlook=outlook, **columns)
        return round(sizes.sampler_logits / LOGITS_MIB)

    assert [running(0), running(400), running(5000)] == [2, 100, 512]
    assert [running(None, each) for each in Outlook] == [2, 512, 512]
    assert running(0, test_freq=5, val_max_samples=400) == 100
    assert running(5000, verl="0.5.0") == 1024  # verl does not pass max_num_seqs on


def test_before_0_6_a_sleeping_vllm_keeps_its_weights_on_the_host():
    older, newer = (host_request_mib(launch(verl)) for verl in ("0.5.0", "0.6.1"))
    assert older - newer == about(1.1 * 2 * 4 * BF16_MIB)


@pytest.mark.lengthy
@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    verl=st.sampled_from(RELEASES),
    stack=st.fixed_dictionaries(
        {
            "engine": st.sampled_from(["vllm", "sglang"]),
            "load_format": st.sampled_from(["dummy_dtensor", "dummy_hf", "safetensors"]),
            "validation_sequences": st.sampled_from([0, None]),
        }
    ),
    columns=st.fixed_dictionaries(
        {
            "gpu_count": st.sampled_from([1, 2, 8]),
            "lora_rank": st.sampled_from([0, 32]),
            "strategy": st.sampled_from(["fsdp", "fsdp2"]),
            "vllm_gpu_memory_utilization": st.sampled_from([0.2, 0.5, 0.85]),
            "max_num_seqs": st.sampled_from([16, 1024]),
            **dict.fromkeys(
                ("parameter_offload", "free_cache_engine", "enforce_eager", "layered_summon"),
                st.booleans(),
            ),
        }
    ),
)
def test_every_moment_of_the_estimate_lies_between_its_floor_and_its_ceiling(verl, stack, columns):
    low, expected, high = (tensors(verl, stack=stack, outlook=x, **columns) for x in Outlook)
    shared_context = 500  # which only the estimate takes off, as the floor's constants lack it
    for name, least, mib, most in zip(low._fields, low, expected, high, strict=True):
        assert least - shared_context - 1 <= mib <= most + 1, name
