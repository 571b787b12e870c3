"""The `rlvram stop` command."""

from pathlib import Path

import click

from .options import campaign_argument, json_option
from .output import print_json, print_warnings, say


@click.command()
@campaign_argument
@click.option("--reason", required=True, help="The reason, for the campaign's records.")
@click.option("--now", is_flag=True, help="Also end running claims. Their slots are lost for good.")
@click.option("--lift", is_flag=True, help="Lift the stop instead, so that `run` can go on.")
@json_option
def stop_command(folder: Path, reason: str, now: bool, lift: bool, as_json: bool) -> None:
    """Stop a campaign and record why, or lift a stop.

    Running claims finish, queued jobs are cancelled, and unstarted slots stay in the inventory.

    \b
    Example:
      rlvram stop DIR --reason "node maintenance"
      rlvram stop DIR --lift --reason "nodes are back"
    """
    from ..orchestrator.campaign.stop import lift_stop, stop_campaign
    from ..results.store.campaign import open_campaign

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
        say(f"Stopped. No claim starts; running ones {'are being ended' if now else 'finish'}.")
