"""Show a campaign's progress on standard error: a bar on a terminal, plain lines elsewhere."""

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

from .output import console, duration, figure, say

if TYPE_CHECKING:
    from ..orchestrator.campaign.status import Status


def progress_line(status: "Status") -> str:
    parts = [f"{count} {name}" for name, count in status.claims.items() if count]
    reasons = {job.reason for job in status.activity.all_jobs} - {"None"}  # squeue's word
    if reasons and not status.claims["running"]:
        parts[-1] += f" ({', '.join(sorted(reasons))})"
    line = f"claims: {', '.join(parts)}"
    if status.activity.error:
        return f"{line}; Slurm does not answer"
    return line


def time_left(status: "Status") -> str:
    return "" if status.seconds_left is None else f"; about {duration(status.seconds_left)} left"


def show_progress(statuses: Iterable["Status"], told: set[tuple[int, int]]) -> None:
    """`told` holds the runs already printed, and grows."""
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
            slots = status.summary.slots
            for slot in slots:
                if slot.seconds is not None and (slot.claim, slot.position) not in told:
                    told.add((slot.claim, slot.position))
                    peak = (
                        f"{figure(slot.peak_mib)} MiB" if slot.peak_mib is not None else slot.reason
                    )
                    mark = " (simulated)" if status.summary.rehearsal else ""
                    text = f"{slot.configuration_id} seed {slot.seed}: {slot.state}, {peak}{mark}"
                    say(text, stderr=True)
            line = progress_line(status)
            done = len(told)
            bar.update(
                task,
                completed=done,
                total=len(slots),
                description=line + time_left(status),
                refresh=True,
            )
            if not on_terminal and status.claims["finished"] != last_finished:
                say(f"[{done}/{len(slots)} runs] {line}{time_left(status)}", stderr=True)
            last_finished = status.claims["finished"]
