from pathlib import Path

import click

from ..inventory import print_causes, print_costs, print_heading, print_labels
from ..options import campaign_argument, json_option
from ..output import print_json, print_warnings, say
from ..progress import progress_line, time_left


@click.command("status")
@campaign_argument
@json_option
def command(folder: Path, as_json: bool) -> None:
    """Show a campaign's live state.

    It trusts the stored results; `rlvram audit` recomputes them.

    \b
    Example:
      rlvram status ~/rlvram-campaigns/study-0123456789ab
    """
    from ...orchestrator.campaign.status import StatusReader
    from ...results.store.campaign import open_campaign
    from ...slurm.sacct import save_accounting

    campaign = open_campaign(folder)
    save_accounting(campaign)
    status = StatusReader(campaign).read()
    if as_json:
        print_json(status.as_json())
        return
    print_heading(status.summary)
    say(progress_line(status) + time_left(status))
    for slot in status.summary.slots:
        if slot.reason == "running":
            say(f"running: {slot.configuration_id} seed {slot.seed}, in {slot.folder}")
    print_causes(status.summary.slots)
    print_labels(status.summary)
    print_costs(status.summary)
    if status.activity.error:
        print_warnings([f"This is from the records alone ({status.activity.error})."])
