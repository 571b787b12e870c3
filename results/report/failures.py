"""The runs that did not complete, grouped by cause, each with what to do about it."""

from collections import defaultdict
from dataclasses import dataclass

from ...protocols.vocabulary import Reason
from ..audit.audited_folder import AuditedFolder, peak_stage
from ..audit.slots import Slot
from ..run.outcome import label_rank
from .search.runs import search_runs
from .wording import is_pending

# For the reasons that no log explains.
_ADVICE: dict[str, str] = {
    Reason.OVER_CAPACITY: "Lower the setting that sizes this stage, such as actor_micro_batch in "
    "the actor update, or raise device_capacity_mib.",
    Reason.TIMEOUT: "Allow more time, or ask for fewer steps.",
    Reason.HOST_MEMORY: "Ask for more host_memory_mib.",
    Reason.INTERRUPTED: "The run was cut off from outside. The allocation's log may say by what.",
    Reason.PREEMPTED: "Use a partition or QOS that is not preempted.",
    Reason.NODE_FAILURE: "No setting caused it. Report the node.",
    Reason.MISSING_NODE: "The peak may have been on that node. Check that it can run rlvram and "
    "write to this folder, and look in the job's output for what ended its part.",
    Reason.NO_STEP_EVIDENCE: 'Make the trainer append {"step": N} to $RLVRAM_EVENTS after each '
    "step.",
    Reason.FAILED_ROLLOUTS: "A padded batch needs less memory than a real one. The log says why "
    "rollouts failed.",
    Reason.UNCLEAN_EXIT: "Find in the log why the trainer failed to shut down.",
    Reason.INVALID_TRACE: "A peak could hide in the gap. Leave the sampler a CPU, or raise "
    "max_trace_gap_ms.",
    Reason.CONTAMINATED: "Another process's memory is in the readings. Ask for exclusive devices.",
    Reason.GPU_UNUSED: "Check that the trainer finds its GPUs, and does not fall back to the CPU.",
    Reason.WRONG_GPU: "Make the trainer keep the visible GPUs that it is given.",
    Reason.WRONG_SETTINGS: "The row's settings did not take effect. A script must start verl "
    "once, and directly. Forced response lengths need verl 0.9 with vLLM.",
    Reason.PIN_CHANGED: "Leave pinned files alone while the campaign runs.",
    Reason.CLEANUP_FAILED: "Processes outlived the run. Have the node checked.",
    Reason.DISK: "Make room in the campaign's file system.",
    Reason.EVIDENCE_CHANGED: "Restore the files that the audit names, from a copy.",
}


@dataclass(frozen=True)
class Failure:
    """The runs that share a label, a reason, a stage and the advice."""

    state: str
    reason: str
    stage: str | None
    advice: str
    slots: list[Slot]
    lines: list[str]  # the log lines that decided the first run's reason


def group_failures(audited: AuditedFolder) -> list[Failure]:
    groups = defaultdict(list)
    runs = search_runs(audited.summary) if audited.summary else []
    findings = {run.slot.claim for run in runs if run.met_the_limit}
    for slot in sorted(audited.slots, key=lambda slot: (slot.configuration_id, slot.seed)):
        is_fine = slot.reason in (Reason.COMPLETED, Reason.NOT_NEEDED, Reason.PROBED)
        if is_fine or slot.claim in findings or is_pending(slot):
            continue
        # The log's diagnosis counts only if it is the slot's reason.
        found = slot.diagnosis if slot.diagnosis and slot.diagnosis["kind"] == slot.reason else {}
        stage = peak_stage(slot) if slot.reason == Reason.OVER_CAPACITY else found.get("stage")
        failed = slot.reason == Reason.TIMEOUT or (found and slot.reason != Reason.OVER_CAPACITY)
        if not stage and failed and (evidence := audited.evidence(slot)):
            stage = evidence.events.last_stage
        advice = found.get("advice") or _ADVICE.get(slot.reason, "")
        groups[slot.state, slot.reason, stage, advice].append(slot)
    failures = []
    for key, slots in groups.items():
        lines = [slots[0].detail, *(slots[0].diagnosis["evidence"] if slots[0].diagnosis else [])]
        failures.append(Failure(*key, slots, [line for line in dict.fromkeys(lines) if line]))
    return sorted(failures, key=lambda each: (label_rank(each.state), -len(each.slots)))
