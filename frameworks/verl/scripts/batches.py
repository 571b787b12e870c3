"""How a script's batches divide among its GPUs with a row applied, and what verl refuses."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ....protocols.batch_rules import divisors
from ....protocols.configuration import Row
from ....protocols.errors import Problem
from ....protocols.probing.stages import ACTOR_UPDATE, SPLIT_COLUMNS
from ..batch_rules import Breach, release_problems, rollout_breaches
from ..keys import (
    GPUS_PER_NODE,
    IGNORED_BY_ROLLOUT,
    MICRO_BATCHES,
    MINI_BATCH,
    NODES,
    SEQUENCE_PARALLEL,
    SETTINGS,
    STACK_KEYS,
    winning_key,
)
from ..launched import with_forced_lengths
from ..overrides import Overrides
from ..releases import verl_release
from ..stage_keys import LEADERS, OLDER_WORKERS, OLDER_WORKERS_LEADERS, STAGE_COLUMNS, V1_TRAINER
from .columns import given_values, is_off, row_columns
from .settings import ScriptSettings, script_settings

if TYPE_CHECKING:
    from .reading import Script

UPDATE, LOGPROB, REFERENCE = MICRO_BATCHES
TOKEN_BUDGET = "max_tokens_per_gpu"
CRITIC_MICRO_BATCH, CRITIC_FORWARD_MICRO_BATCH = "critic_micro_batch", "critic_forward_micro_batch"
# The columns of the pass to which a micro batch or a token budget belongs.
_PASS_OF = {column: each for each in SPLIT_COLUMNS.values() for column in each[1:]}


class Batches:
    """A script's batch sizes, with some columns changed. A size that cannot be read is None."""

    def __init__(self, settings: ScriptSettings, row: Mapping[str, Any]) -> None:
        self.settings = settings
        changes = {name: value for name, value in row.items() if value is not None}
        self.columns = settings.columns | changes
        leaders = OLDER_WORKERS_LEADERS if settings.runner == OLDER_WORKERS else LEADERS
        self.leaders = {  # of the columns that copy another's value in this launch
            column: leader
            for column, leader in leaders.items()
            if column not in changes and _follows(settings, column, leader)
        }
        if settings.runner == V1_TRAINER:  # the critic's two token budgets are one key
            budgets = "critic_max_tokens", "critic_forward_max_tokens"
            for column, leader in (budgets, budgets[::-1]):
                if leader in changes and column not in changes:
                    self.leaders[column] = leader
        self.columns |= {column: self.columns[leader] for column, leader in self.leaders.items()}
        self.changes = changes
        self.all_gpus: int = row["gpu_count"]
        self.gpus: int | None = self.all_gpus  # the trainer's share of them
        if settings.other_pools:
            self.gpus = _product(settings.count(NODES), settings.count(GPUS_PER_NODE))
        self.mini_batch = row.get("train_batch_size") or settings.count(MINI_BATCH)
        self.responses: int | None = self.columns["rollout_n"]
        if settings.is_complete and not settings.keys("rollout_n"):
            self.responses = 1
        # Every micro batch is a multiple of this.
        self.unit = (self.responses or 1) if settings.release.has_only_global_batches else 1
        for column in MICRO_BATCHES:
            if not row.get(column):
                key = winning_key(column, settings.values)
                size = settings.count(key)
                if size and not key.endswith("_per_gpu"):  # it counts all the GPUs together
                    replicas = self.replicas(column)
                    size = max(1, size // replicas) * self.unit if replicas else None
                self.columns[column] = size

    def gpus_of_a_replica(self, column: str = UPDATE) -> int | None:
        """How many GPUs share each sequence, in the pass that has this micro batch."""
        settings, engine = self.settings, self.settings.engine
        if not engine.own_keys:
            return None
        shared = self.columns[SEQUENCE_PARALLEL] if settings.keys(SEQUENCE_PARALLEL) else 1
        actors, references = engine.keys(SEQUENCE_PARALLEL)[0], engine.reference_parallel
        if column == REFERENCE and settings.is_set_apart(references, actors):
            shared = settings.count(references)
        return _product(shared, *(settings.count(key, unset=1) for key in engine.model_parallel))

    def replicas(self, column: str = UPDATE) -> int | None:
        """The data-parallel size of the pass that has this micro batch."""
        shared = self.gpus_of_a_replica(column)
        return max(1, self.gpus // shared) if self.gpus and shared else None

    def prompts(self, column: str) -> int | None:
        """The prompts in one pass: a mini batch for the update, and otherwise the whole batch."""
        batch: int | None = self.columns["train_batch_size"]  # None in fully asynchronous training
        if column not in (UPDATE, CRITIC_MICRO_BATCH):
            return batch
        mini_batch = self.mini_batch
        is_apart = self.settings.is_set_apart("critic.ppo_mini_batch_size", MINI_BATCH)
        if column != UPDATE and (is_apart or "critic_mini_batch_size" in self.changes):
            mini_batch = self.columns["critic_mini_batch_size"]
        return min(mini_batch, batch or mini_batch) if mini_batch else None

    def sequences_on_a_gpu(self, column: str) -> int | None:
        sequences, replicas = _product(self.prompts(column), self.responses), self.replicas(column)
        return max(1, sequences // replicas) if sequences and replicas else None

    @property
    def has_critic(self) -> bool:
        if algorithm := self.changes.get("algorithm"):
            return bool(algorithm == "ppo")
        return bool(self.settings.has_critic)

    @property
    def may_have_critic(self) -> bool:
        is_unread = self.settings.has_critic is None and "algorithm" not in self.changes
        return self.has_critic or is_unread

    @property
    def has_reference(self) -> bool:
        settings = self.settings
        has_kl_term = self.columns["use_kl_loss"] or settings.flag(STACK_KEYS["kl_in_reward"])
        return bool(has_kl_term or settings.release.always_has_reference)

    def is_used(self, column: str) -> bool:
        """Whether the pass of this micro batch or token budget runs, and is limited by it."""
        split = _PASS_OF[column]
        if column.startswith("critic_") and not self.has_critic:
            return False
        if split.micro_batch == REFERENCE and not self.has_reference:
            return False
        return bool(self.columns[split.dynamic]) == (column == split.token_budget)

    def least_token_budget(self, column: str, response_tokens: int | None = None) -> int | None:
        """verl refuses a budget that cannot hold the longest sequence. None if that is unknown."""
        own, settings = self.columns, self.settings
        if not (own["max_prompt_length"] and own["max_response_length"]):
            return None
        gpus, references = own[SEQUENCE_PARALLEL], settings.engine.reference_parallel
        if settings.strategy == "torchtitan" or column.startswith("critic_"):
            gpus = 1  # TorchTitan does not spread a budget, and a critic has its own parallel size
        elif column == "ref_logprob_max_tokens" and settings.keys(SEQUENCE_PARALLEL):
            is_apart = settings.is_set_apart(references, settings.keys(SEQUENCE_PARALLEL)[0])
            gpus = settings.count(references) if is_apart else gpus
        longest: int = own["max_prompt_length"] + (response_tokens or own["max_response_length"])
        return math.ceil(longest / int(gpus or 1))


def _follows(settings: ScriptSettings, column: str, leader: str) -> bool:
    """Whether the script leaves the column to copy its leader, as verl's defaults have it."""
    keys, leaders = settings.keys(column), settings.keys(leader)
    # A key may name a leader in its own section by the last part alone.
    return bool(keys and leaders) and not settings.is_set_apart(
        keys[0], leaders[0].removeprefix("critic")
    )


def why_idle(batches: Batches, column: str) -> str | None:
    """Why verl ignores this column in this launch, as the end of a message. None if it does not."""
    if column.startswith("critic_") and not batches.has_critic:
        return None if batches.may_have_critic else "without a critic"
    if column in _PASS_OF and not batches.is_used(column):
        split = _PASS_OF[column]
        if split == SPLIT_COLUMNS[ACTOR_UPDATE] or column not in MICRO_BATCHES:
            reason = f"with {split.dynamic} {column == split.micro_batch}"
        else:
            reason = "with dynamic batches"
        return reason + (", or with no KL term" if split.micro_batch == REFERENCE else "")
    switch = batches.settings.engine.offloads_itself
    if column in ("parameter_offload", "optimizer_offload") and batches.settings.flag(switch):
        return f"with {switch}"
    return None


def rows_problems(
    rows: Iterable[Row], script: "Script", overrides: Sequence[str] = (), nodes: int = 1
) -> list[Problem]:
    """What verl would refuse or ignore in each row, on top of the script and the overrides."""
    settings = script_settings(script, *overrides)
    given = Overrides(overrides)
    launched = (with_forced_lengths(row, given) for row in rows)
    problems = []
    for row in launched:
        problems += row_problems(row, settings, nodes)
        for column in filter(given_values(row).__contains__, STAGE_COLUMNS):
            for key in given.keys.intersection(settings.keys(column)):
                cause = f"{key} would contradict the column {column}."
                fix = "remove the override, or the column."
                problems.append(Problem("verl_overrides", cause, fix))
    return problems


def row_problems(row: Row, settings: ScriptSettings, nodes: int) -> list[Problem]:
    """What verl would refuse or ignore in one row.

    If the script's release may lack a rule, and the script itself breaks it, the rule is ignored.
    """
    place = f"configuration {row.configuration_id}"
    problems = list(column_problems(place, given_values(row), settings))
    problems += release_problems(row, verl_release(row.verl_version))
    batches = Batches(settings, row_columns(row))
    problems += _pool_problems(place, batches, nodes)
    breaches = list(_breaches(batches))
    own = list(_breaches(Batches(settings, {"gpu_count": row.gpu_count}))) if breaches else []
    return problems + [
        Problem(place, each.cause, each.fix)
        for each in breaches
        if (each.is_sure and not settings.is_partial) or each not in own
    ]


def column_problems(
    place: str, values: Mapping[str, Any], settings: ScriptSettings
) -> Iterator[Problem]:
    """The columns that would have no effect, since nothing in this launch reads their keys."""
    for column, value in values.items():
        if settings.keys(column) or is_off(column, value):
            continue
        fix = "leave the column out."
        if column in IGNORED_BY_ROLLOUT.get(settings.rollout, ()):
            yield Problem(place, f"{column} has no effect on a {settings.rollout} rollout.", fix)
        elif keys := settings.engine.keys(column):
            yield Problem(place, f"{column} needs {keys[0]}, which the script's verl lacks.", fix)
        elif settings.strategy:
            yield Problem(place, f"{column} has no effect with {settings.strategy}.", fix)


def _pool_problems(place: str, batches: Batches, nodes: int) -> Iterator[Problem]:
    """Check that roles with their own GPUs fit the allocation. They keep the script's sizes."""
    if not (pools := batches.settings.other_pools):
        return
    roles = " and the ".join(["the trainer", *(pool.role for pool in pools)])
    needed = (batches.gpus or 0) + sum(_product(p.nodes, p.gpus_per_node) or 0 for p in pools)
    widths = [batches.settings.count(GPUS_PER_NODE), *(pool.gpus_per_node for pool in pools)]
    widest, on_a_node = max(filter(None, widths), default=0), batches.all_gpus // nodes
    fix = "ask for more GPUs, or lower their sizes in the script's arguments."
    if needed > batches.all_gpus:
        yield Problem(place, f"{roles} take {needed} GPUs, of {batches.all_gpus}.", fix)
    elif widest > on_a_node:
        yield Problem(place, f"{roles} need nodes of {widest} GPUs, not {on_a_node}.", fix)


def _breaches(batches: Batches) -> Iterator[Breach]:
    if uneven := _uneven_split(batches):
        yield uneven
    else:
        yield from _micro_batch_breaches(batches)
    yield from _stage_breaches(batches)
    settings, gpus = batches.settings, batches.gpus
    for pool in settings.other_pools:
        if pool.role == "rollout":
            gpus = _product(pool.nodes, pool.gpus_per_node)
    yield from rollout_breaches(batches.columns, gpus, is_vllm=settings.rollout == "vllm")


def _uneven_split(batches: Batches) -> Breach | None:
    gpus, shared, engine = batches.gpus, batches.gpus_of_a_replica(), batches.settings.engine
    if not (gpus and shared):
        return None
    if gpus % shared:
        cause = f"{engine.name} spreads a replica over {shared} GPUs, which does not divide {gpus}."
        return Breach(cause, f"use a multiple of {shared} GPUs, or smaller parallel sizes.")
    is_by_gpu = engine.name != "Megatron" and batches.is_used(UPDATE)
    parts = gpus if is_by_gpu else gpus // shared
    sequences = _product(batches.columns["train_batch_size"], batches.responses)
    if sequences and sequences % parts:
        whole = f"gpu_count {gpus}" if parts == gpus else f"the {parts} data-parallel replicas"
        cause = f"train_batch_size × rollout_n = {sequences} is not divisible by {whole}."
        return Breach(cause, f"make train_batch_size a multiple of {parts}.")
    return None


def _micro_batch_breaches(batches: Batches) -> Iterator[Breach]:
    settings = batches.settings
    for column in filter(batches.is_used, MICRO_BATCHES):
        size, sequences = batches.columns[column], batches.sequences_on_a_gpu(column)
        keys = SETTINGS[column].key, SETTINGS[column].key_for_all_gpus
        # Before verl 0.8, only FSDP's update needs equal micro batches.
        must_divide = settings.has_engine_workers
        if column == UPDATE:
            must_divide = must_divide or settings.engine.name == "FSDP" or None
        if not size and all(map(settings.is_null, keys)):
            fix = f"give {column}, or add {keys[0]} to the script."
            yield Breach(f"{column} is not set.", fix, bool(settings.has_engine_workers))
        elif size and size % batches.unit:
            cause = f"{column} {size} is no multiple of rollout_n, as this verl counts prompts."
            yield Breach(cause, f"use a multiple of {batches.unit}.")
        elif size and sequences and sequences % size and must_divide is not False:
            cause = f"{column} {size} does not divide the {sequences} sequences of each GPU."
            yield Breach(cause, f"use one of {divisors(sequences)}.", bool(must_divide))


def _stage_breaches(batches: Batches) -> Iterator[Breach]:
    """What verl refuses of the columns that set one stage apart. Only given ones are checked."""
    own, given, runner = batches.columns, batches.changes, batches.settings.runner
    for first, second, applies in (
        ("rollout_logprob_dynamic_bsz", "use_dynamic_bsz", runner != OLDER_WORKERS),
        ("critic_max_tokens", "critic_forward_max_tokens", runner == V1_TRAINER),
    ):
        if applies and first in given and own[second] not in (None, own[first]):
            cause = f"{first} differs from {second}, but this verl has one value for both."
            yield Breach(cause, "give both the same value.")
    for column in filter(batches.is_used, (name for name in _PASS_OF if name in STAGE_COLUMNS)):
        size, split = own[column], _PASS_OF[column]
        if column not in given and split.dynamic not in given:
            continue
        if column == split.token_budget:
            if size and size < (least := batches.least_token_budget(column) or 0):
                cause = f"{column} {size} cannot hold the longest prompt and response."
                yield Breach(cause, f"use {least} or more.", is_sure=False)
        elif not size:
            yield Breach(f"{column} is not set.", f"give {column}.", is_sure=False)
        elif runner != OLDER_WORKERS or column == CRITIC_MICRO_BATCH:
            sequences = batches.sequences_on_a_gpu(column)
            if sequences and sequences % size:
                cause = f"{column} {size} does not divide the {sequences} sequences of each GPU."
                yield Breach(cause, f"use one of {divisors(sequences)}.", is_sure=False)


def _product(*sizes: int | None) -> int | None:
    """None if any size is unknown."""
    return math.prod(size or 0 for size in sizes) or None
