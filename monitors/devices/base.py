"""The interface of a device source: it lists devices, and reads their memory and processes."""

import os
import pkgutil
from abc import ABC, abstractmethod
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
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


class Activity(NamedTuple):
    """How hard one device works. These queries can be slow, and no label needs them."""

    power_watts: float = UNKNOWN
    utilization_percent: float = UNKNOWN


class ProcessRole(Enum):
    """Why a process is on a device."""

    COMPUTE = auto()
    GRAPHICS = auto()  # such as Xorg
    SERVER = auto()  # computes for others, as NVIDIA's MPS server does


class DeviceProcess(NamedTuple):
    """One entry of a device's list of processes."""

    pid: int
    used_mib: float | None = None
    role: ProcessRole = ProcessRole.COMPUTE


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
    def used_mib(self, uuid: str) -> float:
        """The device's used memory now. Raises DeviceError if it cannot be read."""

    @abstractmethod
    def processes(self, uuid: str) -> list[DeviceProcess] | None:
        """The processes on a device, or None if it keeps no list. Raises DeviceError."""

    def hidden_devices(self) -> list[Device]:
        """The GPUs that this process could open, but that its visibility variables hide.

        One that cannot be queried is left out. A MIG or partitioned one is listed, with `mig` set.
        """
        return []

    def activity(self, uuid: str) -> Activity:
        return Activity()

    def versions(self) -> dict[str, str]:
        return {}


def virtual_device(uuid: str, name: str, index: int, capacity_mib: float) -> Device:
    """A device with no driver behind it, which therefore has no reserve and no MIG slices."""
    return Device(
        uuid=uuid, name=name, index=index, capacity_mib=capacity_mib, reserved_mib=None, mig=False
    )


def sysfs_root() -> Path:
    return Path(os.environ.get("RLVRAM_SYSFS_ROOT") or "/sys").absolute()


def is_host(kind: str) -> bool:
    """Whether this kind of device is the host's memory. Simulated devices are GPUs."""
    return kind in VENDORS and not VENDORS[kind].is_gpu


def open_source(spec: SourceSpec, root_pid: int | None = None) -> Source:
    """Open a source. A host source measures the descendants of `root_pid`."""
    sources = {name: vendor.source for name, vendor in VENDORS.items()} | _SIMULATED
    if spec["kind"] not in sources:
        raise DeviceError(f"{spec['kind']!r} is no kind of device; there are {', '.join(VENDORS)}.")
    source: type[Source] = pkgutil.resolve_name(sources[spec["kind"]])
    return source.open(spec, root_pid)


def find_vendor() -> str:
    """The first vendor that has a visible GPU, or else the one whose error will say most."""
    present = []
    for kind in (name for name, vendor in VENDORS.items() if vendor.is_gpu):
        with suppress(DeviceError):
            source = open_source(SourceSpec(kind=kind))
            present.append(kind)
            if source.devices():
                return kind
    return present[0] if present else "nvidia"
