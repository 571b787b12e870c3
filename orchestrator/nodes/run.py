"""One run: record its launch, have it supervised, and derive its result."""

import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import TYPE_CHECKING

from ...launch.supervisor.client import Interrupts, Supervision, supervise
from ...launch.supervisor.descendants import Descendants
from ...launch.supervisor.main import SupervisorJob
from ...launch.supervisor.secret_removal import remember_scripts
from ...launch.trainer import Invocation
from ...monitors.devices.base import Device, SourceSpec
from ...monitors.idle import IdleCheck
from ...monitors.trace.format import OBSERVATIONS_FILE, Finding
from ...protocols.hashing import PinnedFile
from ...protocols.secrets import known_secrets, remember
from ...protocols.vendors import DEFAULT_IDLE_MIB
from ...results.run.events import json_lines
from ...results.store.files import Store
from ...results.store.records import EXIT, LAUNCH, RESULT, Launch, Peer, RunLimits, RunResult

if TYPE_CHECKING:
    from ...results.run.evidence import Evidence


@dataclass(frozen=True)
class Run:
    """All that is needed to start one run, and to judge it."""

    store: Store
    folder: str  # within the store
    invocation: Invocation
    environment: dict[str, str]
    source: SourceSpec
    devices: list[Device]
    versions: Mapping[str, str]
    interval_ms: int
    rule: RunLimits
    timeout_seconds: float | None
    hang_timeout_seconds: float
    configuration_id: str | None = None
    seed: int | None = None
    purpose: str | None = None
    deadline: str | None = None  # what shortened its time limit
    idle_before: IdleCheck | None = None
    idle_mib: float = DEFAULT_IDLE_MIB
    spare_uuids: list[str] = field(default_factory=list)  # the allocation's other GPUs
    pins: dict[str, PinnedFile] = field(default_factory=dict)
    node: str | None = None  # this and the fields below are set only in a run on several nodes
    peers: list[Peer] = field(default_factory=list)
    only_serves: bool = False  # the other nodes run workers, whose exit says nothing of training
    head_folder: str | None = None  # on the other nodes
    job_id: str | None = None  # of a Slurm job whose processes are all the run's own

    def execute(
        self, interrupts: Interrupts, descendants: Descendants | None, echo_to: int | None = None
    ) -> Supervision:
        remember(self.environment, self.invocation.argv)
        remember_scripts(self.invocation.argv, self.invocation.cwd)
        launch = Launch(
            configuration_id=self.configuration_id,
            seed=self.seed,
            command=self.invocation.argv,
            variables=self.invocation.variables,
            cwd=str(self.invocation.cwd),
            source=self.source["kind"],
            devices=self.devices,
            versions={**self.versions, "rlvram": version("rlvram")},
            interval_ms=self.interval_ms,
            rule=self.rule,
            idle_before=self.idle_before,
            launched_at=time.time(),
        )
        if self.node:
            launch.update({"node": self.node, "peers": self.peers, "only_serves": self.only_serves})
        if self.purpose:
            launch["purpose"] = self.purpose
        if self.deadline:
            launch["deadline"] = self.deadline
        if self.job_id:
            launch["job_id"] = self.job_id
        if not self.store.create(f"{self.folder}/{LAUNCH}", launch):
            raise FileExistsError(f"{self.store.root / self.folder} already holds a run")
        job = SupervisorJob(
            root=str(self.store.root),
            salt=self.store.salt,
            run=self.folder,
            head_run=self.head_folder,
            launch=launch,
            environment=self.environment,
            secrets=known_secrets(),
            source=self.source,
            spare_uuids=self.spare_uuids,
            idle_mib=self.idle_mib,
            pins=self.pins,
            timeout_seconds=self.timeout_seconds,
            hang_timeout_seconds=self.hang_timeout_seconds,
            echo=echo_to is not None,
        )
        return supervise(job, interrupts, descendants, echo_to)

    def ended_cleanly(self) -> bool:
        ended = self.store.read(f"{self.folder}/{EXIT}")
        return bool(ended) and (ended["ended_by"], ended["exit_code"]) == ("exit", 0)

    def saw_unattributed_processes(self) -> bool:
        """Whether the driver showed memory in use without saying which process held it."""
        observations = json_lines(self.store.root / self.folder / OBSERVATIONS_FILE)
        return any(Finding.UNATTRIBUTED in seen for _, seen in observations)

    def record_result(self, evidence: "Evidence | None" = None) -> RunResult | None:
        """Derive the run's result and store it. None if the supervisor left no exit record."""
        from ...results.run.evidence import read_evidence  # numpy is slow to import
        from ...results.run.result import run_result

        evidence = evidence or read_evidence(self.store, self.folder, memory_only=True)
        if evidence is None:
            return None
        result = run_result(evidence)
        if not evidence.awaits_a_node:  # else that node's evidence could still change the result
            with suppress(OSError):  # it follows from the evidence, so nothing is lost
                self.store.create(f"{self.folder}/{RESULT}", result)
        return result
