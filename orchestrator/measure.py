"""Measure any one command, with no protocol."""

import math
import os
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..launch.environment import process_environment, watch_variables
from ..launch.supervisor.client import Forwarder, catch_interrupts
from ..launch.supervisor.descendants import Descendants
from ..launch.trainer import Invocation
from ..monitors.devices.base import Device, DeviceError, SourceSpec, find_vendor, open_source
from ..protocols.errors import InputError, Problem, refuse
from ..protocols.planning.plan import DEFAULT_INTERVAL_MS
from ..protocols.vendors import DEFAULT_MAX_GAP_MS, VENDORS
from ..protocols.vocabulary import Reason
from ..results.audit.audited_folder import node_status
from ..results.run.evidence import Evidence, read_evidence
from ..results.run.growth import run_growth
from ..results.store.files import Store
from ..results.store.records import EVENTS, MEASURED_RUN, RunLimits, RunResult
from ..slurm.site import Site
from .node_checks import mig_problems
from .nodes.job_samplers import JobSamplers, spans_nodes
from .nodes.run import Run
from .run_context import gpu_variables

DEFAULT_MARGIN = 0.95


@dataclass(frozen=True)
class Measured:
    """The result of `measure`, with the evidence behind it."""

    result: RunResult
    evidence: Evidence
    folder: Path | None

    @property
    def state(self) -> str:
        return self.result["state"]

    @property
    def reason(self) -> str:
        return self.result["reason"]

    @property
    def completed(self) -> bool:
        return self.reason == Reason.COMPLETED

    @property
    def peak_mib(self) -> float | None:
        """The largest sample. Unless the command completed, it is only partial evidence."""
        return self.result["peak_mib"] if self.completed else self.result["partial_peak_mib"]

    @property
    def stages(self) -> dict[str, float]:
        return self.result["stages"]

    def as_json(self) -> dict[str, Any]:
        return {key: value for key, value in self.result.items() if key != "partial_peak_mib"} | {
            "completed": self.completed,
            "peak_mib": self.peak_mib,
            "limit_mib": self.evidence.launch["rule"]["limit_mib"],
            "device": self.evidence.launch["source"],
            "stage": self.evidence.events.last_stage,
            "growth": asdict(run_growth(self.evidence)),
            "folder": self.folder and str(self.folder),
            **node_status(self.evidence),
        }


def measure_command(
    command: Sequence[str],
    *,
    out: Path | None = None,
    limit_mib: float | None = None,
    interval_ms: int = DEFAULT_INTERVAL_MS,
    timeout_seconds: float | None = None,
    device: str | None = None,
    this_node: bool = False,
    echo_to: int | None = None,
    descendants: Descendants | None = None,
) -> Measured:
    """Run a command and measure it. `echo_to` is a file descriptor that also gets its output."""
    device = find_vendor() if device is None else device
    source, folder = SourceSpec(kind=device), out and out.expanduser().absolute()
    numbers = {"--limit-mib": limit_mib, "--interval-ms": interval_ms, "--timeout": timeout_seconds}
    problems = [
        Problem(name, f"is {value:g}.", "give a number above 0.")
        for name, value in numbers.items()
        if value is not None and not 0 < value < math.inf
    ]
    if not command or isinstance(command, str):
        problems.append(Problem("COMMAND", "is missing.", "give a program and its arguments."))
    elif not shutil.which(command[0]):
        problems.append(Problem(command[0], "is no program here.", "check its name and the PATH."))
    if folder and folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        problems.append(Problem(str(folder), "is not an empty folder.", "give a new one to --out."))
    devices, hidden, versions = _visible_devices(source, problems)
    vendor = VENDORS[device]
    on_all_nodes = vendor.is_gpu and not this_node and spans_nodes()
    with ExitStack() as stack, catch_interrupts(Forwarder) as interrupts:
        root = folder or Path(stack.enter_context(_temporary_folder(on_all_nodes)))
        others = stack.enter_context(JobSamplers(root, source)) if on_all_nodes else None
        capacity_mib = min(d["capacity_mib"] for d in devices + (others.devices if others else []))
        variables = {"RLVRAM_EVENTS": str(root / MEASURED_RUN / EVENTS), "PYTHONUNBUFFERED": "1"}
        if vendor.is_gpu:
            variables |= gpu_variables(vendor, devices)
            if vendor.rival_variables:
                # ROCm's lists build on each other, so a script's own would now name other GPUs.
                del variables[vendor.visibility_variable]
        argv = [os.fspath(word) for word in command]
        invocation = Invocation(argv, variables | watch_variables(argv), Path.cwd())
        run = Run(
            store=Store(root),
            folder=MEASURED_RUN,
            invocation=invocation,
            environment=process_environment(Site(), invocation),
            source=source,
            devices=devices,
            spare_uuids=[gpu["uuid"] for gpu in hidden],  # the script may show them again
            versions=versions,
            interval_ms=interval_ms,
            rule=RunLimits(
                required_steps=0,
                limit_mib=limit_mib or int(DEFAULT_MARGIN * capacity_mib),
                max_gap_ms=max(DEFAULT_MAX_GAP_MS, 3 * interval_ms),
                enforced_capacity_mib=None,
            ),
            timeout_seconds=timeout_seconds,
            hang_timeout_seconds=math.inf,  # any command may recover, and need write no events
        )
        if others:
            supervision = others.join(run).execute(interrupts, None, echo_to)
            others.end()
            if descendants and interrupts.may_end_the_run:
                descendants.end()  # not sooner, because the other nodes' sruns are among them
        else:
            supervision = run.execute(interrupts, descendants, echo_to)
        evidence = read_evidence(run.store, MEASURED_RUN)
        result = run.record_result(evidence)
    if result is None or evidence is None:
        cause = supervision.error or f"its supervisor ended with {supervision.exit_code}."
        fix = "the command was left to run; `rlvram status` shows what --out holds of it."
        raise InputError(Problem("the measurement", f"left no record of its end: {cause}", fix))
    return Measured(result, evidence, folder)


def _temporary_folder(for_all_nodes: bool) -> "tempfile.TemporaryDirectory[str]":
    if for_all_nodes:  # each node has its own /tmp, but the job's folder is nearly always shared
        with suppress(OSError):
            return tempfile.TemporaryDirectory(
                "", ".rlvram-", Path.cwd(), ignore_cleanup_errors=True
            )
    return tempfile.TemporaryDirectory(prefix="rlvram-")


def _visible_devices(
    spec: SourceSpec, problems: list[Problem]
) -> tuple[list[Device], list[Device], dict[str, str]]:
    """The visible devices, the GPUs that a variable hides, and the driver's versions.

    It raises the given `problems` together with any of its own.
    """
    if spec["kind"] not in VENDORS:
        fix = f"use {' or '.join(VENDORS)}."
        raise InputError(*problems, Problem("device", f"is {spec['kind']!r}.", fix))
    try:
        source = open_source(spec)
        if not (devices := source.devices()):
            raise DeviceError("no GPU is visible.")
    except DeviceError as error:
        fix = "run it on a GPU node, or measure host memory with --device host."
        raise InputError(*problems, Problem("this machine", str(error), fix)) from None
    refuse([*problems, *mig_problems(devices)])
    return devices, source.hidden_devices(), source.versions()
