"""Real token lengths. They, and not the caps, decide the size of activations."""

import math
from dataclasses import dataclass

from ...protocols.configuration import Configuration
from ...protocols.workloads import WORKLOADS

# The lowest and highest published means. Arithmetic gets shorter answers than proofs and programs.
_ARITHMETIC_RESPONSE_TOKENS, _OTHER_RESPONSE_TOKENS = 290, 390
_WORDY_MODEL_FACTOR = 1.5
_LONGEST_MEASURED_RESPONSE_CAP = 2048
_RESPONSE_DEVIATION = 0.35  # as a share of the mean


@dataclass(frozen=True)
class Lengths:
    """The mean lengths of a run's prompts and responses."""

    prompt_tokens: float
    response_tokens: float


@dataclass(frozen=True)
class Batching:
    """How one pass cuts its prompts' responses into micro batches."""

    prompts: int
    micro_batch: int
    token_cap: int | None  # with dynamic batches, this takes the place of the micro batch
    sequence_parallel_size: int
    padded: bool


def knows_prompts(row: Configuration) -> bool:
    return row.mean_prompt_tokens is not None or row.workload_id in WORKLOADS


def knows_responses(row: Configuration) -> bool:
    # A cap above any measured one suggests a model that reasons at length, unlike those measured.
    as_measured = row.max_response_length <= _LONGEST_MEASURED_RESPONSE_CAP
    is_given = row.force_response_length or row.mean_response_tokens is not None
    return is_given or (row.workload_id in WORKLOADS and as_measured)


def expected_lengths(row: Configuration) -> Lengths:
    """Use the means that the row gives, or else its built-in workload's, or else half the caps."""
    prompt, response = row.max_prompt_length / 2, row.max_response_length / 2
    if knows_prompts(row):
        prompt = row.mean_prompt_tokens or WORKLOADS[row.workload_id].mean_prompt_tokens
    if row.force_response_length:
        response = row.max_response_length
    elif knows_responses(row):
        is_arithmetic = row.workload_id == "gsm8k"
        typical = _ARITHMETIC_RESPONSE_TOKENS if is_arithmetic else _OTHER_RESPONSE_TOKENS
        response = row.mean_response_tokens or typical
    return Lengths(min(prompt, row.max_prompt_length), min(response, row.max_response_length))


def pessimistic_lengths(row: Configuration) -> Lengths:
    """For the upper bound: longer responses, and the caps where nothing better is known."""
    expected = expected_lengths(row)
    prompt = expected.prompt_tokens if knows_prompts(row) else row.max_prompt_length
    response = float(row.max_response_length)
    if knows_responses(row):
        response = min(response, expected.response_tokens * _WORDY_MODEL_FACTOR)
    return Lengths(prompt, response)


def optimistic_lengths(row: Configuration) -> Lengths:
    """For the lower bound: shorter responses, and far less than the caps where nothing is known."""
    expected = expected_lengths(row)
    shorter = _WORDY_MODEL_FACTOR if knows_responses(row) else 8
    return Lengths(
        expected.prompt_tokens / (1 if knows_prompts(row) else 8),
        expected.response_tokens / (1 if row.force_response_length else shorter),
    )


def micro_batches(row: Configuration, lengths: Lengths, batching: Batching) -> tuple[float, float]:
    """The tokens on one GPU in a run's largest micro batch, and the micro batches of a pass."""
    split = batching.sequence_parallel_size
    sequences = max(1, batching.prompts * row.rollout_n * split / row.gpu_count)
    size = sequences if batching.token_cap else min(batching.micro_batch, sequences)
    # Estimate the longest of all the run's micro batches. They vary more than independent draws
    # would, because the responses to one prompt have similar lengths and are batched together.
    draws = row.total_training_steps * row.train_batch_size * row.rollout_n / size
    deviation = _RESPONSE_DEVIATION * math.sqrt(size * min(size, row.rollout_n))
    responses = lengths.response_tokens * (size + deviation * math.sqrt(2 * math.log(1 + draws)))
    real = size * lengths.prompt_tokens + min(responses, size * row.max_response_length)
    tokens = real / split
    if batching.token_cap:
        count = math.ceil(tokens / batching.token_cap)
        size, tokens = sequences / count, min(tokens, batching.token_cap)
    if batching.padded:
        tokens = max(1, size) * (row.max_prompt_length + row.max_response_length) / split
    return tokens, sequences / size
