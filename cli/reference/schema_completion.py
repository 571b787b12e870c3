"""`rlvram schema` and `rlvram completion`, for your editor and your shell."""

import json

import click
from click.shell_completion import BashComplete, FishComplete, ZshComplete

_SHELLS = {"bash": BashComplete, "zsh": ZshComplete, "fish": FishComplete}


@click.command()
@click.argument("kind", type=click.Choice(["protocol", "site"]), default="protocol")
@click.option("--json", is_flag=True, expose_value=False, hidden=True)
def schema_command(kind: str) -> None:
    """Print the JSON Schema of protocols, or of site files.

    \b
    Example:
      rlvram schema > protocol.schema.json
    """
    from ...protocols.schema import protocol_schema, schema_of
    from ...slurm.site import Site

    click.echo(json.dumps(protocol_schema() if kind == "protocol" else schema_of(Site), indent=2))


@click.command()
@click.argument("shell", type=click.Choice(list(_SHELLS)))
def completion_command(shell: str) -> None:
    """Print the script that completes commands in your shell.

    \b
    Example:
      eval "$(rlvram completion bash)"
      rlvram completion fish > ~/.config/fish/completions/rlvram.fish
    """
    root = click.get_current_context().find_root().command
    click.echo(_SHELLS[shell](root, {}, "rlvram", "_RLVRAM_COMPLETE").source())
