"""The kinds of device that a protocol can name. The sampler imports this, so it stays light."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace

DEFAULT_IDLE_MIB = 1024
# Pinning host memory, as vLLM's sleep does, blocks NVML on the whole node for seconds.
DEFAULT_MAX_GAP_MS = 10_000
_AMD_NAME = re.compile(r"\b(amd|instinct|radeon|mi\d{2,3}[ax]?)\b", re.IGNORECASE)


@dataclass(frozen=True)
class Vendor:
    """All that differs between one maker's devices and another's."""

    source: str  # the class that reads them, as module:name
    visibility_variable: str  # shows a process only the devices whose numbers it lists
    variables: dict[str, str] = field(default_factory=dict)  # make them number devices as NVML does
    container_flags: tuple[str, ...] = ()  # let Apptainer see the devices
    brand_words: tuple[str, ...] = ()  # may be left out of a device's name
    capacity_tolerance: float = 0.02  # drivers differ in what they report for one model
    is_gpu: bool = True
    rival_variables: tuple[str, ...] = ()  # would renumber the devices, so runs get none
    generic_name: str | None = None  # stands for any of its models, where none is named


_NVIDIA = Vendor(
    source="rlvram.monitors.devices.nvidia:NvidiaSource",
    visibility_variable="CUDA_VISIBLE_DEVICES",
    variables={"CUDA_DEVICE_ORDER": "PCI_BUS_ID"},
    container_flags=("--nv",),
    brand_words=("nvidia", "tesla"),
)
VENDORS = {
    "nvidia": _NVIDIA,
    "amd": Vendor(
        source="rlvram.monitors.devices.amd:AmdSource",
        # Ray reads only this one, and verl refuses it beside ROCR's or a different CUDA one.
        visibility_variable="HIP_VISIBLE_DEVICES",
        rival_variables=("ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"),
        container_flags=("--rocm",),
        brand_words=("amd", "instinct", "oam"),
        generic_name="AMD GPU",
    ),
    # It keeps CUDA's variable, which hides any GPUs from the run.
    "host": replace(_NVIDIA, source="rlvram.monitors.devices.host:HostSource", is_gpu=False),
}


def vendor_named(accelerator: str | None) -> str:
    """The vendor of a GPU, judged by its name."""
    return "amd" if _AMD_NAME.search((accelerator or "").replace("_", " ")) else "nvidia"


def rivals_of(variables: Collection[str]) -> list[str]:
    """The variables to unset, because they conflict with a visibility variable among these."""
    vendors = (vendor for vendor in VENDORS.values() if vendor.visibility_variable in variables)
    return [name for vendor in vendors for name in vendor.rival_variables]
