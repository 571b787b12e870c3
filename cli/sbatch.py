"""The `rlvram sbatch` command."""

from pathlib import Path

import click

from .options import campaign_options, json_option
from .output import print_json, print_warnings


@click.command()
@campaign_options
@json_option
def sbatch_command(
    protocol: str, site_file: Path | None, out: Path | None, rehearse: bool, as_json: bool
) -> None:
    """Print the Slurm array script, with the site's header.

    Submitting it runs the same claims, and writes the same records, as `rlvram run`.

    \b
    Example:
      rlvram sbatch study.yaml --site site.yaml > study.slurm
      sbatch study.slurm
    """
    from ..orchestrator.campaign.sbatch import sbatch_script

    script, notes = sbatch_script(protocol, site_file, out, rehearse)
    if as_json:
        print_json({"script": script})
    else:
        click.echo(script, nl=False)
    print_warnings(notes)
