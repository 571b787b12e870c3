"""What the script itself prints or writes, on its way to the run's log."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from ...protocols.vocabulary import SCRIPT_LINE
from .files import Files
from .progress import show

_LONGEST_LINE_BYTES = 2000  # so that one write holds it, and verl's output cannot split it


class ScriptOutput:
    """Each line is marked, as `tail old.log` may print an error that is not this run's."""

    def __init__(self, folder: Path, files: Files) -> None:
        os.mkfifo(folder / "output")
        self._pipe = os.open(folder / "output", os.O_RDWR | os.O_NONBLOCK)
        self.write_end = os.open(folder / "output", os.O_WRONLY)
        self._files, self._unfinished = files, b""

    def pass_on(self, is_last: bool = False) -> None:
        printed = self._unfinished
        with suppress(BlockingIOError):
            printed += os.read(self._pipe, 2**20)
        lines = printed.splitlines(keepends=True)
        is_unfinished = not (is_last or printed.endswith((b"\n", b"\r")))
        self._unfinished = lines.pop()[:_LONGEST_LINE_BYTES] if lines and is_unfinished else b""
        with self._files.lock:
            written = list(self._files.copies.new_output())
        for path, content in written:
            if b"\0" not in content:
                lines += os.fsencode(f"In place of {path}:").splitlines() + content.splitlines()
        for line in lines:
            show(SCRIPT_LINE + line.rstrip(b"\r\n")[:_LONGEST_LINE_BYTES] + b"\n")
