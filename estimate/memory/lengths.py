"""Real token lengths. They, and not the caps, decide the size of activations."""

from dataclasses import dataclass

from ...protocols.configuration import Configuration
from ...protocols.workloads import WORKLOADS

TYPICAL_RESPONSE_TOKENS = 340  # the measured workloads' means ran from 290 to 390
_WORDY_MODEL_FACTOR = 1.5
_LONGEST_MEASURED_RESPONSE_CAP = 2048


@dataclass(frozen=True)
class Lengths:
    """The mean lengths of a run's prompts and responses."""

    prompt_tokens: float
    response_tokens: float


def knows_prompts(row: Configuration) -> bool:
    return row.mean_prompt_tokens is not None or row.workload_id in WORKLOADS


def knows_responses(row: Configuration) -> bool:
    """A cap above any measured one suggests a model that reasons at length."""
    as_measured = row.max_response_length <= _LONGEST_MEASURED_RESPONSE_CAP
    return row.mean_response_tokens is not None or (row.workload_id in WORKLOADS and as_measured)


def expected_lengths(row: Configuration) -> Lengths:
    """Means as given, else the built-in workload's, else half of the caps."""
    prompt, response = row.max_prompt_length / 2, row.max_response_length / 2
    if knows_prompts(row):
        prompt = row.mean_prompt_tokens or WORKLOADS[row.workload_id].mean_prompt_tokens
    if knows_responses(row):
        response = row.mean_response_tokens or TYPICAL_RESPONSE_TOKENS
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
    return Lengths(
        expected.prompt_tokens / (1 if knows_prompts(row) else 8),
        expected.response_tokens / (_WORDY_MODEL_FACTOR if knows_responses(row) else 8),
    )
