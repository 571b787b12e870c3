"""Replay the caching allocator on the allocations of a step, each on the stream that made it.

It takes the arguments of whole_step.py, and prints a line of replayed_steps.jsonl.
"""

import json
import shlex
import sys
from pathlib import Path

if __name__ == "__main__":  # in place of this folder, whose verl.py would hide the real one
    sys.path[0:1] = str(Path(sys.prefix, "verl/0.9.1")), str(Path(__file__).parents[1])

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import _UpdateType

from support import whole_step
from support.caching_allocator import CachingAllocator
from support.torch_steps import parse_step

COMMAND = "python tests/support/replayed_step.py"


class Replay(whole_step.Tracker):
    allocator = None

    def _update_snap(self, u_type, winfo, *args, **kwargs):
        super()._update_snap(u_type, winfo, *args, **kwargs)
        if self.allocator and u_type != _UpdateType.REF:
            self.allocator.free(id(winfo))
            if u_type != _UpdateType.DEL and winfo.mem_consumed:
                self.allocator.allocate(id(winfo), winfo.mem_consumed, torch.cpu.current_stream())


def replay(step):
    """The bytes that are reserved beyond the state, in a step after the first."""
    fake = FakeTensorMode(allow_non_fake_inputs=True)
    with whole_step.first_rank(step), fake, Replay() as tracker:
        engine = whole_step.as_after_a_step(whole_step.build_engine(step))
        root, forward_step = engine.module, engine.forward_step
        late = (root._unshard_stream, root._pre_unshard_stream) if step.strategy == "fsdp" else ()
        allocator = tracker.allocator = CachingAllocator(late)

        def micro_batch(*args, **kwargs):
            allocator.synchronize()  # verl copies the batch to the GPU, which waits
            return forward_step(*args, **kwargs)

        engine.forward_step = micro_batch
        whole_step.forward_pass(step, engine)
        reserved = {"logprob": allocator.reserved_bytes()}
        with engine.train_mode(disable_auto_offload=True):
            whole_step.backward_pass(step, engine)
            engine.optimizer_step()
        return reserved | {"update": allocator.reserved_bytes()}


if __name__ == "__main__":
    for arguments in [sys.argv[1:]] if sys.argv[1:] else map(shlex.split, sys.stdin):
        command = f"{COMMAND} {shlex.join(arguments)}"
        print(json.dumps({"command": command, "bytes": replay(parse_step(arguments))}), flush=True)
