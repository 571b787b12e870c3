"""Everything that one prediction depends on."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ...frameworks.verl.stack import Stack
from ...protocols.configuration import Configuration
from ...protocols.vocabulary import Label
from ..gpus import Gpu, find_gpu, vendor_of
from ..metadata.model_metadata import ModelMetadata

MIB = 2**20
MEASURED_GPU = "NVIDIA A100-SXM4-40GB"
_MEASURED_RESERVE = 492 / 40960  # NVML's total less CUDA's, as a share; for GPUs not in the table


@dataclass(frozen=True)
class Case:
    """A configuration with its models, and what else of verl's settings bears on memory."""

    row: Configuration
    model: ModelMetadata
    stack: Stack
    critic_model: ModelMetadata | None = None  # None: the actor's, if there is a critic at all
    reward_model: ModelMetadata | None = None  # likewise

    @cached_property
    def gpu(self) -> Gpu:
        """The table's GPU, with the row's capacity if it gives one."""
        name, capacity = self.row.accelerator, self.row.device_capacity_mib
        known = find_gpu(name or MEASURED_GPU)
        if known and capacity in (None, known.capacity_mib):
            return known
        is_amd = vendor_of(name) == "amd"
        reserved = 0 if is_amd else round((capacity or 0) * _MEASURED_RESERVE)
        return Gpu(name or "a GPU", capacity or 0, reserved, "amd" if is_amd else "nvidia")

    @property
    def is_amd(self) -> bool:
        return self.gpu.vendor == "amd"

    @property
    def capacity_mib(self) -> int:
        return self.gpu.capacity_mib

    @property
    def usable_mib(self) -> int:
        """What CUDA sees, of which an engine's utilization is a share."""
        return self.gpu.capacity_mib - self.gpu.reserved_mib

    @property
    def margin_limit_mib(self) -> int:
        return self.row.margin_limit_mib or self.capacity_mib * 95 // 100

    def with_columns(self, **columns: Any) -> "Case":
        return replace(self, row=self.row.model_copy(update=columns))

    def label_at(self, peak_mib: float) -> Label:
        if peak_mib > self.capacity_mib:
            return Label.MEMORY_FAILURE
        return Label.ABOVE_MARGIN if peak_mib > self.margin_limit_mib else Label.WITHIN_MARGIN
