"""Decide whether an allocation may run now: is it first in line, and is there budget left?"""

import errno
import hashlib
import os
import socket
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path

from ...protocols import timing
from ...protocols.vocabulary import Reason
from ...results.audit.costs import charged_seconds
from ...results.store.campaign import Campaign
from ...results.store.files import numbered
from ...results.store.history import History, job_key_of
from ...results.store.records import SUBMISSIONS, Allocation
from ...slurm.job_environment import number_in
from ..nodes.session import AllocationEndsError
from ..queue_state import current_activity

_POLL_SECONDS = 0.25
_QUEUE_POLL_SECONDS = 10


def require_ownership(campaign: Campaign, submission: int | None) -> None:
    """End this allocation unless its submission owns the campaign.

    The owner is the earliest active submission whose jobs got what the protocol asks for.
    """
    history = History(campaign)
    own = history.read(numbered(SUBMISSIONS, submission)) if submission else None
    if own and own["executor"] != "local":
        if own.get("wrong_request"):
            raise AllocationEndsError(Reason.WRONG_NODE, own["wrong_request"])
        cpus, needed = number_in("SLURM_CPUS_ON_NODE"), campaign.plan.protocol.cpus_per_task
        if 0 < cpus < needed:
            detail = f"Slurm gave the job {cpus} of the protocol's {needed} CPUs. "
            fix = "Submit it again with no option that changes them."
            raise AllocationEndsError(Reason.WRONG_NODE, detail + fix)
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


def wait_for_earlier_allocations(
    campaign: Campaign, number: int, own: Allocation, require_open: Callable[[], None]
) -> ExitStack:
    """Wait until no earlier allocation fills the concurrency cap, or has our GPUs or our claim.

    Returns the locks on the GPUs. They are needed only where no scheduler has assigned them.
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
            if campaign.sealed_plan.design.is_adaptive  # the other may go on to any claim
            or other["claim"] == own["claim"]
            or set(other["gpu_uuids"]) & set(own["gpu_uuids"])
        ]
        require_open()
        has_room = len(ahead) < cap.max_concurrent_allocations
        if not rivals and has_room and (locks := lock_gpus(to_lock)):
            return locks
        if any(a["job_id"] for a in ahead) and time.monotonic() - asked > _QUEUE_POLL_SECONDS:
            queue, asked = current_activity(campaign, ask_slurm=True).queue, time.monotonic()
        elif time.monotonic() > deadline:
            cause = "hold its claim or GPUs" if rivals or has_room else "fill the concurrency cap"
            raise AllocationEndsError(Reason.NO_TURN, f"Other allocations {cause}.")
        else:
            time.sleep(_POLL_SECONDS)


def lock_gpus(uuids: Iterable[str]) -> ExitStack | None:
    """Lock all of these GPUs until the result is closed. None if another process has one.

    This is how a user's campaigns share one machine without Slurm. A lock is the name of an
    abstract socket, which nothing connects to. It needs no folder, and the kernel frees it however
    its holder ends.
    """
    with ExitStack() as locks:
        for uuid in sorted(uuids):
            digest = hashlib.sha256(os.fsencode(f"{Path.home()} {uuid}")).hexdigest()
            try:
                locks.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0rlvram-gpu-{digest}")
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    return None
                raise
        return locks.pop_all()


def budget_seconds(campaign: Campaign, number: int | None = None) -> float:
    """How long allocation `number`, or a new one, may last under the GPU-hour cap."""
    protocol = campaign.sealed_plan.protocol
    wall = timing.wall_seconds(protocol.resource_cap)
    total = protocol.resource_cap.maximum_reserved_gpu_hours * 3600 / protocol.allocation_gpus
    if number and number * wall <= total + 1e-6 and not protocol.one_allocation:
        return wall  # the cap holds even if every earlier allocation used its whole wall time
    history = History(campaign)
    own = history.allocations.get(number or 0)
    own_job = job_key_of(own) if own and own["job_id"] else None
    history.accounts_by_key.pop(own_job or "", None)
    history.allocations = {
        n: allocation
        for n, allocation in history.allocations.items()
        if (not number or n < number) and job_key_of(allocation) != own_job
    }
    return total - charged_seconds(history)
