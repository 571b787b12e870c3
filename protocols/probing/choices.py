"""The splits and offloads that a job may be given, and the columns that spell them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

from .records import Job, Settings
from .stages import OFFLOAD_COLUMNS, SPLIT_COLUMNS

Offload = frozenset[str]  # the offload columns that are on


class Split(NamedTuple):
    """How a stage cuts its batch: by a token budget, or by a number of sequences."""

    dynamic: bool
    size: int


def size_column(stage: str, dynamic: bool) -> str:
    columns = SPLIT_COLUMNS[stage]
    return columns.token_budget if dynamic else columns.micro_batch


def split_in(stage: str, settings: Settings) -> Split:
    dynamic = bool(settings.get(SPLIT_COLUMNS[stage].dynamic))
    return Split(dynamic, int(settings.get(size_column(stage, dynamic)) or 1))


def offload_in(settings: Settings) -> Offload:
    return frozenset(column for column in OFFLOAD_COLUMNS if settings.get(column))


class Choices:
    """What may be tried on one job, given what verl requires and what the user holds or varies."""

    def __init__(self, job: Job, held: Sequence[str], values: Mapping[str, list[Any]]) -> None:
        self.job, self._held, self._values = job, set(held), values
        self._equals: dict[str, list[str]] = {}
        for group in job["same_value"]:  # groups may overlap
            joined = sorted({name for column in group for name in self.equals(column)})
            self._equals.update(dict.fromkeys(joined, joined))
        self.stages = [stage for stage in reversed(SPLIT_COLUMNS) if stage in job["stages"]]
        self.own = {stage: split_in(stage, job["own"]) for stage in self.stages}
        self.launched = {stage: split_in(stage, job["launched"]) for stage in self.stages}
        self.own_offload, self.launched_offload = map(offload_in, (job["own"], job["launched"]))
        lengths = [prompt + each for prompt, responses in job["lengths"] for each in responses]
        self.mean_tokens = max(1.0, sum(lengths) / max(1, len(lengths)))
        self._shortest_tokens = 1 + min((prompt for prompt, _ in job["lengths"]), default=1)
        self.splits = {stage: self._splits(stage) for stage in self.stages}
        self.offloads = self._offloads()

    def equals(self, column: str) -> list[str]:
        """The column and all that verl requires to have its value, in a fixed order."""
        return self._equals.get(column, [column])

    def allows(self, column: str, value: Any) -> bool:
        """Whether advice may give the column this value."""
        if value == self.job["own"].get(column):
            return True
        if value != self.job["launched"].get(column) and column not in self.job["switchable"]:
            return False
        return all(
            name not in self._held and value in self._values.get(name, [value])
            for name in self.equals(column)
        )

    def is_held(self, column: str) -> bool:
        return not self._held.isdisjoint(self.equals(column))

    def is_asked_for(self, stage: str, split: Split) -> bool:
        """Whether the user varies this split's size, or the switch that leads to it."""
        is_switched = split.dynamic != self.own[stage].dynamic
        if is_switched and SPLIT_COLUMNS[stage].dynamic in self._values:
            return True
        return size_column(stage, split.dynamic) in self._values

    def tokens(self, stage: str, split: Split, response_tokens: int | None = None) -> int:
        """The tokens of the fullest micro batch, which is what a stage's peak grows with."""
        job = self.job
        longest = job["max_prompt_tokens"] + (response_tokens or job["max_response_tokens"])
        if not split.dynamic:
            return split.size * longest
        tokens = split.size * job["budget_gpus"].get(stage, 1)
        if stage in job.get("padded_stages", ()):
            # As in the worst-case batch: one long row, and many short ones that are padded to it.
            tokens, shortest = max(tokens, longest), self._shortest_tokens
            long_row = min(longest, (tokens + shortest) / 2)
            rows = long_row * (shortest + tokens - long_row) / (shortest * longest)
            tokens = longest * math.ceil(rows)
        return min(tokens, job["divisible_sequences"][stage] * longest)

    def least_budget(self, stage: str, response_tokens: int | None = None) -> int:
        """The smallest token budget that holds one sequence."""
        longest = self.tokens(stage, Split(False, 1), response_tokens)
        return -(-longest // self.job["budget_gpus"].get(stage, 1))

    def holds_a_sequence(
        self, stage: str, split: Split, response_tokens: int | None = None
    ) -> bool:
        """Whether the longest sequence has room. verl stops at one that passes a token budget."""
        return not split.dynamic or split.size >= self.least_budget(stage, response_tokens)

    def columns(self, stage: str, split: Split) -> Settings:
        """The columns that give a stage this split, with those that must equal them."""
        flags = self.equals(SPLIT_COLUMNS[stage].dynamic)
        sizes = self.equals(size_column(stage, split.dynamic))
        return {**dict.fromkeys(flags, split.dynamic), **dict.fromkeys(sizes, split.size)}

    def probe_settings(self, stage: str, split: Split | None, offload: Offload) -> Settings | None:
        """The settings of a probe, or None if they would take another start-up."""
        wanted = self.columns(stage, split) if split else {}
        wanted.update({name: name in offload for name in OFFLOAD_COLUMNS})
        switchable = self.job["switchable"]
        settings = {name: value for name, value in wanted.items() if name in switchable}
        reached = {**self.job["launched"], **settings}
        if offload_in(reached) != offload or (split and split_in(stage, reached) != split):
            return None
        return settings

    def changes(self, splits: Mapping[str, Split], offload: Offload, more: Settings) -> Settings:
        """The columns that differ from the script's, with the followers that must not move."""
        own, wanted = self.job["own"], dict(more)
        for stage, split in splits.items():
            if split != self.own[stage]:
                wanted.update(self.columns(stage, split))
        for name in OFFLOAD_COLUMNS:
            if (name in offload) != (name in self.own_offload):
                wanted[name] = name in offload
        changes = {name: value for name, value in wanted.items() if value != own.get(name)}
        for leader in list(changes):
            for follower in self.job["followers"].get(leader, ()):
                if own.get(follower) is not None:
                    changes.setdefault(follower, own[follower])
        return dict(sorted(changes.items()))

    def _splits(self, stage: str) -> list[Split]:
        own, flag = self.own[stage], SPLIT_COLUMNS[stage].dynamic
        found = {own}
        for dynamic in (own.dynamic, not own.dynamic):
            if dynamic != own.dynamic and not (
                self.allows(flag, dynamic) and self._may_switch(stage)
            ):
                continue
            column = size_column(stage, dynamic)
            sizes = self._values.get(column) or self._ladder(stage, dynamic)
            if column in self._held:
                sizes = [self.job["own"].get(column) or 0]
            for size in map(int, sizes):
                if self.allows(column, size) and self._is_valid(stage, Split(dynamic, size)):
                    found.add(Split(dynamic, size))
        return sorted(found)

    def _may_switch(self, stage: str) -> bool:
        """The other kind of batch would make a size that the user holds or varies count no more."""
        dynamic = self.own[stage].dynamic
        asked = (SPLIT_COLUMNS[stage].dynamic, size_column(stage, not dynamic))
        if any(name in self._values for name in asked):
            return True
        return not any(
            name in self._held or name in self._values
            for name in self.equals(size_column(stage, dynamic))
        )

    def _is_valid(self, stage: str, split: Split) -> bool:
        if split.dynamic:
            return self.holds_a_sequence(stage, split)
        if split.size < 1 or split.size % self.job["micro_batch_unit"]:
            return False
        return self.job["divisible_sequences"][stage] % split.size == 0

    def _ladder(self, stage: str, dynamic: bool) -> list[int]:
        """Sizes about a doubling apart, up to the one that holds a whole batch."""
        sequences, own = self.job["divisible_sequences"][stage], self.own[stage]
        if not dynamic:
            sizes: list[int] = []
            for size in range(1, sequences + 1):
                is_a_step = not sizes or size >= 1.5 * sizes[-1]
                if is_a_step and self._is_valid(stage, Split(False, size)):
                    sizes.append(size)
            return sizes
        sizes = [self.least_budget(stage)]
        whole = sequences * self.mean_tokens / self.job["budget_gpus"].get(stage, 1)
        while sizes[-1] < whole or (own.dynamic and 2 * sizes[-1] < own.size):
            sizes.append(2 * sizes[-1])
        return sizes

    def _offloads(self) -> list[Offload]:
        """Every allowed set of offloads, the leanest last."""
        names = [name for name in OFFLOAD_COLUMNS if self.job["own"].get(name) is not None]
        sets = (frozenset(on) for n in range(len(names) + 1) for on in combinations(names, n))
        return [on for on in sets if all(self.allows(name, name in on) for name in names)]
