"""The nodes of the job that this process runs in, and how to start a task on one of them."""

import os
import re
import socket
import subprocess
import threading
from contextlib import suppress
from ipaddress import ip_address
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


def own_node() -> str:
    return os.environ.get("SLURMD_NODENAME") or os.uname().nodename


def node_names() -> list[str]:
    """The names of the job's nodes, starting with this one. Raises SlurmError."""
    listed = os.environ.get("SLURM_JOB_NODELIST")
    names = slurm("scontrol", "show", "hostnames", listed).split() if listed else []
    return [own_node(), *(name for name in names if name != own_node())]


def gpus_by_node() -> dict[str, int]:
    """How many GPUs the job has on each node, however it asked for them. Raises SlurmError."""
    details, counts = own_job_details(), dict[str, int]()
    for nodes, gres in re.findall(r"^\s+Nodes=(\S+) .*\bGRES=(\S+)", details, re.MULTILINE):
        count = sum(map(int, re.findall(r"\bgpu(?::[^:,]+)?:(\d+)\(", gres)))
        counts |= dict.fromkeys(slurm("scontrol", "show", "hostnames", nodes).split(), count)
    return counts


def cpus_by_node() -> dict[str, int]:
    """How many CPUs the job has on each node. Raises SlurmError."""
    details, counts = own_job_details(), dict[str, int]()
    for nodes, ids in re.findall(r"^\s+Nodes=(\S+) CPU_IDs=(\S+)", details, re.MULTILINE):
        spans = re.findall(r"(\d+)(?:-(\d+))?", ids)
        count = sum(int(last or first) - int(first) + 1 for first, last in spans)
        counts |= dict.fromkeys(slurm("scontrol", "show", "hostnames", nodes).split(), count)
    return counts


def node_address(name: str) -> str:
    """What the node's name in Slurm resolves to here. Raises SlurmError."""
    found = re.search(r"\bNodeAddr=(\S+)", slurm("scontrol", "show", "node", name))
    try:
        return socket.gethostbyname(found[1] if found else name)
    except OSError as error:
        raise SlurmError(f"the address of {name} is unknown ({error})") from None


def own_address(resolved: str, other_node: str) -> str:
    """The address at which another node reaches this one. Raises OSError if there is no route.

    That is `resolved` if an interface here has it. But Debian and Ubuntu resolve a machine's own
    name to 127.0.1.1, and then it is the address that packets to the other node would come from.
    """
    if not ip_address(resolved).is_loopback:
        with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.bind((resolved, 0))
            return resolved
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((other_node, 9))  # this only looks up the route, and sends nothing
        return str(probe.getsockname()[0])


def own_placement() -> dict[str, str | bool]:
    """The sbatch options that placed this job. The user may have given them on the command line."""
    names = ("partition", "account", "qos", "reservation")
    options = {name: os.environ.get(f"SLURM_JOB_{name.upper()}") for name in names}
    fields = {"constraint": "Features", "nodelist": "ReqNodeList", "exclude": "ExcNodeList"}
    with suppress(SlurmError):
        given = dict(re.findall(r"\s(\w+)=(?!\(null\))(\S+)", own_job_details()))
        options |= {name: given.get(field) for name, field in fields.items()}
    return {name: value for name, value in options.items() if value}


def own_job_details() -> str:
    """What `scontrol` says of this job. Raises SlurmError."""
    job_id = os.environ.get("SLURM_JOB_ID", "")
    # The id of an array's last task is also the array's, and then every task is shown.
    jobs = re.split(r"(?m)^JobId=", slurm("scontrol", "--details", "show", "job", job_id))
    return "".join(job for job in jobs if job.startswith(f"{job_id} "))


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
    for words in by_count, by_socket:
        with suppress(SlurmError):
            found = re.search(r"rlvram-gpus=(\S+)", slurm(*words, *_SHOW_GPUS))
            if found and len(found[1].split(",")) >= gpus:
                return words
    return by_count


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
