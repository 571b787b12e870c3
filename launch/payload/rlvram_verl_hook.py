"""Loaded by verl into each of its processes, through VERL_USE_EXTERNAL_MODULES.

It adds what verl does not record, and keeps two runs on one node apart. It wraps private names:
where one is gone, a note says what is lost and the run goes on.
"""

import functools
import importlib
import inspect
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .rlvram_evidence import append_event, append_line, check_gpu_uuids
else:
    from rlvram_evidence import append_event, append_line, check_gpu_uuids

Function = Callable[..., Any]
Patch = Callable[[ModuleType], None]

# Other timers belong to single requests, or to work that holds no GPU memory.
TIMER_STAGES = {
    "step": "rollout",  # from 0.9, generation starts before its own timer does
    "gen": "rollout",
    "reward": "reward",
    "old_log_prob": "actor_logprob",
    "ref": "reference_logprob",
    "adv": "advantage",
    "update_actor": "actor_update",
    "save_checkpoint": "checkpoint",
    "update_weights": "weight_sync",
    "testing": "validation",
}
WORKER_STAGES = {
    "init_model": "initializing",
    "compute_log_prob": "actor_logprob",
    "compute_ref_log_prob": "reference_logprob",
    "update_actor": "actor_update",
    "save_checkpoint": "checkpoint",
    "update_weights": "weight_sync",
}
SHARED_SOCKET_PREFIX = "ipc:///tmp/rl-colocate-zmq-"

_stage = ""
_padded_sequences = 0


def enter_stage(stage: str) -> None:
    global _stage
    if stage != _stage:
        _stage = stage
        append_event({"stage": stage})


def call_first(owner: Any, name: str, action: Function) -> None:
    """Make a function call `action`, with its own arguments, before it runs."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        action(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, wrapper)


def check_gpus_before_ray_starts(ray: ModuleType) -> None:
    def start(*_: Any, **__: Any) -> None:
        enter_stage("initializing")
        check_gpu_uuids()

    call_first(ray, "init", start)


def follow_timers(performance: ModuleType) -> None:
    def start(name: str, *_: Any, **__: Any) -> None:
        if name in TIMER_STAGES:
            enter_stage(TIMER_STAGES[name])

    call_first(performance, "_timer", start)


def follow_method(class_name: str, method: str, stage: str) -> Patch:
    """The first weight sync and the first validation have no timer."""
    return lambda module: call_first(
        getattr(module, class_name), method, lambda *_, **__: enter_stage(stage)
    )


def count_padding(padding_utils: Any) -> None:
    """verl swaps failed rollouts for tiny sequences, and leaves them out of every metric."""
    original = padding_utils.upsample_batch_to_divisible_size

    @functools.wraps(original)
    def counting(batch: Any, *args: Any, **kwargs: Any) -> Any:
        global _padded_sequences
        real = len(batch)
        padded = original(batch, *args, **kwargs)
        _padded_sequences += len(padded) - real
        return padded

    padding_utils.upsample_batch_to_divisible_size = counting


def report_padding(tracking: ModuleType) -> None:
    def add_metric(_: Any, data: dict[str, Any], *__: Any, **___: Any) -> None:
        global _padded_sequences
        data["rlvram/logged_at"] = time.time()  # verl's own file says not when a step ended
        if _padded_sequences:
            data["rlvram/padded_sequences"], _padded_sequences = _padded_sequences, 0

    call_first(tracking.Tracking, "log", add_metric)


def use_private_sockets(transfer: ModuleType) -> None:
    """The sockets are named by Ray's job id, which is the same in every fresh cluster."""
    private_prefix = f"ipc://{os.environ['RLVRAM_SCRATCH']}/sync-"

    def redirect(original: Function) -> Function:
        @functools.wraps(original)
        def initialize(self: Any, *args: Any, **kwargs: Any) -> None:
            original(self, *args, **kwargs)
            if handle := getattr(self, "zmq_handle", None):
                self.zmq_handle = handle.replace(SHARED_SOCKET_PREFIX, private_prefix)

        return initialize

    # Both ends are looked up first: to move only one of them would hang the run.
    for end in (transfer.BucketedWeightSender, transfer.BucketedWeightReceiver):
        end.__init__ = redirect(end.__init__)


def record_allocator(stage: str, moment: str) -> None:
    import torch

    with suppress(RuntimeError, OSError):  # a reading explains a peak; it must not end the run
        if not torch.cuda.is_initialized():
            return
        if os.environ.get("RLVRAM_ALLOCATOR_SYNC") == "1" and moment != "failed":
            torch.cuda.synchronize()
        reading = {
            "during": stage,
            "moment": moment,
            "rank": int(os.environ.get("RANK", 0)),
            "allocated_mib": torch.cuda.memory_allocated() / 2**20,
            "reserved_mib": torch.cuda.memory_reserved() / 2**20,
            "max_allocated_mib": torch.cuda.max_memory_allocated() / 2**20,
            "max_reserved_mib": torch.cuda.max_memory_reserved() / 2**20,
        }
        folder = os.environ["RLVRAM_ALLOCATOR_TRACE"]
        append_line(f"{folder}/allocator-{os.getpid()}.jsonl", reading)


def traced(method: Function, stage: str) -> Function:
    @contextmanager
    def readings() -> Iterator[None]:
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


class Patches:
    """Patches modules as they are imported, so that no process loads more than it would have."""

    def __init__(self) -> None:
        self.waiting: dict[str, Patch] = {}

    def add(self, module_name: str, patch: Patch, loss: str, *, import_now: bool = False) -> None:
        def apply(module: ModuleType | None) -> None:
            try:
                patch(module or importlib.import_module(module_name))
            except Exception as error:
                note = f"This verl differs in {module_name} ({error!r}), so {loss}."
                append_event({"note": note})
                print(f"rlvram: note: {loss}.", file=sys.stderr, flush=True)

        if import_now or module_name in sys.modules:
            apply(None)
        else:
            self.waiting[module_name] = apply

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name in self.waiting else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                self.waiting[name](module)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


def install() -> None:
    patches = Patches()
    sys.meta_path.insert(0, patches)
    patches.add("ray", check_gpus_before_ray_starts, "the GPUs' identities are not checked")
    patches.add(
        "verl.utils.profiler.performance", follow_timers, "stages are lost", import_now=True
    )
    for module_name, class_name, method, stage in (
        ("verl.checkpoint_engine.base", "CheckpointEngineManager", "update_weights", "weight_sync"),
        ("verl.trainer.ppo.ray_trainer", "RayPPOTrainer", "_validate", "validation"),
        ("verl.trainer.ppo.v1.trainer_base", "PPOTrainer", "_validate", "validation"),
    ):
        loss = f"the first {stage} has no stage of its own"
        patches.add(module_name, follow_method(class_name, method, stage), loss)
    patches.add("verl.trainer.ppo.padding_utils", count_padding, "failed rollouts may go unseen")
    patches.add("verl.utils.tracking", report_padding, "failed rollouts may go unseen")
    patches.add(
        "verl.workers.rollout.vllm_rollout.bucketed_weight_transfer",
        use_private_sockets,
        "two runs on one node may share a weight-sync socket",
    )
    if os.environ.get("RLVRAM_ALLOCATOR_TRACE"):
        for module_name in ("verl.workers.engine_workers", "verl.workers.fsdp_workers"):
            patches.add(module_name, trace_allocator, "there is no allocator trace")


install()
