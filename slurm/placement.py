"""Where a script's jobs go: as its #SBATCH lines say, unless the site file says otherwise."""

import os

from ..protocols.planning.plan import Plan
from ..protocols.sbatch_header import Header, command_header
from .site import Site

PLACEMENT_OPTIONS = ("partition", "account", "qos", "constraint")
_NOT_TAKEN_OVER = {
    "clusters": "cluster",
    **dict.fromkeys(("reservation", "nodelist", "exclude"), "sbatch_options"),
}


def script_header(plan: Plan) -> Header:
    return command_header(plan.protocol.script or (), plan.path.parent)


def with_script_placement(plan: Plan, site: Site) -> Site:
    """The site, with each key that it leaves open taken from the script."""
    header = script_header(plan)
    changes: dict[str, str | None] = {
        name: header.options.get(name)
        for name in PLACEMENT_OPTIONS
        # Under sbatch, too, such a variable beats the script's line.
        if not (getattr(site, name) or os.environ.get(f"SBATCH_{name.upper()}"))
    }
    if gpus := header.gpus:
        changes["gpu_type"] = site.gpu_type or gpus.gpu_type
        is_open = "gpu_request" not in site.model_fields_set and "gres" not in site.sbatch_options
        if is_open and gpus.option == "gres":  # some clusters know no other way
            changes["gpu_request"] = "gres"
    return site.model_copy(update=changes)


def unused_line_notes(plan: Plan, site: Site) -> list[str]:
    """The script's other lines that choose nodes, which only a site file passes on."""
    options = script_header(plan).options
    given = {*site.sbatch_options, *(["clusters"] if site.cluster else [])}
    return [
        f"The script's #SBATCH --{name} is not used. To keep it, set {key} in the site file."
        for name, key in _NOT_TAKEN_OVER.items()
        if name in options and name not in given
    ]
