"""The changes that a remedy may make. They save memory, and do not change the training."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from ...frameworks.verl.batch_rules import least_token_budget
from ...frameworks.verl.keys import (
    COLUMN_KEYS,
    CRITIC,
    GPUS_PER_NODE,
    MICRO_BATCHES,
    NODES,
    REF,
    ROLLOUT,
)
from ...frameworks.verl.search_axes import UTILIZATION
from ...frameworks.verl.stack import token_caps
from ...frameworks.verl.tunables import TUNABLE, TUNABLES
from ..memory.case import Case

_NODE_GPUS = 8
_UPDATE, _LOGPROB, _REFERENCE = MICRO_BATCHES
_BUDGET = "max_tokens_per_gpu"


@dataclass(frozen=True)
class Change:
    """New values for one setting."""

    columns: dict[str, Any] = field(default_factory=dict)
    stack: dict[str, Any] = field(default_factory=dict)
    keys: dict[str, Any] = field(default_factory=dict)  # verl's keys, if not the columns' own

    def applied_to(self, case: Case) -> Case:
        updates = dict(self.stack)
        if case.stack.critic and "critic" in updates:
            updates["critic"] = case.stack.critic.model_copy(update=updates["critic"])
        stack = case.stack.model_copy(update=updates)
        return replace(case.with_columns(**self.columns), stack=stack)

    @property
    def overrides(self) -> list[str]:
        keys = self.keys or {COLUMN_KEYS[name][0]: value for name, value in self.columns.items()}
        return [f"{key}={value}" for key, value in keys.items()]


def setting_ladders(case: Case) -> Iterator[list[Change]]:
    """For each tunable setting, list its changes from the smallest up, in the table's order."""
    for tunable in TUNABLES:
        if tunable.name in _SPECIAL_LADDERS:
            yield from _SPECIAL_LADDERS[tunable.name](case)
        elif tunable.name in COLUMN_KEYS and not tunable.changes_training:
            yield _ladder(tunable.name, tunable.leaner_values(getattr(case.row, tunable.name)))


def more_gpus(case: Case) -> list[Change]:
    """Use up to eight times as many GPUs: first fill a node, and then add nodes."""
    row, changes = case.row, []
    on_a_node = row.gpu_count // case.stack.nodes
    for count in (row.gpu_count * times for times in (2, 4, 8)):
        size = on_a_node if case.stack.nodes > 1 else min(count, max(on_a_node, _NODE_GPUS))
        if count % size == 0:
            keys = {GPUS_PER_NODE: size, NODES: count // size}
            changes.append(Change({"gpu_count": count}, {"nodes": count // size}, keys))
    return changes


def _ladder(column: str, values: list[Any]) -> list[Change]:
    return [Change({column: value}) for value in values]


def _smaller(column: str, size: int, least: int = 1) -> list[int]:
    """The table's sizes below this one, which end at `least`."""
    sizes = [each for each in TUNABLE[column].leaner_values(size) if each > least]
    return [*sizes, least] if size > least else []


def _utilization_ladders(case: Case) -> Iterator[list[Change]]:
    """A remedy is the smallest change, so it takes finer steps than a search does."""
    tunable, own = TUNABLE[UTILIZATION], case.row.vllm_gpu_memory_utilization
    percents = range(round(100 * tunable.least), round(100 * tunable.most), 5)
    shares = [percent / 100 for percent in percents]
    yield _ladder(UTILIZATION, [share for share in reversed(shares) if share < own])
    yield _ladder(UTILIZATION, [share for share in shares if share > own])  # for more KV cache


def _context_ladders(case: Case) -> Iterator[list[Change]]:
    row = case.row
    if row.max_model_len > (needed := row.max_prompt_length + row.max_response_length):
        yield _ladder("max_model_len", [needed])


def _update_ladders(case: Case) -> Iterator[list[Change]]:
    row = case.row
    if row.use_dynamic_bsz:
        yield _ladder(_BUDGET, _smaller(_BUDGET, row.max_tokens_per_gpu, least_token_budget(row)))
    else:
        yield _ladder(_UPDATE, _smaller(_UPDATE, row.actor_micro_batch))


def _logprob_ladders(case: Case) -> Iterator[list[Change]]:
    """The two log-probability passes peak together, so they change together."""
    row = case.row
    _, *budgets = token_caps(row, case.stack)
    if largest := max(filter(None, budgets), default=None):
        keys = [f"{worker}.log_prob_max_token_len_per_gpu" for worker in (ROLLOUT, REF)]
        names = ("logprob_token_cap", "ref_token_cap")
        yield [
            Change(stack=dict.fromkeys(names, budget), keys=dict.fromkeys(keys, budget))
            for budget in _smaller(_BUDGET, largest, least_token_budget(row))
        ]
    else:
        sizes = _smaller(_LOGPROB, max(getattr(row, _LOGPROB), getattr(row, _REFERENCE)))
        yield [Change({_LOGPROB: size, _REFERENCE: size}) for size in sizes]


def _summon_ladders(case: Case) -> Iterator[list[Change]]:
    if case.row.lora_rank and not case.row.layered_summon:  # it needs base weights in the engine
        keys = {COLUMN_KEYS["layered_summon"][0]: True, f"{ROLLOUT}.load_format": "safetensors"}
        yield [Change({"layered_summon": True}, {"load_format": "safetensors"}, keys)]


def _critic_ladders(case: Case) -> Iterator[list[Change]]:
    """Change a script's own critic. The one that rlvram launches follows the actor's columns."""
    if (critic := case.stack.critic) is None or case.row.algorithm != "ppo":
        return

    def change(name: str, key: str, value: object) -> Change:
        return Change(stack={"critic": {name: value}}, keys={f"{CRITIC}.{key}": value})

    if critic.token_cap:
        budgets = _smaller(_BUDGET, critic.token_cap, least_token_budget(case.row))
        yield [change("token_cap", "ppo_max_token_len_per_gpu", budget) for budget in budgets]
    else:
        sizes = _smaller("critic_micro_batch", critic.micro_batch)
        yield [change("micro_batch", "ppo_micro_batch_size_per_gpu", size) for size in sizes]
    if not critic.optimizer_offload:
        yield [change("optimizer_offload", "fsdp.optimizer_offload", True)]
    if not critic.parameter_offload:
        yield [change("parameter_offload", "fsdp.param_offload", True)]


# The tunables whose changes depend on other settings. An empty entry is changed by the one above.
_SPECIAL_LADDERS: dict[str, Callable[[Case], Iterable[list[Change]]]] = {
    UTILIZATION: _utilization_ladders,
    "max_model_len": _context_ladders,
    _UPDATE: _update_ladders,
    _BUDGET: lambda _: (),
    _LOGPROB: _logprob_ladders,
    _REFERENCE: lambda _: (),
    "layered_summon": _summon_ladders,
    "critic_micro_batch": _critic_ladders,
}
