"""`rlvram report` and `rlvram export`, which write a campaign's results to files."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ..inventory import REHEARSAL
from ..options import PATH, campaign_argument, json_option
from ..output import print_json, print_problems, say, wrapped

if TYPE_CHECKING:
    from ...results.audit.audited_folder import AuditedFolder


@click.command()
@campaign_argument
@click.option(
    "--out", type=PATH, default="report.html", show_default=True, metavar="FILE", help="The page."
)
@click.option("--figures", type=PATH, metavar="DIR", help="Also save each figure as SVG and PNG.")
@click.option(
    "--traces",
    type=click.IntRange(min=0),
    default=24,
    show_default=True,
    metavar="N",
    help="Draw memory over time for at most N runs.",
)
@json_option
def report_command(
    folder: Path, out: Path, figures: Path | None, traces: int, as_json: bool
) -> None:
    """Show what fits, and why, in one HTML file that works offline.

    DIR is a campaign, finished or not, or the folder of a `measure`. If its audit fails, the
    page says so first and the exit code is 1.

    \b
    Example:
      rlvram report study --out report.html --figures figures
    """
    from ...orchestrator.campaign.audit import audit_with_scheduler
    from ...results.audit.audited_folder import open_audited
    from ...results.report.page import write_report
    from ...results.report.wording import headline

    audited, out = open_audited(folder, audit_with_scheduler), out.expanduser().absolute()
    saved = write_report(audited, out, traces, figures and figures.expanduser().absolute())
    answer = headline(audited)
    if not as_json:
        say(wrapped(answer), style="bold")
        say(f"Report: {out}")
        if saved:
            say(f"Figures: {len(saved)} files in {saved[0].parent}")
    written = {"answer": answer, "report": str(out), "figures": [str(path) for path in saved]}
    _finish(audited, written, as_json)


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
    from ...orchestrator.campaign.audit import audit_with_scheduler
    from ...results.audit.audited_folder import open_audited
    from ...results.export.tables import export_tables

    audited = open_audited(folder, audit_with_scheduler)
    tables = export_tables(audited, out.expanduser().absolute())
    if not as_json:
        for path, rows in tables.items():
            say(f"{rows:7,} {'row ' if rows == 1 else 'rows'}  {path}")
    written = [{"path": str(path), "rows": rows} for path, rows in tables.items()]
    _finish(audited, {"tables": written}, as_json)


def _finish(audited: "AuditedFolder", written: Mapping[str, object], as_json: bool) -> None:
    """Say if the figures are simulated or the audit failed, and exit."""
    print_problems(audited.problems)
    if as_json:
        print_json({**audited.as_json(), **written})
    else:
        if audited.simulated:
            say(REHEARSAL, style="yellow")
        if audited.problems:
            say("Audit FAILED. The files were written, and are marked as failing it.", style="red")
    sys.exit(1 if audited.problems else 0)
