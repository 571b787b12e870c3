"""The nodes of the job that this process runs in, and how to start a task on one."""

import os
import re
import socket

from .cli_calls import SlurmError, slurm


def own_node() -> str:
    return os.environ.get("SLURMD_NODENAME") or os.uname().nodename


def job_nodes() -> list[str]:
    """This node first. Raises SlurmError."""
    listed = os.environ.get("SLURM_JOB_NODELIST")
    names = slurm("scontrol", "show", "hostnames", listed).split() if listed else []
    return [own_node(), *(name for name in names if name != own_node())]


def node_address(name: str) -> str:
    """The address at which Slurm itself reaches the node. Raises SlurmError."""
    found = re.search(r"\bNodeAddr=(\S+)", slurm("scontrol", "show", "node", name))
    try:
        return socket.gethostbyname(found[1] if found else name)
    except OSError as error:
        raise SlurmError(f"the address of {name} is unknown ({error})") from None


def srun_on(name: str, cpus: int | None) -> list[str]:
    """The words before a command that runs on that node, and shares all that the job has there."""
    return [
        *("srun", "--overlap", "--nodes=1", "--ntasks=1", f"--nodelist={name}"),
        *([f"--cpus-per-task={cpus}"] if cpus else []),  # some releases do not inherit it
        *("--cpu-bind=none", "--mpi=none", "--export=ALL", "--chdir=/", "--quiet"),
    ]
