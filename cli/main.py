"""The `rlvram` command. Each subcommand's module imports its heavy parts only when it runs."""

import gc
import importlib
import sys
from dataclasses import asdict
from typing import Any, cast

import click

from ..protocols.errors import InputError, Problem
from .options import JSON_REQUESTED
from .output import print_json, print_problems

# By folder: the title in --help, and the commands.
SECTIONS = {
    "before_queue": (
        "Before the queue",
        ("predict", "suggest", "init", "prepare", "freeze", "plan", "doctor"),
    ),
    "running": ("Running", ("run", "sbatch", "claim", "status", "stop", "measure")),
    "results": ("Results", ("audit", "report", "export", "diagnose")),
    "reference": ("Reference", ("model", "benchmark", "score", "schema", "completion")),
}


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for _, names in SECTIONS.values() for name in names]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        for folder, (_, names) in SECTIONS.items():
            if cmd_name in names:
                module = importlib.import_module(f".{folder}.{cmd_name}", __package__)
                return cast(click.Command, module.command)
        return None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in SECTIONS.values():
            commands = {name: self.get_command(ctx, name) for name in names}
            with formatter.section(title):
                formatter.write_dl(
                    [(f"{name:10}", c.get_short_help_str(64)) for name, c in commands.items() if c]
                )

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except InputError as error:
            problems = error.problems
        except click.UsageError as error:
            if not ctx.meta.get(JSON_REQUESTED):
                raise
            problems = [Problem("arguments", error.format_message(), "see --help.")]
        except BrokenPipeError:
            raise  # click ends quietly
        except OSError as error:
            place = str(error.filename or "file system")
            fix = "check the path, its permissions and the free space."
            problems = [Problem(place, f"{error.strerror or error}.", fix)]
        print_problems(problems)
        if ctx.meta.get(JSON_REQUESTED):
            print_json({"ok": False, "problems": [asdict(problem) for problem in problems]})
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


def main() -> None:
    gc.set_threshold(100_000)  # large plans and campaigns are many objects, in no cycles
    rlvram(prog_name="rlvram")
