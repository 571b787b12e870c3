"""How many nodes and GPUs a run of a user's script needs, with those of all its roles."""

import math
from dataclasses import dataclass

from ..frameworks.verl.scripts.reading import Script
from ..frameworks.verl.scripts.settings import GPUS_PER_NODE, NODES, ScriptSettings
from ..protocols.errors import Problem
from ..shell.sbatch_header import Header

_VERLS_GPUS = 8  # on a node, where a script gives no number


@dataclass(frozen=True)
class Size:
    """The nodes that a script's run needs, all of one size."""

    nodes: int
    gpus_per_node: int
    unread: Problem | None = None  # why the size is only a guess

    def holding(self, gpus: int) -> int:
        """The nodes for another number of GPUs."""
        return 1 if self.nodes == 1 else math.ceil(gpus / self.gpus_per_node)


def script_size(script: Script, header: Header) -> Size:
    """The #SBATCH lines count only where the script's own values do not tell."""
    settings = ScriptSettings(script)
    asked = header.gpus.per_node if header.gpus else None

    def is_unread(key: str) -> bool:
        return bool(script.unread) or (settings.has(key) and not settings.count(key))

    nodes = (header.count("nodes") if is_unread(NODES) else settings.count(NODES)) or 1
    own = settings.count(GPUS_PER_NODE)
    is_default = own == _VERLS_GPUS and GPUS_PER_NODE not in script.overrides.texts
    on_a_node = (None if is_default else own) or asked or _VERLS_GPUS
    unread = ["it"] if is_unread(GPUS_PER_NODE) and not asked else []
    if pools := settings.other_pools:
        groups = [on_a_node] * nodes
        for pool in pools:
            groups += [pool.gpus_per_node or on_a_node] * (pool.nodes or 1)
            unread += [] if pool.nodes and pool.gpus_per_node else [f"its {pool.role}"]
        loads = _packed(groups, asked or (on_a_node if nodes > 1 else _VERLS_GPUS))
        nodes, on_a_node = len(loads), max(loads)
    if not unread:
        return Size(nodes, on_a_node)
    cause = f"does not show how many GPUs {unread[0]} uses."
    return Size(nodes, on_a_node, Problem("script", cause, "give --gpus, for all its roles."))


def _packed(groups: list[int], node_size: int) -> list[int]:
    """The GPUs in use on each node. verl keeps a group on one node, and groups may share one."""
    size, loads = max(node_size, *groups), list[int]()
    for group in sorted(groups, reverse=True):
        with_room = [at for at, load in enumerate(loads) if load + group <= size]
        if with_room:
            loads[with_room[0]] += group
        else:
            loads.append(group)
    return loads
