"""Report the stages and steps of a user's own verl job. It changes nothing, and never raises."""

from __future__ import annotations

import sys
import threading
from collections import deque
from contextlib import suppress
from numbers import Real
from types import ModuleType
from typing import Any

from rlvram_evidence import append_event
from rlvram_patches import Function, Patch, Patches, call_first

from rlvram_verl import stages

_WRITE_WAIT_SECONDS = 1.0
_MAX_WAITING_EVENTS = 10_000


class _EventWriter:
    """Appends events on a thread, so that a disk that hangs does not hold the job up."""

    def __init__(self) -> None:
        self._waiting: deque[dict[str, Any]] = deque(maxlen=_MAX_WAITING_EVENTS)
        self._thread: threading.Thread | None = None

    def append(self, event: dict[str, Any]) -> None:
        self._waiting.append(event)
        if self._thread and self._thread.is_alive():
            return  # the thread is stuck, and writes this event too once the disk is back
        self._thread = threading.Thread(target=self._write, daemon=True)
        self._thread.start()
        self._thread.join(_WRITE_WAIT_SECONDS)

    def _write(self) -> None:
        while self._waiting:
            append_event(self._waiting.popleft())


_events = _EventWriter()


def harmless(action: Function) -> Function:
    def attempt(*args: Any, **kwargs: Any) -> None:
        with suppress(Exception):
            action(*args, **kwargs)

    return attempt


def call_first_harmlessly(owner: Any, name: str, action: Function) -> None:
    call_first(owner, name, harmless(action))


class HarmlessPatches(Patches):
    """Patches that never fail the job, not even while they report their own failure."""

    def on_import(self, module_name: str, patch: Patch, on_failure: Function) -> None:
        super().on_import(module_name, patch, harmless(on_failure))


def report_steps(tracking: ModuleType) -> None:
    def report(_: Any, data: dict[str, Any], step: int, *__: Any, **___: Any) -> None:
        metrics = {str(name): float(x) for name, x in data.items() if isinstance(x, Real)}
        # A validation is logged alone before the first step, also when a job resumes.
        if any(not name.startswith("val") for name in metrics):
            _events.append({**metrics, "rlvram/watched": 1, "step": int(step)})

    call_first_harmlessly(tracking.Tracking, "log", report)


def install() -> None:
    """Start watching. Call it before verl is imported."""
    vars(stages).update(call_first=call_first_harmlessly, append_event=_events.append)
    patches = HarmlessPatches()
    stages.follow_stages(patches)
    patches.add("verl.utils.tracking", report_steps, "steps are lost")
    sys.meta_path.insert(0, patches)
