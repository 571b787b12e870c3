"""The `rlvram schema` command."""

import json

import click


@click.command()
@click.argument("kind", type=click.Choice(["protocol", "site"]), default="protocol")
@click.option("--json", is_flag=True, expose_value=False, hidden=True)
def schema_command(kind: str) -> None:
    """Print the JSON Schema of protocols, or of site files.

    \b
    Example:
      rlvram schema > protocol.schema.json
    """
    from ..protocols.schema import protocol_schema, schema_of
    from ..slurm.site import Site

    click.echo(json.dumps(protocol_schema() if kind == "protocol" else schema_of(Site), indent=2))
