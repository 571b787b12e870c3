"""Start a run's supervisor, pass interrupts on to it, and clean up if it is killed."""

import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import NamedTuple

from .descendants import Descendants
from .main import INTERRUPTS, SupervisorJob, signal_sentence

_MAIN = "rlvram.launch.supervisor.main"
_OVERDUE_SECONDS = 300  # beyond the run's own limit: the supervisor itself is stuck


class Interrupts:
    """Signals only set a flag, so that no record is left half made."""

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


@contextmanager
def catch_interrupts() -> Iterator[Interrupts]:
    interrupts = Interrupts()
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
    """Returns when the run is over. With `descendants`, every other child of ours is ended too."""
    job_end, job_writer = os.pipe()
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-m", _MAIN, f"{job_end}", f"{theirs.fileno()}"],
                stdin=None if job["echo"] else subprocess.DEVNULL,
                stdout=echo_to,
                pass_fds=(job_end, theirs.fileno()),
                cwd="/",  # the user's folder may hold modules that shadow ours
                start_new_session=True,
            )
        os.close(job_end)
        # Through a pipe, because the environment in it may hold secrets.
        with suppress(BrokenPipeError), os.fdopen(job_writer, "w") as file:
            json.dump(job, file)
        interrupts.lifeline = ours
        interrupts.pass_on()
        limit = job["timeout_seconds"] and job["timeout_seconds"] + _OVERDUE_SECONDS
        error = b""
        if select.select([ours], [], [], limit and min(limit, threading.TIMEOUT_MAX))[0]:
            with suppress(ConnectionResetError):
                error = ours.recv(4096)
        else:
            process.kill()
        interrupts.lifeline = None
    exit_code = process.wait()
    return Supervision(exit_code, error.decode(), descendants.end() if descendants else [])
