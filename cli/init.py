"""The `rlvram init` command."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from ..protocols.counts import counted
from ..protocols.errors import InputError, Problem
from .options import PATH, allow_option, json_option
from .output import print_json, say


class _TrainerChoice(click.Choice[str]):
    """Lists the frameworks only when asked, since importing them would slow `rlvram --help`."""

    def __init__(self) -> None:
        self.case_sensitive = True

    @property
    def choices(self) -> tuple[str, ...]:  # type: ignore[override]
        from ..protocols.trainers import FRAMEWORKS

        return FRAMEWORKS


def _axis(
    flag: str, name: str, kind: "click.ParamType[Any]", default: str, text: str
) -> Callable[..., Any]:
    """Declare an option that takes several values, separated by commas or spaces."""

    def split(ctx: click.Context, option: click.Parameter, given: tuple[str, ...]) -> list[Any]:
        words = [word for value in given or [default] for word in value.replace(",", " ").split()]
        return list(dict.fromkeys(kind.convert(word, option, ctx) for word in words or [""]))

    text = f"{text} [default: {default}]"
    return click.option(flag, name, multiple=True, callback=split, metavar="A,B", help=text)


@click.command()
@click.argument("file", type=PATH, default="study.yaml")
@click.option("--script", type=PATH, metavar="FILE", help="Run your own launch script.")
@allow_option
@click.option("--model", default="Qwen/Qwen2.5-3B-Instruct", show_default=True, metavar="ID_OR_DIR")
@click.option("--revision", metavar="COMMIT", help="The model's revision.")
@click.option("--trainer", type=_TrainerChoice(), default="verl", show_default=True)
@_axis("--gpus", "gpu_counts", click.IntRange(1), "2,4", "GPU counts; two counts run as pairs.")
@_axis("--workload", "workloads", click.STRING, "gsm8k", "Workloads.")
@_axis("--micro-batch", "micro_batches", click.IntRange(1), "8", "Actor micro batches.")
@_axis("--utilization", "utilizations", click.FLOAT, "0.6", "vLLM's gpu_memory_utilization.")
@_axis("--seeds", "seeds", click.IntRange(0), "1,2,3", "Seeds.")
@click.option("--accelerator", metavar="NAME", help="The GPU's name. [default: an A100 40GB]")
@click.option("--capacity-mib", type=click.IntRange(2), metavar="N", help="Memory of one GPU.")
@json_option
def init_command(
    file: Path,
    script: Path | None,
    allow: list[str],
    accelerator: str | None,
    capacity_mib: int | None,
    as_json: bool,
    **grid: Any,
) -> None:
    """Write a commented protocol to start from, and a site file.

    An existing file is never overwritten.

    \b
    Example:
      rlvram init study.yaml --model Qwen/Qwen2.5-3B-Instruct --gpus 2,4 --micro-batch 8,16
      rlvram init study.yaml --script run_grpo.sh --accelerator H100 --micro-batch 8,16
    """
    from ..orchestrator.authoring.script_protocol import Resources
    from ..orchestrator.authoring.starter import grid_protocol_text, script_protocol_text
    from ..protocols.planning.load import plan_from_content
    from ..results.store.files import create_file
    from ..slurm import site

    if file.suffix.lower() not in (".yaml", ".yml"):
        fix = "give a name ending in .yaml."
        raise InputError(Problem(str(file), "would not be read as YAML.", fix))
    if (Path(grid["model"]) / "config.json").is_file():
        grid["model"] = str(Path(grid["model"]).resolve())
    if script:
        source_of = click.get_current_context().get_parameter_source
        given = {name: grid[name] for name in grid if source_of(name) != ParameterSource.DEFAULT}
        given["seeds"] = grid["seeds"]  # the script has its own value for every other option
        resources = Resources(accelerator=accelerator, capacity_mib=capacity_mib)
        content = script_protocol_text(script, file.parent, given, resources, allow).encode()
    elif allow:
        raise InputError(Problem("--allow", "names commands of a script.", "give --script too."))
    else:
        content = grid_protocol_text(grid, accelerator, capacity_mib).encode()
    plan = plan_from_content(content, file.absolute())
    if not create_file(file, content):
        raise InputError(Problem(str(file), "exists.", "give another name."))
    site_file, template = file.with_name("site.yaml"), Path(site.__file__).with_name("sites")
    wrote_site = create_file(site_file, (template / "interpreter.yaml").read_bytes())
    if as_json:
        print_json({"protocol": str(file), "site": str(site_file), "runs": plan.run_count})
        return
    hours = plan.max_reserved_gpu_hours
    say(f"Wrote {file}: {counted(plan.run_count, 'run')}, at most {hours:.4g} GPU-hours.")
    say(f"Wrote {site_file}: fill in your cluster." if wrote_site else f"Kept {site_file}.")
    say(f"Next: rlvram plan {shlex.quote(str(file))}")
