"""Write and freeze the search for a user's script."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, count
from pathlib import Path

from ....estimate.gpus import find_gpu, gpu_asked_for, unknown_gpu_problem
from ....estimate.memory.case import MEASURED_GPU
from ....frameworks.verl.scripts.reading import read_command
from ....launch.trainer import trainer_for
from ....launch.trainers.verl.rewritten import is_named_by_allowed
from ....monitors.devices.base import Device, DeviceError, SourceSpec, find_vendor, open_source
from ....protocols.errors import InputError, Problem, refuse
from ....protocols.hashing import sha256_of_file, sha256_of_json, still_holds
from ....protocols.planning.load import load_plan, plan_from_content
from ....protocols.planning.pins import OWN_PREFIX, Pins
from ....protocols.planning.plan import Plan
from ....protocols.reading.encoding import read_text
from ....protocols.search.candidates import MAX_RUNS, SPEED
from ....shell.sbatch_header import parse_header
from ....slurm.site import Site
from ...inputs.held import changed_inputs, unseen_config_problems
from ...preflight import campaign_folder
from ...upgrade import upgrade_problems
from ..script_protocol import Resources, UnreadSizeError, script_protocol
from .axes import BASELINE
from .candidates import search_rows
from .request import FitRequest

SCREENING_RUNS = 8  # by default, beside those that confirm the answer


@dataclass(frozen=True)
class Draft(Plan):
    """A search that is made from reading alone, and is not yet written."""

    guesses: Sequence[Problem] = ()  # a dry run warns of these, and a real search is refused


def draft_search(request: FitRequest, site: Site) -> Draft:
    """`checked_search` then gives it its final path."""
    folder, notes, guesses = Path.cwd(), list[str](), list[Problem]()
    own_gpus = _own_gpus(request.resources) if request.is_local else []
    resources = _with_gpu(request, site, own_gpus, notes, guesses)
    write = partial(
        script_protocol,
        request.script,
        folder,
        seeds=range(1, request.seeds + 1),
        arguments=request.arguments,
        allow=request.allow,
        environment=site.environment,
    )
    try:
        document = write(resources)
    except UnreadSizeError as error:
        nodes = error.size.nodes
        gpus = len(own_gpus) if own_gpus and nodes == 1 else nodes * error.size.gpus_per_node
        [unread] = error.problems
        notes.append(f"The script {unread.cause} {gpus} are assumed; a real search needs --gpus.")
        guesses.append(unread)
        document = write(replace(resources, gpus=gpus, nodes=nodes))
    if request.is_local:  # the usual request to Slurm would only refuse a smaller workstation
        document |= {
            "cpus_per_task": resources.cpus or 1,
            "host_memory_mib": resources.host_memory_mib,
        }
    script = read_command(document["script"], folder, os.environ | site.environment, request.allow)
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
    files = [path for path in script.launch.files if not is_named_by_allowed(script, path)]
    digest = sha256_of_json([document, list(map(sha256_of_file, files))])
    stem = re.sub(r"\W+", "_", request.script.stem, flags=re.ASCII)[:40]
    name = f"fit-{stem}-{digest[:8]}.json"
    plan = plan_from_content(json.dumps(document).encode(), folder / name)
    refuse(trainer_for(plan, site).plan_problems())
    return Draft(**vars(replace(plan, warnings=[*plan.warnings, *notes])), guesses=guesses)


def checked_search(draft: Draft, site: Site, out: Path | None) -> Draft:
    """Refuse what is missing, and find the search to go on with, or the path of a new one.

    The same request has one search for each verl, model, data set and environment that it met.
    """
    refuse(draft.guesses)
    refuse(_earlier_releases_problems(draft, site, out))
    inputs = trainer_for(draft, site).look_at_inputs(in_allocation=False)
    refuse(inputs.problems)
    numbered = (draft.path.with_stem(f"{draft.path.stem}-{number}") for number in count(2))
    notes: list[str] = []
    for path in chain([draft.path], numbered):
        if not path.exists():
            break
        earlier = load_plan(path)
        folder = campaign_folder(earlier, site, out, rehearse=False)
        changed = _changed_pins(earlier, site) or changed_inputs(earlier, site, folder, inputs)
        if not changed:
            refuse(unseen_config_problems(earlier, folder))
            notes = []
            break
        notes = [f"This is a new search. Since {path.name}, these changed: {', '.join(changed)}."]
    plan = plan_from_content(draft.content, path)
    return Draft(**vars(replace(plan, warnings=[*notes, *inputs.notes])))


def _changed_pins(plan: Plan, site: Site) -> list[str]:
    """Of the user's files. Another version of rlvram is refused, as that needs no new search."""
    pins = Pins(plan, site.data_folder).files.items()
    return [name for name, pin in pins if not name.startswith(OWN_PREFIX) and not still_holds(pin)]


def _earlier_releases_problems(draft: Plan, site: Site, out: Path | None) -> list[Problem]:
    """The same command once went on with such a search, so it must not just begin another."""
    if out:
        return upgrade_problems(
            campaign_folder(draft, site, out, rehearse=False), "give a new --out"
        )
    problems = []
    for path in draft.path.parent.glob(f"{draft.path.stem.rpartition('-')[0]}-*.json"):
        with suppress(InputError):  # it is no protocol
            if (earlier := load_plan(path)).protocol.script == draft.protocol.script:
                folder = campaign_folder(earlier, site, None, rehearse=False)
                problems += upgrade_problems(folder, f"remove {path.name}, and run `fit` again")
    return problems


def frozen_search(draft: Plan, site: Site) -> Plan:
    """The same request finds its protocol again, and so goes on with the same campaign."""
    if draft.path.exists():
        return load_plan(draft.path)
    from ...freeze.pin import freeze  # here, as its predictions import scipy, which is slow
    from ...freeze.predictions import PredictionSources

    try:
        return freeze(draft, site, draft.path, PredictionSources())
    except InputError as error:
        plan = freeze(draft, site, draft.path, PredictionSources(built_in=False))
        first = error.problems[0]
        note = f"The search has no prediction to guide it. {first.place}: {first.cause}"
        return replace(plan, warnings=[*plan.warnings, note])


def _own_gpus(resources: Resources) -> list[Device]:
    if resources.device != "host":
        with suppress(DeviceError):
            return open_source(SourceSpec(kind=resources.device or find_vendor())).devices()
    return []


def _with_gpu(
    request: FitRequest, site: Site, own: list[Device], notes: list[str], guesses: list[Problem]
) -> Resources:
    """The user's choice of GPU, or else this machine's, or the one that Slurm is asked for."""
    resources = request.resources
    if resources.accelerator or resources.capacity_mib or resources.device == "host":
        return resources
    if own:
        capacity_mib = round(own[0]["capacity_mib"])
        return replace(resources, accelerator=own[0]["name"], capacity_mib=capacity_mib)
    header = parse_header(read_text(request.script))
    gpu_type = site.gpu_type or (header.gpus.gpu_type if header.gpus else None)
    name = gpu_asked_for(gpu_type, site.constraint or header.options.get("constraint"))
    if not name or find_gpu(name):
        return replace(resources, accelerator=name)
    notes.append(
        f"The memory of the GPU type {name!r} is unknown, so an {MEASURED_GPU} is assumed. "
        "Give --accelerator or --capacity-mib."
    )
    if not site.gpu_type:
        guesses.append(unknown_gpu_problem("#SBATCH", name))
    return replace(resources, accelerator=MEASURED_GPU.removeprefix("NVIDIA "))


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
