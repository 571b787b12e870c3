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
from ....protocols.reading.field_types import parse_flag, parse_integer, parse_number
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
from ..releases import NEWEST, verl_release
from ..split_loss import loss_settings
from ..stack import CRITIC_TOKEN_CAP, Critic, RewardModel, Stack, element_bytes
from ..which_release import NOTHING_TELLS, Found, Keys, choose_release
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
_ROUGH_RELEASE = "a release that is known only roughly"
_CRITIC_CAP, _V1_CRITIC_CAP = (f"critic.ppo_{x}max_token_len_per_gpu" for x in ("", "infer_"))
_CRITIC_BATCH = "critic.ppo_micro_batch_size_per_gpu"


class LaunchSettings(NamedTuple):
    """What was read. The columns are as yet unchecked."""

    columns: dict[str, Any]
    stack: Stack
    values: Values  # its `problems` name each value that is unknown or invalid


class Columns:
    """Reads each column into `row` when it is first needed. `stated` columns win over the keys."""

    def __init__(
        self, values: Values, stated: Mapping[str, Any], found: Found, is_config: bool = False
    ) -> None:
        self.values, self.row = values, dict(stated)
        given = {key: text for key, text in values.given.items() if key not in values.added}
        version = str(stated.get("verl_version") or "").strip().removeprefix("v")
        self.choice = choose_release(version, found, Keys(given, is_config))
        self.release = verl_release(self.choice.version, self.choice.changes)
        if self.choice.is_rough:
            values.differences.append(_ROUGH_RELEASE)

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

    def micro_batch(self, name: str) -> int:
        """The sequences on each GPU, for a column or a per-GPU key. 0 if it is not set."""
        key = winning_key(name, self.values)
        if self.values.peek(key) == "":  # the older key may have a default
            key = key.removesuffix("_per_gpu")
        size = self.values.count(key)
        if key.endswith("_per_gpu") or not size:
            return size
        if "gpu_count" not in self.row:
            fix = f"give --gpus, or use {key}_per_gpu."
            self.values.problems.append(Problem(key, "counts the sequences of all GPUs.", fix))
            return size
        replicas = max(1, self.count("gpu_count") // self.count("sequence_parallel_size"))
        # 0.1 counts prompts, each with all its responses, in the passes of the actor's model.
        counts_prompts = self.release.has_only_global_batches and key.startswith("actor_")
        return max(1, size // replicas) * (self.count("rollout_n") if counts_prompts else 1)

    def uses_token_cap(self, worker: str) -> bool:
        """Whether `worker`, ROLLOUT or REF, computes log-probabilities in dynamic batches."""
        return self.values.flag(f"{worker}.log_prob_use_dynamic_bsz", self.flag("use_dynamic_bsz"))

    @property
    def has_reference(self) -> bool:
        has_kl_term = self.flag("use_kl_loss") or self.values.flag(STACK_KEYS["kl_in_reward"])
        return has_kl_term or self.release.always_has_reference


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


def read_launch(
    values: Values,
    stated: Mapping[str, Any],
    found: Found = _NOTHING_FOUND,
    is_config: bool = False,
) -> LaunchSettings:
    """The columns and the stack of a user's own launch. `stated` columns win over its keys."""
    columns = Columns(values, stated, found, is_config)
    if columns.choice.version is None:
        columns.choice = columns.choice._replace(version=NEWEST, why=NOTHING_TELLS)
    values.defaults = {**values.defaults, **columns.release.defaults, **_own_defaults(found)}
    if found.installed_vllm and (found.own_config or columns.choice.named == found.installed):
        columns.row.setdefault("vllm_version", found.installed_vllm)
    _read_launch_columns(columns)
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
    ).model_copy(update={"validation_sequences": _validation_sequences(columns)})
    row = {name: value for name, value in columns.row.items() if value is not None}
    return LaunchSettings(row, stack, values)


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
    """The fields of `Critic` whose keys have a value, apart from its batch sizes."""
    values = columns.values

    def fsdp(leaf: str) -> str:
        """Releases keep FSDP's keys in different sections. The key that was set last wins."""
        keys = f"critic.fsdp.{leaf}", f"critic.model.fsdp_config.{leaf}"
        usual = f"{columns.release.critic_fsdp_section}.{leaf}"
        return next((k for k in reversed(values.given) if k in keys and k in values), usual)

    parallel = f"{columns.release.critic_parallel_section}.ulysses_sequence_parallel_size"
    readers: dict[str, tuple[str, Any]] = {
        "model_id": ("critic.model.path", lambda key: _other_model(values, key, "critic")),
        "lora_rank": ("critic.model.lora_rank", values.size),
        "parameter_offload": (fsdp("param_offload"), values.flag),
        "optimizer_offload": (fsdp("optimizer_offload"), values.flag),
        "gradient_checkpointing": ("critic.model.enable_gradient_checkpointing", values.flag),
        "remove_padding": ("critic.model.use_remove_padding", values.flag),
        "sequence_parallel_size": (parallel, lambda key: values.count(key, 1)),
        "fsdp_size": (fsdp("fsdp_size"), lambda key: values.size(key) or -1),
        "element_bytes": (fsdp("model_dtype"), lambda key: element_bytes(values.text(key))),
    }
    return {name: read(key) for name, (key, read) in readers.items() if values.peek(key) != ""}


def _read_critic(columns: Columns) -> Critic:
    values = columns.values
    if "critic.model.path" not in values:
        values.notes.append("critic.model.path is not set, so the critic is the actor's model.")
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
        return RewardModel(
            model_id=model_id,
            in_engine=False,
            micro_batch=size or 1,
            remove_padding=values.flag("reward_model.model.use_remove_padding"),
            parameter_offload=values.flag("reward_model.model.fsdp_config.param_offload"),
        )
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
