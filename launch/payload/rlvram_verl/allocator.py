"""The allocator trace: the device's own memory counters, read around each worker's methods."""

import functools
import inspect
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from rlvram_evidence import append_line
from rlvram_patches import Function

WORKER_STAGES = {
    "init_model": "initializing",
    "compute_log_prob": "actor_logprob",
    "compute_ref_log_prob": "reference_logprob",
    "update_actor": "actor_update",
    "save_checkpoint": "checkpoint",
    "update_weights": "weight_sync",
}


def record_allocator(stage: str, moment: str) -> None:
    # A reading explains a peak; it must not end the run.
    with suppress(RuntimeError, OSError, AttributeError):
        import torch

        devices = sys.modules.get("verl.utils.device")  # before 0.4, verl knows only CUDA
        device = devices.get_torch_device() if devices else torch.cuda
        if not device.is_initialized():
            return
        if os.environ.get("RLVRAM_ALLOCATOR_SYNC") == "1" and moment != "failed":
            device.synchronize()
        reading = {
            "during": stage,
            "moment": moment,
            "rank": int(os.environ.get("RANK", 0)),
            "allocated_mib": device.memory_allocated() / 2**20,
            "reserved_mib": device.memory_reserved() / 2**20,
            "max_allocated_mib": device.max_memory_allocated() / 2**20,
            "max_reserved_mib": device.max_memory_reserved() / 2**20,
        }
        folder = os.environ["RLVRAM_ALLOCATOR_TRACE"]
        append_line(f"{folder}/allocator-{os.getpid()}.jsonl", reading)


def in_reference_pass() -> bool:
    """Whether the trainer is in the reference pass, which under LoRA uses the actor's method."""
    with suppress(OSError, ValueError, KeyError):
        events = os.environ.get("RLVRAM_HEAD_EVENTS") or os.environ["RLVRAM_EVENTS"]
        lines = Path(events).read_text().splitlines()
        stages = [event["stage"] for event in map(json.loads, lines) if "stage" in event]
        return stages[-1:] == ["reference_logprob"]
    return False


def traced(method: Function, usual_stage: str) -> Function:
    @contextmanager
    def readings() -> Iterator[None]:
        for_reference = usual_stage == "actor_logprob" and in_reference_pass()
        stage = "reference_logprob" if for_reference else usual_stage
        record_allocator(stage, "start")
        moment = "failed"
        try:
            yield
            moment = "end"
        finally:
            record_allocator(stage, moment)

    @functools.wraps(method)  # also keeps the marks by which verl dispatches the method
    async def awaited(*args: Any, **kwargs: Any) -> Any:
        with readings():
            return await method(*args, **kwargs)

    return awaited if inspect.iscoroutinefunction(method) else readings()(method)


def trace_allocator(workers: ModuleType) -> None:
    classes = (workers.ActorRolloutRefWorker, getattr(workers, "AsyncActorRolloutRefWorker", None))
    for worker in filter(None, classes):
        for name in WORKER_STAGES.keys() & vars(worker).keys():
            setattr(worker, name, traced(getattr(worker, name), WORKER_STAGES[name]))
