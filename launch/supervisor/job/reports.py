"""Read what each Python process of a job reports of its own start and end."""

import atexit
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ....shell.trial.words import is_python
from .kinds import WORKING_KINDS, Kind, kind_of
from .program import Program

_RECORD = re.compile(
    rb"(start|unwatched|command|error|exit) (\d+) (\d+) (\d+) ((?:[\da-f]{2})*)\n(.)", re.DOTALL
)


class Report(NamedTuple):
    """One event in the life of a Python process: its start, an error, or its exit."""

    what: str
    key: tuple[int, int]  # pid and start ticks
    at: float  # seconds since boot
    text: bytes
    exit_code: int

    def apply_to(self, program: Program) -> None:
        """Record the event, whatever the polls saw of the process."""
        program.last_seen = max(program.last_seen, self.at)
        if self.what == "command":
            _name(program, command_words(self.text))
        elif self.what == "error":
            program.error = self.text
        else:
            program.is_watched = self.what != "unwatched"
            program.exit_code = self.exit_code if self.what == "exit" else None
        if self.what == "exit" and self.text:
            _name(program, ["python", os.fsdecode(self.text)])
        if program.exit_code == 0:
            program.error = b""
        elif self.what == "exit" and program.error and self.text.endswith(b".py"):
            program.crashed = program.kind in WORKING_KINDS


class Reports:
    """The file that payload/rlvram_endings.py writes. It is private: it may hold secrets."""

    def __init__(self) -> None:
        self._descriptor, self.path, self._unread = -1, "", b""
        with suppress(OSError):  # the job then runs unwatched
            self._descriptor, self.path = tempfile.mkstemp(prefix="rlvram-")
            atexit.register(Path(self.path).unlink, missing_ok=True)

    def new(self) -> Iterator[Report]:
        content, end = self._unread, 0
        while self.path and (chunk := os.read(self._descriptor, 2**20)):
            content += chunk
        for record in _RECORD.finditer(content):
            what, pid, ticks, nanoseconds, text, code = record.groups()
            key, end = (int(pid), int(ticks)), record.end()
            at = int(nanoseconds) / 1e9
            yield Report(what.decode(), key, at, bytes.fromhex(text.decode()), code[0])
        self._unread = content[end:]


def command_words(command_line: bytes) -> list[str]:
    """The words of a command line, as /proc gives it."""
    line = os.fsdecode(command_line).strip("\0")
    return line.split("\0") if line else []


def _name(program: Program, words: list[str]) -> None:
    """Give a program its command, if no poll saw it or the last one saw the shell that it was."""
    if program.kind in (Kind.SHELL, Kind.OTHER) and not any(map(is_python, program.words[:1])):
        program.words, program.kind = words, kind_of(words)
