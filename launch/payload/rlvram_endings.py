"""Tell `measure` how this Python ends, since a script may hide both its exit code and its output.

A record is a line, `WHAT PID START_TICKS NANOSECONDS_SINCE_BOOT [TEXT_IN_HEX]`, and then one byte:
the exit code, in an `exit` record, whose text is the script's name.
launch/supervisor/job/reports.py reads them. Nothing here may fail the user's job.
"""

from __future__ import annotations

import atexit
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType

_MAX_ERROR_CHARACTERS = 2**15
_CLOCK_BOOTTIME = 7  # conda's older builds of Python lack time.CLOCK_BOOTTIME


class _Reporter:
    def __init__(self, path: str) -> None:
        self._path, self._pid = path, os.getpid()
        with open("/proc/self/stat", "rb") as stat:  # noqa: PTH123 - pathlib is slow to import
            self._start_ticks = int(stat.read().rpartition(b")")[2].split()[19])
        with open("/proc/self/cmdline", "rb") as command:  # noqa: PTH123
            self._command = command.read(_MAX_ERROR_CHARACTERS)
        self._real_exit, self._real_exit_now = sys.exit, os._exit
        self._error = ""

    def install(self) -> None:
        self._write("start")
        atexit.register(self._report_exit)
        _replace(sys, "exit", lambda status=None: self._exit(status))
        _replace(os, "_exit", lambda status: self._exit_now(status))

    def _exit(self, status: object) -> None:
        """Replace sys.exit. Hydra prints a trainer's error and calls it, so nothing is uncaught."""
        with suppress(Exception):
            error = status if isinstance(status, str) else _text_of(sys.exc_info()[1])
            self._error = error if status else ""
        self._real_exit(status)  # type: ignore[arg-type]

    def _exit_now(self, status: int) -> None:
        with suppress(Exception):
            if os.getpid() == self._pid:
                self._report_error(_text_of(sys.exc_info()[1]) if status else "")
                self._write("exit", code=status % 256)
        self._real_exit_now(status)

    def _report_exit(self) -> None:
        """Record the exit code. atexit hides it, so C's on_exit passes it to fputc."""
        if os.getpid() != self._pid:
            return
        with suppress(Exception):
            self._report_error(self._error or _text_of(getattr(sys, "last_value", None)))
            try:
                import ctypes

                libc = ctypes.CDLL(None)
                libc.fdopen.restype = ctypes.c_void_p
                stream = ctypes.c_void_p(libc.fdopen(self._open(), b"a"))
                if not stream or libc.on_exit(libc.fputc, stream):
                    raise OSError
                script = os.fsencode("".join(sys.argv[:1])[-200:]).hex()
                libc.fputs(self._line("exit", script), stream)  # buffered until the code follows
            except Exception:
                self._write("unwatched")

    def _report_error(self, text: str) -> None:
        if text:
            self._write("command", self._command.hex())
            self._write("error", text[-_MAX_ERROR_CHARACTERS:].encode(errors="replace").hex())

    def _write(self, what: str, text: str = "", code: int = 0) -> None:
        descriptor = self._open()
        try:
            os.write(descriptor, self._line(what, text) + bytes([code]))
        finally:
            os.close(descriptor)

    def _open(self) -> int:
        return os.open(self._path, os.O_WRONLY | os.O_APPEND)

    def _line(self, what: str, text: str = "") -> bytes:
        now = time.clock_gettime_ns(_CLOCK_BOOTTIME)
        return f"{what} {self._pid} {self._start_ticks} {now} {text}\n".encode()


def _replace(module: ModuleType, name: str, function: Callable[..., None]) -> None:
    function.__module__ = module.__name__  # with these names, it can be pickled as before
    function.__name__ = function.__qualname__ = name
    setattr(module, name, function)


def _text_of(error: BaseException | None) -> str:
    if error is None:
        return ""
    import traceback

    return "".join(traceback.format_exception(type(error), error, error.__traceback__))


def install(path: str) -> None:
    """Start reporting to `path`. On another node, where that cannot be opened, do nothing."""
    with suppress(Exception):
        _Reporter(path).install()
