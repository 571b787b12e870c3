"""Where a case lies outside what was measured."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...frameworks.verl.releases import uses_legacy_trainer
from ...protocols.counts import counted
from ...protocols.reading.field_types import release_of
from ..gpus import GPUS
from ..memory.case import Case

MEASURED_STACK = "verl 0.9 and 0.10 with FSDP and vLLM, on A100-40GB and MI250X"
# The releases that the rows without versions stand for. verl 0.9 syncs weights as they show.
_MEASURED_RELEASES = {"verl": ((0, 9), (0, 10)), "vLLM": ((0, 18),)}
_MUCH_LARGER = 1.5
_USUAL_WIDENING = 0.05


@dataclass(frozen=True)
class Departure:
    """One way in which a case differs from all that was measured."""

    what: str
    widening: float = _USUAL_WIDENING  # a share of the demand, which is judged and not measured


def device_of(case: Case) -> tuple[str, int]:
    """The GPU, by one name for all its spellings."""
    gpu = case.gpu
    name = gpu.name if gpu in GPUS else re.sub(r"nvidia|[^a-z0-9]", "", gpu.name.lower())
    return name, gpu.capacity_mib


def other_releases(case: Case) -> tuple[str, ...]:
    versions = {"verl": case.row.verl_version, "vLLM": case.row.vllm_version}
    return tuple(
        f"{package} {version}"
        for package, version in versions.items()
        if version and release_of(version)[:2] not in _MEASURED_RELEASES[package]
    )


class Coverage:
    """The devices, sizes and settings that the measurements cover."""

    def __init__(self, measured: Sequence[Case]) -> None:
        self._traits = {trait for case in measured for trait in _traits(case)}
        self._most_parameters = max((case.model.parameter_count for case in measured), default=1)

    def departures(self, case: Case) -> list[Departure]:
        found = [each for trait, each in _traits(case).items() if trait not in self._traits]
        times_larger = case.model.parameter_count / self._most_parameters
        if times_larger > _MUCH_LARGER:
            size = f"a model of {case.model.parameter_count / 1e9:.0f}B parameters"
            found.append(Departure(size, 0.03 * math.log2(times_larger)))
        return found


def _traits(case: Case) -> dict[object, Departure]:
    """Map each trait of a case to the departure to report if no measurement shares it."""
    row = case.row
    gpu = Departure(f"{row.accelerator or 'a GPU'} with {case.capacity_mib:,} MiB")
    # The NVIDIA and AMD runs differ in all of these at once, so each vendor stands alone.
    software = [
        Departure("verl's legacy trainer" if uses_legacy_trainer(row) else "verl's V1 trainer"),
        Departure("vLLM in eager mode" if row.enforce_eager else "vLLM with CUDA graphs", 0.02),
        *map(Departure, other_releases(case)),
    ]
    return {
        device_of(case): gpu,
        **{each.what: each for each in _settings(case)},
        **{(case.is_amd, each.what): each for each in software},
    }


def _settings(case: Case) -> Iterator[Departure]:
    row, stack = case.row, case.stack
    yield Departure(f"tensor parallel size {row.rollout_tp_size}", 0.08)
    yield Departure(counted(row.gpu_count, "GPU"), 0.03)
    yield Departure(f"optimizer offload {'on' if row.optimizer_offload else 'off'}", 0.01)
    is_adapted = row.lora_rank > 0
    for applies, what, widening in (
        (is_adapted, f"LoRA rank {row.lora_rank}", 0.02),
        (not is_adapted, "full fine-tuning", 0.08),
        (stack.engine == "sglang", "SGLang", 0.25),
        (row.algorithm == "ppo", "a critic", 0.08),
        (stack.reward_model is not None, "a reward model", 0.08),
        (stack.nodes > 1, f"{stack.nodes} nodes", 0.03),
        (row.strategy == "fsdp2", "FSDP2", 0.05),
        (0 < stack.fsdp_size < row.gpu_count, "partial sharding", 0.03),
        (not stack.reshard_after_forward, "an actor that stays unsharded", 0.05),
        (stack.offload_policy and row.strategy == "fsdp2", "FSDP2's offload policy", 0.05),
        (stack.actor_element_bytes == 2, "an actor in 16 bits", 0.05),
        (row.use_dynamic_bsz, "dynamic batches", 0.02),
        (row.sequence_parallel_size > 1, "sequence parallelism", 0.05),
        (row.use_fused_kernels, "fused kernels", 0.05),
        (row.activation_offload, "activation offload", 0.05),
        (not stack.torch_compile, "no torch.compile", 0.02),
        (stack.use_liger, "Liger kernels", 0.02),
        (stack.entropy_coeff != 0, "entropy in the loss", 0.05),
        (not stack.gradient_checkpointing, "no gradient checkpointing", 0.05),
        (not stack.remove_padding, "padded batches", 0.05),
        (is_adapted and stack.merge_adapters, "merged adapters", 0.05),
        (is_adapted and not row.layered_summon, "layered_summon off", 0.05),
        (is_adapted and "dummy" in stack.load_format, "base weights sent by the actor", 0.05),
    ):
        if applies:
            yield Departure(what, widening)
    yield from (Departure(f"a model with {feature}", 0.1) for feature in case.model.approximate)
    yield from map(Departure, stack.differences)
