from pathlib import Path
from typing import TYPE_CHECKING

import click

from ..inventory import finish
from ..options import PATH, campaign_argument, json_option
from ..output import say

if TYPE_CHECKING:
    pass


@click.command("report")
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
def command(folder: Path, out: Path, figures: Path | None, traces: int, as_json: bool) -> None:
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
        say(answer, style="bold", wrap=True)
        say(f"Report: {out}")
        if saved:
            say(f"Figures: {len(saved)} files in {saved[0].parent}")
    written = {"answer": answer, "report": str(out), "figures": [str(path) for path in saved]}
    finish(audited, written, as_json)
