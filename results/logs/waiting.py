"""Follow what a run says that it is waiting for, until the log shows that the wait is over."""

import re
from dataclasses import dataclass, replace

from .classify import message_of
from .log_rule import Finding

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
