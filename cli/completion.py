"""The `rlvram completion` command."""

import click
from click.shell_completion import BashComplete, FishComplete, ZshComplete

_SHELLS = {"bash": BashComplete, "zsh": ZshComplete, "fish": FishComplete}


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
