"""Start a task on one node of this job, with all the job's GPUs there, and talk to it."""

import os
import re
import subprocess
import threading
from contextlib import suppress
from typing import TypeAlias

from .cli_calls import SlurmError, slurm

Task: TypeAlias = "subprocess.Popen[str]"

# These are meant for the user's own steps. They would give ours part of a node, or redirect it.
_STEP_VARIABLE = re.compile(
    r"SRUN_.*|SLURM_(GPUS|GRES.*|STEP_GRES|GPU_BIND|TRES_.*|(GPUS|NTASKS|CPUS)_PER_.*|MEM_PER_GPU"
    r"|DISTRIBUTION|EXCLUSIVE|LABELIO|STD.*)"
)
# A trainer may count its processes by these, so the task gets them back.
_COUNTS = ("SLURM_GPUS", "SLURM_GPUS_PER_NODE", "SLURM_NTASKS_PER_NODE")
_SHOW_GPUS = ("sh", "-c", 'echo "rlvram-gpus=$SLURM_STEP_GPUS"')


def srun_on(name: str, cpus: int | None, gpus: int) -> list[str]:
    """The words before a command that runs on that node, beside the job's other steps.

    `gpus` is how many the job has there. The task must still count those that it finds.
    """
    hidden = [word for key in os.environ if _STEP_VARIABLE.fullmatch(key) for word in ("-u", key)]
    counts = [f"{key}={os.environ.get(key, '')}" for key in _COUNTS]
    exported = ["ALL", *(each for each in counts if re.fullmatch(r"\w+=[\w:.-]+", each))]
    srun = [
        *("env", *hidden, "srun", "--overlap", "--nodes=1", "--ntasks=1", f"--nodelist={name}"),
        *([f"--cpus-per-task={cpus}"] if cpus else []),  # some releases do not inherit it
        *("--cpu-bind=none", "--mpi=none", f"--export={','.join(exported)}"),
        *("--chdir=/", "--quiet"),
    ]
    if not gpus:
        return srun
    # A step does not inherit the GPUs that came with a whole node, so it asks for them.
    by_count = [*srun, f"--gres=gpu:{gpus}"]
    # Before 26.05.3, Slurm may count the GPUs near the job's cores twice, and leave out the rest.
    # For a step it ignores a count per socket, and gives every GPU of the job.
    by_socket = [*srun, "--gpus-per-socket=1"]
    return next((words for words in (by_count, by_socket) if _gpus_of(words) >= gpus), by_count)


def start_task(argv: list[str], answers: bool) -> Task:
    """Start srun with a pipe to the task. If the task `answers`, its output is piped back."""
    return subprocess.Popen(
        argv,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE if answers else subprocess.DEVNULL,
        stderr=subprocess.STDOUT if answers else None,
        text=True,
        errors="replace",
        start_new_session=True,  # on a signal such as Ctrl-C, srun would kill the task at once
    )


def tell_task(task: Task, line: str) -> None:
    with suppress(OSError):  # a task that has gone is noticed by its missing answer or evidence
        print(line, file=task.stdin, flush=True)


def await_answer(task: Task, prefix: str, timeout_seconds: float) -> tuple[str | None, list[str]]:
    """Read until a line starts with `prefix`. Returns the rest of it, and the lines before it."""
    timer, said = threading.Timer(timeout_seconds, _kill, [task]), list[str]()
    timer.start()
    try:
        for line in task.stdout or ():
            if line.startswith(prefix):
                return line.removeprefix(prefix), said
            said.append(line.strip())
    finally:
        timer.cancel()
    return None, said


def end_task(task: Task, timeout_seconds: float) -> None:
    """Send the task an empty line, close its input, and wait for it to exit."""
    try:
        task.communicate("\n", timeout_seconds)
    except (subprocess.TimeoutExpired, OSError):
        _kill(task)


def _kill(task: Task) -> None:
    task.terminate()  # srun then kills its task
    with suppress(subprocess.TimeoutExpired):
        task.wait(10)
    task.kill()


def _gpus_of(srun: list[str]) -> int:
    """How many GPUs a step gets that is started with these words."""
    with suppress(SlurmError):
        if found := re.search(r"rlvram-gpus=(\S+)", slurm(*srun, *_SHOW_GPUS)):
            return len(found[1].split(","))
    return 0
