"""What a run said that it was waiting for, as long as nothing shows that it got it."""

import re
from dataclasses import dataclass, replace

from .classify import message_of
from .log_rule import Finding

_RESTATED = "[rlvram: still waiting:] "
_LINES_BESIDE_A_WAIT = 10  # other processes' late output
_LINES_OF_A_TEARDOWN = 300

_WENT_ON = re.compile(
    r"\d%\||% Completed|srun: Step created"
    r"|(?i:\b(?:is up|(?:is|are) (?:now )?ready|joined|(?:start|launch)ing (?:\w+ )?train\w*)\b)"
)
# Ray's cluster grows, or a script's trace shows that it has left its loop for the trainer.
_MOVED_ON = re.compile(
    r"\(autoscaler\b.*(?:Resized to|Adding \d+ node)"
    r"|^\++ .*(?:verl\.trainer\.|torchrun |accelerate launch |ray job submit )"
)
_ENDING = re.compile(r"SIGTERM|SIGINT|Job step aborted|Traceback \(most recent|^Terminated")
_SAYS_NOTHING = re.compile(r"\((?:autoscaler|raylet|gcs_server)\b|^\[rlvram: |^\+")
_WORKER = re.compile(r"\((?!TaskRunner|main_task)[^()]*pid=")


@dataclass
class Waiting:
    """The last wait. Good runs print these too, so any sign of life after it ends it."""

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
        """Give it each later line that is no wait itself."""
        if _MOVED_ON.search(line):
            self.end()
        if not self.finding or _SAYS_NOTHING.search(line):
            return
        if _WENT_ON.search(line):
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
