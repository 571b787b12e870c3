"""Bring into the run's log the errors that a script sends to a file of its own."""

import os
import re
import stat
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from ....monitors.process_tree import process_status, read_kernel_file
from .kinds import program_name

_PASS_LINES_ON = ("tee", "cat", "ts")
_CHUNK_BYTES = 2**20

FileId = tuple[int, int]  # device and inode


@dataclass
class OutputFile:
    """A file that takes a program's standard error."""

    identity: FileId
    paths: list[str]  # reopened for each read, because on NFS an open file blocks `rm -r`
    offset: int


class ErrorOutput:
    """Finds where standard error goes, and copies what is written there."""

    def __init__(self, own_pipe: int, to_log: Callable[[bytes], None]) -> None:
        self._own_pipe, self._to_log = _identity(os.fstat(own_pipe)), to_log
        self._files: dict[FileId, OutputFile] = {}

    def find(self, pid: int, others: Mapping[int, Sequence[str]]) -> OutputFile | bool | None:
        """Where a process's errors go: a file, True for our pipe, or False for somewhere else.

        None means that the process has just ended. `others` holds the job's command lines by pid.
        """
        program_pid, descriptor = pid, 2
        with suppress(OSError):
            for _ in range(5):
                link = f"/proc/{pid}/fd/{descriptor}"
                target = os.stat(link)  # noqa: PTH116
                if (identity := _identity(target)) == self._own_pipe:
                    return True
                if stat.S_ISREG(target.st_mode):
                    file = self._files.setdefault(identity, OutputFile(identity, [], offset=-1))
                    file.paths = [os.readlink(link), link]  # noqa: PTH115
                    if file.offset < 0:
                        # What a file held before it was opened with >> is of earlier runs.
                        info = read_kernel_file(f"/proc/{pid}/fdinfo/{descriptor}")
                        flags = re.search(rb"flags:\s*(\d+)", info)
                        appends = not flags or int(flags[1], 8) & os.O_APPEND
                        file.offset = target.st_size if appends else 0
                    return file
                if not stat.S_ISFIFO(target.st_mode) or not (reader := _reader(target, others)):
                    break
                pid, descriptor = reader, 1
        status = process_status(program_pid)
        return False if status and not status.exiting else None

    def copy(self, file: OutputFile, to_the_end: bool) -> bool:
        """Copy the new lines. False if the file is gone, as the last of them may then be lost."""
        for path in file.paths:
            with suppress(OSError):
                # Check before opening, because the path may now name a pipe.
                if _identity(now := os.stat(path)) == file.identity:  # noqa: PTH116
                    self._copy(file, path, now.st_size, to_the_end)
                    return True
        return False

    def _copy(self, file: OutputFile, path: str, size: int, to_the_end: bool) -> None:
        if size < file.offset:  # the file was truncated
            file.offset = 0
        if size == file.offset:
            return
        with open(path, "rb") as stream:  # noqa: PTH123
            while chunk := os.pread(stream.fileno(), _CHUNK_BYTES, file.offset):
                lines = chunk[: max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1]
                if not lines and (to_the_end or len(chunk) == _CHUNK_BYTES):
                    lines = chunk
                file.offset += len(lines)
                self._to_log(lines)
                if not lines or file.offset >= size:
                    return


def _reader(pipe: os.stat_result, others: Mapping[int, Sequence[str]]) -> int | None:
    """The process that reads this pipe, if it passes on every line, unlike grep."""
    for pid, words in others.items():
        with suppress(OSError):
            passes_on = program_name(words) in _PASS_LINES_ON
            if passes_on and _identity(os.stat(f"/proc/{pid}/fd/0")) == _identity(pipe):  # noqa: PTH116
                return pid
    return None


def _identity(status: os.stat_result) -> FileId:
    return status.st_dev, status.st_ino
