"""The runs that did not complete, grouped by cause, each with what to do about it."""

from collections import defaultdict
from dataclasses import dataclass

from ...protocols.vocabulary import Label, Reason
from ..audit.audited_folder import AuditedFolder, peak_stage
from ..audit.slots import Slot
from .wording import is_pending

# For the reasons that no log explains.
_ADVICE = {
    "over_capacity": "Lower the setting that sizes this stage, such as actor_micro_batch in the "
    "actor update, or raise device_capacity_mib.",
    "timeout": "Allow more time, or ask for fewer steps.",
    "host_memory": "Ask for more host_memory_mib.",
    "interrupted": "The run was cut off from outside. The allocation's log may say by what.",
    "preempted": "Use a partition or QOS that is not preempted.",
    "node_failure": "No setting caused it. Report the node.",
    "no_step_evidence": 'Make the trainer append {"step": N} to $RLVRAM_EVENTS after each step.',
    "failed_rollouts": "A padded batch needs less memory than a real one. The log says why "
    "rollouts failed.",
    "unclean_exit": "Find in the log why the trainer failed to shut down.",
    "invalid_trace": "A peak could hide in the gap. Leave the sampler a CPU, or raise "
    "max_trace_gap_ms.",
    "contaminated": "Another process's memory is in the readings. Ask for exclusive devices.",
    "cleanup_failed": "Processes outlived the run. Have the node checked.",
    "disk": "Make room in the campaign's file system.",
    "evidence_changed": "Restore the files that the audit names, from a copy.",
}


@dataclass(frozen=True)
class Failure:
    state: str
    reason: str
    stage: str | None
    advice: str
    slots: list[Slot]
    lines: list[str]  # those that decided the first of them


def group_failures(audited: AuditedFolder) -> list[Failure]:
    groups = defaultdict(list)
    for slot in sorted(audited.slots, key=lambda slot: (slot.configuration_id, slot.seed)):
        if slot.reason != Reason.COMPLETED and not is_pending(slot):
            groups[slot.state, slot.reason, _stage(audited, slot), _advice(slot)].append(slot)
    failures = [Failure(*key, own, _lines(own[0])) for key, own in groups.items()]
    return sorted(failures, key=lambda each: (tuple(Label).index(each.state), -len(each.slots)))


def _diagnosed(slot: Slot, key: str) -> str | None:
    """A log's diagnosis counts only where it is the slot's reason."""
    explains = slot.diagnosis is not None and slot.diagnosis["kind"] == slot.reason
    return slot.diagnosis[key] if slot.diagnosis and explains else None


def _stage(audited: AuditedFolder, slot: Slot) -> str | None:
    """Where the log puts it, or else where a run that failed had got to."""
    if slot.reason == "over_capacity":
        return peak_stage(slot)
    if stage := _diagnosed(slot, "stage"):
        return stage
    failed = slot.reason == "timeout" or _diagnosed(slot, "kind")
    evidence = audited.evidence(slot) if failed else None
    changes = evidence.events.stage_changes if evidence else []
    return changes[-1][1] if len(changes) > 1 else None


def _advice(slot: Slot) -> str:
    return _diagnosed(slot, "advice") or _ADVICE.get(slot.reason, "")


def _lines(slot: Slot) -> list[str]:
    lines = [slot.detail, *(slot.diagnosis["evidence"] if slot.diagnosis else [])]
    return [line for line in dict.fromkeys(lines) if line]
