"""The live state of a campaign, from its stored results and one scheduler query."""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from ...protocols.vocabulary import Reason
from ...results.audit.slots import Slot, list_slots
from ...results.audit.stored_results import StoredResults
from ...results.audit.summary import Summary
from ...results.report.search.runs import Doing, SearchRun, doing_now, search_runs
from ...results.run.probes import read_probe_log
from ...results.store.campaign import Campaign
from ...results.store.files import CachingStore
from ...results.store.history import History
from ..queue_state import Activity, current_activity

_LONGEST_QUEUE_POLL_SECONDS = 30
_CLAIM_STATES = ("finished", "running", "queued", "unsubmitted")
_JOB_KEYS = ("job_id", "state", "reason", "name", "cluster")


@dataclass(frozen=True)
class SearchProgress:
    """What a search is doing in the allocation that it has now."""

    run: SearchRun | None  # None between two runs
    doing: Doing
    seconds_used: float
    seconds_left: float  # until the allocation's time limit; the search may end long before it

    def as_json(self) -> dict[str, Any]:
        return {
            "choice": self.run.number if self.run else None,
            "purpose": self.run.chosen.purpose if self.run else None,
            "doing": str(self.doing),
            "seconds_used": round(self.seconds_used),
            "seconds_left": round(self.seconds_left),
        }


@dataclass(frozen=True)
class Status:
    """A campaign's summary, with the jobs and processes that are still working on it."""

    summary: Summary
    activity: Activity
    claims: dict[str, int]  # how many are in each state
    seconds_left: float | None  # of running, not of waiting in the queue
    at_work: bool
    search: SearchProgress | None = None  # only while a search has an allocation

    def as_json(self) -> dict[str, Any]:
        only_audited = ("ok", "problems", "notes")
        summary = {k: v for k, v in self.summary.as_json().items() if k not in only_audited}
        return summary | {
            "at_work": self.at_work,
            "claims": self.claims,
            "seconds_left": self.seconds_left,
            "progress": self.search.as_json() if self.search else None,
            "jobs": [
                {key: getattr(job, key) for key in _JOB_KEYS} for job in self.activity.all_jobs
            ],
            "scheduler_error": self.activity.error or None,
        }


class StatusReader:
    """Remembers records and finished results, so that looking again is cheap."""

    def __init__(self, campaign: Campaign) -> None:
        self._campaign = campaign
        self._records = CachingStore(campaign.store.root, campaign.store.salt)
        self.result = StoredResults(campaign).result

    def snapshot(self, queue: set[str] | None = None) -> History:
        """An up-to-date history, which lists the folders again but reads only the new records."""
        history = History(self._campaign, queue)
        history.store = self._records
        return history

    def read(self, activity: Activity | None = None, last: Status | None = None) -> Status:
        """Look at the campaign. Given the `last` look, a search keeps its summary during a run.

        Working out a search's advice is costly, and would take a CPU from the probes being timed.
        """
        activity = activity or current_activity(self._campaign)
        history = self.snapshot(activity.queue)
        slots = list_slots(history, self.result)
        if last and _is_in_same_run(last, history, slots):
            summary = last.summary
        else:
            summary = Summary(history, slots)
        running = {
            history.current_claim(number): time.time() - allocation["started_at"]
            for number, allocation in history.running_allocations.items()
        }
        queued = set() if summary.stopped else set(summary.untaken_claims)
        # Under an adaptive design, any job will run the claim that is wanted next.
        if not (summary.plan.design.is_adaptive and (activity.queued_claims or running)):
            queued &= activity.queued_claims
        state_of = dict.fromkeys(queued, "queued") | dict.fromkeys(history.claims, "finished")
        state_of |= dict.fromkeys(running, "running")
        wanted = summary.untaken_claims  # in a search, only the claim that it wants next
        counts = Counter((dict.fromkeys(wanted, "unsubmitted") | state_of).values())
        ahead = queued | running.keys()
        return Status(
            summary=summary,
            activity=activity,
            claims={state: counts[state] for state in _CLAIM_STATES},
            seconds_left=_seconds_left(summary, running, len(ahead)),
            at_work=bool(running or activity.jobs or activity.processes),
            search=_search_progress(summary, history),
        )


def _is_in_same_run(last: Status, history: History, slots: list[Slot]) -> bool:
    run = last.search.run if last.search else None
    is_running = run is not None and slots[run.slot.claim].reason == Reason.RUNNING
    return is_running and len(history.stops) == len(last.summary.stops)


def _search_progress(summary: Summary, history: History) -> SearchProgress | None:
    allocations = list(history.running_allocations.values())
    if not (summary.answer and allocations):
        return None
    run = next((run for run in search_runs(summary) if run.is_running), None)
    if run and run.is_probing:
        run = replace(run, probes=read_probe_log(summary.campaign.folder / str(run.slot.folder)))
    taken = history.claims.get(run.slot.claim) if run else None
    allocation = history.allocations.get(taken["allocation"] if taken else 0, allocations[-1])
    used = max(0, time.time() - allocation["started_at"])
    doing = doing_now(summary, run) if run else Doing("preparing the next run")
    return SearchProgress(run, doing, used, max(0, history.wall_seconds(allocation) - used))


def _seconds_left(summary: Summary, running: dict[int, float], claims_ahead: int) -> float | None:
    durations = [
        cost.least_seconds
        for cost in summary.allocations
        if cost.claims and cost.least_seconds and cost.claims[0] not in running
    ]
    if not durations or not claims_ahead or summary.plan.design.is_adaptive:
        return None
    usual = fmean(durations)
    done = sum(min(elapsed, usual) for elapsed in running.values())
    at_once = min(summary.plan.most_at_once, claims_ahead)
    return round((usual * claims_ahead - done) / at_once)


def follow(campaign: Campaign) -> Iterator[Status]:
    """Yield the status at intervals, until nothing is working on the campaign any more."""
    reader, began = StatusReader(campaign), time.monotonic()
    activity, next_query = current_activity(campaign), 0.0
    status = None
    while True:
        before = time.monotonic()
        if (activity.queue is None and not activity.error) or before >= next_query:
            activity = current_activity(campaign)
            # The scheduler is shared: ask less often the longer the campaign lasts.
            next_query = before + min(1 + (before - began) / 30, _LONGEST_QUEUE_POLL_SECONDS)
        status = reader.read(activity, status)
        yield status
        in_doubt = activity.error and status.summary.untaken_claims and not status.summary.stopped
        if not status.at_work and not in_doubt:
            return
        # Sleep longer as the campaign goes on, and for ten times as long as a slow read took.
        read_seconds = time.monotonic() - before
        time.sleep(max(min(0.25 + (before - began) / 100, 2), min(10 * read_seconds, 30)))
