"""The sampler's disk work, on a thread of its own so that a slow disk never delays a sample."""

import ctypes
import json
import os
import select
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

from ..devices.base import Activity
from ..trace.format import OBSERVATIONS_FILE, TRACE_FILE, Finding, row_format, trace_header

_FLUSH_SECONDS = 1.0
_EVENT_RESOLUTION_SECONDS = 0.01  # bounds the work that a flood of events can cause
_IN_MODIFY = 0x2
_POLL_SECONDS = 0.1  # where inotify is not available
_TAIL_BYTES = 2**16
# While the disk is full or hangs, samples past these bounds are dropped, and show as a gap.
_MOST_PENDING_BYTES = 16 * 2**20
_MOST_WAITING_SAMPLES = 36_000
_MOST_FINDINGS_OF_A_KIND = 1000

Sample = tuple[float, float, list[float], list[Activity]]  # seconds, host MiB, then by device


class _FileWatch:
    """Sleeps until a file is written to, through inotify. Polling would double the CPU used."""

    def __init__(self, path: str) -> None:
        libc = ctypes.CDLL(None)
        self._wake_end, self._waker = os.pipe()
        with suppress(OSError):
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666))
        watch = libc.inotify_init1(os.O_CLOEXEC)
        self._watching = (
            watch >= 0 and libc.inotify_add_watch(watch, os.fsencode(path), _IN_MODIFY) >= 0
        )
        self._descriptors = [self._wake_end, watch] if self._watching else [self._wake_end]

    def wait(self, timeout_seconds: float) -> None:
        """Returns early after a write or a `wake`."""
        timeout_seconds = timeout_seconds if self._watching else min(timeout_seconds, _POLL_SECONDS)
        for descriptor in select.select(self._descriptors, [], [], timeout_seconds)[0]:
            os.read(descriptor, 4096)

    def wake(self) -> None:
        os.write(self._waker, b"\0")


class _Appender:
    """Appends to a file. It keeps what a full disk refuses, and tries again at the next flush."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        self.pending = bytearray()
        # Cut off any line that a killed sampler left half written.
        size = os.fstat(self._descriptor).st_size
        tail = os.pread(self._descriptor, _TAIL_BYTES, max(0, size - _TAIL_BYTES)) if size else b""
        if torn_bytes := len(tail.rpartition(b"\n")[2]):
            os.ftruncate(self._descriptor, size - torn_bytes)
        self.is_empty = size == torn_bytes

    @property
    def has_room(self) -> bool:
        return len(self.pending) < _MOST_PENDING_BYTES

    def flush(self, sync: bool = False) -> OSError | None:
        try:
            while self.pending:
                del self.pending[: os.write(self._descriptor, self.pending)]
            if sync:
                os.fsync(self._descriptor)
        except OSError as error:
            return error
        return None


class TraceWriter:
    """Writes the samples to the trace, and the findings to the observations file."""

    def __init__(self, folder: Path, device_count: int, events_path: str, origin: float) -> None:
        self._trace = _Appender(folder / TRACE_FILE)
        if self._trace.is_empty:
            self._trace.pending += trace_header(device_count).encode()
        self._observations = _Appender(folder / OBSERVATIONS_FILE)
        self._row_format = row_format(device_count).encode()
        self._origin = origin
        self._events_path = Path(events_path)
        self._events_watch = _FileWatch(events_path)
        self._events_bytes = 0
        self._reported: dict[Finding, set[str]] = {kind: set() for kind in Finding}
        self._findings: deque[bytes] = deque()
        self.samples: deque[Sample] = deque(maxlen=_MOST_WAITING_SAMPLES)
        self._closing = False
        self._thread = threading.Thread(target=self._write, daemon=True)
        self._thread.start()

    def add_finding(self, kind: Finding, detail: str) -> None:
        details = self._reported[kind]
        if detail not in details and len(details) < _MOST_FINDINGS_OF_A_KIND:
            details.add(detail)
            self._observe(kind, detail)

    def close(self) -> OSError | None:
        self._closing = True
        self._events_watch.wake()
        self._thread.join()
        return self._flush(sync=True)

    def _write(self) -> None:
        flush_at = time.monotonic()
        while not self._closing:
            self._events_watch.wait(max(0, flush_at - time.monotonic()))
            self._note_new_events()
            if time.monotonic() >= flush_at:
                self._flush()
                flush_at = time.monotonic() + _FLUSH_SECONDS

    def _flush(self, sync: bool = False) -> OSError | None:
        while self.samples:
            seconds, host_mib, used, activity = self.samples.popleft()
            row = [seconds, host_mib]
            for used_mib, readings in zip(used, activity, strict=True):
                row += used_mib, *readings
            if self._trace.has_room:
                self._trace.pending += self._row_format % tuple(row)
        while self._findings:
            self._observations.pending += self._findings.popleft()
        # Findings are written first, so that a trace that looks complete never lacks them.
        return self._observations.flush(sync) or self._trace.flush(sync)

    def _note_new_events(self) -> None:
        """Record the events file's size now, which later dates its lines by our clock."""
        try:
            size = self._events_path.stat().st_size
        except OSError:
            return
        if size > self._events_bytes and self._observations.has_room:
            self._events_bytes = size
            self._observe("events_bytes", size)
            time.sleep(_EVENT_RESOLUTION_SECONDS)

    def _observe(self, key: str, value: str | int) -> None:
        seconds = round(time.monotonic() - self._origin, 3)
        self._findings.append(json.dumps({"seconds": seconds, key: value}).encode() + b"\n")
