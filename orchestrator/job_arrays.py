"""Hand the claims of a recorded submission to Slurm, as arrays."""

import os
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from ..results.store.campaign import Campaign
from ..results.store.liveness import identify
from ..results.store.records import LOGS, Submission, SubmittedJobs
from ..slurm.cli_calls import SlurmError, slurm
from ..slurm.job_environment import submission_environment, variables_of_script
from ..slurm.request import Options
from ..slurm.site import Site
from ..slurm.squeue import cancel_arrays, queued_jobs
from .queue_state import name_as_submitted


def new_submission(campaign: Campaign, number: int, executor: str, claims: list[int]) -> Submission:
    """By this process, on the default cluster, and in no chain."""
    return Submission(
        executor=executor,
        job_name=f"rlvram-{campaign.plan.name[:40]}-{campaign.header['campaign_id'][:8]}-{number}",
        first_job_id=None,
        claims=claims,
        uid=os.getuid(),
        submitter=identify(),
        created_at=time.time(),
        cluster=None,
        submitted_at=None,
        array_size=None,
        chain=None,
        follows=None,
        wrong_request="",
    )


def submit_function(
    campaign: Campaign,
    submission: Submission,
    request: Options,
    after: Sequence[str],
    site: Site,
    job: Callable[[int], None],
) -> SubmittedJobs:
    """Through submitit: all the arrays, each after the last, or in a chain only the first."""
    # submitit is slow to import, and the jobs of a script never need it.
    from ..slurm.submitit_executors import guarded_submission, slurm_executor

    claims, logs = submission["claims"], campaign.folder / LOGS
    size, chained = submission["array_size"] or len(claims), submission["chain"] is not None
    at_once = campaign.plan.most_at_once
    job_ids: list[str] = []
    for first in range(0, size if chained else len(claims), size):
        name = f"{submission['job_name']}.{first}"
        # Held until submitit has put each task's file in place, which follows sbatch.
        held = _waiting_for(request, job_ids[-1:] or after) | {"hold": True}
        try:
            with submission_environment(held), guarded_submission(logs, site):
                executor = slurm_executor(logs, site, held, name, at_once, chained)
                tasks = executor.map_array(job, claims[first : first + size])
            array_id = str(tasks[0].job_id).partition("_")[0]
            slurm("scontrol", "release", array_id, cluster=submission["cluster"])
        except (RuntimeError, SlurmError, OSError) as error:  # submitit's are RuntimeErrors
            # sbatch can fail after Slurm has accepted the job.
            _cancel_held(campaign, name, submission["cluster"])
            cause = error.__cause__  # submitit wraps our time limit in an error of its own
            said = " ".join(str(cause if isinstance(cause, SlurmError) else error).split())
            return _submitted(submission, job_ids, said or str(cause))
        except KeyboardInterrupt:
            _cancel_held(campaign, name, submission["cluster"])
            raise
        job_ids.append(array_id)
    return _submitted(submission, job_ids)


def submit_script(
    campaign: Campaign, submission: Submission, request: Options, after: str, script: list[str]
) -> SubmittedJobs:
    """One array of a script, with its arguments. `request` has what to change in its header."""
    at_once = campaign.plan.most_at_once
    options = _waiting_for(request, [after]) | {
        "job-name": f"{submission['job_name']}.0",
        "array": f"0-{len(submission['claims']) - 1}%{at_once}",
    }
    words = [f"--{name}={value}" for name, value in options.items()]
    try:
        with submission_environment(options, keep=variables_of_script()):
            said = slurm("sbatch", "--parsable", *words, *script)
    except SlurmError as error:
        return _submitted(submission, [], str(error))
    job_ids = re.findall(r"(?m)^(\d+)(?:;.*)?$", said)[-1:]
    return _submitted(submission, job_ids, "" if job_ids else f"It named no job: {said.strip()}")


def _waiting_for(request: Options, array_ids: Sequence[str]) -> Options:
    if not array_ids:
        return request
    conditions = [request.get("dependency"), f"afterany:{':'.join(array_ids)}"]
    return request | {"dependency": ",".join(str(c) for c in conditions if c)}


def _submitted(submission: Submission, job_ids: list[str], error: str = "") -> SubmittedJobs:
    submitted_at = {}
    with suppress(SlurmError):  # then they are known by their names and scripts alone
        queue = queued_jobs([os.getuid()], submission["cluster"]) if job_ids else []
        submitted_at = {job.array_id: job.submitted_at for job in queue if job.array_id in job_ids}
    return SubmittedJobs(job_ids=job_ids, dispatcher=None, error=error, submitted_at=submitted_at)


def _cancel_held(campaign: Campaign, name: str, cluster: str | None) -> None:
    with suppress(SlurmError):  # if this fails too, the next submitter finds them abandoned
        held = (job for job in queued_jobs([os.getuid()], cluster) if job.held)
        cancel_arrays(job for job in held if name_as_submitted(job, campaign) == name)
