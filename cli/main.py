"""The `rlvram` command. Each subcommand's module imports its heavy parts only when it runs."""

import atexit
import gc
import importlib
import sys
from typing import Any, cast

import click

from ..protocols.errors import InputError, Problem
from .options import JSON_REQUESTED
from .output import hidden, print_json, print_problems, problems_json

# The groups of --help. Each command is NAME_command in the module NAME.py.
GROUPS = {
    "Before the queue": ("predict", "suggest", "init", "prepare", "freeze", "plan", "doctor"),
    "Running": ("fit", "run", "sbatch", "claim", "status", "stop", "measure"),
    "Results": ("audit", "report", "export", "follow-up", "diagnose"),
    "Reference": ("model", "benchmark", "score", "schema", "completion"),
}
COMMANDS = [name for names in GROUPS.values() for name in names]


class Commands(click.Group):
    """Loads a command when it is asked for, and turns bad input into exit code 2."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        name = cmd_name.replace("-", "_")
        module = importlib.import_module(f".{name}", __package__)
        return cast(click.Command, getattr(module, f"{name}_command"))

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in GROUPS.items():
            commands = (self.get_command(ctx, name) for name in names)
            rows = [(f"{c.name:10}", c.get_short_help_str(64)) for c in commands if c]
            with formatter.section(title):
                formatter.write_dl(rows)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except InputError as error:
            problems = error.problems
        except click.UsageError as error:
            message = error.format_message()
            if not ctx.meta.get(JSON_REQUESTED) and hidden(message) == message:
                raise
            problems = [Problem("arguments", message, "see --help.")]
        except BrokenPipeError:
            raise  # click ends quietly
        except OSError as error:
            place = str(error.filename or "file system")
            fix = "check the path, its permissions and the free space."
            problems = [Problem(place, f"{error.strerror or error}.", fix)]
        print_problems(problems)
        if ctx.meta.get(JSON_REQUESTED):
            print_json(problems_json(problems))
        sys.exit(2)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="rlvram", prog_name="rlvram")
def rlvram() -> None:
    """Find out what fits in GPU memory, and prove it with few runs.

    Exit codes: 0 done, 1 a check failed, 2 bad input.

    \b
    Example:
      rlvram predict --model Qwen/Qwen2.5-7B-Instruct --gpus 4
      rlvram run host_capacity --rehearse
    """
    from ..protocols.secrets import remember

    remember(sys.argv[1:])


def main() -> None:
    gc.set_threshold(100_000)  # collect rarely: large plans make many objects, but no cycles
    atexit.register(gc.freeze)  # or Python searches all objects for cycles once more as it ends
    rlvram(prog_name="rlvram")
