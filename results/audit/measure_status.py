"""The status of a `measure` folder, whether it is running, has ended or was cut off."""

from dataclasses import asdict
from typing import Any

from ...protocols.vocabulary import Reason
from ..run.evidence import Evidence
from ..run.growth import run_growth
from ..run.speed import run_speed
from .audited_folder import AuditedFolder, has_evidence, seen_peak_mib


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
