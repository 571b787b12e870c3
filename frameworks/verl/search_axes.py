"""The values that `fit` tries for each setting, around a script's own.

The table of tunables says which values are worth a run. This module keeps those that verl accepts
for one script, and lets the log-probability micro batches follow the actor's.
"""

import math
from itertools import product
from typing import Any

from ...protocols.configuration import Configuration
from ...protocols.probing.stages import SPLIT_COLUMNS
from .keys import MICRO_BATCHES
from .scripts.batches import LOGPROB, REFERENCE, TOKEN_BUDGET, UPDATE, Batches, why_idle
from .tunables import TUNABLE, TUNABLES, scaled_sizes

Columns = dict[str, Any]
Axis = list[Columns]  # an entry has one value of a setting, and then the columns that follow it

UTILIZATION = "vllm_gpu_memory_utilization"
TOKEN_BUDGETS = tuple(split.token_budget for split in SPLIT_COLUMNS.values())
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


def held_split_axes(batches: Batches, column: str) -> tuple[Axis, Axis]:
    """Replace `speed_axis` for an update whose split changes the loss.

    The first axis keeps the update's size and varies the forward-only passes, which have no loss.
    The second has the smaller sizes of the update, for when nothing else fits.
    """
    own, axis = batches.columns, speed_axis(batches, column)
    if column == TOKEN_BUDGET:
        for entry, name in product(axis, TOKEN_BUDGETS[:2]):
            if batches.is_used(name) and batches.settings.keys(name) and own[name]:
                least = min(own[name], batches.least_token_budget(name) or own[name])
                entry[name] = max(least, own[name] * entry[column] // own[column])
    held: Axis = []
    for entry in axis:
        forward = {name: size for name, size in entry.items() if name != column}
        if (kept := forward | {column: own[column]}) not in held:
            held.append(kept)
    return held, [entry for entry in axis if entry[column] < own[column]]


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
        least = 1
        if column in TOKEN_BUDGETS:  # where the lengths are unknown, no smaller one is safe
            least = min(own, batches.least_token_budget(column) or own)
        values = [max(least, round(size)) for size in values]
    return sorted({own, *values})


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
