"""The `rlvram export` command."""

from pathlib import Path

import click

from .options import PATH, campaign_argument, json_option
from .output import say
from .report import exit_with_audit


@click.command()
@campaign_argument
@click.option(
    "--out", type=PATH, default="tables", show_default=True, metavar="DIR", help="Where to write."
)
@json_option
def export_command(folder: Path, out: Path, as_json: bool) -> None:
    """Write configurations, attempts, allocations and steps as CSV.

    DIR is a campaign, finished or not, or the folder of a `measure`. If its audit fails, the
    tables say so on every row and the exit code is 1.

    \b
    Example:
      rlvram export study --out tables
      rlvram predict tables/configurations.csv
    """
    from ..orchestrator.campaign.audit import audit_with_scheduler
    from ..results.export.tables import export_tables

    audited, tables = export_tables(folder, out.expanduser().absolute(), audit_with_scheduler)
    if not as_json:
        for path, rows in tables.items():
            say(f"{rows:7,} {'row ' if rows == 1 else 'rows'}  {path}")
    written = [{"path": str(path), "rows": rows} for path, rows in tables.items()]
    exit_with_audit([audited], {"tables": written}, as_json)
