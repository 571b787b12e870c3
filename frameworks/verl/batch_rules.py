"""What verl and vLLM demand of a configuration's columns, whatever the overrides."""

from collections.abc import Iterator

from ...protocols.batch_rules import divisors, split_problems
from ...protocols.configuration import FIRST_WITH_V1, Configuration
from ...protocols.counts import counted
from ...protocols.errors import Problem
from ...protocols.reading.field_types import release_of
from .keys import TOTAL_EPOCHS

VLLM_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
MICRO_BATCHES = ("actor_micro_batch", "rollout_logprob_micro_batch", "ref_logprob_micro_batch")


def verl_problems(row: Configuration) -> Iterator[Problem]:
    place = f"configuration {row.configuration_id}"
    used = () if row.use_dynamic_bsz else MICRO_BATCHES[: 2 + row.use_kl_loss]
    yield from split_problems(row, used, row.sequence_parallel_size)
    if row.force_response_length and row.verl_version:
        yield from release_problems(row, release_of(row.verl_version))
    if row.gpu_count % row.rollout_tp_size:
        gpus = counted(row.gpu_count, "GPU")
        cause = f"rollout_tp_size {row.rollout_tp_size} does not divide {gpus}."
        yield Problem(place, cause, f"use one of {divisors(row.gpu_count)}.")
    needed = row.max_prompt_length + row.max_response_length
    if row.max_model_len < needed:
        cause = f"max_model_len {row.max_model_len} is below prompt + response length."
        yield Problem(place, cause, f"set it to {needed} or more.")
    if 0 <= row.train_max_samples < rows_needed(row):
        cause = (
            f"train_max_samples {row.train_max_samples} is too few for "
            f"{counted(row.total_training_steps, 'step')} of "
            f"{counted(row.train_batch_size, 'prompt')} in {TOTAL_EPOCHS} epochs."
        )
        yield Problem(place, cause, f"set it to {rows_needed(row)} or more, or -1.")
    if row.lora_rank > VLLM_LORA_RANKS[-1]:
        cause = f"lora_rank {row.lora_rank} is more than vLLM serves."
        yield Problem(place, cause, f"use {VLLM_LORA_RANKS[-1]} or less.")


def mini_batch_problems(row: Configuration, mini_batch_size: int | None) -> list[Problem]:
    """`verl_problems`, for a launch that may update the actor on a part of the batch at a time."""
    problems = list(verl_problems(row))
    if mini_batch_size and not problems and not row.use_dynamic_bsz:
        update = row.model_copy(update={"train_batch_size": mini_batch_size})
        problems += split_problems(update, ("actor_micro_batch",), row.sequence_parallel_size)
    return problems


def release_problems(row: Configuration, release: tuple[int, ...]) -> Iterator[Problem]:
    """The columns that this release of verl would silently ignore."""
    wanted = {
        "force_response_length": row.force_response_length,
        "verl_trainer v1": row.verl_trainer == "v1",
    }
    for name, is_wanted in wanted.items():
        if is_wanted and release < FIRST_WITH_V1:
            cause = f"has {name}, which verl before 0.9 cannot do."
            yield Problem(f"configuration {row.configuration_id}", cause, "use verl 0.9.1.")


def least_token_budget(row: Configuration) -> int:
    """verl refuses a token budget that cannot hold the longest sequence."""
    return -(-(row.max_prompt_length + row.max_response_length) // row.sequence_parallel_size)


def rows_needed(row: Configuration) -> int:
    """The fewest prompts that last for all the steps, since verl may repeat them in each epoch."""
    return -(-row.total_training_steps // TOTAL_EPOCHS) * row.train_batch_size
