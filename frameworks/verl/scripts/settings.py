"""A script's settings, for any engine and release. A value that cannot be read is None."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property
from typing import Annotated, Any, NamedTuple, TypeVar

from pydantic import TypeAdapter

from ....protocols.configuration import Configuration
from ....protocols.reading.field_types import parse_flag, parse_integer
from ....shell.unknown import UNKNOWN
from ..batch_rules import MICRO_BATCHES
from ..engines import (
    ENGINES,
    FSDP_KEYS,
    FSDP_SEQUENCE_PARALLEL,
    IGNORED_BY_ROLLOUT,
    OTHER_ENGINE,
    POOLS,
    ROLLOUT_NAME,
    SEQUENCE_PARALLEL,
    STRATEGY,
    Engine,
    stronger_keys,
)
from ..keys import ACTOR, COLUMN_KEYS, ROLLOUT, STACK_KEYS, VERL_DEFAULTS
from ..overrides import Overrides
from ..settings.config_places import Places
from ..settings.own_config import OwnConfig, own_config
from ..settings.values import Values, from_overrides
from .reading import Script

T = TypeVar("T")
GPUS_PER_NODE, NODES = COLUMN_KEYS["gpu_count"][0], STACK_KEYS["nodes"]
_LEGACY_WORKERS = "trainer.use_legacy_worker_impl"
# For where verl's own configs are not seen.
_DEFAULTS = {
    **{key: "1" for engine in ENGINES.values() for key in engine.model_parallel},
    **{
        engine.own_keys[column]: VERL_DEFAULTS[key]
        for engine in ENGINES.values()
        for column, (key, *_) in COLUMN_KEYS.items()
        if column in engine.own_keys and key in VERL_DEFAULTS
    },
    **VERL_DEFAULTS,
}


class Pool(NamedTuple):
    """GPUs that a role has beside the trainer's."""

    role: str
    nodes: int | None
    gpus_per_node: int | None


class ScriptSettings:
    """The script's arguments and any `overrides`, on top of its YAML files and verl's defaults."""

    def __init__(self, script: Script, overrides: Sequence[str] = ()) -> None:
        arguments = [*script.launch.arguments, *overrides]
        self.config = launch_config(script, overrides)
        entries = Overrides(arguments).entries
        readable = (e.argument for e in entries if "=" in e.argument or e.removes)
        given = from_overrides(word for word in readable if not word.startswith("-"))
        has_unknown_words = any(UNKNOWN in each.key for each in entries)
        # Then a key that is not given may have any value.
        self.is_partial = bool(
            script.unread or self.config.missing or self.config.is_guessed or has_unknown_words
        )
        # Then a key that is not there does not exist in this copy of verl.
        self.is_complete = not (self.is_partial or self.config.lacks_verls)
        defaults = {} if self.is_partial or self.is_complete else _DEFAULTS
        self._values = Values(self.config.keys | given, defaults)

    def text(self, key: str) -> str | None:
        """Only what the arguments or a file say."""
        return (self._values.peek(key) or None) if self.has(key) else None

    def has(self, key: str) -> bool:
        return key in self._values.given

    def is_null(self, key: str) -> bool:
        """Whether the key surely has no value."""
        return self._values.peek(key) == "" and (self.has(key) or not self.is_partial)

    def is_set_apart(self, key: str, leader: str) -> bool:
        """Whether the key has a value that does not follow that of `leader`."""
        return self._values.has(key) and leader not in self._values.given[key]

    def parsed(self, key: str, parse: Callable[[str], T]) -> T | None:
        with suppress(ValueError):
            return parse(text) if (text := self._values.peek(key)) else None
        return None

    def count(self, key: str, unset: int | None = None) -> int | None:
        """A positive number, or `unset` if the key surely has no value."""
        number = unset if self.is_null(key) else self.parsed(key, parse_integer)
        return number if number and number > 0 else None

    def flag(self, key: str) -> bool:
        return bool(self.parsed(key, parse_flag))

    @cached_property
    def strategy(self) -> str | None:
        if self._values.has(STRATEGY):
            return self.text(STRATEGY)
        # Without the config, the sections that the arguments use still tell.
        sections = {key.removeprefix(f"{ACTOR}.").split(".")[0] for key in self._values.given}
        return next((name for name in ENGINES if name in sections), "fsdp")

    @cached_property
    def engine(self) -> Engine:
        return ENGINES.get(self.strategy or "", OTHER_ENGINE)

    @cached_property
    def rollout(self) -> str:
        return self.text(ROLLOUT_NAME) or "vllm"

    @cached_property
    def has_engine_workers(self) -> bool | None:
        """Whether verl has the workers of 0.8, which are stricter on batches. None if unknown."""
        if self.engine.name not in ("FSDP", "Megatron"):
            return True
        if self.has(_LEGACY_WORKERS):
            return self.text(_LEGACY_WORKERS) == "disable"
        return self.has("model_engine") if self.is_complete else None

    @cached_property
    def has_only_global_batches(self) -> bool:
        """As in verl 0.1, whose micro batches count the prompts of all GPUs."""
        return self.is_complete and not self.has(COLUMN_KEYS["actor_micro_batch"][0])

    @cached_property
    def other_pools(self) -> list[Pool]:
        pools = []
        for role, (sections, switches) in POOLS.items():
            key = {
                leaf: next(filter(self._values.has, (f"{each}.{leaf}" for each in sections)), "")
                for leaf in ("nnodes", "n_gpus_per_node", *switches)
            }
            has_nodes = key["nnodes"] and self.text(key["nnodes"]) != "0"
            if has_nodes and all(self.flag(key[switch]) for switch in switches):
                # By default a rollout's nodes are as large as the trainer's.
                usual = self.count(GPUS_PER_NODE) if key["nnodes"].startswith(ROLLOUT) else 8
                size = self.count(key["n_gpus_per_node"]) if key["n_gpus_per_node"] else usual
                pools.append(Pool(role, self.count(key["nnodes"]), size))
        return pools

    def keys(self, column: str) -> list[str]:
        """The keys that give the column its effect in this launch. Empty if there are none."""
        keys = self.engine.keys(column)
        if column in IGNORED_BY_ROLLOUT.get(self.rollout, ()):
            return []
        if self.is_complete:
            keys = [key if self.has(key) else key.removesuffix("_per_gpu") for key in keys]
            return keys if all(map(self.has, keys)) else []
        return keys

    def _own_value(self, column: str) -> Any:
        """The script's value of a column. `Batches` has those of the micro batches."""
        keys = self.keys(column) if column in COLUMN_KEYS else []
        if not keys or column in MICRO_BATCHES:
            return None
        parse = _validator(column).validate_python
        if column == SEQUENCE_PARALLEL:  # the one that is above 1 holds
            others = [self.count(FSDP_SEQUENCE_PARALLEL) or 1] if self.engine.name == "FSDP" else []
            return (size := self.count(keys[0])) and max([size, *others])
        stronger = filter(self._values.has, stronger_keys(column, self.rollout))
        return self.parsed(next(stronger, keys[0]), parse)

    def columns(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """Each column that verl has a key for: the row's value, or else the script's."""
        return self._own_values | {name: value for name, value in row.items() if value is not None}

    @cached_property
    def _own_values(self) -> dict[str, Any]:
        return {column: self._own_value(column) for column in FSDP_KEYS}


@cache
def _validator(column: str) -> TypeAdapter[Any]:
    field = Configuration.model_fields[column]
    annotation: Any = Annotated[field.annotation, field]
    return TypeAdapter(annotation)


def launch_config(script: Script, overrides: Sequence[str] = ()) -> OwnConfig:
    files, folder = script.launch.files, script.folder.absolute()
    places = Places(
        folder=(script.launch_folder or folder).absolute(),
        script_folder=(folder / files[0]).parent if files else folder,
        entry=script.launch.entry,
        python_path=script.python_path,
        written_text=script.written_text,
    )
    return own_config([*script.launch.arguments, *overrides], places)
