"""One allocation: check the node, take the claim, and do its runs."""

import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from ..launch.cleanup import Descendants
from ..launch.environment import process_environment
from ..launch.supervision import Interrupts, catch_interrupts
from ..monitors.idle import IdleCheck, IdleWatch
from ..monitors.source import Device, DeviceError, open_source
from ..monitors.trace_format import OBSERVATIONS_FILE
from ..protocols import timing
from ..protocols.errors import InputError
from ..protocols.pins import pin_problems
from ..protocols.plan import DEFAULT_INTERVAL_MS
from ..results import records
from ..results.campaign import Campaign
from ..results.events import json_lines
from ..results.history import History, record_stop
from ..results.liveness import age_seconds, identify
from ..results.store import create_file, numbered
from ..slurm.queue import own_job_id, seconds_left
from ..slurm.site import Site
from .admission import DepartureError, budget_seconds, require_ownership, wait_for_turn
from .commands import campaign_trainer, run_context
from .node import granted_host_mib, node_problems, scratch_root, source_spec
from .run import Run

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
        allocation = _Allocation(campaign, index, site, interrupts, tell)
        return allocation.run(submission, job_id, stack)


class _Allocation:
    def __init__(
        self,
        campaign: Campaign,
        index: int,
        site: Site,
        interrupts: Interrupts,
        tell: Callable[[str], object],
    ) -> None:
        self._campaign, self._site, self._interrupts, self._tell = campaign, site, interrupts, tell
        self._plan = campaign.plan
        self._protocol = campaign.plan.protocol
        self._cap = campaign.plan.protocol.resource_cap
        self._claim = campaign.plan.claims[index]
        self._started = time.monotonic() - age_seconds()
        self._descendants = Descendants()
        self._devices: list[Device] = []
        self._took_claim = False

    def run(
        self, submission: int | None, job_id: str | None, stack: ExitStack
    ) -> records.AllocationEnd:
        unusable = self._open_node(stack)
        store = self._campaign.store
        own = records.Allocation(
            claim=self._claim.index,
            submission=submission,
            job_id=job_id,
            process=identify(),
            gpu_uuids=[] if self._on_host else [device["uuid"] for device in self._devices],
            started_at=time.time() - self._elapsed(),
            started_monotonic=self._started,
        )
        number = store.append(records.ALLOCATIONS, own)
        reason, detail = "completed", ""
        try:
            self._require_wanted()
            require_ownership(self._campaign, submission)
            if unusable:
                raise DepartureError("wrong_node", unusable)
            idle = self._take_claim(number, own)
            for position in range(len(self._claim.runs)):
                idle = self._do_run(position, idle)
        except DepartureError as departure:
            reason, detail = departure.reason, departure.detail
        except OSError as error:
            reason, detail = "disk", f"{error}."
        end = records.AllocationEnd(
            took_claim=self._took_claim,
            records=self._written_records(),
            reason=reason,
            detail=detail,
            seconds=self._elapsed(),
        )
        store.create(numbered(records.ALLOCATIONS, number, "end"), end)
        return end

    @property
    def _on_host(self) -> bool:
        return self._protocol.device == "host" and not self._campaign.rehearsal

    def _open_node(self, stack: ExitStack) -> str:
        """Returns why the node cannot be used, if it cannot."""
        try:
            root = scratch_root(self._site)
            root.mkdir(parents=True, exist_ok=True)
            self._scratch = Path(tempfile.mkdtemp(prefix="rv-", dir=root))
            stack.callback(shutil.rmtree, self._scratch, ignore_errors=True)
            simulated_in = self._scratch if self._campaign.rehearsal else None
            self._trainer = campaign_trainer(self._plan, self._site, simulated_in)
            self._source_spec = source_spec(self._protocol, simulated_in)
            self._source = open_source(self._source_spec)
            self._devices = self._source.devices()[: self._protocol.allocation_gpus]
        except (DeviceError, OSError) as error:
            return f"{os.uname().nodename}: {error}"
        problems = [] if simulated_in else node_problems(self._plan, self._devices)
        return " ".join(map(str, problems))

    def _take_claim(self, number: int, own: records.Allocation) -> IdleCheck:
        """Every check comes first, so that a bad node or a wrong path burns no claim."""
        watch = self._watch_idle()
        wait_for_turn(self._campaign, number, own, self._require_wanted)
        self._versions = self._check_trainer() | self._source.versions()
        if shutil.disk_usage(self._campaign.folder).free < _LEAST_FREE_BYTES:
            raise DepartureError("disk", f"{self._campaign.folder} has no room for the evidence.")
        self._set_deadline(budget_seconds(self._campaign, number))
        idle = watch.wait(self._cap.idle_timeout_seconds, self._interrupts.arrived)
        self._require_wanted()
        self._require_ready(idle)
        taken = records.TakenClaim(
            allocation=number,
            devices=self._devices,
            host_memory_mib=granted_host_mib(),
            after_seconds=self._elapsed(),
        )
        if not self._campaign.store.create(records.claim_record(self._claim.index), taken):
            raise DepartureError("already_taken", "Another allocation has taken the claim.")
        self._took_claim = True
        return idle

    def _check_trainer(self) -> dict[str, str]:
        """A fault here would spoil every claim, so it stops the campaign."""
        try:
            pins = pin_problems(self._plan, self._site.data_folder)
            if problems := [*pins, *self._trainer.plan_problems(), *self._trainer.missing_inputs()]:
                raise InputError(*problems)
            return self._trainer.probe()
        except InputError as error:
            self._require_wanted()  # a signal may be what ended the probe
            cause = " ".join(map(str, error.problems))
            record_stop(self._campaign, "stop", cause, by="rlvram")
            raise DepartureError("configuration", cause) from None

    def _set_deadline(self, budget: float) -> None:
        job_id, wall = own_job_id(), timing.wall_seconds(self._cap)
        left = seconds_left(job_id) if job_id else None
        end = min(self._started + wall, time.monotonic() + (wall if left is None else left))
        self._deadline = end - timing.closing_seconds(self._cap, on_slurm=job_id is not None)
        self._budget_deadline = self._started + budget

    def _do_run(self, position: int, idle: IdleCheck) -> IdleCheck:
        """Returns the idle check after the run, which also serves the next."""
        if position:
            self._require_ready(idle)
        run = self._prepare_run(position, idle)
        self._tell(f"claim {self._claim.index}: {run.configuration_id}, seed {run.seed}")
        supervision = run.execute(self._interrupts, self._descendants)
        watch = self._watch_idle()
        shutil.rmtree(self._scratch / str(position + 1), ignore_errors=True)
        seen = json_lines(self._campaign.folder / run.folder / OBSERVATIONS_FILE)
        if position + 1 < len(self._claim.runs) or any("unattributed" in s for _, s in seen):
            idle = watch.wait(self._cap.idle_timeout_seconds, self._interrupts.arrived)
            self._campaign.store.create(f"{run.folder}/{records.IDLE_AFTER}", idle)
        result = run.record_result()
        if result is None:
            self._require_uninterrupted()
            lost = f"The run's supervisor ended with {supervision.exit_code} and no record."
            raise DepartureError(
                "disk" if supervision.error else "interrupted", supervision.error or lost
            )
        self._tell(f"  {result['state']} ({result['reason']}) {result['detail']}".rstrip())
        if result["reason"] == "configuration" and History(self._campaign).stop is None:
            cause = f"{run.configuration_id} failed on its set-up: {result['detail']}"
            record_stop(self._campaign, "stop", cause, by="rlvram")
        if supervision.survivors:
            raise DepartureError("cleanup_failed", f"{supervision.survivors} outlived SIGKILL.")
        return idle

    def _prepare_run(self, position: int, idle: IdleCheck) -> Run:
        protocol, folder = self._protocol, self._campaign.folder
        devices = [self._devices[ordinal] for ordinal in self._claim.runs[position].ordinals]
        gpus = [] if self._on_host else devices
        scratch = self._scratch / str(position + 1)
        scratch.mkdir()
        context = run_context(
            self._plan, self._claim, position, folder, scratch, gpus, self._versions
        )
        configuration = context.configuration
        row = json.dumps(configuration.model_dump(), indent=1) + "\n"
        create_file(context.evidence / records.CONFIG, row.encode())
        try:
            invocation = self._trainer.invocation(context)
        except InputError as error:
            raise DepartureError("configuration", str(error)) from None
        return Run(
            store=self._campaign.store,
            folder=records.run_folder(self._claim.index, position),
            invocation=invocation,
            environment=process_environment(self._site, invocation),
            source=self._source_spec,
            devices=devices,
            versions=self._versions,
            interval_ms=configuration.gpu_monitor_interval_ms or DEFAULT_INTERVAL_MS,
            rule=records.Rule(
                required_steps=configuration.total_training_steps,
                limit_mib=protocol.memory_margin_limit_mib,
                max_gap_ms=protocol.max_trace_gap_ms,
                enforced_capacity_mib=protocol.device_capacity_mib if self._on_host else None,
            ),
            timeout_seconds=self._cap.payload_timeout_seconds,
            hang_timeout_seconds=protocol.hang_timeout_seconds,
            configuration_id=configuration.configuration_id,
            seed=self._claim.seed,
            idle_before=idle,
        )

    def _watch_idle(self) -> IdleWatch:
        uuids = [device["uuid"] for device in self._devices]
        limits = self._protocol.idle_memory_mib, self._protocol.idle_utilization_percent
        return IdleWatch(self._source, uuids, *limits)

    def _require_wanted(self) -> None:
        if (self._campaign.folder / records.claim_record(self._claim.index)).exists():
            raise DepartureError("already_taken", "Another allocation has taken the claim.")
        if stop := History(self._campaign).stop:
            raise DepartureError("stopped", stop["reason"])
        self._require_uninterrupted()

    def _require_uninterrupted(self) -> None:
        if self._interrupts.arrived():
            raise DepartureError("interrupted", self._interrupts.reason)

    def _require_ready(self, idle: IdleCheck) -> None:
        self._require_uninterrupted()
        if not idle["idle"]:
            raise DepartureError("not_idle", idle["obstacle"])
        needed = timing.run_seconds(self._cap)
        for reason, deadline in (
            ("no_time_left", self._deadline),
            ("over_cap", self._budget_deadline),
        ):
            if (left := deadline - time.monotonic()) < needed:
                raise DepartureError(
                    reason, f"A run may need {needed:g} s; {left:.0f} s were left."
                )

    def _written_records(self) -> list[str]:
        runs = [records.run_folder(self._claim.index, n) for n in range(len(self._claim.runs))]
        kinds = (records.LAUNCH, records.EXIT, records.IDLE_AFTER, records.RESULT)
        names = [f"{run}/{kind}" for run in runs for kind in kinds if self._took_claim]
        with suppress(OSError):
            return [name for name in names if (self._campaign.folder / name).exists()]
        return []

    def _elapsed(self) -> float:
        return round(time.monotonic() - self._started, 3)
