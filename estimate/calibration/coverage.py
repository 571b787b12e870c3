"""Where a case lies outside what was measured, and which terms each departure puts in doubt."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...protocols.counts import counted
from ...protocols.reading.field_types import release_of
from ..gpus import GPUS
from ..memory.case import Case
from .doubts import Doubt

MEASURED_STACK = "verl 0.9 and 0.10 with FSDP and vLLM, on A100-40GB and MI250X"
# The releases that the rows without versions stand for. verl 0.9 syncs weights as they show.
_MEASURED_RELEASES = {"verl": ((0, 9), (0, 10)), "vLLM": ((0, 18),)}
_MUCH_LARGER = 1.5

_OTHER_RELEASE = Doubt(context_mib=400, workspace=0.3, activations=0.05)
_OTHER_SYNC = Doubt(transfer=0.1)
_OTHER_LAYERS = Doubt(context_mib=500, workspace=1, units=0.2, activations=0.3)
# By a part of a feature's name. An encoder's activations are among the upper bound's own terms.
_FEATURES = {
    "encoder whose size": Doubt(state=0.03),
    "vision or audio encoder": _OTHER_LAYERS._replace(activations=0.1),
}
_ANYTHING = Doubt(500, workspace=0.3, transfer=0.2, units=0.2, activations=0.2, state=0.05)
# What a setting that the model leaves out can touch, by a pattern for its name in
# `Stack.differences`. One that is not listed can touch anything.
_NOT_MODELLED = {
    "multi_turn|max_model_len": Doubt(workspace=0.3),
    "known only roughly": Doubt(),  # the bounds cover each release that it may be
    "calculate_entropy|sum_pi|pad_to_length": Doubt(activations=0.5),
    "forward_prefetch|use_orig_params": Doubt(units=0.3),
    "multi_stage_wake_up": _OTHER_SYNC,
    "tiled_mlp|entropy_checkpointing|prefix_grouper": Doubt(activations=0.1, may_save=True),
    "optimizer=|quantization|freeze_|_parallel_size|not read|would tell|unknown size": (
        _ANYTHING._replace(may_save=True)
    ),
}


@dataclass(frozen=True)
class Departure:
    """One way in which a case differs from all that was measured."""

    what: str
    doubt: Doubt


def device_of(case: Case) -> tuple[str, int]:
    """The GPU, by one name for all its spellings."""
    gpu = case.gpu
    name = gpu.name if gpu in GPUS else re.sub(r"nvidia|[^a-z0-9]", "", gpu.name.lower())
    return name, gpu.capacity_mib


def other_releases(case: Case) -> tuple[str, ...]:
    versions = {"verl": case.verl_version, "vLLM": case.row.vllm_version}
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
            share = 0.03 * math.log2(times_larger)
            found.append(Departure(size, Doubt(workspace=share, transfer=share, units=share)))
        return found


def _traits(case: Case) -> dict[object, Departure]:
    """Map each trait of a case to the departure to report if no measurement shares it."""
    row = case.row
    name = f"{row.accelerator or 'a GPU'} with {case.capacity_mib:,} MiB"
    trainer = "verl's legacy trainer" if case.uses_legacy_trainer else "verl's V1 trainer"
    graphs = "vLLM in eager mode" if row.enforce_eager else "vLLM with CUDA graphs"
    # The NVIDIA and AMD runs differ in all of these at once, so each vendor stands alone.
    software = [
        Departure(trainer, Doubt(transfer=0.05)),
        Departure(graphs, Doubt(context_mib=300)),
        *(Departure(release, _OTHER_RELEASE) for release in other_releases(case)),
    ]
    return {
        device_of(case): Departure(name, Doubt(context_mib=600)),
        **{each.what: each for each in _settings(case)},
        **{(case.is_amd, each.what): each for each in software},
    }


def _settings(case: Case) -> Iterator[Departure]:
    row, stack = case.row, case.stack
    # NCCL keeps buffers on each GPU for every group of processes, and more for a larger group.
    tensor_parallel = Doubt(context_mib=600, workspace=0.2)
    yield Departure(f"tensor parallel size {row.rollout_tp_size}", tensor_parallel)
    yield Departure(counted(row.gpu_count, "GPU"), Doubt(context_mib=400))
    offload = f"optimizer offload {'on' if row.optimizer_offload else 'off'}"
    yield Departure(offload, Doubt(context_mib=100))
    is_adapted, is_fsdp2 = row.lora_rank > 0, row.strategy == "fsdp2"
    for applies, what, doubt in (
        # Older releases compute the entropy in every update, and keep to no token budget.
        (case.is_release_guessed, "no known release of verl", Doubt(400, activations=0.4)),
        (is_adapted, f"LoRA rank {row.lora_rank}", Doubt(context_mib=100, transfer=0.02)),
        (not is_adapted, "full fine-tuning", Doubt(transfer=0.1, units=0.2)),
        (stack.engine == "sglang", "SGLang", Doubt(workspace=1, transfer=0.1)),
        (row.algorithm == "ppo", "a critic", Doubt(context_mib=300, units=0.2)),
        (stack.reward_model is not None, "a reward model", Doubt(context_mib=1000, units=0.2)),
        (stack.nodes > 1, f"{stack.nodes} nodes", Doubt(context_mib=600)),
        (is_fsdp2, "FSDP2", Doubt(transfer=0.2, units=0.2)),
        (0 < stack.fsdp_size < row.gpu_count, "partial sharding", Doubt(context_mib=400)),
        (not stack.reshard_after_forward, "an actor that stays unsharded", Doubt(units=0.1)),
        (stack.offload_policy and is_fsdp2, "FSDP2's offload policy", Doubt(units=0.3)),
        (stack.actor_element_bytes == 2, "an actor in 16 bits", Doubt(transfer=0.05, units=0.05)),
        # Shapes that keep changing split the allocator's blocks, so that it reserves new ones.
        (row.use_dynamic_bsz, "dynamic batches", Doubt(activations=0.1)),
        (row.sequence_parallel_size > 1, "sequence parallelism", Doubt(400, activations=0.1)),
        (row.use_fused_kernels, "fused kernels", Doubt(activations=0.2)),
        (row.activation_offload, "activation offload", Doubt(activations=0.1)),
        (not stack.torch_compile, "no torch.compile", Doubt(activations=0.05)),
        (stack.use_liger, "Liger kernels", Doubt(activations=0.1)),
        (stack.entropy_coeff != 0, "entropy in the loss", Doubt(activations=0.1)),
        (not stack.gradient_checkpointing, "no gradient checkpointing", Doubt(activations=0.1)),
        (not stack.remove_padding, "padded batches", Doubt(activations=0.1)),
        (is_adapted and stack.merge_adapters, "merged adapters", _OTHER_SYNC),
        (is_adapted and not row.layered_summon, "layered_summon off", _OTHER_SYNC),
        (
            is_adapted and "dummy" in stack.load_format,
            "base weights sent by the actor",
            _OTHER_SYNC,
        ),
    ):
        if applies:
            yield Departure(what, doubt)
    for feature in case.model.approximate:
        doubts = (doubt for pattern, doubt in _FEATURES.items() if pattern in feature)
        yield Departure(f"a model with {feature}", next(doubts, _OTHER_LAYERS))
    yield from (Departure(what, _doubt_about(what)) for what in stack.differences)


def _doubt_about(difference: str) -> Doubt:
    matching = (doubt for pattern, doubt in _NOT_MODELLED.items() if re.search(pattern, difference))
    return next(matching, _ANYTHING)
