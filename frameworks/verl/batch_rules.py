"""What verl and vLLM demand of a configuration's columns, whatever the overrides."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ...protocols.batch_rules import divisors, split_problems
from ...protocols.configuration import Configuration, Row
from ...protocols.counts import counted
from ...protocols.errors import Problem
from .keys import MICRO_BATCHES, TOTAL_EPOCHS
from .releases import Release, verl_release

VLLM_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)


class Breach(NamedTuple):
    """A rule that the settings break."""

    cause: str
    fix: str
    is_sure: bool = True  # False if a script's release may lack the rule


def verl_problems(row: Configuration) -> Iterator[Problem]:
    place = f"configuration {row.configuration_id}"
    used = MICRO_BATCHES if row.use_kl_loss else MICRO_BATCHES[:2]  # the last is the reference's
    yield from split_problems(row, () if row.use_dynamic_bsz else used, row.sequence_parallel_size)
    yield from release_problems(row, verl_release(row.verl_version))
    for cause, fix, _ in rollout_breaches(vars(row), row.gpu_count, is_vllm=True):
        yield Problem(place, cause, fix)
    if 0 <= row.train_max_samples < rows_needed(row):
        cause = (
            f"train_max_samples {row.train_max_samples} is too few for "
            f"{counted(row.total_training_steps, 'step')} of "
            f"{counted(row.train_batch_size, 'prompt')} in {TOTAL_EPOCHS} epochs."
        )
        yield Problem(place, cause, f"set it to {rows_needed(row)} or more, or -1.")


def rollout_breaches(
    columns: Mapping[str, Any], gpus: int | None, is_vllm: bool
) -> Iterator[Breach]:
    """What a rollout engine on that many GPUs refuses. An unknown value, None, breaks no rule."""
    if gpus and (size := columns["rollout_tp_size"]) and gpus % size:
        cause = f"rollout_tp_size {size} does not divide {counted(gpus, 'GPU')}."
        yield Breach(cause, f"use one of {divisors(gpus)}.")
    needed = (columns["max_prompt_length"] or 0) + (columns["max_response_length"] or 0)
    if (columns["max_model_len"] or needed) < needed:
        cause = f"max_model_len {columns['max_model_len']} is below prompt + response length."
        yield Breach(cause, f"set it to {needed} or more.", is_sure=False)
    if is_vllm and (columns["lora_rank"] or 0) > VLLM_LORA_RANKS[-1]:
        cause = f"lora_rank {columns['lora_rank']} is more than vLLM serves."
        yield Breach(cause, f"use {VLLM_LORA_RANKS[-1]} or less.", is_sure=False)


def mini_batch_problems(row: Configuration, mini_batch_size: int | None) -> list[Problem]:
    """`verl_problems`, for a launch that may update the actor on a part of the batch at a time."""
    problems = list(verl_problems(row))
    if mini_batch_size and not problems and not row.use_dynamic_bsz:
        update = row.model_copy(update={"train_batch_size": mini_batch_size})
        problems += split_problems(update, ("actor_micro_batch",), row.sequence_parallel_size)
    return problems


def release_problems(row: Row, release: Release) -> Iterator[Problem]:
    """Refuse the columns that this release of verl would silently ignore."""
    for name, is_ignored in (
        ("force_response_length", row.force_response_length and not release.can_force_lengths),
        ("verl_trainer v1", row.verl_trainer == "v1" and not release.has_v1_trainer),
    ):
        if is_ignored:
            cause = f"has {name}, which verl before 0.9 cannot do."
            yield Problem(f"configuration {row.configuration_id}", cause, "use verl 0.9.1.")


def least_token_budget(row: Configuration) -> int:
    """The smallest token budget that verl accepts. It must hold the longest sequence."""
    return math.ceil((row.max_prompt_length + row.max_response_length) / row.sequence_parallel_size)


def rows_needed(row: Configuration) -> int:
    """The fewest prompts that last for all the steps, since verl may repeat them in each epoch."""
    return math.ceil(row.total_training_steps / TOTAL_EPOCHS) * row.train_batch_size
