"""Write the protocol for a user's script, with resources from the options or its #SBATCH lines."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...estimate.advice.suggest import STEPS
from ...estimate.gpus import (
    find_gpu,
    gpu_asked_for,
    unknown_gpu_problem,
    usual_margin_limit_mib,
    vendor_of,
)
from ...estimate.memory.case import MEASURED_GPU
from ...frameworks.verl.keys import GPUS_PER_NODE, NODES
from ...frameworks.verl.scripts.checks import command_problems
from ...frameworks.verl.scripts.reading import Script, read_command
from ...frameworks.verl.scripts.settings import script_settings
from ...protocols.errors import InputError, Problem, refuse
from ...protocols.timing import MINUTES_AROUND_RUNS
from ...shell.sbatch_header import Header, read_header
from .budget import CPUS_PER_GPU, HOST_MIB_PER_GPU, resource_cap

_DEFAULT_GPUS_PER_NODE = 8  # verl's
_PAYLOAD_SECONDS = 3600  # or less, if the script's own job is shorter
_HOST_CAPACITY_MIB = 14000
_HOST_TRACE_GAP_MS = 10000  # two dozen processes start at once, perhaps on two cores
AS_WRITTEN = ({"configuration_id": "script"},)  # one row that changes nothing


@dataclass(frozen=True)
class Size:
    """The nodes that a script's run needs, all of one size."""

    nodes: int
    gpus_per_node: int
    unread: Problem | None = None  # why the size is only a guess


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


@dataclass(frozen=True)
class Resources:
    """The resources that the user chose. The others come from the script, or have a default."""

    device: str | None = None
    accelerator: str | None = None
    capacity_mib: int | None = None
    limit_mib: int | None = None
    gpus: int | None = None
    cpus: int | None = None
    host_memory_mib: int | None = None
    payload_seconds: int | None = None
    nodes: int | None = None


@dataclass(frozen=True)
class UserScript:
    """All that one reading of a launch script tells."""

    script: Script
    header: Header
    size: Size

    def protocol(
        self, chosen: Resources, rows: Sequence[Mapping[str, Any]], seeds: Sequence[int]
    ) -> dict[str, Any]:
        """A protocol that runs each row on each seed, with a cap that covers them all."""
        size, header = self.size, self.header
        if size.unread and not chosen.gpus:
            raise InputError(size.unread)
        gpus = chosen.gpus or size.nodes * size.gpus_per_node
        nodes = chosen.nodes or (1 if size.nodes == 1 else math.ceil(gpus / size.gpus_per_node))
        seconds = (header.time_limit_minutes - MINUTES_AROUND_RUNS) * 60
        if chosen.payload_seconds or not 0 < seconds < _PAYLOAD_SECONDS:
            seconds = chosen.payload_seconds or _PAYLOAD_SECONDS
        document = {
            "script": list(self.script.words),
            "script_allow": list(self.script.allow) or None,
            "configurations": [{**row, "total_training_steps": STEPS} | dict(row) for row in rows],
            "design": "single",
            "evaluation_seeds": list(seeds),
            **_device_keys(chosen, header),
            "allocation_nodes": nodes if nodes > 1 else None,
            "allocation_gpus": gpus,
            **_host_keys(chosen, header, nodes, max(1, gpus // nodes)),
            "resource_cap": resource_cap(len(rows) * len(seeds), gpus, seconds),
        }
        return {key: value for key, value in document.items() if value is not None}


def read_user_script(
    path: Path,
    folder: Path,
    environment: Mapping[str, str],
    arguments: Sequence[str] = (),
    allow: Sequence[str] = (),
) -> UserScript:
    """Read a script as it would run in `folder`, where its protocol will be stored."""
    name = os.path.relpath(path.absolute().parent.resolve() / path.name, folder.resolve())
    header = read_header(path)
    words = ["bash", f"./{name}" if name.startswith(("-", "+")) else name, *arguments]
    script = read_command(words, folder.absolute(), environment, allow)
    refuse(command_problems(script))
    return UserScript(script, header, script_size(script, header))


def script_protocol(
    path: Path,
    folder: Path,
    resources: Resources | None = None,
    rows: Sequence[Mapping[str, Any]] = AS_WRITTEN,
    seeds: Sequence[int] = (1, 2, 3),
    allow: Sequence[str] = (),
) -> dict[str, Any]:
    """Read a script in this process's environment, and write its protocol."""
    script = read_user_script(path, folder, os.environ, allow=allow)
    return script.protocol(resources or Resources(), rows, seeds)


def _device_keys(chosen: Resources, header: Header) -> dict[str, Any]:
    capacity_mib = chosen.capacity_mib
    name = chosen.accelerator or requested_gpu(header)
    is_amd = (chosen.device or vendor_of(name)) == "amd"
    if is_amd and not (name or capacity_mib):
        raise InputError(Problem("--accelerator", "is missing.", "name the AMD GPU, as MI300X."))
    keys: dict[str, Any] = {"device": "amd" if is_amd else None, "accelerator": chosen.accelerator}
    if chosen.device == "host":
        keys = {"device": "host", "max_trace_gap_ms": _HOST_TRACE_GAP_MS}
        capacity_mib = capacity_mib or _HOST_CAPACITY_MIB
    elif not capacity_mib:
        name = name or MEASURED_GPU
        if not (gpu := find_gpu(name)):
            raise InputError(unknown_gpu_problem("--accelerator or #SBATCH", name))
        capacity_mib = gpu.capacity_mib
        # A node's GPUs must match `accelerator` exactly, so a short name such as H100 is left out.
        keys["accelerator"] = name if name.startswith(("NVIDIA ", "Tesla ", "AMD ")) else None
    limit_mib = chosen.limit_mib or usual_margin_limit_mib(capacity_mib)
    return keys | {"device_capacity_mib": capacity_mib, "memory_margin_limit_mib": limit_mib}


def _host_keys(chosen: Resources, header: Header, nodes: int, gpus: int) -> dict[str, int | None]:
    """The CPUs and the host memory of a node with this many GPUs."""
    on_gpus = chosen.device != "host"
    usual_cpus = max(header.tasks_on_a_node(nodes, gpus), gpus * CPUS_PER_GPU if on_gpus else 1)
    usual_mib = gpus * HOST_MIB_PER_GPU if on_gpus else None
    cpus = chosen.cpus or header.cpus_on_a_node(nodes, gpus) or usual_cpus
    memory_mib = chosen.host_memory_mib or header.host_memory_mib(cpus, gpus) or usual_mib
    return {"cpus_per_task": cpus, "host_memory_mib": memory_mib}
