"""What is remembered while a log is read: its findings, and each unfinished traceback."""

import re
from dataclasses import dataclass

from ...protocols.vocabulary import Reason, Stage
from .classify import Mark, Meaning, message_of
from .frames import inner_work, outer_stage
from .gpu_memory import exceeds_the_device, requested_gib
from .log_rule import ORIGIN, Finding, LogRule, Weight, Work
from .root_exception import first_of_chain
from .rules import ABSURD_SIZE, CUDA_CALL, GARBLED_SIZE, OTHER_EXCEPTION, PINNED_MEMORY
from .setup_rules import REFUSED_SETTING

_ABSURD_GIB = 100_000  # attention over a long video can truly ask for thousands
_IMPOSSIBLE_SIZE = re.compile(r"with negative dimension|size calculation overflowed")
_LOG_LEVEL = re.compile(r"\b(?:CRITICAL|ERROR|WARNING|INFO|DEBUG)\b")


@dataclass(frozen=True)
class Story:
    """A log's findings, grouped by how much progress followed them.

    Ray forwards each process's lines with a delay, so one step after an error proves little.
    """

    survived: list[Finding]  # two steps followed, or the end of training
    before_last_step: list[Finding]
    latest: list[Finding]
    in_sample: list[Finding]  # printed inside a generated sample, so they may not be real
    finished: bool  # training had ended before the latest ones
    ends_with_finding: bool
    waiting: Finding | None  # what the run was last known to wait for

    def is_uncaught(self, finding: Finding) -> bool:
        """Whether it looks like the exception with which the main program ended."""
        if "pid=" in finding.source or finding.aside.startswith("Exception in thread"):
            return False
        if finding.header or finding.line.startswith(("SyntaxError", "IndentationError")):
            return True
        # Ray puts the remote traceback inside the message of its own exception.
        findings = [*self.survived, *self.before_last_step, *self.latest, *self.in_sample]
        before = findings[: findings.index(finding)][-1:]
        return any(f.rule.weight is Weight.ECHO and f.header and not f.source for f in before)


class StoryBuilder:
    """Sorts findings into three periods, which the last two step lines divide.

    To bound its memory, it keeps only each rule's first and last finding in a period.
    """

    def __init__(self) -> None:
        self._periods: list[list[Finding]] = [[], [], []]
        self._progress = ["", ""]
        self._finish_line: str | None = None

    @property
    def awaits_steps(self) -> bool:
        """Whether a step line would change anything."""
        return bool(self._periods[1] or self._periods[2]) or self._finish_line in self._progress

    @property
    def ended_by_scheduler(self) -> bool:
        return any(finding.rule.by_scheduler for finding in self._periods[2])

    def add(self, finding: Finding) -> None:
        _add(self._periods[2], finding)

    def add_step(self, line: str) -> None:
        oldest, middle, latest = self._periods
        for finding in middle:
            _add(oldest, finding)
        self._periods, self._progress = [oldest, latest, []], [self._progress[1], line]

    def add_finish(self, line: str) -> None:
        """Count the end of training as two steps. Two more steps then start another training."""
        self.add_step(line)
        self.add_step(line)
        self._finish_line = line

    def lines(self) -> list[str]:
        first, second, third = ([x for f in period for x in f.lines()] for period in self._periods)
        return list(filter(None, [*first, self._progress[0], *second, self._progress[1], *third]))

    def story(self, in_sample: "StoryBuilder", last_line: str, waiting: Finding | None) -> Story:
        survived, middle, latest = self._periods
        finished = self._finish_line in self._progress
        at_end = any(
            last_line == last.line or message_of(last_line) in map(message_of, last.detail)
            for last in latest[-1:]
        )
        return Story(survived, middle, latest, in_sample._periods[2], finished, at_end, waiting)


def _add(findings: list[Finding], new: Finding) -> None:
    if len(same := [finding for finding in findings if finding.rule is new.rule]) > 1:
        findings.remove(same[1])
    findings.append(new)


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
            is_chained = "above exception" in line
            return Traceback(aside=line, origin=first_of_chain(self.previous) if is_chained else "")
        if meaning.mark is Mark.ORIGIN:
            self.origin = line.partition(ORIGIN)[2].strip() if self.aside else ""
            return self
        if meaning.mark is Mark.TRACEBACK:
            notice = Traceback() if self.begun else self
            header = "" if _LOG_LEVEL.search(line) else line
            return Traceback(
                header=header,
                aside=notice.aside,
                origin=notice.origin,
                ignored=notice.ignored,
                begun=True,
            )
        self.last_frame, self.last_frame_line = meaning.mark, line
        if 'File "' in line:
            self.raised_at = line
        if meaning.stage and outer_stage(meaning.stage, self.stage) != self.stage:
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
        stage = outer_stage(self.stage, meaning.stage)
        work = inner_work(Work.CRITIC_UPDATE if self.critic_line else meaning.work, self.work)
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
