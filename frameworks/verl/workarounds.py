"""Settings that rlvram changes for a configuration, because verl would fail with the usual ones."""

import json
import math
from pathlib import Path

from ...protocols.configuration import Configuration
from .keys import LATER_KEYS, ROLLOUT, STACK_KEYS, VERL_DEFAULTS
from .overrides import Overrides

LAYERED_SUMMON = LATER_KEYS["layered_summon"]
BUCKET_MIB = STACK_KEYS["bucket_mib"]
AGENT_WORKERS, DEFAULT_AGENT_WORKERS = f"{ROLLOUT}.agent.num_workers", 8


def safe_settings(row: Configuration) -> dict[str, object]:
    """What this configuration needs changed in the fixed settings, by Hydra key."""
    settings: dict[str, object] = {}
    if row.gpu_count == 1:
        settings[LAYERED_SUMMON] = False
    # Only the V1 trainer can give its agent workers unequal shares of the sequences.
    workers = math.gcd(DEFAULT_AGENT_WORKERS, row.train_batch_size * row.rollout_n)
    if workers != DEFAULT_AGENT_WORKERS:
        settings[AGENT_WORKERS] = workers
    return settings


def settings_before_0_8(row: Configuration, given: Overrides, folder: Path) -> dict[str, object]:
    """Without layered summon, 0.7.1 also sends vLLM the base weights, each in one bucket."""
    resends = not row.lora_rank or (row.free_cache_engine and not is_layered(row, given))
    shape = model_shape(folder)
    fp32_embedding_mib = math.ceil(shape.get("vocab_size", 0) * shape.get("hidden_size", 0) / 2**18)
    too_large = fp32_embedding_mib > int(VERL_DEFAULTS[BUCKET_MIB])
    if too_large and (resends or has_dummy_weights(given)):
        return {BUCKET_MIB: fp32_embedding_mib}
    return {}


def is_layered(row: Configuration, given: Overrides) -> bool:
    """Whether the run gathers its adapters layer by layer, which verl calls layered summon."""
    usual = row.layered_summon and row.gpu_count > 1
    return row.lora_rank > 0 and given.flag(LAYERED_SUMMON, usual)


def has_dummy_weights(given: Overrides) -> bool:
    return "dummy" in given.texts.get(STACK_KEYS["load_format"], "")


def model_shape(folder: Path) -> dict[str, int]:
    """The sizes in config.json. A file that cannot be read rules nothing out."""
    try:
        config = json.loads((folder / "config.json").read_bytes())
        merged = {**(config.get("text_config") or {}), **config}
    except (OSError, ValueError, AttributeError, TypeError):
        return {}
    return {key: size for key, size in merged.items() if isinstance(size, int) and size > 0}
