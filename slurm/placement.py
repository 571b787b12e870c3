"""Where a campaign goes: its folder, and the cluster, partition and nodes of its jobs.

A script's #SBATCH lines decide what the site file leaves open.
"""

import os
from pathlib import Path
from typing import Any

from ..protocols.errors import InputError, Problem
from ..protocols.planning.plan import Plan
from ..results.store.campaign import default_folder
from ..shell.sbatch_header import Header, command_header
from .site import Site, cluster_name

PLACEMENT_OPTIONS = ("partition", "account", "qos", "constraint")
_NODE_OPTIONS = ("reservation", "nodelist", "exclude")  # a site gives these in sbatch_options


def campaign_folder(plan: Plan, site: Site, out: Path | None, rehearse: bool) -> Path:
    if out is None:
        return default_folder(site.campaigns_folder, plan, rehearse)
    return out.expanduser().resolve()


def script_header(plan: Plan) -> Header:
    return command_header(plan.protocol.script or (), plan.path.parent)


def with_script_placement(plan: Plan, site: Site) -> Site:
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
