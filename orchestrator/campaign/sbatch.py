"""Write the array script of a campaign, for a user to submit with sbatch."""

import sys
from pathlib import Path

from ...launch.trainer import trainer_for
from ...protocols.errors import refuse
from ...protocols.planning.load import SHIPPED, load_plan
from ...results.store.campaign import campaign_folder, folder_problems
from ...slurm.script import array_script
from ...slurm.site import load_site, site_path
from ..preflight import (
    frozen_notes,
    script_request,
    script_warnings,
    slurm_time_problems,
)
from ..upgrade import upgrade_problems


def sbatch_script(
    protocol: str, site_file: Path | None, out: Path | None, rehearse: bool
) -> tuple[str, list[str]]:
    """Check the protocol and the campaign's folder. Return the script, and notes for the user."""
    plan, site, site_file = load_plan(protocol), load_site(site_file), site_path(site_file)
    folder = campaign_folder(plan, site.campaigns_folder, out, rehearse)
    refuse(upgrade_problems(folder))
    problems = [*trainer_for(plan, site).plan_problems(), *slurm_time_problems(plan)]
    # A script written without --rehearse may still be submitted with it, so either use will do.
    if out and (unfit := folder_problems(folder, plan, True)):
        problems += unfit if rehearse else folder_problems(folder, plan, False)
    refuse(problems)
    shipped = plan.path.parent == SHIPPED
    arguments = [plan.path.stem if shipped else str(plan.path)]
    arguments += ["--site", str(site_file)] if site_file else []
    arguments += ["--out", str(folder)] if out else []
    arguments += ["--rehearse"] if rehearse else []
    # A script that names nothing of this machine can be kept in version control.
    python = None if shipped and not (site_file or out) else sys.executable
    request, size, notes = script_request(plan, site)
    script = array_script(plan, site, request, arguments, size, python, site_file)
    warnings = plan.warnings + frozen_notes(plan, site) + script_warnings(plan, site)
    return script, warnings + notes
