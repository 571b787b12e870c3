"""The nodes of the job that this process runs in: their names, addresses and GPUs."""

import os
import re
import socket
from contextlib import suppress
from ipaddress import ip_address

from .cli_calls import SlurmError, slurm


def own_node() -> str:
    return os.environ.get("SLURMD_NODENAME") or os.uname().nodename


def job_nodes() -> list[str]:
    """The names of the job's nodes, starting with this one. Raises SlurmError."""
    listed = os.environ.get("SLURM_JOB_NODELIST")
    names = slurm("scontrol", "show", "hostnames", listed).split() if listed else []
    return [own_node(), *(name for name in names if name != own_node())]


def gpus_by_node() -> dict[str, int]:
    """How many GPUs the job has on each node, however it asked for them. Raises SlurmError."""
    details, counts = _own_job(), dict[str, int]()
    for nodes, gres in re.findall(r"^\s+Nodes=(\S+) .*\bGRES=(\S+)", details, re.MULTILINE):
        count = sum(map(int, re.findall(r"\bgpu(?::[^:,]+)?:(\d+)\(", gres)))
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


def own_node_choices() -> dict[str, str]:
    """The sbatch options that chose this job's nodes, wherever they were given."""
    fields = {"constraint": "Features", "nodelist": "ReqNodeList", "exclude": "ExcNodeList"}
    details = ""
    with suppress(SlurmError):
        details = _own_job()
    given = dict(re.findall(r"\s(\w+)=(?!\(null\))(\S+)", details))
    return {name: given[field] for name, field in fields.items() if field in given}


def _own_job() -> str:
    """What `scontrol` says of this job. Raises SlurmError."""
    job_id = os.environ.get("SLURM_JOB_ID", "")
    # The id of an array's last task is also the array's, and then every task is shown.
    jobs = re.split(r"(?m)^JobId=", slurm("scontrol", "--details", "show", "job", job_id))
    return "".join(job for job in jobs if job.startswith(f"{job_id} "))
