"""Every planned slot, started or not, and the label of every configuration."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ...protocols.designs import SlotRecord
from ...protocols.errors import Problem
from ...protocols.search.runs import Coverage
from ...protocols.vocabulary import Label, Reason
from ..run.outcome import cache_was_too_small, configuration_label
from ..run.speed import mean_speed
from ..store.history import CLOCK_SKEW_SECONDS, History
from ..store.records import LAUNCH, AllocationEnd, RunResult, run_folder

# If an allocation leaves a claim untaken for one of these reasons, the claim's slots show it.
REFUSED_TO_START = (Reason.NOT_IDLE, Reason.NO_TIME_LEFT, Reason.OVER_CAP)
DISTRUSTED = (Reason.EVIDENCE_CHANGED, Reason.RAN_TWICE)
_JOB_ENDINGS = {
    "TIMEOUT": Reason.TIMEOUT,
    "DEADLINE": Reason.TIMEOUT,
    "PREEMPTED": Reason.PREEMPTED,
    "NODE_FAIL": Reason.NODE_FAILURE,
    "OUT_OF_MEMORY": Reason.HOST_MEMORY,
}
_SUPERVISOR_LOST = "The run's supervisor ended without a record."


@dataclass
class Slot:
    """One configuration with one seed: its run's result, or why there is none."""

    configuration_id: str
    seed: int
    claim: int
    position: int  # 0 for the first run of its claim
    gpu_count: int
    folder: str | None = None  # within the campaign, if the run was launched
    state: str = Label.UNRESOLVED.value
    reason: str = Reason.NOT_STARTED.value
    detail: str = ""
    peak_mib: float | None = None  # only of a completed run
    partial_peak_mib: float | None = None
    exit_code: int | None = None
    seconds: float | None = None
    steps_done: int = 0
    tokens_per_second: float | None = None  # this and step_seconds only of a completed run
    step_seconds: float | None = None
    longest_response_tokens: float | None = None
    longest_gap_ms: int | None = None
    devices: list[dict[str, Any]] = field(default_factory=list)
    stages: dict[str, float] = field(default_factory=dict)
    host_peak_mib: float | None = None
    diagnosis: dict[str, Any] | None = None
    notes: list[str] = field(default_factory=list)
    rule_version: int | None = None  # of the rule that judged its run
    stored_state: str | None = None  # the label by an earlier rule, if today's rule gives another
    step_speeds: list[float] | None = None  # these four are as in SlotResult
    stage_seconds: dict[str, float] | None = None
    coverage: Coverage | None = None
    failed_stage: str | None = None
    purpose: str | None = None  # why a search chose it
    replaced_by: int | None = None  # the number of the choice whose spare slot followed it
    counts: bool = True  # in its configuration's label

    def unresolve(self, reason: str, detail: str) -> None:
        self.state, self.reason, self.detail = Label.UNRESOLVED.value, str(reason), detail
        self.peak_mib = self.partial_peak_mib = self.tokens_per_second = self.step_seconds = None
        self.step_speeds = self.stage_seconds = None

    def distrust(self, reason: Reason, problem: Problem) -> None:
        self.unresolve(reason, f"{problem.place} {problem.cause}")


@dataclass(frozen=True)
class LabelledConfiguration:
    """A configuration's label and peak, over all its seeds."""

    configuration_id: str
    label: str
    peak_mib: float | None  # the largest peak, if every seed completed
    partial_peak_mib: float | None  # else the largest of those that did
    room_mib: float | None  # from the peak up to the margin limit
    seeds: int
    eligible_seeds: int
    completed_seeds: int
    tokens_per_second: float | None = None  # the mean of the seeds that completed
    step_seconds: float | None = None


def list_slots(history: History, result_of: Callable[[str], RunResult | None]) -> list[Slot]:
    """The slots in the plan's order. `result_of` gives a run's result from its folder."""
    # In a live campaign, reading the later records first means that none refers to an unread one.
    ends, claims, allocations = history.ends, history.claims, history.allocations
    _ = history.running_allocations  # read before the results, as an allocation may end in between
    last_ends = {
        end.get("last_wanted", allocations[number]["claim"]): end
        for number, end in ends.items()
        if number in allocations
    }
    stop = history.stop
    slots = [
        Slot(run.configuration_id, claim.seed, claim.index, position, run.gpu_count)
        for claim in history.plan.claims
        for position, run in enumerate(claim.runs)
    ]
    for slot in slots:
        if slot.claim in claims:
            taken = claims[slot.claim]
            number = taken["allocation"] if taken else 0
            _fill_in(slot, result_of(run_folder(slot.claim, slot.position)), history, number)
        elif stop:
            slot.unresolve(Reason.STOPPED, stop["reason"])
        elif end := last_ends.get(slot.claim):
            reason = end["reason"] if end["reason"] in REFUSED_TO_START else Reason.NOT_STARTED
            slot.unresolve(reason, end["detail"])
    if history.plan.design.is_adaptive:
        _note_choices(history, slots)
    return slots


def _note_choices(history: History, slots: list[Slot]) -> None:
    by_claim = {slot.claim: slot for slot in slots}
    for number, choice in history.choices.items():
        if slot := by_claim.get(choice["claim"]):
            slot.purpose = choice["purpose"]
        replaced = history.choices.get(choice.get("replaces") or 0)
        if replaced and (slot := by_claim.get(replaced["claim"])):
            slot.replaced_by = number


def slot_records(history: History, slots: list[Slot]) -> list[SlotRecord]:
    """The slots as a fixed design sees them."""
    taken = history.claims.keys() | history.spent_claims()
    return [
        SlotRecord(
            claim=slot.claim,
            spent=slot.claim in taken,
            configuration_id=slot.configuration_id,
            seed=slot.seed,
            label=slot.state,
            peak_mib=slot.peak_mib,
            tokens_per_second=slot.tokens_per_second,
            cache_too_small=cache_was_too_small(slot.diagnosis),
        )
        for slot in slots
    ]


def _fill_in(slot: Slot, result: RunResult | None, history: History, number: int) -> None:
    """Give a slot its result, or the reason why it has none. Allocation `number` took it."""
    folder = run_folder(slot.claim, slot.position)
    # How an allocation stands or ended says nothing of a claim from which it has moved on.
    is_latest = history.claims_by_allocation.get(number, [slot.claim])[-1] == slot.claim
    running = is_latest and number in history.running_allocations
    if result:
        vars(slot).update(result, folder=folder)
    else:
        launched = history.store.exists(f"{folder}/{LAUNCH}")
        slot.folder = folder if launched else None
        if is_latest:
            slot.unresolve(*_why_no_result(history.ends.get(number), running, launched))
        else:
            slot.unresolve(Reason.INTERRUPTED, _SUPERVISOR_LOST)
    launch = history.read(f"{folder}/{LAUNCH}") if slot.reason == Reason.TIMEOUT else None
    if launch and "deadline" in launch:  # the time that ran out was not the run's own limit
        slot.reason, slot.detail = launch["deadline"], "The search's deadline cut the run off."
    if slot.reason in (Reason.CONTAMINATED, Reason.MISSING_NODE) and running:
        slot.seconds = None  # the last idle check, or another node's evidence, may still change it
        slot.unresolve(Reason.RUNNING, "")
    if slot.reason == Reason.INTERRUPTED and is_latest and number in history.allocations:
        account = history.accounts.get(history.allocations[number]["job_id"] or "")
        if account and account["state"] in _JOB_ENDINGS:
            slot.reason = _JOB_ENDINGS[account["state"]].value
            if slot.reason == Reason.TIMEOUT and history.plan.one_allocation:
                slot.reason = Reason.NO_TIME_LEFT.value
            slot.detail = f"Slurm ended job {account['job_id']} as {account['state']}."
            return
        started_at, end = history.allocations[number]["started_at"], history.ends.get(number)
        latest = started_at + end["seconds"] + CLOCK_SKEW_SECONDS if end else started_at
        for stop in history.stops.values():
            if stop["ends_runs"] and started_at < stop["at"] < latest:  # `stop --now` ended it
                slot.reason, slot.detail = Reason.STOPPED.value, stop["reason"]
                return


def label_configuration(
    name: str, slots: list[Slot], limit_mib: float, least_seeds: int = 0
) -> LabelledConfiguration:
    """Settings that probes found have no slots for their further seeds, so give `least_seeds`."""
    slots = [slot for slot in slots if slot.counts]
    seeds = {slot.seed for slot in slots}  # a search may run one of them several times
    label = configuration_label(slot.state for slot in slots)
    lacks_seeds = label == Label.WITHIN_MARGIN and len(seeds) < least_seeds
    completed = [slot for slot in slots if slot.peak_mib is not None]
    peaks = [slot.peak_mib for slot in slots if slot.peak_mib is not None]
    peak = max(peaks) if peaks and len(peaks) == len(slots) and not lacks_seeds else None
    return LabelledConfiguration(
        configuration_id=name,
        label=(Label.UNRESOLVED if lacks_seeds else label).value,
        peak_mib=peak,
        partial_peak_mib=max(peaks, default=None) if peak is None else None,
        room_mib=None if peak is None else limit_mib - peak,
        seeds=least_seeds if lacks_seeds else len(seeds),
        eligible_seeds=len(seeds - {slot.seed for slot in slots if slot.state == Label.UNRESOLVED}),
        completed_seeds=len(seeds - {slot.seed for slot in slots if slot.peak_mib is None}),
        tokens_per_second=mean_speed([slot.tokens_per_second for slot in completed]),
        step_seconds=mean_speed([slot.step_seconds for slot in completed]),
    )


def _why_no_result(end: AllocationEnd | None, running: bool, launched: bool) -> tuple[str, str]:
    if running:
        return Reason.RUNNING if launched else Reason.NOT_STARTED, ""
    if end is None:
        return Reason.INTERRUPTED, "The allocation ended without a record."
    if launched and end["reason"] not in (Reason.DISK, Reason.INTERRUPTED):
        return Reason.INTERRUPTED, _SUPERVISOR_LOST
    reason = Reason.INTERRUPTED if end["reason"] == Reason.COMPLETED else end["reason"]
    return reason, end["detail"]
