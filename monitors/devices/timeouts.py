"""Put a timeout on every call to a source, because a call into a stuck driver never returns."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import TypeVar

from .base import Activity, Device, DeviceError, DeviceProcess, Source, SourceSpec, open_source

_Answer = TypeVar("_Answer")


class SourceWithTimeout(Source):
    """Makes each call on a thread, and gives up on it after `timeout_seconds`."""

    def __init__(self, spec: SourceSpec, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self._last_call_ended: Callable[[], bool] = lambda: True
        self._source = self._ask(lambda: open_source(spec))

    def devices(self) -> list[Device]:
        return self._ask(self._source.devices)

    def hidden_devices(self) -> list[Device]:
        return self._ask(self._source.hidden_devices)

    def used_mib(self, uuid: str) -> float:
        return self._ask(lambda: self._source.used_mib(uuid))

    def processes(self, uuid: str) -> list[DeviceProcess] | None:
        return self._ask(lambda: self._source.processes(uuid))

    def activity(self, uuid: str) -> Activity:
        return self._ask(lambda: self._source.activity(uuid))

    def versions(self) -> dict[str, str]:
        with suppress(DeviceError):
            return self._ask(self._source.versions)
        return {}

    def _ask(self, call: Callable[[], _Answer]) -> _Answer:
        answer: Future[_Answer] = Future()

        def work() -> None:
            try:
                answer.set_result(call())
            except Exception as error:
                answer.set_exception(error)

        if self._last_call_ended():  # if that one is still stuck, this one would be too
            self._last_call_ended = answer.done
            threading.Thread(target=work, daemon=True).start()  # a pool would block our exit
            wait([answer], self._timeout_seconds)
        if not answer.done():
            raise DeviceError(f"The GPU driver gave no answer in {self._timeout_seconds:g} s.")
        return answer.result()
