"""The settings that rlvram's own command gives verl for a row, beyond the published ones.

A column at its default adds nothing to the command, so an older protocol keeps its commands.
"""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...protocols.configuration import Configuration, Row
from ...protocols.reading.field_types import parse_flag, parse_integer
from .keys import (
    ADVANTAGE,
    CRITIC,
    GPUS_PER_NODE,
    LATER_KEYS,
    NODES,
    ROLLOUT,
    STACK_KEYS,
    USE_V1,
    VERL_DEFAULTS,
)
from .overrides import Overrides, spell
from .releases import Release, uses_legacy_trainer

LAYERED_SUMMON = LATER_KEYS["layered_summon"]
BUCKET_MIB = STACK_KEYS["bucket_mib"]
AGENT_WORKERS, DEFAULT_AGENT_WORKERS = f"{ROLLOUT}.agent.num_workers", 8
COLUMN_DEFAULTS = {name: field.default for name, field in Configuration.model_fields.items()}


def column_settings(row: Configuration) -> dict[str, object]:
    """The keys for the later columns that the row changes. They are the same in every release."""
    columns = vars(row)
    settings = {
        key: columns[name]
        for name, key in LATER_KEYS.items()
        if columns[name] != COLUMN_DEFAULTS[name]
    }
    if row.algorithm == "ppo":
        settings[ADVANTAGE] = "gae"
    return settings


def node_settings(gpu_count: int, nodes: int) -> dict[str, object]:
    """The keys for a run's GPUs. `gpu_count` covers all the nodes, and verl counts those of one."""
    return {GPUS_PER_NODE: gpu_count // nodes, NODES: nodes}


def stack_overrides(overrides: Sequence[str], nodes: int) -> list[str]:
    """A protocol's overrides with its number of nodes, which a prediction must also know."""
    return [*overrides, f"{NODES}={nodes}"] if nodes > 1 else list(overrides)


def release_settings(row: Configuration, release: Release) -> dict[str, object]:
    """The keys for the critic and the choice of trainer, which differ between releases."""
    settings: dict[str, object] = {}
    if row.algorithm == "ppo":  # the critic follows the actor; `stack.critic_of` predicts this one
        settings = {
            f"{CRITIC}.strategy": row.strategy,
            f"{CRITIC}.model.use_remove_padding": True,
            f"{CRITIC}.ppo_micro_batch_size_per_gpu": row.actor_micro_batch,
            f"{release.critic_fsdp_section}.param_offload": row.parameter_offload,
            f"{release.critic_fsdp_section}.optimizer_offload": row.optimizer_offload,
            f"{release.critic_parallel_section}.ulysses_sequence_parallel_size": (
                row.sequence_parallel_size
            ),
        }
        if row.use_dynamic_bsz:
            settings[f"{CRITIC}.ppo_max_token_len_per_gpu"] = row.max_tokens_per_gpu
            if release.has_engine_workers:  # the V1 trainer takes this one for the update too
                settings[f"+{CRITIC}.ppo_infer_max_token_len_per_gpu"] = row.max_tokens_per_gpu
    if release.has_v1_trainer and (row.verl_trainer or uses_legacy_trainer(row)):
        settings[USE_V1] = not uses_legacy_trainer(row)
    return settings


def safe_settings(row: Configuration) -> dict[str, object]:
    """The keys to change for this row, because verl would fail with the published values."""
    settings: dict[str, object] = {}
    if row.gpu_count == 1:
        settings[LAYERED_SUMMON] = False
    # Only the V1 trainer can give its agent workers unequal shares of the sequences.
    workers = math.gcd(DEFAULT_AGENT_WORKERS, row.train_batch_size * row.rollout_n)
    if workers != DEFAULT_AGENT_WORKERS:
        settings[AGENT_WORKERS] = workers
    return settings


def bucket_settings(row: Configuration, given: Overrides, folder: Path) -> dict[str, object]:
    """Enlarge the weight sync's bucket to hold the embedding, if the base weights are sent."""
    is_sent = not row.lora_rank or (row.free_cache_engine and not is_layered(row, given))
    shape = model_shape(folder)
    fp32_embedding_mib = math.ceil(shape.get("vocab_size", 0) * shape.get("hidden_size", 0) / 2**18)
    too_large = fp32_embedding_mib > int(VERL_DEFAULTS[BUCKET_MIB])
    if too_large and (is_sent or has_dummy_weights(given)):
        return {BUCKET_MIB: fp32_embedding_mib}
    return {}


def is_layered(row: Configuration, given: Overrides) -> bool:
    """Whether the run gathers its adapters layer by layer, which verl calls layered summon."""
    usual = row.layered_summon and row.gpu_count > 1
    return row.lora_rank > 0 and given.flag(LAYERED_SUMMON, usual)


def has_dummy_weights(given: Overrides) -> bool:
    return "dummy" in given.texts.get(STACK_KEYS["load_format"], "")


def model_config(folder: Path) -> dict[str, Any]:
    """The values in config.json, with those of its text model. Empty if it cannot be read."""
    try:
        config = json.loads((folder / "config.json").read_bytes())
        return {**(config.get("text_config") or {}), **config}
    except (OSError, ValueError, AttributeError, TypeError):
        return {}


def model_shape(folder: Path) -> dict[str, int]:
    """The sizes in config.json. A file that cannot be read rules nothing out."""
    values = model_config(folder).items()
    return {key: size for key, size in values if isinstance(size, int) and size > 0}


def with_columns(given: Overrides, row: Configuration) -> Overrides:
    """The protocol's overrides, after those that this row's columns add."""
    settings = column_settings(row)
    if row.verl_trainer:
        settings[USE_V1] = row.verl_trainer == "v1"
    own = [f"{key}={spell(value)}" for key, value in settings.items()]
    return Overrides([*own, *(each.argument for each in given.entries)]) if own else given


def as_launched(row: Configuration, given: Overrides) -> Configuration:
    """The row as it really runs, after the protocol's overrides and `safe_settings`."""
    changes = overridden_columns(given)
    if row.gpu_count == 1 and row.lora_rank and row.layered_summon:
        changes.setdefault("layered_summon", False)
    return row.model_copy(update=changes)


def with_forced_lengths(row: Row, given: Overrides) -> Row:
    """The row, with force_response_length on if an override turns on its key."""
    if given.flag(LATER_KEYS["force_response_length"]):
        return row.model_copy(update={"force_response_length": True})
    return row


def overridden_columns(given: Overrides) -> dict[str, object]:
    """The values that a protocol's overrides give to columns."""
    columns: dict[str, object] = {}
    for name, key in LATER_KEYS.items():
        if (text := given.texts.get(key)) is None:
            continue
        with suppress(ValueError):  # such as `${...}`, which only verl resolves
            if isinstance(COLUMN_DEFAULTS[name], bool):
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
