"""Loaded by verl into each of its processes, through VERL_USE_EXTERNAL_MODULES.

It adds what verl does not record, and keeps the run to itself. It wraps private names:
where one is gone, a note says what is lost and the run goes on.
"""

import functools
import importlib
import os
import sys
import time
from types import ModuleType
from typing import Any

from rlvram_evidence import append_event, check_gpu_uuids
from rlvram_patches import Patch, Patches, call_first
from rlvram_verl_allocator import trace_allocator
from rlvram_verl_privacy import keep_private

# Other timers belong to single requests, or to work that holds no GPU memory.
TIMER_STAGES = {
    "step": "rollout",  # from 0.9, generation starts before its own timer does
    "gen": "rollout",
    "reward": "reward",
    "old_log_prob": "actor_logprob",
    "ref": "reference_logprob",
    "adv": "advantage",
    "update_actor": "actor_update",
    "save_checkpoint": "checkpoint",
    "update_weights": "weight_sync",
    "testing": "validation",
}

_stage = ""
_padded_sequences = 0


def enter_stage(stage: str) -> None:
    global _stage
    if stage != _stage:
        _stage = stage
        append_event({"stage": stage})


def check_gpus_before_ray_starts(ray: ModuleType) -> None:
    def start(*_: Any, **__: Any) -> None:
        enter_stage("initializing")
        check_gpu_uuids()

    call_first(ray, "init", start)


def follow_timers(performance: ModuleType) -> None:
    def start(name: str, *_: Any, **__: Any) -> None:
        if name in TIMER_STAGES:
            enter_stage(TIMER_STAGES[name])

    call_first(performance, "_timer", start)


def follow_method(class_name: str, method: str, stage: str) -> Patch:
    """The first weight sync and the first validation have no timer."""
    return lambda module: call_first(
        getattr(module, class_name), method, lambda *_, **__: enter_stage(stage)
    )


def count_padding(padding_utils: Any) -> None:
    """verl swaps failed rollouts for tiny sequences, and leaves them out of every metric."""
    original = padding_utils.upsample_batch_to_divisible_size

    @functools.wraps(original)
    def counting(batch: Any, *args: Any, **kwargs: Any) -> Any:
        global _padded_sequences
        real = len(batch)
        padded = original(batch, *args, **kwargs)
        _padded_sequences += len(padded) - real
        return padded

    padding_utils.upsample_batch_to_divisible_size = counting


def report_padding(tracking: ModuleType) -> None:
    def add_metric(_: Any, data: dict[str, Any], *__: Any, **___: Any) -> None:
        global _padded_sequences
        data["rlvram/logged_at"] = time.time()  # verl's own file says not when a step ended
        if _padded_sequences:
            data["rlvram/padded_sequences"], _padded_sequences = _padded_sequences, 0

    call_first(tracking.Tracking, "log", add_metric)


def ignore_trl(monkey_patch: Any) -> None:
    """If trl is installed, verl imports a critic's class from it, which trl has since dropped."""
    monkey_patch.is_trl_available = lambda: False


def install() -> None:
    if os.environ.get("VERL_PLATFORM") == "rlvram_cpu":
        importlib.import_module("rlvram_verl_cpu")
    patches = Patches()
    sys.meta_path.insert(0, patches)
    keep_private(patches)
    patches.add("ray", check_gpus_before_ray_starts, "the GPUs' identities are not checked")
    patches.add(
        "verl.utils.profiler.performance", follow_timers, "stages are lost", import_now=True
    )
    for module_name, class_name, method, stage in (
        ("verl.checkpoint_engine.base", "CheckpointEngineManager", "update_weights", "weight_sync"),
        ("verl.trainer.ppo.ray_trainer", "RayPPOTrainer", "_validate", "validation"),
        ("verl.trainer.ppo.v1.trainer_base", "PPOTrainer", "_validate", "validation"),
    ):
        loss = f"the first {stage} has no stage of its own"
        patches.add(module_name, follow_method(class_name, method, stage), loss)
    patches.add("verl.trainer.ppo.padding_utils", count_padding, "failed rollouts may go unseen")
    patches.add("verl.utils.tracking", report_padding, "failed rollouts may go unseen")
    patches.add("verl.models.transformers.monkey_patch", ignore_trl, "a newer trl may break verl")
    if os.environ.get("RLVRAM_ALLOCATOR_TRACE"):
        for module_name in ("verl.workers.engine_workers", "verl.workers.fsdp_workers"):
            patches.add(module_name, trace_allocator, "there is no allocator trace")


install()
