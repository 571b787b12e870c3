"""What an allocation works with on its node: scratch folder, devices and trainer."""

import itertools
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ...launch.environment import process_environment
from ...launch.trainer import NodePlace
from ...monitors.devices.timeouts import SourceWithTimeout
from ...monitors.idle import IdleCheck, IdleWatch
from ...protocols.errors import Problem, refuse
from ...protocols.planning.pins import Pins
from ...protocols.planning.plan import DEFAULT_INTERVAL_MS
from ...results.store.campaign import Campaign
from ...results.store.files import create_file
from ...results.store.records import CONFIG, RunLimits, node_folder, run_folder
from ...slurm.site import Site, scratch_root
from ..node_checks import node_problems, scratch_problems, source_spec
from ..run_context import RunOrders, campaign_trainer, run_context
from .run import Run

_LEAST_DEVICE_TIMEOUT_SECONDS = 5


class AllocationEndsError(Exception):
    """The allocation must end here, without any further run."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason, self.detail = reason, detail


class NodeSession:
    """One allocation's devices and trainer, from which it prepares each run."""

    def __init__(self, campaign: Campaign, site: Site, scratch: Path, place: NodePlace) -> None:
        self.place = place
        self._campaign, self._site, self._scratch = campaign, site, scratch
        self._plan, protocol = campaign.sealed_plan, campaign.sealed_plan.protocol
        simulated_in = scratch if campaign.rehearsal else None
        self._on_host = protocol.device == "host" and not campaign.rehearsal
        self._trainer = campaign_trainer(self._plan, site, simulated_in)
        self._pins = Pins(self._plan, site.data_folder)
        self.versions: dict[str, str] = {}
        self._source_spec = source_spec(protocol, simulated_in)
        timeout = max(protocol.resource_cap.idle_timeout_seconds, _LEAST_DEVICE_TIMEOUT_SECONDS)
        self._source = SourceWithTimeout(self._source_spec, timeout)
        self.devices = self._source.devices()[: protocol.gpus_per_node]

    @property
    def gpu_uuids(self) -> list[str]:
        return [] if self._on_host else [device["uuid"] for device in self.devices]

    def node_problems(self) -> list[Problem]:
        real = [] if self._campaign.rehearsal else node_problems(self._plan, self.devices)
        return [*real, *scratch_problems(self._plan.protocol, self._site)]

    def probe_trainer(self) -> None:
        """Learn the trainer's versions. Raises InputError if it cannot run here as planned."""
        pins, trainer = self._pins.problems(), self._trainer
        refuse([*pins, *trainer.plan_problems(), *trainer.missing_inputs()])
        self.versions = trainer.probe() | self._source.versions()

    def require_pins(self) -> None:
        """Raises InputError if a pinned file has changed."""
        refuse(self._pins.file_problems())

    def watch_idle(self) -> IdleWatch:
        protocol = self._plan.protocol
        limits = protocol.idle_memory_mib, protocol.idle_utilization_percent
        return IdleWatch(self._source, self.devices, *limits)

    @contextmanager
    def prepared_run(self, orders: RunOrders, idle: IdleCheck) -> Iterator[Run]:
        """The run, with a scratch folder that lasts as long as the block."""
        # An earlier run's folder is still there if it held files that could not be removed.
        names = (self._scratch / str(number) for number in itertools.count(orders.position + 1))
        scratch = next(path for path in names if not os.path.lexists(path))
        scratch.mkdir()
        plan = self._campaign.plan  # a search may have just chosen this claim
        claim, position = plan.claims[orders.claim], orders.position
        protocol, folder = self._plan.protocol, self._campaign.folder
        first, rank = self.place.rank * protocol.gpus_per_node, self.place.rank
        ordinals = [] if self._on_host else claim.runs[position].ordinals
        gpus = [device for n, device in enumerate(self.devices, first) if n in ordinals]
        devices = gpus or self.devices  # on the host, all ranks share its one memory
        context = run_context(plan, orders, folder, scratch, gpus, self.versions, self.place)
        configuration = context.configuration
        row = json.dumps(configuration.model_dump(exclude_none=bool(protocol.script)), indent=1)
        create_file(context.evidence / CONFIG, f"{row}\n".encode())
        context.write_probe_orders()
        invocation = (self._trainer.peer_invocation if rank else self._trainer.invocation)(context)
        run = Run(
            store=self._campaign.store,
            folder=node_folder(run_folder(claim.index, position), rank),
            invocation=invocation,
            environment=process_environment(self._site, invocation),
            source=self._source_spec,
            devices=devices,
            versions=self.versions,
            interval_ms=configuration.gpu_monitor_interval_ms or DEFAULT_INTERVAL_MS,
            rule=RunLimits(
                required_steps=0 if rank else configuration.total_training_steps,
                limit_mib=protocol.memory_margin_limit_mib,
                max_gap_ms=self._campaign.max_gap_ms,
                enforced_capacity_mib=protocol.device_capacity_mib if self._on_host else None,
            ),
            timeout_seconds=orders.timeout_seconds or protocol.resource_cap.payload_timeout_seconds,
            hang_timeout_seconds=protocol.hang_timeout_seconds,
            configuration_id=configuration.configuration_id,
            seed=claim.seed,
            purpose=orders.purpose,
            deadline=orders.deadline,
            idle_before=idle,
            idle_mib=protocol.idle_memory_mib,
            spare_uuids=[device["uuid"] for device in self.devices if device not in devices],
            pins=self._pins.files,
            only_serves=self._trainer.peers_only_serve,
            head_folder=run_folder(claim.index, position) if rank else None,
        )
        try:
            yield run
        finally:
            with suppress(OSError):  # a killed trainer leaves this file, and folders get shared
                context.shared_secrets.unlink()
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def open_node_session(campaign: Campaign, site: Site, place: NodePlace) -> Iterator[NodeSession]:
    """Open the node's devices and a scratch folder. Raises DeviceError or OSError if it cannot."""
    root = scratch_root(site)
    root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="rv-", dir=root, ignore_cleanup_errors=True) as scratch:
        yield NodeSession(campaign, site, Path(scratch), place)
