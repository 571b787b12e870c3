"""The changes of settings among which a remedy is looked for."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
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
    SETTINGS,
    STACK_KEYS,
)
from ...frameworks.verl.release_keys import keys_of
from ...frameworks.verl.releases import Release
from ...frameworks.verl.search_axes import UTILIZATION
from ...frameworks.verl.split_loss import UPDATE_COLUMNS, Effect
from ...frameworks.verl.stack import Critic, critic_of, token_caps
from ...frameworks.verl.stage_keys import (
    LEGACY_TRAINER,
    OLDER_WORKERS,
    V1_TRAINER,
    is_unlisted,
    stage_keys,
)
from ...frameworks.verl.tunables import TUNABLE, TUNABLES
from ...protocols.configuration import Configuration
from ...protocols.probing.stages import ACTOR_UPDATE, CRITIC_UPDATE
from ..memory.case import Case
from ..objections import fused_kernels_fail_under_fsdp2, prefill_is_too_short, sequences_on_a_gpu
from ..unmodelled import CRITIC_BATCH_OF_ALL_GPUS

_NODE_GPUS = 8
_UPDATE, _LOGPROB, _REFERENCE = MICRO_BATCHES
_BUDGET = "max_tokens_per_gpu"
# A release has each of these settings only if it has the key. FSDP2 came with its offload policy.
_LATER_KEYS = {
    name: SETTINGS["offload_policy" if name == "strategy" else name].key
    for name in ("max_model_len", "use_fused_kernels", "activation_offload", "strategy")
}
_LOGPROB_BUDGET = "log_prob_max_token_len_per_gpu"
_CRITIC_UPDATE = {"token_cap": "critic_max_tokens"}
_CRITIC_FORWARD = {"forward_token_cap": "critic_forward_max_tokens"}


@dataclass(frozen=True)
class Change:
    """New values for one setting."""

    columns: dict[str, Any] = field(default_factory=dict)
    stack: dict[str, Any] = field(default_factory=dict)
    keys: dict[str, Any] = field(default_factory=dict)  # verl's keys, if not the columns' own
    splits: str = ""  # the update whose batch it splits differently

    def applied_to(self, case: Case) -> Case:
        updates = {**self.stack, "has_trained": False}
        if case.stack.critic and "critic" in updates:
            updates["critic"] = case.stack.critic.model_copy(update=updates["critic"])
        stack = case.stack.model_copy(update=updates)
        return replace(case.with_columns(**self.columns), stack=stack)

    @property
    def by_key(self) -> dict[str, Any]:
        """With the usual keys. `overrides_of` knows which keys win in a launch."""
        return self.keys or {COLUMN_KEYS[name][0]: value for name, value in self.columns.items()}


def changed(case: Case, changes: Iterable[Change]) -> Case:
    return reduce(lambda each, change: change.applied_to(each), changes, case)


def overrides_of(case: Case, changes: Sequence[Change]) -> list[str]:
    """The changes as verl's overrides, each with the key that wins in this launch."""
    texts = {key: str(value) for change in changes for key, value in change.by_key.items()}
    after = changed(case, changes)
    row, winners = after.row, dict(case.stack.winning_keys)
    for column in MICRO_BATCHES:
        key, for_all_gpus = SETTINGS[column].key, SETTINGS[column].key_for_all_gpus
        if winners.get(column) != for_all_gpus and not case.release.has_only_global_batches:
            continue
        # This key has to grow with the GPUs, or each one's share would shrink.
        if key in texts or (row.gpu_count != case.row.gpu_count and not row.use_dynamic_bsz):
            size = getattr(row, column) // _micro_batch_unit(case)
            texts[key] = str(max(1, size) * row.gpu_count // row.sequence_parallel_size)
            winners[column] = for_all_gpus
    critic_key, critic = winners.pop("critic_micro_batch", ""), after.stack.critic
    critic_key = CRITIC_BATCH_OF_ALL_GPUS if case.release.has_only_global_batches else critic_key
    if critic_key and critic and not critic.token_cap:
        is_changed = texts.pop(f"{critic_key}_per_gpu", None)
        if is_changed or row.gpu_count != case.row.gpu_count:
            size = critic.micro_batch * row.gpu_count // critic.sequence_parallel_size
            texts[critic_key] = str(size)
    renamed = {SETTINGS[name].key: key for name, key in winners.items()}
    return [f"{renamed.get(key, key)}={text}" for key, text in texts.items()]


def _micro_batch_unit(case: Case) -> int:
    """verl 0.1 counts prompts, so its micro batches hold all the responses to each."""
    return case.row.rollout_n if case.release.has_only_global_batches else 1


def repairs(case: Case) -> list[Change]:
    """The changes without which verl may refuse the launch."""
    row, least, found = case.row, least_token_budget(case.row), list[Change]()
    stack, release = case.stack, case.release
    if case.stack.has_trained:
        return found
    for column in MICRO_BATCHES:
        size, sequences = getattr(row, column), sequences_on_a_gpu(case, column)
        if sequences % size:
            below = (each for each in range(min(size, sequences), 0, -1) if sequences % each == 0)
            found += _ladder(column, [next(below)])
    if row.use_dynamic_bsz and row.max_tokens_per_gpu < least:
        found.append(Change({_BUDGET: least}))
    for name, worker in (("logprob_token_cap", ROLLOUT), ("ref_token_cap", REF)):
        if (getattr(case.stack, name) or least) < least:
            found.append(Change({}, {name: least}, {f"{worker}.{_LOGPROB_BUDGET}": least}))
    if critic := stack.critic:
        needed = _least_critic_budget(case, critic)
        if (critic.token_cap or needed) < needed:
            found.append(_critic_change(case, _CRITIC_UPDATE | _CRITIC_FORWARD, needed))
        elif (critic.forward_token_cap or needed) < needed:
            found.append(_critic_change(case, _CRITIC_FORWARD, needed))
    if row.sequence_parallel_size > 1 and not stack.remove_padding:
        found.append(_stack_change("remove_padding", True))
    if release.refuses_graphs_with_free_cache and row.free_cache_engine and not row.enforce_eager:
        found.append(Change({"enforce_eager": True}))
    if prefill_is_too_short(case):
        found.append(_stack_change("max_num_batched_tokens", row.max_model_len))
    return found


def remedy_ladders(case: Case) -> Iterator[list[Change]]:
    """`setting_ladders`, and then the switches that older releases or the launch leave off."""
    yield from setting_ladders(case)
    row, stack = case.row, case.stack
    for name in ("remove_padding", "gradient_checkpointing"):
        if not getattr(stack, name):
            yield [_stack_change(name, True)]
        if stack.critic and not getattr(stack.critic, name):
            key = f"{CRITIC}.model.{STACK_KEYS[name].rpartition('.')[2]}"
            yield [Change({}, {"critic": {name: True}}, {key: True})]
    if not (stack.ref_offload or case.release.keeps_frozen_models_on_host):
        yield [_stack_change("ref_offload", True)]
    if not row.enforce_eager:  # some releases can free the cache only then
        yield [Change({"enforce_eager": True})]


def _stack_change(name: str, value: object) -> Change:
    return Change({}, {name: value}, {STACK_KEYS[name]: value})


def setting_ladders(case: Case) -> Iterator[list[Change]]:
    """For each tunable setting, list its changes from the smallest up, in the table's order."""
    row = case.row
    for tunable in TUNABLES:
        name, own = tunable.name, getattr(row, tunable.name, None)
        if name in _LATER_KEYS and _LATER_KEYS[name] not in keys_of(case.verl_version):
            continue
        if name == UTILIZATION:  # a remedy is the smallest change, so its steps are fine
            percents = range(round(100 * tunable.least), round(100 * tunable.most), 5)
            shares = [percent / 100 for percent in percents]
            yield _ladder(name, [s for s in reversed(shares) if s < getattr(row, name)])
            yield _ladder(name, [s for s in shares if s > getattr(row, name)])  # more KV cache
        elif name == "max_model_len":
            if row.max_model_len > (needed := row.max_prompt_length + row.max_response_length):
                yield _ladder(name, [needed])
        elif name == _BUDGET and row.use_dynamic_bsz:
            yield _ladder(name, _smaller(name, row.max_tokens_per_gpu, least_token_budget(row)))
        elif name == _LOGPROB:
            yield _logprob_ladder(case)
        elif name == "layered_summon":
            if row.lora_rank and not own:  # it needs the base weights to be in the engine
                keys = {COLUMN_KEYS[name][0]: True, f"{ROLLOUT}.load_format": "safetensors"}
                yield [Change({name: True}, {"load_format": "safetensors"}, keys)]
        elif name == "critic_micro_batch":
            yield from _critic_ladders(case)
        elif name in (_BUDGET, _REFERENCE) or (name == _UPDATE and row.use_dynamic_bsz):
            continue  # this run does not use it, or it changes with the other log-probability pass
        elif name == "strategy" and own == "fsdp" and fused_kernels_fail_under_fsdp2(case):
            yield [Change({name: "fsdp2", "use_fused_kernels": False})]
        elif name == _UPDATE:
            yield _ladder(name, _smaller_batches(case, name, row.actor_micro_batch))
        elif own is not None and not tunable.changes_training:
            yield _ladder(name, tunable.leaner_values(own))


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
    return [Change({column: value}, splits=UPDATE_COLUMNS.get(column, "")) for value in values]


def _smaller(column: str, size: int, least: int = 1) -> list[int]:
    """The table's sizes below this one, which end at `least`."""
    sizes = [each for each in TUNABLE[column].leaner_values(size) if each > least]
    return [*sizes, least] if size > least else []


def _smaller_batches(case: Case, column: str, size: int) -> list[int]:
    unit = _micro_batch_unit(case)
    return [unit * each for each in _smaller(column, size // unit)] if size >= unit else []


def _logprob_ladder(case: Case) -> list[Change]:
    """The two log-probability passes peak together, so they change together."""
    row = case.row
    _, *budgets = token_caps(row, case.stack)
    if largest := max(filter(None, budgets), default=None):
        keys = [f"{worker}.{_LOGPROB_BUDGET}" for worker in (ROLLOUT, REF)]
        names = ("logprob_token_cap", "ref_token_cap")
        return [
            Change(stack=dict.fromkeys(names, budget), keys=dict.fromkeys(keys, budget))
            for budget in _smaller(_BUDGET, largest, least_token_budget(row))
        ]
    sizes = _smaller_batches(case, _LOGPROB, max(getattr(row, _LOGPROB), getattr(row, _REFERENCE)))
    return [Change({_LOGPROB: size, _REFERENCE: size}) for size in sizes]


def _critic_ladders(case: Case) -> Iterator[list[Change]]:
    """Change a script's own critic. The one that rlvram launches follows the actor's columns."""
    if (critic := case.stack.critic) is None or case.row.algorithm != "ppo":
        return

    change = partial(_critic_change, case)
    if critic.token_cap:
        least = _least_critic_budget(case, critic)
        if runner_of(case.row, case.release) != V1_TRAINER:  # that has one budget for both passes
            budgets = _smaller(_BUDGET, critic.forward_token_cap or critic.token_cap, least)
            yield [change(_CRITIC_FORWARD, budget) for budget in budgets]
        budgets = _smaller(_BUDGET, critic.token_cap, least)
        both = _CRITIC_UPDATE | _CRITIC_FORWARD
        yield [change(both, budget, CRITIC_UPDATE) for budget in budgets]
    else:
        sizes = _smaller("critic_micro_batch", critic.micro_batch)
        yield [change({"micro_batch": "critic_micro_batch"}, size, CRITIC_UPDATE) for size in sizes]
    for name in ("optimizer_offload", "parameter_offload"):
        if not getattr(critic, name):
            yield [change({name: f"critic_{name}"}, True)]


def runner_of(row: Configuration, release: Release) -> str:
    if not release.has_engine_workers:
        return OLDER_WORKERS
    return V1_TRAINER if release.has_v1_trainer and row.verl_trainer != "legacy" else LEGACY_TRAINER


def _critic_change(case: Case, columns: dict[str, str], value: object, splits: str = "") -> Change:
    """`columns` has the column of each field of the critic that changes."""
    section, runner = case.release.critic_fsdp_section, runner_of(case.row, case.release)
    keys = [key for column in columns.values() for key in stage_keys(column, runner, section)]
    forced = {("++" if is_unlisted(key, section) else "") + key: value for key in keys}
    return Change({}, {"critic": dict.fromkeys(columns, value)}, forced, splits)


def _least_critic_budget(case: Case, critic: Critic) -> int:
    longest = case.row.max_prompt_length + case.row.max_response_length
    return math.ceil(longest / critic.sequence_parallel_size)


def split_effects(case: Case) -> dict[str, Effect]:
    """By update, why a change to its columns may change the loss."""
    actor = case.split_effect(ACTOR_UPDATE)
    critic = case.split_effect(CRITIC_UPDATE) if case.row.algorithm == "ppo" else None
    launched = critic_of(case.row, case.stack, case.release) if not case.stack.critic else None
    if launched:  # rlvram's own critic takes the actor's size, unless it has a budget and that not
        follows = case.row.use_dynamic_bsz or not launched.token_cap
        actor, critic = actor or (critic if follows else None), None
    return {stage: each for stage, each in ((ACTOR_UPDATE, actor), (CRITIC_UPDATE, critic)) if each}
