"""The kinds of device that a protocol can name. The sampler imports this, so it stays light."""

from dataclasses import dataclass, field, replace

DEFAULT_IDLE_MIB = 1024
# Pinning host memory, as vLLM's sleep does, blocks NVML on the whole node for seconds.
DEFAULT_MAX_GAP_MS = 10_000


@dataclass(frozen=True)
class Vendor:
    """All that differs between one maker's devices and another's."""

    source: str  # the class that reads them, as module:name
    visibility_variable: str  # shows a process only the devices whose numbers it lists
    variables: dict[str, str] = field(default_factory=dict)  # make those numbers mean ours
    container_flags: tuple[str, ...] = ()  # let Apptainer see them
    brand_words: tuple[str, ...] = ()  # may be left out of a device's name
    capacity_tolerance: float = 0.02  # drivers differ in what they report for one model
    is_gpu: bool = True


_NVIDIA = Vendor(
    source="rlvram.monitors.devices.nvidia:NvidiaSource",
    visibility_variable="CUDA_VISIBLE_DEVICES",
    variables={"CUDA_DEVICE_ORDER": "PCI_BUS_ID"},
    container_flags=("--nv",),
    brand_words=("nvidia", "tesla"),
)
VENDORS = {
    "nvidia": _NVIDIA,
    # It keeps CUDA's variable, which hides any GPUs from the run.
    "host": replace(_NVIDIA, source="rlvram.monitors.devices.host:HostSource", is_gpu=False),
}
