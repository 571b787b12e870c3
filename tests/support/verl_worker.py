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


def show_memory_on_gpu(uuid):
    while True:
        fake_gpu.hold(psutil.Process().memory_info().rss >> 20, [uuid])
        time.sleep(0.2)


if "RANK" in os.environ and "TEST_FAULT" in os.environ:
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    register_optimizer_step_pre_hook(fail_second_update)
if "RANK" in os.environ and "TEST_GPU_UUIDS" in os.environ:
    own_gpu = os.environ["TEST_GPU_UUIDS"].split(",")[int(os.environ["RANK"])]
    threading.Thread(target=show_memory_on_gpu, args=[own_gpu], daemon=True).start()
