"""What ended a run decides its diagnosis; an error that it survived does not."""

import random
import subprocess
import sys

import pytest

from rlvram.results.logs.scanner import WENT_ON, LogScanner


def traceback(error, prefix=""):
    lines = ("Traceback (most recent call last):", '  File "train.py", line 9, in main', error)
    return "".join(f"{prefix}{line}\n" for line in lines)


OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
WORKER = "(WorkerDict pid=7) "
OOM, WORKER_OOM = traceback(OUT_OF_MEMORY), traceback(OUT_OF_MEMORY, WORKER)
FULL_DISK = traceback("OSError: [Errno 28] No space left on device")
BUG = traceback("KeyError: 'reward'")
HANDLED = traceback("ValueError: no move in reply", WORKER)
NO_MODULE = traceback("ModuleNotFoundError: No module named 'wandb'")
CHAINED = "\nDuring handling of the above exception, another exception occurred:\n\n"
BANNER = "Error executing job with overrides: []\n"
STEP = "(TaskRunner pid=3) step:1 - actor/pg_loss:0.01\n"
FINISH = "(TaskRunner pid=3) 'Final validation metrics: None'\n"
BAR = "Training Progress: 100%|##########| {}/1000 [03:21<00:00, 50.31s/it]\n"
MARKER = WENT_ON.decode() + "\n"
DIED = "ray.exceptions.ActorDiedError: The actor died unexpectedly before finishing this task.\n"
NCCL = "[rank1]:[E304 09:41:55.3 X.cpp:6] [Rank 1] Watchdog caught collective operation timeout\n"
SLURM = "slurmstepd: error: *** JOB 8 ON gpu017 CANCELLED AT 2026-03-04T10:12:31 DUE TO {} ***\n"

ENDINGS = {
    "steps, then a full disk": (OOM + STEP * 3 + FULL_DISK, 1, "disk"),
    "steps, then a bug": (OOM + STEP * 3 + BUG, 1, "unknown"),
    "steps, then silence": (OOM + STEP * 3, 1, "unknown"),
    "steps among handled errors": (OOM + (STEP + HANDLED) * 3, 1, "unknown"),
    "a second attempt has a bug": (BANNER + OOM + STEP * 2 + BUG, 1, "unknown"),
    "a second attempt is killed": (BANNER + OOM + STEP * 2, -9, "unknown"),
    "a second attempt finishes": (BANNER + OOM + STEP + FINISH, None, "none"),
    "steps in an unclosed sample": ("[response] 4\n" + OOM + STEP * 2, 1, "unknown"),
    "one step, then a bug": (WORKER_OOM + STEP + BUG, 1, "unknown"),
    "one step, then a lost rank": (WORKER_OOM + STEP + NCCL, 1, "communication"),
    "one late step": (WORKER_OOM + STEP + BANNER + OOM, 1, "gpu_memory"),
    "late steps after the end": (BANNER + OOM + STEP * 3, 1, "gpu_memory"),
    "survived once, not twice": (OOM + STEP * 2 + OOM, 1, "gpu_memory"),
    "then a full disk": (OOM + FULL_DISK, 1, "disk"),
    "then the driver's full disk": (WORKER_OOM + BANNER + FULL_DISK, 1, "disk"),
    "then a missing module": (OOM + NO_MODULE, 1, "configuration"),
    "after the driver's missing module": (BANNER + NO_MODULE + WORKER_OOM, 1, "configuration"),
    "then a bug in the same process": (OOM + BUG, 1, "unknown"),
    "then a missing file": (OOM + traceback("FileNotFoundError: [Errno 2] No: 'a'"), 1, "unknown"),
    "then a failed node": (OOM + SLURM.format("NODE FAILURE"), 143, "node_failure"),
    "then the time limit": (OOM + SLURM.format("TIME LIMIT"), 143, "gpu_memory"),
    "then its consequences": (WORKER_OOM + NCCL + BANNER + DIED, 1, "gpu_memory"),
    "then the driver lacks a result": (WORKER_OOM + BANNER + BUG, 1, "gpu_memory"),
    "then its handler fails": (OOM + CHAINED + BUG, 1, "gpu_memory"),
    "then Python's teardown": (OOM + traceback("KeyError: '/psm_1a'"), 1, "gpu_memory"),
    "a full disk in the teardown": (BANNER + OOM + FULL_DISK, 1, "gpu_memory"),
    "Ray's full disk": (OOM + "(raylet) " + FULL_DISK.splitlines()[-1], 1, "gpu_memory"),
    "marker, then silence": (BANNER + OOM + MARKER, 1, "unknown"),
    "marker, then a signal": (OOM + MARKER, -15, "unknown"),
    "marker, then a dead actor": (OOM + MARKER + DIED, 1, "unknown"),
    "marker, then success": (OOM + MARKER, 0, "none"),
    "marker, then again": (FULL_DISK + MARKER + OOM, 1, "gpu_memory"),
    "marker after a sample": ("[response] 4\n" + OOM + MARKER, 1, "unknown"),
    "exit 0": (STEP + OOM + "done\n", 0, "gpu_memory"),
    "exit 0, a dead actor": (STEP + DIED, 0, "unknown"),
    "exit 0, one step": (OOM + STEP, 0, "none"),
    "exit 0, the finish": (OOM + FINISH, 0, "none"),
    "exit 0, a bug at the end": (STEP + BUG + "\n\x1b[0m\n", 0, "unknown"),
    "exit 0, a missing module": (NO_MODULE, 0, "configuration"),
    "exit 0, a syntax error": ('  File "t.py", line 1\nSyntaxError: invalid syntax', 0, "unknown"),
    "exit 0, a bug that it printed": (BUG + "done\n", 0, "none"),
    "exit 0, a worker's exception": (HANDLED, 0, "none"),
    "exit 0, a logged exception": (traceback("KeyError: 1", "ERROR 03-04 [a.py:1] "), 0, "none"),
    "exit 0, a thread's exception": ("Exception in thread Thread-1:\n" + BUG, 0, "none"),
    "exit 0, an unclosed sample": ("[response] 4\n" + OOM, 0, "unknown"),
    "exit 0, noise after the finish": (FINISH + DIED + NCCL + BUG, 0, "none"),
    "exit 0, a failed last save": (FINISH + BANNER + FULL_DISK, 0, "disk"),
    "exit 0, a second training": (FINISH + STEP * 2 + DIED, 0, "unknown"),
    "noise after a full bar": (BAR.format(1000) + DIED, None, "none"),
    "a bar that only rounds to full": (BAR.format(999) + DIED, None, "unknown"),
    "a failure after the finish": (FINISH + DIED, 1, "unknown"),
    "running, with handled errors": ((WORKER_OOM + STEP) * 3 + WORKER_OOM, None, "none"),
    "handled errors, then a bug": ((HANDLED + STEP) * 3 + BUG, None, "unknown"),
}


def scanned(log):
    scanner = LogScanner()
    scanner.feed(log.encode())
    return scanner


@pytest.mark.parametrize(("log", "exit_code", "kind"), ENDINGS.values(), ids=ENDINGS)
def test_ending(log, exit_code, kind):
    scanner = scanned(log)
    found = scanner.diagnosis(exit_code)
    assert found.kind == kind
    assert ("pipe" in found.advice) == (exit_code == 0 and kind != "none")
    assert scanned("\n".join(scanner.kept_lines())).diagnosis(exit_code) == found


@pytest.mark.lengthy
def test_any_order_of_events_reads_the_same_from_its_kept_lines():
    draw = random.Random(0)
    events = [OOM, WORKER_OOM, FULL_DISK, BUG, HANDLED, NO_MODULE, CHAINED, BANNER, STEP, STEP * 2]
    events += [FINISH, MARKER, DIED, NCCL, "KeyError: 1\n", "[response] 4\n", "[score] 1\n", "ok\n"]
    for _ in range(400):
        scanner = scanned("".join(draw.choices(events, k=draw.choice([3, 6, 12]))))
        replayed = scanned("\n".join(scanner.kept_lines()))
        for exit_code in (None, 0, 1, -9):
            assert replayed.diagnosis(exit_code) == scanner.diagnosis(exit_code)


def test_an_error_without_a_header_may_be_among_late_steps():
    log = "terminate called after throwing\n" + OOM + "ModuleNotFoundError: x\n" + STEP * 2
    assert scanned(log).diagnosis(1).kind == "gpu_memory"


def test_kept_lines_clear_an_error_in_the_head_of_a_flooded_log():
    kept = "\n".join(scanned(BANNER + OOM + MARKER).kept_lines())
    assert scanned(BANNER + OOM + kept).diagnosis(1).kind == "unknown"


@pytest.mark.parametrize(
    "line",
    [
        "[torch_memory_saver.cpp] CUresult error: 2 (out of memory)  func=cu_mem_create line=187",
        "[2026-02-03 09:16:40 TP0] Scheduler hit an exception: Traceback (most recent call last):",
        "RuntimeError: HIP error: out of memory",
        "Memory access fault by GPU node-4 (Agent handle: 0x55d0) on address 0x7f00.",
    ],
)
def test_sglangs_and_rocms_errors_start_the_hang_watch(line):
    assert scanned(f"{WORKER}{line}\n").fatal_count == 1


def test_scanning_loads_no_heavy_package():
    code = (
        "import sys; from rlvram.results.logs.scanner import LogScanner; s = LogScanner(); "
        "s.feed(sys.stdin.buffer.read()); s.kept_lines(); "
        "sys.exit(bool({'pydantic', 'numpy'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", code], input=(BANNER + OOM).encode(), check=True)
