"""Pass the signals that `measure` gets on to its command."""

import json
import os
import re
import signal
import time
from contextlib import suppress
from pathlib import Path
from types import FrameType

from ...monitors.process_tree import children_of, read_kernel_file
from ...results.store.liveness import is_alive
from .client import Interrupts

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
END_NOW = "END"  # sent to the supervisor in place of a signal's name
COMMAND_PREFIX = "command: "  # the supervisor sends this, and then the command's ProcessId
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "busybox")
_REPEAT_SECONDS = 1.0  # wrappers can deliver one Ctrl-C twice
_POLL_SECONDS = 0.1


class Forwarder(Interrupts):
    """Sends each signal to the supervisor, or straight to the command if that is lost."""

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
    status, is_shell = read_kernel_file(f"/proc/{pid}/status"), _is_shell(pid)
    # A program may block a signal to wait for it. A shell blocks them all while it waits.
    pattern = rb"\nSigCgt:\s*(\w+)" if is_shell else rb"\nSig(?:Cgt|Blk):\s*(\w+)"
    if any(int(mask, 16) >> (number - 1) & 1 for mask in re.findall(pattern, status)):
        return [pid]
    children = children_of(pid) if is_shell else []
    return [handler for child in children for handler in _handlers(child, number)]


def _is_shell(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/exe").readlink().name in _SHELLS
    except OSError:
        return False


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NOCTTY))
    except OSError:
        return False
    return True
