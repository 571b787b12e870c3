"""Write and freeze the search for a user's script."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, count
from pathlib import Path

from ....estimate.gpus import find_gpu, unknown_gpu_problem
from ....estimate.memory.case import MEASURED_GPU
from ....frameworks.verl.scripts.reading import Script
from ....frameworks.verl.scripts.settings import script_settings
from ....frameworks.verl.scripts.skipped import is_named_by_allowed
from ....launch.trainer import trainer_for
from ....monitors.devices.base import Device, DeviceError, SourceSpec, find_vendor, open_source
from ....protocols.errors import InputError, Problem, refuse
from ....protocols.hashing import PinnedFile, pinned_file, sha256_of_json, still_holds
from ....protocols.planning.load import load_plan, plan_from_content, plan_from_document
from ....protocols.planning.pins import OWN_PREFIX, Pins
from ....protocols.planning.plan import Plan
from ....protocols.search.candidates import MAX_RUNS, SPEED
from ....results.store.campaign import campaign_folder
from ....shell.sbatch_header import Header
from ....slurm.site import Site
from ...inputs.held import changed_inputs, unseen_config_problems
from ...upgrade import upgrade_problems
from ..script_protocol import AS_WRITTEN, Resources, read_user_script, requested_gpu
from .candidates import BASELINE, FitRequest, search_rows, suggested_rows

_SCREENING_RUNS = 8  # the default; the runs that confirm the answer come on top


@dataclass(frozen=True, kw_only=True)
class Draft(Plan):
    """A search that was planned from reading the script, and is not yet written to a file."""

    script: Script
    sources: list[PinnedFile]  # the scripts and configs that the candidates came from
    guesses: Sequence[Problem] = ()  # a dry run warns of these, and a real search is refused


def draft_search(request: FitRequest, site: Site) -> Draft:
    """Plan the search from reading the script. `checked_search` then gives it its final path."""
    folder, notes, guesses = Path.cwd(), list[str](), list[Problem]()
    environment = os.environ | site.environment
    source = read_user_script(request.script, folder, environment, request.arguments, request.allow)
    script, size = source.script, source.size
    resources, own_gpus = request.resources, list[Device]()
    if request.is_local and resources.device != "host":
        with suppress(DeviceError):
            own_gpus = open_source(SourceSpec(kind=resources.device or find_vendor())).devices()
    if not (resources.accelerator or resources.capacity_mib or resources.device == "host"):
        resources = _with_gpu(resources, source.header, site, own_gpus, notes, guesses)
    if size.unread and not resources.gpus:
        gpus = len(own_gpus) if own_gpus and size.nodes == 1 else size.nodes * size.gpus_per_node
        notes.append(
            f"The script {size.unread.cause} {gpus} are assumed; a real search needs --gpus."
        )
        guesses.append(size.unread)
        resources = replace(resources, gpus=gpus, nodes=size.nodes)
    document = source.protocol(resources, AS_WRITTEN, range(1, request.seeds + 1))
    if request.is_local:  # a workstation may have less than what Slurm is usually asked for
        document |= {
            "cpus_per_task": resources.cpus or 1,
            "host_memory_mib": resources.host_memory_mib,
        }
    read = [*script.launch.files, *script_settings(script).config.files]
    sources = {p: pinned_file(p) for p in read if not is_named_by_allowed(script, p)}
    rows = search_rows(request, script, document, notes)
    cap, gpus = document["resource_cap"], document["allocation_gpus"]
    hours = gpus * cap["wall_minutes_per_allocation"] / 60
    runs = min(_most_runs(request, hours), len(rows) * request.seeds)
    search = {"maximize": request.maximize, "max_runs": runs}
    document |= {
        "configurations": rows,
        "design": "search",
        "search": search | ({"baseline": BASELINE} if request.maximize == SPEED else {}),
        "resource_cap": cap | {"maximum_reserved_gpu_hours": runs * hours},
    }
    # The protocol holds only the capacity of a GPU with a short name, and an A40's is an L40S's.
    gpu = find_gpu(resources.accelerator or "")
    gpu_name = gpu.name if gpu else resources.accelerator
    scripts = [sources[path]["sha256"] for path in script.launch.files if path in sources]
    digest = sha256_of_json([document, gpu_name, scripts])
    stem = re.sub(r"\W+", "_", request.script.stem, flags=re.ASCII)[:40]
    name = f"fit-{stem}-{digest[:8]}.json"
    plan = plan_from_document(document, folder / name)
    refuse(trainer_for(plan, site).plan_problems())
    # The name leaves these out, so that a search is found again when the predictions change.
    if suggested := suggested_rows(plan, rows, replace(request, resources=resources), script, site):
        plan = plan_from_document(document | {"configurations": rows + suggested}, plan.path)
    plan = replace(plan, warnings=[*plan.warnings, *notes])
    return Draft(**vars(plan), script=script, sources=[*sources.values()], guesses=guesses)


def checked_search(draft: Draft, site: Site, out: Path | None) -> Draft:
    """Check the script's inputs, and find the earlier search to continue or the path of a new one.

    The same request starts a new search whenever verl, the model, the data or the environment
    differ from those of all its earlier searches.
    """
    refuse(draft.guesses)
    refuse(_earlier_releases_problems(draft, site, out))
    inputs = trainer_for(draft, site).look_at_inputs(in_allocation=False)
    refuse(inputs.problems)
    numbered = (draft.path.with_stem(f"{draft.path.stem}-{number}") for number in count(2))
    notes: list[str] = []
    for path in chain([draft.path], numbered):
        if not path.exists():
            plan = plan_from_content(draft.content, path)
            break
        earlier = load_plan(path)
        folder = campaign_folder(earlier, site.campaigns_folder, out, rehearse=False)
        pins = Pins(earlier, site.data_folder).files  # a change in rlvram starts no new search
        changed = [n for n in pins if not n.startswith(OWN_PREFIX) and not still_holds(pins[n])]
        changed = changed or changed_inputs(earlier, site, folder, inputs)
        if not changed:
            refuse(unseen_config_problems(earlier, folder))
            plan, notes = earlier, []
            break
        notes = [f"This is a new search. Since {path.name}, these changed: {', '.join(changed)}."]
    plan = replace(plan, warnings=[*notes, *inputs.notes])
    return Draft(**vars(plan), script=draft.script, sources=draft.sources)


def _earlier_releases_problems(draft: Plan, site: Site, out: Path | None) -> list[Problem]:
    """Refuse to start again if an earlier release began this search, as it has paid for runs."""
    if out:
        return upgrade_problems(
            campaign_folder(draft, site.campaigns_folder, out, rehearse=False), "give a new --out"
        )
    problems = []
    for path in draft.path.parent.glob(f"{draft.path.stem.rpartition('-')[0]}-*.json"):
        with suppress(InputError):  # the file is not a protocol
            if (earlier := load_plan(path)).protocol.script == draft.protocol.script:
                folder = campaign_folder(earlier, site.campaigns_folder, None, rehearse=False)
                problems += upgrade_problems(folder, f"remove {path.name}, and run `fit` again")
    return problems


def frozen_search(draft: Draft, site: Site) -> Plan:
    """Freeze the draft, or load the protocol that the same request froze before."""
    if draft.path.exists():
        return load_plan(draft.path)
    from ...freeze.pin import freeze  # here, as its predictions import scipy, which is slow
    from ...freeze.predictions import PredictionSources

    frozen_with = partial(freeze, draft, site, draft.path, planned_from=draft.sources)
    try:
        return frozen_with(PredictionSources())
    except InputError as error:
        plan = frozen_with(PredictionSources(built_in=False))
        first = error.problems[0]
        note = f"The search has no prediction to guide it. {first.place}: {first.cause}"
        return replace(plan, warnings=[*plan.warnings, note])


def _with_gpu(
    resources: Resources,
    header: Header,
    site: Site,
    own: list[Device],
    notes: list[str],
    guesses: list[Problem],
) -> Resources:
    """Fill in this machine's GPU, or else the one that Slurm is asked for."""
    if own:
        capacity_mib = round(own[0]["capacity_mib"])
        return replace(resources, accelerator=own[0]["name"], capacity_mib=capacity_mib)
    name = requested_gpu(header, site.gpu_type, site.constraint)
    if not name or find_gpu(name):
        return replace(resources, accelerator=name)
    notes.append(
        f"The memory of the GPU type {name!r} is unknown, so an {MEASURED_GPU} is assumed. "
        "Give --accelerator or --capacity-mib."
    )
    if not site.gpu_type:
        guesses.append(unknown_gpu_problem("#SBATCH", name))
    return replace(resources, accelerator=MEASURED_GPU.removeprefix("NVIDIA "))


def _most_runs(request: FitRequest, hours_per_run: float) -> int:
    if request.max_gpu_hours is None:
        return request.max_runs or _SCREENING_RUNS + request.seeds - 1
    affordable = int(min(request.max_gpu_hours / hours_per_run + 1e-9, MAX_RUNS))
    if affordable < request.seeds:
        cause = (
            f"is too little: a run reserves {hours_per_run:.3g} GPU-hours, and proving an answer "
            f"takes {request.seeds}."
        )
        fix = "raise it, or lower --run-minutes or --seeds."
        raise InputError(Problem("--max-gpu-hours", cause, fix))
    return min(affordable, request.max_runs or affordable)
