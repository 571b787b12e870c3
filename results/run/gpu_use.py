"""Whether the memory in a run's trace was the run's, and whether the run used any."""

from collections.abc import Iterator

from ...monitors.devices.base import is_host
from ...monitors.idle import occupied_mib
from ...monitors.trace.format import Finding
from ...protocols.vendors import DEFAULT_IDLE_MIB
from .evidence import Evidence

_LEAST_USE_MIB = 16  # an idle GPU's reading drifts by less, and a process's context takes far more


def unused_gpus(evidence: Evidence) -> list[str]:
    rises = zip(evidence.launch["devices"], evidence.trace.rises_mib(), strict=True)
    least_mib = _display_mib(evidence) or _LEAST_USE_MIB
    return [device["uuid"] for device, rise_mib in rises if rise_mib < least_mib]


def contamination(evidence: Evidence) -> str:
    """Why another process's memory may be in the readings; empty if it is not."""
    findings = evidence.findings
    if certain := findings.get(Finding.FOREIGN) or findings.get(Finding.UNLISTED):
        return certain
    # With no pids to go by, only idle GPUs on both sides show that the memory was the run's.
    if Finding.UNATTRIBUTED in findings and not _idle_on_both_sides(evidence):
        return f"{findings[Finding.UNATTRIBUTED]} The GPUs were not seen idle before and after."
    # A driver can leave the processes of other containers out of its list.
    unchecked = evidence.launch["idle_before"] is None and not is_host(evidence.launch["source"])
    if unchecked and _is_occupied(evidence, 0, DEFAULT_IDLE_MIB + _display_mib(evidence)):
        return "A GPU held memory before the command began, and no listed process owned it."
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
    return not any(_is_occupied(evidence, sample, DEFAULT_IDLE_MIB) for sample in (0, -1))


def _is_occupied(evidence: Evidence, sample: int, limit_mib: float) -> bool:
    used_mib = evidence.trace.used_mib
    return len(used_mib) > 0 and any(
        occupied_mib(device, mib) >= limit_mib
        for device, mib in zip(evidence.launch["devices"], used_mib[sample], strict=True)
    )


def _display_mib(evidence: Evidence) -> float:
    """The most that a display or a server, if there is one, can hold or grow by unremarked."""
    return DEFAULT_IDLE_MIB if Finding.RESIDENT in evidence.findings else 0
