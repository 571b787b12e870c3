"""What rlvram launches for the columns beyond the published GRPO with LoRA.

A column at its default adds nothing to the command, so an older protocol keeps its commands.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from ...protocols.configuration import FIRST_WITH_V1, Configuration
from ...protocols.reading.field_types import parse_flag, parse_integer
from .keys import ADVANTAGE, COLUMN_KEYS, CRITIC, LATER_KEYS, STACK_KEYS, USE_V1
from .overrides import Overrides, spell
from .stack import FIRST_WITH_ENGINES

_FIELDS = Configuration.model_fields


def column_settings(row: Configuration) -> dict[str, object]:
    """By Hydra key, the same in every release."""
    settings = {
        key: value
        for name, key in LATER_KEYS.items()
        if (value := getattr(row, name)) != _FIELDS[name].default
    }
    return settings | ({ADVANTAGE: "gae"} if row.algorithm == "ppo" else {})


def node_settings(row: Configuration, nodes: int) -> dict[str, object]:
    """gpu_count is of all the nodes, and verl counts those of one."""
    return {COLUMN_KEYS["gpu_count"][0]: row.gpu_count // nodes, STACK_KEYS["nodes"]: nodes}


def stack_overrides(overrides: Sequence[str], nodes: int) -> list[str]:
    """What a prediction must know of a protocol's launch, beside its rows."""
    return [*overrides, *[f"{STACK_KEYS['nodes']}={nodes}"] * (nodes > 1)]


def release_settings(row: Configuration, release: tuple[int, ...]) -> dict[str, object]:
    """Likewise, those whose keys differ between verl's releases."""
    settings = _critic_settings(row, release) if row.algorithm == "ppo" else {}
    if release >= FIRST_WITH_V1 and (row.verl_trainer or row.uses_legacy_trainer):
        settings[USE_V1] = not row.uses_legacy_trainer
    return settings


def critic_fsdp(release: tuple[int, ...]) -> str:
    return f"{CRITIC}.fsdp" if release >= FIRST_WITH_ENGINES else f"{CRITIC}.model.fsdp_config"


def _critic_settings(row: Configuration, release: tuple[int, ...]) -> dict[str, object]:
    """The critic follows the actor's columns. `stack.critic_of` predicts this one."""
    fsdp, has_engines = critic_fsdp(release), release >= FIRST_WITH_ENGINES
    settings: dict[str, object] = {
        f"{CRITIC}.strategy": row.strategy,
        f"{CRITIC}.model.use_remove_padding": True,
        f"{CRITIC}.ppo_micro_batch_size_per_gpu": row.actor_micro_batch,
        f"{fsdp}.param_offload": row.parameter_offload,
        f"{fsdp}.optimizer_offload": row.optimizer_offload,
        f"{fsdp if has_engines else CRITIC}.ulysses_sequence_parallel_size": (
            row.sequence_parallel_size
        ),
    }
    if row.use_dynamic_bsz:
        settings[f"{CRITIC}.ppo_max_token_len_per_gpu"] = row.max_tokens_per_gpu
        if has_engines:  # the V1 trainer takes this one for the update too
            settings[f"+{CRITIC}.ppo_infer_max_token_len_per_gpu"] = row.max_tokens_per_gpu
    return settings


def with_columns(given: Overrides, row: Configuration) -> Overrides:
    """The protocol's overrides, after those that this row's columns add."""
    settings = column_settings(row)
    if row.verl_trainer:
        settings[USE_V1] = row.verl_trainer == "v1"
    own = [f"{key}={spell(value)}" for key, value in settings.items()]
    return Overrides([*own, *(each.argument for each in given.entries)]) if own else given


def as_launched(row: Configuration, given: Overrides) -> Configuration:
    """The row with what the protocol's overrides, and rlvram itself, change in its columns."""
    changes = overridden_columns(given)
    if row.gpu_count == 1 and row.lora_rank and row.layered_summon:
        changes.setdefault("layered_summon", False)
    return row.model_copy(update=changes)


def with_forced_lengths(row: Configuration, given: Overrides) -> Configuration:
    """The row, with force_response_length on if an override turns on its key."""
    if given.flag(LATER_KEYS["force_response_length"]):
        return row.model_copy(update={"force_response_length": True})
    return row


def contradictions(rows: Sequence[Configuration], given: Overrides) -> Iterator[tuple[str, str]]:
    """A cause and a fix for each column that an override would silently replace.

    A column that has its default in every row may never have been written, so it gives way.
    """
    for column, value in overridden_columns(given).items():
        values = {getattr(row, column) for row in rows}
        if values not in ({value}, {_FIELDS[column].default}):
            cause = f"makes {column} {value} in every run, against the configurations."
            yield cause, "remove the override, or the column."


def overridden_columns(given: Overrides) -> dict[str, object]:
    columns: dict[str, object] = {}
    for name, key in LATER_KEYS.items():
        if (text := given.texts.get(key)) is None:
            continue
        with suppress(ValueError):  # such as `${...}`, which only verl resolves
            if isinstance(_FIELDS[name].default, bool):
                columns[name] = parse_flag(text)
            else:
                columns[name] = text if name == "strategy" else parse_integer(text)
    if USE_V1 in given.texts:
        columns["verl_trainer"] = "v1" if given.flag(USE_V1, True) else "legacy"
    enable = f"{CRITIC}.enable"
    if ADVANTAGE in given.texts or given.texts.get(enable, "null") != "null":
        has_critic = given.flag(enable, given.texts.get(ADVANTAGE) == "gae")
        columns["algorithm"] = "ppo" if has_critic else "grpo"
    return columns
