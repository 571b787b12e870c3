"""The idle check: nothing on any GPU of the allocation, on two polls in a row."""

import time
from collections.abc import Callable, Sequence
from typing import TypedDict

from .devices.base import DeviceError, Source

POLL_SPACING_SECONDS = 1.0
_BUSY_POLL_SECONDS = 0.1


class IdleCheck(TypedDict):
    """Whether the GPUs were idle, and how long it took to find out."""

    idle: bool
    seconds: float
    obstacle: str  # what the last busy poll found
    used_mib: list[float]  # each GPU's memory at the last poll


class IdleWatch:
    """Polls once when made, so that other work can fill the time until the second poll."""

    def __init__(
        self, source: Source, uuids: Sequence[str], memory_mib: float, utilization_percent: float
    ) -> None:
        self._source = source
        self._uuids = uuids
        self._memory_mib = memory_mib
        self._utilization_percent = utilization_percent
        self._started = time.monotonic()
        self._idle_since: float | None = None
        self._obstacle = ""
        self._used_mib: list[float] = []
        self._poll()

    def wait(self, timeout_seconds: float, interrupted: Callable[[], bool]) -> IdleCheck:
        deadline = time.monotonic() + timeout_seconds
        idle = False
        while not idle:
            first = self._idle_since
            # A second poll is always waited for: a finished run's label may depend on it.
            if first is None and (interrupted() or time.monotonic() >= deadline):
                break
            due = first + POLL_SPACING_SECONDS - time.monotonic() if first else _BUSY_POLL_SECONDS
            time.sleep(max(0, due))
            idle = self._poll() and first is not None
        return IdleCheck(
            idle=idle,
            seconds=round(time.monotonic() - self._started, 3),
            obstacle="" if idle else self._obstacle,
            used_mib=self._used_mib,
        )

    def _poll(self) -> bool:
        self._used_mib = []
        obstacles = [obstacle for uuid in self._uuids if (obstacle := self._busy_with(uuid))]
        if obstacles:
            self._obstacle, self._idle_since = " ".join(obstacles), None
        elif self._idle_since is None:
            self._idle_since = time.monotonic()
        return not obstacles

    def _busy_with(self, uuid: str) -> str:
        try:
            reading = self._source.read(uuid)
        except DeviceError as error:
            return str(error)
        self._used_mib.append(reading.used_mib)
        if pids := self._source.processes(uuid):
            return f"{uuid} runs process {', '.join(map(str, pids))}."
        if reading.used_mib >= self._memory_mib:
            return f"{uuid} holds {reading.used_mib:,.0f} MiB."
        if reading.utilization_percent > self._utilization_percent:
            return f"{uuid} is {reading.utilization_percent:.0f}% utilised."
        return ""
