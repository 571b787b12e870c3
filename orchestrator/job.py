"""The two ways into an allocation: `rlvram claim`, and the function that submitit runs."""

import gc
import signal
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from ..launch.trainer import trainer_for
from ..protocols.errors import InputError, Problem, refuse
from ..protocols.planning.load import load_plan
from ..protocols.secrets import hidden
from ..protocols.vocabulary import Reason
from ..results.store.campaign import (
    Campaign,
    campaign_folder,
    ensure_campaign,
    folder_problems,
    open_campaign,
)
from ..results.store.files import numbered
from ..results.store.records import SUBMISSIONS, AllocationEnd
from ..slurm.job_environment import number_in
from ..slurm.site import Site, load_site
from ..slurm.site_setup import restart_after_setup
from ..slurm.squeue import own_job_id
from .allocation.lifecycle import HARMLESS, run_allocation
from .job_arrays import JobFor, queue_next_array, register_script_submission
from .turns import take_turn
from .upgrade import old_script_problems, upgrade_problems


def run_claim(
    protocol: str,
    index: int,
    out: Path | None,
    site_file: Path | None,
    rehearse: bool,
    expected_sha256: str | None,
    tell: Callable[[str], object],
) -> AllocationEnd:
    """What `rlvram claim` does, in a task of the sbatch script or by hand."""
    refuse(old_script_problems())
    plan, site, job_id = load_plan(protocol), load_site(site_file), own_job_id()
    if expected_sha256 not in (None, plan.protocol_sha256):
        fix = "restore it, or write a new script with `rlvram sbatch`."
        raise InputError(Problem(protocol, "has changed since the script was written.", fix))
    if not 0 <= index < (turns := max(len(plan.claims), plan.most_allocations)):
        raise InputError(Problem("INDEX", f"is {index}.", f"give 0 to {turns - 1}."))
    restart_after_setup(site)
    folder = campaign_folder(plan, site.campaigns_folder, out, rehearse)
    refuse(upgrade_problems(folder))
    if not job_id:  # Slurm bills even an unusable job, so a job records such faults instead
        from .preflight import frozen_problems, local_problems  # slow to import

        problems = [*folder_problems(folder, plan, rehearse), *frozen_problems(plan, site)]
        if not rehearse:
            trainer = trainer_for(plan, site)
            problems += [*local_problems(plan), *trainer.plan_problems(), *trainer.missing_inputs()]
        refuse(problems)
    campaign = ensure_campaign(folder, plan, rehearse)
    if submission := number_in("RLVRAM_SUBMISSION"):  # an earlier array of the script queued this
        index = campaign.store.read(numbered(SUBMISSIONS, submission))["claims"][index]
    number = submission or register_script_submission(campaign, site)
    return _do_job(campaign, index, site, number, job_id, tell, None)


def run_job(
    index: int, folder: str, site_file: str | None, submission: int, on_slurm: bool
) -> None:
    """What submitit runs. The arguments are pickled, so they are plain and hold no secret."""
    for number in (signal.SIGTERM, signal.SIGUSR2):
        signal.signal(number, signal.SIG_DFL)  # submitit would ignore one, and requeue on the other

    def say(text: str) -> None:
        print(hidden(text))

    try:
        refuse(upgrade_problems(Path(folder)))
        site = load_site(site_file)
        job_id = own_job_id() if on_slurm else None
        job_for = partial(job_function, folder, site_file)
        end = _do_job(open_campaign(folder), index, site, submission, job_id, say, job_for)
    except (InputError, OSError) as error:
        sys.exit(hidden(f"error: {error}"))
    say(f"claim {index}: {end['reason']}. {end['detail']}")
    if end["reason"] not in HARMLESS:
        sys.exit(1)


def job_function(folder: str, site_file: str | None, submission: int) -> Callable[[int], None]:
    """What submitit calls with each turn of a submission to Slurm."""
    return partial(
        run_job, folder=folder, site_file=site_file, submission=submission, on_slurm=True
    )


def _do_job(
    campaign: Campaign,
    turn: int,
    site: Site,
    submission: int | None,
    job_id: str | None,
    say: Callable[[str], object],
    job_for: JobFor | None,
) -> AllocationEnd:
    """Take the job's turn, and keep a chain of arrays going."""

    def queue_next() -> str:
        try:
            if job_id and submission:
                return queue_next_array(campaign, submission, site, job_for)
        except OSError as error:  # this job's own claim does not depend on the next array
            return f"{error}."
        return ""

    queue_next()  # first, as this job may be killed
    run = partial(run_allocation, campaign, site, submission, job_id, say)
    end = take_turn(campaign, turn, run, on_slurm=job_id is not None)
    # There may be room or budget by now. But a job that is being cancelled must queue nothing.
    if end["reason"] != Reason.INTERRUPTED and (obstacle := queue_next()):
        say(f"The next claims were not queued. {obstacle} `rlvram run` submits them.")
    gc.freeze()  # the exit is billed too, and Python's last garbage collections take 0.1 s
    return end
