"""The head's side of several nodes: have each checked, and keep their parts of a run together."""

import json
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

from ...launch.supervisor.client import Interrupts, Supervision
from ...launch.supervisor.descendants import Descendants
from ...launch.trainer import NodePlace
from ...monitors.devices.base import Device
from ...protocols.vocabulary import Reason
from ...results.store.campaign import Campaign
from ...results.store.records import RELEASED, Peer
from ...slurm.cli_calls import SlurmError
from ...slurm.job_nodes import gpus_by_node, job_nodes, node_address, own_address
from ...slurm.job_steps import srun_on
from ...slurm.site import Site
from .run import Run
from .session import NodeSession
from .task import REPORT_PREFIX, Orders, Report

_TASK = [sys.executable, "-m", "rlvram.orchestrator.nodes.task"]
_GRACE_SECONDS = 5  # after one node fails, for the others to say what they saw
_CHECK_SECONDS = 600  # beyond the idle check
_ENDING_SECONDS = 120  # likewise, for a node to clean up once it is told to
_POLL_SECONDS = 0.1


class UnfitNodeError(Exception):
    """One of the other nodes is not ready for a claim."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason, self.detail = reason, detail


class Peers:
    """The other nodes of this job."""

    def __init__(self, campaign: Campaign, site: Site) -> None:
        """Raises UnfitNodeError if the job does not have the protocol's nodes."""
        self._campaign, self._site, self._protocol = campaign, site, campaign.plan.protocol
        count = self._protocol.allocation_nodes
        try:
            self._names = job_nodes()
            addresses = list(map(node_address, self._names))
            has_others = len(self._names) > 1
            gpus = gpus_by_node() if has_others and self._protocol.vendor.is_gpu else {}
        except SlurmError as error:
            raise UnfitNodeError(
                Reason.WRONG_NODE, f"Slurm does not list the nodes: {error}."
            ) from None
        if len(self._names) != count:
            detail = (
                f"The job has {len(self._names)} of {count} nodes. Submit it with `rlvram run`."
            )
            raise UnfitNodeError(Reason.WRONG_NODE, detail)
        try:
            addresses[0] = own_address(addresses[0], addresses[1])
        except OSError as error:
            detail = f"It has no route to {self._names[1]} at {addresses[1]} ({error.strerror})."
            raise UnfitNodeError(Reason.WRONG_NODE, detail) from None
        cpus, others = self._protocol.cpus_per_task, self._names[1:]
        with ThreadPoolExecutor(count) as pool:
            self._sruns = list(pool.map(lambda n: srun_on(n, cpus, gpus.get(n, 0)), others))
        self.places = [NodePlace(n, count, own, addresses[0]) for n, own in enumerate(addresses)]
        self._reports: list[Report] = []
        self._offsets_seconds: list[float] = []

    def check(self, head: NodeSession) -> list[Device]:
        """The devices of every node. Raises UnfitNodeError."""
        with ThreadPoolExecutor(len(self._names)) as pool:
            answers = list(pool.map(self._ask, self.places[1:]))
        self._reports = [report for report, _ in answers]
        self._offsets_seconds = [round(report["at"] - heard_at, 3) for report, heard_at in answers]
        for name, report in zip(self._names[1:], self._reports, strict=True):
            if report["reason"]:
                raise UnfitNodeError(report["reason"], f"{name}: {report['detail']}")
            if difference := next(_differences(head, report), None):
                fix = "Choose nodes of one kind, with constraint or gpu_type in the site file."
                raise UnfitNodeError(Reason.WRONG_NODE, f"{name} has {difference}. {fix}")
        return [*head.devices, *(each for report in self._reports for each in report["devices"])]

    def execute(
        self, run: Run, slot: tuple[int, int], interrupts: Interrupts, descendants: Descendants
    ) -> Supervision:
        """The head's part of a run, beside the others'. Returns when all have ended."""
        offsets = zip(self._names[1:], self._offsets_seconds, strict=True)
        peers = [Peer(name=name, clock_offset_seconds=offset) for name, offset in offsets]
        tasks = [self._start(place, slot) for place in self.places[1:]]
        limit_seconds = (run.timeout_seconds or 0) + _CHECK_SECONDS
        head = replace(run, node=self._names[0], peers=peers)
        keeper = _Keeper(tasks, interrupts, time.monotonic() + limit_seconds)
        keeper.start()
        try:
            supervision = head.execute(interrupts, None)
        finally:
            goes_on = head.ended_cleanly() and not run.only_serves
            keeper.head_has_ended(None if goes_on else _GRACE_SECONDS * (not run.only_serves))
            keeper.join()
        return supervision._replace(survivors=descendants.end())

    def _ask(self, place: NodePlace) -> tuple[Report, float]:
        task = self._start(place, None)
        patience = self._protocol.resource_cap.idle_timeout_seconds + _CHECK_SECONDS
        timer = threading.Timer(patience, task.terminate)
        timer.start()
        said = []
        try:
            with task:
                for line in task.stdout or ():
                    if line.startswith(REPORT_PREFIX):
                        return json.loads(line.removeprefix(REPORT_PREFIX)), time.time()
                    said.append(line)
        finally:
            timer.cancel()
        cause = " ".join("".join(said[-3:]).split())
        detail = f"rlvram did not start there ({cause}). Install it where every node can see it."
        return Report(reason=Reason.WRONG_NODE, detail=detail, devices=[], versions={}, at=0), 0

    def _start(self, place: NodePlace, slot: tuple[int, int] | None) -> "subprocess.Popen[str]":
        task = subprocess.Popen(
            [*self._sruns[place.rank - 1], *_TASK],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL if slot else subprocess.PIPE,
            stderr=None if slot else subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,  # on a signal, srun would kill the task before its cleanup
        )
        orders = Orders(
            folder=str(self._campaign.folder),
            campaign_id=self._campaign.header["campaign_id"],
            site=self._site.model_dump_json(exclude_unset=True),
            place=vars(place),
            run=slot,
            versions=self._reports[place.rank - 1]["versions"] if slot else {},
        )
        _tell(task, json.dumps(orders))
        return task


class _Keeper(threading.Thread):
    """Ends the rest of a run once one of its nodes has failed, or is no longer needed."""

    def __init__(
        self, tasks: Sequence["subprocess.Popen[str]"], interrupts: Interrupts, deadline: float
    ) -> None:
        super().__init__(daemon=True)
        self._tasks, self._interrupts, self._release_at = tasks, interrupts, deadline
        self._head_runs = True

    def head_has_ended(self, grace_seconds: float | None) -> None:
        """With None, the others end by themselves."""
        if grace_seconds is not None:
            self._release_at = min(self._release_at, time.monotonic() + grace_seconds)
        self._head_runs = False

    def run(self) -> None:
        while self._is_at_work() and time.monotonic() < self._release_at:
            if self._interrupts.arrived():
                break
            if any(task.poll() for task in self._tasks):
                self._release_at = min(self._release_at, time.monotonic() + _GRACE_SECONDS)
            time.sleep(_POLL_SECONDS)
        for task in self._tasks:
            _tell(task, self._interrupts.reason or RELEASED)
        give_up_at, is_told = time.monotonic() + _ENDING_SECONDS, self._interrupts.arrived()
        while self._is_at_work() and time.monotonic() < give_up_at:
            if not is_told and (lifeline := self._interrupts.lifeline):
                with suppress(OSError):
                    is_told = bool(lifeline.send(f"{RELEASED}\n".encode()))
            time.sleep(_POLL_SECONDS)

    def _is_at_work(self) -> bool:
        return self._head_runs or any(task.poll() is None for task in self._tasks)


def _tell(task: "subprocess.Popen[str]", line: str) -> None:
    with suppress(OSError):  # a task that has gone leaves its evidence missing
        print(line, file=task.stdin, flush=True)


def _differences(head: NodeSession, report: Report) -> Iterator[str]:
    own, theirs = ({d["name"] for d in devices} for devices in (head.devices, report["devices"]))
    if own != theirs:
        yield f"{', '.join(sorted(theirs))}, but the first node has {', '.join(sorted(own))}"
    for name, version in head.versions.items():
        # A driver may be upgraded node by node, and each node's is on record.
        if "driver" not in name and (other := report["versions"].get(name)) != version:
            yield f"{name} {other}, but the first node has {version}"
