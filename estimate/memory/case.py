"""Everything that one prediction depends on."""

from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from typing import Any

from ...frameworks.verl.keys import USE_V1
from ...frameworks.verl.releases import (
    MEASURED_VERSION,
    NEWEST,
    Release,
    last_release,
    verl_release,
)
from ...frameworks.verl.split_loss import Effect, split_effect
from ...frameworks.verl.stack import Stack
from ...frameworks.verl.which_release import NOTHING_TELLS, ReleaseChoice
from ...protocols.configuration import Configuration
from ...protocols.vocabulary import Label
from ...protocols.workloads import WORKLOADS
from ..gpus import Gpu, find_gpu, usual_margin_limit_mib, vendor_of
from ..metadata.model_metadata import ModelMetadata

MIB = 2**20
MEASURED_GPU = "NVIDIA A100-SXM4-40GB"
_MEASURED_RESERVE = 492 / 40960  # the share that the driver keeps; assumed for an unknown GPU


class Outlook(Enum):
    """Which value to take for what is not known."""

    LOW = "low"
    EXPECTED = "expected"
    HIGH = "high"


@dataclass(frozen=True)
class Case:
    """A configuration with its models, and verl's other settings that decide memory."""

    row: Configuration
    model: ModelMetadata
    stack: Stack
    critic_model: ModelMetadata | None = None  # None: the actor's, if there is a critic at all
    reward_model: ModelMetadata | None = None  # likewise

    @cached_property
    def gpu(self) -> Gpu:
        """The known GPU that the row names, or a new one if the row gives another capacity."""
        name, capacity = self.row.accelerator, self.row.device_capacity_mib
        known = find_gpu(name or MEASURED_GPU)
        if known and capacity in (None, known.capacity_mib):
            return known
        is_amd = vendor_of(name) == "amd"
        reserved = 0 if is_amd else round((capacity or 0) * _MEASURED_RESERVE)
        name = name or f"GPU of {capacity or 0:,} MiB"
        return Gpu(name, capacity or 0, reserved, "amd" if is_amd else "nvidia")

    @cached_property
    def _release_choice(self) -> ReleaseChoice:
        row, choice = self.row, self.stack.release_choice
        if (stated := row.verl_version) and stated != choice.named:  # as in a row of a table
            why = "" if last_release(stated) == stated else f"{stated} is a development version"
            return ReleaseChoice(last_release(stated), why, stated)
        # The study's tables name no version for its A100.
        is_studied = row.workload_id in WORKLOADS and self.gpu == find_gpu(MEASURED_GPU)
        if is_studied and not stated and (row.study or (row.lora_rank and not choice.version)):
            why = "the study ran that build on this GPU with this workload"
            return ReleaseChoice(MEASURED_VERSION, why)
        return choice if choice.version else choice._replace(why=NOTHING_TELLS)

    @property
    def verl_version(self) -> str:
        """The release that is modelled, whether or not anyone named it."""
        return self._release_choice.version or NEWEST

    @cached_property
    def release(self) -> Release:
        return verl_release(self.verl_version, self._release_choice.changes)

    @property
    def is_release_guessed(self) -> bool:
        return self._release_choice.why == NOTHING_TELLS

    @property
    def release_note(self) -> str:
        """Which release is assumed, and why. Empty if the user named it."""
        if not (why := self._release_choice.why):
            return ""
        return f"verl {self.verl_version} is assumed: {why}. --verl-version names another."

    @property
    def uses_legacy_trainer(self) -> bool:
        return self.row.verl_trainer == "legacy" or not self.release.has_v1_trainer

    def split_effect(self, stage: str) -> Effect | None:
        """Why another split of this stage's batch may change the loss. None if it does not."""
        settings = dict(self.stack.loss_settings)
        if self.row.verl_trainer:
            settings[USE_V1] = str(self.row.verl_trainer == "v1")
        return split_effect(stage, settings, self._release_choice.named)

    @property
    def is_amd(self) -> bool:
        return self.gpu.vendor == "amd"

    @property
    def capacity_mib(self) -> int:
        return self.gpu.capacity_mib

    @property
    def usable_mib(self) -> int:
        """The memory that CUDA sees. A rollout engine's utilization is a share of it."""
        return self.gpu.capacity_mib - self.gpu.reserved_mib

    @property
    def margin_limit_mib(self) -> int:
        return self.row.margin_limit_mib or usual_margin_limit_mib(self.capacity_mib)

    def with_columns(self, **columns: Any) -> "Case":
        return replace(self, row=self.row.model_copy(update=columns))

    def under_other_releases(self) -> list["Case"]:
        """This launch as each other release that it may be for would run it.

        A setting that was changed since the launch was read, as by a remedy, keeps its new value.
        """
        row, stack, cases = self.row, self.stack, []
        context = self.model.max_position_embeddings or row.max_model_len
        for reading in stack.other_readings if self._release_choice == stack.release_choice else ():
            columns = {}
            for name, own, other in reading.columns:
                unset = context if name == "max_model_len" else False
                if getattr(row, name) == (own or unset):
                    columns[name] = other or unset
            fields = {name: new for name, own, new in reading.fields if getattr(stack, name) == own}
            other_stack = stack.model_copy(update={**fields, "other_readings": ()})
            cases.append(replace(self.with_columns(**columns), stack=other_stack))
        return cases

    def label_at(self, peak_mib: float) -> Label:
        if peak_mib > self.capacity_mib:
            return Label.MEMORY_FAILURE
        return Label.ABOVE_MARGIN if peak_mib > self.margin_limit_mib else Label.WITHIN_MARGIN


def defers_reduction(case: Case) -> bool:
    """Whether whole gradients wait on every GPU until an update's last micro batch."""
    when = case.release.defers_gradient_reduction
    return when == "always" or (when == "if_asked" and case.stack.defer_gradient_reduction)
