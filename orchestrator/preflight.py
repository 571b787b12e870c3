"""Everything that is checked before a campaign folder is made or a job submitted."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ..estimate.gpus import boards_like
from ..launch.trainer import Inputs, trainer_for
from ..monitors.devices.base import DeviceError, open_source
from ..protocols import timing
from ..protocols.errors import InputError, Problem, refuse
from ..protocols.planning.pins import pin_problems
from ..protocols.planning.plan import Plan
from ..protocols.planning.seals import (
    UNAVAILABLE_NOTE,
    predictions_unavailable,
    preregistered_predictions,
)
from ..results.store.campaign import folder_problems
from ..slurm.cli_calls import cluster_settings
from ..slurm.dry_run import array_size_under, is_submit_limit, job_limit, refusal, waits_for_nodes
from ..slurm.request import (
    PLACEMENT_OPTIONS,
    Options,
    path_problems,
    plan_request,
    script_header,
    slurm_choices,
    with_script_cluster,
)
from ..slurm.site import Site, with_default_cluster
from .node_checks import node_problems, source_spec
from .placement import LEAST_SLURM_MINUTES, Placement, with_time_limit


def check_before_submitting(
    plan: Plan, site: Site, folder: Path, placed: Placement, rehearse: bool
) -> Inputs:
    """Check all that can be known here, and raise every problem at once. May download a model."""
    # These load numpy and the readers of results, which `plan` does without.
    from .inputs.held import changed_input_problems
    from .upgrade import upgrade_problems

    refuse(upgrade_problems(folder))
    trainer, inputs = trainer_for(plan, site), Inputs()
    problems = [
        *folder_problems(folder, plan, rehearse),
        *path_problems(folder),
        *frozen_problems(plan, site),
        *trainer.plan_problems(),
    ]
    if placed.executor == "slurm":
        problems += try_request(with_time_limit(plan, placed.minutes), site)[0]
    elif not placed.job and (not rehearse or plan.protocol.allocation_nodes > 1):
        problems += local_problems(plan)
    if not rehearse:
        if not problems:
            trainer.fetch()
        # Set-up lines may bring programs and a model cache, so those wait for the allocation.
        files = {*map(str, (trainer.input_files() | trainer.code_files()).values())}
        problems += [p for p in trainer.missing_inputs() if not site.setup or p.place in files]
        if not problems:
            inputs = trainer.look_at_inputs(in_allocation=False)
            problems += inputs.problems or changed_input_problems(plan, site, folder, inputs)
    refuse(problems)
    return inputs


def frozen_problems(plan: Plan, site: Site) -> Iterator[Problem]:
    yield from pin_problems(plan, site.data_folder)
    try:
        preregistered_predictions(plan)
    except InputError as error:
        yield from error.problems


def frozen_notes(plan: Plan, site: Site) -> list[str]:
    """The broken pins and seals as notes for `plan`. `run` refuses them."""
    notes = [f"{problem.place} {problem.cause}" for problem in frozen_problems(plan, site)]
    if notes:
        notes.append("So `run` will refuse this protocol; `rlvram freeze` pins today's files.")
    if predictions_unavailable(plan):
        notes.append(UNAVAILABLE_NOTE)
    return notes


def script_warnings(plan: Plan, site: Site) -> list[str]:
    """What a dry run says of a script, from reading it alone."""
    if not plan.protocol.script:
        return []
    notes, gpu_type = [], slurm_choices(plan, site)["gpu_type"]
    capacity_mib = plan.protocol.device_capacity_mib
    gaps_mib = [abs(gpu.capacity_mib - capacity_mib) for gpu in boards_like(gpu_type or "")]
    if min(gaps_mib, default=0) > plan.protocol.vendor.capacity_tolerance * capacity_mib:
        notes.append(
            f"Slurm would be asked for {gpu_type} GPUs, but the runs are for GPUs of "
            f"{capacity_mib:,} MiB. Set gpu_type in the site file, or name that GPU."
        )
    with suppress(InputError):  # the checks of the plan report it
        notes += trainer_for(plan, site).dry_run_warnings()
    return notes


def try_request(plan: Plan, site: Site) -> tuple[list[Problem], bool]:
    """What is wrong with the request of one job, and whether it must wait for nodes to return."""
    problems = list(slurm_time_problems(plan))
    programs = "sbatch", "srun", "squeue", "scontrol"
    if absent := [name for name in programs if not shutil.which(name)]:
        fix = "run this on a login node, load the slurm module, or use --executor local."
        return [*problems, Problem(absent[0], "is not on the PATH.", fix)], False
    request = plan_request(plan, site)
    said = refusal(request)
    waits = waits_for_nodes(request, said)
    # Jobs of this very campaign may fill the limit, so that is judged when there is more to submit.
    if said and not waits and not is_submit_limit(said):
        keys = (
            "cluster, partition, account, qos, constraint, gpu_type, gpu_request or memory_request"
        )
        where = f" to partition {request['partition']}" if "partition" in request else ""
        header = script_header(plan)
        sets_a_key = header.gpus or header.options.keys() & {"clusters", *PLACEMENT_OPTIONS}
        wins = ", which wins over the script's #SBATCH lines" if sets_a_key else ""
        fix = f"correct {keys} in the site file{wins}; see `sinfo`."
        problems.append(Problem("sbatch", f"refuses the request{where}: {said}", fix))
    return problems, waits


def script_request(plan: Plan, site: Site) -> tuple[Options, int, list[str]]:
    """The request and the array size for a script's header, and notes for the user."""
    site = with_script_cluster(plan, site)
    asked = site  # ask the default cluster too, but name only the site's own in the header
    with suppress(InputError):
        asked = with_default_cluster(site)
    settings, stated = cluster_settings(asked.cluster), site.max_submitted_jobs
    size, jobs = site.max_array_size or settings.max_array_size, plan.most_allocations
    # The script may be submitted much later, so a stated limit counts for more than today's room.
    request = plan_request(plan, asked)
    limit = stated or job_limit(request, jobs, settings.max_array_size, None)
    notes = [submit_limit_note(limit)] if limit is not None and not stated else []
    if limit is not None and limit < jobs:
        size = min(size, max(1, array_size_under(limit)))
    return plan_request(plan, site, settings.kills_step_on_oom), size, notes


def no_room_problem(room: int) -> Problem:
    cause = f"has room for {room} more of your jobs under its submit limit, which is too few."
    fix = "wait for your other jobs to end, or choose a qos that allows two or more."
    return Problem("Slurm", cause, fix)


def submit_limit_note(limit: int) -> str:
    return (
        f"Slurm takes only {limit} more of your jobs now, so each array will queue the next. "
        "State the limit as max_submitted_jobs in the site file."
    )


def slurm_time_problems(plan: Plan) -> Iterator[Problem]:
    cap = plan.protocol.resource_cap
    if plan.one_allocation:  # its runs get whatever time is left
        if cap.wall_minutes_per_allocation < LEAST_SLURM_MINUTES:
            cause = (
                "of one minute leaves no time for a run on Slurm, which may warn a minute early."
            )
            fix = "raise --within, --max-gpu-hours or resource_cap.wall_minutes_per_allocation."
            yield Problem("A time limit", cause, fix)
        return
    needed = timing.run_seconds(cap) + timing.closing_seconds(cap, on_slurm=True)
    if needed >= timing.wall_seconds(cap):
        cause = (
            f"leaves no time for a run on Slurm: payload, cleanup and warning need {needed:g} s."
        )
        fix = "raise it, or lower payload_timeout_seconds."
        yield Problem("resource_cap.wall_minutes_per_allocation", cause, fix)


def local_problems(plan: Plan) -> Iterator[Problem]:
    if (nodes := plan.protocol.allocation_nodes) > 1:
        cause = f"is {nodes}, and the local executor has only this machine."
        yield Problem("allocation_nodes", cause, "use --executor slurm.")
        return
    try:
        devices = open_source(source_spec(plan.protocol)).devices()
    except DeviceError as error:
        fix = "use --executor slurm on a cluster, or --rehearse to try it on simulated GPUs."
        yield Problem("this machine", str(error), fix)
    else:
        yield from node_problems(plan, devices[: plan.protocol.allocation_gpus])
