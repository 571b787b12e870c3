"""Loaded into verl's real workers as the model's external_lib: faults, and a simulated GPU."""

import os
import resource
import signal
import threading
import time

import fake_gpu
import psutil
import torch

FAULTS = {
    "cpu_out_of_memory": lambda: allocate_past_a_limit(),
    "cuda_out_of_memory": lambda: raise_error(torch.OutOfMemoryError(CUDA_MESSAGE)),
    "grows": lambda: (torch.ones(2500 * 2**20, dtype=torch.uint8), time.sleep(20)),
    "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
}
CUDA_MESSAGE = fake_gpu.OUT_OF_MEMORY.partition(": ")[2]
ROOM_UNDER_LIMIT_MIB = 700
updates = 0


def allocate_past_a_limit():
    """Refused even where the kernel overcommits, and small enough not to pass for garbage."""
    resource.setrlimit(resource.RLIMIT_AS, (2**40, 2**40))
    torch.empty(2**40, dtype=torch.uint8)


def raise_error(error):
    raise error


def fail_second_update(*_):
    global updates
    updates += 1
    if updates == 2:
        FAULTS[os.environ["TEST_FAULT"]]()


def limit_this_worker(*_):
    """From its first forward pass on, the worker gets only so much more memory."""
    limit_hook.remove()
    most = psutil.Process().memory_info().data + ROOM_UNDER_LIMIT_MIB * 2**20
    resource.setrlimit(resource.RLIMIT_DATA, (most, most))


def show_memory_on_gpu(uuid):
    while True:
        fake_gpu.hold(psutil.Process().memory_info().rss >> 20, [uuid])
        time.sleep(0.2)


if os.environ.get("TEST_FAULT") == "last_rank_is_limited":
    if "RANK" in os.environ and int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
        limit_hook = torch.nn.modules.module.register_module_forward_pre_hook(limit_this_worker)
elif "RANK" in os.environ and "TEST_FAULT" in os.environ:
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    register_optimizer_step_pre_hook(fail_second_update)
if "RANK" in os.environ and "TEST_GPU_UUIDS" in os.environ:
    own_gpu = os.environ["TEST_GPU_UUIDS"].split(",")[int(os.environ["RANK"])]
    threading.Thread(target=show_memory_on_gpu, args=[own_gpu], daemon=True).start()
