"""Printing. Users' text is never markup, and logs and pipes get plain lines."""

import json
import re
import sys
import textwrap
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import click

from ..protocols.errors import Problem

if TYPE_CHECKING:
    from rich.console import Console

MAX_PROBLEMS_SHOWN = 50
STYLES = {
    **dict.fromkeys(("within_margin", "fits", "ok"), "green"),
    **dict.fromkeys(("above_margin", "measure", "warning"), "yellow"),
    **dict.fromkeys(("memory_failure", "no", "failed"), "red"),
    **dict.fromkeys(("unresolved", "skipped"), "dim"),
}


def console(stderr: bool = False) -> "Console":
    from rich.console import Console

    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else 80
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=width)


def say(
    text: str = "", *, stderr: bool = False, style: str | None = None, wrap: bool = False
) -> None:
    """Print a line whole, so that paths and commands can be copied, or `wrap` it as prose."""
    if wrap:
        indent = " " * (len(text) - len(text.lstrip(" ")))
        text = textwrap.fill(
            text, 80, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
        )
    text = _printable(text, sys.stderr.encoding if stderr else sys.stdout.encoding)
    click.secho(text, err=stderr, fg=None if style == "bold" else style, bold=style == "bold")


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, allow_nan=False, indent=2 if sys.stdout.isatty() else None))


def print_table(
    columns: Sequence[str], rows: Iterable[Sequence[str]], right: Collection[str] = ()
) -> None:
    """Print a table that fits the terminal, or 80 columns. `right` names numeric columns."""
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, padding=(0, 1), header_style="bold")
    for name in columns:
        table.add_column(name, justify="right" if name in right else "left", overflow="fold")
    for row in rows:
        cells = (_printable(cell, sys.stdout.encoding) for cell in row)
        table.add_row(*(Text(cell, style=STYLES.get(cell, "")) for cell in cells))
    console().print(table)


def print_problems(problems: Sequence[Problem]) -> None:
    for problem in problems[:MAX_PROBLEMS_SHOWN]:
        say(f"error: {problem.place}: {problem.cause}", stderr=True, style="red")
        if problem.fix:
            say(f"  fix: {problem.fix}", stderr=True)
    if (hidden := len(problems) - MAX_PROBLEMS_SHOWN) > 0:
        say(f"... and {hidden:,} more; --json lists them all.", stderr=True)


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        say(f"note: {warning}", stderr=True, style="yellow")


def figure(value: float | None, decimals: int = 0) -> str:
    return "-" if value is None else f"{value:,.{decimals}f}"


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def _printable(text: str, encoding: str | None) -> str:
    text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", text)
    return text.encode(encoding or "utf-8", "replace").decode(encoding or "utf-8")
