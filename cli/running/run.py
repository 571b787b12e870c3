"""The `rlvram run` command."""

import shlex
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ..before_queue.plan import plan_command
from ..inventory import print_audit
from ..options import campaign_options, executor_option, json_option, verbose_option
from ..output import print_json, print_warnings, say
from ..progress import show_progress

if TYPE_CHECKING:
    from ...results.store.campaign import Campaign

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
    from ...orchestrator.campaign.audit import audit_with_scheduler
    from ...orchestrator.campaign.submit import start_campaign
    from ...protocols.planning.load import load_plan

    plan = load_plan(protocol)
    print_warnings(plan.warnings)
    campaign, submitted = start_campaign(plan, out, executor, site_file, rehearse)
    count, mark = f"{len(submitted)} of {len(plan.claims)}", " (simulated GPUs)" if rehearse else ""
    say(f"Submitted {count} claims{mark}: {campaign.folder}", stderr=True)
    folder = shlex.quote(str(campaign.folder))
    if no_wait or not _wait(campaign, attached=bool(submitted) and executor == "local"):
        say(f"The campaign goes on. Follow it with: rlvram status {folder}", stderr=True)
        if as_json:
            print_json(audit_with_scheduler(campaign.folder).as_json())
        return
    summary = audit_with_scheduler(campaign.folder, _SACCT_PATIENCE_SECONDS)
    if as_json:
        print_json(summary.as_json())
    else:
        print_audit(summary)
        say(f"\nNext: rlvram report {folder} --out report.html")
    if untaken := len(summary.untaken_claims):
        lift = f"rlvram stop {folder} --lift --reason TEXT, and " if summary.stopped else ""
        say(f"Untaken claims: {untaken}. See the jobs' output in {folder}/logs.", stderr=True)
        say(f"Once the cause is gone: {lift}run this command again.", stderr=True)
    sys.exit(0 if summary.ok and not untaken else 1)


def _wait(campaign: "Campaign", attached: bool) -> bool:
    """False if the user stops watching. If `attached`, Ctrl-C stops the campaign instead."""
    from ...orchestrator.campaign.status import follow
    from ...orchestrator.campaign.stop import signal_dispatchers

    told: set[tuple[int, int]] = set()
    ask_twice = True  # a run that is ended is lost for good

    def end_now(*_: object) -> None:
        nonlocal ask_twice
        ask_twice = False
        raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, end_now)
    while True:
        try:
            show_progress(follow(campaign), told)
        except KeyboardInterrupt:
            if not attached:
                return False
            signal_dispatchers(campaign, signal.SIGUSR1 if ask_twice else signal.SIGTERM)
            finishing = "Letting the running claims finish. Ctrl-C again ends them, for good."
            say(finishing if ask_twice else "Ending the running claims.", stderr=True)
            ask_twice = False
        else:
            return True
