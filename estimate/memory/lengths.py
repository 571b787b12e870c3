"""Real token lengths. They, and not the caps, decide the size of activations."""

import math
from dataclasses import dataclass
from statistics import NormalDist

from ...protocols.configuration import Configuration
from ...protocols.workloads import WORKLOADS
from .case import Outlook

# The lowest and highest published means. Arithmetic gets shorter answers than proofs and programs.
_ARITHMETIC_RESPONSE_TOKENS, _OTHER_RESPONSE_TOKENS = 290, 390
_WORDY_MODEL_FACTOR = 1.5
_LONGEST_MEASURED_RESPONSE_CAP = 2048
_SHORTEST_MEAN_TOKENS = 32
# Standard deviations of responses, as shares of their mean: for the estimate and the upper bound.
_RESPONSE_DEVIATION, _WIDE_RESPONSE_DEVIATION = 0.35, 0.7
_RUNAWAY_TOKEN_SHARE = 0.1  # of all response tokens, in responses that never end before the cap
_LONGEST_PROMPT_FACTOR = 3  # times the mean
_UNEVEN_OVERSHOOT = 0.2  # of a token budget that is no limit, by verl's balancing of uneven lengths


@dataclass(frozen=True)
class Lengths:
    """The mean lengths of a run's prompts and responses."""

    prompt_tokens: float
    response_tokens: float
    outlook: Outlook = Outlook.EXPECTED  # how far the fullest micro batch lies above the means


@dataclass(frozen=True)
class Batching:
    """How one pass cuts its prompts' responses into micro batches."""

    prompts: int
    micro_batch: int
    token_cap: int | None  # with dynamic batches, this takes the place of the micro batch
    sequence_parallel_size: int
    padded: bool
    pads_to_caps: bool = True  # otherwise to the longest sequence of the micro batch
    budget_is_a_limit: bool = True  # otherwise `token_cap` sets only the count of micro batches
    sorted_by_length: bool = False  # a GPU's longest sequences share a micro batch
    longest_in_middle: bool = False  # the sorted sequences go to either half in turn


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
    """For the upper bound: the means that the row gives, and the caps where nothing is known."""
    expected = expected_lengths(row)
    prompt = expected.prompt_tokens if knows_prompts(row) else row.max_prompt_length
    response = float(row.max_response_length)
    if row.mean_response_tokens is not None:
        response = expected.response_tokens
    elif knows_responses(row):  # the workload's mean is that of other models
        response = min(response, expected.response_tokens * _WORDY_MODEL_FACTOR)
    return Lengths(prompt, response, Outlook.HIGH)


def optimistic_lengths(row: Configuration) -> Lengths:
    """For the lower bound: shorter responses, and very short ones where nothing is known."""
    expected = expected_lengths(row)
    prompt, response = expected.prompt_tokens, expected.response_tokens
    if not knows_prompts(row):
        prompt = min(prompt, _SHORTEST_MEAN_TOKENS)
    if not knows_responses(row):
        response = min(response, _SHORTEST_MEAN_TOKENS)
    elif not row.force_response_length and row.mean_response_tokens is None:
        response /= _WORDY_MODEL_FACTOR
    return Lengths(prompt, response, Outlook.LOW)


def micro_batches(row: Configuration, lengths: Lengths, batching: Batching) -> tuple[float, float]:
    """The tokens on one GPU in a run's largest micro batch, and the micro batches of a pass."""
    split, budget = batching.sequence_parallel_size, batching.token_cap
    sequences = max(1, batching.prompts * row.rollout_n * split / row.gpu_count)
    size = sequences if budget else min(batching.micro_batch, sequences)
    tokens = _fullest_batch_tokens(row, lengths, batching, size) / split
    if budget:
        count = math.ceil(tokens / budget)
        size, tokens = sequences / count, _within_budget(row, tokens, budget, lengths, batching)
    if batching.padded:
        rows = size
        if budget and lengths.outlook == Outlook.HIGH:  # the shortest sequences give the most rows
            rows = min(sequences, budget * split / optimistic_lengths(row).prompt_tokens)
        elif budget and lengths.outlook == Outlook.LOW:  # and the longest the fewest
            longest = pessimistic_lengths(row)
            real_tokens = sequences * (longest.prompt_tokens + longest.response_tokens) / split
            rows = sequences / math.ceil(real_tokens / budget)
        padded_to = _fullest_batch_tokens(row, lengths, batching, 1)
        if batching.pads_to_caps:
            padded_to = row.max_prompt_length + row.max_response_length
        tokens = max(1, rows) * padded_to / split
    return tokens, sequences / size


def _fullest_batch_tokens(
    row: Configuration, lengths: Lengths, batching: Batching, size: float
) -> float:
    """The real tokens in the fullest of all a run's batches of `size` sequences."""
    prompt, mean, cap = lengths.prompt_tokens, lengths.response_tokens, row.max_response_length
    if lengths.outlook == Outlook.LOW:
        return size * (prompt + mean)
    # Batches vary more than independent draws would, because the responses to one prompt have
    # similar lengths and are batched together.
    step_sequences = row.train_batch_size * row.rollout_n
    draws = row.total_training_steps * step_sequences / size
    deviations = math.sqrt(2 * math.log(1 + draws) * min(size, row.rollout_n) / size)
    if lengths.outlook == Outlook.EXPECTED and batching.sorted_by_length:
        return size * (prompt + min(cap, mean * _longest_few_factor(row, batching, size)))
    if lengths.outlook == Outlook.EXPECTED:
        return size * (prompt + min(cap, mean * (1 + _RESPONSE_DEVIATION * deviations)))

    response, at_cap = mean * (1 + _WIDE_RESPONSE_DEVIATION * deviations), 1.0
    if batching.sorted_by_length:
        on_gpu = max(size, step_sequences * batching.sequence_parallel_size / row.gpu_count)
        # If a micro batch ends in the middle, it draws from one half only.
        is_halved = batching.longest_in_middle and on_gpu % (2 * size) == 0
        drawn_from = on_gpu / 2 if is_halved else on_gpu
        # The mean of the longest few, if lengths are exponentially distributed.
        response = max(response, mean * (1 + math.log(drawn_from / size)))
        at_cap = min(size, math.ceil(_RUNAWAY_TOKEN_SHARE * mean * drawn_from / cap))
    longest_prompt = min(row.max_prompt_length, _LONGEST_PROMPT_FACTOR * prompt)
    prompts = longest_prompt + (size - 1) * prompt
    return prompts + at_cap * cap + (size - at_cap) * min(cap, response)


def _longest_few_factor(row: Configuration, batching: Batching, size: float) -> float:
    """The mean of each GPU's `size` longest responses over that of all, in a run's worst step."""
    # Balancing deals a step's longest responses out evenly. Their lengths are taken as log-normal.
    longest = size * row.gpu_count / batching.sequence_parallel_size
    share = longest / (row.train_batch_size * row.rollout_n)
    normal, spread = NormalDist(), math.sqrt(math.log(1 + _RESPONSE_DEVIATION**2))
    in_a_step = normal.cdf(spread + normal.inv_cdf(share)) / share if share < 1 else 1
    prompts = max(1, longest / row.rollout_n)
    luck = math.sqrt(2 * math.log(row.total_training_steps) / prompts)
    return in_a_step * (1 + _RESPONSE_DEVIATION * luck)


def _within_budget(
    row: Configuration, tokens: float, budget: int, lengths: Lengths, batching: Batching
) -> float:
    """The largest micro batch that verl cuts from so many tokens on one GPU."""
    if lengths.outlook == Outlook.LOW:
        # verl makes the fewest micro batches and evens them out, so more tokens can mean less.
        return min(tokens, budget * (1 - 1 / max(2, math.ceil(tokens / budget))))
    if tokens <= budget:
        return tokens
    if lengths.outlook == Outlook.EXPECTED or batching.budget_is_a_limit:
        return budget
    # The budget sets only their count, so one of them can get a whole sequence too many.
    split = batching.sequence_parallel_size
    usual = (lengths.prompt_tokens + lengths.response_tokens) / split
    longest = (row.max_prompt_length + row.max_response_length) / split
    return min(tokens, budget + max(usual, min(longest, _UNEVEN_OVERSHOOT * budget)))
