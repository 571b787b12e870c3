"""Say in plain words what a run with the worst-case batch still does not show of this job."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from rlvram_verl.probing.proof_save import model_files
from rlvram_verl.script_settings import ABSENT, MODEL, select

_ROLLOUT = "actor_rollout_ref.rollout"
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


def of_job(config: dict[str, Any], has_images: bool) -> Iterator[str]:
    """Yield what made-up tokens leave out of the job's model, data and rollout."""
    if has_images:
        yield "Images, video and audio: the worst-case batch holds only text."
    if _has_experts(config):
        yield "Skewed routing among experts: made-up tokens may spread more evenly than real ones."
    agent = select(config, f"{_ROLLOUT}.agent.default_agent_loop")
    has_turns = select(config, f"{_ROLLOUT}.multi_turn.enable") is True
    if has_turns or agent not in (ABSENT, None, "single_turn_agent"):
        yield "Longer multi-turn episodes than those of the run's steps, and what their tools use."
    if True in (select(config, f"{each}reward_model.enable") for each in ("", "reward.")):
        yield "The reward model on longer responses than those of the run's steps."
    if select(config, "distillation.enabled") is True:
        yield "The teacher model on longer responses than those of the run's steps."
    if select(config, f"{_ROLLOUT}.name") == "sglang":
        yield "Generating longer responses: SGLang's activations lie outside its share of the GPU."


def _has_experts(config: dict[str, Any]) -> bool:
    model, _ = model_files(str(select(config, MODEL)))
    sections = [model, *(each for each in model.values() if isinstance(each, dict))]
    return any(section.get(name) for section in sections for name in _EXPERT_COUNTS)
