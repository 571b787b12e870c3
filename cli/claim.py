"""The `rlvram claim` command."""

import sys
from typing import Any

import click

from .options import campaign_options, json_option
from .output import print_json, say


@click.command()
@campaign_options
@click.argument("index", type=int)
@click.option(
    "--protocol-sha256",
    "expected_sha256",
    metavar="HASH",
    help="Refuse a protocol with another hash.",
)
@json_option
def claim_command(index: int, rehearse: bool, as_json: bool, **options: Any) -> None:
    """Run one claim in this allocation, as an array task does.

    A claim that is taken already is left alone, with exit code 0.

    \b
    Example:
      rlvram claim host_capacity 0 --rehearse --out rehearsal
    """
    from ..orchestrator.allocation.lifecycle import HARMLESS
    from ..orchestrator.job import run_claim

    def tell(text: str) -> None:
        say(f"{text}{' [simulated]' if rehearse else ''}", stderr=True)

    end = run_claim(index=index, rehearse=rehearse, tell=tell, **options)
    if as_json:
        print_json({**end, "rehearsal": rehearse})
    tell(f"claim {index}: {end['reason']}. {end['detail']}".rstrip())
    sys.exit(0 if end["reason"] in HARMLESS else 1)
