"""Report verl's stages, and add to its metrics. Importing this changes nothing."""

import functools
import time
from types import ModuleType
from typing import Any

from rlvram_evidence import append_event
from rlvram_patches import Patch, Patches, call_first

# Other timers belong to single requests, or to work that holds no GPU memory.
TIMER_STAGES = {
    "step": "rollout",  # from 0.9, generation starts before its own timer does
    "gen": "rollout",
    "reward": "reward",
    "old_log_prob": "actor_logprob",
    "ref": "reference_logprob",
    "values": "critic_values",
    "adv": "advantage",
    "update_critic": "critic_update",
    "update_actor": "actor_update",
    "save_checkpoint": "checkpoint",
    "update_weights": "weight_sync",
    "testing": "validation",
}

_stage = ""
_padded_sequences = 0
_has_noted_lost_stages = False


def enter_stage(stage: str) -> None:
    global _stage
    if stage != _stage:
        _stage = stage
        append_event({"stage": stage})


def follow_timers(codetiming: ModuleType) -> None:
    """Take stages from codetiming, which verl's own timer wraps in every release and fork."""

    def start(timer: Any) -> None:
        if timer.name in TIMER_STAGES:
            enter_stage(TIMER_STAGES[timer.name])

    call_first(codetiming.Timer, "start", start)


def follow_method(class_name: str, method: str, stage: str) -> Patch:
    """Start a stage at a method, for the first weight sync and validation, which have no timer."""
    return lambda module: call_first(
        getattr(module, class_name), method, lambda *_, **__: enter_stage(stage)
    )


def count_padding(padding_utils: Any) -> None:
    """Count the tiny sequences that verl swaps in for failed rollouts, and hides from metrics."""
    original = padding_utils.upsample_batch_to_divisible_size

    @functools.wraps(original)
    def counting(batch: Any, *args: Any, **kwargs: Any) -> Any:
        global _padded_sequences
        real = len(batch)
        padded = original(batch, *args, **kwargs)
        _padded_sequences += len(padded) - real
        return padded

    padding_utils.upsample_batch_to_divisible_size = counting


def add_own_metrics(tracking: ModuleType) -> None:
    def add_metric(_: Any, data: dict[str, Any], *__: Any, **___: Any) -> None:
        global _padded_sequences, _has_noted_lost_stages
        data["rlvram/logged_at"] = time.time()  # verl's own file has no times
        if "timing_s/gen" in data and _stage in ("", "initializing") and not _has_noted_lost_stages:
            _has_noted_lost_stages = True
            append_event({"note": "verl's timers are not as expected, so stages are lost."})
        if _padded_sequences:
            data["rlvram/padded_sequences"], _padded_sequences = _padded_sequences, 0

    call_first(tracking.Tracking, "log", add_metric)


def follow_stages(patches: Patches) -> None:
    """Add the patches that report stages. `patches` must be on sys.meta_path."""
    patches.add("codetiming", follow_timers, "stages are lost")
    for module_name, class_name, method, stage in (
        ("verl.checkpoint_engine.base", "CheckpointEngineManager", "update_weights", "weight_sync"),
        ("verl.trainer.ppo.ray_trainer", "RayPPOTrainer", "_validate", "validation"),
        ("verl.trainer.ppo.v1.trainer_base", "PPOTrainer", "_validate", "validation"),
    ):
        loss = f"the first {stage} has no stage of its own"
        patches.add(module_name, follow_method(class_name, method, stage), loss)


def add_to_metrics(patches: Patches) -> None:
    """Add rlvram's own metrics. `measure` does not, as they would reach the user's tracker."""
    loss = "failed rollouts would go unseen"
    patches.require("verl.trainer.ppo.padding_utils", count_padding, loss)
    patches.require("verl.utils.tracking", add_own_metrics, loss)
