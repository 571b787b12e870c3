"""Choose verl's keys for a run's columns, by the config that the user's script really composed.

frameworks/verl/scripts/columns.py writes the orders, with the keys of every engine.
"""

from __future__ import annotations

import math
import re
import sys
from itertools import starmap
from typing import Any

from .script_settings import ABSENT, select

_ACTOR, _ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
_GPUS_PER_NODE, _NODES = "trainer.n_gpus_per_node", "trainer.nnodes"
_REF = "actor_rollout_ref.ref"
# What runs a step, by the names in frameworks/verl/stage_keys.py.
OLDER_WORKERS, LEGACY_TRAINER, V1_TRAINER = "older workers", "legacy trainer", "v1 trainer"


class Config:
    """A composed config, by dotted key."""

    def __init__(self, tree: dict[str, Any]) -> None:
        from omegaconf import OmegaConf

        self._tree, self._config = tree, OmegaConf.create(tree)

    def written(self, key: str) -> list[Any]:
        """Give [the key's unresolved value], or [] if the config has no such key."""
        value = select(self._tree, key)
        return [] if value is ABSENT else [value]

    def value(self, key: str) -> Any:
        from omegaconf import OmegaConf

        return OmegaConf.select(self._config, key, throw_on_resolution_failure=False)

    def source(self, key: str) -> str:
        """Name the key whose value this one copies, or give "" if it copies none."""
        [written] = self.written(key) or [""]
        copy = re.fullmatch(r"\$\{(?:oc\.select:)? *(\.*)([\w.]+) *(?:,[^}]*)?\}", str(written))
        if not copy:
            return ""
        dots, name = copy.groups()  # each leading dot goes up one section
        return ".".join([*key.split(".")[: -len(dots)], name]) if dots else name

    def changed(self, values: dict[str, Any]) -> Config:
        """A copy in which these keys have these values."""

        def replaced(node: Any, path: list[str], value: Any) -> Any:
            if not path:
                return value
            node = node if isinstance(node, dict) else {}
            return {**node, path[0]: replaced(node.get(path[0]), path[1:], value)}

        tree = self._tree
        for key, value in values.items():
            tree = replaced(tree, key.split("."), value)
        return Config(tree)

    @property
    def has_critic(self) -> bool:
        enabled = self.value("critic.enable")
        return bool(self.value("algorithm.adv_estimator") == "gae" if enabled is None else enabled)

    @property
    def has_reference(self) -> bool:
        return any(map(self.value, (f"{_ACTOR}.use_kl_loss", "algorithm.use_kl_in_reward")))

    @property
    def runner(self) -> str:
        """What runs the step, which decides the keys that verl reads for the critic."""
        if self.value(f"{_ACTOR}.strategy") in ("fsdp", "fsdp2", "megatron"):
            choice = self.written("trainer.use_legacy_worker_impl")
            if choice != ["disable"] and (choice or not self.written("model_engine")):
                return OLDER_WORKERS
        # verl 0.8 has the V1 trainer's forerunner behind an entry point of its own.
        is_v1 = self.value("trainer.use_v1") or "main_ppo_sync" in sys.argv[0]
        return V1_TRAINER if is_v1 else LEGACY_TRAINER

    def followers(self, key: str) -> list[str]:
        """List the keys whose value is written as `${key}`."""

        def within(node: Any, path: tuple[str, ...]) -> list[str]:
            if isinstance(node, dict):
                return [each for name in node for each in within(node[name], (*path, str(name)))]
            return [".".join(path)] if node == f"${{{key}}}" else []

        return within(self._tree, ())


def stage_keys(
    orders: dict[str, Any], config: Config, native: Config
) -> tuple[dict[str, list[str]], dict[str, Any]]:
    """Find the keys of the columns that set one stage apart, and the defaults of unlisted keys."""
    sections = [s for s in orders["critic_sections"] if native.written(f"{s}.param_offload")]
    section = (sections or orders["critic_sections"])[0]
    unlisted = {key.format(section=section): v for key, v in orders["unlisted_keys"].items()}
    found = {}
    for column, templates in orders["stage_keys"][config.runner].items():
        keys = [key.format(section=section) for key in templates]
        found[column] = keys if keys[0] in unlisted or native.written(keys[0]) else []
    return found, unlisted


def choose(
    orders: dict[str, Any], own: dict[str, Any], release: dict[str, Any] | None = None
) -> dict[str, Any]:
    """Choose the values to set, by key. Raises ValueError for a column that would have no effect.

    `own` is the script's config, and `release` is that without the keys that its overrides add.
    """
    config = Config(own)
    native = config if release in (None, own) else Config(release or {})
    strategy = config.value(f"{_ACTOR}.strategy")
    engine = orders["engines"].get(strategy, orders["other_engine"])
    chosen = {} if _has_other_pools(config, orders["pools"]) else dict(orders["gpus"])
    global_batches, older_spelling = {}, {}
    for name, column in orders["columns"].items():
        if name not in engine["keys"]:
            continue  # it sets one stage apart, and its keys depend on the other columns
        keys, value = engine["keys"][name], column["value"]
        if config.value(f"{_ROLLOUT}.name") in column["ignored_by"]:
            keys = []
        if keys and _has_engine_argument(config, column):
            continue
        # verl 0.1 has only the global key, and ignores one per GPU that a script adds.
        has_global = column["global_key"] and native.written(column["global_key"])
        if keys and all(map((native if has_global else config).written, keys)):
            if has_global and config.value(column["global_key"]) is not None:
                older_spelling[column["global_key"]] = keys[0]
            chosen.update(dict.fromkeys(keys, value))
            for key, replacement in column["rivals"].items():
                if config.value(key) is not None and keys[0] not in str(config.written(key)):
                    chosen[key] = replacement
        elif column["global_key"] and config.written(column["global_key"]):
            global_batches[column["global_key"]] = value
        elif not column["is_off"]:
            raise ValueError(
                f"The column {name} would have no effect: the script's verl has no key for it with "
                f"{strategy} and {config.value(f'{_ROLLOUT}.name')}. Leave the column out."
            )

    apart = {name: each for name, each in orders["columns"].items() if name not in engine["keys"]}
    if apart:
        chosen.update(_stage_values(orders, apart, config.changed(chosen), native))
    if {"use_dynamic_bsz", "rollout_logprob_dynamic_bsz"} & orders["columns"].keys():
        chosen.update(_demanded_by_a_switch(config.changed(chosen), orders["columns"]))

    def final(key: str) -> int:
        return int(chosen.get(key, config.value(key)) or 1)

    def replicas() -> int:
        gpus = final(_GPUS_PER_NODE) * final(_NODES)
        return max(1, gpus // math.prod(map(final, engine["parallel"])))

    def has_already(older: str, key: str) -> bool:
        size = config.changed({k: v for k, v in chosen.items() if v is not None}).value(older)
        return type(size) is int and size // replicas() == chosen[key] and not config.value(key)

    # The older workers share a global size among the replicas, so the script may have these sizes
    # already. It is all of them or none, since Megatron's converts them only together.
    if config.runner == OLDER_WORKERS and all(starmap(has_already, older_spelling.items())):
        for older, key in older_spelling.items():
            del chosen[key]
            chosen.pop(older, None)

    for key in [key for key, value in chosen.items() if value is None]:
        for follower in config.followers(key):  # it would lose its size along with the older key
            chosen.setdefault(follower, config.value(follower))

    for key, size in global_batches.items():
        # verl 0.1 divides these among the replicas, and then multiplies them by rollout.n.
        responses = final(f"{_ROLLOUT}.n")
        if size % responses:
            raise ValueError(
                f"This verl's {key} counts prompts of {responses} responses each, so it cannot "
                f"give a GPU {size} sequences. Use a multiple of {responses}."
            )
        chosen[key] = size // responses * replicas()
    if config.written(orders["samples_key"]):  # the fully asynchronous trainer counts no steps
        chosen[orders["samples_key"]] = orders["steps"] * math.prod(
            map(final, orders["samples_of_a_step"])
        )
    return {key: value for key, value in chosen.items() if key not in orders["replaced"]}


def _has_engine_argument(config: Config, column: dict[str, Any]) -> bool:
    """Whether the rollout engine's own argument, which wins, has the column's value already."""
    section = f"{_ROLLOUT}.engine_kwargs.{config.value(f'{_ROLLOUT}.name')}."
    return any(
        key.startswith(section) and config.written(key) == [column["value"]]
        for key in column["rivals"]
    )


def _stage_values(
    orders: dict[str, Any], columns: dict[str, Any], config: Config, native: Config
) -> dict[str, Any]:
    keys, _ = stage_keys(orders, config, native)
    values: dict[str, Any] = {}
    for name, column in columns.items():
        if not keys[name] and not column["is_off"]:
            raise ValueError(
                f"The column {name} would have no effect: the script's verl has no key for it. "
                "Leave the column out."
            )
        for key in keys[name]:
            if values.setdefault(key, column["value"]) != column["value"]:
                raise ValueError(
                    f"The column {name} differs from another, but this verl has only {key} for "
                    "both. Give both the same value."
                )
            for_all_gpus = key.removesuffix("_per_gpu")  # verl refuses the two together
            if for_all_gpus.endswith("micro_batch_size") and config.value(for_all_gpus):
                values[for_all_gpus] = None
        values.update({k: v for k, v in column["rivals"].items() if config.value(k) is not None})
    return values


def _demanded_by_a_switch(config: Config, columns: dict[str, Any]) -> dict[str, Any]:
    """Give what verl's validation demands beside a switch to or from dynamic batches."""
    values: dict[str, Any] = {}
    if config.runner == OLDER_WORKERS:
        return values
    is_dynamic = config.value(f"{_ACTOR}.use_dynamic_bsz")
    if config.value(key := f"{_ROLLOUT}.log_prob_use_dynamic_bsz") != is_dynamic:
        if "rollout_logprob_dynamic_bsz" in columns:
            raise ValueError(
                "rollout_logprob_dynamic_bsz differs from use_dynamic_bsz, which this verl "
                "refuses. Give both the same value."
            )
        values[key] = is_dynamic
    unread = []  # micro batches that must be set, although their pass has dynamic batches
    if config.has_reference and config.value(f"{_REF}.log_prob_use_dynamic_bsz") and not is_dynamic:
        unread.append(f"{_REF}.log_prob_micro_batch_size")
    if config.has_critic and not config.value("critic.use_dynamic_bsz"):
        unread.append("critic.ppo_micro_batch_size")
    for key in unread:
        if config.value(key) is None and config.value(f"{key}_per_gpu") is None:
            values[f"{key}_per_gpu"] = 1
    return values


def _has_other_pools(config: Config, pools: list[list[list[str]]]) -> bool:
    """Whether a rollout, a reward model or a teacher takes some of the run's GPUs."""

    def first(sections: list[str], leaf: str) -> Any:
        values = (config.value(f"{section}.{leaf}") for section in sections)
        return next((value for value in values if value is not None), None)

    return any(
        all(first(sections, leaf) for leaf in ("nnodes", *switches)) for sections, switches in pools
    )
