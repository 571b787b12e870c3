"""Say why a run failed, from its log: streamed, and in bounded memory."""

import copy
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any

from ...frameworks.log_format import both_ends
from ...protocols.vocabulary import SCRIPT_LINE
from .activity import STEP_CUES, Activity
from .classify import (
    WENT_ON_LINE,
    Mark,
    Meaning,
    is_unfinished_bar,
    may_end_traceback,
    meanings_of,
    printable,
    shortened,
    source_of,
)
from .log_rule import Finding, Situation, Weight
from .logged_framework import LoggedFramework
from .root_cause import Diagnosis, judge, judge_timeout, situation_of
from .rules import CUES, OTHER_EXCEPTION
from .survival import Story, StoryBuilder, Waiting
from .tracebacks import Traceback, detail_of

BLOCK_BYTES = 256 * 1024
WENT_ON = WENT_ON_LINE.encode()
_SCRIPT_LINES = re.compile(re.escape(SCRIPT_LINE) + rb".*\n?")
_MAX_PROCESSES_FOLLOWED = 64
_LINES_BELOW_A_FRAME = 8  # its source, and the marks under that
_OTHER_EXCEPTION = Meaning(rule=OTHER_EXCEPTION)
_SIGNS_OF_LIFE = (Mark.WENT_ON, Mark.STEP, Mark.FINISH, Mark.SAMPLE_START, Mark.SAMPLE_END)
# The supervisor's notes, and what libraries print as Python exits.
_POSTSCRIPT = re.compile(r"^\[rlvram: |^wandb:|destroy_process_group\(\) was not called")
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"000000000")


class LogScanner:
    """Reads a log in chunks of any size. It can be asked for a diagnosis at any time."""

    def __init__(self) -> None:
        self.fatal_count = 0  # finished lines that report an error which a run does not survive
        self._unfinished_line = b""
        self._findings = StoryBuilder()
        self._in_sample = StoryBuilder()  # errors that may be generated text
        self._open_samples: dict[str, str] = {}  # the first line of each, by process
        self._tracebacks: dict[str, Traceback] = {}  # by process
        self._framework = LoggedFramework()
        self._activity = Activity()
        self._waiting = Waiting()
        self._lines_to_search = 0  # how many more lines may hold an exception without a cue
        self._awaits_detail: Finding | None = None
        self._went_on = False
        self._last_line = ""

    def feed(self, chunk: bytes) -> None:
        for start in range(0, len(chunk), BLOCK_BYTES):
            piece = chunk[start : start + BLOCK_BYTES].replace(b"\r", b"\n")
            block, newline, rest = (self._unfinished_line + piece).rpartition(b"\n")
            self._unfinished_line = both_ends(rest)
            if newline:
                self._read(block)

    def kept_lines(self) -> list[str]:
        """A bounded set of lines, without line ends, that gives the same diagnosis as the log."""
        log = self._finished()
        lines = [WENT_ON_LINE] if log._went_on else []
        lines += log._findings.lines()
        if sample := log._in_sample.lines():
            lines += [*log._open_samples.values(), *sample]
        story = log._story()
        if story.latest and not story.ends_with_finding and story.is_uncaught(story.latest[-1]):
            lines.append("...")  # that traceback was not the log's end
        for part in (log._framework, log._activity, log._waiting):
            lines += part.kept_lines()
        return lines

    def diagnosis(
        self,
        exit_code: int | None = None,
        *,
        settings: Mapping[str, Any] | None = None,
        stage: str | None = None,
        command: Sequence[str] = (),
        timed_out: bool = False,
    ) -> Diagnosis:
        """Diagnose the log as if it ended here.

        `settings` are a campaign's columns, and `stage` is the last one that the run reported. Its
        `command` may show the framework where the log does not. With `timed_out`, rlvram's own
        time limit ended the run: the kind is `timeout`, and the advice names any hang.
        """
        log = self._finished()
        log._framework.read_signs(" ".join(command).encode(errors="ignore"))
        story, run = log._story(), log._run(settings or {}, stage)
        return judge_timeout(story, run) if timed_out else judge(story, exit_code, run)

    def situation(self, found: Diagnosis, exit_code: int | None = None) -> Situation:
        """What the run was doing at the line that decided this log's diagnosis."""
        log = self._finished()
        return situation_of(found, log._story(), exit_code, log._run({}, None))

    def _run(self, settings: Mapping[str, Any], stage: str | None) -> Situation:
        return Situation(
            self._framework.settings(settings),
            stage,
            activity=self._activity,
            framework_is_known=self._framework.name is not None,
        )

    def _story(self) -> Story:
        return self._findings.story(self._in_sample, self._last_line, self._waiting.finding)

    def _finished(self) -> "LogScanner":
        """A copy in which the log ends here, so that an unfinished line can still go on."""
        finished = copy.deepcopy(self)
        finished._read(self._unfinished_line)
        return finished

    def _read(self, block: bytes) -> None:
        # Most of a long log is a few lines with changing figures: read each shape once.
        shapes = block.translate(_DIGITS_TO_ZERO).split(b"\n")
        distinct = b"\n".join([*set(shapes), b""])
        if SCRIPT_LINE in distinct:
            self._read(_SCRIPT_LINES.sub(b"", block))
            return
        self._last_line = _last_line(block) or self._last_line
        self._framework.read(block, distinct)
        self._activity.read(block, distinct)
        meanings = meanings_of(distinct, CUES)
        if self._awaits_steps or any(m.rule or m.mark is Mark.FINISH for m in meanings.values()):
            meanings |= meanings_of(distinct, STEP_CUES)
        if not (meanings or self._follows_each_line):
            return
        step, awaits_steps, follows = Mark.STEP, self._awaits_steps, self._follows_each_line
        # Few lines are needed whole, so they are cut from the block one by one.
        starts = list(accumulate(map(len, shapes), initial=0))  # not counting newlines
        for index, meaning in enumerate(map(meanings.get, shapes)):
            if not (follows or (meaning and (awaits_steps or meaning.mark is not step))):
                continue
            raw = block[starts[index] + index : starts[index + 1] + index]
            if follows:
                meaning = self._follow(meaning, raw)
            if meaning and (awaits_steps or meaning.mark is not step):
                self._take(meaning, raw)
            awaits_steps, follows = self._awaits_steps, self._follows_each_line

    @property
    def _awaits_steps(self) -> bool:
        is_waiting = self._waiting.finding is not None
        return self._findings.awaits_steps or self._in_sample.awaits_steps or is_waiting

    @property
    def _follows_each_line(self) -> bool:
        return bool(self._lines_to_search or self._waiting.finding or self._awaits_detail)

    def _follow(self, meaning: Meaning | None, raw: bytes) -> Meaning | None:
        """Read a line after a wait, a frame or a colon, where it matters even without a cue."""
        if self._awaits_detail and printable(raw):
            finding, self._awaits_detail = self._awaits_detail, None
            if not meaning and (detail := detail_of(finding, raw)):
                finding.detail.append(detail)
        rule = meaning.rule if meaning else None
        if self._waiting.finding and not (rule and rule.weight is Weight.WAIT):
            line = printable(raw)
            self._waiting.followed_by(line, source_of(line), bool(rule and rule.ends_run))
        if not self._lines_to_search:
            return meaning
        self._lines_to_search -= 1
        if meaning or not may_end_traceback(shortened(raw.translate(_DIGITS_TO_ZERO))):
            return meaning
        traceback = self._tracebacks.get(source_of(printable(raw)))
        return _OTHER_EXCEPTION if traceback and traceback.raised_at else None

    def _take(self, meaning: Meaning, raw: bytes) -> None:
        if meaning.mark in _SIGNS_OF_LIFE:
            self._waiting.end()
        if meaning.mark is Mark.WENT_ON:
            self._went_on, self._findings, self._in_sample = True, StoryBuilder(), StoryBuilder()
        elif meaning.mark is Mark.STEP:
            self._findings.add_step(printable(raw))
            self._in_sample = StoryBuilder()
        elif meaning.mark is Mark.FINISH:
            if not is_unfinished_bar(line := printable(raw)):
                self._findings.add_finish(line)
                self._in_sample = StoryBuilder()
        elif meaning.rule and meaning.rule.weight is Weight.WAIT:
            line = printable(raw)
            wait = Traceback().ended_by(meaning.rule, meaning, line, source_of(line))
            if not meaning.rule.is_void(line):
                self._waiting.begin(wait, self._findings.ended_by_scheduler)
        else:
            self._take_from_process(meaning, raw)

    def _take_from_process(self, meaning: Meaning, raw: bytes) -> None:
        line = printable(raw)
        source = source_of(line)
        traceback = self._tracebacks.pop(source, None) or Traceback()
        if meaning.rule:
            finding = traceback.ended_by(meaning.rule, meaning, line, source)
            rule = finding.rule
            is_ignored = traceback.ignored and not (rule.ends_run or rule.at_any_level)
            if not (is_ignored or rule.is_void(line)):
                in_sample = source in self._open_samples
                (self._in_sample if in_sample else self._findings).add(finding)
                if rule.fatal and not in_sample:
                    self.fatal_count += 1
            self._awaits_detail = finding if line.endswith(":") else None
            _remember(self._tracebacks, source, Traceback(previous=finding))
        elif meaning.mark is Mark.SAMPLE_START:
            _remember(self._open_samples, source, line)
            self._in_sample = StoryBuilder()
        elif meaning.mark is Mark.SAMPLE_END:
            if self._open_samples.pop(source, None):
                self._in_sample = StoryBuilder()
        else:
            _remember(self._tracebacks, source, traceback.followed_by(meaning, line))
            self._lines_to_search = _LINES_BELOW_A_FRAME


def scan(chunks: Iterable[bytes]) -> LogScanner:
    scanner = LogScanner()
    for chunk in chunks:
        scanner.feed(chunk)
    return scanner


def _last_line(block: bytes) -> str:
    """The block's last line that has any text and is not a postscript."""
    end = len(block.rstrip(b"\n"))
    while end > 0:
        start = block.rfind(b"\n", 0, end) + 1
        line = printable(block[start:end])
        if line and not _POSTSCRIPT.search(line):
            return line
        end = start - 1
    return ""


def _remember(by_source: dict[str, Any], source: str, value: Any) -> None:
    by_source[source] = value
    if len(by_source) > _MAX_PROCESSES_FOLLOWED:
        del by_source[next(iter(by_source))]
