"""What is remembered while a log is read: its findings, and each unfinished traceback."""

import re
from dataclasses import dataclass

from ...protocols.vocabulary import Stage
from .classify import Mark, outer_stage
from .root_cause import Finding
from .rules import CUDA_CALL, OTHER_EXCEPTION, PINNED_MEMORY, REFUSED_SETTING, LogRule

# Ray forwards each process's lines with a delay, so one step after an error proves nothing.
STEPS_TO_RECOVER = 2


class Findings:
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
class Traceback:
    """The frames that one process has printed so far, as far as they bear on a diagnosis."""

    stage: Stage | None = None
    stage_line: str = ""
    last_frame: Mark = Mark.FRAME
    last_frame_line: str = ""
    ignored: bool = False
    begun: bool = False

    def followed_by(self, mark: Mark, stage: Stage | None, line: str) -> "Traceback":
        if mark is Mark.IGNORED_TRACEBACK:
            return Traceback(ignored=True)
        if mark is Mark.TRACEBACK:
            return Traceback(ignored=self.ignored and not self.begun, begun=True)
        self.last_frame, self.last_frame_line = mark, line
        if stage and outer_stage(stage, self.stage) != self.stage:
            self.stage, self.stage_line = stage, line
        return self

    def ended_by(self, rule: LogRule, stage: Stage | None, line: str) -> Finding:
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
