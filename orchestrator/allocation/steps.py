"""The steps of an allocation: check the node, take a claim, and do a run."""

import shutil
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...launch.supervisor.client import Interrupts, Supervision
from ...launch.supervisor.descendants import Descendants
from ...monitors.devices.base import Device
from ...monitors.idle import IdleCheck, IdleWatch
from ...protocols.vocabulary import Reason
from ...results.store import records
from ...results.store.campaign import Campaign
from ...results.store.history import History, record_stop
from ...slurm.site import Site
from ..node_checks import granted_host_mib
from ..nodes.peers import Peers
from ..nodes.run import Run
from ..nodes.session import AllocationEndsError, NodeSession
from ..run_context import RunOrders
from .admission import wait_for_earlier_allocations
from .deadline import Deadline

TAKEN = "Another allocation has taken the claim."
_LEAST_FREE_BYTES = 64 * 2**20


class Readiness(NamedTuple):
    """What the checks before a claim found."""

    idle: IdleCheck
    devices: list[Device]  # of all the nodes


@dataclass
class AllocationSteps:
    """What one allocation can do, and has done. Each step may raise AllocationEndsError."""

    campaign: Campaign
    site: Site
    number: int
    own: records.Allocation
    deadline: Deadline
    peers: Peers | None
    interrupts: Interrupts
    print_line: Callable[[str], object]

    def __post_init__(self) -> None:
        self.wanted = self.own["claim"]  # the claim that it is about to take, or has taken last
        self.taken: list[int] = []
        self.time_note = ""
        self._protocol = self.campaign.sealed_plan.protocol
        self._descendants = Descendants()
        self._gpu_locks: ExitStack | None = None
        self._last_watch: IdleWatch | None = None  # the idle check after the latest run

    def check_readiness(self, node: NodeSession) -> Readiness:
        """Make every check before taking a claim, so that a bad node or path costs no slot."""
        if problems := node.node_problems():
            raise AllocationEndsError(Reason.WRONG_NODE, " ".join(map(str, problems)))
        watch = self._last_watch or node.watch_idle()
        # The idle check's two polls are a second apart. Slow imports fill that time, rather than
        # delay the first poll, or the result after the run.
        from ...results.run import result  # noqa: F401
        from ..inputs.held import AllocationInputs
        from . import earlier_runs

        self._inputs = AllocationInputs(self.campaign, self.site, self._require_uninterrupted)
        if self._gpu_locks is None:
            self._gpu_locks = wait_for_earlier_allocations(
                self.campaign, self.number, self.own, self.require_claim_open
            )
        try:
            node.probe_trainer()
            self._inputs.require_the_same()
            earlier_runs.require_same_setup(self.campaign, node.versions, node.devices)
        finally:
            self.require_claim_open()  # a signal may be what ended the probe
        if shutil.disk_usage(self.campaign.folder).free < _LEAST_FREE_BYTES:
            detail = f"{self.campaign.folder} has no room for the evidence."
            raise AllocationEndsError(Reason.DISK, detail)
        devices = self._check_peers(node, self.peers) if self.peers else node.devices
        idle = self._wait_until_idle(watch)
        self.require_claim_open()
        self._require_ready(node, idle)
        # Other allocations may have taken their claims during the wait.
        earlier_runs.require_same_gpu(self.campaign, devices)
        return Readiness(idle, devices)

    def check_within_claim(self, node: NodeSession, idle: IdleCheck) -> IdleCheck:
        """Check the nodes between the runs of a pair. Returns the head's latest idle check."""
        if self.peers:
            self._require_uninterrupted()
            try:
                self._check_peers(node, self.peers)
            except AllocationEndsError as unfit:
                reason = Reason.MISSING_NODE if unfit.reason == Reason.WRONG_NODE else unfit.reason
                raise AllocationEndsError(reason, unfit.detail) from None
            idle = self._wait_until_idle(node.watch_idle())
        self._require_ready(node, idle)
        return idle

    def take(self, index: int, devices: list[Device], seconds_left: float | None = None) -> None:
        self.wanted = index
        taken = records.TakenClaim(
            allocation=self.number,
            devices=devices,
            host_memory_mib=granted_host_mib(),
            after_seconds=self.elapsed_seconds(),
        )
        if seconds_left is not None:
            taken["seconds_left"] = seconds_left
        if not self.campaign.store.create(records.claim_record(index), taken):
            raise AllocationEndsError(Reason.ALREADY_TAKEN, TAKEN)
        self.taken.append(index)

    def do_run(
        self,
        node: NodeSession,
        orders: RunOrders,
        idle: IdleCheck,
        judge: Callable[[Run, records.RunResult], object],
    ) -> IdleCheck:
        """Do one run, and show `judge` its result. Returns the idle check after it."""
        with node.prepared_run(orders, idle) as prepared:
            run = replace(prepared, pins=self._inputs.pins | prepared.pins)
            why = f" ({run.purpose})" if run.purpose else ""
            self.say(f"claim {orders.claim}: {run.configuration_id}, seed {run.seed}{why}")
            if self.peers:
                supervision = self.peers.execute(run, orders, self.interrupts, self._descendants)
            else:
                supervision = run.execute(self.interrupts, self._descendants)
            watch = self._last_watch = node.watch_idle()
        # If the driver names no pids, only idle GPUs after the run show that the memory was ours,
        # so the result waits for that check. Otherwise it is derived while the check is under way.
        early = self._check_idle_after(run, watch) if run.saw_unattributed_processes() else None
        if result := run.record_result():
            self.say(f"  {_ending(run, result)}")
            judge(run, result)
        else:
            self.say(f"  The run's supervisor ended with {supervision.exit_code} and no record.")
        self._require_clean_ending(supervision, result)
        if not self.interrupts.arrived():
            self._inputs.note_what_the_run_wrote()
        # After a claim's last run one poll is enough, as the next claim has its own check.
        has_more = orders.position + 1 < self._protocol.runs_per_claim
        return early or self._check_idle_after(run, watch, confirm=has_more)

    def stop_campaign(self, cause: str) -> None:
        """Stop the campaign for a fault that would spoil every claim."""
        if History(self.campaign).stop is None:
            record_stop(self.campaign, "stop", cause, by="rlvram")

    def require_claim_open(self) -> None:
        if self.campaign.store.exists(records.claim_record(self.wanted)):
            raise AllocationEndsError(Reason.ALREADY_TAKEN, TAKEN)
        if stop := History(self.campaign).stop:
            raise AllocationEndsError(Reason.STOPPED, stop["reason"])
        self._require_uninterrupted()

    def release_gpus(self) -> None:
        if self._gpu_locks:
            self._gpu_locks.close()

    def say(self, text: str) -> None:
        with suppress(OSError):  # a closed terminal or a full log must not cost a run
            self.print_line(text)

    def elapsed_seconds(self) -> float:
        return round(time.monotonic() - self.own["started_monotonic"], 3)

    def _check_peers(self, node: NodeSession, peers: Peers) -> list[Device]:
        try:
            return peers.check(node)
        except AllocationEndsError:
            self._require_uninterrupted()  # a signal may be what ended a node's check
            raise

    def _require_clean_ending(
        self, supervision: Supervision, result: records.RunResult | None
    ) -> None:
        if supervision.survivors:
            detail = f"{supervision.survivors} outlived SIGKILL."
            raise AllocationEndsError(Reason.CLEANUP_FAILED, detail)
        if supervision.error:
            raise AllocationEndsError(Reason.DISK, supervision.error)
        if not result or result["reason"] == Reason.INTERRUPTED:
            self._require_uninterrupted()

    def _check_idle_after(self, run: Run, watch: IdleWatch, confirm: bool = True) -> IdleCheck:
        idle = self._wait_until_idle(watch, confirm)
        self.campaign.store.create(f"{run.folder}/{records.IDLE_AFTER}", idle)
        return idle

    def _wait_until_idle(self, watch: IdleWatch, confirm: bool = True) -> IdleCheck:
        timeout_seconds = self._protocol.resource_cap.idle_timeout_seconds
        return watch.wait(timeout_seconds, self.interrupts.arrived, confirm)

    def _require_uninterrupted(self) -> None:
        if self.interrupts.arrived():
            raise AllocationEndsError(Reason.INTERRUPTED, self.interrupts.reason)

    def _require_ready(self, node: NodeSession, idle: IdleCheck) -> None:
        self._require_uninterrupted()
        if not idle["idle"]:
            raise AllocationEndsError(Reason.NOT_IDLE, idle["obstacle"])
        node.require_pins()
        self._inputs.require_the_same_files()


def _ending(run: Run, result: records.RunResult) -> str:
    if run.deadline and result["reason"] == Reason.TIMEOUT:
        return f"{result['state']} ({run.deadline})"
    return f"{result['state']} ({result['reason']}) {result['detail']}".rstrip()
