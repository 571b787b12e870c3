"""The result that follows from a run's evidence."""

import json
from dataclasses import asdict

from ...monitors.devices.base import is_host
from ...monitors.trace.format import Finding
from ...monitors.trace.read import largest
from ...protocols.vocabulary import Label, Reason
from ..logs.root_cause import Diagnosis
from ..store.records import DevicePeak, RunResult
from .cause import diagnose_run
from .evidence import Evidence
from .gpu_use import contamination, gpu_notes, unused_gpus
from .outcome import RULE_VERSION, RunFacts, run_outcome


def run_result(evidence: Evidence) -> RunResult:
    launch, ended, trace = evidence.launch, evidence.ended, evidence.trace
    rule, peak = launch["rule"], largest(trace.used_mib)
    coverage = trace.coverage(ended["start_seconds"], ended["end_seconds"])
    flaw = coverage.flaw(launch["interval_ms"], rule["max_gap_ms"])
    diagnosis = diagnose_run(evidence)
    state, reason = run_outcome(
        RunFacts(
            peak_mib=peak,
            limit_mib=rule["limit_mib"],
            ended_by=ended["ended_by"],
            exit_code=ended["exit_code"],
            signalled=ended["ended_by"] == "exit" and bool(ended["detail"]),
            required_steps=rule["required_steps"],
            missing_steps=evidence.events.missing_steps(rule["required_steps"]),
            failed_rollouts=evidence.events.has_failed_rollouts(),
            valid_trace=not flaw,
            damaged_trace=bool(coverage.damage),
            used_its_gpus=len(unused_gpus(evidence)) < len(launch["devices"]),
            used_other_gpus=Finding.STRAY in evidence.findings,
            contaminated=bool(contamination(evidence)),
            pins_held=not ended.get("changed_pins"),
            cleaned_up=not ended["survivors"],
            disk_failed=bool(ended["write_error"]),
            host_memory_kill=ended["host_memory_kills"] > 0,
            diagnosis=diagnosis.kind if diagnosis else Reason.NONE,
            on_gpus=not is_host(launch["source"]),
            enforced_capacity_mib=rule["enforced_capacity_mib"],
        )
    )
    notes = [*evidence.events.notes, *gpu_notes(evidence)]
    if flaw and state != Label.UNRESOLVED:
        notes.append(f"{flaw} The true peak may be higher.")
    return RunResult(
        rule_version=RULE_VERSION,
        state=str(state),
        reason=str(reason),
        detail=_detail(evidence, reason, flaw, diagnosis),
        peak_mib=peak if reason == Reason.COMPLETED else None,
        partial_peak_mib=None if reason == Reason.COMPLETED else peak,
        exit_code=ended["exit_code"],
        seconds=round(ended["end_seconds"] - ended["start_seconds"], 3),
        steps_done=sum(number > 0 for number in evidence.events.steps),
        longest_gap_ms=coverage.longest_gap_ms,
        devices=[
            DevicePeak(uuid=device["uuid"], peak_mib=device_peak)
            for device, device_peak in zip(launch["devices"], trace.device_peaks_mib(), strict=True)
        ],
        stages=evidence.stage_peaks_mib(),
        host_peak_mib=peak if is_host(launch["source"]) else largest(trace.host_mib),
        diagnosis=json.loads(json.dumps(asdict(diagnosis))) if diagnosis else None,
        notes=notes,
    )


def _detail(evidence: Evidence, reason: Reason, flaw: str, diagnosis: Diagnosis | None) -> str:
    ended, rule = evidence.ended, evidence.launch["rule"]
    required, capacity_mib = rule["required_steps"], rule["enforced_capacity_mib"] or 0
    missing = evidence.events.missing_steps(required)
    sampler_error = evidence.findings.get(Finding.ERROR) or ended["sampler_error"]
    changed = ended.get("changed_pins", [])
    error = diagnosis.evidence[0] if diagnosis and diagnosis.evidence else ""
    unclean = f"the exit code was {ended['exit_code']}." if ended["exit_code"] else f"then: {error}"
    details = {
        Reason.COMPLETED: "",
        Reason.CONTAMINATED: contamination(evidence),
        Reason.INVALID_TRACE: f"{flaw} {sampler_error}".strip(),
        Reason.GPU_UNUSED: "No sample shows the run using any of its GPUs.",
        Reason.WRONG_GPU: evidence.findings.get(Finding.STRAY, ""),
        Reason.PIN_CHANGED: f"Pinned files changed during the run: {', '.join(changed[:5])}.",
        Reason.CLEANUP_FAILED: f"Processes {ended['survivors']} outlived SIGKILL.",
        Reason.NO_STEP_EVIDENCE: f"{missing} of {required} steps are in no file.",
        Reason.FAILED_ROLLOUTS: "The trainer's metrics report failed rollouts.",
        Reason.UNCLEAN_EXIT: f"Every step was done, but {unclean}",
        Reason.OVER_CAPACITY: f"It passed the capacity of {capacity_mib:,} MiB.",
    }
    if reason in details:
        return details[reason]
    exit_code_tells_more = reason == Reason.UNKNOWN and ended["exit_code"]
    if diagnosis and error and reason == diagnosis.kind and not exit_code_tells_more:
        return error
    return ended["write_error"] or ended["detail"] or f"The exit code was {ended['exit_code']}."
