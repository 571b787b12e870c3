"""Run `suggest` on options or on a script, and write the protocol that would confirm its answer."""

import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...estimate.advice.suggest import Suggestion, suggest
from ...estimate.memory.case import Case
from ...estimate.memory.host import host_request_mib
from ...estimate.predict import is_script, prepare_cases
from ...protocols.configuration import MEMORY_SETTINGS
from ...protocols.errors import InputError, Problem
from ...protocols.planning.load import plan_from_document
from ...protocols.planning.plan import Plan
from ...protocols.workloads import WORKLOADS
from .budget import CPUS_PER_GPU, resource_cap
from .script_protocol import Resources, script_protocol

_HOST_MEMORY_STEP_MIB = 32 * 1024
_COLUMNS = {"configuration_id", *MEMORY_SETTINGS, "mean_prompt_tokens", "mean_response_tokens"}
_COLUMNS -= {"model_id"}  # the protocol names the model
_NOT_IN_SCRIPT_ROWS = {"accelerator", "device_capacity_mib", "margin_limit_mib", "workload_id"}


def suggestion_with_plan(
    script: Path | None, options: Mapping[str, Any], seeds: int, path: Path
) -> tuple[Suggestion, Plan | None]:
    """`options` are those of `prepare_cases`. The protocol is to be stored at `path`."""
    fixed = set(options)
    if script:
        if not is_script(script):
            fix = "give yours, or options alone."
            raise InputError(Problem(str(script), "is no launch script.", fix))
        fixed.add("train_batch_size")  # another batch would change the script's training
    [base], estimator = prepare_cases(script, **options)
    # Without a script there is no training to keep: a size that the user gave is fixed anyway.
    suggestion = suggest(base, estimator, fixed, keeps_loss=script is not None)
    if not (cases := [option.case for option in suggestion.to_run]):
        return suggestion, None
    if script:
        document = _script_document(script, path.parent, base, cases, options, seeds)
    else:
        document = _table_document(cases, options.get("data"), seeds)
    return suggestion, plan_from_document(document, path.absolute())


def _script_document(
    script: Path,
    folder: Path,
    base: Case,
    cases: Sequence[Case],
    given: Collection[str],
    seeds: int,
) -> dict[str, Any]:
    """Each row holds the columns that the user gave, and those that differ from the script's."""
    own = base.row
    columns = {"model_id" if name == "model" else name for name in given}
    stated = {"configuration_id", *columns} - _NOT_IN_SCRIPT_ROWS
    rows = [
        {
            name: value
            for name, value in case.row.model_dump().items()
            if name in stated or (name in MEMORY_SETTINGS and value != getattr(own, name))
        }
        for case in cases
    ]
    chosen = Resources(
        accelerator=own.accelerator,
        capacity_mib=own.device_capacity_mib,
        limit_mib=own.margin_limit_mib,
        gpus=own.gpu_count if "gpu_count" in given else None,
        nodes=base.stack.nodes if "gpu_count" in given else None,
    )
    return script_protocol(script, folder, chosen, rows, range(1, seeds + 1))


def _table_document(cases: Sequence[Case], data: Path | None, seeds: int) -> dict[str, Any]:
    """Plan one claim for each case and seed. The cases share a model, a workload and a device."""
    first = cases[0]
    row, nodes = first.row, first.stack.nodes
    host_mib = max(map(host_request_mib, cases))
    local = Path(first.model.model_id).absolute()
    local = local.parent if local.is_file() else local
    document: dict[str, Any] = {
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
        "resource_cap": resource_cap(len(cases) * seeds, row.gpu_count),
        "configurations": [c.row.model_dump(include=_COLUMNS, exclude_none=True) for c in cases],
    }
    if row.workload_id not in WORKLOADS:
        train = data.absolute() if data else f"data/{row.workload_id}/train.parquet"
        document["workloads"] = {row.workload_id: {"train": str(train)}}
    return document
