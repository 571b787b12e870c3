"""The resource request of one allocation, the same for submitit and for the sbatch script.

A user's script decides with its #SBATCH lines what the site file leaves open.
"""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..protocols import timing
from ..protocols.errors import InputError, Problem
from ..protocols.planning.plan import Plan
from ..shell.sbatch_header import Header, command_header
from .site import Site, cluster_name

Options = dict[str, str | bool]  # by sbatch's long name; True for one that takes no value
PLACEMENT_OPTIONS = ("partition", "account", "qos", "constraint")
_NODE_OPTIONS = ("reservation", "nodelist", "exclude")  # a site gives these in sbatch_options


def script_header(plan: Plan) -> Header:
    return command_header(plan.protocol.script or (), plan.path.parent)


def _with_script_placement(plan: Plan, site: Site) -> Site:
    """The site, with each key that it leaves open taken from the script."""
    header = script_header(plan)
    # An SBATCH_ variable overrides the script's line, as it does under sbatch itself.
    lines = {k: v for k, v in header.options.items() if not os.environ.get(f"SBATCH_{k.upper()}")}
    changes: dict[str, Any] = {
        name: getattr(site, name) or lines.get(name) for name in PLACEMENT_OPTIONS
    }
    node_lines = {name: lines[name] for name in _NODE_OPTIONS if name in lines}
    changes["sbatch_options"] = node_lines | site.sbatch_options
    if gpus := header.gpus:
        changes["gpu_type"] = site.gpu_type or gpus.gpu_type
        is_open = "gpu_request" not in site.model_fields_set and "gres" not in site.sbatch_options
        if is_open and gpus.option == "gres":  # some clusters know no other way
            changes["gpu_request"] = "gres"
    return site.model_copy(update=changes)


def with_script_cluster(plan: Plan, site: Site) -> Site:
    """The site, with the script's cluster unless the site or a variable names one."""
    is_named = site.cluster or os.environ.get("SBATCH_CLUSTERS")
    if is_named or not (name := script_header(plan).options.get("clusters")):
        return site
    try:
        return site.model_copy(update={"cluster": cluster_name(name)})
    except ValueError as error:
        fix = "set cluster in the site file."
        raise InputError(Problem("the script's #SBATCH --clusters", f"{error}.", fix)) from None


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


def plan_request(plan: Plan, site: Site, kills_step_on_oom: bool = False) -> Options:
    """What each of the plan's jobs asks for."""
    protocol, site = plan.protocol, _with_script_placement(plan, site)
    cap = protocol.resource_cap
    hours, minutes = divmod(cap.wall_minutes_per_allocation, 60)
    gpus, memory = Options(), Options()
    if protocol.vendor.is_gpu and site.gpu_request != "none":
        kind = "gpu" if site.gpu_request == "gres" else None
        # Slurm could spread a total unevenly over several nodes, so ask for GPUs by node.
        is_total = site.gpu_request == "gpus" and protocol.allocation_nodes > 1
        amount = ":".join(filter(None, [kind, site.gpu_type, str(protocol.gpus_per_node)]))
        gpus = {"gpus-per-node" if is_total else site.gpu_request: amount}
    mib = protocol.host_memory_mib
    if mib is None and not protocol.vendor.is_gpu:
        mib = protocol.device_capacity_mib + 1024  # so that we end a run before the kernel does
    if mib is not None and site.memory_request != "none":
        if site.memory_request == "mem-per-cpu":
            mib = math.ceil(mib / protocol.cpus_per_task)
        memory = {site.memory_request: f"{mib}M" if mib % 1024 else f"{mib // 1024}G"}
    options: dict[str, str | bool | None] = {
        "clusters": site.cluster,
        **{name: getattr(site, name) for name in PLACEMENT_OPTIONS},
        "nodes": str(protocol.allocation_nodes),
        "ntasks": str(protocol.allocation_nodes),
        "ntasks-per-node": "1" if protocol.allocation_nodes > 1 else None,
        **gpus,
        "cpus-per-task": str(protocol.cpus_per_task),
        **memory,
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


def _quoted(value: str) -> str:
    """Quote a value for an #SBATCH line. sbatch knows quotes and backslashes, but no expansion."""
    if not set(value) & set(" \t\"'\\#"):
        return value
    return '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'
