"""Rules on batch shapes that trainers check only after the queue and their start-up."""

from collections.abc import Iterator

from .configuration import Configuration
from .errors import Problem

VERL_TOTAL_EPOCHS = 20
VLLM_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)


def verl_problems(row: Configuration) -> Iterator[Problem]:
    place = f"configuration {row.configuration_id}"
    micro_batches = ("actor_micro_batch", "rollout_logprob_micro_batch", "ref_logprob_micro_batch")
    yield from _split_problems(row, micro_batches)
    if row.gpu_count % row.rollout_tp_size:
        cause = f"rollout_tp_size {row.rollout_tp_size} does not divide {row.gpu_count} GPUs."
        yield Problem(place, cause, f"use one of {_divisors(row.gpu_count)}.")
    needed = row.max_prompt_length + row.max_response_length
    if row.max_model_len < needed:
        cause = f"max_model_len {row.max_model_len} is below prompt + response length."
        yield Problem(place, cause, f"set it to {needed} or more.")
    batches = -(-row.total_training_steps // VERL_TOTAL_EPOCHS)
    if 0 <= row.train_max_samples < batches * row.train_batch_size:
        cause = (
            f"train_max_samples {row.train_max_samples} is too few for {row.total_training_steps} "
            f"step(s) of {row.train_batch_size} prompts in {VERL_TOTAL_EPOCHS} epochs."
        )
        yield Problem(place, cause, f"set it to {batches * row.train_batch_size} or more, or -1.")
    if row.lora_rank > VLLM_LORA_RANKS[-1]:
        cause = f"lora_rank {row.lora_rank} is more than vLLM serves."
        yield Problem(place, cause, f"use {VLLM_LORA_RANKS[-1]} or less.")


def trl_problems(row: Configuration) -> Iterator[Problem]:
    yield from _split_problems(row, ("actor_micro_batch",))
    if row.rollout_n < 2:
        cause = "GRPO compares responses, but rollout_n is 1."
        yield Problem(f"configuration {row.configuration_id}", cause, "set it to 2 or more.")


def _split_problems(row: Configuration, micro_batches: tuple[str, ...]) -> Iterator[Problem]:
    place = f"configuration {row.configuration_id}"
    sequences = row.train_batch_size * row.rollout_n
    per_gpu, left_over = divmod(sequences, row.gpu_count)
    if left_over:
        cause = (
            f"train_batch_size × rollout_n = {sequences} is not divisible by "
            f"gpu_count {row.gpu_count}."
        )
        yield Problem(place, cause, f"make train_batch_size a multiple of {row.gpu_count}.")
        return
    for name in micro_batches:
        if per_gpu % (size := getattr(row, name)):
            cause = f"{name} {size} does not divide the {per_gpu} sequences of each GPU."
            yield Problem(place, cause, f"use one of {_divisors(per_gpu)}.")


def _divisors(number: int) -> str:
    return ", ".join(str(n) for n in range(1, min(number, 256) + 1) if number % n == 0)
