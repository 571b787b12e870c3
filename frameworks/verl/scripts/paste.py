"""The overrides that a user can paste after a script's arguments, to apply a row."""

from collections.abc import Mapping, Sequence
from typing import Any

from ....protocols.configuration import Row
from ..keys import COLUMN_KEYS, GPUS_PER_NODE, NODES
from ..launched import node_settings
from ..overrides import spell
from .columns import SAMPLES_KEY, given_values, rival_keys
from .reading import Script
from .settings import ScriptSettings, script_settings

# These only make a trial short, or prove its worst case. In training they would do harm.
_ONLY_OF_A_TRIAL = (SAMPLES_KEY, *COLUMN_KEYS["force_response_length"])


def proven_overrides(applied: Mapping[str, Mapping[str, Any]], script: Script) -> list[str]:
    """The overrides that a finished run really applied for its columns.

    `applied` is from the run's record: each key's `value`, and whether the key `existed`.
    """
    values = {key: each["value"] for key, each in applied.items() if key not in _ONLY_OF_A_TRIAL}
    return [
        f"{'' if applied[key]['existed'] else '++'}{key}={spell(value)}"
        for key, value in _without_own_gpus(values, script_settings(script)).items()
    ]


def overrides_to_paste(
    row: Row, script: Script, nodes: int = 1, added: Sequence[str] = ()
) -> list[str]:
    """The overrides for a row that has not run, as far as the script and those `added` tell."""
    settings = script_settings(script, *added)
    values: dict[str, object] = {}
    for column, value in given_values(row).items():
        keys = settings.engine.keys(column)
        values |= dict.fromkeys(keys, value)
        for key, replacement in rival_keys(column, value).items():
            if keys and settings.is_set_apart(key, keys[0]):
                values[key] = replacement
    if not settings.other_pools:
        values |= node_settings(row.gpu_count, nodes)
    return [f"{key}={spell(value)}" for key, value in _without_own_gpus(values, settings).items()]


def _without_own_gpus(values: dict[str, Any], settings: ScriptSettings) -> dict[str, Any]:
    """Leave out the number of GPUs and nodes, if the script has those already."""
    sizes = (GPUS_PER_NODE, NODES)
    if all(values.get(key) == settings.count(key) for key in sizes):
        return {key: value for key, value in values.items() if key not in sizes}
    return values
