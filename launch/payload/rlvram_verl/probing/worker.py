"""Run probes inside one of verl's worker processes. The driver calls `Prober` through remote.py."""

from __future__ import annotations

import inspect
import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import ray
import torch
from verl.utils.device import get_device_id, get_device_name, get_torch_device
from verl.workers.utils.padding import no_padding_2_padding

from . import engines, gradients
from .batches import Fields
from .engines import replaced
from .peaks import GpuMemory, HostMemory, Meter, Reading, empties_cache_before_waking
from .recording import Recording, put_together
from .shapes import Shape, Split, StageFacts

# Far inside any clip range, but not 0, where a penalty on the distance has no gradient.
_OLD_LOG_PROB_OFFSET, _REFERENCE_OFFSET = 1e-4, 0.1
_BUDGET, _MICRO_BATCH = "max_token_len_per_gpu", "micro_batch_size_per_gpu"


class Prober:
    """Learns each stage's input from a real step, and then runs other batches through it."""

    def __init__(self, process: Any) -> None:
        """`process` is Ray's actor, which holds one of verl's workers for each role on its GPU."""
        self.workers: dict[str, Any] = {}  # by role: the one that the driver calls
        self.trainers: dict[str, Any] = {}  # and the one inside it that has the engine
        for worker in getattr(process, "worker_dict", {"": process}).values():
            for role in ("actor", "ref"):
                if getattr(worker, role, None) is not None:
                    self.workers[role], self.trainers[role] = worker, getattr(worker, role)
            if hasattr(worker, "train_mini_batch"):
                self.workers["critic"] = self.trainers["critic"] = worker
        self.launched_offload = {
            role: engines.offload(trainer.engine) for role, trainer in self.trainers.items()
        }
        self._watching = ExitStack()

    def start_recording(self, keeps_all_rows: bool) -> tuple[str, int]:
        """Watch the stages of the next step. Returns this process's node and id."""
        self.recording = Recording(keeps_all_rows=keeps_all_rows)
        for role, trainer in self.trainers.items():
            self._watching.enter_context(self.recording.watching(role, trainer.engine))
        return _node(), os.getpid()

    def stop_recording(self, processes: Sequence[tuple[str, int]]) -> dict[str, StageFacts]:
        """Describe the stages that this process ran. `processes` are those of all workers."""
        self._watching.close()
        if self.recording.error:
            raise self.recording.error
        if get_device_name() == "cpu":
            neighbours = [pid for node, pid in processes if node == _node()]
            self.meter = Meter(HostMemory(_node(), neighbours))
        else:
            self.meter = Meter(GpuMemory(get_torch_device(), f"{_node()}:{os.getpid()}"))
        return {stage: self._facts(stage) for stage in self.recording.samples}

    def _facts(self, stage: str) -> StageFacts:
        options, engine = self.recording.samples[stage].options, self._trainer(stage).engine
        config = engine.model_config.hf_config.get_text_config()
        return StageFacts(
            role=self.recording.roles[stage],
            dynamic=bool(options["use_dynamic_bsz"]),
            micro_batch=options[_MICRO_BATCH],
            token_budget=options[_BUDGET],
            layout=engines.layout(engine, options, is_update=_is_update(stage)),
            replica=engine.get_data_parallel_rank(),
            replicas=engine.get_data_parallel_size(),
            lengths=self.recording.lengths[stage],
            has_images=self.recording.has_images,
            context_tokens=getattr(config, "max_position_embeddings", None),
            can_switch_split=engines.can_switch_split(engine),
            can_switch_offload=engines.can_switch_offload(engine),
        )

    def lacks_optimizer_state(self, stage: str) -> bool:
        samples = self.recording.samples
        return stage in samples and not engines.has_optimizer_state(self._trainer(stage).engine)

    def set_offload(self, wanted: dict[str, tuple[bool | None, bool | None]]) -> None:
        """Offload each role's parameters and optimizer as `wanted` says, or else as launched."""
        for role, trainer in self.trainers.items():
            if role in wanted and engines.can_switch_offload(trainer.engine):
                pairs = zip(wanted[role], self.launched_offload[role])
                first, second = (launched if on is None else bool(on) for on, launched in pairs)
                engines.set_offload(trainer.engine, (first, second))

    def start_meter(self, polls_others: bool, is_proof: bool) -> None:
        """Torch frees its cache for itself, but not for the engine. So a proof may keep it."""
        source = ""
        if is_proof:
            with suppress(KeyError, OSError, TypeError):
                source = inspect.getsource(self.workers["actor"].update_weights)
        self.meter.start(polls_others, is_proof and not empties_cache_before_waking(source))

    def stop_meter(self) -> Reading:
        return self.meter.stop()

    def run_made_up(self, stage: str, shape: Shape, other_tokens: int) -> tuple[float, float]:
        """Run random rows. `other_tokens` are those of the real batch's other micro batches."""
        if stage not in self.recording.samples:
            return 0.0, 0.0
        sample, engine = self.recording.samples[stage], self._trainer(stage).engine
        vocabulary = engine.model_config.hf_config.get_text_config().vocab_size
        # Ranks that share a micro batch need equal rows.
        rows = sample.random(shape.rows, vocabulary, seed=engine.get_data_parallel_rank())
        # verl keeps every micro batch's outputs on the device until the last one is done.
        outputs = 2 if sample.options.get("calculate_entropy") else 1
        kept = torch.ones(other_tokens * outputs, dtype=torch.float32, device=get_device_id())
        seconds = self._timed(stage, rows, shape.split, len(rows))
        del kept
        return seconds

    def run_real(self, stage: str, split: Split, count: int, per_step: int) -> tuple[float, float]:
        """Replay `count` real rows. An update steps its optimizer after every `per_step`."""
        if stage not in self.recording.samples:
            return 0.0, 0.0
        return self._timed(stage, self.recording.samples[stage].replayed(count), split, per_step)

    def compare_gradients(self, stage: str, own: Shape, other: Shape) -> tuple[float, float, bool]:
        """Give this rank's `gradients.squares`, and whether it saw different micro batches."""
        if stage not in self.recording.samples:
            return 0.0, 0.0, False
        (first, own_parts), (second, parts) = (self._gradient(stage, each) for each in (own, other))
        return *gradients.squares(first, second), own_parts != parts

    def _gradient(self, stage: str, shape: Shape) -> tuple[Any, list[list[int]]]:
        """Give the sketch of an update's gradient, and the lengths in each of its micro batches."""
        trainer = self._trainer(stage)
        modules, loss = engines.modules(trainer.engine), trainer.loss_fn
        seed = trainer.engine.get_data_parallel_rank()
        rows = self.recording.samples[stage].shortened(shape.rows, seed)
        sketches, parts = [], []

        def on_policy_loss(*args: Any, **given: Any) -> Any:
            if given.get("model_output") is not None:
                parts.append(sorted(given["data"]["input_ids"].offsets().diff().tolist()))
                _put_on_policy(given["model_output"], given["data"])
            return loss(*args, **given)

        def sketch_instead() -> float:  # the step would clip, which hides a change of scale
            sketches.append(gradients.sketch(modules))
            return 0.0

        torch.manual_seed(0)  # some losses draw tokens at random
        with ExitStack() as stack:
            stack.enter_context(gradients.without_dropout(modules))
            stack.enter_context(replaced(trainer, "loss_fn", on_policy_loss))
            stack.enter_context(replaced(trainer.engine, "optimizer_step", sketch_instead))
            self._timed(stage, rows, shape.split, len(rows))
        return sketches[0], sorted(parts)

    def _timed(
        self, stage: str, rows: list[Fields], split: Split, per_step: int
    ) -> tuple[float, float]:
        """Run a stage as the driver would. Returns its seconds, and those that offload took."""
        engine = self._trainer(stage).engine
        options = {_BUDGET if split.dynamic else _MICRO_BATCH: split.size}
        if _is_update(stage):
            size = per_step * engine.get_data_parallel_size()
            options |= {"mini_batch_size": size, "global_batch_size": size}
        sample = self.recording.samples[stage]
        batch = put_together(sample, rows, use_dynamic_bsz=split.dynamic, **options)
        moves: list[float] = []
        with ExitStack() as stack:
            stack.enter_context(engines.timing_moves(engine, moves.append))
            if _is_update(stage):
                stack.enter_context(engines.without_learning(engine))
            get_torch_device().synchronize()
            start = time.perf_counter()
            self._method(stage)(batch)
            get_torch_device().synchronize()
            return time.perf_counter() - start, sum(moves, 0.0)

    def _trainer(self, stage: str) -> Any:
        return self.trainers[self.recording.roles[stage]]

    def _method(self, stage: str) -> Callable[[Any], Any]:
        role = self.recording.roles[stage]
        forward, update = {
            "actor": ("compute_log_prob", "update_actor"),
            "ref": ("compute_ref_log_prob", ""),
            "critic": ("infer_batch", "train_mini_batch"),
        }[role]
        method: Callable[[Any], Any] = getattr(
            self.workers[role], update if _is_update(stage) else forward
        )
        return method


def _put_on_policy(model_output: dict[str, Any], data: Any) -> None:
    """Take the old outputs from the model's present ones, so that the loss clips no token."""
    if "log_probs" in model_output:
        now = no_padding_2_padding(model_output["log_probs"], data).detach().float()
        data["old_log_probs"] = now + _OLD_LOG_PROB_OFFSET
        if "ref_log_prob" in data:
            data["ref_log_prob"] = now + _REFERENCE_OFFSET
    else:
        data["values"] = no_padding_2_padding(model_output["values"], data).detach().float()


def _is_update(stage: str) -> bool:
    return stage.endswith("_update")


def _node() -> str:
    """Name this node. Ray's id comes first, since containers can share a host's name."""
    return str(ray.get_runtime_context().get_node_id()) if ray.is_initialized() else ""
