"""Write and freeze the search for a user's script."""

import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ...estimate.launches import arguments_reading
from ...estimate.script_protocol import Resources, script_protocol
from ...launch.trainer import trainer_for
from ...monitors.devices.base import DeviceError, SourceSpec, find_vendor, open_source
from ...protocols.configuration import Configuration
from ...protocols.errors import InputError, Problem, refuse
from ...protocols.hashing import sha256_of_file, sha256_of_json
from ...protocols.planning.configuration_rows import build_configurations, unknown_settings
from ...protocols.planning.load import load_plan, plan_from_content
from ...protocols.planning.plan import Plan
from ...protocols.search.candidates import MAX_CANDIDATES, MAX_RUNS, SPEED
from ...protocols.verl.scripts.checks import batch_problems
from ...protocols.verl.scripts.columns import without_defaults
from ...protocols.verl.scripts.reading import Script, read_command
from ...protocols.verl.stack import Stack
from ...slurm.site import Site
from ..freeze.pin import freeze
from ..freeze.predictions import PredictionSources
from .axes import BASELINE, Columns, candidate_rows

SCREENING_RUNS = 8  # by default, beside those that confirm the answer


@dataclass(frozen=True)
class FitRequest:
    """What the user asks `fit` for. The script runs in the current folder."""

    script: Path
    arguments: Sequence[str] = ()
    resources: Resources = field(default_factory=Resources)
    maximize: str = SPEED
    varied: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    fixed: Mapping[str, Any] = field(default_factory=dict)  # columns of every candidate
    seeds: int = 3
    max_runs: int | None = None
    max_gpu_hours: float | None = None
    is_local: bool = False


def draft_search(request: FitRequest, site: Site) -> Plan:
    """Checked, and not yet written. Its path changes with the request and the script's files."""
    folder = Path.cwd()
    seeds = range(1, request.seeds + 1)
    resources = _with_own_gpu(request.resources) if request.is_local else request.resources
    document = script_protocol(
        request.script, folder, resources, seeds=seeds, arguments=request.arguments
    )
    if request.is_local:  # the usual request to Slurm would only refuse a smaller workstation
        document |= {
            "cpus_per_task": resources.cpus or 1,
            "host_memory_mib": resources.host_memory_mib,
        }
    script = read_command(document["script"], folder, os.environ)
    notes: list[str] = []
    rows = _rows(request, script, document, notes)
    cap = document["resource_cap"]
    hours = document["allocation_gpus"] * cap["wall_minutes_per_allocation"] / 60
    runs = min(_most_runs(request, hours), len(rows) * request.seeds)
    search = {"maximize": request.maximize, "max_runs": runs}
    document |= {
        "configurations": rows,
        "design": "search",
        "search": search | ({"baseline": BASELINE} if request.maximize == SPEED else {}),
        "resource_cap": cap | {"maximum_reserved_gpu_hours": runs * hours},
    }
    # The arguments too, as the user's environment may change them with no change to a file.
    launch = [list(map(sha256_of_file, script.launch.files)), script.launch.arguments]
    stem = re.sub(r"\W+", "_", request.script.stem, flags=re.ASCII)[:40]
    name = f"fit-{stem}-{sha256_of_json([document, launch])[:8]}.json"
    plan = plan_from_content(json.dumps(document).encode(), folder / name)
    refuse(trainer_for(plan, site).plan_problems())
    return replace(plan, warnings=[*plan.warnings, *notes])


def frozen_search(draft: Plan, site: Site) -> Plan:
    """The same request finds its protocol again, and so goes on with the same campaign."""
    if draft.path.exists():
        return load_plan(draft.path)
    try:
        return freeze(draft, site, draft.path, PredictionSources())
    except InputError as error:
        plan = freeze(draft, site, draft.path, PredictionSources(built_in=False))
        first = error.problems[0]
        note = f"The search has no prediction to guide it. {first.place}: {first.cause}"
        return replace(plan, warnings=[*plan.warnings, note])


def _with_own_gpu(resources: Resources) -> Resources:
    """This machine's GPU, unless the user named one."""
    if resources.accelerator or resources.capacity_mib or resources.device == "host":
        return resources
    with suppress(DeviceError):
        for gpu in open_source(SourceSpec(kind=resources.device or find_vendor())).devices()[:1]:
            return replace(
                resources, accelerator=gpu["name"], capacity_mib=round(gpu["capacity_mib"])
            )
    return resources


def _rows(
    request: FitRequest, script: Script, document: Mapping[str, Any], notes: list[str]
) -> list[Columns]:
    refuse(unknown_settings([("--vary", dict(request.varied)), ("--set", dict(request.fixed))]))
    if math.prod(map(len, request.varied.values())) > MAX_CANDIDATES:
        cause = f"gives more than {MAX_CANDIDATES:,} candidates."
        raise InputError(Problem("--vary", cause, "give fewer values."))
    steps = document["configurations"][0]["total_training_steps"]
    fixed = {"total_training_steps": steps, **request.fixed}
    given = {"gpu_count": document["allocation_gpus"], **fixed}
    own, stack = _own_settings(script, given)
    if own.total_training_steps < steps:
        cause = "is too few: the second step is the first to meet the optimizer's state."
        raise InputError(Problem("total_training_steps", cause, f"give {steps} or more."))

    if "model_id" in request.varied:
        raise InputError(Problem("--vary model_id", "is no setting.", "fit each model on its own."))
    if "train_batch_size" in {request.maximize, *request.varied, *request.fixed}:
        notes.append("train_batch_size also sets ppo_mini_batch_size, to the same value.")

    on_gpus = request.resources.device != "host"
    rows = candidate_rows(own, stack, request.maximize, request.varied, fixed, on_gpus)
    nodes = document.get("allocation_nodes", 1)
    problems = [_refusals({**given, **row}, script, nodes) for row in rows[1:]]
    kept = [rows[0], *(row for row, found in zip(rows[1:], problems, strict=True) if not found)]
    if refused := [found[0] for found in problems if found]:
        first = f"{refused[0].place}: {refused[0].cause}"
        notes.append(f"verl would refuse {len(refused)} more candidates, such as {first}")
    return [{"configuration_id": row["configuration_id"], **fixed, **row} for row in kept]


def _refusals(written: Columns, script: Script, nodes: int) -> list[Problem]:
    [row] = build_configurations([("--vary", written)])
    return batch_problems(without_defaults(row, written), script, nodes=nodes)


def _own_settings(script: Script, given: Columns) -> tuple[Configuration, Stack]:
    refuse(script.unread)
    try:  # the model plays no part in the choice of candidates
        columns, stack = arguments_reading(
            script.launch.arguments, {"model_id": "any", **given}, script.folder
        )
    except InputError as error:
        instead = " With `fit`, give its column as --set COLUMN=VALUE."
        raise InputError(
            *(
                replace(each, fix=each.fix + instead * ("=VALUE" in each.fix))
                for each in error.problems
            )
        ) from None
    [own] = build_configurations([("script", {"configuration_id": BASELINE, **columns})])
    return own, stack


def _most_runs(request: FitRequest, hours_a_run: float) -> int:
    if request.max_gpu_hours is None:
        return request.max_runs or SCREENING_RUNS + request.seeds - 1
    affordable = int(min(request.max_gpu_hours / hours_a_run + 1e-9, MAX_RUNS))
    if affordable < request.seeds:
        cause = (
            f"is too little: a run reserves {hours_a_run:.3g} GPU-hours, and proving an answer "
            f"takes {request.seeds}."
        )
        fix = "raise it, or lower --run-minutes or --seeds."
        raise InputError(Problem("--max-gpu-hours", cause, fix))
    return min(affordable, request.max_runs or affordable)
