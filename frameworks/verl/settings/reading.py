"""Read verl's settings as a configuration's columns and a `Stack`.

Reading refuses nothing. It reports what it could not read, and estimate/unmodelled.py decides
whether the settings can be predicted.
"""

import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from ....protocols.errors import Problem
from ....protocols.reading.field_types import parse_integer, parse_number
from ..keys import (
    ADVANTAGE,
    FIXED_OVERRIDES,
    GPUS_PER_NODE,
    MICRO_BATCHES,
    MINI_BATCH,
    MODEL,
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
from ..releases import NEWEST
from ..split_loss import loss_settings
from ..stack import Stack
from ..which_release import NOTHING_TELLS, Found, vllm_beside
from .columns import Columns
from .other_models import changes_to_launched_critic, read_critic, read_reward_model
from .other_releases import other_reading
from .values import KEY, Values, flattened, parse_count

_MEASURED_VALUES = VERL_DEFAULTS | {key: str(v).lower() for key, v in FIXED_OVERRIDES.items()}
# Nearly every whole launch sets these keys, while a change to a launch sets few of them.
_KEYS_OF_A_LAUNCH = {
    *(ADVANTAGE, "data.train_files", MINI_BATCH, ROLLOUT_NAME, GPUS_PER_NODE),
    *(KEY["train_batch_size"], KEY["max_prompt_length"]),
}
_USUAL_GPUS_PER_NODE = 8
_MANY_STEPS = 100  # without total_training_steps, verl trains for whole epochs
_ASSUMED_ADAPTER_RANK = 64
# By default each of these keys copies another. A printed config shows only the copied value, so
# the link has to be restored before an override changes the other key.
_FOLLOWERS = {
    **{SETTINGS[c].follower: KEY[c] for c in ("max_prompt_length", "max_response_length")},
    **{f"{x}.log_prob_use_dynamic_bsz": KEY["use_dynamic_bsz"] for x in (ROLLOUT, REF)},
    **{f"{x}.log_prob_max_token_len_per_gpu": KEY["max_tokens_per_gpu"] for x in (ROLLOUT, REF)},
    "critic.use_dynamic_bsz": KEY["use_dynamic_bsz"],
    "critic.forward_micro_batch_size_per_gpu": "critic.ppo_micro_batch_size_per_gpu",
    "critic.forward_max_token_len_per_gpu": "critic.ppo_max_token_len_per_gpu",
}
_TEMPERATURE = f"{ROLLOUT}.temperature"
_NOTHING_FOUND = Found()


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
    arguments: Iterable[str], stated: Mapping[str, Any] | None = None, found: Found = _NOTHING_FOUND
) -> LaunchSettings:
    """The changed columns, and the stack, of the measured launch with a few overrides added."""
    values = Values({}, _MEASURED_VALUES).overridden_by(Overrides(arguments))
    row = _changed_columns(Columns(values, stated or {}, found))
    # The stack serves rows of any kind, so the keys of LoRA and of FSDP2 are read too.
    version = {"verl_version": (stated or {}).get("verl_version")}
    columns = Columns(values, {"strategy": "fsdp2", **row, **version, "lora_rank": 1}, found)
    stack = _read_stack(
        columns,
        nodes=values.count(NODES, 1),
        mini_batch_size=values.count(MINI_BATCH) if MINI_BATCH in values else None,
        critic_changes=tuple(changes_to_launched_critic(columns).items()),
    )
    return LaunchSettings(row, stack, values)


def read_launch(
    values: Values,
    stated: Mapping[str, Any],
    found: Found = _NOTHING_FOUND,
    is_config: bool = False,
) -> LaunchSettings:
    """The columns and the stack of a user's own launch. `stated` columns win over its keys."""
    unread = values.overridden_by(Overrides([]))
    columns = Columns(values, stated, found, is_config)
    stack, readings = _read_whole_launch(columns, found), []
    for version in columns.choice.others:
        named = {**stated, "verl_version": version}
        other = Columns(unread.overridden_by(Overrides([])), named, found, is_config)
        readings.append(other_reading((columns, stack), (other, _read_whole_launch(other, found))))
    row = {name: value for name, value in columns.row.items() if value is not None}
    return LaunchSettings(row, stack.model_copy(update={"other_readings": tuple(readings)}), values)


def _read_whole_launch(columns: Columns, found: Found) -> Stack:
    values = columns.values
    if columns.choice.version is None:
        columns.choice = columns.choice._replace(version=NEWEST, why=NOTHING_TELLS)
    values.defaults = {**values.defaults, **columns.release.defaults, **_own_defaults(found)}
    if vllm := vllm_beside(found, columns.choice):
        columns.row.setdefault("vllm_version", vllm)
    _read_launch_columns(columns)
    mini_batch = values.count(MINI_BATCH, int(VERL_DEFAULTS[MINI_BATCH]))
    # The row's gpu_count may have replaced the launch's own, so the nodes are counted anew.
    per_node = re.fullmatch(r"[1-9]\d{0,8}", values.peek(GPUS_PER_NODE) or "")
    node_size = int(per_node[0]) if per_node else _USUAL_GPUS_PER_NODE
    if values.peek(NODES) == "1":
        node_size = max(node_size, _USUAL_GPUS_PER_NODE)
    has_critic = str(columns.row["algorithm"]).strip().lower() == "ppo"
    return _read_stack(
        columns,
        nodes=math.ceil(columns.count("gpu_count") / node_size),
        mini_batch_size=mini_batch if mini_batch < columns.count("train_batch_size") else None,
        critic=read_critic(columns) if has_critic else None,
    ).model_copy(update={"validation_sequences": _validation_sequences(columns)})


def read_config(
    config: Mapping[str, Any],
    stated: Mapping[str, Any] | None = None,
    arguments: Iterable[str] = (),
    found: Found = _NOTHING_FOUND,
) -> LaunchSettings:
    """Like `read_launch`, for a whole composed config, as Hydra stores it or verl prints it.

    `arguments` win over the config. The keys that the config lacks tell its release.
    """
    keys = flattened(config)
    implied = [] if USE_V1 in keys else [f"+{USE_V1}=False"]
    implied += [
        f"{key}=null"
        for key, leader in _FOLLOWERS.items()
        if key in keys and (keys[key] == keys.get(leader) or f"{leader}," in keys[key])
    ]
    values = Values(keys, VERL_DEFAULTS).overridden_by(Overrides([*implied, *arguments]))
    return read_launch(values, stated or {}, found, is_config=True)


def _own_defaults(found: Found) -> dict[str, str]:
    """The defaults of the project's own copy of verl, without its links and placeholders."""
    defaults = found.own_config.items()
    return {key: text for key, text in defaults if not re.search(r"\$\{|^~/|^\?\?\?$", text)}


def _changed_columns(columns: Columns) -> dict[str, Any]:
    """The columns that a few overrides change, apart from those that the user stated."""
    values, stated = columns.values, set(columns.row)
    if GPUS_PER_NODE in values and "gpu_count" not in stated:
        columns.row["gpu_count"] = values.count(GPUS_PER_NODE, 1) * values.count(NODES, 1)
    for column in MICRO_BATCHES:
        if column not in stated and (size := columns.micro_batch(column)):
            columns.row[column] = size
    changed = [column for column in KEY if winning_key(column, values) in values.given]
    row: dict[str, Any] = {c: columns.text(c) or None for c in changed if c not in stated}
    if ADVANTAGE in values or "critic.enable" in values:
        row["algorithm"] = _algorithm(values)
    if USE_V1 in values:
        row["verl_trainer"] = "v1" if values.flag(USE_V1) else "legacy"
    return row


def _read_launch_columns(columns: Columns) -> None:
    """All the columns of a user's own launch. A key that has no effect in it is not read."""
    values, row, release = columns.values, columns.row, columns.release
    is_length_stated = "max_model_len" in row
    if "gpu_count" not in row:
        row["gpu_count"] = values.count(GPUS_PER_NODE, 1) * values.count(NODES, 1)
    if "algorithm" not in row:
        row["algorithm"] = _algorithm(values)
    steps = values.peek(KEY["total_training_steps"]) or ""
    row.setdefault("total_training_steps", steps if steps.strip("0").isdecimal() else _MANY_STEPS)
    row.setdefault("train_max_samples", -1)
    if "verl_trainer" not in row and (USE_V1 in values or not release.has_v1_trainer):
        row["verl_trainer"] = "v1" if release.has_v1_trainer and values.flag(USE_V1) else "legacy"
    _read_lora_rank(columns)
    _read_micro_batches(columns)
    is_unused = {
        "lora_rank": "adaptation" in row,
        "layered_summon": not columns.is_lora,
        "max_tokens_per_gpu": not columns.flag("use_dynamic_bsz"),
    }
    for column in KEY:
        if not is_unused.get(column):
            columns.text(column)
    # Only vLLM insists on room in its cache for one sequence of the model's whole context.
    is_vllm = (values.peek(ROLLOUT_NAME) or "vllm").lower() == "vllm"
    if release.ignores_max_model_len and is_vllm and not is_length_stated:
        row["max_model_len"] = None
    elif not row["max_model_len"] and (release.max_model_len_follows_lengths or not is_vllm):
        row["max_model_len"] = columns.longest_sequence_tokens


def _validation_sequences(columns: Columns) -> int | None:
    """The sequences in one batch of validation. 0 if there is none, and None if it is not known."""
    values = columns.values

    def positive(key: str) -> int | None:
        with suppress(ValueError):
            return parse_count(values.peek(key) or "")
        return None

    is_periodic = values.peek("trainer.test_freq") is None or positive("trainer.test_freq")
    if not is_periodic and (values.peek("trainer.val_before_train") or "").lower() == "false":
        return 0
    batch = None if columns.release.ignores_val_batch_size else positive("data.val_batch_size")
    prompts = min(filter(None, [batch, positive("data.val_max_samples")]), default=None)
    return prompts and prompts * (positive(f"{ROLLOUT}.val_kwargs.n") or 1)


def _algorithm(values: Values) -> str:
    """For memory, every algorithm with a critic counts as PPO, and every other as GRPO."""
    if "critic.enable" in values:
        return "ppo" if values.flag("critic.enable") else "grpo"
    return "ppo" if values.text(ADVANTAGE).lower() == "gae" else "grpo"


def _read_lora_rank(columns: Columns) -> None:
    values, key = columns.values, winning_key("lora_rank", columns.values)
    if columns.row.keys() & {"lora_rank", "adaptation"}:
        if "lora_rank" not in columns.row and columns.is_lora and values.peek(key) != "0":
            columns.text("lora_rank")
        return
    columns.row["lora_rank"] = values.typed(key, parse_integer, 0)
    if columns.row["lora_rank"]:
        return
    if values.text(f"{MODEL}.lora_adapter_path"):
        columns.row["lora_rank"] = _ASSUMED_ADAPTER_RANK
        note = f"The adapter's rank is taken as {_ASSUMED_ADAPTER_RANK}; set {key} to say."
        values.notes.append(note)
    elif values.peek(f"{MODEL}.lora.rank") not in ("", "0"):
        values.notes.append(
            f"FSDP ignores {MODEL}.lora.rank, so all weights are trained; for LoRA, set {key}."
        )


def _read_micro_batches(columns: Columns) -> None:
    """A log-probability micro batch that is not set is taken to equal the one before it."""
    values, row = columns.values, columns.row
    actor, logprob, reference = MICRO_BATCHES
    is_unused = {
        actor: columns.flag("use_dynamic_bsz"),
        logprob: columns.uses_token_cap(ROLLOUT),
        reference: not columns.has_reference or columns.uses_token_cap(REF),
    }
    for column, previous in ((actor, ""), (logprob, actor), (reference, logprob)):
        if column in row:
            continue
        key = KEY[column]
        size = 1 if is_unused[column] else columns.micro_batch(column)
        if not size and previous:
            size = columns.count(previous)
            values.notes.append(f"{key} is not set, and is taken as {size}.")
        elif not size and not values.problems:  # an unknown value may be the real cause
            values.problems.append(Problem(key, "is not set.", f"add {key}=4, or another size."))
        row[column] = size or 1


def _read_stack(columns: Columns, **fields: Any) -> Stack:
    """Add the fields that are read alike for every launch. None leaves a field's default."""
    values, release = columns.values, columns.release
    key = {name: winning_key(name, values) for name in STACK_KEYS}
    chunking = [each for each in release.entropy_chunking_keys if each in values]
    key |= {
        "torch_compile": release.compile_key,
        "entropy_chunking": chunking[0] if chunking else release.entropy_chunking_keys[-1],
        "bucket_mib": release.bucket_key,
    }
    flags = ["gradient_checkpointing", "remove_padding", "use_liger", "entropy_chunking"]
    flags += ["kl_in_reward", "torch_compile", "chunked_prefill", "defer_gradient_reduction"]
    flags += ["balances_batch", "calculates_entropy", "multi_stage_wake_up"]
    is_fsdp2 = columns.text("strategy").lower() == "fsdp2"
    if is_fsdp2:
        flags.append("offload_policy")
    if is_fsdp2 or release.fsdp1_can_stay_unsharded:
        flags.append("reshard_after_forward")
    if columns.is_lora:
        flags.append("merge_adapters")
        targets = re.findall(r"""[^\s,'"\[\]]+""", values.text(key["target_modules"]))
        fields["target_modules"] = tuple(targets) or None
    if values.peek(key["ref_offload"]) is not None or columns.has_reference:
        flags.append("ref_offload")
    for name in flags:
        fields[name] = values.flag(key[name], Stack.model_fields[name].default)
    for name in ("model_dtype", "ref_dtype", "engine", "load_format"):
        fields[name] = values.text(key[name]).lower() or None
    fields |= {
        "release_choice": columns.choice,
        "graph_sizes": tuple(
            map(int, re.findall(r"\d{1,9}", values.peek(key["graph_sizes"]) or ""))
        ),
        # An unknown temperature counts as one that differs from 1, which costs more.
        "scales_logits": _TEMPERATURE in values and values[_TEMPERATURE] not in ("1", "1.0"),
        "entropy_coeff": values.typed(key["entropy_coeff"], parse_number, 0.0),
        "fsdp_size": values.size(key["fsdp_size"]) or None,
        "bucket_mib": values.count(key["bucket_mib"]) or None,
        "max_num_batched_tokens": values.count(key["max_num_batched_tokens"]) or None,
        "logprob_token_cap": _token_cap(columns, ROLLOUT),
        "ref_token_cap": _token_cap(columns, REF) if columns.has_reference else None,
        "reward_model": read_reward_model(columns),
        "loss_settings": tuple(sorted(loss_settings(values.peek).items())),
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
