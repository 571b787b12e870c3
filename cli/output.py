"""Print text, tables and JSON. Secrets are hidden, and users' text is never read as markup."""

import json
import re
import sys
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click

from ..protocols.errors import Problem
from ..protocols.vocabulary import Label

if TYPE_CHECKING:
    from rich.console import Console

MAX_PROBLEMS_SHOWN = 50
_SKIPPED_SHOWN = 20
_LONGEST_COMMAND = 160
_LEFT_OUT = "rlvram.left_out"
STYLES = {
    **dict.fromkeys((Label.WITHIN_MARGIN, "fits", "ok"), "green"),
    **dict.fromkeys((Label.ABOVE_MARGIN, "measure", "warning"), "yellow"),
    **dict.fromkeys((Label.MEMORY_FAILURE, "no", "failed"), "red"),
    **dict.fromkeys((Label.UNRESOLVED, "skipped"), "dim"),
}


def start_verbosity(ctx: click.Context, _: click.Parameter, verbose: bool) -> None:
    """Without --verbose, the command ends with one line that names what it left out."""

    def name_left_out() -> None:
        if left_out := ", ".join(dict.fromkeys(ctx.meta[_LEFT_OUT])):
            say(f"--verbose adds {left_out}.", stderr=True)

    if not verbose:
        ctx.meta[_LEFT_OUT] = []
        ctx.call_on_close(name_left_out)


def show_or_hint(detail: str) -> bool:
    """Whether to show a detail, as --verbose asks. If not, the command's last line names it."""
    left_out = click.get_current_context().meta.get(_LEFT_OUT)
    if left_out is not None:
        left_out.append(detail)
    return left_out is None


def hidden(text: str) -> str:
    from ..protocols import secrets  # not at the top: compiling its patterns would slow --help

    return secrets.hidden(text)


def console(stderr: bool = False) -> "Console":
    from rich.console import Console

    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else 80
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=width)


def say(text: str = "", *, stderr: bool = False, style: str | None = None) -> None:
    """Print a line whole, so that paths and commands can be copied."""
    text = printable(text, sys.stderr.encoding if stderr else sys.stdout.encoding)
    click.secho(text, err=stderr, fg=None if style == "bold" else style, bold=style == "bold")


def wrapped(text: str, indent: int = 0, width: int = 80) -> str:
    """Wrap prose into lines, and indent all but the first."""
    return textwrap.fill(
        hidden(text),
        width,
        subsequent_indent=" " * indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def print_json(value: Any, exact: Sequence[str] = ()) -> None:
    """Print JSON with its secrets hidden, except under the keys in `exact`, which rlvram wrote."""
    from ..protocols.secrets import hidden_data

    shown = hidden_data(value)
    for key in exact:
        shown[key] = value[key]
    indent = 2 if sys.stdout.isatty() else None
    print(json.dumps(shown, allow_nan=False, check_circular=False, indent=indent), flush=True)


def print_table(rows: Iterable[Mapping[str, str | float | None]]) -> None:
    """Print rows, keyed by column, to fit the terminal or 80 columns. Figures align right."""
    from rich.table import Table
    from rich.text import Text

    columns: dict[str, list[str]] = {}
    for row in rows:
        for name, cell in row.items():
            text = cell if isinstance(cell, str) else figure(cell)
            columns.setdefault(name, []).append(printable(text, sys.stdout.encoding))
    table = Table(box=None, pad_edge=False, padding=(0, 1), header_style="bold")
    for name, cells in columns.items():
        has_words = any(map(str.isalpha, "".join(cells)))
        table.add_column(name, justify="left" if has_words else "right", overflow="fold")
    for line in zip(*columns.values(), strict=True):
        table.add_row(*(Text(cell, style=STYLES.get(cell, "")) for cell in line))
    console().print(table)


def print_problems(problems: Sequence[Problem]) -> None:
    for problem in problems[:MAX_PROBLEMS_SHOWN]:
        say(f"error: {problem.place}: {problem.cause}", stderr=True, style="red")
        if problem.fix:
            say(f"  fix: {problem.fix}", stderr=True)
    if (left_out := len(problems) - MAX_PROBLEMS_SHOWN) > 0:
        say(f"... and {left_out:,} more; --json lists them all.", stderr=True)


def print_skipped(heading: str, commands: list[str], stderr: bool = False) -> None:
    """List the commands of a script that a trial skips."""
    if not commands:
        return
    is_long = len(commands) > _SKIPPED_SHOWN and not show_or_hint("more skipped commands")
    say(heading, stderr=stderr)
    for command in commands[:_SKIPPED_SHOWN] if is_long else commands:
        say(f"  {' '.join(hidden(command).split())[:_LONGEST_COMMAND]}", stderr=stderr)
    if is_long:
        say(f"  ... and {len(commands) - _SKIPPED_SHOWN:,} more.", stderr=stderr)


def problems_json(problems: Sequence[Problem]) -> dict[str, Any]:
    return {"ok": not problems, "problems": list(map(vars, problems))}


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        say(f"note: {warning}", stderr=True, style="yellow")


def figure(value: float | None) -> str:
    """Format a whole number with thousands separators, or `-` for an unknown one."""
    return "-" if value is None else f"{value:,.0f}"


def can_draw_blocks() -> bool:
    return "utf" in (sys.stdout.encoding or "").lower()


def printable(text: str, encoding: str | None) -> str:
    """Hide secrets, and replace control characters and what the terminal cannot encode."""
    text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", hidden(text))
    return text.encode(encoding or "utf-8", "replace").decode(encoding or "utf-8")
