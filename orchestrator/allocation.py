"""One allocation: check the node, take the claim, and do its runs."""

import shutil
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from ..launch.cleanup import Descendants
from ..launch.spare_room import spare_room
from ..launch.supervision import Interrupts, Supervision, catch_interrupts
from ..monitors.idle import IdleCheck, IdleWatch
from ..monitors.source import DeviceError
from ..protocols.errors import InputError
from ..results import pending, records
from ..results.campaign import Campaign
from ..results.history import History, record_stop
from ..results.liveness import age_seconds, identify
from ..slurm.site import Site
from .admission import DepartureError, require_ownership, wait_for_turn
from .deadlines import Deadlines
from .node import granted_host_mib
from .run import Run
from .workplace import Workplace, open_workplace

# Reasons to leave that mean nothing went wrong in this allocation.
HARMLESS = ("completed", "already_taken", "other_submission", "stopped")
_LEAST_FREE_BYTES = 64 * 2**20


def run_allocation(
    campaign: Campaign,
    index: int,
    site: Site,
    submission: int | None,
    job_id: str | None,
    tell: Callable[[str], object],
) -> records.AllocationEnd:
    """Changes how this process treats signals and orphans, so give it a process of its own."""
    with catch_interrupts() as interrupts, ExitStack() as stack:
        started = time.monotonic() - age_seconds()
        try:
            place, unusable = stack.enter_context(open_workplace(campaign, site)), ""
        except (DeviceError, OSError) as error:
            place, unusable = None, str(error)
        process = identify()
        own = records.Allocation(
            claim=index,
            submission=submission,
            job_id=job_id,
            process=process,
            gpu_uuids=place.gpu_uuids if place else [],
            started_at=time.time() - age_seconds(),
            started_monotonic=started,
        )
        number = campaign.store.next_number(records.ALLOCATIONS)
        while not pending.begin(campaign.store, records.ALLOCATIONS, number, own):
            number += 1
        allocation = _Allocation(campaign, number, own, interrupts, tell)
        with spare_room(campaign.folder):
            reason, detail = allocation.work(place, f"{process['host']}: {unusable}")
        end = allocation.end_record(reason, detail)
        pending.finish(campaign.store, records.ALLOCATIONS, number, end)
        return end


class _Allocation:
    def __init__(
        self,
        campaign: Campaign,
        number: int,
        own: records.Allocation,
        interrupts: Interrupts,
        tell: Callable[[str], object],
    ) -> None:
        self._campaign, self._number, self._own = campaign, number, own
        self._interrupts, self._tell = interrupts, tell
        self._claim = campaign.plan.claims[own["claim"]]
        self._descendants = Descendants()
        self._took_claim = False

    def work(self, place: Workplace | None, why_no_place: str) -> tuple[str, str]:
        """Returns why it did nothing more, as a reason and its detail."""
        try:
            self._require_wanted()
            if self._claim.index in History(self._campaign).spent_claims():
                raise DepartureError("already_taken", "The claim has run; its folder is missing.")
            require_ownership(self._campaign, self._own["submission"])
            if place is None:
                raise DepartureError("wrong_node", why_no_place)
            idle, deadlines = self._check_readiness(place)
            self._take_claim(place)
            for position in range(len(self._claim.runs)):
                if position:
                    self._require_ready(idle, deadlines)
                idle = self._do_run(place, position, idle)
        except DepartureError as departure:
            return departure.reason, departure.detail
        except InputError as error:
            cause = " ".join(map(str, error.problems))
            self._stop_campaign(cause)
            return "configuration", cause
        except OSError as error:
            return "disk", f"{error}."
        return "completed", ""

    def end_record(self, reason: str, detail: str) -> records.AllocationEnd:
        runs = [records.run_folder(self._claim.index, n) for n in range(len(self._claim.runs))]
        kinds = (records.LAUNCH, records.EXIT, records.IDLE_AFTER, records.RESULT)
        names = [f"{run}/{kind}" for run in runs for kind in kinds if self._took_claim]
        return records.AllocationEnd(
            took_claim=self._took_claim,
            records=[name for name in names if (self._campaign.folder / name).exists()],
            reason=reason,
            detail=detail,
            seconds=self._elapsed(),
        )

    def _check_readiness(self, place: Workplace) -> tuple[IdleCheck, Deadlines]:
        """Every check comes before the claim, so that a bad node or a wrong path burns none."""
        if problems := place.node_problems():
            raise DepartureError("wrong_node", " ".join(map(str, problems)))
        watch = place.watch_idle()
        wait_for_turn(self._campaign, self._number, self._own, self._require_wanted)
        try:
            place.probe_trainer()
        finally:
            self._require_wanted()  # a signal may be what ended the probe
        if shutil.disk_usage(self._campaign.folder).free < _LEAST_FREE_BYTES:
            raise DepartureError("disk", f"{self._campaign.folder} has no room for the evidence.")
        deadlines = Deadlines(self._campaign, self._number, self._own["started_monotonic"])
        idle = self._wait_until_idle(watch)
        self._require_wanted()
        self._require_ready(idle, deadlines)
        return idle, deadlines

    def _take_claim(self, place: Workplace) -> None:
        taken = records.TakenClaim(
            allocation=self._number,
            devices=place.devices,
            host_memory_mib=granted_host_mib(),
            after_seconds=self._elapsed(),
        )
        if not self._campaign.store.create(records.claim_record(self._claim.index), taken):
            raise DepartureError("already_taken", "Another allocation has taken the claim.")
        self._took_claim = True

    def _do_run(self, place: Workplace, position: int, idle: IdleCheck) -> IdleCheck:
        """Returns the idle check after the run, which also serves the next."""
        with place.prepared_run(self._claim, position, idle) as run:
            self._say(f"claim {self._claim.index}: {run.configuration_id}, seed {run.seed}")
            supervision = run.execute(self._interrupts, self._descendants)
            watch = place.watch_idle()
        # With no pids to go by, the result needs that check. Else it is derived between the polls.
        early = self._check_idle_after(run, watch) if run.saw_unattributed_processes() else None
        self._conclude(run, supervision)
        return early or self._check_idle_after(run, watch)

    def _conclude(self, run: Run, supervision: Supervision) -> None:
        if result := run.record_result():
            self._say(f"  {result['state']} ({result['reason']}) {result['detail']}".rstrip())
            if result["reason"] == "configuration":
                self._stop_campaign(f"{run.configuration_id} failed on set-up: {result['detail']}")
        else:
            self._say(f"  The run's supervisor ended with {supervision.exit_code} and no record.")
        if supervision.survivors:
            raise DepartureError("cleanup_failed", f"{supervision.survivors} outlived SIGKILL.")
        if supervision.error:
            raise DepartureError("disk", supervision.error)
        if not result or result["reason"] == "interrupted":
            self._require_uninterrupted()

    def _check_idle_after(self, run: Run, watch: IdleWatch) -> IdleCheck:
        idle = self._wait_until_idle(watch)
        self._campaign.store.create(f"{run.folder}/{records.IDLE_AFTER}", idle)
        return idle

    def _wait_until_idle(self, watch: IdleWatch) -> IdleCheck:
        cap = self._campaign.plan.protocol.resource_cap
        return watch.wait(cap.idle_timeout_seconds, self._interrupts.arrived)

    def _stop_campaign(self, cause: str) -> None:
        """A fault of the set-up would spoil every claim."""
        if History(self._campaign).stop is None:
            record_stop(self._campaign, "stop", cause, by="rlvram")

    def _require_wanted(self) -> None:
        if (self._campaign.folder / records.claim_record(self._claim.index)).exists():
            raise DepartureError("already_taken", "Another allocation has taken the claim.")
        if stop := History(self._campaign).stop:
            raise DepartureError("stopped", stop["reason"])
        self._require_uninterrupted()

    def _require_uninterrupted(self) -> None:
        if self._interrupts.arrived():
            raise DepartureError("interrupted", self._interrupts.reason)

    def _require_ready(self, idle: IdleCheck, deadlines: Deadlines) -> None:
        self._require_uninterrupted()
        if not idle["idle"]:
            raise DepartureError("not_idle", idle["obstacle"])
        deadlines.require_time_for_a_run()

    def _say(self, text: str) -> None:
        with suppress(OSError):  # a closed terminal or a full log must not cost a run
            self._tell(text)

    def _elapsed(self) -> float:
        return round(time.monotonic() - self._own["started_monotonic"], 3)
