"""The `rlvram diagnose` command."""

import shlex
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from .options import json_option
from .output import print_json, say, wrapped

if TYPE_CHECKING:
    from ..results.logs.log_rule import Situation
    from ..results.logs.rereading import RereadableLog

_NO_RESUME: dict[str, Any] = {
    "overrides": None,
    "overrides_cover": None,
    "proof_command": None,
    "notes": [],
}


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

    For a verl run that ran out of GPU memory, it gives overrides to resume with.
    LOG is a file of any size, plain or gzipped, or - for standard input.
    The command exits with 0 whatever it finds.

    \b
    Example:
      rlvram diagnose slurm-880215.out --exit-code 1
    """
    from ..protocols.vocabulary import Reason
    from ..results.logs.rereading import RereadableLog
    from ..results.logs.scanner import scan

    with RereadableLog(sys.stdin.buffer if log == "-" else log) as source:
        # An empty log does not show that a run went well, but an exit code may say how it failed.
        scanner = scan(source.read(may_be_empty=bool(exit_code)))
        found, resume = scanner.diagnosis(exit_code), _NO_RESUME
        if found.kind == Reason.GPU_MEMORY:
            resume = _resume(found.code, scanner.situation(found, exit_code), source)
    if as_json:
        print_json(asdict(found) | resume)
        return
    say(f"kind:   {found.kind}", style="bold")
    if found.stage:
        say(f"stage:  {found.stage}")
    say(wrapped(f"advice: {found.advice}", indent=8))
    if resume["overrides"]:
        is_whole = resume["overrides_cover"] == "every_stage"
        say(f"overrides {'to resume with' if is_whole else 'for this error'}:", style="bold")
        say(f"  {shlex.join(resume['overrides'])}")
        say("to prove them:")
        say(f"  {resume['proof_command']}")
    for note in resume["notes"]:
        say(wrapped(f"note:   {note}", indent=8))
    if found.evidence:
        say("evidence:")
    for line in found.evidence:
        say(f"  {line}")  # whole, so that it can be searched for in the log


def _resume(code: str, situation: "Situation", source: "RereadableLog") -> dict[str, Any]:
    try:
        from ..estimate.advice.resume import resume_after

        return asdict(resume_after(code, situation, source.read_again()))
    except Exception as error:  # a log can hold anything, and its diagnosis stands without this
        note = f"No overrides: they could not be worked out ({type(error).__name__}: {error})."
        return _NO_RESUME | {"notes": [note]}
