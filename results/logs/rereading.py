"""Read a user's log a second time, even if it came through a pipe."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import BinaryIO

from ...protocols.errors import InputError, Problem
from .decoding import log_chunks

_IN_MEMORY_BYTES = 4 * 2**20
_CHUNK_BYTES = 256 * 1024


class RereadableLog(AbstractContextManager["RereadableLog"]):
    """A file is opened again. A pipe is copied to a nameless temporary file as it is read."""

    def __init__(self, log: str | BinaryIO) -> None:
        self._log = log
        self._is_file = isinstance(log, str) and os.path.isfile(log)  # noqa: PTH113, if too long
        self._copy = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        self._copy_error: OSError | None = None

    def read(self, may_be_empty: bool) -> Iterator[bytes]:
        for chunk in log_chunks(self._log, may_be_empty):
            if not (self._is_file or self._copy_error):
                try:
                    self._copy.write(chunk)
                except OSError as error:  # the first reading does not depend on the copy
                    self._copy_error = error
            yield chunk

    def read_again(self) -> Iterator[bytes]:
        if self._copy_error:
            cause = f"could not be kept for a second reading ({self._copy_error.strerror})."
            raise InputError(Problem("the piped log", cause, "give it as a file."))
        self._copy.seek(0)
        copied = iter(partial(self._copy.read, _CHUNK_BYTES), b"")
        yield from log_chunks(self._log) if self._is_file else copied

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):  # a full disk fails the last write again
            self._copy.close()
