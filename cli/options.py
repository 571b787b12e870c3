"""Arguments and options that several commands share."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click

from .output import start_verbosity

JSON_REQUESTED = "rlvram.json"
PATH = click.Path(path_type=Path)


def _remember_json(ctx: click.Context, _: click.Parameter, requested: bool) -> bool:
    ctx.meta[JSON_REQUESTED] = requested  # so that errors are printed as JSON too
    return requested


def _allowed_commands(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> list[str]:
    from ..protocols.schema import checked_allow

    try:
        return list(dict.fromkeys(map(checked_allow, given)))
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def _minutes(_: click.Context, __: click.Parameter, given: str | None) -> int | None:
    from ..protocols.durations import whole_minutes

    try:
        return None if given is None else whole_minutes(given)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


within_option = click.option(
    "--within",
    "within_minutes",
    callback=_minutes,
    metavar="DURATION",
    help="Time limit, such as 90m. [default: 2h, or what is left of this allocation]",
)
allow_option = click.option(
    "--allow",
    multiple=True,
    callback=_allowed_commands,
    metavar="WORDS",
    help="Also run the script's commands that start with these words. Repeatable.",
)
json_option = click.option(
    "--json",
    "as_json",
    is_flag=True,
    is_eager=True,
    callback=_remember_json,
    help="Print one JSON value and nothing else.",
)
verbose_option = click.option(
    "-v",
    "--verbose",
    is_flag=True,
    expose_value=False,
    callback=start_verbosity,
    help="Print the details too.",
)
executor_option = partial(
    click.option, "--executor", type=click.Choice(["local", "slurm"], case_sensitive=False)
)
protocol_argument = click.argument("protocol", type=click.Path())
campaign_argument = click.argument("folder", metavar="DIR", type=PATH)
site_option = click.option(
    "--site", "site_file", type=PATH, metavar="FILE", help="Site file. [default: $RLVRAM_SITE]"
)
out_option = click.option(
    "--out",
    type=PATH,
    metavar="DIR",
    help="Campaign folder. [default: NAME-HASH, under the site's campaign root]",
)


def campaign_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add PROTOCOL, --site, --out and --rehearse to a command."""
    rehearse_option = click.option(
        "--rehearse", is_flag=True, help="Use simulated GPUs and a stand-in trainer."
    )
    return protocol_argument(site_option(out_option(rehearse_option(command))))
