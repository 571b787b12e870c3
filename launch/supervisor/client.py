"""Start a run's supervisor, pass interrupts on to it, and clean up if it is killed."""

import json
import math
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from ...results.store.records import EXIT
from .descendants import Descendants
from .main import INTERRUPTS, SupervisorJob, signal_sentence
from .secret_removal import remove_secrets

_OVERDUE_SECONDS = 300  # this long after the run's time limit, the supervisor must be stuck


class Interrupts:
    """Passes signals on to the supervisor. They raise nothing, so no record is left half made."""

    supervisor_module = "rlvram.launch.supervisor.main"
    may_end_the_run = True  # whether we end the run's processes if the supervisor is lost

    def __init__(self) -> None:
        self.reason = ""
        self.lifeline: socket.socket | None = None  # to the supervisor; closes if we are killed

    def arrived(self) -> bool:
        return bool(self.reason)

    def pass_on(self) -> None:
        if self.reason and self.lifeline:
            with suppress(OSError):
                self.lifeline.send(f"{self.reason}\n".encode())

    def note(self, number: int, _: FrameType | None) -> None:
        self.reason = self.reason or signal_sentence(number)
        self.pass_on()

    def after_supervisor(self, output: str, deadline: float) -> str:
        """Called when the supervisor has ended, before the cleanup. Returns its error."""
        return output


@contextmanager
def catch_interrupts(kind: type[Interrupts] = Interrupts) -> Iterator[Interrupts]:
    interrupts = kind()
    on_main_thread = threading.current_thread() is threading.main_thread()
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    numbers = [n for n in INTERRUPTS if on_main_thread and not (under_nohup and n == signal.SIGHUP)]
    before = {number: signal.signal(number, interrupts.note) for number in numbers}
    try:
        yield interrupts
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class Supervision(NamedTuple):
    """How the supervisor itself ended."""

    exit_code: int
    error: str  # why the supervisor could not write its record
    survivors: list[int]


def supervise(
    job: SupervisorJob,
    interrupts: Interrupts,
    descendants: Descendants | None,
    echo_to: int | None = None,
) -> Supervision:
    """Supervise one run to its end. With `descendants`, all our other children are ended too."""
    job_end, job_writer = os.pipe()
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            module = interrupts.supervisor_module
            process = subprocess.Popen(
                [sys.executable, "-m", module, str(job_end), str(theirs.fileno())],
                stdin=None if job["echo"] else subprocess.DEVNULL,
                stdout=echo_to,
                pass_fds=(job_end, theirs.fileno()),
                cwd="/",  # the user's folder may hold modules that shadow ours
                start_new_session=True,
            )
        os.close(job_end)
        # The job goes through a pipe, because its environment may hold secrets.
        with suppress(BrokenPipeError), os.fdopen(job_writer, "w") as file:
            json.dump(job, file)
        interrupts.lifeline = ours
        interrupts.pass_on()
        deadline = time.monotonic() + (job["timeout_seconds"] or math.inf)
        output = _read_until_exit(ours, deadline + _OVERDUE_SECONDS, process)
        interrupts.lifeline = None
    exit_code = process.wait()
    error = interrupts.after_supervisor(output, deadline)
    folder = Path(job["root"], job["run"])
    was_lost = not (folder / EXIT).exists()
    may_end = interrupts.may_end_the_run or not was_lost
    survivors = descendants.end() if descendants and may_end else []
    if was_lost:
        remove_secrets(folder)  # nothing else writes the log
    return Supervision(exit_code, error, survivors)


def _read_until_exit(
    lifeline: socket.socket, deadline: float, process: "subprocess.Popen[bytes]"
) -> str:
    """Read the supervisor's messages until it ends. It is killed at the deadline."""
    output = b""
    with suppress(ConnectionResetError):
        while (left_seconds := deadline - time.monotonic()) > 0:
            if select.select([lifeline], [], [], min(left_seconds, 3600))[0]:
                if not (chunk := lifeline.recv(4096)):
                    return output.decode()
                output += chunk
        process.kill()
    return output.decode()
