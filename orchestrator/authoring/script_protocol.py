"""The protocol for a user's script: its device and allocation, from options or #SBATCH lines."""

import math
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...estimate.advice.suggest import STEPS
from ...estimate.gpus import find_gpu, gpu_asked_for, unknown_gpu_problem, vendor_of
from ...estimate.memory.case import MEASURED_GPU, Case
from ...estimate.script_gpus import Size, script_size
from ...frameworks.verl.scripts.checks import command_problems
from ...frameworks.verl.scripts.reading import read_command
from ...protocols.configuration import MEMORY_SETTINGS
from ...protocols.errors import InputError, Problem, refuse
from ...protocols.reading.encoding import read_text
from ...shell.sbatch_header import Header, parse_header
from . import templates

_PAYLOAD_SECONDS = 3600  # a real job's batches are larger than the published ones
_HOST_CAPACITY_MIB = 14000
_HOST_TRACE_GAP_MS = 10000  # two dozen processes start at once, perhaps on two cores
_MIB_PER_UNIT = {"K": 2**-10, "M": 1, "": 1, "G": 2**10, "T": 2**20}


@dataclass(frozen=True)
class Resources:
    """What the user chose. The rest comes from the script, or has a default."""

    device: str | None = None
    accelerator: str | None = None
    capacity_mib: int | None = None
    limit_mib: int | None = None
    gpus: int | None = None
    cpus: int | None = None
    host_memory_mib: int | None = None
    payload_seconds: int | None = None
    nodes: int | None = None


class UnreadSizeError(InputError):
    """The script does not show its GPUs. `size` is a guess, good enough for a dry run."""

    def __init__(self, size: Size) -> None:
        super().__init__(*filter(None, [size.unread]))
        self.size = size


def script_protocol(
    script: Path,
    folder: Path,
    resources: Resources | None = None,
    rows: Sequence[Mapping[str, Any]] = ({"configuration_id": "script"},),
    seeds: Sequence[int] = (1, 2, 3),
    arguments: Sequence[str] = (),
    allow: Sequence[str] = (),
    environment: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """A protocol to store in `folder`, where the script will run. Its cap covers every slot."""
    chosen = resources or Resources()
    name = os.path.relpath(script.absolute().parent.resolve() / script.name, folder.resolve())
    header = parse_header(read_text(script))
    words = ["bash", f"./{name}" if name.startswith(("-", "+")) else name, *arguments]
    reading = read_command(words, folder.absolute(), {**os.environ, **(environment or {})}, allow)
    refuse(command_problems(reading))
    size = script_size(reading, header)
    if size.unread and not chosen.gpus:
        raise UnreadSizeError(size)
    gpus = chosen.gpus or size.nodes * size.gpus_per_node
    nodes = chosen.nodes or size.holding(gpus)
    seconds = chosen.payload_seconds or _payload_seconds(header)
    minutes = math.ceil(seconds / 60) + templates.MINUTES_AROUND_RUNS
    document = {
        "script": words,
        "script_allow": list(allow) or None,
        "configurations": [{**row, "total_training_steps": STEPS} | dict(row) for row in rows],
        "design": "single",
        "evaluation_seeds": list(seeds),
        **_device(chosen, header),
        "allocation_nodes": nodes if nodes > 1 else None,
        "allocation_gpus": gpus,
        **_host(chosen, header, nodes, max(1, gpus // nodes)),
        "resource_cap": {
            "payload_timeout_seconds": seconds,
            "wall_minutes_per_allocation": minutes,
            "maximum_reserved_gpu_hours": math.ceil(len(rows) * len(seeds) * gpus * minutes / 60),
        },
    }
    return {key: value for key, value in document.items() if value is not None}


def suggested_protocol(
    script: Path,
    folder: Path,
    base: Case,
    cases: Sequence[Case],
    given: Collection[str],
    seeds: int,
) -> dict[str, Any]:
    """Its rows hold the columns in which a case differs from `base`, and those in `given`."""
    of_protocol = {"accelerator", "device_capacity_mib", "margin_limit_mib", "workload_id"}
    stated = {"configuration_id", *given} - of_protocol
    rows = [
        {
            name: value
            for name, value in case.row.model_dump().items()
            if name in stated or (name in MEMORY_SETTINGS and value != getattr(base.row, name))
        }
        for case in cases
    ]
    row = base.row
    chosen = Resources(
        None,
        row.accelerator,
        row.device_capacity_mib,
        row.margin_limit_mib,
        row.gpu_count if "gpu_count" in given else None,
        nodes=base.stack.nodes if "gpu_count" in given else None,
    )
    return script_protocol(script, folder, chosen, rows, range(1, seeds + 1))


def requested_gpu(script: Path) -> str | None:
    """The GPU that the script's #SBATCH lines name."""
    return _named_gpu(parse_header(read_text(script)))


def _named_gpu(header: Header) -> str | None:
    gpu_type = header.gpus.gpu_type if header.gpus else None
    return gpu_asked_for(gpu_type, header.options.get("constraint"))


def _device(chosen: Resources, header: Header) -> dict[str, Any]:
    name, capacity = chosen.accelerator, chosen.capacity_mib
    keys: dict[str, Any] = {"accelerator": name}
    named = name or _named_gpu(header) or ""
    is_amd = (chosen.device or vendor_of(named)) == "amd"
    if is_amd and not (named or capacity):
        raise InputError(Problem("--accelerator", "is missing.", "name the AMD GPU, as MI300X."))
    if chosen.device == "host":
        keys = {"device": "host", "max_trace_gap_ms": _HOST_TRACE_GAP_MS}
        capacity = capacity or _HOST_CAPACITY_MIB
    elif not capacity:
        name = named or MEASURED_GPU
        if not (gpu := find_gpu(name)):
            raise InputError(unknown_gpu_problem("--accelerator or #SBATCH", name))
        capacity = gpu.capacity_mib
        # Nodes are held to the full name, so a short one such as H100 gives only the size.
        keys = {"accelerator": name if name.startswith(("NVIDIA ", "Tesla ", "AMD ")) else None}
    keys = {"device": "amd"} | keys if is_amd else keys
    limit = chosen.limit_mib or int(capacity * templates.MARGIN)
    return keys | {"device_capacity_mib": capacity, "memory_margin_limit_mib": limit}


def _host(chosen: Resources, header: Header, nodes: int, gpus: int) -> dict[str, int | None]:
    def size_mib(name: str) -> int:
        size = re.fullmatch(r"(\d{1,12})([KMGT]?)B?", header.options.get(name, "").upper())
        return math.ceil(int(size[1]) * _MIB_PER_UNIT[size[2]]) if size else 0

    on_gpus = chosen.device != "host"
    tasks = header.tasks_on_a_node(nodes, gpus)
    cpus = chosen.cpus or tasks * header.count("cpus-per-task")
    cpus = cpus or gpus * header.count("cpus-per-gpu")
    cpus = cpus or max(tasks, gpus * templates.CPUS_PER_GPU if on_gpus else 1)
    asked = size_mib("mem") or gpus * size_mib("mem-per-gpu") or cpus * size_mib("mem-per-cpu")
    usual = gpus * templates.HOST_MIB_PER_GPU if on_gpus else None
    return {"cpus_per_task": cpus, "host_memory_mib": chosen.host_memory_mib or asked or usual}


def _payload_seconds(header: Header) -> int:
    """The default, or less if the script's own job is shorter."""
    parts = re.fullmatch(r"(\d{1,6})(?::(\d\d?))?(?::(\d\d?))?", header.options.get("time", ""))
    if not parts:  # with days, it is longer than the default
        return _PAYLOAD_SECONDS
    minutes = int(parts[1]) * 60 + int(parts[2]) if parts[3] else int(parts[1])
    seconds = (minutes - templates.MINUTES_AROUND_RUNS) * 60
    return seconds if 0 < seconds < _PAYLOAD_SECONDS else _PAYLOAD_SECONDS
