"""The `rlvram diagnose` command."""

import sys
from dataclasses import asdict

import click

from .options import json_option
from .output import print_json, say, wrapped


@click.command()
@click.argument("log", type=click.Path(allow_dash=True, readable=False))
@click.option(
    "--exit-code",
    type=int,
    metavar="N",
    help="The run's exit code; a signal as -9 or as 137. [default: unknown]",
)
@json_option
def diagnose_command(log: str, exit_code: int | None, as_json: bool) -> None:
    """Say why a run failed, and which setting to change.

    LOG is a file of any size, plain or gzipped, or - for standard input.
    The command exits with 0 whatever it finds.

    \b
    Example:
      rlvram diagnose slurm-880215.out --exit-code 1
    """
    from ..results.logs.scanner import diagnose_file

    found = diagnose_file(sys.stdin.buffer if log == "-" else log, exit_code)
    if as_json:
        print_json(asdict(found))
        return
    say(f"kind:   {found.kind}", style="bold")
    if found.stage:
        say(f"stage:  {found.stage}")
    say(wrapped(f"advice: {found.advice}", indent=8))
    if found.evidence:
        say("evidence:")
    for line in found.evidence:
        say(f"  {line}")  # whole, so that it can be searched for in the log
