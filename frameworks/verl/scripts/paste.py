"""The overrides that a user can paste after a script's arguments, to apply a row."""

from collections.abc import Sequence
from typing import Any

from ....protocols.configuration import Row
from ..keys import COLUMN_KEYS, GPUS_PER_NODE, NODES
from ..launched import node_settings
from ..overrides import spell
from ..stage_keys import OLDER_WORKERS, STAGE_COLUMNS, is_unlisted
from .batches import Batches
from .columns import given_values, rival_keys, row_columns
from .reading import Script
from .settings import ScriptSettings, script_settings


def overrides_to_paste(
    row: Row, script: Script, nodes: int = 1, added: Sequence[str] = ()
) -> list[str]:
    """The overrides for a row that has not run, as far as the script and those `added` tell."""
    settings = script_settings(script, *added)
    values: dict[str, object] = {}
    for column, value in given_values(row).items():
        keys = settings.keys(column) if column in STAGE_COLUMNS else settings.engine.keys(column)
        values |= dict.fromkeys(keys, value)
        for key, replacement in rival_keys(column, value).items():
            if keys and settings.is_set_apart(key, keys[0]):
                values[key] = replacement
    if not settings.other_pools:
        values |= node_settings(row.gpu_count, nodes)
    if row.use_dynamic_bsz is not None and settings.runner != OLDER_WORKERS:
        values = _demanded_by_a_switch(Batches(settings, row_columns(row))) | values
    return [
        f"{'++' if is_unlisted(key, settings.critic_section) else ''}{key}={spell(value)}"
        for key, value in _without_own_gpus(values, settings).items()
    ]


def _demanded_by_a_switch(batches: Batches) -> dict[str, object]:
    """What verl's validation demands beside a new use_dynamic_bsz. The hook adds the same."""
    settings, own = batches.settings, batches.columns
    values: dict[str, object] = {}
    if own["rollout_logprob_dynamic_bsz"] != own["use_dynamic_bsz"]:
        values = dict.fromkeys(settings.keys("rollout_logprob_dynamic_bsz"), own["use_dynamic_bsz"])
    if own["use_dynamic_bsz"]:
        return values
    unread = []  # micro batches that must be set, although their pass has dynamic batches
    if batches.has_reference and own["ref_logprob_dynamic_bsz"]:
        unread.append(COLUMN_KEYS["ref_logprob_micro_batch"][0])
    is_apart = settings.is_set_apart("critic.use_dynamic_bsz", COLUMN_KEYS["use_dynamic_bsz"][0])
    if batches.has_critic and not (is_apart and settings.flag("critic.use_dynamic_bsz")):
        unread.append("critic.ppo_micro_batch_size_per_gpu")
    for key in unread:
        if settings.is_null(key) and settings.is_null(key.removesuffix("_per_gpu")):
            values[key] = 1
    return values


def _without_own_gpus(values: dict[str, Any], settings: ScriptSettings) -> dict[str, Any]:
    """Leave out the number of GPUs and nodes, if the script has those already."""
    sizes = (GPUS_PER_NODE, NODES)
    if all(values.get(key) == settings.count(key) for key in sizes):
        return {key: value for key, value in values.items() if key not in sizes}
    return values
