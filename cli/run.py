"""The `rlvram run` command."""

import shlex
import signal
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ..protocols.counts import counted
from .inventory import print_audit
from .options import campaign_options, executor_option, json_option, verbose_option
from .output import print_json, print_warnings, say
from .plan import plan_command
from .progress import show_progress

if TYPE_CHECKING:
    from ..orchestrator.placement import Placement
    from ..protocols.planning.plan import Plan
    from ..results.audit.summary import Summary
    from ..results.store.campaign import Campaign

_SACCT_PATIENCE_SECONDS = 15


@click.command()
@campaign_options
@executor_option(default="local", show_default=True, help="Run on this machine, or on Slurm.")
@click.option("--no-wait", is_flag=True, help="Return once the claims are submitted.")
@click.option("--dry-run", is_flag=True, help="Only show the plan.")
@verbose_option
@json_option
def run_command(
    protocol: str,
    out: Path | None,
    executor: str,
    site_file: Path | None,
    rehearse: bool,
    no_wait: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Run each claim once, and end with the audited labels.

    Running it again submits only claims that are untaken and not queued. Exits with 1 if the
    audit fails or claims are left untaken.

    \b
    Example:
      rlvram run host_capacity --rehearse
      rlvram run study.yaml --executor slurm --site site.yaml
    """
    if dry_run:
        shared = {"site_file": site_file, "out": out, "rehearse": rehearse, "as_json": as_json}
        click.get_current_context().invoke(plan_command, protocol=protocol, **shared)
        return
    from ..orchestrator.placement import Placement, place_search, within_slurm_limit
    from ..protocols.planning.load import load_plan
    from ..slurm.site import load_site

    plan, placed = load_plan(protocol), Placement(executor)
    if plan.one_allocation:
        minutes = plan.protocol.resource_cap.wall_minutes_per_allocation
        site = load_site(site_file)
        placed = place_search(plan, site, executor, minutes, not no_wait, rehearse)
        placed = within_slurm_limit(plan, site, replace(placed, is_stated=False))
        print_warnings(placed.notes)
    summary, has_waited = run_plan(plan, out, placed, site_file, rehearse, no_wait)
    if as_json:
        print_json(summary.as_json())
    elif has_waited:
        print_audit(summary)
        say(f"\nNext: rlvram report {shlex.quote(str(summary.campaign.folder))} --out report.html")
    sys.exit(exit_code_of(summary) if has_waited else 0)


def run_plan(
    plan: "Plan",
    out: Path | None,
    placed: "Placement",
    site_file: Path | None,
    rehearse: bool,
    no_wait: bool,
) -> tuple["Summary", bool]:
    """Submit a campaign, wait for it and audit it. Also returns whether the wait saw its end."""
    from ..orchestrator.campaign.audit import audit_with_scheduler
    from ..orchestrator.campaign.submit import start_campaign

    print_warnings(plan.warnings)
    campaign, submitted = start_campaign(plan, out, placed, site_file, rehearse)
    what = f"{len(submitted)} of {counted(len(plan.claims), 'claim')}"
    if plan.protocol.search:
        what = "a search" if submitted else "no more runs"
        if submitted and placed.job:
            what += f" to this allocation (Slurm job {placed.job.job_id})"
    mark = " (simulated GPUs)" if rehearse else ""
    say(f"Submitted {what}{mark}: {campaign.folder}", stderr=True)
    if no_wait or not _wait(campaign, attached=bool(submitted) and placed.executor == "local"):
        folder = shlex.quote(str(campaign.folder))
        say(f"The campaign goes on. Follow it with: rlvram status {folder}", stderr=True)
        return audit_with_scheduler(campaign.folder), False
    return audit_with_scheduler(campaign.folder, _SACCT_PATIENCE_SECONDS), True


def exit_code_of(summary: "Summary") -> int:
    """Return 1 for a failed audit or for untaken claims. For those, also print how to go on."""
    folder, answer = shlex.quote(str(summary.campaign.folder)), summary.answer
    if answer and answer.time_note and not answer.finished and not summary.stopped:
        # The deadline ended the search, as it may. The answer says how to go on.
        return 0 if summary.ok and answer.configuration_id else 1
    if untaken := len(summary.untaken_claims):
        lift = f"rlvram stop {folder} --lift --reason TEXT, and " if summary.stopped else ""
        say(f"Untaken claims: {untaken}. See the jobs' output in {folder}/logs.", stderr=True)
        say(f"Once the cause is gone: {lift}run this command again.", stderr=True)
    return 0 if summary.ok and not untaken else 1


def _wait(campaign: "Campaign", attached: bool) -> bool:
    """Wait for the campaign. Ctrl-C stops it if `attached`; otherwise Ctrl-C returns False."""
    from ..orchestrator.campaign.status import follow
    from ..orchestrator.campaign.stop import signal_dispatchers

    reported: set[tuple[int, int]] = set()
    ask_twice = True  # an ended run is never repeated, so the first Ctrl-C lets it finish

    def end_now(*_: object) -> None:
        nonlocal ask_twice
        ask_twice = False
        raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, end_now)
    while True:
        try:
            show_progress(follow(campaign), reported)
        except KeyboardInterrupt:
            if not attached:
                return False
            signal_dispatchers(campaign, signal.SIGUSR1 if ask_twice else signal.SIGTERM)
            finishing = "Letting the running claims finish. Ctrl-C again ends them, for good."
            say(finishing if ask_twice else "Ending the running claims.", stderr=True)
            ask_twice = False
        else:
            return True
