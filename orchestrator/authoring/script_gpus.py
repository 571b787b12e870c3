"""The GPUs that a user's script asks for: which model, and how many on how many nodes."""

import math
from dataclasses import dataclass

from ...estimate.gpus import gpu_asked_for
from ...frameworks.verl.keys import GPUS_PER_NODE, NODES
from ...frameworks.verl.scripts.reading import Script
from ...frameworks.verl.scripts.settings import script_settings
from ...protocols.errors import Problem
from ...shell.sbatch_header import Header

_DEFAULT_GPUS_PER_NODE = 8  # verl's


@dataclass(frozen=True)
class Size:
    """The nodes that a script's run needs, all of one size."""

    nodes: int
    gpus_per_node: int
    unread: Problem | None = None  # why the size is only a guess

    def nodes_for(self, gpus: int) -> int:
        """How many nodes it takes to run the script on another number of GPUs."""
        return 1 if self.nodes == 1 else math.ceil(gpus / self.gpus_per_node)


def requested_gpu(
    header: Header, gpu_type: str | None = None, constraint: str | None = None
) -> str | None:
    """Name the GPU that Slurm is asked for. A site's type and constraint replace the header's."""
    own_type = header.gpus.gpu_type if header.gpus else None
    return gpu_asked_for(gpu_type or own_type, constraint or header.options.get("constraint"))


def script_size(script: Script, header: Header) -> Size:
    """Count the GPUs of all of verl's roles. The header counts where the settings do not tell."""
    settings = script_settings(script)
    header_gpus = header.gpus.per_node if header.gpus else None

    def is_unread(key: str) -> bool:
        return bool(script.unread) or (settings.has(key) and not settings.count(key))

    nodes = (header.count("nodes") if is_unread(NODES) else settings.count(NODES)) or 1
    own = settings.count(GPUS_PER_NODE)
    if own == _DEFAULT_GPUS_PER_NODE and GPUS_PER_NODE not in script.overrides.texts:
        own = None
    gpus_per_node = own or header_gpus or _DEFAULT_GPUS_PER_NODE
    unread = ["it"] if is_unread(GPUS_PER_NODE) and not header_gpus else []
    if pools := settings.other_pools:
        groups = [gpus_per_node] * nodes
        for pool in pools:
            groups += [pool.gpus_per_node or gpus_per_node] * (pool.nodes or 1)
            if not (pool.nodes and pool.gpus_per_node):
                unread.append(f"its {pool.role}")
        node_size = header_gpus or (gpus_per_node if nodes > 1 else _DEFAULT_GPUS_PER_NODE)
        used = _pack_onto_nodes(groups, node_size)
        nodes, gpus_per_node = len(used), max(used)
    if not unread:
        return Size(nodes, gpus_per_node)
    cause = f"does not show how many GPUs {unread[0]} uses."
    return Size(nodes, gpus_per_node, Problem("script", cause, "give --gpus, for all its roles."))


def _pack_onto_nodes(groups: list[int], node_size: int) -> list[int]:
    """Count the GPUs in use on each node. verl never splits a group, but groups share nodes."""
    size, used = max(node_size, *groups), list[int]()
    for group in sorted(groups, reverse=True):
        with_room = [node for node, gpus in enumerate(used) if gpus + group <= size]
        if with_room:
            used[with_room[0]] += group
        else:
            used.append(group)
    return used
