"""The user's own allocation in which this command was started: by salloc, srun or sbatch."""

import os
import re
import time
from dataclasses import dataclass

from . import job_nodes
from .cli_calls import SlurmError
from .job_environment import own_cluster
from .squeue import job_times, own_job_id


@dataclass(frozen=True)
class EnclosingJob:
    """A running job, and the node of it on which a search would loop."""

    job_id: str
    cluster: str | None
    cpus: dict[str, int]  # by node
    gpus: dict[str, int]  # by node; empty where Slurm does not count them
    node: str
    is_here: bool  # False in a salloc shell on a login node

    @property
    def minutes_left(self) -> int | None:
        """The whole minutes until the job's time limit. None if it has no limit."""
        _, ends = job_times(self.job_id)
        return None if ends is None else max(0, int((ends - time.monotonic()) // 60))

    def prefix(self) -> list[str]:
        """The words before a command that is to run on `node`, with all that the job has there."""
        if self.is_here:
            return []
        return job_nodes.srun_on(self.node, self.cpus[self.node], self.gpus.get(self.node, 0))


def enclosing_job() -> EnclosingJob | None:
    """Describe the job that this process is in. None outside one, or once it has ended."""
    if not (job_id := own_job_id()):
        return None
    here = job_nodes.own_node() if "SLURMD_NODENAME" in os.environ else None
    try:
        is_running = re.search(r"\bJobState=RUNNING\b", job_nodes.own_job_details())
        if not is_running or not (cpus := job_nodes.cpus_by_node()):
            return None
        gpus = job_nodes.gpus_by_node()
    except SlurmError:
        # A container on the node may lack Slurm's programs. Its job still has this one node.
        if here and job_times(job_id)[1]:
            return EnclosingJob(job_id, own_cluster(), {here: os.cpu_count() or 1}, {}, here, True)
        return None
    # A salloc that was started on a node of another job inherits that name.
    node = here if here and here in cpus else max(cpus, key=lambda name: gpus.get(name, 0))
    return EnclosingJob(job_id, own_cluster(), cpus, gpus, node, node == here)
