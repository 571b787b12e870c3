"""The `rlvram report` command."""

import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ..protocols.errors import map_or_refuse
from .inventory import REHEARSAL
from .options import PATH, json_option
from .output import print_json, print_problems, problems_json, say, wrapped

if TYPE_CHECKING:
    from ..results.audit.audited_folder import AuditedFolder


@click.command()
@click.argument("folders", metavar="DIR...", type=PATH, nargs=-1, required=True)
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
    folders: tuple[Path, ...], out: Path, figures: Path | None, traces: int, as_json: bool
) -> None:
    """Show what fits, and why, in one HTML file that works offline.

    DIR is a campaign, finished or not, or the folder of a `measure`. If its audit fails, the
    page says so first and the exit code is 1. Several are shown side by side, never pooled.

    \b
    Example:
      rlvram report study --out report.html --figures figures
      rlvram report study follow-up --out both.html
    """
    from ..orchestrator.campaign.audit import audit_with_scheduler
    from ..results.audit.audited_folder import open_audited
    from ..results.report.page import write_report, write_side_by_side
    from ..results.report.wording import headline, side_by_side_headline

    distinct = {os.path.realpath(folder.expanduser()): folder for folder in folders}.values()
    opened = map_or_refuse(lambda folder: open_audited(folder, audit_with_scheduler), distinct)
    out, figures = out.expanduser().absolute(), figures and figures.expanduser().absolute()
    if len(opened) == 1:
        saved, answer = write_report(opened[0], out, traces, figures), headline(opened[0])
    else:
        saved, answer = write_side_by_side(opened, out, figures), side_by_side_headline(opened)
    if not as_json:
        say(wrapped(answer), style="bold")
        for each in opened if len(opened) > 1 else ():
            mark = " (simulated)" if each.simulated else ""
            say(wrapped(f"{each.store.root.name}{mark}: {headline(each)}", 2))
        say(f"Report: {out}")
        if saved:
            say(f"Figures: {len(saved)} files in {saved[0].parent}")
    written = {"answer": answer, "report": str(out), "figures": [str(path) for path in saved]}
    campaigns = [
        {"folder": str(each.store.root), "name": each.name, "answer": headline(each)}
        | each.as_json()
        for each in opened
    ]
    exit_with_audit(opened, {**written, "campaigns": campaigns}, as_json)


def exit_with_audit(
    opened: list["AuditedFolder"], written: Mapping[str, object], as_json: bool
) -> None:
    """Say whether the results are simulated or failed their audit, and then exit."""
    problems = [
        replace(problem, place=f"{each.store.root}, {problem.place}") if opened[1:] else problem
        for each in opened
        for problem in each.problems
    ]
    simulated = [each.simulated for each in opened]
    print_problems(problems)
    if as_json:
        print_json({**problems_json(problems), "rehearsal": any(simulated), **written})
    else:
        if all(simulated):
            say(REHEARSAL, style="yellow")
        if problems:
            say("Audit FAILED. The files were written, and are marked as failing it.", style="red")
    sys.exit(1 if problems else 0)
