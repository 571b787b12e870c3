"""May this allocation take its claim now, or does another come first?"""

import os
import time
from collections.abc import Callable

from ...protocols.vocabulary import Reason
from ...results.store.campaign import Campaign
from ...results.store.files import numbered
from ...results.store.history import History
from ...results.store.records import SUBMISSIONS, Allocation, Submission
from ...slurm.script import CHAIN_PREFIX
from ..queue_state import current_activity

_TURN_POLL_SECONDS = 0.25
_QUEUE_POLL_SECONDS = 10


class AllocationEndsError(Exception):
    """The allocation runs nothing, or nothing more."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason
        self.detail = detail


def register_script_submission(campaign: Campaign) -> int | None:
    """Record the array that this task is of, if the user submitted it. Racing tasks agree."""
    first_job_id = os.environ.get("RLVRAM_FIRST_JOB") or os.environ.get("SLURM_ARRAY_JOB_ID")
    if not first_job_id:
        return None
    submission = Submission(
        executor="sbatch",
        job_name=CHAIN_PREFIX + first_job_id,
        first_job_id=first_job_id,
        claims=[],
        uid=os.getuid(),
        submitter=None,
        created_at=time.time(),
    )
    history, number = History(campaign), 1
    while True:
        name = numbered(SUBMISSIONS, number)
        if not campaign.store.exists(name) and campaign.store.create(name, submission):
            return number
        if (found := history.read(name)) and found["first_job_id"] == first_job_id:
            return number
        number += 1


def require_ownership(campaign: Campaign, submission: int | None) -> None:
    """The earliest submission that is still at work owns the campaign."""
    numbers = campaign.store.numbers(SUBMISSIONS)
    earlier = {number for number in numbers if submission is None or number < submission}
    if not earlier:
        return
    activity = current_activity(campaign)
    working = {n for n, jobs in activity.jobs.items() if any(j.state != "COMPLETING" for j in jobs)}
    if owners := earlier & {*working, *activity.processes}:
        detail = f"Submission {min(owners)} owns the campaign."
        raise AllocationEndsError(Reason.OTHER_SUBMISSION, detail)


def wait_for_turn(
    campaign: Campaign, number: int, own: Allocation, still_wanted: Callable[[], None]
) -> None:
    """Wait out earlier allocations that fill the cap, hold our GPUs or want our claim."""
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
        if not rivals and len(ahead) < cap.max_concurrent_allocations:
            return
        if any(a["job_id"] for a in ahead) and time.monotonic() - asked > _QUEUE_POLL_SECONDS:
            queue, asked = current_activity(campaign, ask_slurm=True).queue, time.monotonic()
        elif time.monotonic() > deadline:
            cause = "hold its claim or GPUs" if rivals else "fill the concurrency cap"
            raise AllocationEndsError(Reason.NO_TURN, f"Other allocations {cause}.")
        else:
            time.sleep(_TURN_POLL_SECONDS)
