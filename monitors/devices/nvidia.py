"""NVIDIA GPUs through NVML, always by UUID."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import pynvml

from .base import MIB, UNKNOWN, Device, DeviceError, Reading, Source


class NvidiaSource(Source):
    """The GPUs that CUDA would show this process, numbered by their place on the bus."""

    def __init__(self) -> None:
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError as error:
            raise DeviceError(f"no NVIDIA GPU can be reached ({error}).") from None
        self._handle = cache(pynvml.nvmlDeviceGetHandleByUUID)

    def devices(self) -> list[Device]:
        try:
            count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            raise DeviceError(f"NVML cannot count the GPUs ({error}).") from None
        # A GPU that cannot be opened belongs to another job, and CUDA does not number it either.
        handles = [_optional(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(count)]
        reachable = sorted((h for h in handles if h is not None), key=_bus_position)
        try:
            devices = [_describe(handle, index) for index, handle in enumerate(reachable)]
        except pynvml.NVMLError as error:
            raise DeviceError(f"NVML cannot describe a GPU ({error}).") from None
        return _visible(devices, os.environ.get("CUDA_VISIBLE_DEVICES"))

    def read(self, uuid: str) -> Reading:
        try:
            handle = self._handle(uuid)
            # Version 1 counts the driver's reserve as used, as the published peaks do.
            used = pynvml.nvmlDeviceGetMemoryInfo(handle).used
        except pynvml.NVMLError as error:
            raise DeviceError(f"NVML cannot read the memory of {uuid} ({error}).") from None
        milliwatts = _optional(pynvml.nvmlDeviceGetPowerUsage, handle)
        rates = _optional(pynvml.nvmlDeviceGetUtilizationRates, handle)
        return Reading(
            used / MIB,
            UNKNOWN if milliwatts is None else milliwatts / 1000,
            UNKNOWN if rates is None else rates.gpu,
        )

    def processes(self, uuid: str) -> list[int] | None:
        try:
            listed = pynvml.nvmlDeviceGetComputeRunningProcesses(self._handle(uuid))
        except pynvml.NVMLError:
            return None
        return [process.pid for process in listed]

    def versions(self) -> dict[str, str]:
        driver = _optional(pynvml.nvmlSystemGetDriverVersion)
        cuda = _optional(pynvml.nvmlSystemGetCudaDriverVersion)
        versions = {"driver": driver, "cuda_driver": cuda and f"{cuda // 1000}.{cuda % 1000 // 10}"}
        return {name: version for name, version in versions.items() if version}


def _optional(call: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return call(*arguments)
    except pynvml.NVMLError:
        return None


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


def _visible(devices: list[Device], setting: str | None) -> list[Device]:
    """NVML ignores CUDA_VISIBLE_DEVICES, so apply it here."""
    if setting is None:
        return devices
    chosen: list[Device] = []
    for name in (part.strip() for part in setting.split(",")):
        if name in ("", "-1", "NoDevFiles"):
            break
        if name.startswith("MIG-"):
            raise DeviceError(f"{name} is a MIG slice, and only whole GPUs can be measured.")
        matches = [d for d in devices if name == str(d["index"]) or d["uuid"].startswith(name)]
        if len(matches) != 1 or matches[0] in chosen:
            raise DeviceError(
                f"CUDA_VISIBLE_DEVICES={setting} does not name distinct GPUs among the "
                f"{len(devices)} here."
            )
        chosen += matches
    return chosen
