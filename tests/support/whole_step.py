"""Count a whole step of verl's FSDP engine with torch's memory tracker, on fake tensors.

It prints one line for tests/data/torch. With no arguments, it reads one step's from each line of
its input. docs/torch.md says what is real and what is stood in for.
"""

import contextlib
import functools
import gc
import json
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

if __name__ == "__main__":  # in place of this folder, whose verl.py would hide the real one
    sys.path[0:1] = str(Path(sys.prefix, "verl/0.9.1")), str(Path(__file__).parents[1])

import peft
import torch
import transformers
from tensordict import TensorDict
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.distributed.fsdp._runtime_utils import _lazy_init
from torch.testing._internal.distributed.fake_pg import FakeStore
from verl.utils import fsdp_utils, tensordict_utils
from verl.workers.config import FSDPEngineConfig, FSDPOptimizerConfig
from verl.workers.engine.fsdp import transformer_impl

from support import torch_accounting
from support.step_stand_ins import CPU, CompiledEntropy, stand_ins
from support.torch_steps import COMMAND, model_config, parse_step


class Tracker(MemTracker):
    """torch's tracker, without its figures for each module, which allow only one micro batch."""

    def __init__(self):
        super().__init__()
        self._mod_tracker = mock.MagicMock(is_bw=False)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._local_scalar_dense.default:  # a fake tensor has no value
            return {torch.bool: True, torch.long: 1}.get(args[0].dtype, 1.0)
        return super().__torch_dispatch__(func, types, args, kwargs)

    def held_bytes(self):
        return self.get_tracker_snapshot()[CPU]["Total"]

    def peak_bytes(self, work):
        self._peak_mem.clear()
        work()
        return self.get_tracker_snapshot("peak")[CPU]["Total"]


def packed_inputs(step, micro_batch):
    """What prepare_model_inputs gives. It cannot run itself, as it reads the sequences' lengths."""
    ids = torch.zeros(1, step.tokens, dtype=torch.long)
    inputs = {"input_ids": ids, "attention_mask": None, "position_ids": torch.zeros_like(ids)}
    if step.fused:
        inputs |= {"temperature": 1.0, "return_dict": True, "shift_labels": ids}
    return inputs, {
        "temperature_is_one": step.division == "none",
        "temperature_rmpad": torch.ones(step.tokens),
        "input_ids_rmpad_rolled": ids[0],
        "pad_size": 0,
    }


def batch(step, with_entropy):
    data = TensorDict({"loss_mask": torch.ones(1, 1)}, 1)
    ids = SimpleNamespace(offsets=lambda: None)
    tensordict_utils.assign_non_tensor(
        data, input_ids=ids, use_fused_kernels=step.fused, calculate_entropy=with_entropy
    )
    return data


def loss_function(model_output, **_):
    return sum(output.float().sum() for output in model_output.values()), {}


def build_engine(step):
    config = transformers.AutoConfig.for_model(**model_config(step), pad_token_id=0)
    model = SimpleNamespace(
        hf_config=config,
        model_type="value_model" if step.critic else "language_model",
        local_path=None,
        trust_remote_code=False,
        use_remove_padding=True,
        use_liger=False,
        use_fused_kernels=step.fused,
        fused_kernel_options={"impl_backend": "torch"},
        enable_gradient_checkpointing=not step.no_checkpointing,
        enable_activation_offload=False,
        lora_rank=step.lora_rank,
        lora_alpha=16,
        target_modules="all-linear",
        target_parameters=None,
        exclude_modules=None,
    )
    sharding = FSDPEngineConfig(
        strategy=step.strategy,
        model_dtype=step.dtype,
        fsdp_size=step.fsdp_size,
        ulysses_sequence_parallel_size=step.sequence_parallel,
        reshard_after_forward=not step.no_reshard,
        use_no_sync_for_gradient_accumulation=step.defer,
        use_torch_compile=False,
    )
    # On CUDA, AdamW works on all parameters at once unless told otherwise. On a CPU it does not.
    adam = FSDPOptimizerConfig(override_optimizer_config={"foreach": True}, total_training_steps=9)
    head = "Value" if step.critic else "LM"
    engine = getattr(transformer_impl, f"FSDPEngineWith{head}Head")(model, sharding, adam, None)
    engine.compute_entropy_from_logits = CompiledEntropy.apply
    engine.prepare_model_inputs = functools.partial(packed_inputs, step)
    engine._build_model_optimizer()
    return engine


def as_after_a_step(engine):
    """FSDP has made its buffers, and Adam its moments."""
    if fsdp_utils.fsdp_version(engine.module) == 1:
        _lazy_init(engine.module, engine.module)
    for parameter in engine.optimizer.param_groups[0]["params"]:
        if parameter.requires_grad:
            parameter.grad = torch.zeros_like(parameter)
    engine.optimizer.step()
    engine.optimizer.zero_grad()
    gc.collect()
    return engine


def forward_pass(step, engine):
    with engine.eval_mode(disable_auto_offload=True):
        engine.infer_batch(batch(step, with_entropy=not step.critic), loss_function)


def backward_pass(step, engine):
    engine.forward_backward_batch(batch(step, step.entropy), loss_function)


@contextlib.contextmanager
def first_rank(step):
    torch.distributed.init_process_group("fake", FakeStore(), rank=0, world_size=step.gpus)
    with contextlib.ExitStack() as stack:
        stack.callback(torch.distributed.destroy_process_group)
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        for patch in stand_ins(step):
            stack.enter_context(patch)
        yield


def count(step):
    """The bytes at rest, and the peak of each part of a step after the first."""
    with first_rank(step), FakeTensorMode(allow_non_fake_inputs=True), Tracker() as tracker:
        engine = as_after_a_step(build_engine(step))
        counts = {"resting": tracker.held_bytes()}
        counts["forward"] = tracker.peak_bytes(lambda: forward_pass(step, engine))
        with engine.train_mode(disable_auto_offload=True):
            counts["backward"] = tracker.peak_bytes(lambda: backward_pass(step, engine))
            counts["optimizer"] = tracker.peak_bytes(engine.optimizer_step)
        return counts


def count_on_real_tensors(step):
    """What the CPU's allocator really adds in the backward pass. Only a small model fits."""
    with first_rank(step):
        engine = as_after_a_step(build_engine(step))
        with engine.train_mode(disable_auto_offload=True):
            return {"added": torch_accounting.peak_bytes(lambda: backward_pass(step, engine))}


def record(arguments):
    step = parse_step(arguments)
    return {
        "command": f"{COMMAND} {shlex.join(arguments)}",
        "bytes": count_on_real_tensors(step) if step.real_tensors else count(step),
        "versions": {each.__name__: each.__version__ for each in (torch, transformers, peft)},
    }


if __name__ == "__main__":
    for arguments in [sys.argv[1:]] if sys.argv[1:] else map(shlex.split, sys.stdin):
        print(json.dumps(record(arguments)), flush=True)
