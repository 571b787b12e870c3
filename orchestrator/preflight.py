"""Everything that is checked before a campaign folder is made or a job submitted."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from ..launch.trainer import trainer_for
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
from ..results.store.campaign import default_folder, folder_problems
from ..slurm.request import allocation_request, path_problems
from ..slurm.site import Site
from .node_checks import node_problems, source_spec


def campaign_folder(plan: Plan, site: Site, out: Path | None, rehearse: bool) -> Path:
    if out is None:
        return default_folder(site.campaigns_folder, plan, rehearse)
    return out.expanduser().resolve()


def check_before_submitting(
    plan: Plan, site: Site, folder: Path, executor: str, rehearse: bool
) -> None:
    """Raises every problem at once. Downloads what the trainer may fetch unasked."""
    trainer = trainer_for(plan, site)
    problems = [
        *folder_problems(folder, plan, rehearse),
        *path_problems(folder),
        *frozen_problems(plan, site),
        *trainer.plan_problems(),
    ]
    if executor == "slurm":
        problems += slurm_problems(plan, site)
    elif not rehearse:
        problems += local_problems(plan)
    if not rehearse:
        if not problems:
            trainer.fetch()
        # Set-up lines may bring programs and a model cache, so those wait for the allocation.
        files = {*map(str, (trainer.input_files() | trainer.code_files()).values())}
        problems += [p for p in trainer.missing_inputs() if not site.setup or p.place in files]
    refuse(problems)


def frozen_problems(plan: Plan, site: Site) -> Iterator[Problem]:
    yield from pin_problems(plan, site.data_folder)
    try:
        preregistered_predictions(plan)
    except InputError as error:
        yield from error.problems


def frozen_notes(plan: Plan, site: Site) -> list[str]:
    """What `plan` says of pins and seals, where `run` refuses."""
    notes = [f"{problem.place} {problem.cause}" for problem in frozen_problems(plan, site)]
    if notes:
        notes.append("So `run` will refuse this protocol; `rlvram freeze` pins today's files.")
    if predictions_unavailable(plan):
        notes.append(UNAVAILABLE_NOTE)
    return notes


def slurm_problems(plan: Plan, site: Site) -> Iterator[Problem]:
    from ..slurm.submitit_executors import refusal  # submitit is slow to import

    yield from slurm_time_problems(plan)
    programs = "sbatch", "srun", "squeue", "scontrol"
    if absent := [name for name in programs if not shutil.which(name)]:
        fix = "run this on a login node, load the slurm module, or use --executor local."
        yield Problem(absent[0], "is not on the PATH.", fix)
    elif said := refusal(allocation_request(plan.protocol, site)):
        fix = "correct partition, account, qos or gpu_request in the site file; see `sinfo`."
        where = f" to partition {site.partition}" if site.partition else ""
        yield Problem("sbatch", f"refuses the request{where}: {said}", fix)


def slurm_time_problems(plan: Plan) -> Iterator[Problem]:
    cap = plan.protocol.resource_cap
    needed = timing.run_seconds(cap) + timing.closing_seconds(cap, on_slurm=True)
    if needed >= timing.wall_seconds(cap):
        cause = (
            f"leaves no time for a run on Slurm: payload, cleanup and warning need {needed:g} s."
        )
        fix = "raise it, or lower payload_timeout_seconds."
        yield Problem("resource_cap.wall_minutes_per_allocation", cause, fix)


def local_problems(plan: Plan) -> Iterator[Problem]:
    try:
        devices = open_source(source_spec(plan.protocol)).devices()
    except DeviceError as error:
        fix = "use --executor slurm on a cluster, or --rehearse to try it on simulated GPUs."
        yield Problem("this machine", str(error), fix)
    else:
        yield from node_problems(plan, devices[: plan.protocol.allocation_gpus])
