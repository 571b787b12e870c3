"""Treat the host memory of a run's processes as the device, for machines with no GPU."""

import math
import os
from pathlib import Path

from ..process_tree import read_kernel_file
from ..tree_memory import TreeMemory
from .base import MIB, Device, DeviceProcess, Source, SourceSpec, virtual_device

HOST_UUID = "host"
_SURVEY_PAUSE_SECONDS = 0.05


class HostSource(Source):
    """One device, whose used memory is that of the descendants of `root_pid`."""

    def __init__(self, capacity_mib: float | None, root_pid: int | None) -> None:
        self._capacity_mib = capacity_mib or available_mib()
        self._confirm_above_mib = self._capacity_mib
        self._memory = TreeMemory(root_pid, _SURVEY_PAUSE_SECONDS) if root_pid else None

    @classmethod
    def open(cls, spec: SourceSpec, root_pid: int | None) -> Source:
        return cls(spec.get("capacity_mib"), root_pid)

    def devices(self) -> list[Device]:
        return [virtual_device(HOST_UUID, "host memory", 0, self._capacity_mib)]

    def used_mib(self, uuid: str) -> float:
        used_mib = self._memory.read_mib(self._confirm_above_mib) if self._memory else 0
        if used_mib > self._capacity_mib:
            self._confirm_above_mib = math.inf  # the run is over capacity: stop confirming
        return used_mib

    def processes(self, uuid: str) -> list[DeviceProcess]:
        return []  # only the run's own processes count, so none can be foreign


def available_mib() -> float:
    """The memory that this process may use: the machine's, or its cgroup's limit."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    texts = _cgroup_files("memory.max", "memory.limit_in_bytes")
    return min(limits + [int(text) for text in texts if text.strip().isdigit()]) / MIB


def memory_kills() -> int:
    """How many processes of our cgroup the kernel has killed for memory so far."""
    for text in _cgroup_files("memory.events", "memory.oom_control")[:1]:
        counts = dict(line.split() for line in text.splitlines())
        return int(counts.get("oom_kill", 0))
    return 0


def _cgroup_files(version_2_name: str, version_1_name: str) -> list[str]:
    """One file of our memory cgroup and of each ancestor, the nearest first."""
    texts = []
    for line in os.fsdecode(read_kernel_file("/proc/self/cgroup")).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        name = version_1_name if controllers else version_2_name
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            texts.append(read_kernel_file(f"/sys/fs/cgroup/{controllers}/{folder}/{name}"))
    return [text.decode() for text in texts if text]
