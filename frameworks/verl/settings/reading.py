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
from ....protocols.reading.field_types import parse_flag, parse_integer, parse_number, release_of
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
from ..releases import KEYS_BEFORE_0_8, Release, verl_release
from ..split_loss import loss_settings
from ..stack import CRITIC_TOKEN_CAP, Critic, RewardModel, Stack, element_bytes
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
_DEFERS_REDUCTION = STACK_KEYS["defer_gradient_reduction"]
_CRITIC_CAP, _V1_CRITIC_CAP = (f"critic.ppo_{x}max_token_len_per_gpu" for x in ("", "infer_"))
_CRITIC_BATCH = "critic.ppo_micro_batch_size_per_gpu"


class LaunchSettings(NamedTuple):
    """What was read. The columns are as yet unchecked."""

    columns: dict[str, Any]
    stack: Stack
    values: Values  # its `problems` name each value that is unknown or invalid


class Columns:
    """Reads each column into `row` when it is first needed. `stated` columns win over the keys."""

    def __init__(self, values: Values, stated: Mapping[str, Any]) -> None:
        self.values, self.row = values, dict(stated)

    def text(self, column: str) -> str:
        if column not in self.row:
            self.row[column] = self.values.text(winning_key(column, self.values)) or None
        return "" if self.row[column] is None else str(self.row[column])

    def count(self, column: str, fallback: int = 1) -> int:
        with suppress(ValueError):  # Configuration reports a bad value later
            return parse_count(self.text(column))
        return fallback

    def flag(self, column: str) -> bool:
        with suppress(ValueError):
            return parse_flag(self.text(column))
        return False

    @property
    def longest_sequence_tokens(self) -> int:
        return self.count("max_prompt_length") + self.count("max_response_length")

    @property
    def is_lora(self) -> bool:
        if "adaptation" in self.row and "lora_rank" not in self.row:
            return str(self.row["adaptation"]).strip().lower() == "lora"
        return self.count("lora_rank", 0) > 0

    @property
    def release(self) -> Release:
        return verl_release(str(self.row.get("verl_version")), self.older_key is not None)

    @property
    def older_key(self) -> str | None:
        """One of the launch's keys that only releases before 0.8 accept, if it has any."""
        older = [key for key in self.values.given if key.startswith(KEYS_BEFORE_0_8)]
        if self.values.peek(KEY["use_dynamic_bsz"]) in ("False", "false"):
            older += [SETTINGS[column].key_for_all_gpus for column in MICRO_BATCHES[:2]]
        return next((key for key in older if key in self.values), None)

    def micro_batch(self, name: str) -> int:
        """The sequences on each GPU, for a column or a per-GPU key. 0 if it is not set."""
        key = winning_key(name, self.values)
        size = self.values.count(key)
        if key.endswith("_per_gpu") or not size:
            return size
        if "gpu_count" not in self.row:
            fix = f"give --gpus, or use {key}_per_gpu."
            self.values.problems.append(Problem(key, "counts the sequences of all GPUs.", fix))
            return size
        replicas = max(1, self.count("gpu_count") // self.count("sequence_parallel_size"))
        return max(1, size // replicas)

    def uses_token_cap(self, worker: str) -> bool:
        """Whether `worker`, ROLLOUT or REF, computes log-probabilities in dynamic batches."""
        return self.values.flag(f"{worker}.log_prob_use_dynamic_bsz", self.flag("use_dynamic_bsz"))

    @property
    def has_reference(self) -> bool:
        return self.flag("use_kl_loss") or self.values.flag(STACK_KEYS["kl_in_reward"])


def is_whole_launch(arguments: Iterable[str]) -> bool:
    """Whether the arguments describe a whole launch, and not a few changes to the measured one."""
    keys = Overrides(arguments).keys
    return KEY["model_id"] in keys or len(keys & _KEYS_OF_A_LAUNCH) >= 4


def read_changes(
    arguments: Iterable[str], stated: Mapping[str, Any] | None = None
) -> LaunchSettings:
    """The changed columns, and the stack, of the measured launch with a few overrides added."""
    values = Values({}, _MEASURED_VALUES).overridden_by(Overrides(arguments))
    row = _changed_columns(values, stated or {})
    # The stack serves rows of any kind, so the keys of LoRA and of FSDP2 are read too.
    columns = Columns(values, {"strategy": "fsdp2", **row, "lora_rank": 1})
    sizes = dict.fromkeys(
        ("micro_batch", "forward_micro_batch"), columns.micro_batch(_CRITIC_BATCH)
    )
    sizes["token_cap"] = max(values.count(_CRITIC_CAP), values.count(_V1_CRITIC_CAP))
    critic = _critic_changes(columns) | {name: size for name, size in sizes.items() if size}
    stack = _read_stack(
        columns,
        nodes=values.count(NODES, 1),
        mini_batch_size=values.count(MINI_BATCH) if MINI_BATCH in values else None,
        critic_changes=tuple(critic.items()),
    )
    return LaunchSettings(row, stack, values)


def read_launch(values: Values, stated: Mapping[str, Any]) -> LaunchSettings:
    """The columns and the stack of a user's own launch. `stated` columns win over its keys."""
    columns = _launch_columns(values, stated)
    mini_batch = values.count(MINI_BATCH, int(VERL_DEFAULTS[MINI_BATCH]))
    # The row's gpu_count may have replaced the launch's own, so the nodes are counted anew.
    per_node = re.fullmatch(r"[1-9]\d{0,8}", values.peek(GPUS_PER_NODE) or "")
    node_size = int(per_node[0]) if per_node else _USUAL_GPUS_PER_NODE
    if values.peek(NODES) == "1":
        node_size = max(node_size, _USUAL_GPUS_PER_NODE)
    has_critic = str(columns.row["algorithm"]).strip().lower() == "ppo"
    stack = _read_stack(
        columns,
        nodes=math.ceil(columns.count("gpu_count") / node_size),
        mini_batch_size=mini_batch if mini_batch < columns.count("train_batch_size") else None,
        critic=_read_critic(columns) if has_critic else None,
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


def _changed_columns(values: Values, stated: Mapping[str, Any]) -> dict[str, Any]:
    """The columns that a few overrides change, apart from those that are `stated`."""
    columns = Columns(values, stated)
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


def _launch_columns(values: Values, stated: Mapping[str, Any]) -> Columns:
    """All the columns of a user's own launch. A key that has no effect in it is not read."""
    columns = Columns(values, stated)
    row, release = columns.row, columns.release
    values.defaults = {**values.defaults, **release.defaults}
    if "gpu_count" not in row:
        row["gpu_count"] = values.count(GPUS_PER_NODE, 1) * values.count(NODES, 1)
    if "algorithm" not in row:
        row["algorithm"] = _algorithm(values)
    steps = values.peek(KEY["total_training_steps"]) or ""
    row.setdefault("total_training_steps", steps if steps.strip("0").isdecimal() else _MANY_STEPS)
    row.setdefault("train_max_samples", -1)
    if not release_of(str(row.get("verl_version"))) and (key := columns.older_key):
        values.notes.append(f"{key} belongs to verl before 0.8, so such a release is assumed.")
        values.differences.append("verl before 0.8")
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
    if release.max_model_len_follows_lengths and not row["max_model_len"]:
        row["max_model_len"] = columns.longest_sequence_tokens
    return columns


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
        "entropy_coeff": values.typed(key["entropy_coeff"], parse_number, 0.0),
        "fsdp_size": values.size(key["fsdp_size"]) or None,
        "bucket_mib": values.count(key["bucket_mib"]) or None,
        "max_num_batched_tokens": values.count(key["max_num_batched_tokens"]) or None,
        "logprob_token_cap": _token_cap(columns, ROLLOUT),
        "ref_token_cap": _token_cap(columns, REF) if columns.has_reference else None,
        "reward_model": _read_reward_model(columns),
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


def _critic_changes(columns: Columns) -> dict[str, Any]:
    """The fields of `Critic` whose keys are set, apart from its batch sizes."""
    values = columns.values

    def fsdp(leaf: str) -> str:
        """Releases keep FSDP's keys in different sections. The key that was set last wins."""
        keys = f"critic.fsdp.{leaf}", f"critic.model.fsdp_config.{leaf}"
        return next((k for k in reversed(values.given) if k in keys and k in values), keys[0])

    parallel = f"{columns.release.critic_parallel_section}.ulysses_sequence_parallel_size"
    readers: dict[str, tuple[str, Any]] = {
        "model_id": ("critic.model.path", lambda key: _other_model(values, key, "critic")),
        "lora_rank": ("critic.model.lora_rank", values.size),
        "parameter_offload": (fsdp("param_offload"), values.flag),
        "optimizer_offload": (fsdp("optimizer_offload"), values.flag),
        "gradient_checkpointing": ("critic.model.enable_gradient_checkpointing", values.flag),
        "sequence_parallel_size": (parallel, lambda key: values.count(key, 1)),
        "fsdp_size": (fsdp("fsdp_size"), lambda key: values.size(key) or -1),
        "element_bytes": (fsdp("model_dtype"), lambda key: element_bytes(values.text(key))),
    }
    return {name: read(key) for name, (key, read) in readers.items() if key in values}


def _read_critic(columns: Columns) -> Critic:
    values = columns.values
    if "critic.model.path" not in values:
        values.notes.append("critic.model.path is not set, so the critic is the actor's model.")
    if values.peek("critic.model.use_remove_padding") in ("False", "false"):
        values.differences.append("a critic that keeps its padding")
    micro_batch = forward = 1
    cap: int | None = None
    forward_cap: int | None = None
    if columns.release.has_engine_workers and not values.flag("critic.fsdp.use_dynamic_bsz", True):
        micro_batch = values.count("critic.fsdp.micro_batch_size_per_gpu", 1)
        forward = values.count("critic.fsdp.infer_micro_batch_size_per_gpu", 1)
    elif columns.release.has_engine_workers:
        forward_cap = values.count(_V1_CRITIC_CAP, CRITIC_TOKEN_CAP)
        is_legacy = str(columns.row.get("verl_trainer")).lower() == "legacy"
        cap = values.count(_CRITIC_CAP if is_legacy else _V1_CRITIC_CAP, CRITIC_TOKEN_CAP)
        values.notes.append(
            f"From verl 0.8, the critic takes up to {cap:,} tokens at once, whatever its "
            "micro batch."
        )
    elif values.flag("critic.use_dynamic_bsz", columns.flag("use_dynamic_bsz")):
        cap = values.count(_CRITIC_CAP, CRITIC_TOKEN_CAP)
        forward_cap = values.count("critic.forward_max_token_len_per_gpu", cap)
    else:
        if not (micro_batch := columns.micro_batch(_CRITIC_BATCH)):
            micro_batch = columns.count("actor_micro_batch")
            values.notes.append(f"{_CRITIC_BATCH} is not set, and is taken as {micro_batch}.")
        forward = columns.micro_batch("critic.forward_micro_batch_size_per_gpu") or micro_batch
    changes = _critic_changes(columns)
    if forward_cap != cap:
        changes["forward_token_cap"] = forward_cap
    return Critic(micro_batch=micro_batch, forward_micro_batch=forward, token_cap=cap, **changes)


def _read_reward_model(columns: Columns) -> RewardModel | None:
    values = columns.values

    def key(leaf: str, older_leaf: str = "") -> str:
        """The key that wins: verl copies the older key's value over the newer one's."""
        older = f"reward_model.{older_leaf or leaf}"
        return older if older in values else f"reward.reward_model.{leaf}"

    if not values.flag(key("enable")):
        return None
    if values.flag(key("enable_resource_pool")):
        values.notes.append("The reward model has GPUs of its own, which are not predicted.")
        return RewardModel(own_gpus=True)
    path = key("model_path", "model.path")
    model_id = _other_model(values, path, "reward model")
    if path not in values:
        values.notes.append(f"{path} is not set, so the reward model is the actor's model.")
    in_engine = key("rollout.name") in values or "reward.reward_model.enable" in values
    if not values.flag("reward_model.use_reward_loop", in_engine):
        size = columns.micro_batch("reward_model.micro_batch_size_per_gpu")
        if values.flag("reward_model.use_dynamic_bsz", not size):
            cap = values.count("reward_model.forward_max_token_len_per_gpu", CRITIC_TOKEN_CAP)
            size = math.ceil(cap / columns.longest_sequence_tokens)
        return RewardModel(model_id=model_id, in_engine=False, micro_batch=size or 1)
    return RewardModel(
        model_id=model_id,
        parameter_offload=values.flag(key("rollout.free_cache_engine"), True),
        tensor_parallel_size=values.count(key("rollout.tensor_model_parallel_size"), 2),
        gpu_memory_utilization=values.typed(key("rollout.gpu_memory_utilization"), _share, 0.5),
    )


def _share(text: str) -> float:
    if not 0 < (share := parse_number(text)) <= 1:
        raise ValueError("should be above 0, and at most 1")
    return share


def _other_model(values: Values, key: str, role: str) -> str | None:
    """The role's own model. None if it is the actor's, or cannot be known."""
    actors = KEY["model_id"]
    if values.given.get(key) == values.given.get(actors):
        return None
    if (path := values.peek(key)) is None:
        values.notes.append(f"{key} is not known, so the {role} is taken as the actor's model.")
        values.differences.append(f"a {role} of unknown size")
    return None if path == values.peek(actors) else path or None
