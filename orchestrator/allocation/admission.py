"""May this allocation take its claim now, or does another come first?"""

import os
import time
from collections.abc import Callable
from contextlib import ExitStack

from ...protocols.schema import Protocol
from ...protocols.vocabulary import Reason
from ...results.store.campaign import Campaign
from ...results.store.files import numbered
from ...results.store.history import History
from ...results.store.records import SUBMISSIONS, Allocation, Submission
from ...slurm.job_environment import number_in, overriding_variables, own_cluster
from ...slurm.request import plan_request
from ...slurm.script import CHAIN_PREFIX
from ...slurm.site import Site
from ...slurm.squeue import job_times, own_job_id
from ..queue_state import current_activity
from .gpu_locks import lock_gpus

_TURN_POLL_SECONDS = 0.25
_QUEUE_POLL_SECONDS = 10
_OVERRIDDEN = (
    "The environment of sbatch overrode the protocol's request. "
    "Run `unset {}`, and submit the script again."
)


class AllocationEndsError(Exception):
    """The allocation runs nothing, or nothing more."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason
        self.detail = detail


def register_script_submission(campaign: Campaign, site: Site) -> int | None:
    """Record the array that this task is of, if the user submitted it. Racing tasks agree."""
    array_id = os.environ.get("SLURM_ARRAY_JOB_ID")
    first_job_id = os.environ.get("RLVRAM_FIRST_JOB") or array_id  # earlier scripts set it
    if not first_job_id:
        return None
    # A requeue gives a job a new time, so that it no longer tells when its array came.
    timed = first_job_id == array_id and not number_in("SLURM_RESTART_COUNT")
    overriding = overriding_variables(plan_request(campaign.plan, site))
    # A user who picks tasks with `sbatch --array` wants only those.
    size = number_in("RLVRAM_ARRAY_SIZE")
    whole = number_in("SLURM_ARRAY_TASK_COUNT") == size == number_in("SLURM_ARRAY_TASK_MAX") + 1
    submission = Submission(
        executor="sbatch",
        job_name=CHAIN_PREFIX + first_job_id,
        first_job_id=first_job_id,
        claims=[],
        uid=os.getuid(),
        submitter=None,
        created_at=time.time(),
        cluster=own_cluster(),
        submitted_at=job_times(own_job_id() or "").submitted_at if timed else None,
        array_size=size or None,
        chain=None,
        follows=None,
        wrong_request=_OVERRIDDEN.format(" ".join(overriding)) if overriding else "",
    )
    history = History(campaign)
    while True:
        numbers = campaign.store.numbers(SUBMISSIONS)
        for number in reversed(numbers):
            found = history.read(numbered(SUBMISSIONS, number))
            if found and _same_array(found, submission):
                return number
        number = max(numbers, default=0) + 1
        submission["chain"] = number if whole and not overriding else None
        if campaign.store.create(numbered(SUBMISSIONS, number), submission):
            return number


def _same_array(found: Submission, own: Submission) -> bool:
    """Slurm reuses ids. What either record lacks cannot tell them apart."""
    pairs = ((found.get(key), own.get(key)) for key in ("cluster", "uid", "submitted_at"))
    differs = any(None not in pair and pair[0] != pair[1] for pair in pairs)
    return found["first_job_id"] == own["first_job_id"] and not differs


def require_ownership(campaign: Campaign, submission: int | None) -> None:
    """Of the submissions with the protocol's request, the earliest at work owns the campaign."""
    history = History(campaign)
    own = history.read(numbered(SUBMISSIONS, submission)) if submission else None
    if own and own["executor"] != "local":
        _require_protocols_request(campaign.plan.protocol, own)
    rank = (own and own.get("chain")) or submission  # a chain is as early as its first array
    if all(rank and number >= rank for number in campaign.store.numbers(SUBMISSIONS)):
        return
    activity = current_activity(campaign)
    working = {n for n, jobs in activity.jobs.items() if any(j.state != "COMPLETING" for j in jobs)}
    for number in sorted({*working, *activity.processes}):
        other = history.read(numbered(SUBMISSIONS, number)) or {}
        if not other.get("wrong_request") and (not rank or (other.get("chain") or number) < rank):
            detail = f"Submission {number} owns the campaign."
            raise AllocationEndsError(Reason.OTHER_SUBMISSION, detail)


def _require_protocols_request(protocol: Protocol, submission: Submission) -> None:
    cpus = number_in("SLURM_CPUS_ON_NODE")
    if submission.get("wrong_request"):
        detail = submission["wrong_request"]
    elif 0 < cpus < protocol.cpus_per_task:
        detail = (
            f"Slurm gave the job {cpus} of the protocol's {protocol.cpus_per_task} CPUs. "
            "Submit it again with no option that changes them."
        )
    else:
        return
    raise AllocationEndsError(Reason.WRONG_NODE, detail)


def wait_for_turn(
    campaign: Campaign, number: int, own: Allocation, still_wanted: Callable[[], None]
) -> ExitStack:
    """Wait out earlier allocations that fill the cap, hold our GPUs or want our claim.

    Returns the locks on the GPUs, for a claim that no scheduler has given them to.
    """
    is_scheduled = own["job_id"] or own["submission"]
    to_lock = [] if is_scheduled or campaign.rehearsal else own["gpu_uuids"]
    cap = campaign.plan.protocol.resource_cap
    deadline = time.monotonic() + cap.idle_timeout_seconds
    queue, asked = None, -float("inf")
    while True:
        history = History(campaign, queue)
        earlier = [a for n, a in history.open_allocations().items() if n < number]
        ahead = [allocation for allocation in earlier if history.may_be_running(allocation)]
        rivals = [
            other
            for other in ahead
            if other["claim"] == own["claim"] or set(other["gpu_uuids"]) & set(own["gpu_uuids"])
        ]
        still_wanted()
        has_room = len(ahead) < cap.max_concurrent_allocations
        if not rivals and has_room and (locks := lock_gpus(to_lock)):
            return locks
        if any(a["job_id"] for a in ahead) and time.monotonic() - asked > _QUEUE_POLL_SECONDS:
            queue, asked = current_activity(campaign, ask_slurm=True).queue, time.monotonic()
        elif time.monotonic() > deadline:
            cause = "hold its claim or GPUs" if rivals or has_room else "fill the concurrency cap"
            raise AllocationEndsError(Reason.NO_TURN, f"Other allocations {cause}.")
        else:
            time.sleep(_TURN_POLL_SECONDS)
