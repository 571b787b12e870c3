"""Collect a log's failures, following each process's tracebacks and printed samples."""

import re
from dataclasses import dataclass
from typing import TypeVar

from .classify import CUES, STEP_CUES, Mark, Meaning, cued, meaning_of, outer_stage
from .lines import printable, shortened, source_of
from .root_cause import Finding
from .rule import LogRule
from .rules_program import OTHER_EXCEPTION, REFUSED_SETTING
from .rules_resources import CUDA_CALL, PINNED_MEMORY

# Ray forwards each process's lines with a delay, so one step after an error proves nothing.
STEPS_TO_RECOVER = 2
MAX_PROCESSES_FOLLOWED = 64
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"000000000")

_Value = TypeVar("_Value")


class _Findings:
    """The first and the last finding of each rule, and the last steps that followed a finding."""

    def __init__(self) -> None:
        self._by_rule: dict[str, list[tuple[int, Finding]]] = {}
        self._count = 0
        self._new_steps: list[str] = []
        self.steps: list[str] = []
        self._count_before_steps = 0

    @property
    def awaits_steps(self) -> bool:
        return self._count > self._count_before_steps

    def add(self, finding: Finding) -> None:
        self._count += 1
        self._by_rule.setdefault(finding.rule.pattern, [])[1:] = [(self._count, finding)]
        self._new_steps = []

    def add_step(self, line: str) -> None:
        self._new_steps.append(line)
        if len(self._new_steps) == STEPS_TO_RECOVER:
            self.steps, self._count_before_steps = self._new_steps, self._count

    def in_order(self) -> list[Finding]:
        earlier, recent = self.around_steps()
        return earlier + recent

    def around_steps(self) -> tuple[list[Finding], list[Finding]]:
        numbered = sorted(entry for entries in self._by_rule.values() for entry in entries)
        return (
            [finding for number, finding in numbered if number <= self._count_before_steps],
            [finding for number, finding in numbered if number > self._count_before_steps],
        )


@dataclass
class _Traceback:
    stage: str | None = None
    stage_line: str = ""
    last_frame: Mark = Mark.FRAME
    last_frame_line: str = ""
    ignored: bool = False
    begun: bool = False

    def followed_by(self, mark: Mark, stage: str | None, line: str) -> "_Traceback":
        if mark is Mark.IGNORED_TRACEBACK:
            return _Traceback(ignored=True)
        if mark is Mark.TRACEBACK:
            return _Traceback(ignored=self.ignored and not self.begun, begun=True)
        self.last_frame, self.last_frame_line = mark, line
        if stage and outer_stage(stage, self.stage) != self.stage:
            self.stage, self.stage_line = stage, line
        return self

    def ended_by(self, rule: LogRule, stage: str | None, line: str) -> Finding:
        frames = [self.stage_line]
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
        return Finding(rule, line, outer_stage(self.stage, stage), tuple(filter(None, frames)))


class LogReader:
    def __init__(self) -> None:
        self.fatal_count = 0
        self.findings = _Findings()
        self.in_sample = _Findings()  # dropped when the sample proves to be one, by ending
        self._open_samples: dict[str, str] = {}
        self._tracebacks: dict[str, _Traceback] = {}

    def read(self, block: bytes) -> None:
        # Most of a long log is a few lines with changing figures: read each shape once.
        shapes = block.translate(_DIGITS_TO_ZERO).split(b"\n")
        distinct = set(shapes)
        meanings = _meanings(distinct, CUES)
        if self.findings.awaits_steps or any(meaning.rule for meaning in meanings.values()):
            meanings |= _meanings(distinct, STEP_CUES)
        if not meanings:
            return
        for shape, raw in zip(shapes, block.split(b"\n"), strict=True):
            if meaning := meanings.get(shape):
                self._take(meaning, raw)

    def kept_lines(self) -> list[str]:
        def lines(findings: list[Finding]) -> list[str]:
            return [line for finding in findings for line in (*finding.frames, finding.line)]

        earlier, recent = self.findings.around_steps()
        sample = lines(self.in_sample.in_order())
        openings = self._open_samples.values() if sample else ()
        return [*lines(earlier), *self.findings.steps, *lines(recent), *openings, *sample]

    def _take(self, meaning: Meaning, raw: bytes) -> None:
        if meaning.mark is Mark.STEP:
            if self.findings.awaits_steps:
                self.findings.add_step(printable(raw))
            return
        line = printable(raw)
        source = source_of(line)
        traceback = self._tracebacks.pop(source, None) or _Traceback()
        if meaning.rule:
            self._record(traceback.ended_by(meaning.rule, meaning.stage, line), source, traceback)
        elif meaning.mark is Mark.SAMPLE_START:
            _remember(self._open_samples, source, line)
            self.in_sample = _Findings()
        elif meaning.mark is Mark.SAMPLE_END:
            if self._open_samples.pop(source, None):
                self.in_sample = _Findings()
        elif meaning.mark:
            followed = traceback.followed_by(meaning.mark, meaning.stage, line)
            _remember(self._tracebacks, source, followed)

    def _record(self, finding: Finding, source: str, traceback: _Traceback) -> None:
        rule = finding.rule
        if traceback.ignored and not (rule.ends_run or rule.at_any_level):
            return
        if rule.unless and re.search(rule.unless, finding.line):
            return
        if source in self._open_samples:
            self.in_sample.add(finding)
        else:
            self.findings.add(finding)
            self.fatal_count += rule.fatal


def _remember(by_source: dict[str, _Value], source: str, value: _Value) -> None:
    by_source[source] = value
    if len(by_source) > MAX_PROCESSES_FOLLOWED:
        del by_source[next(iter(by_source))]


def _meanings(shapes: set[bytes], cues: tuple[bytes, ...]) -> dict[bytes, Meaning]:
    found = ((shape, meaning_of(shortened(shape))) for shape in set(cued(shapes, cues)))
    return {shape: meaning for shape, meaning in found if meaning}
