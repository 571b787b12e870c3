"""From verl's settings to what a prediction needs: a configuration's columns, and the stack."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from ...protocols.errors import refuse
from ...protocols.reading.field_types import parse_integer
from .keys import ACTOR, FIXED_OVERRIDES, REF, ROLLOUT, STACK_KEYS, USE_V1, VERL_DEFAULTS, VLLM
from .overrides import Overrides
from .settings import roles
from .settings.columns import KEY, Columns, changed_columns, launch_columns
from .settings.unmodelled import check_unmodelled
from .settings.values import Values, from_config, from_overrides, misspellings
from .stack import Stack

Reading = tuple[dict[str, Any], Stack]  # the columns are as yet unchecked

MINI_BATCH, DEFAULT_MINI_BATCH = f"{ACTOR}.ppo_mini_batch_size", 256
_MEASURED = VERL_DEFAULTS | {key: str(value).lower() for key, value in FIXED_OVERRIDES.items()}
_KNOWN_KEYS = (*KEY.values(), *VERL_DEFAULTS, MINI_BATCH)
# Nearly every launch sets these, while a change to one sets few of them.
_OF_A_LAUNCH = {
    *("algorithm.adv_estimator", "data.train_files", MINI_BATCH, STACK_KEYS["engine"]),
    *(KEY[column] for column in ("train_batch_size", "max_prompt_length", "gpu_count")),
}
_USUAL_NODE_GPUS = 8
# By default these follow another key. A printed config has lost that, so a change would miss them.
_FOLLOWERS = {
    f"{ROLLOUT}.response_length": KEY["max_response_length"],
    **{f"{x}.log_prob_use_dynamic_bsz": KEY["use_dynamic_bsz"] for x in (ROLLOUT, REF)},
    **{f"{x}.log_prob_max_token_len_per_gpu": KEY["max_tokens_per_gpu"] for x in (ROLLOUT, REF)},
    "critic.use_dynamic_bsz": KEY["use_dynamic_bsz"],
    "critic.forward_micro_batch_size_per_gpu": "critic.ppo_micro_batch_size_per_gpu",
}
_TEMPERATURE = f"{ROLLOUT}.temperature"
_DEFERS = STACK_KEYS["defer_gradient_reduction"]


def is_whole_launch(arguments: Iterable[str]) -> bool:
    keys = Overrides(arguments).keys
    return KEY["model_id"] in keys or len(keys & _OF_A_LAUNCH) >= 4


def read_changes(arguments: Iterable[str], given: Mapping[str, Any] | None = None) -> Reading:
    """The changed columns and the stack of the measured launch with a few overrides added."""
    values = _values(list(arguments), _MEASURED)
    row = changed_columns(values, given or {})
    columns = Columns(values, {"lora_rank": 1, "strategy": "fsdp2"})  # rows may be either
    columns.row |= {name: value for name, value in row.items() if name != "lora_rank"}
    critic = roles.critic_changes(columns) | roles.changed_critic_batches(columns)
    return row, _stack(
        columns,
        nodes=values.count(STACK_KEYS["nodes"], 1),
        mini_batch_size=values.count(MINI_BATCH) if values.has(MINI_BATCH) else None,
        critic_changes=tuple(critic.items()),
    )


def read_launch(
    arguments: Iterable[str], given: Mapping[str, Any], config: Mapping[str, Any] | None = None
) -> Reading:
    """The columns of a user's own launch, where `given` has none, and its stack.

    `config` holds nested settings that lie between verl's defaults and the arguments.
    """
    values = _values(list(arguments), VERL_DEFAULTS, from_config(config or {}))
    columns = launch_columns(values, given)
    mini_batch = values.count(MINI_BATCH, DEFAULT_MINI_BATCH)
    has_critic = str(columns.row["algorithm"]).strip().lower() == "ppo"
    stack = _stack(
        columns,
        nodes=_nodes(columns),
        mini_batch_size=mini_batch if mini_batch < columns.count("train_batch_size") else None,
        critic=roles.read_critic(columns) if has_critic else None,
    )
    return {name: value for name, value in columns.row.items() if value is not None}, stack


def read_config(
    config: Mapping[str, Any],
    given: Mapping[str, Any] | None = None,
    arguments: Iterable[str] = (),
) -> Reading:
    """The columns and the stack of a whole composed config, as Hydra stores it or verl prints it.

    `given` columns and `arguments` win over it. The keys that it lacks tell its release.
    """
    keys = from_config(config)
    implied = [] if USE_V1 in keys else [f"{USE_V1}=False"]
    implied += [
        f"{key}=null"
        for key, leader in _FOLLOWERS.items()
        if key in keys and (keys[key] == keys.get(leader) or f"{leader}," in keys[key])
    ]
    if _DEFERS not in keys:  # of the releases without this key, only 0.9.0 defers
        implied.append(f"{_DEFERS}={USE_V1 in keys}")
    return read_launch([*implied, *arguments], given or {}, config)


def _values(
    arguments: list[str], defaults: Mapping[str, str], below: Mapping[str, str] | None = None
) -> Values:
    above = from_overrides(arguments)
    kept = {key: text for key, text in (below or {}).items() if key not in above}
    values = Values(kept | above, defaults)
    check_unmodelled(values)
    values.problems += misspellings(arguments, _KNOWN_KEYS)
    return values


def _nodes(columns: Columns) -> int:
    """As many as the launch has, unless its number of GPUs was replaced."""
    nodes, per_node = (columns.values.peek(key) for key in (STACK_KEYS["nodes"], KEY["gpu_count"]))
    known = per_node and re.fullmatch(r"[1-9]\d{0,8}", per_node)
    size = int(known[0]) if known else _USUAL_NODE_GPUS
    if nodes == "1":
        size = max(size, _USUAL_NODE_GPUS)
    return math.ceil(columns.count("gpu_count") / size)


def _stack(columns: Columns, **fields: Any) -> Stack:
    values, key = columns.values, STACK_KEYS
    flags = ["gradient_checkpointing", "remove_padding", "use_liger", "entropy_chunking"]
    flags += ["kl_in_reward", "reshard_after_forward", "torch_compile"]
    if columns.text("strategy").lower() == "fsdp2":
        flags.append("offload_policy")
    if values.has(_DEFERS):
        flags.append("defer_gradient_reduction")
    if columns.is_lora:
        flags.append("merge_adapters")
        targets = re.findall(r"""[^\s,'"\[\]]+""", values.text(key["target_modules"]))
        fields["target_modules"] = tuple(targets) or None
    if values.peek(key["ref_offload"]) is not None or columns.has_reference:
        flags.append("ref_offload")
    fields |= {name: values.flag(key[name], Stack.model_fields[name].default) for name in flags}
    fields |= {name: values.text(key[name]).lower() or None for name in ("model_dtype", "engine")}
    fields |= {
        "has_older_keys": columns.older_key is not None,
        # An unknown temperature counts as one that differs from 1, which costs more.
        "scales_logits": values.has(_TEMPERATURE) and values.peek(_TEMPERATURE) not in ("1", "1.0"),
        "entropy_coeff": values.number(key["entropy_coeff"]),
        "fsdp_size": max(0, values.typed(key["fsdp_size"], parse_integer, 0)) or None,
        "load_format": values.text(key["load_format"]).lower() or None,
        "bucket_mib": values.count(key["bucket_mib"]) or None,
        "max_num_batched_tokens": values.count(_vllms(values, "max_num_batched_tokens")) or None,
        "chunked_prefill": values.flag(_vllms(values, "enable_chunked_prefill"), True),
        "logprob_token_cap": _token_cap(columns, ROLLOUT),
        "ref_token_cap": _token_cap(columns, REF) if columns.has_reference else None,
        "reward_model": roles.read_reward_model(columns),
    }
    refuse(values.problems)
    differences, notes = (tuple(dict.fromkeys(x)) for x in (values.differences, values.notes))
    return Stack(**fields, differences=differences, notes=notes)  # None leaves the default


def _vllms(values: Values, name: str) -> str:
    """vLLM's own argument wins over verl's key."""
    return f"{VLLM}.{name}" if values.has(f"{VLLM}.{name}") else f"{ROLLOUT}.{name}"


def _token_cap(columns: Columns, worker: str) -> int | None:
    """None where the log-probabilities are batched as the actor's update is."""
    values, key = columns.values, f"{worker}.log_prob_max_token_len_per_gpu"
    is_dynamic = columns.flag("use_dynamic_bsz")
    if columns.uses_token_cap(worker):
        if is_dynamic:
            return values.count(key) or None
        return values.count(key) or columns.count("max_tokens_per_gpu")
    if not is_dynamic:
        return None
    # Micro batches beside the actor's dynamic ones: no more tokens than these can come at once.
    longest = columns.count("max_prompt_length") + columns.count("max_response_length")
    return columns.micro_batch(f"{worker}.log_prob_micro_batch_size_per_gpu") * longest or None
