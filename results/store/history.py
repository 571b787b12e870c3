"""What has happened to a campaign outside its runs: submissions, allocations, claims, stops."""

import getpass
import os
import time
from collections import Counter
from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any

from ...protocols import timing
from ...protocols.planning.plan import Plan
from . import records
from .campaign import Campaign
from .files import BrokenRecordError, CachingStore, numbered
from .liveness import is_alive
from .records import Allocation, AllocationEnd, Stop, Submission, TakenClaim, claim_record
from .two_part import second_part

UNFINISHED_JOB_STATES = frozenset(
    {"PENDING", "CONFIGURING", "RUNNING", "COMPLETING", "SUSPENDED", "STOPPED", "SIGNALING"}
    | {"RESIZING", "STAGE_OUT", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD"}
)
CLOCK_SKEW_SECONDS = 5  # between nodes
_OVERRUN_SECONDS = 600  # how long a job may outlast its time limit


def job_key(job_id: str | None, submission: int | None) -> str:
    """A key for one job of a campaign, since Slurm may give a later submission the same id."""
    return f"{submission or 0}/{job_id}"


def job_key_of(allocation: Allocation) -> str:
    return job_key(allocation["job_id"], allocation["submission"])


class History:
    """A snapshot of a campaign's records. Each is read once, when it is first asked for."""

    def __init__(self, campaign: Campaign, queue: Collection[str] | None = None) -> None:
        """`queue` holds the `job_key` of each job that is pending or running, if known."""
        self.campaign = campaign
        self.store = CachingStore(campaign.store.root, campaign.store.salt)
        self.queue = queue
        self.broken: set[str] = set()

    def read(self, name: str) -> Any:
        """A record, or None if it is absent or damaged. A damaged one is added to `broken`."""
        try:
            return self.store.read(name)
        except BrokenRecordError:
            self.broken.add(name)
            return None

    @cached_property
    def submissions(self) -> dict[int, Submission]:
        return self._series(records.SUBMISSIONS)

    @cached_property
    def submitted_jobs(self) -> dict[int, records.SubmittedJobs]:
        return self._series(records.SUBMISSIONS, second_part)

    @cached_property
    def allocations(self) -> dict[int, Allocation]:
        return self._series(records.ALLOCATIONS)

    @cached_property
    def ends(self) -> dict[int, AllocationEnd]:
        return self._series(records.ALLOCATIONS, second_part)

    @cached_property
    def claims(self) -> dict[int, TakenClaim | None]:
        """The taken claims; None where the record is damaged."""
        indices = self.store.numbers(records.CLAIMS)
        read = {index: self.read(claim_record(index)) for index in indices}
        return {i: claim for i, claim in read.items() if claim or claim_record(i) in self.broken}

    def spent_claims(self) -> set[int]:
        """Claims that an ended allocation took, even if their folders have been removed since."""
        return {index for number in self.ends for index in self.claims_at_end(number)}

    def claims_at_end(self, number: int) -> list[int]:
        """The claims that an allocation's end record says it took."""
        end, allocation = self.ends[number], self.allocations.get(number)
        return end.get("claims", [allocation["claim"]] if allocation and end["took_claim"] else [])

    @cached_property
    def claims_by_allocation(self) -> dict[int, list[int]]:
        """The claims of each allocation that took any, in the order in which it took them."""
        found: dict[int, list[int]] = {}
        taken = ((c["after_seconds"], i, c["allocation"]) for i, c in self.claims.items() if c)
        for _, index, number in sorted(taken):
            found.setdefault(number, []).append(index)
        return found

    def current_claim(self, number: int) -> int:
        """The claim that an allocation took last, or else the one that it came for."""
        return self.claims_by_allocation.get(number, [self.allocations[number]["claim"]])[-1]

    @cached_property
    def choices(self) -> dict[int, records.Choice]:
        _ = self.claims  # a choice is written first, so reading it last finds one for every claim
        return self._series(records.CHOICES)

    @cached_property
    def plan(self) -> Plan:
        """The plan, with the open slots of this snapshot's choices."""
        sealed = self.campaign.sealed_plan
        return self.campaign.plan_after(self.choices) if sealed.open_slots else sealed

    @cached_property
    def stops(self) -> dict[int, Stop]:
        return self._series(records.STOPS)

    @cached_property
    def accounts_by_key(self) -> dict[str, records.JobAccount]:
        """What sacct last said of each job, by its `job_key`."""
        accounts: dict[str, records.JobAccount] = {}
        for snapshot in self._series(records.ACCOUNTING).values():
            news = {}
            for job in snapshot["jobs"]:
                if "submission" in job:
                    submission = job["submission"]
                else:
                    submission = self._first_submissions.get(job["job_id"].partition("_")[0])
                news[job_key(job["job_id"], submission)] = job
            for key, task in news.items():
                array_key, _, number = key.partition("_")
                # sacct can list an array's last task by the bare id, which is then the same job.
                bare = accounts.get(array_key) if number else None
                if bare and bare["started_at"] == task["started_at"]:
                    same_length = bare["elapsed_seconds"] == task["elapsed_seconds"]
                    if same_length or bare["state"] in UNFINISHED_JOB_STATES:
                        del accounts[array_key]
            accounts |= news
        return accounts

    @cached_property
    def accounts(self) -> dict[str, records.JobAccount]:
        """The accounts by job id alone, without any id that two of the campaign's jobs shared."""
        keys = {*self.accounts_by_key, *map(job_key_of, self.allocations.values())}
        uses = Counter(key.partition("/")[2] for key in keys)
        return {a["job_id"]: a for a in self.accounts_by_key.values() if uses[a["job_id"]] == 1}

    def cluster_of(self, allocation: Allocation) -> str | None:
        submission = self.submissions.get(allocation["submission"] or 0)
        return (submission or allocation).get("cluster")

    @property
    def stop(self) -> Stop | None:
        """The stop in force. A damaged record counts as one."""
        last = max(self.store.numbers(records.STOPS), default=0)
        damaged = Stop(action="stop", reason="Its record is damaged.", by="", ends_runs=False, at=0)
        stop: Stop = self.read(numbered(records.STOPS, last)) or damaged
        return stop if last and stop["action"] == "stop" else None

    def open_allocations(self) -> dict[int, Allocation]:
        """The allocations that have no end record. It does not read the others."""
        names = {f"{records.ALLOCATIONS}/{name}" for name in self.store.names(records.ALLOCATIONS)}
        return {
            number: allocation
            for number in self.store.numbers(records.ALLOCATIONS)
            if second_part(records.ALLOCATIONS, number) not in names
            and (allocation := self.read(numbered(records.ALLOCATIONS, number)))
        }

    @cached_property
    def running_allocations(self) -> dict[int, Allocation]:
        ends = self.ends
        return {
            n: a for n, a in self.allocations.items() if n not in ends and self.may_be_running(a)
        }

    def may_be_running(self, allocation: Allocation) -> bool:
        """Judge an allocation with no end record by its process, squeue, sacct or the clock."""
        alive, job_id = is_alive(allocation["process"]), allocation["job_id"]
        if alive is not None:
            return alive
        if job_id and self.queue is not None:
            return job_key_of(allocation) in self.queue
        account = self.accounts_by_key.get(job_key_of(allocation)) if job_id else None
        if account and account["state"] not in UNFINISHED_JOB_STATES:
            return False
        wall = self.wall_seconds(allocation)
        return time.time() < allocation["started_at"] + wall + _OVERRUN_SECONDS

    def wall_seconds(self, allocation: Allocation) -> float:
        """An allocation's time limit."""
        cap = self.campaign.sealed_plan.protocol.resource_cap
        return allocation.get("wall_seconds", timing.wall_seconds(cap))

    @cached_property
    def _first_submissions(self) -> dict[str, int | None]:
        """The first submission to have each array id, for accounts that do not name theirs."""
        uses: list[tuple[str, int | None]] = [
            (job_id, number)
            for number, jobs in self.submitted_jobs.items()
            for job_id in jobs["job_ids"]
        ]
        uses += [(a["job_id"] or "", a["submission"]) for a in self.allocations.values()]
        return {job_id.partition("_")[0]: number for job_id, number in reversed(uses)}

    def _series(self, folder: str, name: Callable[[str, int], str] = numbered) -> dict[int, Any]:
        numbers = self.store.numbers(folder)
        found = {number: self.read(name(folder, number)) for number in numbers}
        return {number: record for number, record in found.items() if record}


def record_stop(
    campaign: Campaign, action: str, reason: str, by: str = "", ends_runs: bool = False
) -> None:
    try:
        by = by or getpass.getuser()
    except (KeyError, OSError):
        by = f"uid {os.getuid()}"
    stop = Stop(action=action, reason=reason, by=by, ends_runs=ends_runs, at=time.time())
    campaign.store.append(records.STOPS, stop)
