"""Read how the job's Python processes ended, as payload/rlvram_endings.py reports it."""

import atexit
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_RECORD = re.compile(rb"(start|unwatched|error|exit) (\d+) (\d+) ((?:[\da-f]{2})*)\n(.)", re.DOTALL)


class Report(NamedTuple):
    """One event in the life of a Python process: its start, an error, or its exit."""

    what: str
    pid: int
    start_ticks: int
    text: bytes
    exit_code: int


class Reports:
    """The file of reports. It is private and on this node, as an error may quote secrets."""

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
            what, pid, ticks, text, code = record.groups()
            end = record.end()
            yield Report(what.decode(), int(pid), int(ticks), bytes.fromhex(text.decode()), code[0])
        self._unread = content[end:]
