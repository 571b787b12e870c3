"""What verl and vLLM demand of a configuration's columns, whatever the overrides."""

from collections.abc import Iterator

from ..batch_rules import divisors, split_problems
from ..configuration import Configuration
from ..errors import Problem
from .keys import TOTAL_EPOCHS

VLLM_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)


def verl_problems(row: Configuration) -> Iterator[Problem]:
    place = f"configuration {row.configuration_id}"
    micro_batches = ("actor_micro_batch", "rollout_logprob_micro_batch", "ref_logprob_micro_batch")
    yield from split_problems(row, micro_batches)
    if row.gpu_count % row.rollout_tp_size:
        cause = f"rollout_tp_size {row.rollout_tp_size} does not divide {row.gpu_count} GPUs."
        yield Problem(place, cause, f"use one of {divisors(row.gpu_count)}.")
    needed = row.max_prompt_length + row.max_response_length
    if row.max_model_len < needed:
        cause = f"max_model_len {row.max_model_len} is below prompt + response length."
        yield Problem(place, cause, f"set it to {needed} or more.")
    if 0 <= row.train_max_samples < rows_needed(row):
        cause = (
            f"train_max_samples {row.train_max_samples} is too few for {row.total_training_steps} "
            f"step(s) of {row.train_batch_size} prompts in {TOTAL_EPOCHS} epochs."
        )
        yield Problem(place, cause, f"set it to {rows_needed(row)} or more, or -1.")
    if row.lora_rank > VLLM_LORA_RANKS[-1]:
        cause = f"lora_rank {row.lora_rank} is more than vLLM serves."
        yield Problem(place, cause, f"use {VLLM_LORA_RANKS[-1]} or less.")


def rows_needed(row: Configuration) -> int:
    """The fewest prompts that last for all the steps, since verl may repeat them in each epoch."""
    return -(-row.total_training_steps // TOTAL_EPOCHS) * row.train_batch_size
