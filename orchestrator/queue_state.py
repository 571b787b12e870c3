"""Which of a campaign's jobs and processes are still queued or running."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ..results.store.campaign import Campaign
from ..results.store.history import CLOCK_SKEW_SECONDS, History, job_key, job_key_of
from ..results.store.liveness import is_alive
from ..results.store.records import LOGS, Allocation, ProcessId, Submission
from ..shell.sbatch_header import parse_header
from ..slurm.cli_calls import SlurmError, UnknownClusterError
from ..slurm.squeue import QueuedJob, cancel_arrays, queued_jobs

_SUBMITTING_SECONDS = 600  # how long a submitter on another machine is believed to be at work


@dataclass
class Activity:
    """The jobs and processes that may still take or hold one of a campaign's claims."""

    jobs: dict[int, list[QueuedJob]] = field(default_factory=dict)  # by submission
    processes: dict[int, ProcessId] = field(default_factory=dict)  # submitters and dispatchers
    abandoned: list[QueuedJob] = field(default_factory=list)  # held, and their submitter is gone
    queue: set[str] | None = None  # each job's key; None if squeue failed, or was not needed
    queued_claims: set[int] = field(default_factory=set)
    will_queue_more: bool = False  # a job is still to queue the next array of a chain
    error: str = ""

    @property
    def all_jobs(self) -> list[QueuedJob]:
        return [job for jobs in self.jobs.values() for job in jobs]


def current_activity(campaign: Campaign, ask_slurm: bool = False) -> Activity:
    """Find the campaign's live jobs and processes, with at most one squeue call a cluster."""
    history, activity = History(campaign), Activity()
    # Processes first: a submitter that ends now has its jobs in the queue by the time we ask.
    _add_processes(activity, history)
    on_slurm = [s for s in history.submissions.values() if s["executor"] != "local"]
    allocations = [a for a in history.open_allocations().values() if a["job_id"]]
    # Only Slurm knows whether the user's own job, in which a search ran on another node, has ended.
    unseen = any(_inside_job(history, a) and is_alive(a["process"]) is None for a in allocations)
    if not (on_slurm or ask_slurm or unseen):
        return activity
    clusters = {s.get("cluster") for s in on_slurm} | set(map(history.cluster_of, allocations))
    queue: list[QueuedJob] = []
    for cluster in clusters:
        try:
            queue += queued_jobs({s["uid"] for s in on_slurm} | {os.getuid()}, cluster)
        except SlurmError as error:
            # A campaign may go on elsewhere, once nothing of it runs on the cluster that it left.
            there = (a for a in allocations if history.cluster_of(a) == cluster)
            left = isinstance(error, UnknownClusterError)
            if not left or any(map(history.may_be_running, there)):
                activity.error = str(error)
                return activity
    # Read the records again: a submitter may have made or released jobs since the first look.
    later = History(campaign)
    later.store = history.store
    _add_processes(activity, later)
    _add_jobs(activity, later, queue)
    return activity


def cancel_jobs(activity: Activity, jobs: list[QueuedJob], *options: str) -> str:
    """Cancel some of the activity's jobs. Returns the error if squeue or scancel failed."""
    try:
        cancel_arrays(jobs, *options)  # if squeue failed, there are none
    except SlurmError as error:
        return str(error)
    return activity.error


def at_work_on(history: History, number: int, submission: Submission) -> ProcessId | None:
    """The submitter or dispatcher of a submission, while it lives."""
    jobs = history.submitted_jobs.get(number)
    process = jobs["dispatcher"] if jobs else submission["submitter"]
    if process is None:
        return None
    alive = is_alive(process)
    if alive is None and jobs:
        open_ones = history.open_allocations().values()
        alive = any(a["submission"] == number and history.may_be_running(a) for a in open_ones)
    elif alive is None:
        alive = time.time() < submission["created_at"] + _SUBMITTING_SECONDS
    return process if alive else None


def later_claims(campaign: Campaign, submission: Submission, first: Submission) -> list[int]:
    """The claims that a submission of a chain leaves to later arrays. `first` began the chain."""
    claims = first["claims"] or list(range(campaign.plan.most_allocations))
    if submission["follows"] is None:
        return claims[submission["array_size"] :]
    return claims[claims.index(submission["claims"][-1]) + 1 :]


def name_as_submitted(job: QueuedJob, campaign: Campaign) -> str:
    """The job's original name, from the script that `run` wrote. A plugin may have renamed it."""
    script = Path(job.command)
    with suppress(OSError, UnicodeError):
        if script.parent.name == LOGS and script.parent.samefile(campaign.folder / LOGS):
            return parse_header(script.read_text()).options.get("job-name", job.name)
    return job.name


def _inside_job(history: History, allocation: Allocation) -> bool:
    """Whether the allocation was part of a job of the user's, such as that of salloc."""
    submission = history.submissions.get(allocation["submission"] or 0)
    return bool(submission and submission.get("inside_job"))


def _add_processes(activity: Activity, history: History) -> None:
    for number, submission in history.submissions.items():
        if process := at_work_on(history, number, submission):
            activity.processes[number] = process
            activity.queued_claims.update(submission["claims"])


def _add_jobs(activity: Activity, history: History, queue: list[QueuedJob]) -> None:
    activity.queue = _running_jobs(history, queue)
    arrays: dict[tuple[str | None, str, int], list[QueuedJob]] = {}
    for job in queue:
        arrays.setdefault((job.cluster, job.array_id, job.submitted_at), []).append(job)
    for tasks in arrays.values():
        if (found := _find_array(history, tasks[0])) is None:
            continue
        number, first = found
        submission, jobs = history.submissions[number], history.submitted_jobs.get(number)
        unattended = submission["submitter"] and number not in activity.processes
        released = jobs and tasks[0].array_id in jobs["job_ids"]
        for job in tasks:
            activity.queue.add(job_key(job.job_id, number))
            if unattended and job.held and not released:
                activity.abandoned.append(job)
            else:
                activity.jobs.setdefault(number, []).append(job)
                if not submission.get("wrong_request"):
                    at, claims = first + job.task, submission["claims"]
                    # The first array of a script lists no claims: task N runs claim N.
                    activity.queued_claims.update(claims[at : at + 1] if claims else [at])
    # The claims that the newest array of a chain is still to submit count as queued too.
    followed = {
        history.submissions[number].get("follows")
        for number, jobs in history.submitted_jobs.items()
        if jobs["job_ids"] and number in history.submissions
    }
    for number in activity.jobs.keys() - followed:
        submission = history.submissions[number]
        chain = history.submissions.get(submission.get("chain") or 0)
        if chain and (later := later_claims(history.campaign, submission, chain)):
            activity.queued_claims.update(later)
            activity.will_queue_more = True


def _running_jobs(history: History, queue: list[QueuedJob]) -> set[str]:
    """Recognise the jobs of open allocations where no time of submission was recorded.

    Another job that reuses the id would have been submitted after the allocation began.
    """
    submitted_at = {(job.cluster, job.job_id): job.submitted_at for job in queue}
    keys = set()
    for allocation in history.open_allocations().values():
        number = allocation["submission"] or 0
        jobs = history.submitted_jobs.get(number) if _inside_job(history, allocation) else None
        if jobs and jobs["dispatcher"] and is_alive(jobs["dispatcher"]) is False:
            continue  # the user's job goes on, but the search's step ended with its srun
        parts = history.submissions.get(number), history.submitted_jobs.get(number)
        has_time = any(part and part.get("submitted_at") for part in parts)
        at = submitted_at.get((history.cluster_of(allocation), allocation["job_id"] or ""))
        if not has_time and at and at <= allocation["started_at"] + CLOCK_SKEW_SECONDS:
            keys.add(job_key_of(allocation))
    return keys


def _find_array(history: History, job: QueuedJob) -> tuple[int, int] | None:
    """The submission that a job's array belongs to, and the position of the array's first claim.

    Slurm reuses ids, so an id must match together with its time. A name that rlvram made is unique.
    """
    name, _, first = name_as_submitted(job, history.campaign).rpartition(".")
    for number, submission in reversed(history.submissions.items()):
        if submission["executor"] == "local" or submission.get("cluster") != job.cluster:
            continue
        if job.array_id == submission["first_job_id"]:
            at = submission.get("submitted_at")
            latest = submission["created_at"] + CLOCK_SKEW_SECONDS
            if job.submitted_at == at if at else job.submitted_at <= latest:
                return number, 0
        jobs = history.submitted_jobs.get(number)
        if jobs and jobs.get("submitted_at", {}).get(job.array_id) == job.submitted_at:
            return number, jobs["job_ids"].index(job.array_id) * (submission["array_size"] or 0)
        if name == submission["job_name"] and first.isdecimal():
            return number, int(first)
    return None
