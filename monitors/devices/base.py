"""What every device source is: a list of devices, and their readings."""

import pkgutil
from abc import ABC, abstractmethod
from typing import NamedTuple, TypedDict

from ...protocols.vendors import VENDORS

_SIMULATED = {"simulated": "rlvram.monitors.devices.simulated:SimulatedSource"}
MIB = 2**20
UNKNOWN = float("nan")


class DeviceError(Exception):
    """A device could not be found or read."""


class Device(TypedDict):
    """One GPU, or the host's memory, as it is recorded with each run."""

    uuid: str
    name: str
    index: int  # its number in the vendor's visibility variable
    capacity_mib: float
    reserved_mib: float | None  # the driver's own share, which readings include
    mig: bool


class Reading(NamedTuple):
    """One device at one moment."""

    used_mib: float
    power_watts: float = UNKNOWN
    utilization_percent: float = UNKNOWN


class SourceSpec(TypedDict, total=False):
    """Enough for another process to open the same source."""

    kind: str  # a vendor, or simulated
    capacity_mib: float
    count: int
    folder: str


class Source(ABC):
    """Reads one vendor's devices."""

    @classmethod
    def open(cls, spec: SourceSpec, root_pid: int | None) -> "Source":
        return cls()

    @abstractmethod
    def devices(self) -> list[Device]:
        """The devices that this process may use."""

    @abstractmethod
    def read(self, uuid: str) -> Reading:
        """Raises DeviceError if memory cannot be read; the other readings may be unknown."""

    @abstractmethod
    def processes(self, uuid: str) -> list[int] | None:
        """The pids that compute on the device, or None if it cannot tell."""

    def versions(self) -> dict[str, str]:
        return {}


def virtual_device(uuid: str, name: str, index: int, capacity_mib: float) -> Device:
    """A device with no driver behind it, so with no reserve and no slices."""
    return Device(
        uuid=uuid, name=name, index=index, capacity_mib=capacity_mib, reserved_mib=None, mig=False
    )


def is_host(kind: str) -> bool:
    """Whether this kind of device is the host's memory. Simulated devices are GPUs."""
    return kind in VENDORS and not VENDORS[kind].is_gpu


def open_source(spec: SourceSpec, root_pid: int | None = None) -> Source:
    """`root_pid` names the process whose descendants a host source measures."""
    sources = {name: vendor.source for name, vendor in VENDORS.items()} | _SIMULATED
    if spec["kind"] not in sources:
        raise DeviceError(f"{spec['kind']!r} is no kind of device; there are {', '.join(VENDORS)}.")
    source: type[Source] = pkgutil.resolve_name(sources[spec["kind"]])
    return source.open(spec, root_pid)
