"""Keep the output of a measured command flowing, even if the log stalls or we are killed."""

import fcntl
import os
import select
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from .log_capture import LogCapture, read_until_closed, write_all
from .progress import Progress, output_sizes

_BUFFER_BYTES = 2**20
_STALL_SECONDS = 2
_LAST_BYTES, _LAST_LINES = 2**14, 40
# This shell waits for our end, and then reads the command's pipe, which it holds as its standard
# error. With no reader left, the command's next write would end it by SIGPIPE.
_STANDBY = "trap '' TERM INT HUP USR1 USR2; read -r _; cat <&2; exec cat <&2 >/dev/null"


class RelayedLog(LogCapture):
    """Echoes the output first, and logs as much as it can without holding the command up."""

    def __init__(self, path: Path, echo: bool, on_fatal: Callable[[], object]) -> None:
        self._printed: Progress | None = None
        super().__init__(path, False, on_fatal)
        self._offering, self._last_offered = threading.Lock(), b"\n"
        self._echoes = echo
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
        super().close()

    def add_lines(self, lines: bytes) -> None:
        """Put output that the command sent elsewhere into the log, but not on the terminal."""
        with self._offering:
            if lines:
                before = b"" if self._last_offered.endswith(b"\n") else b"\n"
                self._offer_to_log(before + lines.removesuffix(b"\n") + b"\n")

    def last_lines(self) -> bytes:
        """The command's latest lines, including any that it has written and we have not read."""
        deadline = time.monotonic() + _STALL_SECONDS
        while True:
            was_read = not select.select([self._from_command], [], [], 0)[0]
            time.sleep(0.01)  # for the relay to pass it on, and for a `tee` before us
            if was_read or time.monotonic() > deadline:
                return b"".join(self._last_offered.splitlines(keepends=True)[-_LAST_LINES:])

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
        for chunk in read_until_closed(self._from_command, self._relay_closed):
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
