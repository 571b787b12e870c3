"""The sampler's disk work, on a thread of its own so that a slow disk never delays a sample."""

import json
import os
import threading
import time
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from .trace_format import OBSERVATIONS_FILE, TRACE_FILE, row_format, trace_header

_FLUSH_SECONDS = 1.0


class _Appender:
    """Keeps what a full disk refuses, and tries again at the next flush."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        self.pending = bytearray()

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
    def __init__(self, folder: Path, device_count: int, events_path: str) -> None:
        self._trace = _Appender(folder / TRACE_FILE)
        self._trace.pending += trace_header(device_count).encode()
        self._observations = _Appender(folder / OBSERVATIONS_FILE)
        self._row_format = row_format(device_count).encode()
        self._events_path = events_path
        self._events_bytes = 0
        self._reported: set[tuple[str, str]] = set()
        self._queue: SimpleQueue[tuple[float, ...] | dict[str, Any] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._write, daemon=True)
        self._thread.start()

    def add_sample(self, row: tuple[float, ...]) -> None:
        self._queue.put(row)

    def add_finding(self, seconds: float, kind: str, detail: str) -> None:
        if (kind, detail) not in self._reported:
            self._reported.add((kind, detail))
            self._queue.put({"seconds": round(seconds, 3), kind: detail})

    def close(self) -> OSError | None:
        self._queue.put(None)
        self._thread.join()
        # Findings first: a trace that looks whole must not lack them.
        return self._observations.flush(sync=True) or self._trace.flush(sync=True)

    def _write(self) -> None:
        flushed = time.monotonic()
        while (item := self._queue.get()) is not None:
            if isinstance(item, dict):
                self._observe(item)
                continue
            self._trace.pending += self._row_format % item
            if self._queue.empty():
                self._note_new_events(item[0])
                if time.monotonic() - flushed >= _FLUSH_SECONDS:
                    _ = self._observations.flush() or self._trace.flush()
                    flushed = time.monotonic()

    def _note_new_events(self, seconds: float) -> None:
        """The size of the events file at a sample dates its lines by our clock."""
        try:
            size = os.stat(self._events_path).st_size  # noqa: PTH116 - ten times a second
        except OSError:
            return
        if size > self._events_bytes:
            self._events_bytes = size
            self._observe({"seconds": round(seconds, 3), "events_bytes": size})

    def _observe(self, observation: dict[str, Any]) -> None:
        self._observations.pending += json.dumps(observation).encode() + b"\n"
