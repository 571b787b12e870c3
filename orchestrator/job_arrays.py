"""Make the record of a submission, and hand its claims to Slurm as job arrays.

Where a campaign cannot be in the queue all at once, a job of each array queues the next array.
Each array of such a chain is a submission of its own, so `status` and `stop` find it.
"""

import os
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice

from ..protocols import timing
from ..results.store import two_part
from ..results.store.campaign import Campaign
from ..results.store.files import numbered
from ..results.store.history import History
from ..results.store.liveness import identify
from ..results.store.records import ALLOCATIONS, LOGS, SUBMISSIONS, Submission, SubmittedJobs
from ..slurm import job_environment
from ..slurm.cli_calls import SlurmError, cluster_settings, default_cluster, slurm
from ..slurm.dry_run import room_for_jobs
from ..slurm.job_environment import number_in, submission_environment
from ..slurm.job_nodes import own_placement
from ..slurm.request import Options, plan_request
from ..slurm.script import SUBMISSION_OPTION
from ..slurm.site import Site
from ..slurm.squeue import cancel_arrays, job_times, own_job_id, queued_jobs
from .allocation.admission import budget_seconds, require_ownership
from .nodes.session import AllocationEndsError
from .queue_state import at_work_on, later_claims, name_as_submitted
from .turns import open_turns

# Takes a submission's number, and gives the function that submitit is to call with each turn.
JobFor = Callable[[int], Callable[[int], None]]


def new_submission(campaign: Campaign, number: int, executor: str, claims: list[int]) -> Submission:
    """The record of a submission by this process, to the default cluster, outside any chain."""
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


def register_script_submission(campaign: Campaign, site: Site) -> int | None:
    """Record the array that the user gave to sbatch, from inside one of its tasks.

    Returns the submission's number, which is the same for tasks that race. None outside an array.
    """
    if not (array_id := os.environ.get("SLURM_ARRAY_JOB_ID")):
        return None
    own = new_submission(campaign, 0, "sbatch", [])
    own["first_job_id"] = array_id
    own["submitter"], own["cluster"] = None, job_environment.own_cluster()
    own["array_size"] = size = number_in("RLVRAM_ARRAY_SIZE") or None
    if not number_in("SLURM_RESTART_COUNT"):  # a requeued job has a later time than its array
        own["submitted_at"], _ = job_times(own_job_id() or "")
    if overriding := job_environment.overriding_variables(plan_request(campaign.plan, site)):
        own["wrong_request"] = (
            "The environment of sbatch overrode the protocol's request. "
            f"Run `unset {' '.join(overriding)}`, and submit the script again."
        )
    # A user who picks tasks with `sbatch --array` wants only those, and no later arrays.
    is_whole = number_in("SLURM_ARRAY_TASK_COUNT") == size == number_in("SLURM_ARRAY_TASK_MAX") + 1
    history = History(campaign)
    while True:
        numbers = campaign.store.numbers(SUBMISSIONS)
        for number in reversed(numbers):
            found = history.read(numbered(SUBMISSIONS, number))
            if found and found["first_job_id"] == array_id:
                # Slurm reuses ids, so compare whatever else both records know.
                pairs = ((found.get(k), own.get(k)) for k in ("cluster", "uid", "submitted_at"))
                if all(None in pair or pair[0] == pair[1] for pair in pairs):
                    return number
        number = max(numbers, default=0) + 1
        own["chain"] = number if is_whole and not overriding else None
        if campaign.store.create(numbered(SUBMISSIONS, number), own):
            return number


def submit_function(
    campaign: Campaign,
    submission: Submission,
    request: Options,
    after: Sequence[str],
    site: Site,
    job: Callable[[int], None],
) -> SubmittedJobs:
    """Submit arrays through submitit, each to start after the last. A chain gets only its first."""
    # submitit is slow to import, and the jobs of a script never need it.
    from ..slurm.submitit_executors import guarded_submission, slurm_executor

    claims, logs = submission["claims"], campaign.folder / LOGS
    size, chained = submission["array_size"] or len(claims), submission["chain"] is not None
    at_once = campaign.plan.most_at_once
    job_ids: list[str] = []
    for first in range(0, size if chained else len(claims), size):
        name = f"{submission['job_name']}.{first}"
        # The array is held, because submitit writes each task's file only after sbatch returns.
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


def _submit_script(
    campaign: Campaign, submission: Submission, request: Options, after: str, script: list[str]
) -> SubmittedJobs:
    """Submit one array of a script with its arguments. `request` overrides the script's header."""
    options = _waiting_for(request, [after]) | {
        "job-name": f"{submission['job_name']}.0",
        "array": f"0-{len(submission['claims']) - 1}%{campaign.plan.most_at_once}",
    }
    words = [f"--{name}={value}" for name, value in options.items()]
    try:
        with submission_environment(options, keep=job_environment.variables_of_script()):
            said = slurm("sbatch", "--parsable", *words, *script)
    except SlurmError as error:
        return _submitted(submission, [], str(error))
    job_ids = re.findall(r"(?m)^(\d+)(?:;.*)?$", said)[-1:]
    return _submitted(submission, job_ids, "" if job_ids else f"It named no job: {said.strip()}")


def queue_next_array(campaign: Campaign, number: int, site: Site, job_for: JobFor | None) -> str:
    """Queue the array that follows submission `number`, from one of its jobs.

    Returns what prevented that, if anything. Jobs that race queue one array between them.
    `job_for` is None in a job of the sbatch script.
    """
    own: Submission | None = History(campaign).read(numbered(SUBMISSIONS, number))
    if not own or not own.get("chain"):
        return ""
    while True:
        next_number = campaign.store.next_number(SUBMISSIONS)
        if not (claims := _next_claims(campaign, number, own)):
            return ""
        changes: Options = {} if job_for else own_placement()  # what a script's header may lack
        if own["cluster"] and own["cluster"] != default_cluster():
            changes["clusters"] = own["cluster"]
        kills_step = bool(job_for) and cluster_settings(own["cluster"]).kills_step_on_oom
        here = site.model_copy(update={"cluster": None})  # the file may name another one by now
        request = plan_request(campaign.plan, here, kills_step) | changes
        if not (room := room_for_jobs(request, len(claims))):
            # Another job of this array may have just filled the room with the next one.
            full = "Your other jobs fill Slurm's submit limit."
            return "" if _is_followed(History(campaign), number) else full
        link = new_submission(campaign, next_number, own["executor"], claims[:room])
        link["cluster"], link["array_size"] = own["cluster"], own["array_size"]
        link["chain"], link["follows"] = own["chain"], number
        if two_part.begin(campaign.store, SUBMISSIONS, next_number, link):
            break
    own_array = (own_job_id() or "").partition("_")[0]
    script, *arguments = job_environment.own_script()
    with job_environment.environment_before_setup():
        if job_for:
            request = {"chdir": os.environ.get("PWD", "/")} | request
            jobs = submit_function(campaign, link, request, [own_array], site, job_for(next_number))
        else:
            words = [script, f"{SUBMISSION_OPTION}{next_number}", *arguments]
            jobs = _submit_script(campaign, link, changes, own_array, words)
    two_part.finish(campaign.store, SUBMISSIONS, next_number, jobs)
    return jobs["error"]


def _next_claims(campaign: Campaign, number: int, own: Submission) -> list[int]:
    """The claims of the next array. Empty if the chain has ended, or another job has queued it."""
    history = History(campaign)
    first = history.read(numbered(SUBMISSIONS, own["chain"] or 0))
    if not first or history.stop or _is_followed(history, number):
        return []
    untaken = open_turns(campaign, later_claims(campaign, own, first))
    if not (claims := list(islice(untaken, own["array_size"]))):
        return []
    try:
        require_ownership(campaign, number)
    except AllocationEndsError:
        return []
    left_seconds = budget_seconds(campaign, campaign.store.next_number(ALLOCATIONS))
    return claims if left_seconds >= timing.run_seconds(campaign.plan.protocol.resource_cap) else []


def _is_followed(history: History, number: int) -> bool:
    """Whether another job has queued the next array, or is doing so."""
    for later in history.store.numbers(SUBMISSIONS):
        submission = history.read(numbered(SUBMISSIONS, later)) if later > number else None
        if submission and submission.get("follows") == number:
            jobs = history.read(two_part.second_part(SUBMISSIONS, later))
            if jobs is None:
                if at_work_on(History(history.campaign), later, submission):
                    return True
                # Its submitter may have finished since the first read.
                jobs = history.read(two_part.second_part(SUBMISSIONS, later))
            if jobs and jobs["job_ids"]:
                return True
    return False


def _waiting_for(request: Options, array_ids: Sequence[str]) -> Options:
    if not array_ids:
        return request
    conditions = [request.get("dependency"), f"afterany:{':'.join(array_ids)}"]
    return request | {"dependency": ",".join(str(c) for c in conditions if c)}


def _submitted(submission: Submission, job_ids: list[str], error: str = "") -> SubmittedJobs:
    submitted_at = {}
    with suppress(SlurmError):  # without these times, the jobs are recognised by their names
        queue = queued_jobs([os.getuid()], submission["cluster"]) if job_ids else []
        submitted_at = {job.array_id: job.submitted_at for job in queue if job.array_id in job_ids}
    return SubmittedJobs(job_ids=job_ids, dispatcher=None, error=error, submitted_at=submitted_at)


def _cancel_held(campaign: Campaign, name: str, cluster: str | None) -> None:
    with suppress(SlurmError):  # if this fails too, the next submitter finds them abandoned
        held = (job for job in queued_jobs([os.getuid()], cluster) if job.held)
        cancel_arrays(job for job in held if name_as_submitted(job, campaign) == name)
