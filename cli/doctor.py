"""The `rlvram doctor` command."""

import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from .options import executor_option, json_option, out_option, site_option, verbose_option
from .output import print_json, print_problems, print_table, problems_json, say, show_or_hint
from .progress import show_progress

if TYPE_CHECKING:
    from ..orchestrator.doctor.checks import Check
    from ..protocols.planning.plan import Plan


@click.command()
@click.argument("protocol", type=click.Path(), required=False)
@site_option
@out_option
@executor_option(help="What to check for. [default: slurm, where there is one]")
@click.option("--smoke", is_flag=True, help="Then run one real step in a short job of its own.")
@verbose_option
@json_option
def doctor_command(
    protocol: str | None,
    site_file: Path | None,
    out: Path | None,
    executor: str | None,
    smoke: bool,
    as_json: bool,
) -> None:
    """Check a site and a protocol before they cost anything.

    Submits no job unless --smoke is given. Exits with 1 if a check fails.

    \b
    Example:
      rlvram doctor study.yaml --site site.yaml
    """
    from ..orchestrator.doctor.checks import Check, check_campaign, check_site, usual_executor
    from ..protocols.planning.load import load_plan
    from ..results.store.campaign import campaign_folder
    from ..slurm.site import load_site

    if smoke and not protocol:
        raise click.UsageError("--smoke needs a PROTOCOL.")
    plan, site = load_plan(protocol) if protocol else None, load_site(site_file)
    executor = executor or usual_executor(plan, site)
    say("Checking. Importing the trainer can take a minute.", stderr=True)
    if plan is None:
        checks = list(check_site(site, executor))
    else:
        folder = campaign_folder(plan, site.campaigns_folder, out, rehearse=False)
        checks = list(check_campaign(plan, site, folder, executor))
        if smoke and any(check.problems for check in checks):
            checks.append(Check("smoke", "skipped", "needs every other check to pass"))
        elif smoke:
            checks.append(_smoke(plan, folder, executor, site_file))
    problems = [problem for check in checks for problem in check.problems]
    if as_json:
        print_json(problems_json(problems) | {"checks": list(map(asdict, checks))})
    else:
        failed = ", ".join(check.name for check in checks if check.problems)
        headline = f"Failed: {failed}." if failed else "No check failed."
        say(headline, style="red" if failed else "green")
        # Failed checks are printed later, with their fixes. The smoke test is shown for its peak.
        shown = [c for c in checks if c.status in ("warning", "skipped") or c.name == "smoke"]
        if len(shown) < len(checks) and show_or_hint("every check"):
            shown = checks
        if shown:
            print_table({"check": c.name, "status": c.status, "detail": c.detail} for c in shown)
        print_problems(problems)
    sys.exit(1 if problems else 0)


def _smoke(plan: "Plan", campaign_folder: Path, executor: str, site_file: Path | None) -> "Check":
    """Run one short step of the plan as a campaign of its own, and wait for it."""
    from ..orchestrator.campaign.audit import audit_with_scheduler
    from ..orchestrator.campaign.status import follow
    from ..orchestrator.campaign.submit import start_campaign
    from ..orchestrator.doctor.smoke import smoke_check, smoke_plan
    from ..orchestrator.placement import Placement

    short = smoke_plan(plan)
    folder = campaign_folder.parent / f"{short.name}-{time.strftime('%Y%m%d-%H%M%S')}"
    campaign, _ = start_campaign(short, folder, Placement(executor), site_file, rehearse=False)
    say(f"The smoke test is submitted: {folder}", stderr=True)
    show_progress(follow(campaign), set())
    return smoke_check(audit_with_scheduler(folder))
