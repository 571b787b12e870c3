"""The settings that trade speed for memory and leave the training's mathematics alone."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from ...frameworks.verl.batch_rules import least_token_budget
from ...frameworks.verl.keys import COLUMN_KEYS, CRITIC, REF, ROLLOUT
from ...frameworks.verl.stack import token_caps
from ..memory.case import Case

_NODE_GPUS = 8
_UTILIZATIONS = [percent / 100 for percent in range(10, 95, 5)]


@dataclass(frozen=True)
class Change:
    """New values for one setting."""

    columns: dict[str, Any] = field(default_factory=dict)
    stack: dict[str, Any] = field(default_factory=dict)
    keys: dict[str, Any] = field(default_factory=dict)  # verl's, where they are not the columns'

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
    """For each setting its ever larger changes. The settings that cost least speed come first."""
    row = case.row
    share = row.vllm_gpu_memory_utilization
    lower = [each for each in reversed(_UTILIZATIONS) if each < share]
    yield _values("vllm_gpu_memory_utilization", lower)
    yield _values("vllm_gpu_memory_utilization", [each for each in _UTILIZATIONS if each > share])
    if row.max_model_len > (needed := row.max_prompt_length + row.max_response_length):
        yield _values("max_model_len", [needed])
    yield from _batch_ladders(case)
    for name in ("free_cache_engine", "optimizer_offload", "parameter_offload"):
        if not getattr(row, name):
            yield _values(name, [True])
    if row.lora_rank and not row.layered_summon:  # it needs the base weights to be in the engine
        keys = {COLUMN_KEYS["layered_summon"][0]: True, f"{ROLLOUT}.load_format": "safetensors"}
        yield [Change({"layered_summon": True}, {"load_format": "safetensors"}, keys)]
    yield from _critic_ladders(case)
    yield _values("rollout_tp_size", [size for size in (2, 4, 8) if size > row.rollout_tp_size])
    for name in ("use_fused_kernels", "activation_offload"):
        if not getattr(row, name):
            yield _values(name, [True])
    if row.strategy == "fsdp":
        yield _values("strategy", ["fsdp2"])


def more_gpus(case: Case) -> list[Change]:
    """Up to eight times as many: first a full node, then more nodes."""
    row, changes = case.row, []
    on_a_node = row.gpu_count // case.stack.nodes
    for count in (row.gpu_count * times for times in (2, 4, 8)):
        size = on_a_node if case.stack.nodes > 1 else min(count, max(on_a_node, _NODE_GPUS))
        if count % size == 0:
            keys = {"trainer.n_gpus_per_node": size, "trainer.nnodes": count // size}
            changes.append(Change({"gpu_count": count}, {"nodes": count // size}, keys))
    return changes


def _values(column: str, values: list[Any]) -> list[Change]:
    return [Change({column: value}) for value in values]


def _halves(size: int, least: int = 1) -> list[int]:
    halves = [size >> times for times in range(1, size.bit_length())]
    return [half for half in halves if half > least] + [least] * (size > least)


def _batch_ladders(case: Case) -> Iterator[list[Change]]:
    row, least = case.row, least_token_budget(case.row)
    update_cap, *logprob_caps = token_caps(row, case.stack)
    if update_cap:
        yield _values("max_tokens_per_gpu", _halves(update_cap, least))
    else:
        yield _values("actor_micro_batch", _halves(row.actor_micro_batch))
    # The two log-probability passes bind together, so they change together.
    if largest := max(filter(None, logprob_caps), default=None):
        keys = [f"{worker}.log_prob_max_token_len_per_gpu" for worker in (ROLLOUT, REF)]
        names = ("logprob_token_cap", "ref_token_cap")
        yield [
            Change(stack=dict.fromkeys(names, cap), keys=dict.fromkeys(keys, cap))
            for cap in _halves(largest, least)
        ]
    else:
        names = ("rollout_logprob_micro_batch", "ref_logprob_micro_batch")
        sizes = _halves(max(getattr(row, name) for name in names))
        yield [Change(dict.fromkeys(names, size)) for size in sizes]


def _critic_ladders(case: Case) -> Iterator[list[Change]]:
    """Of a script's own critic. The one that rlvram launches follows the actor's columns."""
    if (critic := case.stack.critic) is None or case.row.algorithm != "ppo":
        return

    def change(name: str, key: str, value: object) -> Change:
        return Change(stack={"critic": {name: value}}, keys={f"{CRITIC}.{key}": value})

    if critic.token_cap:
        caps = _halves(critic.token_cap, least_token_budget(case.row))
        yield [change("token_cap", "ppo_max_token_len_per_gpu", cap) for cap in caps]
    else:
        sizes = _halves(critic.micro_batch)
        yield [change("micro_batch", "ppo_micro_batch_size_per_gpu", size) for size in sizes]
    if not critic.optimizer_offload:
        yield [change("optimizer_offload", "fsdp.optimizer_offload", True)]
    if not critic.parameter_offload:
        yield [change("parameter_offload", "fsdp.param_offload", True)]
