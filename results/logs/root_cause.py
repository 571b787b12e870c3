"""Choose the root cause among the failures that a log shows: what ended the run decides."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from ...protocols.secrets import hidden
from ...protocols.vocabulary import Reason
from . import advice, gpu_memory
from .log_rule import Finding, LogRule, Situation, Weight
from .rules import GARBLED_SIZE, HYDRA_BANNER, OTHER_EXCEPTION, UNSCHEDULABLE
from .survival import TIMEOUT_EXIT_CODE, Story, failed_despite_exit_0, may_have_ended, signal_name
from .tracebacks import describe_root, parts_of, place_of

_MAX_EVIDENCE_LINES = 6
_MAX_EVIDENCE_CHARACTERS = 1000

# The kinds of failure that a lack of GPU memory cannot lead to.
_UNRELATED = set(Reason) - {Reason.GPU_MEMORY, Reason.COMMUNICATION, Reason.TIMEOUT, Reason.UNKNOWN}
# A program's own mistake, but not the kinds that Python's teardown prints.
_BUG = re.compile(
    r"\b(?:Assertion|Attribute|Index|Key|Name|NotImplemented|Permission|Type|Value|ZeroDivision)"
    r"Error\b(?!: '/|.*(?:NoneType|closed file))"
    r"|\bFileNotFoundError: .*: '(?!/tmp/|/dev/shm/|/psm_)"
)
# Exceptions that look like bugs, unless the run's settings explain them.
_TEXT_FOR_A_NUMBER = re.compile(r"\b(?:Type|Value|Validation)Error\b.*(?:\bstr\b|'')")
_NUMBER_KEY = re.compile(
    r"(?:size|len|length|_gpu|_node|nodes|rank|alpha|lr|freq|steps|epochs|seqs|tokens|workers"
    r"|utilization|coeff?|ratio|temperature|seed|\.n|top_[pk])$"
)
_BATCH_OF_ZERO = re.compile(
    r"ZeroDivisionError: integer|range\(\) arg 3 must not be zero|split_size can only be 0"
)
_WORKERS_START = re.compile(r'/verl/workers/[^"]*", line \d+, in __init__')
_LIBRARY = re.compile(r"/(?:(?:site|dist)-packages|verl|recipe|vllm|sglang|megatron|torch)/")
_SCORING = re.compile(r"/(?:reward_score|math_verify|sympy)/|reward\w*\.py|, in \w*compute_score")
_EMPTY_NUMBER = LogRule(Reason.CONFIGURATION, Weight.EXCEPTION, "", "empty_override")
_BATCH_BELOW_GPUS = LogRule(Reason.CONFIGURATION, Weight.EXCEPTION, "", "batch_below_gpus")


@dataclass(frozen=True)
class Diagnosis:
    """Why a run failed, where, and what to do about it."""

    kind: Reason
    stage: str | None
    evidence: list[str]  # the deciding line first
    advice: str
    code: str  # names the cause; unlike the advice, it stays the same from release to release


def judge(story: Story, exit_code: int | None, run: Situation) -> Diagnosis:
    """Diagnose a run from what its log showed, and from its exit code if that is known."""
    findings = may_have_ended(story, exit_code)
    cause = _root_cause(findings, story)
    if cause and (exit_code != 0 or failed_despite_exit_0(findings, story)):
        found = _diagnosis(cause, findings, story, run)
        if exit_code == 0 and not cause.rule.by_scheduler:
            return replace(found, advice=f"{found.advice} {advice.HIDDEN_EXIT_CODE}")
    elif killed_by := signal_name(exit_code):
        text = advice.KILLED.format(signal=killed_by)
        found = Diagnosis(Reason.UNKNOWN, run.stage, [], text, "killed")
    elif exit_code:
        kind = Reason.TIMEOUT if exit_code == TIMEOUT_EXIT_CODE else Reason.UNKNOWN
        found = Diagnosis(kind, run.stage, [], advice.worded(kind, run), str(kind))
    else:
        found = _without_a_cause(story, exit_code, run)
    if found.kind == Reason.TIMEOUT:
        errors = list(takewhile(lambda f: not f.rule.by_scheduler, story.latest))
        return _behind_time_limit(found, errors, story, run)
    wait = _wait(story, run)
    if not wait or exit_code == 0 or found.kind not in (Reason.UNKNOWN, Reason.NONE):
        return found
    waited = _diagnosis(wait, [], story, run)
    if signal_name(exit_code) or (cause and cause.rule.by_scheduler):
        # Someone stopped it, perhaps too early to tell.
        return replace(found, advice=f"{found.advice} It was still waiting. {waited.advice}")
    return waited if wait.rule is UNSCHEDULABLE and not cause else found


def _diagnosis(
    cause: Finding, findings: Sequence[Finding], story: Story, run: Situation
) -> Diagnosis:
    """The diagnosis for a run that this cause ended."""
    rule, empty_keys = cause.rule, run.settings.empty_keys
    # A wrong setting fails before the first step, and in the libraries that read it.
    frame = cause.raised_at
    in_library = not frame or (_LIBRARY.search(frame) and not _SCORING.search(frame))
    may_be_a_setting = in_library and run.activity.steps_done is None
    if rule is OTHER_EXCEPTION and may_be_a_setting:
        was_divided = run.settings.batches_below_gpu_count() or _WORKERS_START.search(frame)
        if _TEXT_FOR_A_NUMBER.search(cause.line) and any(map(_NUMBER_KEY.search, empty_keys)):
            rule = _EMPTY_NUMBER
        elif was_divided and _BATCH_OF_ZERO.search(cause.line):
            rule = _BATCH_BELOW_GPUS
    related = findings
    if rule.by_scheduler and rule.kind == Reason.HOST_MEMORY and cause in story.latest:
        related = story.latest
    parts = parts_of(cause, related)
    shown_stage, work = place_of(parts)
    stage = cause.rule.stage or shown_stage or run.stage
    frames = [frame for part in parts for frame in part.frames]
    deaths = [f.line for f in related if f.rule.code == "data_worker_died"]
    situation = replace(run, stage=stage, work=work, line=cause.line, context=(*frames, *deaths))
    sentences = [advice.worded(rule.code, situation)]
    if rule.kind == Reason.GPU_MEMORY and (check := gpu_memory.other_processes(situation)):
        sentences = [check, "Otherwise:", *sentences]
    is_unexplained = rule.kind == Reason.UNKNOWN or rule is not cause.rule
    needs_quote = is_unexplained or rule.code in ("refused_setting", "server_options")
    if needs_quote and (quote := describe_root(cause, findings)):
        sentences = [sentences[0] if rule.cause else advice.NO_KNOWN_CAUSE, quote]
    is_suspect = rule.kind == Reason.UNKNOWN and may_be_a_setting
    if (rule.kind == Reason.CONFIGURATION or is_suspect) and empty_keys and not rule.by_scheduler:
        keys = " and ".join(empty_keys)
        sentences.append(
            f"The command gives no value for {keys}: is a shell variable unset? `set -u` finds it."
        )
    text = " ".join(sentences)
    return Diagnosis(rule.kind, situation.stage, _evidence(cause, findings), text, rule.code)


def situation_of(
    found: Diagnosis, story: Story, exit_code: int | None, run: Situation
) -> Situation:
    """The run as it was at the line that decided a diagnosis."""
    findings = may_have_ended(story, exit_code)
    deciding = (f for f in findings if _evidence(f, [])[:1] == found.evidence[:1])
    if (cause := next(deciding, None)) is None:
        return replace(run, stage=found.stage, line="".join(found.evidence[:1]))
    _, work = place_of(parts_of(cause, findings))
    return replace(run, stage=found.stage, work=work, line=cause.line)


def _wait(story: Story, run: Situation) -> Finding | None:
    """What the run was waiting for. A wait at start-up does not count once a step is done."""
    wait = story.waiting
    return None if wait and wait.rule.stage and run.activity.steps_done is not None else wait


def judge_timeout(story: Story, run: Situation) -> Diagnosis:
    """Diagnose a run that rlvram's time limit ended. No line marks where its teardown begins."""
    stalls = ("stalled_collective", "ranks_missing")
    errors = [f for f in story.latest if f.rule.weight is Weight.CAUSE or f.rule.code in stalls]
    limit = Diagnosis(Reason.TIMEOUT, run.stage, [], advice.worded("timeout", run), "timeout")
    found = _behind_time_limit(limit, errors, story, run)
    is_timeout = found.kind == Reason.TIMEOUT
    return found if is_timeout else replace(found, kind=Reason.TIMEOUT, code="hung")


def _behind_time_limit(
    limit: Diagnosis, errors: Sequence[Finding], story: Story, run: Situation
) -> Diagnosis:
    """Diagnose the error or wait at which the run hung, or return `limit` if it did not hang."""
    failed = any(f.rule.fatal for f in errors)
    uncaught = [f for f in errors if f.rule.weight is Weight.EXCEPTION and story.is_uncaught(f)]
    wait = None if failed else _wait(story, run)
    cause = wait or _root_cause(errors if failed else uncaught, story)
    if not cause:
        return limit
    found = _diagnosis(cause, errors, story, run)
    evidence = [*found.evidence[: _MAX_EVIDENCE_LINES - 1], *limit.evidence[:1]]
    is_known = found.kind not in (Reason.UNKNOWN, Reason.TIMEOUT)
    has_ended = any(f.rule.ends_run for f in errors) or _first_ranks_error(errors, story) is cause
    if has_ended or (is_known and (wait or cause.rule.fatal)):
        kind, code = (found.kind, found.code) if is_known else (Reason.TIMEOUT, "hung")
        return Diagnosis(kind, found.stage, evidence, f"{advice.HUNG} {found.advice}", code)
    text = f"{advice.PERHAPS_HUNG} {found.advice} {advice.ONLY_SLOW}"
    return Diagnosis(Reason.TIMEOUT, found.stage, evidence, text, "perhaps_hung")


def _without_a_cause(story: Story, exit_code: int | None, run: Situation) -> Diagnosis:
    doubtful = [f for f in story.in_sample if f.rule.fatal]
    if doubtful and exit_code == 0 and not story.finished:
        # The error may be generated text or real, so neither success nor failure is proven.
        text = f"{advice.worded(Reason.UNKNOWN, run)} {advice.HIDDEN_EXIT_CODE}"
        return Diagnosis(Reason.UNKNOWN, run.stage, _evidence(doubtful[0], []), text, "unknown")
    for finding in (*story.before_last_step, *story.survived):
        if finding.rule.fatal and finding.rule.weight is Weight.CAUSE:
            return Diagnosis(Reason.NONE, None, _evidence(finding, []), advice.SURVIVED, "survived")
    return Diagnosis(Reason.NONE, None, [], advice.worded("none", run), "none")


def _root_cause(findings: Sequence[Finding], story: Story) -> Finding | None:
    drivers_error = _drivers_error(findings)
    if drivers_error and drivers_error.rule.kind == Reason.CONFIGURATION:
        # Workers then die and lose each other, which explains nothing.
        end = findings.index(drivers_error) + 1
        findings = [*findings[:end], *(f for f in findings[end:] if f.rule.weight is Weight.CAUSE)]
    cause = _most_telling(findings)
    if not cause:
        return None
    if cause.rule.kind == Reason.GPU_MEMORY:
        return _later_cause(findings, story) or cause
    if cause.rule.kind == Reason.COMMUNICATION:
        cause = next((f for f in findings if f.rule is GARBLED_SIZE), cause)
    if cause.rule is OTHER_EXCEPTION and drivers_error and drivers_error.rule is OTHER_EXCEPTION:
        return drivers_error  # workers may raise more as they are torn down
    if cause.rule.kind == Reason.COMMUNICATION or cause.rule is OTHER_EXCEPTION:
        return _first_ranks_error(findings[: findings.index(cause) + 1], story) or cause
    return cause


def _first_ranks_error(findings: Sequence[Finding], story: Story) -> Finding | None:
    """The exception that ended the first rank to fail, after which the other ranks fail too."""
    # torch marks an exception with the rank only if it ends that rank.
    ranks = [f for f in findings if f.source.startswith("[rank") and f in story.latest]
    if not ranks or not ranks[0].header:
        return None
    last = [f for f in ranks if f.source == ranks[0].source and f.header][-1]
    is_own = last.rule.weight is Weight.EXCEPTION and last.rule.kind != Reason.COMMUNICATION
    return last if is_own else None


def _most_telling(findings: Sequence[Finding]) -> Finding | None:
    """The finding that explains the most. Of exceptions the last counts, and else the first."""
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
        return drivers_error if drivers_error and drivers_error.rule.kind in _UNRELATED else None
    shortage = shortages[-1]
    later = list(findings[findings.index(shortage) + 1 : end])
    # Ray's own trouble with a disk does not end a run.
    later = [f for f in later if not (f.rule.kind == Reason.DISK and "(raylet" in f.line[:40])]
    if shortage in story.before_last_step:
        since_step = [f for f in later if f in story.latest and f.rule.kind != Reason.TIMEOUT]
        if other := _most_telling([f for f in since_step if f.rule.weight is not Weight.ECHO]):
            return other
    causes = (f for f in later if f.rule.weight is Weight.CAUSE and f.rule.fatal)
    if unrelated := next((f for f in causes if f.rule.kind in _UNRELATED), None):
        return unrelated
    last = _most_telling([f for f in later if f.rule.weight is Weight.EXCEPTION])
    if not last or not (last is drivers_error or (story.is_uncaught(last) and not last.aside)):
        return None
    # The process that ran out went on to something else, or only a warning said that it ran out.
    same_process = last.source == shortage.source and not last.aside
    lived_on = same_process or not any(f.rule.fatal for f in shortages)
    return last if last.rule.kind in _UNRELATED or (lived_on and _BUG.search(last.line)) else None


def _evidence(cause: Finding, findings: Sequence[Finding]) -> list[str]:
    agreeing = [f.line for f in findings if f.rule.kind == cause.rule.kind != Reason.UNKNOWN]
    raised_at = [cause.raised_at] if cause.raised_at and cause.rule.kind == Reason.UNKNOWN else []
    whole = map(hidden, (cause.line, *cause.frames, *raised_at, *agreeing))
    lines = (line[:_MAX_EVIDENCE_CHARACTERS] for line in whole)
    return list(dict.fromkeys(lines))[:_MAX_EVIDENCE_LINES]
