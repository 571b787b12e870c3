"""Print a search's result, for `fit`, `run`, `status` and `audit`."""

from typing import TYPE_CHECKING

import click

from .output import can_draw_blocks, figure, print_table, say, show_or_hint, wrapped

if TYPE_CHECKING:
    from ..results.audit.summary import Summary
    from ..results.report.search.curves import Curve
    from ..results.report.search.facts import Fact
    from ..results.search.answer import Answer

_NAME_WIDTH, _BAR_WIDTH = 9, 10
_MOST_CANDIDATES = 20


def print_search(summary: "Summary", answer: "Answer", overrides: list[str] | None) -> None:
    from ..results.report.search.sizes import size_curves
    from ..results.report.search.story import tell

    story = tell(summary, answer, overrides)
    say(wrapped(story.headline), style="bold" if answer.configuration_id else "yellow")
    if story.overrides:
        # Not through `say`: what is pasted must not have a value hidden as a secret.
        click.echo(story.pasted)
    _print_facts(story.lead)
    say()
    _print_facts(story.facts)
    curves = [curve for curve in size_curves(summary) if curve.stage]
    marked = [curve for curve in curves if any(size.role for size in curve.sizes)]
    if marked and marked != curves and not show_or_hint("more sizes"):
        curves = marked
    if curves:
        _print_curves(curves, summary.plan.protocol.memory_margin_limit_mib)
    if not answer.used_probes or show_or_hint("each run"):
        _print_candidates(summary)


def _print_facts(facts: list["Fact"]) -> None:
    for fact in facts:
        say(wrapped(f"{fact.heading}: {fact.text}", 2), style="yellow" if fact.is_warning else None)


def _print_candidates(summary: "Summary") -> None:
    """List the candidates that had a whole run, and only count the others."""
    from ..results.report.search.candidates import tried_candidates, untried_counts

    if not (tried := tried_candidates(summary)):
        return
    is_timed = any(each.tokens_per_second for each in tried)
    is_long = len(tried) > _MOST_CANDIDATES and not show_or_hint("more candidates")
    say()
    print_table(
        {
            "candidate": each.configuration_id,
            "standing": each.words,
            "peak MiB": each.peak_mib,
            "room": each.room_mib,
            "runs": len(each.runs),
        }
        | ({"tokens/s": each.tokens_per_second} if is_timed else {})
        for each in (tried[:_MOST_CANDIDATES] if is_long else tried)
    )
    if is_long:
        say(f"... and {len(tried) - _MOST_CANDIDATES:,} more.")
    if counts := untried_counts(summary):
        say(f"The others: {', '.join(f'{n:,} {words}' for words, n in counts.items())}.")


def _print_curves(curves: list["Curve"], limit_mib: float) -> None:
    """Picture each stage's memory and time against its size, a line for each size."""
    from ..results.report.search.names import rate

    heading = f"peak MiB, to {figure(limit_mib)}"
    say(f"\n{'':{_NAME_WIDTH + 2}} {heading:{_BAR_WIDTH + 10}} seconds")
    for curve in curves:
        say(curve.title, style="bold")
        timed = (each for each in curves if each.stage == curve.stage)
        slowest = max((size.seconds or 0 for each in timed for size in each.sizes), default=0)
        for size in curve.sizes:
            memory, time = "" if size.seconds else "not measured", ""
            if size.is_out_of_memory:
                memory = "out of memory"
            elif size.peak_mib is not None:
                edge = "!" if size.peak_mib > limit_mib else "|"
                memory = f"{_bar(size.peak_mib / limit_mib)}{edge} {figure(size.peak_mib):>7}"
            if size.seconds:
                time = f"{_bar(size.seconds / slowest)} {rate(size.seconds):>6}"
            name = size.name
            if len(name) > _NAME_WIDTH:
                say(wrapped(f"  {name}", 2))
                name = ""
            cells = f"{memory:{_BAR_WIDTH + 10}} {time:{_BAR_WIDTH + 7}}"
            remarks = filter(None, (size.role, curve.remark(size)))
            say(f"  {name:{_NAME_WIDTH}} {cells}  {'; '.join(remarks)}".rstrip())


def _bar(share: float) -> str:
    length = min(max(share, 0), 1) * _BAR_WIDTH
    if not can_draw_blocks():
        return ("#" * max(1, round(length))).ljust(_BAR_WIDTH)
    whole, eighths = divmod(max(1, round(8 * length)), 8)
    return ("█" * whole + " ▏▎▍▌▋▊▉"[eighths].strip()).ljust(_BAR_WIDTH)
