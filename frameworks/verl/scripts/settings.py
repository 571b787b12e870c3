"""A script's settings, for any engine and release. A value that cannot be read is None."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, TypeVar

from pydantic import TypeAdapter

from ....protocols.configuration import Configuration
from ....protocols.reading.field_types import parse_flag, parse_integer
from ....shell.unknown import UNKNOWN
from ..keys import (
    ADVANTAGE,
    COLUMN_KEYS,
    ENGINES,
    GPUS_PER_NODE,
    IGNORED_BY_ROLLOUT,
    MICRO_BATCHES,
    OTHER_ENGINE,
    POOLS,
    ROLLOUT,
    ROLLOUT_NAME,
    SCRIPT_COLUMN_KEYS,
    SETTINGS,
    USE_V1,
    VERL_DEFAULTS,
    strategy_of,
    winning_key,
)
from ..overrides import Overrides
from ..releases import KEYS_BEFORE_0_8, release_with_keys, verl_release
from ..settings.own_config import Places, own_config
from ..settings.values import Values
from ..stack import CRITIC_TOKEN_CAP
from ..stage_keys import (
    CRITIC_SECTIONS,
    LEGACY_TRAINER,
    OLDER_WORKERS,
    STAGE_COLUMNS,
    STAGE_KEYS,
    UNLISTED_KEYS,
    V1_TRAINER,
    stage_keys,
)
from .columns import parse_stage_value

if TYPE_CHECKING:  # `predict` with options does without the bash reader
    from .reading import Script

T = TypeVar("T")
_LEGACY_WORKERS = "trainer.use_legacy_worker_impl"
# These stand in for verl's own configs where those are not found. All engines default alike.
_DEFAULTS = {
    **{key: "1" for engine in ENGINES.values() for key in engine.model_parallel},
    **{
        key: VERL_DEFAULTS[COLUMN_KEYS[column][0]]
        for engine in ENGINES.values()
        for column, key in engine.own_keys.items()
        if COLUMN_KEYS[column][0] in VERL_DEFAULTS
    },
    **VERL_DEFAULTS,
    **{
        f"{s}.{state}_offload": "false" for s in CRITIC_SECTIONS for state in ("param", "optimizer")
    },
    "critic.ppo_max_token_len_per_gpu": str(CRITIC_TOKEN_CAP),
}


class Pool(NamedTuple):
    """The GPUs that a role has beside the trainer's."""

    role: str
    nodes: int | None
    gpus_per_node: int | None


class ScriptSettings:
    """A script's arguments, on top of its YAML files and verl's defaults. See `script_settings`."""

    def __init__(self, script: "Script", arguments: Overrides) -> None:
        files, folder = script.launch.files, script.folder.absolute()
        places = Places(
            folder=(script.launch_folder or folder).absolute(),
            script_folder=(folder / files[0]).parent if files else folder,
            entry=script.launch.entry,
            python_path=script.python_path,
            written_text=script.written_text,
        )
        self.config = config = own_config(arguments, places)
        has_unknown_words = any(UNKNOWN in key for key in arguments.keys)
        # Something was not read, so a key that is not given may have any value.
        self.is_partial = bool(
            script.unread or config.missing or config.is_guessed or has_unknown_words
        )
        # Every config was read, so a key that is not given does not exist in this copy of verl.
        self.is_complete = not (self.is_partial or config.lacks_verls)
        defaults = {} if self.is_partial or self.is_complete else _DEFAULTS
        self.values = values = Values(config.keys, defaults).overridden_by(arguments)
        self.release = release_with_keys(values.given) if self.is_complete else verl_release(None)
        self.strategy = None if (name := strategy_of(values)) == UNKNOWN else name
        self.engine = ENGINES.get(name, OTHER_ENGINE)
        self.rollout = self.text(ROLLOUT_NAME) or "vllm"
        self.entry = script.launch.entry

    def text(self, key: str) -> str | None:
        """The value in the arguments or a YAML file. None if it is null, unknown or not set."""
        return self.values.peek(key) if key in self.values else None

    def has(self, key: str) -> bool:
        """Whether the arguments or a YAML file name the key, even with the value null."""
        return key in self.values.given

    def is_null(self, key: str) -> bool:
        """Whether the key surely has no value."""
        return self.values.peek(key) == "" and (self.has(key) or not self.is_partial)

    def is_set_apart(self, key: str, leader: str) -> bool:
        """Whether the key has a value of its own, and does not just copy that of `leader`."""
        return key in self.values and leader not in self.values.given[key]

    def _parsed(self, key: str, parse: Callable[[str], T]) -> T | None:
        with suppress(ValueError):
            return parse(text) if (text := self.values.peek(key)) else None
        return None

    def count(self, key: str, unset: int | None = None) -> int | None:
        """A positive number, or `unset` if the key surely has no value."""
        number = unset if self.is_null(key) else self._parsed(key, parse_integer)
        return number if number and number > 0 else None

    def flag(self, key: str) -> bool:
        return bool(self._parsed(key, parse_flag))

    @cached_property
    def has_engine_workers(self) -> bool | None:
        """Whether the launch uses the workers that came with verl 0.8. None if that is unknown."""
        if self.engine.name not in ("FSDP", "Megatron"):
            return True
        if self.has(_LEGACY_WORKERS):
            return self.text(_LEGACY_WORKERS) == "disable"
        return self.release.has_engine_workers if self.is_complete else None

    @cached_property
    def runner(self) -> str:
        """What runs the step, as STAGE_KEYS names it. If nothing tells, it is the newest."""
        has_older_keys = any(key.startswith(KEYS_BEFORE_0_8) for key in self.values.given)
        if self.has_engine_workers is False or (not self.has_engine_workers and has_older_keys):
            return OLDER_WORKERS
        is_v1 = self.flag(USE_V1) if self.has(USE_V1) or self.is_complete else True
        return V1_TRAINER if is_v1 or "main_ppo_sync" in self.entry else LEGACY_TRAINER

    @cached_property
    def critic_section(self) -> str:
        """The section of the config that sets the critic's engine."""
        for section in CRITIC_SECTIONS:
            if self.has(f"{section}.param_offload") or self.has(f"{section}.optimizer_offload"):
                return section
        if (section := f"critic.{self.strategy}") in CRITIC_SECTIONS[2:]:
            return section
        return CRITIC_SECTIONS[1 if self.runner == OLDER_WORKERS else 0]

    @cached_property
    def has_critic(self) -> bool | None:
        """None if that cannot be read."""
        if "critic.enable" in self.values:
            return self._parsed("critic.enable", parse_flag)
        advantage = self.values.peek(ADVANTAGE)
        return advantage.lower() == "gae" if advantage else None

    @property
    def has_chunked_prefill(self) -> bool:
        return self.flag(winning_key("chunked_prefill", self.values))

    @cached_property
    def other_pools(self) -> list[Pool]:
        pools = []
        for role, (sections, switches) in POOLS.items():
            key = {}
            for leaf in ("nnodes", "n_gpus_per_node", *switches):
                spellings = (f"{section}.{leaf}" for section in sections)
                key[leaf] = next((each for each in spellings if each in self.values), "")
            has_nodes = key["nnodes"] and self.text(key["nnodes"]) != "0"
            if has_nodes and all(self.flag(key[switch]) for switch in switches):
                # By default a rollout's nodes are as large as the trainer's.
                usual = self.count(GPUS_PER_NODE) if key["nnodes"].startswith(ROLLOUT) else 8
                size = self.count(key["n_gpus_per_node"]) if key["n_gpus_per_node"] else usual
                pools.append(Pool(role, self.count(key["nnodes"]), size))
        return pools

    def keys(self, column: str) -> list[str]:
        """The keys that give the column its effect in this launch. Empty if there are none."""
        if column in STAGE_COLUMNS:
            keys = stage_keys(column, self.runner, self.critic_section)
            is_unlisted = STAGE_KEYS[self.runner][column][0] in UNLISTED_KEYS
            return keys if is_unlisted or not self.is_complete or self.has(keys[0]) else []
        keys = self.engine.keys(column)
        if column in IGNORED_BY_ROLLOUT.get(self.rollout, ()):
            return []
        if self.is_complete:
            keys = [key if self.has(key) else key.removesuffix("_per_gpu") for key in keys]
            return keys if all(map(self.has, keys)) else []
        return keys

    @cached_property
    def columns(self) -> dict[str, Any]:
        """The script's own value of each column. `Batches` works out the micro batches."""
        columns = dict.fromkeys(SCRIPT_COLUMN_KEYS)
        for column in COLUMN_KEYS:
            if self.keys(column) and column not in MICRO_BATCHES:
                key = winning_key(column, self.values)
                columns[column] = self._parsed(key, _validator(column).validate_python)
        for column in STAGE_COLUMNS:
            [key, *_] = stage_keys(column, self.runner, self.critic_section)
            key = winning_key(column, self.values) if column in SETTINGS else key
            if self.is_null(key):
                columns[column] = UNLISTED_KEYS.get(STAGE_KEYS[self.runner][column][0])
            else:
                columns[column] = self._parsed(key, partial(parse_stage_value, column))
        return columns


@lru_cache(maxsize=16)
def script_settings(script: "Script", *overrides: str) -> ScriptSettings:
    """The script's settings with these overrides on top. They are read once for each `Script`."""
    return ScriptSettings(script, Overrides([*script.launch.arguments, *overrides]))


@cache
def _validator(column: str) -> TypeAdapter[Any]:
    field = Configuration.model_fields[column]
    annotation: Any = Annotated[field.annotation, field]
    return TypeAdapter(annotation)
