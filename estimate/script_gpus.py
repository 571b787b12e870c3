"""How many nodes and GPUs a run of a user's script needs."""

import math
import re

from ..protocols.errors import InputError, Problem
from ..protocols.sbatch_header import Header
from ..protocols.verl.keys import COLUMN_KEYS, STACK_KEYS
from ..protocols.verl.scripts.reading import Script

_VERLS_GPUS = 8  # on a node, where a script gives no number


def nodes_and_gpus(
    script: Script, header: Header, chosen_gpus: int | None, chosen_nodes: int | None
) -> tuple[int, int]:
    """The GPUs are those of all nodes. A chosen number fills nodes of the script's own size."""
    key = STACK_KEYS["nodes"]
    nodes = _count(script, key) or (_may_set(script, key) and header.count("nodes")) or 1
    on_a_node = _trainers_gpus_on_a_node(script, header)
    if chosen_gpus:
        filled = math.ceil(chosen_gpus / (on_a_node or _VERLS_GPUS))
        return chosen_nodes or (1 if nodes == 1 else filled), chosen_gpus
    if not on_a_node:
        raise InputError(Problem("script", "does not show how many GPUs it uses.", "give --gpus."))
    return nodes, nodes * on_a_node


def _trainers_gpus_on_a_node(script: Script, header: Header) -> int | None:
    key = COLUMN_KEYS["gpu_count"][0]
    if own := _count(script, key):
        return own
    if header.gpus and header.gpus.per_node:
        return header.gpus.per_node
    return None if _may_set(script, key) else _VERLS_GPUS


def _count(script: Script, key: str) -> int | None:
    text = script.text(key) or ""
    return int(text) if re.fullmatch(r"[1-9]\d{0,3}", text) else None


def _may_set(script: Script, key: str) -> bool:
    return bool(script.unread) or any(key in word for word in script.launch.arguments)
