"""Choose the root cause among the failures that a log shows."""

import signal
from collections.abc import Sequence
from dataclasses import dataclass

from ...protocols.vocabulary import Reason, Stage
from . import advice
from .classify import outer_stage
from .rules import LogRule, Weight

MAX_EVIDENCE_LINES = 6
MAX_EVIDENCE_CHARACTERS = 1000
TIMEOUT_COMMAND_EXIT_CODE = 124


@dataclass(frozen=True)
class Diagnosis:
    """Why a run failed, where, and what to do about it."""

    kind: Reason
    stage: str | None
    evidence: list[str]  # the deciding line first
    advice: str


@dataclass(frozen=True)
class Finding:
    """A line of the log that matches a rule."""

    rule: LogRule
    line: str
    stage: Stage | None
    frames: tuple[str, ...]  # the lines of its traceback that told the stage or the kind


def judge(
    earlier: Sequence[Finding],
    recent: Sequence[Finding],
    in_sample: Sequence[Finding],
    exit_code: int | None,
) -> Diagnosis:
    """Training went on after the `earlier` findings; those `in_sample` may be a model's words."""
    killed_by, timed_out = _signal_name(exit_code), exit_code == TIMEOUT_COMMAND_EXIT_CODE
    gave_up = bool(exit_code) and not killed_by and not timed_out
    findings = [*recent, *(f for f in in_sample if gave_up or f.rule.by_scheduler)]
    weights = {finding.rule.weight for finding in findings}
    ended_earlier = exit_code != 0 and any(finding.rule.ends_run for finding in earlier)
    if (ended_earlier and weights <= {Weight.EXCEPTION, Weight.ECHO}) or (
        gave_up and weights <= {Weight.ECHO}
    ):
        findings = [*earlier, *findings]  # those steps were late output, or another program's
    findings = _admissible(findings, exit_code, stopped=bool(exit_code) and not gave_up)
    cause = _root_cause(findings)

    explained_by_scheduler = cause and cause.rule.by_scheduler and cause.rule.kind != Reason.UNKNOWN
    if exit_code == 0 and not explained_by_scheduler:
        if cause and cause.rule.fatal and cause.rule.weight is Weight.CAUSE:
            return Diagnosis(Reason.NONE, None, _evidence(cause, findings), advice.SURVIVED)
    elif cause:
        rule, stage = cause.rule, _stage(cause, findings)
        what_to_do = rule.advice or advice.usual(rule.kind, stage)
        return Diagnosis(rule.kind, stage, _evidence(cause, findings), what_to_do)
    if killed_by:
        return Diagnosis(Reason.UNKNOWN, None, [], advice.KILLED.format(signal=killed_by))
    kind = Reason.TIMEOUT if timed_out else Reason.UNKNOWN if exit_code else Reason.NONE
    return Diagnosis(kind, None, [], advice.usual(kind))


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
        return [f for f in kept if f.rule.fatal or f.rule.kind == Reason.HARDWARE]
    return kept


def _root_cause(findings: Sequence[Finding]) -> Finding | None:
    for weight in Weight:
        found = [finding for finding in findings if finding.rule.weight is weight]
        if not found:
            continue
        if weight is Weight.EXCEPTION:
            return found[-1]
        if found[0].rule.kind in (Reason.GPU_MEMORY, Reason.UNKNOWN):
            return next((f for f in found if f.rule.overrules_gpu_memory), found[0])
        return found[0]
    return None


def _stage(cause: Finding, findings: Sequence[Finding]) -> Stage | None:
    if cause.rule.stage or cause.rule.by_scheduler:
        return cause.rule.stage
    at = findings.index(cause)
    # Ray names the remote call in a header above the traceback.
    header = [f.stage for f in findings[at - 1 : at] if f.rule.weight is Weight.ECHO]
    # A warning from NCCL has no traceback; the exception that it leads to has.
    later = (f.stage for f in findings[at:] if f.stage)
    return outer_stage(cause.stage, *header) or next(later, None)


def _evidence(cause: Finding, findings: Sequence[Finding]) -> list[str]:
    agreeing = [f.line for f in findings if f.rule.kind == cause.rule.kind != Reason.UNKNOWN]
    lines = (line[:MAX_EVIDENCE_CHARACTERS] for line in (cause.line, *cause.frames, *agreeing))
    return list(dict.fromkeys(lines))[:MAX_EVIDENCE_LINES]


def _signal_name(exit_code: int | None) -> str | None:
    """Python reports a signal as -n, and a shell as 128 + n."""
    if exit_code is None:
        return None
    number = -exit_code if exit_code < 0 else exit_code - 128
    return next((known.name for known in signal.Signals if known == number < 32), None)
