"""The resource request of one allocation, the same for submitit and for the sbatch script."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

from ..protocols import timing
from ..protocols.errors import Problem
from ..protocols.planning.plan import Plan
from ..protocols.schema import Protocol
from ..shell.sbatch_header import Header
from .placement import PLACEMENT_OPTIONS, with_script_placement
from .site import Site

Options = dict[str, str | bool]  # by sbatch's long name; True for one that takes no value


def plan_request(plan: Plan, site: Site, kills_step_on_oom: bool = False) -> Options:
    """What each of the plan's jobs asks for, with what its script's #SBATCH lines add."""
    return allocation_request(plan.protocol, with_script_placement(plan, site), kills_step_on_oom)


def slurm_choices(plan: Plan, site: Site) -> dict[str, str | None]:
    """The partition, account, QOS, constraint and GPU type that a job would be given."""
    header = Header({name: str(value) for name, value in plan_request(plan, site).items()})
    return {
        name: header.options.get(name) or os.environ.get(f"SBATCH_{name.upper()}") or None
        for name in PLACEMENT_OPTIONS
    } | {"gpu_type": header.gpus.gpu_type if header.gpus else None}


def slurm_line(plan: Plan, site: Site) -> str:
    """`slurm_choices` as a sentence. Empty if the cluster's defaults apply throughout."""
    names = {"qos": "QOS", "gpu_type": "GPU type"}
    choices = slurm_choices(plan, site).items()
    chosen = ", ".join(f"{names.get(name, name)} {value}" for name, value in choices if value)
    return f"On Slurm it asks for {chosen}." if chosen else ""


def allocation_request(protocol: Protocol, site: Site, kills_step_on_oom: bool = False) -> Options:
    cap = protocol.resource_cap
    hours, minutes = divmod(cap.wall_minutes_per_allocation, 60)
    options: dict[str, str | bool | None] = {
        "clusters": site.cluster,
        "partition": site.partition,
        "account": site.account,
        "qos": site.qos,
        "constraint": site.constraint,
        "nodes": str(protocol.allocation_nodes),
        "ntasks": str(protocol.allocation_nodes),
        "ntasks-per-node": "1" if protocol.allocation_nodes > 1 else None,
        **_gpu_request(protocol, site),
        "cpus-per-task": str(protocol.cpus_per_task),
        **_memory_request(protocol, site),
        "time": f"{hours:02d}:{minutes:02d}:00",
        # With `B:`, the signal goes to the batch process, which is ours, and not only to job steps.
        "signal": f"B:USR2@{timing.warning_seconds(cap)}",
        "no-requeue": True,
        # This lets the supervisor outlive the trainer. Only a Slurm with OOMKillStep knows it.
        "oom-kill-step": "0" if kills_step_on_oom else None,
    }
    for name, value in site.sbatch_options.items():
        options[name] = {"true": True, "false": None}.get(value.lower(), value)
    return {name: value for name, value in options.items() if value}


def header_lines(options: Options) -> list[str]:
    return [
        f"#SBATCH --{name}" + ("" if value is True else f"={_quoted(str(value))}")
        for name, value in options.items()
    ]


def path_problems(folder: Path) -> Iterator[Problem]:
    """Refuse a folder with characters that Slurm and submitit would rewrite in a log's path."""
    if found := [character for character in "%\\\n\r" if character in str(folder)]:
        cause = f"has {found[0]!r} in its path, which Slurm and submitit would rewrite."
        yield Problem(str(folder), cause, "give a folder without it with --out.")


def _gpu_request(protocol: Protocol, site: Site) -> Options:
    if not protocol.vendor.is_gpu or site.gpu_request == "none":
        return {}
    kind = ["gpu"] if site.gpu_request == "gres" else []
    parts = [*kind, site.gpu_type, str(protocol.gpus_per_node)]
    # Slurm could spread a total unevenly over several nodes, so ask for GPUs by node.
    is_total = site.gpu_request == "gpus" and protocol.allocation_nodes > 1
    return {"gpus-per-node" if is_total else site.gpu_request: ":".join(filter(None, parts))}


def _memory_request(protocol: Protocol, site: Site) -> Options:
    mib = protocol.host_memory_mib
    if mib is None and not protocol.vendor.is_gpu:
        mib = protocol.device_capacity_mib + 1024  # so that we end a run before the kernel does
    if mib is None or site.memory_request == "none":
        return {}
    if site.memory_request == "mem-per-cpu":
        mib = math.ceil(mib / protocol.cpus_per_task)
    return {site.memory_request: f"{mib}M" if mib % 1024 else f"{mib // 1024}G"}


def _quoted(value: str) -> str:
    """Quote a value for an #SBATCH line. sbatch knows quotes and backslashes, but no expansion."""
    if not set(value) & set(" \t\"'\\#"):
        return value
    return '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'
