"""Decide where a search's one allocation comes from, and how long it lasts."""

import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TypedDict

from ..monitors.devices.base import Device, DeviceError, SourceSpec, find_vendor, open_source
from ..protocols.counts import counted
from ..protocols.durations import LEAST_MINUTES, MOST_MINUTES
from ..protocols.errors import InputError, Problem, refuse
from ..protocols.planning.plan import Plan
from ..slurm.cli_calls import SlurmError, slurm
from ..slurm.enclosing_job import EnclosingJob, enclosing_job
from ..slurm.request import plan_request, with_script_cluster
from ..slurm.site import Site, with_default_cluster
from ..slurm.time_limit import longest_minutes
from .node_checks import granted_host_mib, node_problems

DEFAULT_MINUTES = 120
LEAST_SLURM_MINUTES = 2  # Slurm's warning of the time limit may come a whole minute early
_REPORT_PREFIX = "rlvram-node="


@dataclass(frozen=True)
class Placement:
    """Where a campaign runs. Only a search in one allocation has more than an executor."""

    executor: str  # local also stands for the user's own job
    minutes: int | None = None  # the allocation's time limit, in place of the protocol's
    job: EnclosingJob | None = None
    notes: tuple[str, ...] = ()
    is_stated: bool = False  # the user gave the time limit with --within


class NodeReport(TypedDict):
    """What the node on which a search would loop has for it."""

    devices: list[Device]
    host_mib: float


def with_time_limit(plan: Plan, minutes: int | None) -> Plan:
    """Return the plan as one submission asks for it. This is for requests, and is never stored."""
    if minutes is None:
        return plan
    cap = plan.protocol.resource_cap.model_copy(update={"wall_minutes_per_allocation": minutes})
    return replace(plan, protocol=plan.protocol.model_copy(update={"resource_cap": cap}))


def node_report(job: EnclosingJob | None, device: str | None) -> NodeReport:
    """Look at this machine, or at the job's node if that is another. Any vendor's GPUs count."""
    if job and not job.is_here:
        try:
            said = slurm(*job.prefix(), sys.executable, "-m", __name__, device or "")
        except SlurmError as error:
            cause = f"cannot start rlvram on {job.node}: {error}"
            fix = "install rlvram where every node can see it."
            raise InputError(Problem(f"Slurm job {job.job_id}", cause, fix)) from None
        report: NodeReport = json.loads(said.rpartition(_REPORT_PREFIX)[2].partition("\n")[0])
        return report
    try:
        kind = device or find_vendor()
        devices = [] if kind == "host" else open_source(SourceSpec(kind=kind)).devices()
    except DeviceError:
        devices = []
    return NodeReport(devices=devices, host_mib=granted_host_mib())


def new_allocation(plan: Plan, executor: str, within_minutes: int | None) -> Placement:
    """Ask for an allocation of the stated or the default length, or what the GPU-hours pay for."""
    hours = plan.protocol.resource_cap.maximum_reserved_gpu_hours
    affordable = int(hours * 60 / plan.protocol.allocation_gpus + 1e-9)
    minutes = min(within_minutes or DEFAULT_MINUTES, max(LEAST_MINUTES, affordable))
    return Placement(executor, minutes, is_stated=within_minutes is not None)


def place_search(
    plan: Plan,
    site: Site,
    executor: str,
    within_minutes: int | None,
    waits: bool = True,
    rehearse: bool = False,
) -> Placement:
    """Use the allocation that this command was started in, if any, or else ask for a new one.

    Without `within_minutes` the search gets what is left of that allocation, or else the default.
    `--executor slurm` queues a job only if the allocation cannot serve.
    """
    new = new_allocation(plan, executor, within_minutes)
    if not (job := enclosing_job()):
        return new
    problems = list(_job_problems(plan, job, rehearse))
    if executor == "slurm":
        reasons = [f"{problem.place} {problem.cause}" for problem in problems]
        if (cluster := with_script_cluster(plan, site).cluster) not in (None, job.cluster):
            reasons.append(f"The search is for the cluster {cluster}.")
        if not waits:
            reasons.append("With --no-wait, the search may have to outlast this allocation.")
        if reasons:
            return replace(new, notes=(f"{reasons[0]} So the search gets a job of its own.",))
    refuse(problems)
    left, notes = job.minutes_left, []
    if left and within_minutes and left < within_minutes:
        notes.append(f"This allocation has only {left} min left, so the search ends within those.")
    if left:
        new = new_allocation(plan, executor, min(within_minutes or MOST_MINUTES, left))
    return Placement("local", new.minutes, job, tuple(notes))


def _job_problems(plan: Plan, job: EnclosingJob, rehearse: bool) -> Iterator[Problem]:
    """Say in what the user's allocation falls short of the search."""
    protocol, place = plan.protocol, f"This allocation (Slurm job {job.job_id})"
    nodes, gpus = protocol.allocation_nodes, protocol.gpus_per_node
    size = f"--nodes={nodes}" + (f" --gpus-per-node={gpus}" if protocol.vendor.is_gpu else "")
    fix = f"start one with `salloc {size}`, or give --executor slurm to queue a job."
    if job.minutes_left is not None and job.minutes_left < LEAST_SLURM_MINUTES:
        yield Problem(place, f"has under {LEAST_SLURM_MINUTES} minutes left.", fix)
    elif len(job.cpus) < nodes:
        cause = f"has {counted(len(job.cpus), 'node')}, but the search needs {nodes}."
        yield Problem(place, cause, fix)
    elif not rehearse:
        node = node_report(job, protocol.device)
        if protocol.vendor.is_gpu and len(node["devices"]) < gpus:
            found = counted(len(node["devices"]), "GPU")
            yield Problem(place, f"has {found} on {job.node}, but the search needs {gpus}.", fix)
        else:
            unfit = node_problems(plan, node["devices"][:gpus], job.node, node["host_mib"])
            yield from (Problem(place, f"is on {p.place}, which {p.cause}", fix) for p in unfit)


def within_slurm_limit(plan: Plan, site: Site, placed: Placement) -> Placement:
    """Shorten a new job to the longest that its partition and QOS allow.

    A time limit that the user stated is refused instead.
    """
    if placed.executor != "slurm" or not placed.minutes:
        return placed
    request = plan_request(plan, with_default_cluster(with_script_cluster(plan, site)))
    least = min(LEAST_SLURM_MINUTES, placed.minutes)
    if (longest := longest_minutes(request, least, placed.minutes)) == placed.minutes:
        return placed
    if placed.is_stated:
        cause = f"is {placed.minutes} min, but Slurm allows this job at most {longest}."
        fix = f"give --within {longest}m, or choose another partition or qos in the site file."
        raise InputError(Problem("--within", cause, fix))
    note = f"Slurm allows this job at most {longest} min, so the search ends within those."
    return replace(placed, minutes=longest, notes=(*placed.notes, note))


if __name__ == "__main__":
    print(_REPORT_PREFIX + json.dumps(node_report(None, sys.argv[1])))
