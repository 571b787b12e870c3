"""Write and freeze the search for a user's script."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, count
from pathlib import Path
from typing import Any

from ....estimate.cards import header_clues, narrowed
from ....estimate.gpus import find_gpu, sizes_of, unknown_gpu_problem
from ....estimate.memory.case import MEASURED_GPU
from ....frameworks.verl.scripts.batches import Batches
from ....frameworks.verl.scripts.reading import Script
from ....frameworks.verl.scripts.settings import script_settings
from ....frameworks.verl.scripts.skipped import is_named_by_allowed
from ....launch.trainer import trainer_for
from ....monitors.devices.base import Device
from ....protocols.counts import counted
from ....protocols.durations import LEAST_MINUTES, MOST_MINUTES
from ....protocols.errors import InputError, Problem, refuse
from ....protocols.hashing import PinnedFile, pinned_file, sha256_of_json, still_holds
from ....protocols.planning.load import load_plan, plan_from_content, plan_from_document
from ....protocols.planning.pins import OWN_PREFIX, Pins
from ....protocols.planning.plan import Plan
from ....protocols.search.candidates import MAX_RUNS, SPEED
from ....results.store.campaign import campaign_folder
from ....shell.sbatch_header import Header
from ....slurm.enclosing_job import enclosing_job
from ....slurm.site import Site
from ....slurm.site_gpu import gpu_clues
from ...inputs.held import changed_inputs, unseen_config_problems
from ...placement import (
    DEFAULT_MINUTES,
    LEAST_SLURM_MINUTES,
    Placement,
    new_allocation,
    node_report,
    place_search,
    within_slurm_limit,
)
from ...upgrade import upgrade_problems
from ..script_protocol import AS_WRITTEN, Resources, read_user_script, requested_gpu
from .candidates import BASELINE, FitRequest, search_rows, suggested_rows
from .found import find_verl_version
from .probe_space import probe_space
from .same_training import loss_keys

_USUAL_RUNS, _RUNS_BEFORE_PROOF = 10, 7
_USUAL_RUN_SECONDS = 3600
_NAME_IT = "Give --accelerator or --capacity-mib."
_SEALED_SEEDS = 3  # at the least, since an answer near the limit must pass more than were asked for


@dataclass(frozen=True, kw_only=True)
class Draft(Plan):
    """A search that was planned from reading the script, and is not yet written to a file."""

    script: Script
    sources: list[PinnedFile]  # the scripts and configs that the candidates came from
    placed: Placement
    verl_version: str | None  # as far as reading the files showed it
    for_release: Callable[[str], "Draft"]  # drafts it again, for the verl that really runs
    guesses: Sequence[Problem] = ()  # a dry run warns of these, and a real search is refused
    is_frozen: bool = False  # it is an earlier search, loaded from its file


def draft_search(
    request: FitRequest, site: Site, within_minutes: int | None = None, waits: bool = True
) -> Draft:
    """Plan the search from reading the script. `checked_search` then gives it its final path.

    The time limit and whether the command waits are no part of what the search is.
    """
    folder, notes, guesses = Path.cwd(), list[str](), list[Problem]()
    environment = os.environ | site.environment
    source = read_user_script(request.script, folder, environment, request.arguments, request.allow)
    script, size = source.script, source.size
    resources, own_gpus = request.resources, list[Device]()
    if request.is_local and resources.device != "host":
        own_gpus = node_report(enclosing_job(), resources.device)["devices"]
    if not (resources.accelerator or resources.capacity_mib or resources.device == "host"):
        resources = _with_gpu(resources, source.header, site, own_gpus, notes, guesses)
    if len(sizes := sizes_of(resources.accelerator or "")) > 1 and not resources.capacity_mib:
        notes.append(
            f"{resources.accelerator} may be the {' or '.join(gpu.name for gpu in sizes)}. The "
            f"smaller is assumed. {_NAME_IT}"
        )
    if size.unread and not resources.gpus:
        gpus = len(own_gpus) if own_gpus and size.nodes == 1 else size.nodes * size.gpus_per_node
        notes.append(
            f"The script {size.unread.cause} {gpus} are assumed; a real search needs --gpus."
        )
        guesses.append(size.unread)
        resources = replace(resources, gpus=gpus, nodes=size.nodes)
    asked, version = request, request.verl_version or find_verl_version(script, site)
    request = replace(request, resources=resources, verl_version=version)
    seeds = range(1, max(_SEALED_SEEDS, request.seeds) + 1)
    document = source.protocol(resources, AS_WRITTEN, seeds)
    if request.is_local:  # a workstation may have less than what Slurm is usually asked for
        document |= {
            "cpus_per_task": resources.cpus or 1,
            "host_memory_mib": resources.host_memory_mib,
        }
    read = [*script.launch.files, *script_settings(script).config.files]
    sources = {p: pinned_file(p) for p in read if not is_named_by_allowed(script, p)}
    rows = search_rows(request, script, document, notes)
    gpus, probes = document["allocation_gpus"], probe_space(request, script, document, notes)
    document |= {
        "configurations": rows,
        "design": "search",
        "resource_cap": _resource_cap(request, gpus, DEFAULT_MINUTES),
        "search": _search_keys(request, gpus, probes),
    }
    # The protocol holds only the capacity of a GPU with a short name, and an A40's is an L40S's.
    gpu = find_gpu(resources.accelerator or "")
    gpu_name = gpu.name if gpu else resources.accelerator
    scripts = [sources[path]["sha256"] for path in script.launch.files if path in sources]
    digest = sha256_of_json([_identity(request, script, document), gpu_name, scripts])
    stem = re.sub(r"\W+", "_", request.script.stem, flags=re.ASCII)[:40]
    name = f"fit-{stem}-{digest[:8]}.json"
    plan = plan_from_document(document, folder / name)
    refuse(trainer_for(plan, site).plan_problems())
    executor = "local" if request.is_local else "slurm"
    try:
        placed = place_search(plan, site, executor, within_minutes, waits)
    except InputError as error:
        placed = new_allocation(plan, executor, within_minutes)
        notes += [f"{problem.place} {problem.cause}" for problem in error.problems]
        guesses += error.problems
    # The name leaves the time limit out too, so that a later command may give more time.
    rows = rows + suggested_rows(plan, rows, request, script, site)
    later = {
        "configurations": rows,
        "search": document["search"] | loss_keys(request, script, document, rows),
        "resource_cap": _resource_cap(request, gpus, placed.minutes or DEFAULT_MINUTES),
    }
    if document | later != document:
        plan = plan_from_document(document | later, plan.path)
    plan = replace(plan, warnings=[*plan.warnings, *notes, *placed.notes])
    return Draft(
        **vars(plan),
        script=script,
        sources=[*sources.values()],
        placed=placed,
        verl_version=version,
        for_release=lambda found: draft_search(
            replace(asked, verl_version=found), site, within_minutes, waits
        ),
        guesses=guesses,
    )


def _identity(request: FitRequest, script: Script, document: dict[str, Any]) -> list[Any]:
    """What makes a search the same one, beside its files.

    The candidates and the probes are left out, since they also depend on what this machine knows
    of the model and of verl, and on the predictions.
    """
    search = {k: v for k, v in document["search"].items() if k not in ("probes", "baseline")}
    own = Batches(script_settings(script), {"gpu_count": document["allocation_gpus"]}).columns
    stated = document | {"search": search, "configurations": own}
    return [stated, dict(request.varied), dict(request.fixed), request.whole_runs]


def checked_search(draft: Draft, site: Site, out: Path | None) -> Draft:
    """Check the script's inputs, and find the earlier search to continue or the path of a new one.

    The same request starts a new search whenever verl, the model, the data or the environment
    differ from those of all its earlier searches.
    """
    refuse(draft.guesses)
    refuse(_earlier_releases_problems(draft, site, out))
    inputs = trainer_for(draft, site).look_at_inputs(in_allocation=False)
    refuse(inputs.problems)
    if inputs.framework_version and inputs.framework_version != draft.verl_version:
        draft = draft.for_release(inputs.framework_version)
    numbered = (draft.path.with_stem(f"{draft.path.stem}-{number}") for number in count(2))
    notes, is_frozen = list[str](), False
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
            plan, notes, is_frozen = earlier, [], True
            break
        notes = [f"This is a new search. Since {path.name}, these changed: {', '.join(changed)}."]
    placed = within_slurm_limit(plan, site, draft.placed)
    warnings = dict.fromkeys([*notes, *draft.warnings, *inputs.notes, *placed.notes])
    plan = replace(plan, warnings=list(warnings))
    return replace(draft, **vars(plan), placed=placed, is_frozen=is_frozen)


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
    if draft.is_frozen:
        return replace(draft, warnings=[])
    if draft.path.exists():  # the same command has just frozen it, in another shell
        return load_plan(draft.path)
    from ...freeze.pin import freeze  # here, as its predictions import scipy, which is slow
    from ...freeze.predictions import PredictionSources

    return freeze(
        draft,
        site,
        draft.path,
        PredictionSources(),
        planned_from=draft.sources,
        needs_predictions=False,
    )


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
    if not name:  # a partition's name or a feature may still tell
        clues = [*gpu_clues(site), *header_clues(header)]
        gpus, said = narrowed(clues)
        if not gpus:
            notes.append(f"Nothing names the GPU, so an {MEASURED_GPU} is assumed. {_NAME_IT}")
            return resources
        notes += [*said, f"The {gpus[0].name} is assumed. {_NAME_IT}"]
        return replace(resources, accelerator=gpus[0].name)
    if find_gpu(name):
        return replace(resources, accelerator=name)
    notes.append(
        f"The memory of the GPU type {name!r} is unknown, so an {MEASURED_GPU} is assumed. "
        f"{_NAME_IT}"
    )
    if not site.gpu_type:
        guesses.append(unknown_gpu_problem("#SBATCH", name))
    return replace(resources, accelerator=MEASURED_GPU.removeprefix("NVIDIA "))


def _resource_cap(request: FitRequest, gpus: int, placed_minutes: int) -> dict[str, Any]:
    """Limit the search only as the user did, so that a later command may give it more time."""
    hours = gpus * MOST_MINUTES / 60 if request.max_gpu_hours is None else request.max_gpu_hours
    least_minutes = LEAST_MINUTES if request.is_local else LEAST_SLURM_MINUTES
    if not (affordable_minutes := hours * 60 / gpus + 1e-9) >= least_minutes:  # or it is NaN
        cause = f"is too little: it pays for under {least_minutes} min on {counted(gpus, 'GPU')}."
        fix = f"raise it. An allocation of two hours reserves {gpus * 2}."
        raise InputError(Problem("--max-gpu-hours", cause, fix))
    return {
        "payload_timeout_seconds": request.resources.payload_seconds or MOST_MINUTES * 60,
        "wall_minutes_per_allocation": min(placed_minutes, int(affordable_minutes)),
        "maximum_reserved_gpu_hours": hours,
    }


def _search_keys(request: FitRequest, gpus: int, probes: dict[str, Any] | None) -> dict[str, Any]:
    """Write the protocol's `search`, but for what depends on its rows."""
    runs = max(_USUAL_RUNS, _RUNS_BEFORE_PROOF + request.seeds)
    if request.max_gpu_hours:  # hours that pay for more runs at their longest allow more
        run_hours = gpus * (request.resources.payload_seconds or _USUAL_RUN_SECONDS) / 3600
        runs = max(runs, int(min(request.max_gpu_hours / run_hours, MAX_RUNS)))
    if request.max_runs and request.max_runs < request.seeds:
        cause = f"is {request.max_runs}, but passing {request.seeds} seeds takes as many runs."
        raise InputError(Problem("--max-runs", cause, "raise it, or lower --seeds."))
    if request.max_runs and request.max_runs > MAX_RUNS:
        cause = f"is {request.max_runs}, but a search has at most {MAX_RUNS} runs."
        raise InputError(Problem("--max-runs", cause, "lower it."))
    keys = {
        "maximize": request.maximize,
        "max_runs": request.max_runs or runs,
        "baseline": BASELINE if probes or request.maximize == SPEED else None,
        "one_allocation": True,
        "least_seeds": request.seeds,
        "worst_case": True,
        "probes": probes,
    }
    return {key: value for key, value in keys.items() if value is not None}
