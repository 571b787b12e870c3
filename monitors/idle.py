"""The idle check: every GPU of the allocation must be unused on two polls in a row."""

import time
from collections.abc import Callable, Sequence
from typing import TypedDict

from .devices.base import Device, DeviceError, ProcessRole, Source

POLL_SPACING_SECONDS = 1.0
_BUSY_POLL_SECONDS = 0.1
_USUAL_RESERVE_MIB = 512  # the limit on an idle GPU's memory allows for this much
_SMALLEST_CONTEXT_MIB = 100


class IdleCheck(TypedDict):
    """Whether the GPUs were idle, and how long it took to find out."""

    idle: bool
    seconds: float
    obstacle: str  # what the last busy poll found
    used_mib: list[float]  # each GPU's memory at the last poll


def occupied_mib(device: Device, used_mib: float) -> float:
    """The memory to compare with the idle limit, which leaves out an unusually large reserve."""
    return used_mib - max(0, (device["reserved_mib"] or 0) - _USUAL_RESERVE_MIB)


class IdleWatch:
    """One idle check. It polls when created, so other work can run until the second poll."""

    def __init__(
        self,
        source: Source,
        devices: Sequence[Device],
        memory_mib: float,
        utilization_percent: float,
    ) -> None:
        self._source = source
        self._devices = devices
        self._memory_mib = memory_mib
        self._utilization_percent = utilization_percent
        self._started = time.monotonic()
        self._idle_since: float | None = None
        self._obstacle = ""
        self._used_mib: list[float] = []
        self._poll()

    def wait(
        self, timeout_seconds: float, interrupted: Callable[[], bool], confirm: bool = True
    ) -> IdleCheck:
        """Wait until the GPUs are idle. With `confirm` off, an idle first poll is enough."""
        deadline = time.monotonic() + timeout_seconds
        idle = not confirm and self._idle_since is not None
        while not idle:
            idle_since = self._idle_since
            # A second poll is always waited for: a finished run's label may depend on it.
            if idle_since is None and (interrupted() or time.monotonic() >= deadline):
                break
            due = idle_since and idle_since + POLL_SPACING_SECONDS
            time.sleep(max(0, due - time.monotonic()) if due else _BUSY_POLL_SECONDS)
            idle = self._poll() and idle_since is not None
        return IdleCheck(
            idle=idle,
            seconds=round(time.monotonic() - self._started, 3),
            obstacle="" if idle else self._obstacle,
            used_mib=self._used_mib,
        )

    def _poll(self) -> bool:
        self._used_mib = []
        obstacles = []
        for device in self._devices:
            try:
                obstacles.append(self._obstacle_on(device))
            except DeviceError as error:
                obstacles.append(str(error))
        if obstacles := list(filter(None, obstacles)):
            self._obstacle, self._idle_since = " ".join(obstacles), None
        elif self._idle_since is None:
            self._idle_since = time.monotonic()
        return not obstacles

    def _obstacle_on(self, device: Device) -> str:
        """Why the GPU is not idle, or an empty string if it is."""
        uuid = device["uuid"]
        self._used_mib.append(used_mib := self._source.used_mib(uuid))
        listed = self._source.processes(uuid)
        if pids := [process.pid for process in listed or () if process.role is ProcessRole.COMPUTE]:
            return f"{uuid} runs process {', '.join(map(str, pids))}."
        # A display or an MPS server never leaves, so it has an allowance of its own.
        resident_mib = sum(process.used_mib or 0 for process in listed or ())
        if max(resident_mib, occupied_mib(device, used_mib) - resident_mib) >= self._memory_mib:
            return f"{uuid} holds {used_mib:,.0f} MiB."
        # Utilisation can stay high after a process died, so it counts only if one may be hidden.
        if listed is None and used_mib - (device["reserved_mib"] or 0) >= _SMALLEST_CONTEXT_MIB:
            percent = self._source.activity(uuid).utilization_percent
            if percent > self._utilization_percent:
                return f"{uuid} is {percent:.0f}% utilised."
        return ""
