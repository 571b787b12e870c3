"""Read the settings of the critic and the reward model."""

import math
from typing import Any

from ....protocols.reading.field_types import parse_number
from ..stack import CRITIC_TOKEN_CAP, Critic, RewardModel, element_bytes
from .columns import Columns
from .values import KEY, Values

_CRITIC_CAP, _V1_CRITIC_CAP = (f"critic.ppo_{x}max_token_len_per_gpu" for x in ("", "infer_"))
_CRITIC_BATCH = "critic.ppo_micro_batch_size_per_gpu"


def changes_to_launched_critic(columns: Columns) -> dict[str, Any]:
    """The fields that a few overrides change in the critic that rlvram launches."""
    values = columns.values
    sizes = dict.fromkeys(
        ("micro_batch", "forward_micro_batch"), columns.micro_batch(_CRITIC_BATCH)
    )
    sizes["token_cap"] = max(values.count(_CRITIC_CAP), values.count(_V1_CRITIC_CAP))
    return _critic_changes(columns) | {name: size for name, size in sizes.items() if size}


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


def read_critic(columns: Columns) -> Critic:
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


def read_reward_model(columns: Columns) -> RewardModel | None:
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
