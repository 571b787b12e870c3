"""Write and freeze the search for a user's script."""

import json
import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ...estimate.script_protocol import Resources, script_protocol
from ...launch.trainer import trainer_for
from ...monitors.devices.base import DeviceError, SourceSpec, find_vendor, open_source
from ...protocols.errors import InputError, Problem, refuse
from ...protocols.hashing import sha256_of_file, sha256_of_json
from ...protocols.planning.load import load_plan, plan_from_content
from ...protocols.planning.plan import Plan
from ...protocols.search.candidates import MAX_RUNS, SPEED
from ...protocols.verl.scripts.reading import read_command
from ...slurm.site import Site
from ..freeze.pin import freeze
from ..freeze.predictions import PredictionSources
from .axes import BASELINE
from .candidates import search_rows
from .request import FitRequest

SCREENING_RUNS = 8  # by default, beside those that confirm the answer


def draft_search(request: FitRequest, site: Site) -> Plan:
    """Checked, and not yet written. Its path changes with the request and the script's files."""
    folder = Path.cwd()
    seeds = range(1, request.seeds + 1)
    resources = _with_own_gpu(request.resources) if request.is_local else request.resources
    document = script_protocol(
        request.script,
        folder,
        resources,
        seeds=seeds,
        arguments=request.arguments,
        allow=request.allow,
    )
    if request.is_local:  # the usual request to Slurm would only refuse a smaller workstation
        document |= {
            "cpus_per_task": resources.cpus or 1,
            "host_memory_mib": resources.host_memory_mib,
        }
    script = read_command(document["script"], folder, os.environ | site.environment, request.allow)
    notes: list[str] = []
    rows = search_rows(request, script, document, notes)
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


def checked_search(draft: Plan, request: FitRequest, site: Site, out: Path | None) -> Plan:
    return replace(draft, warnings=[])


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
