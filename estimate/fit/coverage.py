"""Where a case lies outside what was measured, and what the memory model refuses."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...protocols.errors import Problem
from ..memory.volumes import DRIVER_RESERVED_MIB, MEASURED_CAPACITY_MIB, Case

MEASURED_STACK = "verl 0.10.0.dev0 (FSDP), vLLM 0.18 and torch 2.10 on A100-SXM4-40GB"
_MEASURED_RELEASES = {"verl": (("0", "9"), ("0", "10")), "vLLM": (("0", "18"),)}
HOST_ACCELERATOR = "host memory"
_MUCH_LARGER = 1.5
_MOST_NODE_GPUS = 16


@dataclass(frozen=True)
class Departure:
    """One way in which a case differs from all that was measured."""

    what: str
    widening: float  # a share of the peak; a judgement, since nothing was measured there


def device_of(case: Case) -> tuple[str, int]:
    """The GPU, named so that `A100` at the measured capacity is the measured one."""
    name = re.sub(r"nvidia|[^a-z0-9]", "", (case.row.accelerator or "").lower())
    as_measured = case.capacity_mib == MEASURED_CAPACITY_MIB and (not name or "a100" in name)
    return ("a100" if as_measured else name), case.capacity_mib


def version_differences(verl: str | None, vllm: str | None) -> tuple[str, ...]:
    """verl 0.9 syncs weights in the way that the measurements show; earlier releases do not."""
    return tuple(
        f"{package} {version}"
        for package, version in (("verl", verl), ("vLLM", vllm))
        if version and tuple(version.lstrip("v").split(".")[:2]) not in _MEASURED_RELEASES[package]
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
    row = case.row
    gpu = f"{row.accelerator or 'a GPU'} with {case.capacity_mib:,} MiB"
    named = [
        Departure(f"tensor parallel size {row.rollout_tp_size}", 0.08),
        Departure(f"LoRA rank {row.lora_rank}", 0.02),
        Departure(f"{row.gpu_count} GPU{'s' * (row.gpu_count > 1)}", 0.03),
        Departure(f"optimizer offload {'on' if row.optimizer_offload else 'off'}", 0.01),
        *(Departure(difference, 0.05) for difference in case.stack.differences),
    ]
    return {device_of(case): Departure(gpu, 0.05), **{each.what: each for each in named}}


def refusals(case: Case) -> Iterator[Problem]:
    """Why the memory model cannot predict this case."""
    row, model = case.row, case.model
    place = f"configuration {row.configuration_id}"
    measure = "measure it instead, with `rlvram measure -- COMMAND`."
    for feature in model.unmodelled:
        yield Problem(model.model_id, f"has {feature}, which is not modelled.", measure)
    dense_layer = sum(rows * columns for rows, columns in model.linear_shapes(fused=False))
    if not model.unmodelled and model.largest_transformer_layer_elements > 2 * dense_layer:
        cause = "has far larger layers than a dense model of its shape; experts are not modelled."
        yield Problem(model.model_id, cause, measure)
    if row.accelerator == HOST_ACCELERATOR:
        yield Problem(place, "is for host memory, and only GPU memory is modelled.", measure)
    elif row.device_capacity_mib is None and device_of(case)[0] != "a100":
        cause = f"names the GPU {row.accelerator!r} but not its memory."
        yield Problem(place, cause, "give device_capacity_mib, or --capacity-mib.")
    if case.capacity_mib <= DRIVER_RESERVED_MIB:
        cause = f"has a capacity of only {case.capacity_mib} MiB."
        yield Problem(place, cause, "give it in MiB: 40960 for a 40 GB GPU.")
    if row.gpu_count > _MOST_NODE_GPUS:
        cause = f"has {row.gpu_count} GPUs, and several nodes are not modelled."
        yield Problem(place, cause, f"use {_MOST_NODE_GPUS} or fewer.")
    if case.margin_limit_mib > case.capacity_mib:
        cause = f"has a margin limit above its capacity of {case.capacity_mib:,} MiB."
        yield Problem(place, cause, "lower it; 95% of the capacity is usual.")
    for kind, mean, cap in (
        ("prompt", row.mean_prompt_tokens, row.max_prompt_length),
        ("response", row.mean_response_tokens, row.max_response_length),
    ):
        if mean and mean > cap:
            cause = f"has {kind}s of {mean:,.0f} tokens on average, above their cap of {cap:,}."
            yield Problem(place, cause, f"raise max_{kind}_length.")
    tp = row.rollout_tp_size
    if row.gpu_count % tp or model.num_attention_heads % tp:
        cause = (
            f"rollout_tp_size {tp} must divide both {row.gpu_count} GPUs and "
            f"{model.num_attention_heads} attention heads."
        )
        yield Problem(place, cause, "use 1, or another common divisor.")
