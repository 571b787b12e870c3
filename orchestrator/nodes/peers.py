"""On the head of a job of several nodes: check the others, and start and end their runs."""

import json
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
from ...slurm import job_nodes
from ...slurm.cli_calls import SlurmError
from ...slurm.site import Site
from ..run_context import RunOrders
from .run import Run
from .session import AllocationEndsError, NodeSession
from .task import REPORT_PREFIX, Orders, Report

_TASK = [sys.executable, "-m", "rlvram.orchestrator.nodes.task"]
_GRACE_SECONDS = 5  # after one node fails, the others get this long to log their own errors
_CHECK_SECONDS = 600  # a node may take this long for its checks, on top of its idle check
_ENDING_SECONDS = 120  # and this long to clean up, once it is told to end
_POLL_SECONDS = 0.1


class Peers:
    """The other nodes of this job."""

    def __init__(self, campaign: Campaign, site: Site) -> None:
        """Raises AllocationEndsError if the job does not have the protocol's nodes."""
        self._campaign, self._site, self._protocol = campaign, site, campaign.plan.protocol
        count = self._protocol.allocation_nodes
        try:
            self._names = job_nodes.node_names()[:count]  # the user's own job may have more
            addresses = list(map(job_nodes.node_address, self._names))
            has_others = len(self._names) > 1
            gpus = job_nodes.gpus_by_node() if has_others and self._protocol.vendor.is_gpu else {}
            cpus = job_nodes.cpus_by_node() if has_others else {}
        except SlurmError as error:
            detail = f"Slurm does not list the nodes: {error}."
            raise AllocationEndsError(Reason.WRONG_NODE, detail) from None
        if len(self._names) != count:
            detail = f"The job has {len(self._names)} of {count} nodes."
            raise AllocationEndsError(Reason.WRONG_NODE, f"{detail} Submit it with `rlvram run`.")
        try:
            addresses[0] = job_nodes.own_address(addresses[0], addresses[1])
        except OSError as error:
            detail = f"It has no route to {self._names[1]} at {addresses[1]} ({error.strerror})."
            raise AllocationEndsError(Reason.WRONG_NODE, detail) from None

        def srun_on(name: str) -> list[str]:
            own_cpus = cpus.get(name) or self._protocol.cpus_per_task
            return job_nodes.srun_on(name, own_cpus, gpus.get(name, 0))

        with ThreadPoolExecutor(count) as pool:
            self._sruns = list(pool.map(srun_on, self._names[1:]))
        self.places = [NodePlace(n, count, own, addresses[0]) for n, own in enumerate(addresses)]
        self._reports: list[Report] = []
        self._offsets_seconds: list[float] = []

    def check(self, head: NodeSession) -> list[Device]:
        """Have every node checked, and return all their devices. Raises AllocationEndsError."""
        with ThreadPoolExecutor(len(self._names)) as pool:
            answers = list(pool.map(self._ask, self.places[1:]))
        self._reports = [report for report, _ in answers]
        self._offsets_seconds = [round(report["at"] - heard_at, 3) for report, heard_at in answers]
        for name, report in zip(self._names[1:], self._reports, strict=True):
            if report["reason"]:
                raise AllocationEndsError(report["reason"], f"{name}: {report['detail']}")
            if difference := next(_differences(head, report), None):
                fix = "Choose nodes of one kind, with constraint or gpu_type in the site file."
                raise AllocationEndsError(Reason.WRONG_NODE, f"{name} has {difference}. {fix}")
        return [*head.devices, *(each for report in self._reports for each in report["devices"])]

    def execute(
        self, run: Run, orders: RunOrders, interrupts: Interrupts, descendants: Descendants
    ) -> Supervision:
        """Do a run on all the nodes, and return when it has ended on each."""
        offsets = zip(self._names[1:], self._offsets_seconds, strict=True)
        peers = [Peer(name=name, clock_offset_seconds=offset) for name, offset in offsets]
        tasks = [self._start(place, orders) for place in self.places[1:]]
        limit_seconds = (run.timeout_seconds or 0) + _CHECK_SECONDS
        head = replace(run, node=self._names[0], peers=peers)
        keeper = _Keeper(tasks, interrupts, time.monotonic() + limit_seconds)
        keeper.start()
        try:
            supervision = head.execute(interrupts, None)
        finally:
            if run.only_serves:
                keeper.release_in(0)
            elif not head.ended_cleanly():
                keeper.release_in(_GRACE_SECONDS)
            keeper.head_runs = False
            keeper.join()
        return supervision._replace(survivors=descendants.end())

    def _ask(self, place: NodePlace) -> tuple[Report, float]:
        """Have one node check itself. Returns its report, and the time at which that arrived."""
        timeout_seconds = self._protocol.resource_cap.idle_timeout_seconds + _CHECK_SECONDS
        task = self._start(place, None)
        answer, said = job_nodes.await_answer(task, REPORT_PREFIX, timeout_seconds)
        heard_at = time.time()
        job_nodes.end_task(task, _ENDING_SECONDS)
        if answer:
            return json.loads(answer), heard_at
        cause = " ".join(" ".join(said[-3:]).split())
        detail = f"rlvram did not start there ({cause}). Install it where every node can see it."
        return Report(reason=Reason.WRONG_NODE, detail=detail, devices=[], versions={}, at=0), 0

    def _start(self, place: NodePlace, run: RunOrders | None) -> job_nodes.Task:
        task = job_nodes.start_task([*self._sruns[place.rank - 1], *_TASK], answers=run is None)
        orders = Orders(
            folder=str(self._campaign.folder),
            campaign_id=self._campaign.header["campaign_id"],
            site=self._site.model_dump_json(exclude_unset=True),
            place=vars(place),
            run=run._asdict() if run else None,
            versions=self._reports[place.rank - 1]["versions"] if run else {},
        )
        job_nodes.tell_task(task, json.dumps(orders))
        return task


class _Keeper(threading.Thread):
    """Ends the rest of a run once one of its nodes has failed, or is no longer needed."""

    def __init__(
        self, tasks: Sequence[job_nodes.Task], interrupts: Interrupts, deadline: float
    ) -> None:
        super().__init__(daemon=True)
        self._tasks, self._interrupts, self._release_at = tasks, interrupts, deadline
        self.head_runs = True

    def release_in(self, seconds: float) -> None:
        """Tell the nodes to end after this time at the latest."""
        self._release_at = min(self._release_at, time.monotonic() + seconds)

    def run(self) -> None:
        while self._is_at_work() and time.monotonic() < self._release_at:
            if self._interrupts.arrived():
                break
            if any(task.poll() for task in self._tasks):
                self.release_in(_GRACE_SECONDS)
            time.sleep(_POLL_SECONDS)
        for task in self._tasks:
            job_nodes.tell_task(task, self._interrupts.reason or RELEASED)
        give_up_at, is_told = time.monotonic() + _ENDING_SECONDS, self._interrupts.arrived()
        while self._is_at_work() and time.monotonic() < give_up_at:
            if not is_told and (lifeline := self._interrupts.lifeline):
                with suppress(OSError):
                    is_told = bool(lifeline.send(f"{RELEASED}\n".encode()))
            time.sleep(_POLL_SECONDS)

    def _is_at_work(self) -> bool:
        return self.head_runs or any(task.poll() is None for task in self._tasks)


def _differences(head: NodeSession, report: Report) -> Iterator[str]:
    own, theirs = ({d["name"] for d in devices} for devices in (head.devices, report["devices"]))
    if own != theirs:
        yield f"{', '.join(sorted(theirs))}, but the first node has {', '.join(sorted(own))}"
    for name, version in head.versions.items():
        # A driver may be upgraded node by node, and each node's is on record.
        if "driver" not in name and (other := report["versions"].get(name)) != version:
            yield f"{name} {other}, but the first node has {version}"
