"""Start a run's supervisor, pass interrupts on to it, and clean up if it is killed."""

import json
import math
import os
import re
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

from ...monitors.process_tree import children_of, read_kernel_file
from ...results.store.liveness import is_alive
from ...results.store.records import EXIT
from .descendants import Descendants
from .main import INTERRUPTS, SupervisorJob, signal_sentence
from .secret_removal import remove_secrets

_OVERDUE_SECONDS = 300  # this long after the run's time limit, the supervisor must be stuck
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
END_NOW = "END"  # sent to the supervisor in place of a signal's name
COMMAND_PREFIX = "command: "  # the supervisor sends this, and then the command's ProcessId
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "busybox")
_REPEAT_SECONDS = 1.0  # wrappers can deliver one Ctrl-C twice
_POLL_SECONDS = 0.1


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
        output = b""  # the supervisor's messages, until it ends or is overdue
        with suppress(ConnectionResetError):
            while (left_seconds := deadline + _OVERDUE_SECONDS - time.monotonic()) > 0:
                if select.select([ours], [], [], min(left_seconds, 3600))[0]:
                    if not (chunk := ours.recv(4096)):
                        break
                    output += chunk
            else:
                process.kill()
        interrupts.lifeline = None
    exit_code = process.wait()
    error = interrupts.after_supervisor(output.decode(), deadline)
    folder = Path(job["root"], job["run"])
    was_lost = not (folder / EXIT).exists()
    may_end = interrupts.may_end_the_run or not was_lost
    survivors = descendants.end() if descendants and may_end else []
    if was_lost:
        remove_secrets(folder)  # nothing else writes the log
    return Supervision(exit_code, error, survivors)


class Forwarder(Interrupts):
    """For `measure`: sends each signal to the supervisor, or to the command if that is lost."""

    supervisor_module = "rlvram.launch.supervisor.watcher"

    def __init__(self) -> None:
        super().__init__()
        self._orders: list[str] = []
        self._had_terminal = _has_terminal()
        self._first_ctrl_c_at: float | None = None

    def note(self, number: int, _: FrameType | None) -> None:
        if number == signal.SIGHUP and self._had_terminal and not _has_terminal():
            return  # only our terminal closed, so the command goes on
        order = signal.Signals(number).name
        if number == signal.SIGINT:
            self._first_ctrl_c_at = self._first_ctrl_c_at or time.monotonic()
            if time.monotonic() - self._first_ctrl_c_at > _REPEAT_SECONDS:
                order = END_NOW
        self._orders.append(order)
        self.pass_on()

    def pass_on(self) -> None:
        with suppress(OSError, IndexError):  # a signal can interrupt this, and empty the list
            while self.lifeline:
                self.lifeline.send(f"{self._orders.pop(0)}\n".encode())

    def after_supervisor(self, output: str, deadline: float) -> str:
        if not output.startswith(COMMAND_PREFIX):
            return output
        line, _, error = output.removeprefix(COMMAND_PREFIX).partition("\n")
        command = json.loads(line)
        while is_alive(command) and time.monotonic() < deadline:
            order = self._orders.pop(0) if self._orders else None
            if order == END_NOW:
                return error
            if order:
                send_to_command(command["pid"], signal.Signals[order])
            time.sleep(_POLL_SECONDS)
        # The command may have left its trainer running, and only the supervisor could tell.
        self.may_end_the_run = time.monotonic() >= deadline
        return error


def send_to_command(pid: int, number: int) -> bool:
    """Signal the command, and return whether any process was sent the signal.

    TERM and INT go to its process group, as from a terminal. Other signals go only to processes
    that handle them, because they would end any other.
    """
    receivers = [-pid] if number in STOP_SIGNALS else _handlers(pid, number)
    for receiver in receivers:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(receiver, number)
    return bool(receivers)


def _handlers(pid: int, number: int) -> list[int]:
    """The process if it handles the signal, or else the handlers below it if it is a shell."""
    status, is_shell = read_kernel_file(f"/proc/{pid}/status"), False
    with suppress(OSError):
        is_shell = Path(f"/proc/{pid}/exe").readlink().name in _SHELLS
    # A program may block a signal to wait for it. A shell blocks them all while it waits.
    pattern = rb"\nSigCgt:\s*(\w+)" if is_shell else rb"\nSig(?:Cgt|Blk):\s*(\w+)"
    if any(int(mask, 16) >> (number - 1) & 1 for mask in re.findall(pattern, status)):
        return [pid]
    children = children_of(pid) if is_shell else []
    return [handler for child in children for handler in _handlers(child, number)]


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NOCTTY))
    except OSError:
        return False
    return True
