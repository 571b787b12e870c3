"""How far a trial has come: what it skipped, what runs, and how verl ended."""

from __future__ import annotations

import json
import os
import shlex
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from ...protocols.secrets import hidden, hidden_words
from .orders import RefusalError, TrialOrders

_MOST_RECORDED = 1000
_LONGEST_TEXT = 300


class Progress:
    """The threads that answer the shells write here, and the gate's main thread reads."""

    def __init__(self, orders: TrialOrders) -> None:
        self.launch: list[str] | None = None  # its words, once verl has been started
        self.launch_status = 0
        self.launch_ended = threading.Event()
        self.skipped: list[Sequence[str]] = []
        self.refusal: RefusalError | None = None
        self.allowed_running = 0
        self.has_met_allowed = self.last_was_allowed = False
        self.last_end_seconds = time.monotonic()  # of verl, or of an allowed command
        self._orders, self._lock = orders, threading.Lock()
        self._recorded: set[str] = set()

    def note_skipped(self, words: Sequence[str]) -> int:
        """Returns its place in `skipped`."""
        self.record_skipped(shlex.join(hidden_words(words)))
        with self._lock:
            self.last_was_allowed = False
            self.skipped.append(words)
            return len(self.skipped) - 1

    def record_skipped(self, text: str) -> None:
        text = hidden(text)[:_LONGEST_TEXT]
        with self._lock:
            if text not in self._recorded and len(self._recorded) < _MOST_RECORDED:
                self._recorded.add(text)
                _append(self._orders.skipped_file, {"skipped": text})

    def pass_over_allowed(self) -> None:
        _append(self._orders.skipped_file, {"passed_over": True})

    @contextmanager
    def allowed_command(self) -> Iterator[None]:
        # A server that was started for verl keeps nobody waiting once verl has ended.
        with self._lock:
            self.allowed_running += 1
            self.has_met_allowed = self.last_was_allowed = True
        if self.launch_ended.is_set():
            self.last_end_seconds = float("inf")
        try:
            yield
        finally:
            with self._lock:
                self.allowed_running -= 1
                self.last_end_seconds = time.monotonic()

    def may_have_trained(self) -> bool:
        """Whether the hook has left a record, as it does if an allowed command starts verl."""
        return os.path.lexists(self._orders.refusal_file)

    def end_launch(self, reported_status: str) -> None:
        """Nothing is reported by a shell that was killed."""
        self.launch_status = int(reported_status or 128 + signal.SIGTERM)
        self.last_end_seconds = time.monotonic()
        self.launch_ended.set()

    def refuse(self, refusal: RefusalError) -> None:
        with self._lock:
            if self.refusal:
                return
            cause, fix = hidden(refusal.cause), hidden(refusal.fix)
            line: dict[str, Any] = {
                "event": "refused",
                "cause": f"{cause} Fix: {fix}",
                "problem": [cause, fix],
            }
            line["is_sure"] = refusal.is_sure
            _append(self._orders.refusal_file, line)
            show(f"rlvram: configuration error: {cause} Fix: {fix}\n".encode(errors="replace"))
            self.refusal = refusal


def show(content: bytes) -> None:
    """Write to the run's log."""
    with suppress(OSError), open(1, "wb", closefd=False) as log:
        log.write(content)


def _append(path: str, record: dict[str, Any]) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "w") as file:  # noqa: PTH123
        file.write(json.dumps(record) + "\n")
