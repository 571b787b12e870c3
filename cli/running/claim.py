import sys
from pathlib import Path

import click

from ..options import json_option, out_option, protocol_argument, rehearse_option, site_option
from ..output import print_json, say


@click.command("claim")
@protocol_argument
@click.argument("index", type=int)
@out_option
@site_option
@rehearse_option
@click.option("--protocol-sha256", metavar="HASH", help="Refuse a protocol with another hash.")
@json_option
def command(
    protocol: str,
    index: int,
    out: Path | None,
    site_file: Path | None,
    rehearse: bool,
    protocol_sha256: str | None,
    as_json: bool,
) -> None:
    """Run one claim in this allocation; what an array task calls.

    A claim that is taken already is left alone, with exit code 0.

    \b
    Example:
      rlvram claim host_capacity 0 --rehearse --out rehearsal
    """
    from ...orchestrator.allocation.lifecycle import HARMLESS
    from ...orchestrator.job import run_claim

    def tell(text: str) -> None:
        say(f"{text}{' [simulated]' if rehearse else ''}", stderr=True)

    end = run_claim(protocol, index, out, site_file, rehearse, protocol_sha256, tell)
    if as_json:
        print_json({**end, "rehearsal": rehearse})
    tell(f"claim {index}: {end['reason']}. {end['detail']}".rstrip())
    sys.exit(0 if end["reason"] in HARMLESS else 1)
