"""Which of a log's failures and waits may have ended the run, and which it outlived."""

import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...protocols.vocabulary import Reason
from .classify import message_of
from .log_rule import Finding, Weight
from .memory_figures import exceeds_the_device
from .rules import GARBLED_SIZE, HYDRA_BANNER

TIMEOUT_EXIT_CODE = 124  # of the `timeout` command
_EXCEPTION_TYPE = re.compile(r"\w*(?:Error|Exception)\b")
_RESTATED = "[rlvram: still waiting:] "
_LINES_BESIDE_A_WAIT = 10  # other processes' late output
_LINES_OF_A_TEARDOWN = 300

_PROGRESS = re.compile(
    r"\d%\||% Completed|srun: Step created"
    r"|(?i:\b(?:is up|(?:is|are) (?:now )?ready|joined|(?:start|launch)ing (?:\w+ )?train\w*)\b)"
)
# Ray's cluster grows, or a script's trace shows that it has left its loop for the trainer.
_MOVED_ON = re.compile(
    r"\(autoscaler\b.*(?:Resized to|Adding \d+ node)"
    r"|^\++ .*(?:verl\.trainer\.|torchrun |accelerate launch |ray job submit )"
)
_ENDING = re.compile(r"SIGTERM|SIGINT|Job step aborted|Traceback \(most recent|^Terminated")
_NO_SIGN_OF_PROGRESS = re.compile(r"\((?:autoscaler|raylet|gcs_server)\b|^\[rlvram: |^\+")
_WORKER = re.compile(r"\((?!TaskRunner|main_task)[^()]*pid=")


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
class Waiting:
    """The last wait in the log. Good runs wait too, so any later sign of progress ends it."""

    finding: Finding | None = None
    _lines_left: int = 0
    _is_ending: bool = False

    def begin(self, finding: Finding, run_has_ended: bool) -> None:
        if run_has_ended and not finding.line.startswith(_RESTATED):
            return  # in a teardown, processes wait for peers that have gone
        self.finding = replace(finding, line=finding.line.removeprefix(_RESTATED))
        self._lines_left, self._is_ending = _LINES_BESIDE_A_WAIT, False

    def end(self) -> None:
        self.finding = None

    def followed_by(self, line: str, source: str, ends_run: bool) -> None:
        """Take a later line that does not report a wait, and end the wait if it shows progress."""
        if _MOVED_ON.search(line):
            self.end()
        if not self.finding or _NO_SIGN_OF_PROGRESS.search(line):
            return
        if _PROGRESS.search(line):
            self.end()
        elif message_of(line):
            if not self._is_ending and (ends_run or _ENDING.search(line)):
                self._lines_left, self._is_ending = _LINES_OF_A_TEARDOWN, True
            self._lines_left -= 1
            other_worker_runs = source != self.finding.source and _WORKER.match(source)
            if self._lines_left < 0 or (other_worker_runs and not self._is_ending):
                self.end()

    def kept_lines(self) -> list[str]:
        return [_RESTATED + self.finding.line] if self.finding else []


def _not_survived(story: Story, exit_code: int | None) -> list[Finding]:
    """The findings after which the log shows no progress that can be trusted."""
    gave_up = bool(exit_code) and not _was_stopped(exit_code)
    sample_is_real = gave_up or any(f.rule is HYDRA_BANNER for f in story.in_sample)
    in_sample = [f for f in story.in_sample if sample_is_real or f.rule.by_scheduler]
    late = [f for f in story.before_last_step if exit_code != 0 or f.rule.by_scheduler]
    findings = [*late, *story.latest, *in_sample]
    if not exit_code and story.finished and not any(f.rule is HYDRA_BANNER for f in findings):
        # Training is over, so only a known cause or a dead child is more than noise from teardown.
        known = [f for f in findings if f.rule.fatal and f.rule.kind != Reason.UNKNOWN]
        causes = [f for f in known if f.rule.weight is Weight.CAUSE]
        return [f for f in findings if f.rule.by_scheduler or f in causes or _is_scripts_child(f)]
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


def _is_scripts_child(finding: Finding) -> bool:
    """Whether the job script's shell reports a dead child. A Ray worker's shell does not count."""
    return finding.rule.tells_exit_code and "pid=" not in finding.source


def _is_routine(finding: Finding, story: Story) -> bool:
    """Whether a run that is still going has already survived a similar error."""
    if finding in story.before_last_step and not finding.rule.fatal:
        return True
    earlier = [f for f in (*story.survived, *story.before_last_step) if f is not finding]
    alike = [f for f in earlier if f.rule is finding.rule]
    if finding.rule.ends_run or finding.rule.weight in (Weight.SYMPTOM, Weight.DEATH):
        return False
    if "pid=" in finding.source:  # had a worker not caught it, the driver would report it
        return any(f in story.survived or not f.rule.fatal for f in alike)
    own_type, *types = (_EXCEPTION_TYPE.findall(f.line)[:1] for f in (finding, *alike))
    return not finding.rule.fatal and own_type in types


def failed_despite_exit_0(findings: Sequence[Finding], story: Story) -> bool:
    if any(finding.rule.fatal or _is_scripts_child(finding) for finding in findings):
        return True
    return story.ends_with_finding and story.is_uncaught(story.latest[-1])


def may_have_ended(story: Story, exit_code: int | None) -> list[Finding]:
    """The findings that may have ended the run, in the order of the log."""
    kept: list[Finding] = []
    ended = has_failed = False
    for finding in _not_survived(story, exit_code):
        rule = finding.rule
        if rule.exit_codes and exit_code is not None and exit_code not in rule.exit_codes:
            continue
        if rule.only_first and has_failed:
            continue
        if rule.by_scheduler or not ended:  # what a run prints while it is torn down is noise
            kept.append(finding)
            is_own = rule.weight is not Weight.ECHO and not rule.only_first
            has_failed |= rule is HYDRA_BANNER or (rule.fatal and is_own)
        ended |= rule.by_scheduler
    stopped = ended or _was_stopped(exit_code)
    if stopped and not any(f.rule.fatal and not f.rule.by_scheduler for f in kept):
        # The run was alive until something ended it, so it had survived its own errors.
        return [f for f in kept if f.rule.fatal or f.rule.kind == Reason.HARDWARE]
    # After a collective has failed, a size beyond the whole GPU is garbage from its buffer.
    collective_failed = False
    for index, finding in enumerate(kept):
        if collective_failed and exceeds_the_device(finding.line):
            kept[index] = replace(finding, rule=GARBLED_SIZE)
        collective_failed |= finding.rule.kind == Reason.COMMUNICATION and finding.rule.fatal
    return kept


def _was_stopped(exit_code: int | None) -> bool:
    return exit_code == TIMEOUT_EXIT_CODE or bool(signal_name(exit_code))


def signal_name(exit_code: int | None) -> str | None:
    """The signal behind an exit code, which Python reports as -n and a shell as 128 + n."""
    if exit_code is None:
        return None
    number = -exit_code if exit_code < 0 else exit_code - 128
    return next((known.name for known in signal.Signals if known == number < 32), None)
