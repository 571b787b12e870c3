"""Keep a trainer's output. Of a huge one, only the start, the errors and the end are kept."""

import fcntl
import math
import os
import select
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

from ...results.store.files import PRIVATE
from .progress import Progress, output_sizes

HEAD_BYTES = 32 * 2**20
TAIL_BYTES = 4 * 2**20
_CHUNK_BYTES = 2**16
_F_GETPIPE_SZ = 1032  # conda's older builds of Python lack this name in fcntl
_LAG_SECONDS = 0.5  # output that is held up for longer may be read after later steps
_CATCH_UP_SECONDS = 2


class LogCapture:
    """Copies what is written to `write_end` into the log, and counts fatal errors in it.

    Once the run has gone on after such an error, a line in the log says so.
    """

    def __init__(self, path: Path, echo: bool, on_fatal: Callable[[], object]) -> None:
        # The log rules are slow to load. Importing them here lets the sampler start meanwhile.
        from ...results.logs.scanner import WENT_ON, LogScanner

        path.touch(PRIVATE)  # a trainer may print any secret
        self._file = path.open("ab", buffering=0)
        self._folder = path.parent
        self._at_error: Progress | None = None  # until the run is seen to have survived it
        self._at_line_start = True
        self._echo = echo
        self._on_fatal = on_fatal
        self._scanner, self._survival_line = LogScanner(), WENT_ON + b"\n"
        self._seen_bytes = 0
        self._tail = bytearray()
        self._held_up = -math.inf, -math.inf  # the latest span of slow writes, on a monotonic clock
        self.error_lag_seconds = 0.0  # how long the last fatal error may have waited to be read
        self.error: OSError | None = None
        self._read_end, self.write_end = os.pipe()
        self._closed, self._closer = os.pipe()
        self._thread = threading.Thread(target=self._pump, daemon=True)
        self._thread.start()

    @property
    def fatal_count(self) -> int:
        return self._scanner.fatal_count

    @property
    def steps_printed_after_error(self) -> int:
        """Steps printed since the last error, while too few to show that the run survived it."""
        return self._at_error.printed_steps if self._at_error else 0

    @property
    def went_on(self) -> bool:
        at_error = self._at_error
        return at_error is None or at_error.went_on()

    def close(self) -> None:
        """Finish the log, once its writers have ended. It waits for a slow disk."""
        os.close(self._closer)
        self._thread.join()
        self._mark_survival()
        left_out = self._seen_bytes - HEAD_BYTES - len(self._tail)
        if left_out > 0:
            kept = "".join(f"{line}\n" for line in self._scanner.kept_lines())
            note = f"\n[rlvram: {left_out:,} bytes left out. The log's telling lines:]\n"
            self._write(f"{note}{kept}[rlvram: its end:]\n".encode(errors="replace"))
        self._write(bytes(self._tail))
        try:
            os.fsync(self._file.fileno())
        except OSError as error:
            self.error = error

    def _pump(self) -> None:
        for chunk in read_until_closed(self._read_end, self._closed):
            self._take(chunk)

    def _take(self, chunk: bytes) -> None:
        # Take the sizes first, so that a step just after an error in this chunk counts.
        sizes, before = output_sizes(self._folder), self.fatal_count
        error_at = time.time()
        if self._echo:
            with suppress(OSError):
                self._write_all(1, chunk)
        cut = 0 if self._at_line_start else chunk.find(b"\n") + 1
        self._keep(chunk[:cut])
        if self._at_line_start and self.fatal_count == before:
            self._mark_survival()
        self._keep(chunk[cut:])
        if self.fatal_count > before:
            self._at_error = Progress(self._folder, sizes, error_at)
            self.error_lag_seconds = self._lag_seconds()
            self._on_fatal()
        elif self._at_error:
            self._at_error.note_output(chunk[cut:])

    def _mark_survival(self) -> None:
        if self._at_error and self._at_error.went_on():
            self._at_error = None
            self._keep((b"" if self._at_line_start else b"\n") + self._survival_line)

    def _keep(self, chunk: bytes) -> None:
        if not chunk:
            return
        self._at_line_start = chunk.endswith(b"\n")
        room = max(0, HEAD_BYTES - self._seen_bytes)
        self._seen_bytes += len(chunk)
        self._write(chunk[:room])
        self._tail += chunk[room:]
        del self._tail[:-TAIL_BYTES]
        self._scanner.feed(chunk)

    def _write(self, content: bytes) -> None:
        try:
            self._write_all(self._file.fileno(), content)
        except OSError as error:
            self.error = error  # go on reading, or the trainer would block

    def _write_all(self, descriptor: int, content: bytes) -> None:
        """Write to the log or the terminal, and note if that holds the reading of output up."""
        start, lag_seconds = time.monotonic(), self._lag_seconds()
        while content:
            content = content[os.write(descriptor, content) :]
        if (end := time.monotonic()) - start > _LAG_SECONDS:
            self._held_up = start - lag_seconds, end

    def _lag_seconds(self) -> float:
        """How far the reading may be behind the output. It soon catches up after a slow write."""
        (start, end), now = self._held_up, time.monotonic()
        return now - start if now - end < _CATCH_UP_SECONDS else 0


def read_until_closed(
    pipe: int, closed: int, busy: AbstractContextManager[object] | None = None
) -> Iterator[bytes]:
    """Read until `closed` is readable. A process outside the run may hold the pipe open.

    `busy` is held from before a chunk is read until the caller asks for the next.
    """
    while closed not in select.select([pipe, closed], [], [])[0]:
        with busy or nullcontext():
            yield os.read(pipe, _CHUNK_BYTES)
    os.set_blocking(pipe, False)
    with suppress(BlockingIOError):
        yield os.read(pipe, fcntl.fcntl(pipe, _F_GETPIPE_SZ))
