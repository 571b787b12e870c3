"""A campaign's GPU time and queue wait. Failed work counts, and what is not known is None."""

import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from ...protocols import timing
from ..store.history import UNFINISHED_JOB_STATES, History, job_key_of
from ..store.records import claim_folder
from .slots import Slot


@dataclass
class AllocationCost:
    """One Slurm job, or one allocation without Slurm."""

    job_id: str | None
    claims: list[int]
    host: str | None
    gpus: int
    state: str  # Slurm's state, or without one: running, ended or unknown
    seconds: float | None  # None until the whole duration is known
    least_seconds: float
    queue_wait_seconds: float | None = None


@dataclass(frozen=True)
class Costs:
    """A campaign's GPU time, counted in three ways, and its time in the queue."""

    task_gpu_seconds: float | None
    invocation_gpu_seconds: float | None
    allocation_gpu_seconds: float | None
    queue_wait_seconds: float | None
    at_least: dict[str, float]  # the known part of each of the three


def allocation_costs(history: History) -> list[AllocationCost]:
    return [cost for cost, _ in _costs(history)]


def charged_seconds(history: History) -> float:
    """The allocation time that counts against the GPU-hour cap. What is unknown counts in full."""
    total = 0.0
    for cost, number in _costs(history):
        if cost.state != "running" and (cost.seconds is not None or cost.least_seconds):
            total += cost.least_seconds
        elif number is None:
            total += timing.wall_seconds(history.campaign.sealed_plan.protocol.resource_cap)
        elif history.campaign.sealed_plan.one_allocation:
            total += _longest_life_seconds(history, number)
        else:
            total += history.wall_seconds(history.allocations[number])
    return total


def _longest_life_seconds(history: History, number: int) -> float:
    """How long a search's allocation with no end record can have lasted.

    Its whole time limit may be the whole cap, and the search must be able to go on. One that died
    on another node may seem to run, and if it does run, no other starts a run beside it.
    """
    allocation, campaign = history.allocations[number], history.campaign
    last_sign_at = allocation["started_at"]
    if number in history.claims_by_allocation:
        with suppress(OSError):  # a run writes its trace for as long as it lasts
            for path in (campaign.folder / claim_folder(history.current_claim(number))).rglob("*"):
                last_sign_at = max(last_sign_at, path.stat().st_mtime)
    # Between two runs it writes nothing, and may wait twice for idle GPUs.
    silent_seconds = 2 * campaign.sealed_plan.protocol.resource_cap.idle_timeout_seconds
    dead_at = min(time.time(), last_sign_at + silent_seconds + timing.CLEANUP_RESERVE_SECONDS)
    return max(0, min(dead_at - allocation["started_at"], history.wall_seconds(allocation)))


def _costs(history: History) -> list[tuple[AllocationCost, int | None]]:
    """Each cost, with the number of its latest allocation record if it has one."""
    gpus = history.campaign.sealed_plan.protocol.allocation_gpus
    running = history.running_allocations
    local: list[tuple[AllocationCost, int | None]] = []
    jobs: dict[str, AllocationCost] = {}
    numbers: dict[str, int] = {}
    for number, allocation in history.allocations.items():
        end, job_id = history.ends.get(number), allocation["job_id"]
        submission = history.submissions.get(allocation["submission"] or 0)
        if submission and submission["executor"] == "local":
            job_id = None  # it ran inside the user's own job, of which it used only a part
        seconds = end["seconds"] if end else None
        state = "ended" if end else "running" if number in running else "unknown"
        new_cost = AllocationCost(job_id, [], allocation["process"]["host"], gpus, state, None, 0)
        cost = jobs.setdefault(job_key_of(allocation), new_cost) if job_id else new_cost
        cost.claims += history.claims_by_allocation.get(number, [])
        if job_id:
            numbers[job_key_of(allocation)] = number
            # Our own records miss the job's start-up and epilogue.
            cost.least_seconds = max(cost.least_seconds, seconds or 0)
        elif cost.claims or allocation["submission"]:
            cost.seconds, cost.least_seconds = seconds, seconds or 0
            local.append((cost, number))
    for key, account in history.accounts_by_key.items():
        started, submitted = account["started_at"], account["submitted_at"]
        if started is None:
            continue
        cost = jobs.setdefault(key, AllocationCost(account["job_id"], [], None, gpus, "", None, 0))
        cost.state, cost.gpus = account["state"], account["gpus"] or gpus
        cost.queue_wait_seconds = None if submitted is None else started - submitted
        if account["state"] in UNFINISHED_JOB_STATES or account["elapsed_seconds"] is None:
            cost.least_seconds = max(cost.least_seconds, account["elapsed_seconds"] or 0)
        else:
            cost.seconds = cost.least_seconds = account["elapsed_seconds"]
    return [*((cost, numbers.get(key)) for key, cost in jobs.items()), *local]


def least_gpu_seconds(allocations: Iterable[AllocationCost]) -> float:
    return round(sum(cost.gpus * cost.least_seconds for cost in allocations), 3)


def total_costs(history: History, slots: list[Slot], allocations: list[AllocationCost]) -> Costs:
    runs = [slot for slot in slots if slot.folder]
    gpus = history.plan.protocol.allocation_gpus
    task = round(sum(slot.gpu_count * (slot.seconds or 0) for slot in runs), 3)
    invocation = round(sum(gpus * (slot.seconds or 0) for slot in runs), 3)
    allocation = least_gpu_seconds(allocations)
    runs_known = all(slot.seconds is not None for slot in runs)
    submitted = any(jobs["job_ids"] for jobs in history.submitted_jobs.values())
    unaccounted = submitted and not history.accounts_by_key
    allocations_known = not unaccounted and all(cost.seconds is not None for cost in allocations)
    waits = [cost.queue_wait_seconds for cost in allocations if cost.job_id]
    return Costs(
        task_gpu_seconds=task if runs_known else None,
        invocation_gpu_seconds=invocation if runs_known else None,
        allocation_gpu_seconds=allocation if allocations_known else None,
        queue_wait_seconds=sum(w or 0 for w in waits) if waits and None not in waits else None,
        at_least={
            "task_gpu_seconds": task,
            "invocation_gpu_seconds": invocation,
            "allocation_gpu_seconds": max(allocation, invocation),
        },
    )
