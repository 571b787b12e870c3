"""Show a campaign's progress on standard error: a bar on a terminal, plain lines elsewhere."""

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

from ..protocols.vocabulary import Label
from .output import console, figure, say, show_or_hint

if TYPE_CHECKING:
    from ..orchestrator.campaign.status import Status


def progress_line(status: "Status") -> str:
    parts = [f"{count} {name}" for name, count in status.claims.items() if count]
    reasons = {job.reason for job in status.activity.all_jobs} - {"None"}  # squeue's "no reason"
    if parts and reasons and not status.claims["running"]:
        parts[-1] += f" ({', '.join(sorted(reasons))})"
    line = f"claims: {', '.join(parts)}"
    if status.activity.error:
        line += "; Slurm does not answer"
    if (seconds := status.seconds_left) is None:
        return line
    left = f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
    return f"{line}; about {f'{seconds:.0f} s' if seconds < 90 else left} left"


def show_progress(statuses: Iterable["Status"], reported: set[tuple[int, int]]) -> None:
    """Show each status as it comes. `reported` collects the claim and position of ended runs."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    columns = BarColumn(14), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
    on_terminal, last_finished = sys.stderr.isatty(), None
    with Progress(
        *columns,
        console=console(stderr=True),
        transient=True,
        disable=not on_terminal,
        auto_refresh=False,
    ) as bar:
        task = bar.add_task("")
        for status in statuses:
            slots, answer = status.summary.slots, status.summary.answer
            total = answer.max_runs if answer else len(slots)
            for slot in slots:
                if slot.seconds is not None and (slot.claim, slot.position) not in reported:
                    reported.add((slot.claim, slot.position))
                    if slot.state == Label.UNRESOLVED or answer or show_or_hint("each run"):
                        peak = f"{figure(slot.peak_mib)} MiB" if slot.peak_mib else slot.reason
                        mark = " (simulated)" if status.summary.rehearsal else ""
                        run = f"{slot.configuration_id} seed {slot.seed}"
                        say(f"{run}: {slot.state}, {peak}{mark}", stderr=True)
            line, done = progress_line(status), len(reported)
            bar.update(task, completed=done, total=total, description=line, refresh=True)
            if not on_terminal and status.claims["finished"] != last_finished:
                say(f"[{done}/{total} runs] {line}", stderr=True)
            last_finished = status.claims["finished"]
