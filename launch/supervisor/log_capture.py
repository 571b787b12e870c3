"""Keep a trainer's output. Of a huge one, only the start, the errors and the end are kept."""

import fcntl
import os
import select
import subprocess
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
_BUFFER_BYTES = 2**20
_STALL_SECONDS = 2
_LAST_BYTES, _LAST_LINES = 2**14, 40
# This shell waits for our end, and then reads the command's pipe, which it holds as its standard
# error. With no reader left, the command's next write would end it by SIGPIPE.
_STANDBY = "trap '' TERM INT HUP USR1 USR2; read -r _; cat <&2; exec cat <&2 >/dev/null"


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
                write_all(1, chunk)
        cut = 0 if self._at_line_start else chunk.find(b"\n") + 1
        self._keep(chunk[:cut])
        if self._at_line_start and self.fatal_count == before:
            self._mark_survival()
        self._keep(chunk[cut:])
        if self.fatal_count > before:
            self._at_error = Progress(self._folder, sizes, error_at)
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
            write_all(self._file.fileno(), content)
        except OSError as error:
            self.error = error  # go on reading, or the trainer would block


def write_all(descriptor: int, content: bytes) -> None:
    while content:
        content = content[os.write(descriptor, content) :]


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
        yield os.read(pipe, fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ))


class RelayedLog(LogCapture):
    """The log of `measure`, whose command's output flows even if the disk stalls or we die.

    It echoes the output first, and logs as much as it can without holding the command up.
    """

    def __init__(self, path: Path, echo: bool, on_fatal: Callable[[], object]) -> None:
        self._printed: Progress | None = None
        super().__init__(path, False, on_fatal)
        self._offering, self._last_offered = threading.Lock(), b"\n"
        self._echoes = echo
        self._relaying = threading.Lock()
        self.closing_lines = b""  # for the log, after all of the command's output
        self._to_log, self._log_is_stalled = self.write_end, False
        os.set_blocking(self._to_log, False)
        with suppress(OSError):
            fcntl.fcntl(self._to_log, fcntl.F_SETPIPE_SZ, _BUFFER_BYTES)
        self._from_command, self.write_end = os.pipe()
        self._relay_closed, self._relay_closer = os.pipe()
        self.standby = subprocess.Popen(
            ["/bin/sh", "-c", _STANDBY],
            stdin=subprocess.PIPE,
            stdout=None if echo else subprocess.DEVNULL,
            stderr=self._from_command,
            start_new_session=True,
        )
        self._relay = threading.Thread(target=self._relay_output, daemon=True)
        self._relay.start()

    def close(self) -> None:
        os.close(self._relay_closer)
        self._relay.join()
        self.add_lines(self.closing_lines)
        super().close()

    def add_lines(self, lines: bytes) -> None:
        """Put output that the command sent elsewhere into the log, but not on the terminal."""
        with self._offering:
            if lines:
                before = b"" if self._last_offered.endswith(b"\n") else b"\n"
                self._offer_to_log(before + lines.removesuffix(b"\n") + b"\n")

    def last_lines(self) -> bytes | None:
        """The command's latest lines. None if a stalled terminal keeps us from reading them."""
        deadline = time.monotonic() + _STALL_SECONDS
        while time.monotonic() < deadline:
            time.sleep(0.01)  # for a `tee` before us
            was_read = not select.select([self._from_command], [], [], 0)[0]
            if was_read and not self._relaying.locked():
                return b"".join(self._last_offered.splitlines(keepends=True)[-_LAST_LINES:])
        return None

    def events_bytes(self) -> int:
        return output_sizes(self._folder)[0]

    def count_printed_steps(self) -> Progress:
        self._printed = Progress(self._folder, output_sizes(self._folder), time.time())
        return self._printed

    def _take(self, chunk: bytes) -> None:
        super()._take(chunk)
        if self._printed:
            self._printed.note_output(chunk)

    def _relay_output(self) -> None:
        for chunk in read_until_closed(self._from_command, self._relay_closed, self._relaying):
            if self._echoes:
                with suppress(OSError):
                    write_all(1, chunk)
            with self._offering:
                self._offer_to_log(chunk)

    def _offer_to_log(self, chunk: bytes) -> None:
        self._last_offered = (self._last_offered + chunk)[-_LAST_BYTES:]
        while chunk:
            wait_seconds = 0 if self._log_is_stalled else _STALL_SECONDS
            self._log_is_stalled = not select.select([], [self._to_log], [], wait_seconds)[1]
            if self._log_is_stalled:
                self.error = OSError("The log could not be written in time, and lacks some output.")
                return
            with suppress(BlockingIOError):
                chunk = chunk[os.write(self._to_log, chunk) :]
