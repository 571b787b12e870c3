"""Pass a measured command's output on to the terminal, and to the log."""

import fcntl
import os
import select
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from .log_capture import LogCapture, read_until_closed
from .progress import Progress, output_sizes

_BUFFER_BYTES = 2**20
_F_SETPIPE_SZ = 1031  # conda's older builds of Python lack this name in fcntl
_KEPT_BYTES = 4 * 2**20  # more than a script prints between two polls of its programs
_STALL_SECONDS = 2
_EARLIER_BYTES, _EARLIER_LINES = 2**14, 40
# This shell waits for our end, and then reads the command's pipe, which it holds as its standard
# error. With no reader left, the command's next write would end it by SIGPIPE.
_STANDBY = "trap '' TERM INT HUP USR1 USR2; read -r _; cat <&2; exec cat <&2 >/dev/null"


class RelayedLog(LogCapture):
    """The log of `measure`, whose command's output flows even if the disk stalls or we die.

    It echoes the output first, and logs as much as it can without holding the command up.
    """

    def __init__(self, path: Path, echo: bool, on_fatal: Callable[[], object]) -> None:
        self._printed: Progress | None = None
        super().__init__(path, False, on_fatal)
        self._offering, self._last_offered = threading.Lock(), bytearray(b"\n")
        self.offered_bytes = 0
        self._echoes = echo
        self._relaying = threading.Lock()
        self.closing_lines = b""  # for the log, after all of the command's output
        self._to_log, self._log_is_stalled = self.write_end, False
        os.set_blocking(self._to_log, False)
        with suppress(OSError):
            fcntl.fcntl(self._to_log, _F_SETPIPE_SZ, _BUFFER_BYTES)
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
        self._offer_lines(self.closing_lines)
        super().close()

    def add_lines(self, lines: bytes) -> None:
        """Put output that the command sent elsewhere into the log, but not on the terminal."""
        if lines:
            self._catch_up()  # or steps that were printed before an error would follow it
            self._offer_lines(lines)

    def _offer_lines(self, lines: bytes) -> None:
        with self._offering:
            if lines:
                before = b"" if self._last_offered.endswith(b"\n") else b"\n"
                self._offer_to_log(before + lines.removesuffix(b"\n") + b"\n")

    def lines_since(self, offered_bytes: int) -> bytes | None:
        """The output since `offered_bytes` had that value, and a few lines from before.

        None if there is too much of it, or if a stalled terminal keeps us from reading it.
        """
        has_caught_up = self._catch_up()
        with self._offering:
            start = len(self._last_offered) - (self.offered_bytes - offered_bytes)
            if start < 0 or not has_caught_up:
                return None
            before = self._last_offered[max(0, start - _EARLIER_BYTES) : start]
            earlier_lines = before.splitlines(keepends=True)[-_EARLIER_LINES:]
            return b"".join([*earlier_lines, self._last_offered[start:]])

    def _catch_up(self) -> bool:
        """Wait briefly until all of the command's output is relayed. Returns whether it is."""
        deadline = time.monotonic() + _STALL_SECONDS
        while time.monotonic() < deadline:
            time.sleep(0.01)  # for a `tee` before us
            was_read = not select.select([self._from_command], [], [], 0)[0]
            if was_read and not self._relaying.locked():
                return True
        return False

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
                    self._write_all(1, chunk)
            with self._offering:
                self._offer_to_log(chunk)

    def _offer_to_log(self, chunk: bytes) -> None:
        self.offered_bytes += len(chunk)
        self._last_offered += chunk
        del self._last_offered[:-_KEPT_BYTES]
        while chunk:
            wait_seconds = 0 if self._log_is_stalled else _STALL_SECONDS
            self._log_is_stalled = not select.select([], [self._to_log], [], wait_seconds)[1]
            if self._log_is_stalled:
                self.error = OSError("The log could not be written in time, and lacks some output.")
                return
            with suppress(BlockingIOError):
                chunk = chunk[os.write(self._to_log, chunk) :]
