"""Read from a composed config what the rule of probing must know of a job's columns."""

from __future__ import annotations

from typing import Any

from .columns import OLDER_WORKERS, V1_TRAINER, Config, choose, stage_keys

_MODEL, _ROLLOUT = "actor_rollout_ref.model", "actor_rollout_ref.rollout"
_SPLIT_SUFFIXES = ("dynamic_bsz", "micro_batch", "max_tokens")


def job_facts(
    orders: dict[str, Any], written: dict[str, Any], release: dict[str, Any] | None = None
) -> dict[str, Any]:
    """Give the keys of a `Job` that the config decides, and the batch sizes before any cut.

    The arguments are those of `columns.choose`. `written` must be unresolved, since only then does
    it show which keys copy others.
    """
    script, native = Config(written), Config(release or written)
    own = script.changed(choose({**orders, "columns": orders["baseline"]}, written, release))
    launched = script.changed(choose(orders, written, release))
    loss = {key: own.value(key) for key in orders["loss_keys"] if own.written(key)}
    if own.runner != OLDER_WORKERS:
        loss["trainer.use_v1"] = own.runner == V1_TRAINER
    return {
        "own": _values(orders, own, native),
        "launched": _values(orders, launched, native),
        "same_value": _same_value(own),
        "followers": _followers(orders, own, native),
        "loss_settings": loss,
        "own_batch": {
            "prompts": own.value("data.train_batch_size"),
            "actor_mini_batch": own.value("actor_rollout_ref.actor.ppo_mini_batch_size"),
            "critic_mini_batch": own.value("critic.ppo_mini_batch_size"),
        },
    }


def values(orders: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """Give the value that verl uses for each probed column, or None if it has none."""
    composed = Config(config)
    return _values(orders, composed, composed)


def _keys(orders: dict[str, Any], config: Config, native: Config) -> dict[str, list[str]]:
    """List the keys from which verl may take each probed column. The first that is set wins."""
    strategy = config.value("actor_rollout_ref.actor.strategy")
    engine = orders["engines"].get(strategy, orders["other_engine"])
    usual = {**engine["keys"], **stage_keys(orders, config, native)[0]}
    rollout, keys = config.value(f"{_ROLLOUT}.name"), {}
    for name, column in orders["probed"].items():
        stronger = [
            key
            for key in column["stronger"]
            if ".engine_kwargs." not in key or f".engine_kwargs.{rollout}." in key
        ]
        keys[name] = [] if rollout in column["ignored_by"] else [*stronger, *usual[name][:1]]
    if _actor_is_reference(config):
        keys.update({f"ref_logprob_{x}": keys[f"rollout_logprob_{x}"] for x in _SPLIT_SUFFIXES})
    return keys


def _values(orders: dict[str, Any], config: Config, native: Config) -> dict[str, Any]:
    _, defaults = stage_keys(orders, config, native)
    found = {}
    for name, keys in _keys(orders, config, native).items():
        candidates = [*map(config.value, keys), *map(defaults.get, keys)]
        found[name] = next((value for value in candidates if value is not None), None)
    return found


def _actor_is_reference(config: Config) -> bool:
    """With LoRA, the reference pass is the actor's own log-probability pass without adapters."""
    keys = ("lora_rank", "lora.rank", "lora_adapter_path")
    return config.runner != OLDER_WORKERS and any(config.value(f"{_MODEL}.{key}") for key in keys)


def _same_value(config: Config) -> list[list[str]]:
    if config.runner == OLDER_WORKERS:
        return []
    groups = [["use_dynamic_bsz", "rollout_logprob_dynamic_bsz"]]
    if _actor_is_reference(config):
        groups[0].append("ref_logprob_dynamic_bsz")
        groups += [[f"rollout_logprob_{x}", f"ref_logprob_{x}"] for x in _SPLIT_SUFFIXES[1:]]
    if config.runner == V1_TRAINER:
        groups.append(["critic_max_tokens", "critic_forward_max_tokens"])
    return groups


def _followers(orders: dict[str, Any], config: Config, native: Config) -> dict[str, list[str]]:
    """Find the columns whose key names another column's key, directly or through others."""
    keys = {name: each[-1] for name, each in _keys(orders, config, native).items() if each}

    def copies(key: str, leader: str, depth: int = 0) -> bool:
        source = config.source(key)
        return source == leader or (
            bool(source) and depth < 8 and copies(source, leader, depth + 1)
        )

    found = {
        leader: [name for name, key in keys.items() if copies(key, leaders_key)]
        for leader, leaders_key in keys.items()
    }
    return {leader: names for leader, names in found.items() if names}
