"""Choose verl's keys for a run's columns, by the config that the user's script really composed.

frameworks/verl/scripts/columns.py writes the orders, with the keys of every engine.
"""

from __future__ import annotations

import math
from typing import Any

from .script_settings import ABSENT, select

_ACTOR, _ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
_GPUS_PER_NODE, _NODES = "trainer.n_gpus_per_node", "trainer.nnodes"


class _Config:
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

    def followers(self, key: str) -> list[str]:
        """List the keys whose value is written as `${key}`."""

        def within(node: Any, path: tuple[str, ...]) -> list[str]:
            if isinstance(node, dict):
                return [each for name in node for each in within(node[name], (*path, str(name)))]
            return [".".join(path)] if node == f"${{{key}}}" else []

        return within(self._tree, ())


def choose(
    orders: dict[str, Any], own: dict[str, Any], release: dict[str, Any] | None = None
) -> dict[str, Any]:
    """Choose the values to set, by key. Raises ValueError for a column that would have no effect.

    `own` is the script's config, and `release` is that without the keys that its overrides add.
    """
    config = _Config(own)
    native = config if release in (None, own) else _Config(release or {})
    strategy = config.value(f"{_ACTOR}.strategy")
    engine = orders["engines"].get(strategy, orders["other_engine"])
    chosen = {} if _has_other_pools(config, orders["pools"]) else dict(orders["gpus"])
    global_batches = {}
    for name, column in orders["columns"].items():
        keys, value = engine["keys"][name], column["value"]
        if config.value(f"{_ROLLOUT}.name") in column["ignored_by"]:
            keys = []
        # verl 0.1 has only the global key, and ignores one per GPU that a script adds.
        has_global = column["global_key"] and native.written(column["global_key"])
        if keys and all(map((native if has_global else config).written, keys)):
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

    for key in [key for key, value in chosen.items() if value is None]:
        for follower in config.followers(key):  # it would lose its size along with the older key
            chosen.setdefault(follower, config.value(follower))

    def final(key: str) -> int:
        return int(chosen.get(key, config.value(key)) or 1)

    for key, size in global_batches.items():
        # verl 0.1 divides these among the replicas, and then multiplies them by rollout.n.
        gpus, responses = final(_GPUS_PER_NODE) * final(_NODES), final(f"{_ROLLOUT}.n")
        if size % responses:
            raise ValueError(
                f"This verl's {key} counts prompts of {responses} responses each, so it cannot "
                f"give a GPU {size} sequences. Use a multiple of {responses}."
            )
        chosen[key] = size // responses * (gpus // math.prod(map(final, engine["parallel"])))
    if config.written(orders["samples_key"]):  # the fully asynchronous trainer counts no steps
        chosen[orders["samples_key"]] = orders["steps"] * math.prod(
            map(final, orders["samples_of_a_step"])
        )
    return {key: value for key, value in chosen.items() if key not in orders["replaced"]}


def _has_other_pools(config: _Config, pools: list[list[list[str]]]) -> bool:
    """Whether a rollout, a reward model or a teacher takes some of the run's GPUs."""

    def first(sections: list[str], leaf: str) -> Any:
        values = (config.value(f"{section}.{leaf}") for section in sections)
        return next((value for value in values if value is not None), None)

    return any(
        all(first(sections, leaf) for leaf in ("nnodes", *switches)) for sections, switches in pools
    )
