"""One program of a job, and what is known of its end."""

import os
from dataclasses import dataclass, field

from .error_output import OutputFile
from .kinds import Kind, program_name, time_limit_seconds

_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")


@dataclass(eq=False)
class Program:
    """A process that a shell started, with all below it. Times are seconds since boot."""

    pid: int
    start_ticks: int
    words: list[str] = field(default_factory=list)
    kind: Kind = Kind.OTHER
    parent: "Program | None" = None  # the shell that it runs in, or the program that left it
    is_orphan: bool = False  # it is our own child
    is_ray_job: bool = False
    is_part: bool = False  # it holds a GPU, and a launcher such as torchrun started it
    last_seen: float = 0  # it surely ran until then
    ended: float | None = None  # it had surely ended by then
    events_bytes: int = 0  # the size of the job's events file when this program ended
    is_trainer: bool = False  # also true if a trainer has run below it
    holds_a_gpu: bool = False  # itself, or through a worker that it forked or spawned
    resident_mib: float = 0  # the most that was seen, if the host is the device
    is_watched: bool = False  # it is a Python process that will report its own exit
    exit_code: int | None = None
    crashed: bool = False  # it is a Python script that an exception ended
    # Where its errors go, or whether they come to us. None if it was too brief to tell.
    output: OutputFile | bool | None = None
    error: bytes = b""  # the error that ended it, as it reported that itself
    ended_on_an_error: bool = False  # judged by the last lines of the log
    may_have_been_killed: bool = False
    has_unread_output: bool = False  # so neither of those two is known

    @property
    def started(self) -> float:
        return self.start_ticks / _TICKS_PER_SECOND

    def began_before(self, moment: float) -> bool:
        """Whether it surely did. The kernel rounds a start down to a tick."""
        return (self.start_ticks + 1) / _TICKS_PER_SECOND <= moment

    @property
    def name(self) -> str:
        return f"{program_name(self.words) or 'a program'} (pid {self.pid})"

    @property
    def met_its_time_limit(self) -> bool:
        """Whether a `timeout` above it was due when it ended."""
        above = self.parent
        while above:
            due = above.started + time_limit_seconds(above.words)
            if self.ended is not None and self.ended >= due:
                return True
            above = above.parent
        return False

    @property
    def ended_well(self) -> bool:
        """Whether it ended well. With no exit code, we must have read its output to say so."""
        if self.ended is None or self.exit_code is not None:
            return self.exit_code == 0
        was_killed = self.is_watched or self.may_have_been_killed or self.met_its_time_limit
        is_hidden = self.output is False or (self.output is None and self.holds_a_gpu)
        was_read = not is_hidden and not self.has_unread_output
        return was_read and not was_killed and not self.ended_on_an_error
