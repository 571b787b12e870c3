"""The overrides that give a script the columns of a row."""

from ...configuration import Configuration
from ..keys import COLUMN_KEYS, STACK_KEYS, USE_V1
from ..overrides import spell
from .columns import column_settings, rival_settings
from .reading import Script

_GPUS, _NODES = COLUMN_KEYS["gpu_count"][0], STACK_KEYS["nodes"]


def overrides_to_paste(row: Configuration, script: Script, nodes: int = 1) -> list[str]:
    """The Hydra overrides that give the script this row's columns, after its own arguments."""
    own = script.overrides.keys
    settings = column_settings(row, nodes)
    own_nodes = script.text(_NODES) if _NODES in own else "1"
    if (script.text(_GPUS), own_nodes) == (str(settings[_GPUS]), str(nodes)):
        del settings[_GPUS], settings[_NODES]
    for key, value in rival_settings(row).items():
        if key in own or key == USE_V1 or (script.unread and value is None):
            settings[key] = value
    return [f"{key}={spell(value)}" for key, value in settings.items()]
