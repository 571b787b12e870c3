"""One allocation: check the node, take the claim, and do its runs."""

import shutil
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace

from ...launch.supervisor.client import Interrupts, Supervision, catch_interrupts
from ...launch.supervisor.descendants import Descendants
from ...launch.trainer import NodePlace
from ...monitors.devices.base import Device, DeviceError
from ...monitors.idle import IdleCheck, IdleWatch
from ...protocols import timing
from ...protocols.errors import InputError
from ...protocols.vocabulary import Reason
from ...results.store import records, two_part
from ...results.store.campaign import Campaign
from ...results.store.files import disk_reserve
from ...results.store.history import History, record_stop
from ...results.store.liveness import age_seconds, identify
from ...slurm.job_environment import own_cluster
from ...slurm.site import Site
from ...slurm.squeue import job_times, own_job_id
from ..node_checks import granted_host_mib
from ..nodes.peers import Peers
from ..nodes.run import Run
from ..nodes.session import AllocationEndsError, NodeSession, open_node_session
from .admission import budget_seconds, require_ownership, wait_for_earlier_allocations

# If an allocation ends for one of these reasons, nothing went wrong in it.
HARMLESS = (
    *(Reason.COMPLETED, Reason.ALREADY_TAKEN, Reason.OTHER_SUBMISSION),
    *(Reason.STOPPED, Reason.NOT_NEEDED),
)
_TAKEN = "Another allocation has taken the claim."
_LEAST_FREE_BYTES = 64 * 2**20


def run_allocation(
    campaign: Campaign,
    site: Site,
    submission: int | None,
    job_id: str | None,
    say: Callable[[str], object],
    index: int,
) -> records.AllocationEnd:
    """Record an allocation, run claim `index` in it, and record its end.

    This changes how the process treats signals and orphans, so give it a process of its own.
    """
    with catch_interrupts() as interrupts, ExitStack() as stack:
        started = time.monotonic() - age_seconds()
        peers = node = None
        try:
            peers = Peers(campaign, site) if campaign.plan.protocol.allocation_nodes > 1 else None
            place = peers.places[0] if peers else NodePlace()
            node, unusable = stack.enter_context(open_node_session(campaign, site, place)), ""
        except (DeviceError, OSError, AllocationEndsError) as error:
            unusable = str(error)
        process = identify()
        own = records.Allocation(
            claim=index,
            submission=submission,
            job_id=job_id,
            cluster=own_cluster() if job_id else None,
            process=process,
            gpu_uuids=node.gpu_uuids if node else [],
            started_at=time.time() - age_seconds(),
            started_monotonic=started,
        )
        store, folder = campaign.store, records.ALLOCATIONS
        number = store.take_number(folder, lambda n: two_part.begin(store, folder, n, own))
        allocation = _Allocation(campaign, site, number, own, peers, interrupts, say)
        with disk_reserve(campaign.folder):
            reason, detail = allocation.work(node, f"{process['host']}: {unusable}")
        end = allocation.end_record(reason, detail)
        two_part.finish(store, folder, number, end)
        return end


@dataclass
class _Allocation:
    """The steps from the first check to the last run. Each may raise AllocationEndsError."""

    _campaign: Campaign
    _site: Site
    _number: int
    _own: records.Allocation
    _peers: Peers | None
    _interrupts: Interrupts
    _print: Callable[[str], object]

    def __post_init__(self) -> None:
        self._claim = self._campaign.plan.claims[self._own["claim"]]
        self._cap = self._campaign.plan.protocol.resource_cap
        self._descendants, self._gpu_locks = Descendants(), ExitStack()
        self._took_claim = False

    def work(self, node: NodeSession | None, why_unusable: str) -> tuple[str, str]:
        """Check the node, take the claim and run it. Returns why it ended, with the detail."""
        try:
            self._require_claim_open()
            if self._claim.index in History(self._campaign).spent_claims():
                return Reason.ALREADY_TAKEN, "The claim has run; its folder is missing."
            require_ownership(self._campaign, self._own["submission"])
            if node is None:
                return Reason.WRONG_NODE, why_unusable
            idle, devices = self._check_readiness(node)
            taken = records.TakenClaim(
                allocation=self._number,
                devices=devices,
                host_memory_mib=granted_host_mib(),
                after_seconds=self._elapsed(),
            )
            if not self._campaign.store.create(records.claim_record(self._claim.index), taken):
                return Reason.ALREADY_TAKEN, _TAKEN
            self._took_claim = True
            for position in range(len(self._claim.runs)):
                if position:
                    if self._peers:
                        idle = self._check_peers_again(node, self._peers)
                    self._require_ready(node, idle)
                idle = self._do_run(node, position, idle)
        except AllocationEndsError as ending:
            return ending.reason, ending.detail
        except InputError as error:
            cause = " ".join(map(str, error.problems))
            self._stop_campaign(cause)
            return Reason.CONFIGURATION, cause
        except OSError as error:
            return Reason.DISK, f"{error}."
        finally:
            self._gpu_locks.close()
        return Reason.COMPLETED, ""

    def end_record(self, reason: str, detail: str) -> records.AllocationEnd:
        runs = [records.run_folder(self._claim.index, n) for n in range(len(self._claim.runs))]
        ranks = range(self._campaign.plan.protocol.allocation_nodes)
        runs = [records.node_folder(run, rank) for run in runs for rank in ranks]
        kinds = (records.LAUNCH, records.EXIT, records.IDLE_AFTER, records.RESULT)
        names = [f"{run}/{kind}" for run in runs for kind in kinds if self._took_claim]
        return records.AllocationEnd(
            took_claim=self._took_claim,
            records=[name for name in names if self._campaign.store.exists(name)],
            reason=reason,
            detail=detail,
            seconds=self._elapsed(),
        )

    def _check_readiness(self, node: NodeSession) -> tuple[IdleCheck, list[Device]]:
        """Make every check before taking the claim, so that a bad node or path costs no slot."""
        if problems := node.node_problems():
            raise AllocationEndsError(Reason.WRONG_NODE, " ".join(map(str, problems)))
        watch = node.watch_idle()
        # The idle check's two polls are a second apart. Slow imports fill that time, rather than
        # delay the first poll, or the result after the run.
        from ...results.run import result  # noqa: F401
        from ..inputs.held import AllocationInputs
        from . import earlier_runs

        self._inputs = AllocationInputs(self._campaign, self._site, self._require_uninterrupted)
        self._gpu_locks = wait_for_earlier_allocations(
            self._campaign, self._number, self._own, self._require_claim_open
        )
        try:
            node.probe_trainer()
            self._inputs.require_the_same()
            earlier_runs.require_same_setup(self._campaign, node.versions, node.devices)
        finally:
            self._require_claim_open()  # a signal may be what ended the probe
        if shutil.disk_usage(self._campaign.folder).free < _LEAST_FREE_BYTES:
            detail = f"{self._campaign.folder} has no room for the evidence."
            raise AllocationEndsError(Reason.DISK, detail)
        # Slurm may have given the job less time than the protocol asks for.
        _, job_ends = job_times(job_id) if (job_id := own_job_id()) else (None, None)
        wall_ends = self._own["started_monotonic"] + timing.wall_seconds(self._cap)
        self._ends = min(wall_ends, job_ends or wall_ends)
        devices = self._peers.check(node) if self._peers else node.devices
        idle = self._wait_until_idle(watch)
        self._require_claim_open()
        self._require_ready(node, idle)
        # Other allocations may have taken their claims during the wait.
        earlier_runs.require_same_gpu(self._campaign, devices)
        return idle, devices

    def _check_peers_again(self, node: NodeSession, peers: Peers) -> IdleCheck:
        """Check the other nodes between two runs, and then return the head's own idle check."""
        self._require_uninterrupted()
        try:
            peers.check(node)
        except AllocationEndsError as unfit:
            self._require_uninterrupted()  # a signal may be what ended its check
            reason = Reason.MISSING_NODE if unfit.reason == Reason.WRONG_NODE else unfit.reason
            raise AllocationEndsError(reason, unfit.detail) from None
        return self._wait_until_idle(node.watch_idle())

    def _do_run(self, node: NodeSession, position: int, idle: IdleCheck) -> IdleCheck:
        """Do one run. Returns the idle check after it, which is also the one before the next."""
        with node.prepared_run(self._claim, position, idle) as prepared:
            run = replace(prepared, pins=self._inputs.pins | prepared.pins)
            self._say(f"claim {self._claim.index}: {run.configuration_id}, seed {run.seed}")
            if self._peers:
                slot = self._claim.index, position
                supervision = self._peers.execute(run, slot, self._interrupts, self._descendants)
            else:
                supervision = run.execute(self._interrupts, self._descendants)
            watch = node.watch_idle()
        # If the driver names no pids, only idle GPUs after the run show that the memory was ours,
        # so the result waits for that check. Otherwise it is derived while the check is under way.
        early = self._check_idle_after(run, watch) if run.saw_unattributed_processes() else None
        self._conclude(run, supervision)
        if not self._interrupts.arrived():
            self._inputs.note_what_the_run_wrote()
        # After the last run one poll is enough, as the next allocation makes its own check.
        return early or self._check_idle_after(run, watch, position + 1 < len(self._claim.runs))

    def _conclude(self, run: Run, supervision: Supervision) -> None:
        """Store the run's result, and stop the campaign or the allocation if it calls for that."""
        from .earlier_runs import repeated_failure

        if result := run.record_result():
            self._say(f"  {result['state']} ({result['reason']}) {result['detail']}".rstrip())
            if result["reason"] in (Reason.CONFIGURATION, Reason.WRONG_SETTINGS):
                self._stop_campaign(f"{run.configuration_id} failed on set-up: {result['detail']}")
            elif cause := repeated_failure(self._campaign, run.folder, result):
                self._stop_campaign(cause)
        else:
            self._say(f"  The run's supervisor ended with {supervision.exit_code} and no record.")
        if supervision.survivors:
            detail = f"{supervision.survivors} outlived SIGKILL."
            raise AllocationEndsError(Reason.CLEANUP_FAILED, detail)
        if supervision.error:
            raise AllocationEndsError(Reason.DISK, supervision.error)
        if not result or result["reason"] == Reason.INTERRUPTED:
            self._require_uninterrupted()

    def _check_idle_after(self, run: Run, watch: IdleWatch, confirm: bool = True) -> IdleCheck:
        idle = self._wait_until_idle(watch, confirm)
        self._campaign.store.create(f"{run.folder}/{records.IDLE_AFTER}", idle)
        return idle

    def _wait_until_idle(self, watch: IdleWatch, confirm: bool = True) -> IdleCheck:
        return watch.wait(self._cap.idle_timeout_seconds, self._interrupts.arrived, confirm)

    def _stop_campaign(self, cause: str) -> None:
        """Stop the campaign for a fault that would spoil every claim."""
        if History(self._campaign).stop is None:
            record_stop(self._campaign, "stop", cause, by="rlvram")

    def _require_claim_open(self) -> None:
        if self._campaign.store.exists(records.claim_record(self._claim.index)):
            raise AllocationEndsError(Reason.ALREADY_TAKEN, _TAKEN)
        if stop := History(self._campaign).stop:
            raise AllocationEndsError(Reason.STOPPED, stop["reason"])
        self._require_uninterrupted()

    def _require_uninterrupted(self) -> None:
        if self._interrupts.arrived():
            raise AllocationEndsError(Reason.INTERRUPTED, self._interrupts.reason)

    def _require_ready(self, node: NodeSession, idle: IdleCheck) -> None:
        self._require_uninterrupted()
        if not idle["idle"]:
            raise AllocationEndsError(Reason.NOT_IDLE, idle["obstacle"])
        node.require_pins()
        self._inputs.require_the_same_files()
        needed = timing.run_seconds(self._cap)
        closing = timing.closing_seconds(self._cap, on_slurm=own_job_id() is not None)
        # The budget is worked out each time, as allocations that end early leave more of it.
        budget_ends = self._own["started_monotonic"] + budget_seconds(self._campaign, self._number)
        deadlines = {Reason.NO_TIME_LEFT: self._ends - closing, Reason.OVER_CAP: budget_ends}
        for reason, deadline in deadlines.items():
            if (left := max(0, deadline - time.monotonic())) < needed:
                detail = f"A run may need {needed:g} s; {left:.0f} s were left."
                raise AllocationEndsError(reason, detail)

    def _say(self, text: str) -> None:
        with suppress(OSError):  # a closed terminal or a full log must not cost a run
            self._print(text)

    def _elapsed(self) -> float:
        return round(time.monotonic() - self._own["started_monotonic"], 3)
