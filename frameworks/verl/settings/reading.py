"""Read verl's settings as a configuration's columns and a `Stack`.

Reading refuses nothing. It reports what it could not read, and estimate/unmodelled.py decides
whether the settings can be predicted.
"""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ....protocols.reading.field_types import parse_integer
from ..keys import (
    ADVANTAGE,
    FIXED_OVERRIDES,
    GPUS_PER_NODE,
    MINI_BATCH,
    NODES,
    REF,
    ROLLOUT,
    ROLLOUT_NAME,
    SETTINGS,
    STACK_KEYS,
    USE_V1,
    VERL_DEFAULTS,
    winning_key,
)
from ..overrides import Overrides
from ..stack import Stack
from . import roles
from .columns import Columns, changed_columns, launch_columns
from .values import KEY, Values, flattened

_MEASURED_VALUES = VERL_DEFAULTS | {key: str(v).lower() for key, v in FIXED_OVERRIDES.items()}
# Nearly every whole launch sets these keys, while a change to a launch sets few of them.
_KEYS_OF_A_LAUNCH = {
    *(ADVANTAGE, "data.train_files", MINI_BATCH, ROLLOUT_NAME, GPUS_PER_NODE),
    *(KEY["train_batch_size"], KEY["max_prompt_length"]),
}
_USUAL_GPUS_PER_NODE = 8
# By default each of these keys copies another. A printed config shows only the copied value, so
# the link has to be restored before an override changes the other key.
_FOLLOWERS = {
    **{SETTINGS[c].follower: KEY[c] for c in ("max_prompt_length", "max_response_length")},
    **{f"{x}.log_prob_use_dynamic_bsz": KEY["use_dynamic_bsz"] for x in (ROLLOUT, REF)},
    **{f"{x}.log_prob_max_token_len_per_gpu": KEY["max_tokens_per_gpu"] for x in (ROLLOUT, REF)},
    "critic.use_dynamic_bsz": KEY["use_dynamic_bsz"],
    "critic.forward_micro_batch_size_per_gpu": "critic.ppo_micro_batch_size_per_gpu",
}
_TEMPERATURE = f"{ROLLOUT}.temperature"
_DEFERS_REDUCTION = STACK_KEYS["defer_gradient_reduction"]


class LaunchSettings(NamedTuple):
    """What was read. The columns are as yet unchecked."""

    columns: dict[str, Any]
    stack: Stack
    values: Values  # its `problems` name each value that is unknown or invalid


def is_whole_launch(arguments: Iterable[str]) -> bool:
    """Whether the arguments describe a whole launch, and not a few changes to the measured one."""
    keys = Overrides(arguments).keys
    return KEY["model_id"] in keys or len(keys & _KEYS_OF_A_LAUNCH) >= 4


def read_changes(
    arguments: Iterable[str], stated: Mapping[str, Any] | None = None
) -> LaunchSettings:
    """The changed columns, and the stack, of the measured launch with a few overrides added."""
    values = Values({}, _MEASURED_VALUES).overridden_by(Overrides(arguments))
    row = changed_columns(values, stated or {})
    # The stack serves rows of any kind, so the keys of LoRA and of FSDP2 are read too.
    columns = Columns(values, {"strategy": "fsdp2", **row, "lora_rank": 1})
    critic = roles.critic_changes(columns) | roles.changed_critic_batches(columns)
    stack = _read_stack(
        columns,
        nodes=values.count(NODES, 1),
        mini_batch_size=values.count(MINI_BATCH) if MINI_BATCH in values else None,
        critic_changes=tuple(critic.items()),
    )
    return LaunchSettings(row, stack, values)


def read_launch(values: Values, stated: Mapping[str, Any]) -> LaunchSettings:
    """The columns and the stack of a user's own launch. `stated` columns win over its keys."""
    columns = launch_columns(values, stated)
    mini_batch = values.count(MINI_BATCH, int(VERL_DEFAULTS[MINI_BATCH]))
    has_critic = str(columns.row["algorithm"]).strip().lower() == "ppo"
    stack = _read_stack(
        columns,
        nodes=_node_count(columns),
        mini_batch_size=mini_batch if mini_batch < columns.count("train_batch_size") else None,
        critic=roles.read_critic(columns) if has_critic else None,
    )
    row = {name: value for name, value in columns.row.items() if value is not None}
    return LaunchSettings(row, stack, values)


def read_config(
    config: Mapping[str, Any],
    stated: Mapping[str, Any] | None = None,
    arguments: Iterable[str] = (),
) -> LaunchSettings:
    """Like `read_launch`, for a whole composed config, as Hydra stores it or verl prints it.

    `arguments` win over the config. The keys that the config lacks tell its release.
    """
    keys = flattened(config)
    implied = [] if USE_V1 in keys else [f"{USE_V1}=False"]
    implied += [
        f"{key}=null"
        for key, leader in _FOLLOWERS.items()
        if key in keys and (keys[key] == keys.get(leader) or f"{leader}," in keys[key])
    ]
    if _DEFERS_REDUCTION not in keys:  # of the releases without this key, only 0.9.0 defers
        implied.append(f"{_DEFERS_REDUCTION}={USE_V1 in keys}")
    values = Values(keys, VERL_DEFAULTS).overridden_by(Overrides([*implied, *arguments]))
    return read_launch(values, stated or {})


def _node_count(columns: Columns) -> int:
    """The nodes that hold the row's gpu_count, which may have replaced the launch's own."""
    per_node = re.fullmatch(r"[1-9]\d{0,8}", columns.values.peek(GPUS_PER_NODE) or "")
    node_size = int(per_node[0]) if per_node else _USUAL_GPUS_PER_NODE
    if columns.values.peek(NODES) == "1":
        node_size = max(node_size, _USUAL_GPUS_PER_NODE)
    return math.ceil(columns.count("gpu_count") / node_size)


def _read_stack(columns: Columns, **fields: Any) -> Stack:
    """Add the fields that are read alike for every launch. None leaves a field's default."""
    values = columns.values
    key = {name: winning_key(name, values) for name in STACK_KEYS}
    flags = ["gradient_checkpointing", "remove_padding", "use_liger", "entropy_chunking"]
    flags += ["kl_in_reward", "reshard_after_forward", "torch_compile", "chunked_prefill"]
    if columns.text("strategy").lower() == "fsdp2":
        flags.append("offload_policy")
    if _DEFERS_REDUCTION in values:
        flags.append("defer_gradient_reduction")
    if columns.is_lora:
        flags.append("merge_adapters")
        targets = re.findall(r"""[^\s,'"\[\]]+""", values.text(key["target_modules"]))
        fields["target_modules"] = tuple(targets) or None
    if values.peek(key["ref_offload"]) is not None or columns.has_reference:
        flags.append("ref_offload")
    for name in flags:
        fields[name] = values.flag(key[name], Stack.model_fields[name].default)
    for name in ("model_dtype", "engine", "load_format"):
        fields[name] = values.text(key[name]).lower() or None
    fields |= {
        "has_older_keys": columns.older_key is not None,
        # An unknown temperature counts as one that differs from 1, which costs more.
        "scales_logits": _TEMPERATURE in values and values[_TEMPERATURE] not in ("1", "1.0"),
        "entropy_coeff": values.number(key["entropy_coeff"]),
        "fsdp_size": max(0, values.typed(key["fsdp_size"], parse_integer, 0)) or None,
        "bucket_mib": values.count(key["bucket_mib"]) or None,
        "max_num_batched_tokens": values.count(key["max_num_batched_tokens"]) or None,
        "logprob_token_cap": _token_cap(columns, ROLLOUT),
        "ref_token_cap": _token_cap(columns, REF) if columns.has_reference else None,
        "reward_model": roles.read_reward_model(columns),
    }
    differences, notes = (tuple(dict.fromkeys(x)) for x in (values.differences, values.notes))
    return Stack(**fields, differences=differences, notes=notes)


def _token_cap(columns: Columns, worker: str) -> int | None:
    """The most tokens in one of a worker's log-probability batches. None: as for the actor."""
    values, key = columns.values, f"{worker}.log_prob_max_token_len_per_gpu"
    actor_is_dynamic = columns.flag("use_dynamic_bsz")
    if columns.uses_token_cap(worker):
        if actor_is_dynamic:
            return values.count(key) or None
        return values.count(key) or columns.count("max_tokens_per_gpu")
    if not actor_is_dynamic:
        return None
    # This worker keeps micro batches beside the actor's dynamic ones.
    micro_batch = columns.micro_batch(f"{worker}.log_prob_micro_batch_size_per_gpu")
    return micro_batch * columns.longest_sequence_tokens or None
