"""The live state of a campaign, from its stored results and one scheduler query."""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from ...results.audit.slots import list_slots
from ...results.audit.summary import Summary
from ...results.run.outcome import RULE_VERSION
from ...results.store.campaign import Campaign
from ...results.store.files import BrokenRecordError, CachingStore
from ...results.store.history import History
from ...results.store.records import EXIT, RESULT, RunResult
from ..queue_state import Activity, current_activity

_LONGEST_QUEUE_POLL_SECONDS = 30
_CLAIM_STATES = ("finished", "running", "queued", "unsubmitted")
_JOB_KEYS = ("job_id", "state", "reason", "name", "cluster")


@dataclass(frozen=True)
class Status:
    """A campaign's summary, with what is still at work on it."""

    summary: Summary
    activity: Activity
    claims: dict[str, int]  # how many are in each state
    seconds_left: float | None  # of running, not of waiting in the queue
    at_work: bool

    def as_json(self) -> dict[str, Any]:
        only_audited = ("ok", "problems", "notes")
        summary = {k: v for k, v in self.summary.as_json().items() if k not in only_audited}
        return summary | {
            "at_work": self.at_work,
            "claims": self.claims,
            "seconds_left": self.seconds_left,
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
        self._results: dict[str, RunResult] = {}

    def snapshot(self, queue: set[str] | None = None) -> History:
        """It lists the folders anew, so it is as fresh as any, but reads only the new records."""
        history = History(self._campaign, queue)
        history.store = self._records
        return history

    def read(self, activity: Activity | None = None) -> Status:
        activity = activity or current_activity(self._campaign)
        history = self.snapshot(activity.queue)
        summary = Summary(history, list_slots(history, self.result))
        running = {
            allocation["claim"]: time.time() - allocation["started_at"]
            for allocation in history.running_allocations.values()
        }
        queued = set() if summary.stopped else set(summary.untaken_claims) & activity.queued_claims
        state_of = dict.fromkeys(queued, "queued") | dict.fromkeys(history.claims, "finished")
        state_of |= dict.fromkeys(running, "running")
        counts = Counter(state_of.get(claim.index, "unsubmitted") for claim in summary.plan.claims)
        ahead = queued | running.keys()
        return Status(
            summary=summary,
            activity=activity,
            claims={state: counts[state] for state in _CLAIM_STATES},
            seconds_left=_seconds_left(summary, running, len(ahead)),
            at_work=bool(running or activity.jobs or activity.processes),
        )

    def result(self, run: str) -> RunResult | None:
        try:
            if run not in self._results:
                stored = self._campaign.store.read(f"{run}/{RESULT}")
                if stored and stored.setdefault("rule_version", 1) == RULE_VERSION:
                    self._results[run] = stored
            return self._results.get(run) or self._derive(run)
        except BrokenRecordError:
            return None  # `audit` names it

    def _derive(self, run: str) -> RunResult | None:
        """For a run whose claim's process has not stored a result by today's rule."""
        if not self._campaign.store.exists(f"{run}/{EXIT}"):
            return None
        from ...results.run.evidence import read_evidence  # numpy is slow to import
        from ...results.run.result import run_result

        evidence = read_evidence(self._campaign.store, run, memory_only=True)
        return run_result(evidence) if evidence else None


def _seconds_left(summary: Summary, running: dict[int, float], claims_ahead: int) -> float | None:
    durations = [
        cost.least_seconds
        for cost in summary.allocations
        if cost.claims and cost.least_seconds and cost.claims[0] not in running
    ]
    if not durations or not claims_ahead:
        return None
    usual = fmean(durations)
    done = sum(min(elapsed, usual) for elapsed in running.values())
    at_once = min(summary.plan.protocol.resource_cap.max_concurrent_allocations, claims_ahead)
    return round((usual * claims_ahead - done) / at_once)


def follow(campaign: Campaign) -> Iterator[Status]:
    """Yields the status as it changes or not, ending with the final one."""
    reader, began = StatusReader(campaign), time.monotonic()
    activity, next_query = current_activity(campaign), 0.0
    while True:
        before = time.monotonic()
        if (activity.queue is None and not activity.error) or before >= next_query:
            activity = current_activity(campaign)
            # The scheduler is shared: ask less often the longer the campaign lasts.
            next_query = before + min(1 + (before - began) / 30, _LONGEST_QUEUE_POLL_SECONDS)
        status = reader.read(activity)
        yield status
        in_doubt = activity.error and status.summary.untaken_claims and not status.summary.stopped
        if not status.at_work and not in_doubt:
            return
        time.sleep(
            max(min(0.25 + (before - began) / 100, 2), min(10 * (time.monotonic() - before), 30))
        )
