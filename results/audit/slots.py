"""Every planned slot, started or not, and the label of every configuration."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ...protocols.planning.claims import Claim
from ...protocols.vocabulary import Label
from ..run.outcome import configuration_label
from ..store.history import CLOCK_SKEW_SECONDS, History
from ..store.records import LAUNCH, AllocationEnd, RunResult, Stop, run_folder

# Why an allocation left without its claim, where that says more than `not_started`.
_TELLING_REASONS = ("not_idle", "no_time_left", "over_cap")
_JOB_ENDINGS = {
    "TIMEOUT": "timeout",
    "DEADLINE": "timeout",
    "PREEMPTED": "preempted",
    "NODE_FAIL": "node_failure",
    "OUT_OF_MEMORY": "host_memory",
}


@dataclass
class Slot:
    configuration_id: str
    seed: int
    claim: int
    position: int  # 0 for the first run of its claim
    gpu_count: int
    folder: str | None = None  # within the campaign, if the run was launched
    state: str = Label.UNRESOLVED
    reason: str = "not_started"
    detail: str = ""
    peak_mib: float | None = None  # only of a completed run
    partial_peak_mib: float | None = None
    exit_code: int | None = None
    seconds: float | None = None
    steps_done: int = 0
    devices: list[dict[str, Any]] = field(default_factory=list)
    stages: dict[str, float] = field(default_factory=dict)
    host_peak_mib: float | None = None
    diagnosis: dict[str, Any] | None = None
    notes: list[str] = field(default_factory=list)
    rule_version: int | None = None  # of the rule that judged its run
    stored_state: str | None = None  # what an earlier rule stored, if today's corrects it

    def unresolve(self, reason: str, detail: str) -> None:
        self.state, self.reason, self.detail = Label.UNRESOLVED, reason, detail
        self.peak_mib = self.partial_peak_mib = None


@dataclass(frozen=True)
class LabelledConfiguration:
    configuration_id: str
    label: str
    peak_mib: float | None  # the largest peak, if every seed completed
    partial_peak_mib: float | None  # else the largest of those that did
    room_mib: float | None  # from the peak up to the margin limit
    seeds: int
    eligible_seeds: int
    completed_seeds: int


def list_slots(history: History, result_of: Callable[[str], RunResult | None]) -> list[Slot]:
    """The slots in the plan's order. `result_of` gives a run's result from its folder."""
    # Later records first, so that in a live campaign none refers to one that we have not seen.
    ends, claims, allocations = history.ends, history.claims, history.allocations
    running = history.running_allocations
    departures = {allocations[n]["claim"]: end for n, end in ends.items() if n in allocations}
    stop = history.stop
    slots = []
    for claim in history.campaign.plan.claims:
        own = _planned_slots(claim)
        slots += own
        if claim.index not in claims:
            reason, detail = _why_untaken(departures.get(claim.index))
            for slot in own:
                slot.unresolve(*(("stopped", stop["reason"]) if stop else (reason, detail)))
            continue
        taken = claims[claim.index]
        number = taken["allocation"] if taken else 0
        for slot in own:
            folder = run_folder(claim.index, slot.position)
            if result := result_of(folder):
                vars(slot).update(result, folder=folder)
            else:
                launched = (history.campaign.folder / folder / LAUNCH).exists()
                slot.folder = folder if launched else None
                slot.unresolve(*_why_no_result(ends.get(number), number in running, launched))
            if slot.reason == "contaminated" and number in running:
                slot.seconds = None  # the idle check that may clear it can still come
                slot.unresolve("running", "")
            if slot.reason == "interrupted" and number in allocations:
                account = history.accounts.get(allocations[number]["job_id"] or "")
                if account and account["state"] in _JOB_ENDINGS:
                    slot.reason = _JOB_ENDINGS[account["state"]]
                    slot.detail = f"Slurm ended job {account['job_id']} as {account['state']}."
                elif ending := _stop_during(history, number):
                    slot.reason, slot.detail = "stopped", ending["reason"]
    return slots


def label_configurations(
    slots: list[Slot], configuration_ids: Mapping[str, object], limit_mib: float
) -> list[LabelledConfiguration]:
    by_id = defaultdict(list)
    for slot in slots:
        by_id[slot.configuration_id].append(slot)
    return [_labelled(name, by_id[name], limit_mib) for name in configuration_ids]


def _labelled(name: str, slots: list[Slot], limit_mib: float) -> LabelledConfiguration:
    peaks = [slot.peak_mib for slot in slots if slot.peak_mib is not None]
    peak = max(peaks) if peaks and len(peaks) == len(slots) else None
    return LabelledConfiguration(
        configuration_id=name,
        label=configuration_label(slot.state for slot in slots),
        peak_mib=peak,
        partial_peak_mib=max(peaks, default=None) if peak is None else None,
        room_mib=None if peak is None else limit_mib - peak,
        seeds=len(slots),
        eligible_seeds=sum(slot.state != Label.UNRESOLVED for slot in slots),
        completed_seeds=len(peaks),
    )


def _planned_slots(claim: Claim) -> list[Slot]:
    return [
        Slot(run.configuration_id, claim.seed, claim.index, position, run.gpu_count)
        for position, run in enumerate(claim.runs)
    ]


def _stop_during(history: History, number: int) -> Stop | None:
    """The `stop --now` that ended this allocation, if one did."""
    started_at, end = history.allocations[number]["started_at"], history.ends.get(number)
    latest = started_at + end["seconds"] + CLOCK_SKEW_SECONDS if end else started_at
    stops = history.stops.values()
    return next((s for s in stops if s["ends_runs"] and started_at < s["at"] < latest), None)


def _why_untaken(last_departure: AllocationEnd | None) -> tuple[str, str]:
    if last_departure is None:
        return "not_started", ""
    reason = last_departure["reason"]
    return reason if reason in _TELLING_REASONS else "not_started", last_departure["detail"]


def _why_no_result(end: AllocationEnd | None, running: bool, launched: bool) -> tuple[str, str]:
    if running:
        return "running" if launched else "not_started", ""
    if end is None:
        return "interrupted", "The allocation ended without a record."
    if launched and end["reason"] not in ("disk", "interrupted"):
        return "interrupted", "The run's supervisor ended without a record."
    return "interrupted" if end["reason"] == "completed" else end["reason"], end["detail"]
