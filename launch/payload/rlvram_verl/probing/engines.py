"""Read and change one of verl's training engines, whichever back end it has."""

from __future__ import annotations

import inspect
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from verl.utils import seqlen_balancing
from verl.utils.device import get_device_name, get_torch_device

from .shapes import Layout

_ABSENT = object()


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give one object another attribute or method for a while."""
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


def modules(engine: Any) -> list[Any]:
    """List the model's parts. A pipeline has several on one rank."""
    return list(engine.module) if isinstance(engine.module, (list, tuple)) else [engine.module]


def layout(engine: Any, options: dict[str, Any], *, is_update: bool) -> Layout:
    """Describe how the engine splits a batch. `options` are those that a real batch had."""
    config = engine.engine_config
    defers_sync = is_update and hasattr(engine, "_gradient_sync_context")
    defers_sync = defers_sync and getattr(config, "use_no_sync_for_gradient_accumulation", True)
    stages = getattr(config, "pipeline_model_parallel_size", 1)
    is_interleaved = (getattr(config, "virtual_pipeline_model_parallel_size", None) or 1) > 1
    return Layout(
        budget_gpus=options.get("sp_size", 1),
        has_hard_budget=_has_hard_budget(),
        removes_padding=bool(options.get("use_remove_padding", True)),
        # A pipeline holds the activations of up to two micro batches for each of its stages.
        micro_batches=max(3 if defers_sync else 2, 2 * stages),
        count_unit=engine.tf_config.microbatch_group_size_per_vp_stage if is_interleaved else 1,
    )


def _has_hard_budget() -> bool:
    """Ask the source, since a project's copy of verl can differ from its version number."""
    return (
        "within_limit"
        in inspect.unwrap(seqlen_balancing.rearrange_micro_batches).__code__.co_varnames
    )


def can_switch_split(engine: Any) -> bool:
    return not getattr(engine.engine_config, "dynamic_context_parallel", False)


def can_switch_offload(engine: Any) -> bool:
    """Whether verl's two offload flags count. They do not where FSDP offloads by itself."""
    config = engine.engine_config
    has_policy = config.strategy != "fsdp" and getattr(config, "offload_policy", False)
    offloads_itself = has_policy or getattr(config, "enable_fsdp_offload", False)
    return hasattr(engine, "_is_offload_param") and not (offloads_itself or config.forward_only)


def offload(engine: Any) -> tuple[bool, bool]:
    """Say whether the parameters, and the optimizer's state, rest on the host."""
    return bool(engine.is_param_offload_enabled), bool(engine.is_optimizer_offload_enabled)


def set_offload(engine: Any, wanted: tuple[bool, bool]) -> None:
    """Set the two flags, and move the state to where it would rest under them."""
    changes = [now != then for now, then in zip(offload(engine), wanted)]
    engine._is_offload_param, engine._is_offload_optimizer = wanted
    for to_host, device in ((True, "cpu"), (False, get_device_name())):
        model, optimizer = (changed and on == to_host for changed, on in zip(changes, wanted))
        if model or optimizer:
            engine.to(device=device, model=model, optimizer=optimizer, grad=model)


def _optimizers(engine: Any) -> list[Any]:
    optimizer = engine.optimizer
    if hasattr(optimizer, "optimizers_dict"):  # VeOmni's, with experts
        return list(optimizer.optimizers_dict.values())
    return list(getattr(optimizer, "optimizers", [optimizer]))  # torchtitan's container


def has_optimizer_state(engine: Any) -> bool:
    """Whether Adam has made its state. A step with a gradient that is not finite makes none."""
    return all(
        each.state or not any(group["params"] for group in each.param_groups)
        for each in _optimizers(engine)
        if "adam" in type(each).__name__.lower()
    )


@contextmanager
def without_learning(engine: Any) -> Iterator[None]:
    """Let the optimizer step as usual, but keep the weights and the schedule as they are."""
    with ExitStack() as stack:
        for group in (group for each in _optimizers(engine) for group in each.param_groups):
            stack.callback(group.__setitem__, "lr", group["lr"])
            group["lr"] = group["lr"] * 0
        stack.enter_context(replaced(engine, "lr_scheduler_step", lambda: 0.0))
        yield


@contextmanager
def timing_moves(engine: Any, add_seconds: Callable[[float], None]) -> Iterator[None]:
    """Report how long each move to or from the host takes."""
    move = engine.to

    def timed(*args: Any, **options: Any) -> None:
        get_torch_device().synchronize()
        start = time.perf_counter()
        move(*args, **options)
        get_torch_device().synchronize()
        if any(offload(engine)):  # verl also calls this with nothing to move
            add_seconds(time.perf_counter() - start)

    with replaced(engine, "to", timed):
        yield
