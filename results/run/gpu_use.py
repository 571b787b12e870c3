"""Whether the memory in a run's trace was the run's, and whether the run used any."""

from collections.abc import Iterator

from ...monitors.idle import occupied_mib
from ...monitors.trace.format import Finding
from ...protocols.vendors import DEFAULT_IDLE_MIB
from .evidence import Evidence

_LEAST_USE_MIB = 16  # an idle GPU's reading drifts by less, and a process's context takes far more


def unused_gpus(evidence: Evidence) -> list[str]:
    rises = zip(evidence.launch["devices"], evidence.trace.rises_mib(), strict=True)
    return [device["uuid"] for device, rise_mib in rises if rise_mib < _LEAST_USE_MIB]


def contamination(evidence: Evidence) -> str:
    """Why another process's memory may be in the readings; empty if it is not."""
    findings = evidence.findings
    if certain := findings.get(Finding.FOREIGN) or findings.get(Finding.UNLISTED):
        return certain
    # With no pids to go by, only idle GPUs on both sides show that the memory was the run's.
    if Finding.UNATTRIBUTED in findings and not _idle_on_both_sides(evidence):
        return f"{findings[Finding.UNATTRIBUTED]} The GPUs were not seen idle before and after."
    return ""


def gpu_notes(evidence: Evidence) -> Iterator[str]:
    if finding := evidence.findings.get(Finding.UNATTRIBUTED):
        yield f"{finding} A brief foreign process could have gone unseen."
    if finding := evidence.findings.get(Finding.RESIDENT):
        yield f"{finding} The peak includes its memory."
    unused, is_planned = unused_gpus(evidence), evidence.launch["configuration_id"] is not None
    if is_planned and 0 < len(unused) < len(evidence.launch["devices"]):
        yield f"The run showed no use of {', '.join(unused)}."
    if (after := evidence.idle_after) and not after["idle"]:
        yield f"The GPUs were not idle after the run: {after['obstacle']}"


def _idle_on_both_sides(evidence: Evidence) -> bool:
    if evidence.launch["idle_before"] is not None:
        return bool(evidence.idle_after and evidence.idle_after["idle"])
    # `measure` makes no idle check, but its trace begins before the command and ends after it.
    used_mib = evidence.trace.used_mib
    return not any(
        occupied_mib(device, mib) >= DEFAULT_IDLE_MIB
        for row in (*used_mib[:1], *used_mib[-1:])
        for device, mib in zip(evidence.launch["devices"], row, strict=True)
    )
