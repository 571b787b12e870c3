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

_MAX_RECORDED_COMMANDS = 1000
_MAX_TEXT_CHARACTERS = 300


class Progress:
    """The trial's shared state. The threads that answer shells write it; the main one reads."""

    def __init__(self, orders: TrialOrders) -> None:
        self.launch: list[str] | None = None  # its words, once verl has been started
        self.launch_status = 0
        self.launch_ended = threading.Event()
        self.skipped: list[Sequence[str]] = []
        self.refusal: RefusalError | None = None
        self.allowed_running = 0
        self.has_met_allowed = self.last_was_allowed = False
        self.last_end_seconds = time.monotonic()  # of verl, or of an allowed command
        self.orders, self._lock = orders, threading.Lock()
        self._recorded: set[str] = set()

    def note_skipped(self, words: Sequence[str]) -> int:
        """Record a skipped command, and return its index in `skipped`."""
        self.record_skipped(shlex.join(hidden_words(words)))
        with self._lock:
            self.last_was_allowed = False
            self.skipped.append(words)
            return len(self.skipped) - 1

    def record_skipped(self, text: str) -> None:
        text = hidden(text)[:_MAX_TEXT_CHARACTERS]
        with self._lock:
            if text not in self._recorded and len(self._recorded) < _MAX_RECORDED_COMMANDS:
                self._recorded.add(text)
                _append(self.orders.skipped_file, {"skipped": text})

    def pass_over_allowed(self) -> None:
        _append(self.orders.skipped_file, {"passed_over": True})

    @contextmanager
    def allowed_command(self) -> Iterator[None]:
        # The trial waits for an allowed command that starts after verl, but not for a server.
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

    def end_launch(self, reported_status: str) -> None:
        """Record verl's exit status. A shell that was killed reports none."""
        self.launch_status = int(reported_status or 128 + signal.SIGTERM)
        self.last_end_seconds = time.monotonic()
        self.launch_ended.set()

    def refuse(self, refusal: RefusalError) -> None:
        with self._lock:
            if self.refusal:
                return
            cause, fix = hidden(refusal.cause), hidden(refusal.fix)
            line = {"event": "refused", "cause": f"{cause} Fix: {fix}", "problem": [cause, fix]}
            _append(self.orders.refusal_file, {**line, "is_sure": refusal.is_sure})
            write_to_log(
                f"rlvram: configuration error: {cause} Fix: {fix}\n".encode(errors="replace")
            )
            self.refusal = refusal


def write_to_log(content: bytes) -> None:
    with suppress(OSError), open(1, "wb", closefd=False) as log:
        log.write(content)


def _append(path: str, record: dict[str, Any]) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "w") as file:  # noqa: PTH123
        file.write(json.dumps(record) + "\n")
