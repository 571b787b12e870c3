"""For `measure` in a job of several nodes: sample each other node while the command runs.

No fault here may disturb the command. A node that fails is recorded, and the rest go on.
"""

import json
import os
import re
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from ...monitors.devices.base import Device, SourceSpec, open_source
from ...results.store.records import MEASURED_RUN, Peer, node_folder
from ...slurm import job_nodes
from ...slurm.cli_calls import SlurmError
from ...slurm.job_environment import number_in
from .run import Run
from .sampling_task import FOUND, SAMPLING, Found, Limits, Place

_TASK = [sys.executable, "-m", "rlvram.orchestrator.nodes.sampling_task"]
_TIMEOUT_SECONDS = 90  # for each answer of a node, and for its end


def spans_nodes() -> bool:
    """Whether this job has several nodes, and srun did not start us on several of them."""
    has_several = re.search(r"[,\[]", os.environ.get("SLURM_JOB_NODELIST", ""))
    in_job = has_several and number_in("SLURM_JOB_ID")
    return bool(in_job) and number_in("SLURM_STEP_NUM_NODES") <= 1


class JobSamplers(AbstractContextManager["JobSamplers"]):
    """The samplers of this job's other nodes. The constructor starts them and lists their GPUs."""

    def __init__(self, root: Path, source: SourceSpec) -> None:
        self._job_id = os.environ["SLURM_JOB_ID"]
        try:
            names, gpus = job_nodes.node_names()[1:], job_nodes.gpus_by_node()
        except SlurmError as error:
            self._nodes = [_Node(os.environ["SLURM_JOB_NODELIST"], "")]
            self._nodes[0].peer["fault"] = f"Slurm does not list the nodes: {error}."
            return
        self._nodes = [_Node(name, node_folder(MEASURED_RUN, n)) for n, name in enumerate(names, 1)]
        self._on_each(lambda node: node.start(root, source, gpus.get(node.peer["name"], 0)))
        own = open_source(source)
        found = len(own.devices() + own.hidden_devices())
        if fault := _shortage(found, gpus.get(job_nodes.own_node(), 0)):
            self._nodes.append(_Node(job_nodes.own_node(), ""))  # for the GPUs that we cannot open
            self._nodes[-1].peer["fault"] = fault

    @property
    def devices(self) -> list[Device]:
        return [device for node in self._nodes for device in node.devices]

    def join(self, run: Run) -> Run:
        """Start sampling the other nodes, and return the run with them as its peers."""
        limits = Limits(rule=run.rule, interval_ms=run.interval_ms, job_id=self._job_id)
        self._on_each(lambda node: node.ask(limits, SAMPLING))
        peers = [node.peer for node in self._nodes]
        return replace(
            run, node=job_nodes.own_node(), peers=peers, only_serves=True, job_id=self._job_id
        )

    def end(self) -> None:
        self._on_each(_Node.end)

    def __exit__(self, *_: object) -> None:
        self.end()

    def _on_each(self, work: Callable[["_Node"], object]) -> None:
        with ThreadPoolExecutor(len(self._nodes) or 1) as pool:
            list(pool.map(work, self._nodes))


class _Node:
    """One other node, and the srun that runs our task there."""

    def __init__(self, name: str, folder: str) -> None:
        self.peer, self._folder = Peer(name=name, clock_offset_seconds=0), folder
        self.devices: list[Device] = []
        self._srun: job_nodes.Task | None = None

    def start(self, root: Path, source: SourceSpec, gpus: int) -> None:
        srun = [*job_nodes.srun_on(self.peer["name"], None, gpus), "--job-name=rlvram-sampler"]
        try:
            (root / self._folder).mkdir(parents=True)  # if the node sees this, it shares the root
            self._srun = job_nodes.start_task([*srun, *_TASK], answers=True)
        except OSError as error:
            self.peer["fault"] = f"No sampler could be started there ({error})."
        if answer := self.ask(Place(root=str(root), folder=self._folder, source=source), FOUND):
            found: Found = json.loads(answer)
            self.peer["clock_offset_seconds"] = round(found["at"] - time.time(), 3)
            self.devices = found["devices"]
            if fault := _shortage(len(self.devices) + found["hidden"], gpus):
                self.peer["fault"], self.devices = fault, []
                self.end()

    def end(self) -> None:
        srun, self._srun = self._srun, None
        if srun:
            job_nodes.end_task(srun, _TIMEOUT_SECONDS)

    def ask(self, question: Place | Limits, prefix: str) -> str | None:
        """Send the task a question and return its answer. With none, the node is given up."""
        if (srun := self._srun) is None:
            return None
        job_nodes.tell_task(srun, json.dumps(question))
        answer, said = job_nodes.await_answer(srun, prefix, _TIMEOUT_SECONDS)
        if answer is not None:
            return answer
        own_words = [line for line in said if line and not line.startswith("srun: ")]
        cause = " ".join((own_words or said)[-2:]) or "srun gave no answer."
        self.peer["fault"] = f"No sampler started there: {cause[:400]}"
        self.end()
        return None


def _shortage(found: int, granted: int) -> str:
    """The fault of a node on which some of the job's GPUs cannot be sampled. Else empty."""
    if found < granted:
        return f"Only {found} of the job's {granted} GPUs can be sampled there."
    return ""
