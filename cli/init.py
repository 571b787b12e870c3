"""The `rlvram init` command."""

import math
import shlex
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from ..protocols.counts import counted
from ..protocols.errors import InputError, Problem
from .options import PATH, allow_option, json_option
from .output import print_json, say

_A100 = "NVIDIA A100-SXM4-40GB", 40960
_MOST_ROWS = 10_000  # a script's rows are written out, and a YAML protocol holds about so many
# The options that are axes of a script's rows: the column, and its part of a row's name.
_SCRIPT_AXES = {
    "gpu_counts": ("gpu_count", "gpu"),
    "micro_batches": ("actor_micro_batch", "mb"),
    "utilizations": ("vllm_gpu_memory_utilization", "util"),
}


class _TrainerChoice(click.Choice[str]):
    """Reads the registry only when needed: importing it would slow down `rlvram --help`."""

    def __init__(self) -> None:
        self.case_sensitive = True

    @property
    def choices(self) -> tuple[str, ...]:  # type: ignore[override]
        from ..protocols.trainers import FRAMEWORKS

        return FRAMEWORKS


def _axis(
    flag: str, name: str, kind: "click.ParamType[Any]", default: str, text: str
) -> Callable[..., Any]:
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
@_axis("--gpus", "gpu_counts", click.IntRange(1), "2,4", "GPU counts; two make pairs.")
@_axis("--workload", "workloads", click.STRING, "gsm8k", "Workloads.")
@_axis("--micro-batch", "micro_batches", click.IntRange(1), "8", "Actor micro batches.")
@_axis("--utilization", "utilizations", click.FLOAT, "0.6", "vLLM's memory shares.")
@_axis("--seeds", "seeds", click.IntRange(0), "1,2,3", "Seeds.")
@click.option("--accelerator", metavar="NAME", help=f"The GPU's name. [default: {_A100[0]}]")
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
    from ..protocols.planning.load import plan_from_content
    from ..results.store.files import create_file
    from ..slurm import site

    if file.suffix.lower() not in (".yaml", ".yml"):
        fix = "give a name ending in .yaml."
        raise InputError(Problem(str(file), "cannot hold comments.", fix))
    if (Path(grid["model"]) / "config.json").is_file():
        grid["model"] = str(Path(grid["model"]).resolve())
    if script:
        content = _script_text(script, allow, file.parent, accelerator, capacity_mib, grid).encode()
    elif allow:
        raise InputError(Problem("--allow", "names commands of a script.", "give --script too."))
    else:
        content = _grid_text(accelerator, capacity_mib, grid).encode()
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


def _grid_text(accelerator: str | None, capacity_mib: int | None, grid: dict[str, Any]) -> str:
    from ..orchestrator.authoring.templates import Starter

    if accelerator not in (None, _A100[0]) and not capacity_mib:
        raise InputError(Problem("--capacity-mib", "is missing.", "give it with --accelerator."))
    if not capacity_mib:
        accelerator, capacity_mib = _A100
    return Starter(accelerator=accelerator, capacity_mib=capacity_mib, **grid).text()


def _script_text(
    script: Path,
    allow: list[str],
    folder: Path,
    accelerator: str | None,
    capacity_mib: int | None,
    grid: dict[str, Any],
) -> str:
    """No option's default applies, since the script has its own settings."""
    from ..orchestrator.authoring.script_protocol import Resources, script_protocol
    from ..orchestrator.authoring.templates import script_protocol_text
    from ..protocols.kept_secrets import concealed
    from ..protocols.planning.plan import MAX_CLAIMS

    source_of = click.get_current_context().get_parameter_source
    given = {name: grid[name] for name in grid if source_of(name) != ParameterSource.DEFAULT}
    if "workloads" in given or grid["trainer"] != "verl":
        cause = "brings its own data and trainer."
        raise InputError(Problem("--script", cause, "leave out --workload and --trainer."))
    axes = [
        [(*_SCRIPT_AXES[name], v) for v in given[name]] for name in _SCRIPT_AXES if name in given
    ]
    count, most = math.prod(map(len, axes)), min(_MOST_ROWS, MAX_CLAIMS // len(grid["seeds"]))
    if count > most:
        cause = f"would get {count:,} configurations, over the limit of {most:,} with these seeds."
        raise InputError(Problem("--script", cause, "give the options fewer values."))
    rows = [
        {"configuration_id": "-".join(f"{short}{value}" for _, short, value in cell) or "script"}
        | {column: value for column, _, value in cell}
        for cell in product(*axes)
    ]
    gpus = max(given.get("gpu_counts", [0]))
    resources = Resources(accelerator=accelerator, capacity_mib=capacity_mib, gpus=gpus)
    document = script_protocol(script, folder, resources, rows, grid["seeds"], allow=allow)
    model = {"model": given.get("model"), "model_revision": given.get("revision")}
    document |= {key: value for key, value in model.items() if value}
    return script_protocol_text(concealed(document, folder))
