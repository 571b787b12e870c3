"""`rlvram status` and `rlvram stop`, for a campaign that is under way."""

from pathlib import Path

import click

from ...protocols.vocabulary import Reason
from ..inventory import print_summary
from ..options import campaign_argument, json_option, verbose_option
from ..output import print_json, print_warnings, say
from ..progress import progress_line
from .measure import print_measure_status


@click.command()
@campaign_argument
@verbose_option
@json_option
def status_command(folder: Path, as_json: bool) -> None:
    """Show the live state of a campaign or a measurement.

    It trusts a campaign's stored results; `rlvram audit` recomputes them.

    \b
    Example:
      rlvram status ~/rlvram-campaigns/study-0123456789ab
    """
    from ...orchestrator.campaign.status import StatusReader
    from ...results.store.campaign import is_measure, open_campaign
    from ...slurm.sacct import save_accounting

    if is_measure(folder.expanduser()):
        print_measure_status(folder, as_json)
        return
    reader = StatusReader(open_campaign(folder))
    save_accounting(reader.snapshot())
    status = reader.read()
    if as_json:
        print_json(status.as_json())
        return
    say(progress_line(status))
    for slot in status.summary.slots:
        if slot.reason == Reason.RUNNING:
            say(f"running: {slot.configuration_id} seed {slot.seed}, in {slot.folder}")
    print_summary(status.summary)
    if status.activity.error:
        print_warnings([f"This is from the records alone ({status.activity.error})."])


@click.command()
@campaign_argument
@click.option("--reason", required=True, help="Why; it goes on record.")
@click.option("--now", is_flag=True, help="Also end running claims. Their slots are lost for good.")
@click.option("--lift", is_flag=True, help="Lift the stop instead, so that `run` can go on.")
@json_option
def stop_command(folder: Path, reason: str, now: bool, lift: bool, as_json: bool) -> None:
    """Stop a campaign on record, or lift a stop.

    Running claims finish, queued jobs are cancelled, and unstarted slots stay in the inventory.

    \b
    Example:
      rlvram stop DIR --reason "node maintenance"
      rlvram stop DIR --lift --reason "nodes are back"
    """
    from ...orchestrator.campaign.stop import lift_stop, stop_campaign
    from ...results.store.campaign import open_campaign

    if now and lift:
        raise click.UsageError("--now and --lift exclude each other.")
    campaign, notes = open_campaign(folder), []
    if lift:
        lift_stop(campaign, reason)
    else:
        notes = stop_campaign(campaign, reason, now)
    print_warnings(notes)
    if as_json:
        print_json({"stopped": not lift, "reason": reason, "notes": notes})
    elif lift:
        say("The stop is lifted. `rlvram run` submits the claims that are still untaken.")
    else:
        say(f"Stopped. Running claims {'are being ended' if now else 'finish'}; no other starts.")
