"""Tell a search what came of its slots, and mark the slots with what the search made of them."""

from ...protocols.designs import AdaptiveDesign
from ...protocols.probing.records import OUT_OF_MEMORY, ProbeLog
from ...protocols.search.faults import is_outside_fault
from ...protocols.search.runs import TOO_LARGE, Purpose, SlotResult
from ...protocols.secrets import hidden
from ...protocols.vocabulary import Label, Reason
from ..run.outcome import cache_was_too_small
from ..run.probes import read_probe_log
from ..search.answer import Answer, SearchProbe, UnresolvedRun
from ..search.state import SearchState
from ..store.history import History
from .slots import DISTRUSTED, Slot

# With these, the memory may not have been the run's own, or the run not of its settings.
MISLEADING = (
    *(Reason.CONTAMINATED, Reason.WRONG_GPU, Reason.WRONG_SETTINGS, Reason.PIN_CHANGED),
    *(Reason.RUNNING, *DISTRUSTED),
)


def search_of(design: AdaptiveDesign, history: History, slots: list[Slot]) -> SearchState:
    """The state of the search. Each of its claims has one slot, so `slots` is by their index."""
    results = {slot.claim: _slot_result(history, slot) for slot in slots if slot.purpose}
    return SearchState(design, history, results)


def search_answer(search: SearchState, slots: list[Slot]) -> Answer:
    history, goal = search.history, search.history.plan.protocol.search
    unresolved, probes = [], []
    for number, (choice, run) in enumerate(zip(search.choices, search.runs, strict=True), 1):
        index, log = choice["claim"], run.result.probes
        for probe in log["results"] if log else ():
            launched = run.chosen.settings or {}
            probes.append(SearchProbe(**probe, choice=number, claim=index, launched=launched))
        if index not in search.taken_claims or not 0 <= index < len(slots):
            continue
        slot = slots[index]
        goes_on = number == len(search.choices) and search.is_running and slot.seconds is None
        # Probing gives no label in any case, and may well run out of memory.
        has_probed = slot.reason == Reason.PROBED or met_the_limit(slot, log)
        is_cut_off = slot.replaced_by or is_outside_fault(run.result, search.space.timeout_seconds)
        is_lost = slot.purpose != Purpose.PROBE or is_cut_off or not has_probed
        if slot.state == Label.UNRESOLVED and is_lost and not goes_on:
            unresolved.append(_unresolved_run(number, slot))
    last_end = history.ends.get(max(history.claims_by_allocation.keys() | history.ends, default=0))
    return Answer(
        **vars(search.conclusion()),
        maximize=goal.maximize if goal else "",
        runs=len(search.taken_claims),
        max_runs=search.space.max_runs,
        startups=sum(slot.folder is not None for slot in slots),
        allocations=len(history.claims_by_allocation),
        choices=search.choices,
        unresolved_runs=unresolved,
        probes=probes,
        time_note=last_end.get("time_note", "") if last_end else "",
    )


def met_the_limit(slot: Slot, log: ProbeLog | None) -> bool:
    """Whether a start-up that probes ended for lack of memory, which is a finding."""
    last = log["results"][-1:] if log else []
    return slot.reason in (Reason.GPU_MEMORY, Reason.OVER_CAPACITY) or any(
        each["outcome"] == OUT_OF_MEMORY for each in last
    )


def mark_slots(search: SearchState, answer: Answer, slots: list[Slot]) -> None:
    """Mark the slots that were not needed, and those that have no part in a label."""
    goal = search.history.plan.protocol.search
    # Unless the protocol asks for every seed, these configurations need no further ones.
    settled: set[str | None] = set()
    if goal and goal.least_seeds:
        settled = {slot.configuration_id for slot in slots if slot.state in TOO_LARGE}
        settled |= {answer.configuration_id} if answer.finished else set()
    for slot in slots:
        is_taken = slot.claim in search.taken_claims
        if answer.finished and not is_taken:
            slot.unresolve(Reason.NOT_NEEDED, "")
        is_unneeded = not is_taken and slot.configuration_id in settled
        is_replaced = slot.replaced_by is not None and slot.state == Label.UNRESOLVED
        slot.counts = not (is_unneeded or is_replaced or slot.purpose == Purpose.PROBE)


def _slot_result(history: History, slot: Slot) -> SlotResult:
    is_trusted = slot.reason not in DISTRUSTED
    return SlotResult(
        configuration_id=slot.configuration_id,
        seed=slot.seed,
        label=slot.state,
        peak_mib=slot.peak_mib,
        tokens_per_second=slot.tokens_per_second,
        cache_too_small=cache_was_too_small(slot.diagnosis),
        reason=slot.reason,
        seconds=slot.seconds,
        failed_stage=slot.failed_stage,
        step_speeds=slot.step_speeds,
        stage_seconds=slot.stage_seconds,
        stage_peaks_mib=slot.stages or None,
        coverage=slot.coverage,
        probes=_probes(history, slot) if slot.purpose == Purpose.PROBE and is_trusted else None,
        lacked_memory=_lacked_memory(slot, history.plan.protocol.memory_margin_limit_mib),
    )


def _lacked_memory(slot: Slot, limit_mib: float) -> bool:
    """Whether a run had shown that it does not fit when a fault cost it its label."""
    if slot.state != Label.UNRESOLVED or slot.purpose == Purpose.PROBE:
        return False
    ran_out = bool(slot.diagnosis and slot.diagnosis["kind"] == Reason.GPU_MEMORY)
    return slot.reason not in MISLEADING and (ran_out or (slot.partial_peak_mib or 0) > limit_mib)


def _probes(history: History, slot: Slot) -> ProbeLog | None:
    """A start-up's probes. They are recorded at once, so they outlast a run that was killed."""
    if slot.folder is None:
        return None
    log = read_probe_log(history.campaign.folder / slot.folder)
    for probe in log["results"]:  # nobody has removed the secrets from a killed run's files
        probe["detail"] = hidden(str(probe["detail"]))
    log["unavailable"] = hidden(log["unavailable"])
    return log


def _unresolved_run(number: int, slot: Slot) -> UnresolvedRun:
    return UnresolvedRun(
        choice=number,
        claim=slot.claim,
        configuration_id=slot.configuration_id,
        seed=slot.seed,
        purpose=slot.purpose or "",
        reason=slot.reason,
        detail=slot.detail,
        folder=slot.folder,
        replaced_by=slot.replaced_by,
    )
