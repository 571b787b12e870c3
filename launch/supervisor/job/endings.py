"""Read what the job's Pythons report of their own ends; see payload/rlvram_endings.py."""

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
    """One record of one process."""

    what: str
    pid: int
    start_ticks: int
    text: bytes
    exit_code: int


class Reports:
    """A private file on this node, since an error's text may hold secrets."""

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
