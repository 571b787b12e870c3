"""Show a campaign's progress on standard error: a bar on a terminal, plain lines elsewhere."""

import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from ..protocols.vocabulary import Label
from .output import console, figure, printable, show_or_hint

if TYPE_CHECKING:
    from ..orchestrator.campaign.status import SearchProgress, Status
    from ..results.report.search.runs import SearchRun


def progress_line(status: "Status") -> str:
    """Say in one line how far a campaign or a search is."""
    reasons = {job.reason for job in status.activity.all_jobs} - {"None"}  # squeue's "no reason"
    why = f" ({', '.join(sorted(reasons))})" if reasons and not status.claims["running"] else ""
    silent = "; Slurm does not answer" if status.activity.error else ""
    if status.summary.answer:
        return _search_line(status) + why + silent
    parts = [f"{count} {name}" for name, count in status.claims.items() if count]
    line = f"claims: {', '.join(parts)}{why if parts else ''}{silent}"
    if (seconds := status.seconds_left) is None:
        return line
    left = f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
    return f"{line}; about {f'{seconds:.0f} s' if seconds < 90 else left} left"


def _search_line(status: "Status") -> str:
    answer, now = status.summary.answer, status.search
    if now and now.run:
        return f"{_run_title(status, now.run)}: {now.doing} ({_clock(now)})"
    if answer and answer.finished:
        return "The search has ended"
    if now:
        return f"The search is preparing its next run ({_clock(now)})"
    if status.at_work:
        return "The search is waiting for its allocation"
    return "The search is unfinished, and is not running"


def _run_title(status: "Status", run: "SearchRun") -> str:
    most = status.summary.answer.max_runs if status.summary.answer else 0
    return f"Run {run.number} of at most {most}, {run.aim}"


def _clock(now: "SearchProgress") -> str:
    from ..results.report.search.names import span

    return f"{span(now.seconds_used)} used, {span(now.seconds_left)} left"


class SearchLog:
    """Turns the looks at a search into lines that stay: each run, phase and new probe, once."""

    def __init__(self, reported: set[tuple[int, int]]) -> None:
        self._reported = reported
        self._said: set[tuple[int, str]] = set()
        self._waiting = ""
        self._is_first_look = True

    def news(self, status: "Status") -> list[str]:
        from ..results.report.search.runs import search_runs

        lines: list[str] = []
        mark = " (simulated)" if status.summary.rehearsal else ""
        now = status.search
        ended = [run for run in search_runs(status.summary) if run.has_ended]
        for run in [*ended, now.run] if now and now.run else ended:
            place = run.slot.claim, run.slot.position
            if place in self._reported:
                continue
            title = _run_title(status, run)
            if run.has_ended:
                self._reported.add(place)
                if self._is_first_look:  # it ended before this wait began
                    lines.append(f"{title}: {run.ending()}{mark}")
                    continue
            told = [title]
            told += [f"  {name}: {measured}" for name, measured in run.probe_lines().items()]
            lines += [line for line in told if self._is_new(run, line)]
            if run.has_ended:
                lines.append(f"  ended: {run.ending()}{mark}")
            elif now and now.doing.is_news and self._is_new(run, now.doing.phase):
                lines.append(f"  {now.doing.phase} ({_clock(now)})")
        waiting = progress_line(status) if status.activity.jobs and not now else ""
        if waiting and waiting != self._waiting and status.claims["queued"]:
            lines.append(waiting)
        self._waiting, self._is_first_look = waiting, False
        return lines

    def _is_new(self, run: "SearchRun", text: str) -> bool:
        count = len(self._said)
        self._said.add((run.number, text))
        return len(self._said) > count


def show_progress(statuses: Iterable["Status"], reported: set[tuple[int, int]]) -> None:
    """Show each status as it comes. `reported` collects the claim and position of ended runs."""
    from rich.progress import BarColumn, Progress, TextColumn
    from rich.table import Column

    one_line = Column(no_wrap=True, overflow="ellipsis", ratio=1)
    on_terminal, last_finished = sys.stderr.isatty(), None
    search_log = SearchLog(reported)
    with Progress(
        BarColumn(10),
        TextColumn("{task.description}", markup=False, table_column=one_line),
        console=console(stderr=True),
        transient=True,
        disable=not on_terminal,
        auto_refresh=False,
        expand=True,
    ) as bar:
        task = bar.add_task("")
        for status in statuses:
            line = progress_line(status)
            if status.summary.answer:
                news, done, total = search_log.news(status), 0.0, 1.0
                if now := status.search:  # a search's bar is the time of its allocation
                    done, total = now.seconds_used, now.seconds_used + now.seconds_left
                    line = f"{_clock(now)}; {now.doing}"
            else:
                news = list(_ended_runs(status, reported))
                done, total = len(reported), len(status.summary.slots)
                line = f"[{done}/{total} runs] {line}"
                if not on_terminal and status.claims["finished"] != last_finished:
                    news.append(line)
                last_finished = status.claims["finished"]
            for text in news:  # through the bar's console, which keeps the bar below them
                bar.console.print(printable(text, bar.console.encoding), soft_wrap=True)
            shown = printable(line, bar.console.encoding)
            bar.update(task, completed=done, total=total, description=shown, refresh=True)


def _ended_runs(status: "Status", reported: set[tuple[int, int]]) -> Iterator[str]:
    for slot in status.summary.slots:
        if slot.seconds is not None and (slot.claim, slot.position) not in reported:
            reported.add((slot.claim, slot.position))
            if slot.state == Label.UNRESOLVED or show_or_hint("each run"):
                peak = f"{figure(slot.peak_mib)} MiB" if slot.peak_mib else slot.reason
                mark = " (simulated)" if status.summary.rehearsal else ""
                run = f"{slot.configuration_id} seed {slot.seed}"
                yield f"{run}: {slot.state}, {peak}{mark}"
