"""Which of a campaign's jobs and processes are still queued or running."""

import os
import time
from dataclasses import dataclass, field

from ..results.store.campaign import Campaign
from ..results.store.history import History
from ..results.store.liveness import is_alive
from ..results.store.records import ProcessId, Submission
from ..slurm.cli_calls import SlurmError
from ..slurm.squeue import QueuedJob, queued_jobs

_SUBMITTING_SECONDS = 600  # how long a submitter on another machine is believed to be at work


@dataclass
class Activity:
    """What may still take or hold a claim."""

    jobs: dict[int, list[QueuedJob]] = field(default_factory=dict)  # by submission
    processes: dict[int, ProcessId] = field(default_factory=dict)  # submitters and dispatchers
    abandoned: list[QueuedJob] = field(default_factory=list)  # held, and their submitter is gone
    queue: set[str] | None = None  # None if squeue was needed and failed, or was not needed
    queued_claims: set[int] = field(default_factory=set)
    error: str = ""

    @property
    def all_jobs(self) -> list[QueuedJob]:
        return [job for jobs in self.jobs.values() for job in jobs]


def current_activity(campaign: Campaign, ask_slurm: bool = False) -> Activity:
    """At most one scheduler query."""
    history, activity = History(campaign), Activity()
    # Processes first: a submitter that ends now has its jobs in the queue by the time we ask.
    for number, submission in history.submissions.items():
        if process := _live_process(history, number, submission):
            activity.processes[number] = process
            activity.queued_claims.update(submission["claims"])
    on_slurm = {n: s for n, s in history.submissions.items() if s["executor"] != "local"}
    if not on_slurm and not ask_slurm:
        return activity
    try:
        queue = queued_jobs({s["uid"] for s in on_slurm.values()} | {os.getuid()})
    except SlurmError as error:
        activity.error = str(error)
        return activity
    activity.queue = {job.job_id for job in queue}
    # Read anew, after squeue: a submitter may have released its jobs since the first look.
    submitted = {n: jobs["job_ids"] for n, jobs in History(campaign).submitted_jobs.items()}
    for number, submission in on_slurm.items():
        unattended = submission["submitter"] and number not in activity.processes
        for job in queue:
            if (claims := _claims_of(job, submission, campaign)) is None:
                continue
            released = job.array_id in submitted.get(number, ())
            if unattended and job.held and not released:
                activity.abandoned.append(job)
            else:
                activity.jobs.setdefault(number, []).append(job)
                activity.queued_claims.update(claims)
    return activity


def _live_process(history: History, number: int, submission: Submission) -> ProcessId | None:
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


def _claims_of(job: QueuedJob, submission: Submission, campaign: Campaign) -> list[int] | None:
    """The claims that a job stands for; None if it is not of this submission."""
    name, _, first = job.name.rpartition(".")
    if job.array_id == submission["first_job_id"]:
        first = "0"
    elif name != submission["job_name"] or not first.isdigit():
        return None
    position = int(first) + job.task
    if submission["executor"] != "sbatch":
        return submission["claims"][position : position + 1]
    if job.task == 0 and job.array_id != submission["first_job_id"]:  # it queues the later arrays
        return list(range(position, len(campaign.plan.claims)))
    return [position]
