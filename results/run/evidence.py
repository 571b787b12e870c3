"""One run's raw evidence, and the result that follows from it."""

import json
import signal
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from ...monitors.devices.base import is_host
from ...monitors.idle import IdleCheck
from ...monitors.trace.format import OBSERVATIONS_FILE, TRACE_FILE
from ...monitors.trace.read import Trace, largest, parse_trace
from ...protocols.vocabulary import Reason
from ..logs import advice
from ..logs.root_cause import Diagnosis
from ..logs.scanner import diagnose_file
from ..store.files import Store
from ..store.records import EXIT, IDLE_AFTER, LAUNCH, LOG, DevicePeak, Exit, Launch, RunResult
from .events import Events, Step, clock_was_steady, json_lines, read_events
from .outcome import RULE_VERSION, RunFacts, run_outcome

_LOGGED_AT = "rlvram/logged_at"  # our hook adds it to verl's metrics


@dataclass(frozen=True)
class Evidence:
    """What an ended run left in its folder, apart from its log."""

    folder: Path
    launch: Launch
    ended: Exit
    trace: Trace
    events: Events
    findings: dict[str, str]  # the sampler's first finding of each kind
    idle_after: IdleCheck | None

    def stage_peaks_mib(self) -> dict[str, float]:
        times, names = zip(*self.events.stage_changes, strict=True)
        starts = np.searchsorted(self.trace.seconds, np.round(times, 3))
        ends = [*starts[1:], len(self.trace.seconds)]
        fullest = self.trace.fullest_mib()
        peaks: dict[str, float] = {}
        for name, start, end in zip(names, starts, ends, strict=True):
            if start < end and (peak := largest(fullest[start:end])) is not None:
                peaks[str(name)] = max(peak, peaks.get(name, peak))
        return peaks

    def sampled_steps(self) -> Iterator[tuple[int, Step, slice]]:
        """Each step with its samples: since the step before, so the first includes the start-up."""
        end = 0
        for number, step in sorted(self.events.steps.items()):
            start, seconds = end, self._end_seconds(step)
            if seconds is not None:
                end = max(start, int(np.searchsorted(self.trace.seconds, seconds, "right")))
            yield number, Step(seconds, step.metrics), slice(start, end)

    def _end_seconds(self, step: Step) -> float | None:
        if step.seconds is not None or _LOGGED_AT not in step.metrics:
            return step.seconds
        seconds = step.metrics[_LOGGED_AT] - self.ended["origin_at"]
        during_run = 0 <= seconds <= self.ended["cleaned_seconds"]
        return seconds if during_run and clock_was_steady(self.ended) else None


def read_evidence(store: Store, run: str, memory_only: bool = False) -> Evidence | None:
    """The evidence in the folder `run` of the store; None if the run left no exit record."""
    launch, ended = store.read(f"{run}/{LAUNCH}"), store.read(f"{run}/{EXIT}")
    if launch is None or ended is None:
        return None
    folder = store.root / run
    observations = [seen for _, seen in json_lines(folder / OBSERVATIONS_FILE)]
    content = (folder / TRACE_FILE).read_bytes() if (folder / TRACE_FILE).is_file() else b""
    return Evidence(
        folder=folder,
        launch=launch,
        ended=ended,
        trace=parse_trace(content, len(launch["devices"]), memory_only),
        events=read_events(folder, ended, observations),
        findings={
            kind: str(seen[kind])
            for seen in reversed(observations)
            for kind in ("foreign", "unattributed", "error")
            if kind in seen
        },
        idle_after=store.read(f"{run}/{IDLE_AFTER}"),
    )


def run_result(evidence: Evidence) -> RunResult:
    launch, ended, trace = evidence.launch, evidence.ended, evidence.trace
    rule, capacity_mib = launch["rule"], launch["rule"]["enforced_capacity_mib"]
    peak = largest(trace.used_mib)
    flaw = trace.flaw(ended["start_seconds"], ended["end_seconds"], rule["max_gap_ms"])
    contamination = _contamination(evidence)
    required_steps = rule["required_steps"]
    missing_steps = evidence.events.missing_steps(required_steps)
    diagnosis = _diagnosis(evidence)
    state, reason = run_outcome(
        RunFacts(
            peak_mib=peak,
            limit_mib=rule["limit_mib"],
            ended_by=ended["ended_by"],
            exit_code=ended["exit_code"],
            required_steps=required_steps,
            missing_steps=missing_steps,
            failed_rollouts=evidence.events.has_failed_rollouts(),
            valid_trace=not flaw,
            contaminated=bool(contamination),
            cleaned_up=not ended["survivors"],
            disk_failed=bool(ended["write_error"]),
            host_memory_kill=ended["host_memory_kills"] > 0,
            diagnosis=diagnosis.kind if diagnosis else Reason.NONE,
            on_gpus=not is_host(launch["source"]),
            enforced_capacity_mib=capacity_mib,
        )
    )
    sampler_error = evidence.findings.get("error") or ended["sampler_error"]
    details = {
        Reason.COMPLETED: "",
        Reason.CONTAMINATED: contamination,
        Reason.INVALID_TRACE: f"{flaw} {sampler_error}".strip(),
        Reason.CLEANUP_FAILED: f"Processes {ended['survivors']} outlived SIGKILL.",
        Reason.NO_STEP_EVIDENCE: f"{missing_steps} of {required_steps} steps are in no file.",
        Reason.FAILED_ROLLOUTS: "The trainer's metrics report failed rollouts.",
        Reason.UNCLEAN_EXIT: f"Every step was done, but the exit code was {ended['exit_code']}.",
        Reason.OVER_CAPACITY: f"It passed the capacity of {capacity_mib or 0:,} MiB.",
    }
    ending = ended["write_error"] or ended["detail"] or f"The exit code was {ended['exit_code']}."
    if diagnosis and diagnosis.evidence and reason == diagnosis.kind != Reason.UNKNOWN:
        ending = diagnosis.evidence[0]
    return RunResult(
        rule_version=RULE_VERSION,
        state=str(state),
        reason=str(reason),
        detail=details.get(reason, ending),
        peak_mib=peak if reason == Reason.COMPLETED else None,
        partial_peak_mib=None if reason == Reason.COMPLETED else peak,
        exit_code=ended["exit_code"],
        seconds=round(ended["end_seconds"] - ended["start_seconds"], 3),
        steps_done=sum(number > 0 for number in evidence.events.steps),
        devices=[
            DevicePeak(uuid=device["uuid"], peak_mib=device_peak)
            for device, device_peak in zip(launch["devices"], trace.device_peaks_mib(), strict=True)
        ],
        stages=evidence.stage_peaks_mib(),
        host_peak_mib=peak if is_host(launch["source"]) else largest(trace.host_mib),
        diagnosis=json.loads(json.dumps(asdict(diagnosis))) if diagnosis else None,
        notes=[*evidence.events.notes, *_device_notes(evidence)],
    )


def _contamination(evidence: Evidence) -> str:
    if "foreign" in evidence.findings:
        return evidence.findings["foreign"]
    idle_before = evidence.launch["idle_before"] is not None
    idle_after = evidence.idle_after and evidence.idle_after["idle"]
    # With no pids to go by, only idle GPUs on both sides show that the memory was the run's.
    if "unattributed" in evidence.findings and idle_before and not idle_after:
        return f"{evidence.findings['unattributed']} The GPUs were not seen idle afterwards."
    return ""


def _device_notes(evidence: Evidence) -> Iterator[str]:
    if finding := evidence.findings.get("unattributed"):
        yield f"{finding} A brief foreign process could have gone unseen."
    if (after := evidence.idle_after) and not after["idle"]:
        yield f"The GPUs were not idle after the run: {after['obstacle']}"


def _diagnosis(evidence: Evidence) -> Diagnosis | None:
    ended, log = evidence.ended, evidence.folder / LOG
    # Whatever a run that we ended exits with, the cause is our signal.
    by_itself = ended["ended_by"] in ("exit", "start_failure")
    exit_code = ended["exit_code"] if by_itself else -signal.SIGTERM
    if not exit_code or ended["ended_by"] == "capacity" or not log.is_file():
        return None
    found, last_stage = diagnose_file(log, exit_code), evidence.events.last_stage
    if ended["ended_by"] == "timeout":
        return Diagnosis(Reason.TIMEOUT, last_stage, found.evidence, advice.usual(Reason.TIMEOUT))
    if ended["ended_by"] == "interrupt" and found.kind == Reason.UNKNOWN:
        return None
    if found.kind == Reason.GPU_MEMORY and _trained_on_after_errors(evidence):
        return replace(found, kind=Reason.UNKNOWN, advice=advice.usual(Reason.UNKNOWN))
    if found.kind == Reason.GPU_MEMORY and not found.stage:
        return replace(found, stage=last_stage, advice=advice.usual(found.kind, last_stage))
    return replace(found, stage=found.stage or last_stage)


def _trained_on_after_errors(evidence: Evidence) -> bool:
    """A step well after the last fatal line shows that the run failed of something else."""
    fatal = evidence.ended["last_fatal_seconds"]
    ends = (step.seconds or 0 for step in evidence.events.steps.values())
    return fatal is not None and max(ends, default=0) > fatal + 1
