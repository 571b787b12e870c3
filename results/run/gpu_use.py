"""Judge whether the memory in a run's trace was its own, and whether it used its GPUs."""

from collections.abc import Iterator

from ...monitors.devices.base import is_host
from ...monitors.idle import occupied_mib
from ...monitors.trace.format import RESTARTED, Finding
from ...protocols.vendors import DEFAULT_IDLE_MIB
from .events import WATCHED
from .evidence import Evidence
from .unfinished import STARTED

_LEAST_USE_MIB = 16  # an idle GPU's reading drifts by less, and a process's context takes far more


def lack_of_use(evidence: Evidence) -> str:
    """Why the run used too few of this node's GPUs for a label; empty if it used enough.

    A planned run is labelled for its count of GPUs, so it must use each. `measure` needs only one.
    """
    unused = unused_gpus(evidence)
    if len(unused) == len(evidence.launch["devices"]):
        return "No sample shows the run using any of its GPUs."
    if unused and evidence.launch["configuration_id"] is not None:
        return (
            f"No sample shows the run using {', '.join(unused)}. "
            "Make the trainer use every GPU that it is given, or lower gpu_count."
        )
    return ""


def unused_gpus(evidence: Evidence) -> list[str]:
    rises = zip(evidence.launch["devices"], evidence.trace.rises_mib(), strict=True)
    least_mib = _display_mib(evidence) or _LEAST_USE_MIB
    return [device["uuid"] for device, rise_mib in rises if rise_mib < least_mib]


def contamination(evidence: Evidence) -> str:
    """Why another process's memory may be in the readings; empty if it is not."""
    findings = evidence.findings
    if certain := findings.get(Finding.FOREIGN) or findings.get(Finding.UNLISTED):
        return certain
    # Without process ids, only GPUs that were idle before and after show whose memory it was.
    if Finding.UNATTRIBUTED in findings and not _idle_on_both_sides(evidence):
        return f"{findings[Finding.UNATTRIBUTED]} The GPUs were not seen idle before and after."
    # A driver can leave the processes of other containers out of its list.
    unchecked = evidence.launch["idle_before"] is None and not is_host(evidence.launch["source"])
    if unchecked and _is_occupied(evidence, 0, DEFAULT_IDLE_MIB + _display_mib(evidence)):
        return "A GPU held memory before the command began, and no listed process owned it."
    return ""


def gpu_notes(evidence: Evidence) -> Iterator[str]:
    """What a reader of the result should know about the GPUs, though it changes no label."""
    if finding := evidence.findings.get(Finding.UNATTRIBUTED):
        yield f"{finding} A brief foreign process could have gone unseen."
    if finding := evidence.findings.get(Finding.RESIDENT):
        yield f"{finding} The peak includes its memory."
    is_planned = evidence.launch["configuration_id"] is not None
    if is_planned and 0 < len(unused := unused_gpus(evidence)) < len(evidence.launch["devices"]):
        yield f"The run showed no use of {', '.join(unused)}."
    if (after := evidence.idle_after) and not after["idle"]:
        yield f"The GPUs were not idle after the run: {after['obstacle']}"
    if is_planned:
        return
    ended, events = evidence.ended, evidence.events
    if RESTARTED in ended["sampler_error"]:
        yield ended["sampler_error"]
    if ended["write_error"]:
        yield f"Some evidence is missing: {ended['write_error']}"
    if ended["ended_by"] == "exit" and ended["detail"]:
        yield f"{ended['detail']} It may have stopped early for that."
    watched = [step for step in events.steps.values() if WATCHED in step.metrics]
    if failed := sum(step.lost_rollouts() for step in watched):
        yield f"Rollouts failed in {failed:,} of {len(watched):,} steps, which lowers their peaks."
    is_head = evidence.launch.get("peers") != []
    if is_head and events.last_stage is None and (evidence.folder / STARTED).exists():
        yield (
            "No stages were reported. verl reports them unless its script replaces PYTHONPATH, "
            "or it runs where rlvram's files cannot be seen."
        )


def notes_so_far(evidence: Evidence) -> Iterator[str]:
    """Notes on a run that is still going. Once it has ended, its reason says these things."""
    if finding := evidence.findings.get(Finding.FOREIGN):
        yield f"{finding} The peak may include its memory."
    ended, launch = evidence.ended, evidence.launch
    coverage = evidence.trace.coverage(ended["start_seconds"], ended["end_seconds"])
    if (coverage.longest_gap_ms or 0) > launch["rule"]["max_gap_ms"]:
        yield f"{coverage.longest_gap} The true peak may be higher."
    yield from gpu_notes(evidence)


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
    """How much memory a resident process, such as a display server, may hold without a note."""
    return DEFAULT_IDLE_MIB if Finding.RESIDENT in evidence.findings else 0
