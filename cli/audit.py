"""The `rlvram audit` command."""

import sys
from pathlib import Path

import click

from .inventory import print_audit
from .options import campaign_argument, json_option, verbose_option
from .output import print_json, print_problems, problems_json, say


@click.command()
@campaign_argument
@verbose_option
@json_option
def audit_command(folder: Path, as_json: bool) -> None:
    """Recompute every label from raw evidence, and check the records.

    Counts every planned slot, started or not. Exits with 1 if a record is broken, or the
    campaign did not keep to its protocol.

    \b
    Example:
      rlvram audit ~/rlvram-campaigns/study-0123456789ab
    """
    from ..orchestrator.campaign.audit import audit_with_scheduler
    from ..results.store.campaign import BrokenCampaignError

    try:
        summary = audit_with_scheduler(folder)
    except BrokenCampaignError as error:
        print_problems(error.problems)
        if as_json:
            names = ("task_gpu", "invocation_gpu", "allocation_gpu", "queue_wait")
            costs = {f"{name}_seconds": None for name in names}
            no_results = {"configurations": [], "slots": [], "costs": costs}
            print_json(problems_json(error.problems) | no_results)
        else:
            say("Audit FAILED: without its protocol and plan, no slot has a label.", style="red")
        sys.exit(1)
    if as_json:
        print_json(summary.as_json())
    else:
        print_audit(summary)
    sys.exit(0 if summary.ok else 1)
