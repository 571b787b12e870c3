"""A protocol that measures suggested settings."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...estimate.memory.case import Case
from ...estimate.memory.host import host_request_mib
from ...protocols.configuration import MEMORY_SETTINGS
from ...protocols.planning.load import plan_from_content
from ...protocols.planning.plan import Plan
from ...protocols.workloads import WORKLOADS
from .templates import CPUS_PER_GPU, PAYLOAD_SECONDS

_WALL_MINUTES = 30
_HOST_MEMORY_STEP_MIB = 32 * 1024
_COLUMNS = {"configuration_id", *MEMORY_SETTINGS, "mean_prompt_tokens", "mean_response_tokens"}
_COLUMNS -= {"model_id"}  # the protocol names the model


def confirmation_plan(cases: Sequence[Case], seeds: int, data: Path | None, path: Path) -> Plan:
    """One claim for each case and seed; the cases share a model, a workload and a device."""
    first = cases[0]
    row, nodes = first.row, first.stack.nodes
    host_mib = max(map(host_request_mib, cases))
    local = Path(first.model.model_id).absolute()
    local = local.parent if local.is_file() else local
    protocol: dict[str, Any] = {
        "group": "suggested",
        "rationale": "Measure the settings that `rlvram suggest` ranked first.",
        "model": str(local) if local.is_dir() else first.model.model_id,
        "model_revision": first.model.revision,
        "design": "single",
        "evaluation_seeds": list(range(1, seeds + 1)),
        "device": "amd" if first.is_amd else None,
        "accelerator": row.accelerator,
        "device_capacity_mib": first.capacity_mib,
        "memory_margin_limit_mib": first.margin_limit_mib,
        "allocation_nodes": nodes if nodes > 1 else None,
        "allocation_gpus": row.gpu_count,
        "cpus_per_task": CPUS_PER_GPU * (row.gpu_count // nodes),
        "host_memory_mib": math.ceil(host_mib / _HOST_MEMORY_STEP_MIB) * _HOST_MEMORY_STEP_MIB,
        "resource_cap": {
            "wall_minutes_per_allocation": _WALL_MINUTES,
            "payload_timeout_seconds": PAYLOAD_SECONDS,
            "maximum_reserved_gpu_hours": len(cases) * seeds * row.gpu_count * _WALL_MINUTES / 60,
        },
        "configurations": [c.row.model_dump(include=_COLUMNS, exclude_none=True) for c in cases],
    }
    if row.workload_id not in WORKLOADS:
        train = data.absolute() if data else f"data/{row.workload_id}/train.parquet"
        protocol["workloads"] = {row.workload_id: {"train": str(train)}}
    stated = {key: value for key, value in protocol.items() if value is not None}
    return plan_from_content(json.dumps(stated, indent=2).encode() + b"\n", path.absolute())
