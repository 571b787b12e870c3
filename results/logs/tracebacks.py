"""Follow a traceback through a log, and say where its error arose and what its root was."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from ...protocols.secrets import hidden
from ...protocols.vocabulary import Reason, Stage
from .classify import STAGE_FUNCTIONS, Mark, Meaning, is_exception, message_of, printable, source_of
from .log_rule import ORIGIN, Finding, LogRule, Weight, Work
from .memory_figures import exceeds_the_device, requested_gib
from .rules import (
    ABSURD_SIZE,
    CUDA_CALL,
    GARBLED_SIZE,
    OTHER_EXCEPTION,
    PINNED_MEMORY,
    REFUSED_SETTING,
)

_ABSURD_GIB = 100_000  # attention over a long video can truly ask for thousands
_IMPOSSIBLE_SIZE = re.compile(r"with negative dimension|size calculation overflowed")
_LOG_LEVEL = re.compile(r"\b(?:CRITICAL|ERROR|WARNING|INFO|DEBUG)\b")
_MAX_MESSAGE_CHARACTERS = 300
_PLACE = re.compile(r'File "([^"]{1,300})", line (\d{1,9})(?:,? in (\S{1,100}))?')
_LISTED = re.compile(rb"(?:\S{0,9}\([^()]{0,120}\)\S{0,9} |\[rank\d+\]: )?(?:\t|  |- )")
_SCORING_STAGES: dict[Work | None, Stage] = {
    Work.LOGITS: Stage.ACTOR_LOGPROB,
    Work.REWARD_MODEL: Stage.REWARD,
}
_NCCL_DETAIL = re.compile(r"\bnccl\w+Error: ")
_RELAYS = re.compile(r"Caught \w+ in ")  # torch prints the worker's own traceback below it


@dataclass
class Traceback:
    """The frames that one process has printed so far, as far as they bear on a diagnosis."""

    stage: Stage | None = None
    stage_line: str = ""
    work: Work | None = None
    work_line: str = ""
    critic_line: str = ""
    last_frame: Mark | None = None
    last_frame_line: str = ""
    raised_at: str = ""
    origin: str = ""
    previous: Finding | None = None  # the one that this process printed last
    header: str = ""
    aside: str = ""
    ignored: bool = False
    begun: bool = False

    def followed_by(self, meaning: Meaning, line: str) -> "Traceback":
        """The traceback after one more line, which may be this object or a new one."""
        if meaning.mark is Mark.IGNORED_TRACEBACK:
            return Traceback(ignored=True)
        if meaning.mark is Mark.ASIDE:
            earlier = self.previous if "above exception" in line else None
            origin = earlier.origin if earlier else ""
            # A wrapper such as Ray's is not the first exception of a chain.
            if earlier and not origin and earlier.rule.weight is not Weight.ECHO:
                origin = _quoted(earlier)
            return Traceback(aside=line, origin=origin)
        if meaning.mark is Mark.ORIGIN:
            self.origin = line.partition(ORIGIN)[2].strip() if self.aside else ""
            return self
        if meaning.mark is Mark.TRACEBACK:
            header = "" if _LOG_LEVEL.search(line) else line
            new = Traceback(header=header, begun=True)
            if not self.begun:  # Python's notice above the header belongs to this traceback
                new.aside, new.origin, new.ignored = self.aside, self.origin, self.ignored
            return new
        self.last_frame, self.last_frame_line = meaning.mark, line
        if 'File "' in line:
            self.raised_at = line
        if meaning.stage and _outer_stage(meaning.stage, self.stage) != self.stage:
            self.stage, self.stage_line = meaning.stage, line
        if meaning.work is Work.CRITIC_UPDATE:
            self.critic_line = line
        elif meaning.work:
            self.work, self.work_line = meaning.work, line
        return self

    def ended_by(self, rule: LogRule, meaning: Meaning, line: str, source: str) -> Finding:
        """The finding for the error that ends this traceback. Its frames may correct the rule."""
        frames = [self.stage_line, self.critic_line, self.work_line]
        if rule is CUDA_CALL and self.last_frame is Mark.PINNING:
            rule = PINNED_MEMORY
            frames.append(self.last_frame_line)
        elif (
            rule is OTHER_EXCEPTION
            and self.last_frame is Mark.SETTINGS_CHECK
            and re.search(REFUSED_SETTING.pattern, line)
        ):
            rule = REFUSED_SETTING
            frames.append(self.last_frame_line)
        elif self.work is Work.RECEIVING_OBJECTS and _IMPOSSIBLE_SIZE.search(line):
            rule = GARBLED_SIZE
        elif rule.kind in (Reason.GPU_MEMORY, Reason.HOST_MEMORY):
            if self.work is Work.RECEIVING_OBJECTS and exceeds_the_device(line):
                rule = GARBLED_SIZE
            elif requested_gib(line) >= _ABSURD_GIB:
                rule = ABSURD_SIZE
        stage = _outer_stage(self.stage, meaning.stage)
        work = _inner_work(Work.CRITIC_UPDATE if self.critic_line else meaning.work, self.work)
        return Finding(
            rule,
            line,
            source,
            stage,
            work,
            tuple(dict.fromkeys(filter(None, frames))),
            self.header,
            self.aside,
            self.raised_at,
            self.last_frame_line,
            self.origin,
        )


def _outer_stage(*stages: Stage | None) -> Stage | None:
    """Of the stages in one call stack, the one that the run was in."""
    return next((stage for stage in STAGE_FUNCTIONS if stage in stages), None)


def _inner_work(outer: Work | None, inner: Work | None) -> Work | None:
    """The work that two nested frames show together: usually that of the inner one."""
    # The critic runs the actor's code, so only an outer frame tells whose state it was.
    if outer is Work.CRITIC_UPDATE and inner in (Work.OPTIMIZER, Work.RELOADING):
        return Work.CRITIC_STATE
    return inner or outer


def place_of(parts: Sequence[Finding]) -> tuple[Stage | None, Work | None]:
    """The stage and the work that the parts of one error show together."""
    stage, work = _outer_stage(*(part.stage for part in parts)), None
    for part in parts:
        work = _inner_work(work, part.work)
    if stage == Stage.ROLLOUT:  # TRL scores its completions in the call that generates them
        stage = _SCORING_STAGES.get(work, stage)
    return stage, work


def parts_of(cause: Finding, findings: Sequence[Finding]) -> list[Finding]:
    """The findings whose frames show where the cause arose, the outermost first."""
    if cause not in findings:
        return [cause]
    at = findings.index(cause)
    if cause.rule.by_scheduler:
        # Slurm reports a kill for memory after the processes have reported their loss.
        deaths = [f for f in findings[:at] if f.rule.weight is Weight.DEATH and f.frames]
        if cause.rule.kind == Reason.HOST_MEMORY and deaths:
            return parts_of(deaths[-1], findings)
        return [cause]
    parts = [cause]
    for earlier, following in reversed(list(pairwise(findings[: at + 1]))):
        is_rays_header = following is cause and earlier.rule.weight is Weight.ECHO
        # A logger marks only the first line of a message with its process.
        is_unmarked = following is parts[0] and not following.source
        is_same_process = earlier.source == parts[0].source or is_unmarked
        if is_rays_header or (is_same_process and _are_one_error(earlier, parts[0])):
            parts.insert(0, earlier)
        elif is_same_process:
            break
    if any(part.stage for part in parts):
        return parts
    # A warning from NCCL or Ray has no traceback; the exception that it leads to has.
    later = findings[at + 1 :]
    return [*next(([f] for f in later if f.stage or (f.work and not cause.raised_at)), []), *parts]


def _are_one_error(earlier: Finding, later: Finding) -> bool:
    """Whether the later finding continues the message of the earlier one."""
    if later.header or earlier.rule.weight is Weight.CAUSE:
        return False
    if earlier.rule.weight is Weight.ECHO or _RELAYS.search(earlier.line):
        return True
    is_detail = later.rule.weight is Weight.ECHO or _NCCL_DETAIL.search(later.line)
    return not later.raised_at and bool(is_detail or not is_exception(later.line))


def detail_of(finding: Finding, raw: bytes) -> str:
    """The next line, if it is the first item of a list in the finding's message."""
    line = printable(raw)
    if source_of(line) != finding.source or not _LISTED.match(raw):
        return ""
    item = message_of(line)
    source = f"{finding.source}:" if finding.source.startswith("[") else finding.source
    return item and f"{source} - {item}".strip()


def _quoted(finding: Finding) -> str:
    whole = " ".join(map(message_of, (finding.line, *finding.detail)))
    message = hidden(whole)  # before it is cut, which could split a secret
    if len(message) > _MAX_MESSAGE_CHARACTERS:
        message = f"{message[:_MAX_MESSAGE_CHARACTERS]}..."
    if not (place := _PLACE.search(finding.raised_at)):
        return f"`{message}`"
    function = f", in {place[3]}" if place[3] else ""
    return f"`{message}`, raised at {place[1]}, line {place[2]}{function}"


def describe_root(cause: Finding, findings: Sequence[Finding]) -> str:
    """A sentence that quotes a failure's root exception, or "" if the log shows none."""
    if cause.rule.by_scheduler:
        return ""
    only_reports = cause.rule.weight in (Weight.DEATH, Weight.ECHO)
    if only_reports and (raised := [f for f in findings if f.rule.weight is Weight.EXCEPTION]):
        root, opening = raised[-1], "The log's last exception is"
    elif cause.rule.weight is Weight.EXCEPTION or (cause.raised_at and is_exception(cause.line)):
        is_root = cause.origin or not only_reports
        root, opening = cause, "The root exception is" if is_root else "It was reported as"
    else:
        return ""
    origin = f"{hidden(root.origin)}. It led to " if root.origin else ""
    return f"{opening} {origin}{_quoted(root)}."
