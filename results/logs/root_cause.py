"""Choose the root cause among the failures that a log shows."""

import signal
from collections.abc import Sequence
from dataclasses import dataclass

from . import advice
from .classify import outer_stage
from .rule import LogRule, Weight

MAX_EVIDENCE_LINES = 6
MAX_EVIDENCE_CHARACTERS = 1000
TIMEOUT_COMMAND_EXIT_CODE = 124


@dataclass(frozen=True)
class Diagnosis:
    kind: str
    stage: str | None
    evidence: list[str]  # the deciding line first
    advice: str


@dataclass(frozen=True)
class Finding:
    rule: LogRule
    line: str
    stage: str | None
    frames: tuple[str, ...]  # the lines of its traceback that told the stage or the kind


def judge(
    earlier: Sequence[Finding],
    recent: Sequence[Finding],
    in_sample: Sequence[Finding],
    exit_code: int | None,
) -> Diagnosis:
    """Training went on after the `earlier` findings; those `in_sample` may be a model's words."""
    killed_by = _signal_name(exit_code)
    gave_up = bool(exit_code) and not killed_by and exit_code != TIMEOUT_COMMAND_EXIT_CODE
    findings = [*recent, *(f for f in in_sample if gave_up or f.rule.by_scheduler)]
    weights = {finding.rule.weight for finding in findings}
    ended_earlier = exit_code != 0 and any(finding.rule.ends_run for finding in earlier)
    if (ended_earlier and weights <= {Weight.EXCEPTION, Weight.ECHO}) or (
        gave_up and weights <= {Weight.ECHO}
    ):
        findings = [*earlier, *findings]  # those steps were late output, or another program's
    findings = _admissible(findings, exit_code, stopped=bool(exit_code) and not gave_up)
    cause = _root_cause(findings)

    if exit_code == 0 and not (cause and cause.rule.by_scheduler and cause.rule.kind != "unknown"):
        if cause and cause.rule.fatal and cause.rule.weight is Weight.CAUSE:
            return Diagnosis("none", None, _evidence(cause, findings), advice.SURVIVED)
        cause = None
    if cause:
        return _explain(cause, findings)
    if exit_code == TIMEOUT_COMMAND_EXIT_CODE:
        return Diagnosis("timeout", None, [], advice.TIMEOUT)
    if killed_by:
        return Diagnosis("unknown", None, [], advice.KILLED.format(signal=killed_by))
    if exit_code:
        return Diagnosis("unknown", None, [], advice.UNKNOWN)
    return Diagnosis("none", None, [], advice.NO_FAILURE)


def _admissible(findings: Sequence[Finding], exit_code: int | None, stopped: bool) -> list[Finding]:
    kept: list[Finding] = []
    ended = False
    for finding in findings:
        rule = finding.rule
        if rule.exit_codes and exit_code is not None and exit_code not in rule.exit_codes:
            continue
        if rule.by_scheduler or not ended:  # what a run prints while it is torn down is noise
            kept.append(finding)
        ended |= rule.by_scheduler
    if (stopped or ended) and not any(f.rule.fatal and not f.rule.by_scheduler for f in kept):
        # The run was alive until something ended it, so it had survived its own errors.
        return [f for f in kept if f.rule.fatal or f.rule.kind == "hardware"]
    return kept


def _root_cause(findings: Sequence[Finding]) -> Finding | None:
    for weight in Weight:
        found = [finding for finding in findings if finding.rule.weight is weight]
        if not found:
            continue
        if weight is Weight.EXCEPTION:
            return found[-1]
        if found[0].rule.kind in ("gpu_memory", "unknown"):
            return next((f for f in found if f.rule.overrules_gpu_memory), found[0])
        return found[0]
    return None


def _explain(cause: Finding, findings: Sequence[Finding]) -> Diagnosis:
    stage = cause.rule.stage or _stage(cause, findings)
    text = cause.rule.advice
    if text == advice.BY_STAGE and stage:
        text = advice.GPU_MEMORY_IN_STAGE[stage]
    return Diagnosis(cause.rule.kind, stage, _evidence(cause, findings), text)


def _stage(cause: Finding, findings: Sequence[Finding]) -> str | None:
    if cause.rule.by_scheduler:
        return None
    at = findings.index(cause)
    # Ray names the remote call in a header above the traceback.
    header = [f.stage for f in findings[at - 1 : at] if f.rule.weight is Weight.ECHO]
    # A warning from NCCL has no traceback; the exception that it leads to has.
    later = (f.stage for f in findings[at:] if f.stage)
    return outer_stage(cause.stage, *header) or next(later, None)


def _evidence(cause: Finding, findings: Sequence[Finding]) -> list[str]:
    agreeing = [f.line for f in findings if f.rule.kind == cause.rule.kind != "unknown"]
    lines = (line[:MAX_EVIDENCE_CHARACTERS] for line in (cause.line, *cause.frames, *agreeing))
    return list(dict.fromkeys(lines))[:MAX_EVIDENCE_LINES]


def _signal_name(exit_code: int | None) -> str | None:
    """Python reports a signal as -n, and a shell as 128 + n."""
    if exit_code is None:
        return None
    number = -exit_code if exit_code < 0 else exit_code - 128
    return next((known.name for known in signal.Signals if known == number < 32), None)
