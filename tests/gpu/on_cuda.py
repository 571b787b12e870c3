"""What the tests run on a GPU: python on_cuda.py FUNCTION [JSON ARGUMENT]...

Each runs in a process of its own. A CUDA context in pytest's would keep the GPU from being idle.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import torch

MIB = 2**20


def say(answer):
    print(json.dumps(answer), flush=True)


def event(**fields):
    with Path(os.environ["RLVRAM_EVENTS"]).open("a") as events:
        events.write(json.dumps(fields) + "\n")


def allocate(mib):
    block = torch.ones(mib * MIB, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    return block


def uuids():
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    say([f"GPU-{torch.cuda.get_device_properties(n).uuid}" for n in range(count)])


def hold():
    """Allocates the MiB on each line of input, and answers with the MiB that CUDA calls free."""
    held = []
    for line in sys.stdin:
        held.append(allocate(int(line)))
        say(torch.cuda.mem_get_info()[0] / MIB)


def linger(mib):
    """Holds memory until SIGKILL, or for longer than the test takes."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    _held = allocate(mib)
    say(os.getpid())
    time.sleep(300)


def train():
    """A campaign's trainer, which allocates `blocks` of `block_mib` each."""
    config = json.loads(Path(os.environ["RLVRAM_CONFIG"]).read_text())
    event(stage="actor_update")
    _held = [allocate(config["block_mib"]) for _ in range(config["blocks"])]
    time.sleep(1)
    event(step=1)


def update_actor(config, rank, micro_batch, length, figures_path):
    from actor import Actor, updates

    with torch.device("cuda"):
        actor = Actor(config, rank)
        tokens = torch.randint(config["vocab_size"], (micro_batch, length))
    event(stage="actor_update")
    for number, loss in enumerate(updates(actor, tokens, 2), start=1):
        event(step=number, loss=loss.item())
    time.sleep(1)  # torch keeps its blocks, so the sampler cannot miss their peak
    figures = {
        "allocated_mib": torch.cuda.max_memory_allocated() / MIB,
        "reserved_mib": torch.cuda.max_memory_reserved() / MIB,
    }
    Path(figures_path).write_text(json.dumps(figures))


if __name__ == "__main__":
    globals()[sys.argv[1]](*map(json.loads, sys.argv[2:]))
