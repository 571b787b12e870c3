"""The values that `fit` and `suggest` try for each setting, around a launch's own.

The table of tunables says which values are worth trying. This module keeps those that verl accepts
for one launch, and lets the log-probability micro batches follow the actor's.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...protocols.configuration import Configuration
from .batch_rules import least_token_budget
from .keys import MICRO_BATCHES
from .scripts.batches import LOGPROB, REFERENCE, TOKEN_BUDGET, UPDATE, Batches, why_idle
from .stack import Stack, token_caps
from .tunables import TUNABLE, TUNABLES

Columns = dict[str, Any]
Axis = list[Columns]  # an entry has one value of a setting, and then the columns that follow it

UTILIZATION = "vllm_gpu_memory_utilization"
_BATCH_SIZES = (*MICRO_BATCHES, TOKEN_BUDGET)
_MAXIMIZED_FACTORS = (0.25, 0.5, 1, 2, 4, 8)


@dataclass(frozen=True)
class OwnSettings:
    """A launch's own settings, with the limits that verl puts on its batch sizes."""

    columns: Mapping[str, Any]
    sequences: Mapping[str, int]  # on one GPU, for each micro batch that the launch uses
    least_token_budget: int  # verl refuses a budget that cannot hold the longest sequence
    batch_unit: int = 1  # every micro batch is a multiple of this

    @classmethod
    def of_script(cls, batches: Batches) -> "OwnSettings":
        columns = batches.columns
        sequences = {
            column: batches.sequences_on_a_gpu(column) or _fewest_sequences(batches, column)
            for column in MICRO_BATCHES
            if batches.is_used(column) and columns[column]
        }
        least_budget = columns[TOKEN_BUDGET]  # if the lengths are unknown, no smaller one is safe
        if columns["max_prompt_length"] and columns["max_response_length"]:
            longest = columns["max_prompt_length"] + columns["max_response_length"]
            # TorchTitan does not spread the budget over its context-parallel GPUs.
            is_spread = batches.settings.strategy != "torchtitan"
            gpus = columns["sequence_parallel_size"] if is_spread else 1
            least_budget = math.ceil(longest / (gpus or 1))
        return cls(columns, sequences, least_budget, batches.unit)

    @classmethod
    def of_row(cls, row: Configuration, stack: Stack) -> "OwnSettings":
        batch = row.train_batch_size
        prompts = {UPDATE: min(stack.mini_batch_size or batch, batch), LOGPROB: batch}
        if row.use_kl_loss or stack.kl_in_reward:
            prompts[REFERENCE] = batch
        token_budgets = dict(zip(MICRO_BATCHES, token_caps(row, stack), strict=True))
        replicas = max(1, row.gpu_count // row.sequence_parallel_size)
        sequences = {
            column: max(1, count * row.rollout_n // replicas)
            for column, count in prompts.items()
            if not token_budgets[column]
        }
        return cls(vars(row), sequences, least_token_budget(row))

    def speed_axis(self, column: str) -> Axis:
        """The values to try for one setting in a search for speed, in rising order."""
        axis = [{column: value} for value in self._tunable_values(column)]
        if column == UPDATE:
            return [entry | self._logprob_batches(entry[UPDATE]) for entry in axis]
        return axis

    def maximized_axis(self, column: str) -> Axis:
        """The values to try in a search for this column's largest value. Empty if none is usual."""
        own = self.columns.get(column)
        if column in (UTILIZATION, *_BATCH_SIZES):
            return [{column: value} for value in self._tunable_values(column)]
        if type(own) is not int or own < 1 or column == "gpu_count":
            return []
        values = {max(1, round(own * factor)) for factor in _MAXIMIZED_FACTORS}
        return [{column: value} for value in sorted(values)]

    def _tunable_values(self, column: str) -> list[Any]:
        own = self.columns[column]
        values = TUNABLE[column].values_around(own)
        if column in MICRO_BATCHES:
            values = [self._micro_batch_up_to(column, size) for size in values]
        elif column == TOKEN_BUDGET:
            values = [max(self.least_token_budget, budget) for budget in values]
        return sorted({own, *values})

    def _logprob_batches(self, actor_size: int) -> Columns:
        """They shrink and grow in proportion to the actor's, but do not grow beyond it."""
        sizes = {}
        for column in (LOGPROB, REFERENCE):
            if column in self.sequences:
                own = self.columns[column]
                in_proportion = own * actor_size // self.columns[UPDATE]
                most = min(in_proportion, max(own, actor_size))
                sizes[column] = self._micro_batch_up_to(column, most)
        return sizes

    def _micro_batch_up_to(self, column: str, most: int) -> int:
        """The largest size that divides a GPU's sequences. The launch's own size always counts."""
        if most == self.columns[column]:
            return most
        sequences, unit = self.sequences[column], self.batch_unit
        small = [n for n in range(1, min(most, math.isqrt(sequences)) + 1) if sequences % n == 0]
        divisors = (*small, *(sequences // n for n in small))
        return max((n for n in divisors if n <= most and n % unit == 0), default=unit)


def searched_columns(batches: Batches, on_gpus: bool) -> list[str]:
    """The settings that `fit` varies unasked, as far as they have an effect in this script."""
    searched = {each.name for each in TUNABLES if each.is_searched}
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


def _fewest_sequences(batches: Batches, column: str) -> int:
    """Whatever the values that cannot be read, a GPU's sequences are a multiple of this."""
    own: int = batches.columns[column]
    whole = (batches.prompts(column) or batches.mini_batch or 0) * (batches.responses or 1)
    if whole and batches.gpus and whole % batches.gpus == 0:
        return math.lcm(own, whole // batches.gpus)
    return own
