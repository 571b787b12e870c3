"""Choose the root cause among the failures that a log shows: what ended the run decides."""

import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...protocols.secrets import hidden
from ...protocols.vocabulary import Reason, Stage
from . import advice
from .classify import inner_work, outer_stage
from .gpu_memory import exceeds_the_device
from .log_rule import Finding, Situation, Weight
from .rules import GARBLED_SIZE, HYDRA_BANNER
from .settings import Settings
from .tracebacks import Story

MAX_EVIDENCE_LINES = 6
MAX_EVIDENCE_CHARACTERS = 1000
TIMEOUT_COMMAND_EXIT_CODE = 124

# A lack of GPU memory can lead to these; to no other kind.
_MAY_FOLLOW_GPU_MEMORY = (Reason.GPU_MEMORY, Reason.COMMUNICATION, Reason.TIMEOUT, Reason.UNKNOWN)
# A program's own mistake, but not the kinds that Python's teardown prints.
_BUG = re.compile(
    r"\b(?:Assertion|Attribute|Index|Key|Name|NotImplemented|Permission|Type|Value|ZeroDivision)"
    r"Error\b(?!: '/|.*(?:NoneType|closed file))"
    r"|\bFileNotFoundError: .*: '(?!/tmp/|/dev/shm/|/psm_)"
)
_EXCEPTION_TYPE = re.compile(r"\w*(?:Error|Exception)\b")


@dataclass(frozen=True)
class Diagnosis:
    """Why a run failed, where, and what to do about it."""

    kind: Reason
    stage: str | None
    evidence: list[str]  # the deciding line first
    advice: str


def judge(
    story: Story, exit_code: int | None, settings: Settings, reported_stage: str | None
) -> Diagnosis:
    """`reported_stage` stands in where the log shows none."""
    findings = _admissible(_not_survived(story, exit_code), exit_code)
    cause = _root_cause(findings, story)
    if cause and (exit_code != 0 or _failed_despite_exit_0(findings, story)):
        rule, stage = cause.rule, _stage(cause, findings) or reported_stage
        work = inner_work(next((f.work for f in _ray_header(cause, findings)), None), cause.work)
        what_to_do = advice.worded(
            rule.kind, Situation(settings, stage, work, cause.line), rule.advice
        )
        if exit_code == 0 and not rule.by_scheduler:
            what_to_do += f" {advice.HIDDEN_EXIT_CODE}"
        return Diagnosis(rule.kind, stage, _evidence(cause, findings), what_to_do)
    if killed_by := _signal_name(exit_code):
        return Diagnosis(Reason.UNKNOWN, reported_stage, [], advice.KILLED.format(signal=killed_by))
    if exit_code:
        kind = Reason.TIMEOUT if exit_code == TIMEOUT_COMMAND_EXIT_CODE else Reason.UNKNOWN
        return Diagnosis(kind, reported_stage, [], advice.worded(kind, Situation(settings)))
    return _without_a_cause(story, exit_code, reported_stage)


def _without_a_cause(story: Story, exit_code: int | None, stage: str | None) -> Diagnosis:
    doubtful = [f for f in story.in_sample if f.rule.fatal]
    if doubtful and exit_code == 0 and not story.finished:
        # A model's words, or the run's end: neither a success nor a cause is proven.
        what_to_do = f"{advice.usual(Reason.UNKNOWN)} {advice.HIDDEN_EXIT_CODE}"
        return Diagnosis(Reason.UNKNOWN, stage, _evidence(doubtful[0], []), what_to_do)
    for finding in (*story.before_last_step, *story.survived):
        if finding.rule.fatal and finding.rule.weight is Weight.CAUSE:
            return Diagnosis(Reason.NONE, None, _evidence(finding, []), advice.SURVIVED)
    return Diagnosis(Reason.NONE, None, [], advice.usual(Reason.NONE))


def _not_survived(story: Story, exit_code: int | None) -> list[Finding]:
    """The findings that may have ended the run."""
    gave_up = _gave_up(exit_code)
    sample_is_real = gave_up or any(f.rule is HYDRA_BANNER for f in story.in_sample)
    in_sample = [f for f in story.in_sample if sample_is_real or f.rule.by_scheduler]
    late = [f for f in story.before_last_step if exit_code != 0 or f.rule.by_scheduler]
    findings = [*late, *story.latest, *in_sample]
    if not exit_code and story.finished and not any(f.rule is HYDRA_BANNER for f in findings):
        return [f for f in findings if f.rule.by_scheduler or _is_more_than_teardown(f)]
    if exit_code is None and all(_is_routine(f, story) for f in findings):
        findings = []
    ended_well = exit_code == 0 or (exit_code is None and story.finished)
    if ended_well or any(f.rule.weight is not Weight.ECHO for f in findings):
        return findings
    # Nothing later explains the end, so those steps may be late output, or another program's.
    announced = any(f.rule.ends_run for f in story.survived)
    earlier = [f for f in story.survived if announced or (gave_up and f.rule.fatal)]
    failed_again = any(f.rule.fatal for f in findings) or _was_stopped(exit_code)
    if failed_again or not announced:
        earlier = [f for f in earlier if f.rule.kind != Reason.GPU_MEMORY]
    return [*earlier, *findings]


def _is_more_than_teardown(finding: Finding) -> bool:
    rule = finding.rule
    return rule.fatal and rule.weight is Weight.CAUSE and rule.kind != Reason.UNKNOWN


def _is_routine(finding: Finding, story: Story) -> bool:
    """Whether a run that is still going has lived through the like of it."""
    if finding in story.before_last_step and not finding.rule.fatal:
        return True
    earlier = [f for f in (*story.survived, *story.before_last_step) if f is not finding]
    alike = [f for f in earlier if f.rule is finding.rule]
    if finding.rule.ends_run or finding.rule.weight in (Weight.SYMPTOM, Weight.DEATH):
        return False
    if "pid=" in finding.source:  # had a worker not caught it, the driver would report it
        return any(f in story.survived or not f.rule.fatal for f in alike)
    return not finding.rule.fatal and any(_type_of(f) == _type_of(finding) for f in alike)


def _type_of(finding: Finding) -> list[str]:
    return _EXCEPTION_TYPE.findall(finding.line)[:1]


def _failed_despite_exit_0(findings: Sequence[Finding], story: Story) -> bool:
    if any(finding.rule.fatal for finding in findings):
        return True
    return story.ends_with_finding and story.is_uncaught(story.latest[-1])


def _admissible(findings: Sequence[Finding], exit_code: int | None) -> list[Finding]:
    kept: list[Finding] = []
    ended = False
    for finding in findings:
        rule = finding.rule
        if rule.exit_codes and exit_code is not None and exit_code not in rule.exit_codes:
            continue
        if rule.only_first and any(map(_reports_a_failure, kept)):
            continue
        if rule.by_scheduler or not ended:  # what a run prints while it is torn down is noise
            kept.append(finding)
        ended |= rule.by_scheduler
    stopped = ended or _was_stopped(exit_code)
    if stopped and not any(f.rule.fatal and not f.rule.by_scheduler for f in kept):
        # The run was alive until something ended it, so it had survived its own errors.
        return [f for f in kept if f.rule.fatal or f.rule.kind == Reason.HARDWARE]
    return _with_garbled_sizes(kept)


def _reports_a_failure(finding: Finding) -> bool:
    rule = finding.rule
    is_own = rule.weight is not Weight.ECHO and not rule.only_first
    return rule is HYDRA_BANNER or (rule.fatal and is_own)


def _with_garbled_sizes(findings: Sequence[Finding]) -> list[Finding]:
    """After a collective has failed, a size beyond the whole GPU was read from its buffer."""
    result, collective_failed = [], False
    for finding in findings:
        garbled = collective_failed and exceeds_the_device(finding.line)
        result.append(replace(finding, rule=GARBLED_SIZE) if garbled else finding)
        collective_failed |= finding.rule.kind == Reason.COMMUNICATION and finding.rule.fatal
    return result


def _root_cause(findings: Sequence[Finding], story: Story) -> Finding | None:
    drivers_error = _drivers_error(findings)
    if drivers_error and drivers_error.rule.kind == Reason.CONFIGURATION:
        # Workers then die and lose each other, which explains nothing.
        end = findings.index(drivers_error) + 1
        findings = [*findings[:end], *(f for f in findings[end:] if f.rule.weight is Weight.CAUSE)]
    cause = _weightiest(findings)
    if not cause:
        return None
    if cause.rule.kind == Reason.GPU_MEMORY:
        return _later_cause(findings, story) or cause
    if cause.rule.kind == Reason.COMMUNICATION:
        return next((f for f in findings if f.rule is GARBLED_SIZE), cause)
    return cause


def _weightiest(findings: Sequence[Finding]) -> Finding | None:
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


def _drivers_error(findings: Sequence[Finding]) -> Finding | None:
    """The exception that Hydra reported last, at the end of its chain."""
    banners = [index for index, f in enumerate(findings) if f.rule is HYDRA_BANNER]
    error = None
    for finding in findings[banners[-1] :] if banners else ():
        if finding.source != findings[banners[-1]].source or finding.rule.weight is Weight.ECHO:
            continue
        if error and "above exception" not in finding.aside:
            break
        error = finding
    return error


def _later_cause(findings: Sequence[Finding], story: Story) -> Finding | None:
    """What ended a run that had run out of GPU memory, if that was not its consequence."""
    drivers_error = _drivers_error(findings)
    end = findings.index(drivers_error) + 1 if drivers_error else len(findings)
    shortages = [f for f in findings[:end] if f.rule.kind == Reason.GPU_MEMORY]
    if not shortages:  # a worker's lines came after the driver's
        return drivers_error if drivers_error and _is_independent(drivers_error) else None
    shortage = shortages[-1]
    later = [f for f in findings[findings.index(shortage) + 1 : end] if not _is_raylets(f)]
    if shortage in story.before_last_step:
        since_step = [f for f in later if f in story.latest and f.rule.kind != Reason.TIMEOUT]
        if other := _weightiest([f for f in since_step if f.rule.weight is not Weight.ECHO]):
            return other
    for finding in later:
        if finding.rule.weight is Weight.CAUSE and finding.rule.fatal and _is_independent(finding):
            return finding
    last = _weightiest([f for f in later if f.rule.weight is Weight.EXCEPTION])
    if not last or not (last is drivers_error or (story.is_uncaught(last) and not last.aside)):
        return None
    # The process that ran out went on to something else, or only a warning said that it ran out.
    same_process = last.source == shortage.source and not last.aside
    lived_on = same_process or not any(f.rule.fatal for f in shortages)
    return last if _is_independent(last) or (lived_on and _BUG.search(last.line)) else None


def _is_independent(finding: Finding) -> bool:
    return finding.rule.kind not in _MAY_FOLLOW_GPU_MEMORY


def _is_raylets(finding: Finding) -> bool:
    """Ray's own trouble with a disk does not end a run."""
    return finding.rule.kind == Reason.DISK and "(raylet" in finding.line[:40]


def _ray_header(cause: Finding, findings: Sequence[Finding]) -> list[Finding]:
    """Ray names the remote call in a line above the traceback."""
    at = findings.index(cause)
    return [f for f in findings[at - 1 : at] if f.rule.weight is Weight.ECHO]


def _stage(cause: Finding, findings: Sequence[Finding]) -> Stage | None:
    if cause.rule.stage or cause.rule.by_scheduler:
        return cause.rule.stage
    header = [f.stage for f in _ray_header(cause, findings)]
    # A warning from NCCL has no traceback; the exception that it leads to has.
    later = (f.stage for f in findings[findings.index(cause) :] if f.stage)
    return outer_stage(cause.stage, *header) or next(later, None)


def _evidence(cause: Finding, findings: Sequence[Finding]) -> list[str]:
    agreeing = [f.line for f in findings if f.rule.kind == cause.rule.kind != Reason.UNKNOWN]
    whole = map(hidden, (cause.line, *cause.frames, *agreeing))
    lines = (line[:MAX_EVIDENCE_CHARACTERS] for line in whole)
    return list(dict.fromkeys(lines))[:MAX_EVIDENCE_LINES]


def _was_stopped(exit_code: int | None) -> bool:
    return exit_code == TIMEOUT_COMMAND_EXIT_CODE or bool(_signal_name(exit_code))


def _gave_up(exit_code: int | None) -> bool:
    return bool(exit_code) and not _was_stopped(exit_code)


def _signal_name(exit_code: int | None) -> str | None:
    """Python reports a signal as -n, and a shell as 128 + n."""
    if exit_code is None:
        return None
    number = -exit_code if exit_code < 0 else exit_code - 128
    return next((known.name for known in signal.Signals if known == number < 32), None)
