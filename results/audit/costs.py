"""A campaign's GPU time and queue wait. Failed work counts, and what is not known is None."""

from collections.abc import Iterable
from dataclasses import dataclass

from ..store.history import UNFINISHED_JOB_STATES, History, job_key_of
from .slots import Slot


@dataclass
class AllocationCost:
    """One Slurm job, or one claim that ran without Slurm."""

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
    gpus = history.campaign.plan.protocol.allocation_gpus
    takers = {claim["allocation"] for claim in history.claims.values() if claim}
    running = history.running_allocations
    local: list[AllocationCost] = []
    jobs: dict[str, AllocationCost] = {}
    for number, allocation in history.allocations.items():
        end, job_id = history.ends.get(number), allocation["job_id"]
        seconds = end["seconds"] if end else None
        state = "ended" if end else "running" if number in running else "unknown"
        new_cost = AllocationCost(job_id, [], allocation["process"]["host"], gpus, state, None, 0)
        cost = jobs.setdefault(job_key_of(allocation), new_cost) if job_id else new_cost
        cost.claims += [allocation["claim"]] if number in takers else []
        if job_id:
            # Our own records miss the job's start-up and epilogue.
            cost.least_seconds = max(cost.least_seconds, seconds or 0)
        elif number in takers or allocation["submission"]:
            cost.seconds, cost.least_seconds = seconds, seconds or 0
            local.append(cost)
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
    return [*jobs.values(), *local]


def least_gpu_seconds(allocations: Iterable[AllocationCost]) -> float:
    return round(sum(cost.gpus * cost.least_seconds for cost in allocations), 3)


def total_costs(history: History, slots: list[Slot], allocations: list[AllocationCost]) -> Costs:
    runs = [slot for slot in slots if slot.folder]
    gpus = history.campaign.plan.protocol.allocation_gpus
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
