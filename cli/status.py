"""The `rlvram status` command."""

from pathlib import Path

import click

from ..protocols.vocabulary import Reason
from .inventory import print_summary
from .measure import print_measure_status
from .options import campaign_argument, json_option, verbose_option
from .output import print_json, print_warnings, say, wrapped
from .progress import progress_line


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
    from ..orchestrator.campaign.status import StatusReader
    from ..results.store.campaign import is_measure, open_campaign
    from ..slurm.sacct import save_accounting

    if is_measure(folder.expanduser()):
        print_measure_status(folder, as_json)
        return
    reader = StatusReader(open_campaign(folder))
    save_accounting(reader.snapshot())
    status = reader.read()
    if as_json:
        print_json(status.as_json())
        return
    line = progress_line(status)
    say(wrapped(f"{line}.", 2) if status.summary.answer else line)
    for slot in status.summary.slots:
        if slot.reason == Reason.RUNNING:
            say(f"running: {slot.configuration_id} seed {slot.seed}, in {slot.folder}")
    print_summary(status.summary)
    if status.activity.error:
        print_warnings([f"Only the records were read, not the queue ({status.activity.error})."])
