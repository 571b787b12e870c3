"""Read NVIDIA GPUs through NVML, always by UUID."""

import math
import os
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import pynvml

from ..process_tree import read_kernel_file
from .base import (
    MIB,
    UNKNOWN,
    Activity,
    Device,
    DeviceError,
    DeviceProcess,
    ProcessRole,
    Source,
    sysfs_root,
)

_MPS_SERVER = "nvidia-cuda-mps-server"
_LISTING_UNAVAILABLE = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
)


class NvidiaSource(Source):
    """The GPUs that CUDA would show this process, numbered by their place on the bus."""

    def __init__(self) -> None:
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError as error:
            raise DeviceError(f"no NVIDIA GPU can be reached ({error}).") from None
        self._handle = cache(pynvml.nvmlDeviceGetHandleByUUID)
        self._numa_meminfo = cache(lambda uuid: _numa_meminfo(self._handle(uuid)))
        self._is_mps_server = cache(_is_mps_server)  # every listing asks about every process

    def devices(self) -> list[Device]:
        handles = _reachable()
        try:
            return [_describe(handles[index], index) for index in _visible_indices(handles)]
        except pynvml.NVMLError as error:
            raise DeviceError(f"NVML cannot describe a GPU ({error}).") from None

    def hidden_devices(self) -> list[Device]:
        handles = _reachable()
        visible = _visible_indices(handles)
        hidden = [_optional(_describe, h, n) for n, h in enumerate(handles) if n not in visible]
        return [device for device in hidden if device]

    def used_mib(self, uuid: str) -> float:
        try:
            handle, meminfo = self._handle(uuid), self._numa_meminfo(uuid)
            cache_mib = _page_cache_mib(meminfo) if meminfo else 0
            # Version 1 counts the driver's reserve as used, as the published peaks do.
            used_mib = float(pynvml.nvmlDeviceGetMemoryInfo(handle).used / MIB)
        except pynvml.NVMLError as error:
            raise DeviceError(f"NVML cannot read the memory of {uuid} ({error}).") from None
        # The page cache may change during the query. Taking off its smaller size hides no peak.
        return max(0, used_mib - min(cache_mib, _page_cache_mib(meminfo))) if meminfo else used_mib

    def activity(self, uuid: str) -> Activity:
        if (handle := _optional(self._handle, uuid)) is None:
            return Activity()
        milliwatts = _optional(pynvml.nvmlDeviceGetPowerUsage, handle)
        rates = _optional(pynvml.nvmlDeviceGetUtilizationRates, handle)
        return Activity(
            UNKNOWN if milliwatts is None else milliwatts / 1000,
            UNKNOWN if rates is None else rates.gpu,
        )

    def processes(self, uuid: str) -> list[DeviceProcess] | None:
        computing = self._listed(pynvml.nvmlDeviceGetComputeRunningProcesses, uuid)
        if computing is None:
            return None
        drawing = self._listed(pynvml.nvmlDeviceGetGraphicsRunningProcesses, uuid) or {}
        if servers := list(filter(self._is_mps_server, computing)):  # clients have their own list
            computing |= self._listed(pynvml.nvmlDeviceGetMPSComputeRunningProcesses, uuid) or {}
        roles = dict.fromkeys(drawing, ProcessRole.GRAPHICS)
        roles |= dict.fromkeys(computing, ProcessRole.COMPUTE)
        roles |= dict.fromkeys(servers, ProcessRole.SERVER)
        return [DeviceProcess(pid, mib, roles[pid]) for pid, mib in (drawing | computing).items()]

    def _listed(self, call: Callable[[Any], Any], uuid: str) -> dict[int, float | None] | None:
        """One of NVML's process lists, as MiB by pid. None if the GPU does not offer that list."""
        try:
            listed = call(self._handle(uuid))
        except pynvml.NVMLError as error:
            if error.value in _LISTING_UNAVAILABLE:
                return None
            raise DeviceError(f"NVML cannot list the processes of {uuid} ({error}).") from None
        return {p.pid: p.usedGpuMemory and p.usedGpuMemory / MIB for p in listed}

    def versions(self) -> dict[str, str]:
        driver = _optional(pynvml.nvmlSystemGetDriverVersion)
        cuda = _optional(pynvml.nvmlSystemGetCudaDriverVersion)
        versions = {"driver": driver, "cuda_driver": cuda and f"{cuda // 1000}.{cuda % 1000 // 10}"}
        return {name: version for name, version in versions.items() if version}


def _optional(call: Callable[..., Any], *arguments: Any) -> Any:
    """The result of an NVML call, or None if it fails."""
    try:
        return call(*arguments)
    except pynvml.NVMLError:
        return None


def _is_mps_server(pid: int) -> bool:
    name = _optional(pynvml.nvmlSystemGetProcessName, pid) or ""
    short_name = os.fsdecode(read_kernel_file(f"/proc/{pid}/comm")).strip()
    return name.endswith(_MPS_SERVER) or short_name == _MPS_SERVER[:15]  # comm holds 15 bytes


def _reachable() -> list[Any]:
    """The handles of the GPUs that can be opened, in the order of the bus."""
    try:
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        raise DeviceError(f"NVML cannot count the GPUs ({error}).") from None
    # A GPU that cannot be opened belongs to another job, and CUDA does not number it either.
    handles = [_optional(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(count)]
    return sorted((handle for handle in handles if handle is not None), key=_bus_position)


def _bus_position(handle: Any) -> tuple[int, ...]:
    pci = _optional(pynvml.nvmlDeviceGetPciInfo, handle)
    return () if pci is None else (pci.domain, pci.bus, pci.device)


def _describe(handle: Any, index: int) -> Device:
    detailed = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    mig_modes = _optional(pynvml.nvmlDeviceGetMigMode, handle)
    return Device(
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        name=_optional(pynvml.nvmlDeviceGetName, handle) or "unknown GPU",
        index=index,
        capacity_mib=pynvml.nvmlDeviceGetMemoryInfo(handle).total / MIB,
        reserved_mib=None if detailed is None else detailed.reserved / MIB,
        mig=bool(mig_modes and mig_modes[0]),
    )


def _visible_indices(handles: list[Any]) -> list[int]:
    """Apply CUDA_VISIBLE_DEVICES, which NVML itself ignores."""
    if (setting := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return list(range(len(handles)))
    uuids = [_optional(pynvml.nvmlDeviceGetUUID, handle) or "" for handle in handles]
    chosen: list[int] = []
    for name in (part.strip() for part in setting.split(",")):
        if name in ("", "-1", "NoDevFiles"):
            break
        if name.startswith("MIG-"):
            raise DeviceError(f"{name} is a MIG slice, and only whole GPUs can be measured.")
        matches = [n for n, uuid in enumerate(uuids) if name == str(n) or uuid.startswith(name)]
        if len(matches) != 1 or matches[0] in chosen:
            raise DeviceError(
                f"CUDA_VISIBLE_DEVICES={setting} does not name distinct GPUs among the "
                f"{len(handles)} here."
            )
        chosen += matches
    return chosen


def _numa_meminfo(handle: Any) -> Path | None:
    """The kernel's meminfo file for a GPU that is a NUMA node, as a GH200 or GB200 can be.

    The driver reports every page of such a node as used unless it is free. So files that anyone
    has read count as GPU memory, although the kernel can drop them from its page cache.
    """
    try:
        number = pynvml.nvmlDeviceGetNumaNodeId(handle)
    except pynvml.NVMLError:
        return None
    total_mib = pynvml.nvmlDeviceGetMemoryInfo(handle).total / MIB
    meminfo = sysfs_root() / f"devices/system/node/node{number}/meminfo"
    # A node of another size is not this GPU's memory, and its cache must not be taken off.
    is_the_gpus = math.isclose(_sum_mib(meminfo, b"MemTotal"), total_mib, rel_tol=0.05)
    return meminfo if is_the_gpus else None


def _page_cache_mib(meminfo: Path) -> float:
    """The page cache that the kernel can drop, which excludes shared memory and locked pages."""
    return _sum_mib(meminfo, rb"(?:Active|Inactive)\(file\)")


def _sum_mib(meminfo: Path, names: bytes) -> float:
    sizes_kib = re.findall(rb" %b: +(\d+) kB" % names, read_kernel_file(str(meminfo)))
    return sum(map(int, sizes_kib)) / 1024
