"""What a report or an export is made from: an audited campaign, or one `measure`."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ...monitors.devices.base import is_host
from ...protocols.errors import InputError, Problem
from ...protocols.vocabulary import Reason, Stage
from ..run.evidence import Evidence, read_evidence
from ..run.result import run_result
from ..store.files import BrokenRecordError, Store
from ..store.records import EXIT, LAUNCH, MEASURED_RUN, Launch
from .integrity import changed_files, edited
from .recompute import audit_campaign
from .slots import Slot
from .summary import Summary

_DISTRUSTED = (Reason.EVIDENCE_CHANGED, Reason.RAN_TWICE)


@dataclass(frozen=True)
class AuditedFolder:
    """The slots and limits of a campaign or a `measure`, and the way to their evidence."""

    name: str
    store: Store
    slots: list[Slot]
    problems: list[Problem]
    limit_mib: float
    capacity_mib: float
    device: str
    simulated: bool
    summary: Summary | None = None  # None for a `measure`

    @property
    def on_host(self) -> bool:
        return is_host(self.device)

    def launch(self, slot: Slot) -> Launch | None:
        return self.store.read(f"{slot.folder}/{LAUNCH}") if has_evidence(slot) else None

    def evidence(self, slot: Slot, memory_only: bool = True) -> Evidence | None:
        run = str(slot.folder)
        return read_evidence(self.store, run, memory_only) if has_evidence(slot) else None

    def run_name(self, slot: Slot) -> str:
        return f"{slot.configuration_id}-seed{slot.seed}" if self.summary else self.name

    def as_json(self) -> dict[str, object]:
        return {
            "ok": not self.problems,
            "problems": [vars(problem) for problem in self.problems],
            "rehearsal": self.simulated,
        }


def open_audited(
    folder: str | Path, audit: Callable[[Path], Summary] = audit_campaign
) -> AuditedFolder:
    folder = Path(folder).expanduser().absolute()
    if is_measure(folder):
        return _measure(Store(folder))
    summary = audit(folder)
    protocol = summary.plan.protocol
    return AuditedFolder(
        name=summary.plan.name,
        store=summary.campaign.store,
        slots=summary.slots,
        problems=summary.problems,
        limit_mib=protocol.memory_margin_limit_mib,
        capacity_mib=protocol.device_capacity_mib,
        device=protocol.device,
        simulated=summary.rehearsal,
        summary=summary,
    )


def is_measure(folder: Path) -> bool:
    return Store(folder).exists(f"{MEASURED_RUN}/{LAUNCH}")


def has_evidence(slot: Slot) -> bool:
    """Whether the run has ended, and left evidence that the audit trusts."""
    return slot.seconds is not None and slot.reason not in _DISTRUSTED


def seen_peak_mib(slot: Slot) -> float | None:
    """The most that was seen, whether or not the run completed. For ordering, never for showing."""
    return slot.partial_peak_mib if slot.peak_mib is None else slot.peak_mib


def peak_stage(slot: Slot) -> str | None:
    """None if the trainer reported no stages, or the peak lies in none."""
    at_peak = [name for name, mib in slot.stages.items() if mib == seen_peak_mib(slot)]
    return at_peak[0] if at_peak and list(slot.stages) != [Stage.INITIALIZING] else None


def _measure(store: Store) -> AuditedFolder:
    try:
        evidence = read_evidence(store, MEASURED_RUN, memory_only=True)
    except BrokenRecordError as error:
        raise InputError(edited(str(store.root / str(error)))) from None
    if evidence is None:
        cause = f"has no {MEASURED_RUN}/{EXIT}: the command is still running, or was cut off."
        raise InputError(Problem(str(store.root), cause, "wait for it, or measure again."))
    launch, name = evidence.launch, store.root.resolve().name
    slot = Slot(name, 0, 0, 0, len(launch["devices"]), MEASURED_RUN)
    vars(slot).update(run_result(evidence))
    if problems := changed_files(store.root, MEASURED_RUN, evidence.ended["files"]):
        slot.distrust(Reason.EVIDENCE_CHANGED, problems[0])
    return AuditedFolder(
        name=name,
        store=store,
        slots=[slot],
        problems=problems,
        limit_mib=launch["rule"]["limit_mib"],
        capacity_mib=min(device["capacity_mib"] for device in launch["devices"]),
        device=launch["source"],
        simulated=launch["source"] == "simulated",
    )
