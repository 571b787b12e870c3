"""What the caching allocator reserves beyond the tensors. `-s` prints the errors."""

import json
import os
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from support.caching_allocator import CachingAllocator
from support.step_formulas import case_of
from support.torch_steps import parse_step, stored_steps
from support.verl import NEWEST, verl_folder

from rlvram.estimate.calibration.stored import PUBLISHED_CALIBRATION
from rlvram.estimate.memory.case import MIB
from rlvram.estimate.memory.fsdp import RoleVolumes, role_volumes
from rlvram.estimate.memory.lengths import expected_lengths
from rlvram.estimate.memory.moments import demand
from rlvram.estimate.memory.overheads import NOT_FITTED, TENSORS_ONLY, Constants
from rlvram.estimate.memory.passes import pass_peaks
from rlvram.estimate.memory.roles import actor_role, critic_role
from rlvram.estimate.memory.volumes import volumes
from rlvram.estimate.observations import published_observations

FITTED, _ = PUBLISHED_CALIBRATION
REPLAYED = stored_steps("replayed_steps")


def arguments_of(record):
    return shlex.split(record["command"])[2:]


def case_for(arguments, **columns):
    return case_of(parse_step(arguments.split())).with_columns(total_training_steps=2, **columns)


def passes_of(case, constants=FITTED):
    return pass_peaks(case, volumes(case), constants)


def reserved_mib(step, constants):
    """What one model's passes add to its state, which is what the replay counts."""
    case = case_of(step).with_columns(total_training_steps=2)
    role = actor_role(case)
    role = replace(role, options=replace(role.options, temperature_division=step.division))
    own = role_volumes(
        case, critic_role(case, role) or role, expected_lengths(case.row), step.defer
    )
    none = RoleVolumes()
    alone = replace(volumes(case), actor=replace(own, load_holes=0), reference=none, critic=none)
    passes = pass_peaks(case, alone, constants)
    return {"logprob": passes.logprob, "update": passes.update - own.shard - own.optimizer}


def errors(constants, part):
    return [
        reserved_mib(parse_step(arguments_of(each)), constants)[part] * MIB / each["bytes"][part]
        - 1
        for each in REPLAYED
    ]


@pytest.mark.parametrize("part", ["logprob", "update"])
def test_the_pools_follow_the_replayed_allocator(part):
    pooled, tensors = errors(Constants(update_mib=0), part), errors(TENSORS_ONLY, part)
    print(f"\n{part}: from {min(pooled):+.1%} to {max(pooled):+.1%}")
    print(f"the tensors alone: from {min(tensors):+.1%} to {max(tensors):+.1%}")
    assert len(pooled) >= 12
    assert max(map(abs, pooled)) < 0.1
    assert min(tensors) < -0.25
    assert max(tensors) < 0


def test_a_freed_block_serves_only_its_own_stream_and_size_class():
    allocator = CachingAllocator()
    for stream in "compute", "compute", "gather":
        allocator.allocate("large", 30 * MIB, stream)
        allocator.free("large")
    allocator.allocate("small", MIB, "compute")
    assert allocator.reserved_bytes() == (40 + 40 + 2) * MIB


def test_a_late_stream_holds_two_units_and_neighbouring_gaps_join():
    allocator = CachingAllocator(late_streams=["gather"])
    for _ in range(5):
        allocator.allocate("unit", 100 * MIB, "gather")
        allocator.free("unit")
    for name in "abc":
        allocator.allocate(name, 20 * MIB, "compute")
    allocator.free("a")
    allocator.free("b")
    allocator.allocate("both", 40 * MIB, "compute")
    assert allocator.reserved_bytes() == (200 + 60) * MIB


def test_a_large_logprob_pass_stays_under_the_update_unless_the_cache_is_emptied():
    def growth(**columns):
        case = case_for("Qwen2.5-1.5B fsdp --gpus 2 --tokens 2000 --micro-batches 16", **columns)
        small, large = (case.with_columns(rollout_logprob_micro_batch=n) for n in (1, 16))
        return passes_of(large).update - passes_of(small).update

    assert growth() > 4000
    assert growth(parameter_offload=True) == 0
    assert growth(verl_version="0.2") == 0


def test_the_critics_pools_stay_under_the_actors_update():
    """On the MI250X, PPO's two updates peaked within 500 MiB, though the actor has only LoRA."""
    ppo = [each for each in published_observations() if each.case.row.algorithm == "ppo"]
    assert ppo
    for each in ppo:
        moments = demand(each.case, each.sizes, FITTED)
        assert moments.update == pytest.approx(moments.critic, rel=0.05)


def test_free_blocks_never_make_a_run_fail():
    case = case_for("Qwen2.5-7B fsdp --gpus 8 --tokens 4096", device_capacity_mib=200_000)
    sizes = volumes(case)
    needed = demand(case, sizes, FITTED._replace(cached_share=0)).update
    assert demand(case, sizes, FITTED).update > needed + 2000
    for capacity in round(needed) + 1000, round(needed) - 1000:
        smaller = case.with_columns(device_capacity_mib=capacity)
        assert demand(smaller, sizes, FITTED).update == pytest.approx(max(capacity, needed))


def test_activations_fill_an_untied_models_holes_but_logits_do_not():
    def in_holes(model):
        actor = volumes(case_for(f"{model} fsdp --gpus 4 --tokens 4500 --lora-rank 64")).actor
        return actor.update_pools.fits_holes / actor.update_pools.compute

    assert in_holes("Mistral-7B") > 0.7
    assert 0.2 < in_holes("Qwen2.5-7B") < 0.5
    assert in_holes("Qwen2.5-3B") == 0


@pytest.mark.parametrize(("offload", "published_mib"), [(0, 22054), (1, 18186)])
def test_the_untied_models_update_on_the_a100_is_met(offload, published_mib):
    """RLVRAMBench's timing panel has the only such figures, and calibration does not see them."""
    name = f"timing-q7-gsm8k-off{offload}-r45-release1"
    [row] = [each for each in published_observations() if each.case.row.configuration_id == name]
    assert row.moments(FITTED).update == pytest.approx(published_mib, rel=0.05)


def test_calibration_keeps_the_replays_figures_and_stays_above_the_floor():
    for name in NOT_FITTED:
        assert getattr(FITTED, name) == getattr(Constants(), name)
    for each in published_observations():
        floor = demand(each.case, replace(each.sizes, lingers=False), TENSORS_ONLY)
        expected = each.moments(FITTED)
        assert all(low <= mib for low, mib in zip(floor, expected, strict=True))
        assert max(floor) < (each.peak_mib or float("inf"))
        assert floor.update < each.stages.get("actor_update", float("inf"))


@pytest.mark.verl
@pytest.mark.xdist_group("whole steps")
def test_the_replay_still_gives_what_is_stored():
    script = Path(__file__).parents[1] / "support/replayed_step.py"
    done = subprocess.run(
        [sys.executable, script, *arguments_of(REPLAYED[0])],
        env=os.environ | {"PYTHONPATH": str(verl_folder(NEWEST)), "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["bytes"] == pytest.approx(REPLAYED[0]["bytes"], rel=0.01)
