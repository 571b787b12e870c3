"""The source of a report or an export: an audited campaign, or the folder of one `measure`."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ...monitors.devices.base import is_host
from ...protocols.errors import InputError, Problem
from ...protocols.vocabulary import Reason, Stage
from ..run.evidence import Evidence, read_evidence
from ..run.gpu_use import notes_so_far
from ..run.growth import run_growth
from ..run.result import run_result
from ..run.speed import run_speed
from ..store.campaign import is_measure
from ..store.files import BrokenRecordError, Store
from ..store.records import LAUNCH, MEASURED_RUN, Launch, node_folder
from .integrity import changed_files, edited
from .kept_evidence import KeptEvidence
from .recompute import audit_campaign
from .slots import DISTRUSTED, Slot
from .summary import Summary


@dataclass(frozen=True)
class AuditedFolder:
    """The slots, limits and evidence of a campaign or of a `measure`."""

    name: str
    store: Store
    slots: list[Slot]
    problems: list[Problem]
    limit_mib: float
    capacity_mib: float
    device: str
    simulated: bool
    kept: KeptEvidence[Any]  # what a campaign's audit kept of each run
    summary: Summary | None = None  # None for a `measure`
    measured: Evidence | None = None  # only for a `measure`

    @property
    def on_host(self) -> bool:
        return is_host(self.device)

    def node_launches(self, slot: Slot) -> list[Launch]:
        """The launch record of each node that started the run, the head node's first."""
        head = self.store.read(f"{slot.folder}/{LAUNCH}") if has_evidence(slot) else None
        if not head:
            return []
        ranks = range(1, 1 + len(head.get("peers", ())))
        others = (self.store.read(f"{node_folder(str(slot.folder), n)}/{LAUNCH}") for n in ranks)
        return [head, *filter(None, others)]

    @property
    def node_count(self) -> int:
        if self.summary:
            return self.summary.plan.protocol.allocation_nodes
        return 1 + len(self.measured.peers if self.measured else ())

    def peak_place(self, slot: Slot) -> tuple[str, int] | None:
        """The node and GPU number of the highest sample. None for a run on one node."""
        peak_mib = seen_peak_mib(slot)
        if self.node_count == 1 or peak_mib is None:
            return None
        fullest = {(d["node"], d["uuid"]) for d in slot.devices if d["peak_mib"] == peak_mib}
        places = (
            (launch["node"], device["index"])
            for launch in self.node_launches(slot)
            for device in launch["devices"]
            if (launch["node"], device["uuid"]) in fullest
        )
        return next(places, None)

    def evidence(self, slot: Slot) -> Evidence | None:
        """The evidence that the slot's figures came from, or None if it has none to trust."""
        if not has_evidence(slot):
            return None
        return self.measured or self.kept[str(slot.folder)]

    def run_name(self, slot: Slot) -> str:
        return f"{slot.configuration_id}-seed{slot.seed}" if self.summary else self.name

    def as_json(self) -> dict[str, object]:
        return {
            "ok": not self.problems,
            "problems": [vars(problem) for problem in self.problems],
            "rehearsal": self.simulated,
        }


def open_audited(
    folder: str | Path,
    audit: Callable[..., Summary] = audit_campaign,
    kept: KeptEvidence[Any] | None = None,
) -> AuditedFolder:
    """Audit a folder. A caller that gives `kept` reads that, and not `AuditedFolder.evidence`."""
    kept = kept or KeptEvidence(lambda evidence: evidence)
    folder = Path(folder).expanduser().absolute()
    if is_measure(folder):
        return _audit_measure(Store(folder), kept)
    summary = audit(folder, kept=kept)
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
        kept=kept,
        summary=summary,
    )


def has_evidence(slot: Slot) -> bool:
    """Whether the run has trusted evidence. A campaign's run has none until it ends."""
    return slot.seconds is not None and slot.reason not in DISTRUSTED


def seen_peak_mib(slot: Slot) -> float | None:
    """The highest sample, whether or not the run completed."""
    return slot.partial_peak_mib if slot.peak_mib is None else slot.peak_mib


def peak_stage(slot: Slot) -> str | None:
    """The stage of the highest sample. None if it lies in none, or no stages were reported."""
    at_peak = [name for name, mib in slot.stages.items() if mib == seen_peak_mib(slot)]
    return at_peak[0] if at_peak and list(slot.stages) != [Stage.INITIALIZING] else None


def _audit_measure(store: Store, kept: KeptEvidence[Any]) -> AuditedFolder:
    try:
        evidence = read_evidence(store, MEASURED_RUN, kept.memory_only, unfinished=True)
    except BrokenRecordError as error:
        raise InputError(edited(str(store.root / str(error)))) from None
    if evidence is None:
        cause = f"has no {MEASURED_RUN}/{LAUNCH}."
        raise InputError(Problem(str(store.root), cause, "measure again."))
    launch, name = evidence.launch, store.root.resolve().name
    nodes = [node for node, _ in evidence.nodes()]
    devices = [device for node in nodes for device in node.launch["devices"]]
    slot = Slot(name, 0, 0, 0, len(devices), MEASURED_RUN)
    vars(slot).update(run_result(evidence))
    if evidence.is_unfinished:
        slot.reason, slot.detail = str(evidence.ended["ended_by"]), evidence.ended["detail"]
        slot.notes = [*evidence.events.notes, *notes_so_far(evidence)]
        slot.notes += [f"{n.launch['node']}: {note}" for n in nodes[1:] for note in notes_so_far(n)]
        slot.notes += [f"{node}: {why}" for node, why in evidence.unsampled_nodes().items()]
    problems = [
        problem
        for node in nodes
        if not node.is_unfinished
        for problem in changed_files(store.root, node.folder.name, node.ended["files"])
    ]
    if problems:
        slot.distrust(Reason.EVIDENCE_CHANGED, problems[0])
    return AuditedFolder(
        name=name,
        store=store,
        slots=[slot],
        problems=problems,
        limit_mib=launch["rule"]["limit_mib"],
        capacity_mib=min(device["capacity_mib"] for device in devices),
        device=launch["source"],
        simulated=launch["source"] == "simulated",
        kept=kept,
        measured=evidence,
    )


def measure_status(audited: AuditedFolder) -> dict[str, Any]:
    """What `status --json` prints. If the evidence was changed, it holds no figures."""
    slot = audited.slots[0]
    evidence = audited.evidence(slot)
    return audited.as_json() | {
        "state": slot.state,
        "reason": slot.reason,
        "detail": slot.detail,
        "running": slot.reason == Reason.RUNNING,
        "completed": slot.reason == Reason.COMPLETED,
        "exit_code": slot.exit_code,
        "seconds": slot.seconds,
        "stage": evidence and evidence.events.last_stage,
        "steps_done": slot.steps_done if evidence else None,
        "peak_mib": seen_peak_mib(slot),
        "limit_mib": audited.limit_mib,
        "stages": slot.stages if has_evidence(slot) else {},
        "longest_gap_ms": slot.longest_gap_ms,
        **run_speed(evidence.events.steps if evidence else {})._asdict(),
        "growth": asdict(run_growth(evidence)) if evidence else None,
        "notes": slot.notes,
        **(node_status(evidence) if evidence else {}),
    }


def node_status(evidence: Evidence) -> dict[str, Any]:
    """For a run on several nodes, the key `nodes`: each one's peak and the GPU that held it."""
    if not evidence.peers:
        return {}
    nodes, unsampled = [], evidence.unsampled_nodes()
    for name, node in {evidence.launch["node"]: evidence, **evidence.peers}.items():
        devices = node.launch["devices"] if node else []
        peaks = zip(devices, node.trace.device_peaks_mib() if node else [], strict=True)
        known = {device["index"]: mib for device, mib in peaks if mib is not None}
        gpu = max(known, key=known.__getitem__, default=None)
        peak = {"peak_mib": max(known.values(), default=None), "peak_gpu": gpu}
        nodes.append({"name": name, **peak, "missing": name in unsampled})
    return {"nodes": nodes}
