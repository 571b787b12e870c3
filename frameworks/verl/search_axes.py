"""The values that `fit` tries for each setting, around a script's own.

The table of tunables says which values are worth a run. This module keeps those that verl accepts
for one script, and lets the log-probability micro batches follow the actor's.
"""

import math
from itertools import product
from typing import Any

from ...protocols.configuration import Configuration
from .keys import MICRO_BATCHES
from .scripts.batches import LOGPROB, REFERENCE, TOKEN_BUDGET, UPDATE, Batches, why_idle
from .tunables import TUNABLE, TUNABLES, scaled_sizes

Columns = dict[str, Any]
Axis = list[Columns]  # an entry has one value of a setting, and then the columns that follow it

UTILIZATION = "vllm_gpu_memory_utilization"
_BATCH_SIZES = (*MICRO_BATCHES, TOKEN_BUDGET)


def searched_columns(batches: Batches, on_gpus: bool) -> list[str]:
    """The settings that `fit` varies unasked, as far as they have an effect in this script."""
    searched = {each.name for each in TUNABLES if each.near_values}
    # A candidate's name lists them in this order.
    in_order = dict.fromkeys([*_BATCH_SIZES, *Configuration.model_fields])
    return [
        column
        for column in in_order
        if column in searched
        and (on_gpus or column in _BATCH_SIZES)
        and batches.settings.keys(column)
        and not why_idle(batches, column)
    ]


def speed_axis(batches: Batches, column: str) -> Axis:
    """The values to try for one setting in a search for speed, in rising order."""
    own, axis = batches.columns, [{column: value} for value in _near_values(batches, column)]
    if column == UPDATE:
        followers = [name for name in (LOGPROB, REFERENCE) if batches.is_used(name) and own[name]]
        for entry, name in product(axis, followers):
            in_proportion = own[name] * entry[UPDATE] // own[UPDATE]
            entry[name] = _micro_batch_up_to(batches, name, in_proportion)
    return axis


def maximized_axis(batches: Batches, column: str) -> Axis:
    """The values to try in a search for this column's largest value. Empty if none is usual."""
    own = batches.columns.get(column)
    if column != UTILIZATION and (type(own) is not int or own < 1 or column == "gpu_count"):
        return []
    return [{column: value} for value in _near_values(batches, column)]


def _near_values(batches: Batches, column: str) -> list[Any]:
    own, tunable = batches.columns[column], TUNABLE.get(column)
    values = ((tunable and tunable.near_values) or scaled_sizes)(own)
    if column in MICRO_BATCHES:
        values = [_micro_batch_up_to(batches, column, int(size)) for size in values]
    elif type(own) is int and column != UTILIZATION:
        least = min(own, _least_token_budget(batches)) if column == TOKEN_BUDGET else 1
        values = [max(least, round(size)) for size in values]
    return sorted({own, *values})


def _least_token_budget(batches: Batches) -> int:
    """verl refuses a budget that cannot hold the longest sequence."""
    own = batches.columns
    if not (own["max_prompt_length"] and own["max_response_length"]):
        return int(own[TOKEN_BUDGET])  # the lengths are unknown, so no smaller one is safe
    longest: int = own["max_prompt_length"] + own["max_response_length"]
    # TorchTitan does not spread the budget over its context-parallel GPUs.
    gpus: int = 1 if batches.settings.strategy == "torchtitan" else own["sequence_parallel_size"]
    return math.ceil(longest / (gpus or 1))


def _micro_batch_up_to(batches: Batches, column: str, most: int) -> int:
    """The largest size that divides a GPU's sequences. The script's own size always counts."""
    own: int = batches.columns[column]
    if most == own:
        return own
    if not (sequences := batches.sequences_on_a_gpu(column)):
        # Whatever the values that cannot be read, a GPU's sequences are a multiple of these.
        whole = (batches.prompts(column) or batches.mini_batch or 0) * (batches.responses or 1)
        sequences = own
        if whole and batches.gpus and whole % batches.gpus == 0:
            sequences = math.lcm(own, whole // batches.gpus)
    small = [n for n in range(1, min(most, math.isqrt(sequences)) + 1) if sequences % n == 0]
    divisors = (*small, *(sequences // n for n in small))
    return max((n for n in divisors if n <= most and n % batches.unit == 0), default=batches.unit)
