import json
import shlex
import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ...protocols.errors import InputError, Problem
from ..options import PATH, json_option
from ..output import print_json, print_warnings, say
from .estimate_options import estimate_options, given_options
from .predict import print_predictions, remarks

if TYPE_CHECKING:
    from ...estimate.suggest import Option, Suggestion
    from ...protocols.planning.plan import Plan


@click.command()
@estimate_options
@click.option(
    "--seeds", type=click.IntRange(1, 100), default=3, show_default=True, help="Runs of a setting."
)
@click.option("--out", type=PATH, metavar="FILE", help="Write the protocol to a new file.")
@json_option
def command(seeds: int, out: Path | None, as_json: bool, **options: Any) -> None:
    """Rank the settings that fit, and plan the runs that settle doubts.

    Searches offload, micro batch and utilization, except for those that you give.

    \b
    Example:
      rlvram suggest --model Qwen/Qwen2.5-7B-Instruct --gpus 4 --out check.json
      rlvram plan check.json
    """
    from ...estimate.confirmation import confirmation_plan
    from ...estimate.predict import prepare_cases
    from ...estimate.suggest import suggest

    given = given_options(options)
    [base], estimator = prepare_cases(**given)
    suggestion = suggest(base, estimator, fixed=given)
    plan = None
    if cases := [option.case for option in suggestion.to_run]:
        plan = confirmation_plan(cases, seeds, given.get("data"), out or Path("suggested.json"))
        if out:
            _write_new(out, plan.content)
    if not as_json:
        _print_suggestion(suggestion, plan, out)
        return
    print_json(
        {
            "fitting": list(map(_as_json, suggestion.fitting)),
            "doubtful": list(map(_as_json, suggestion.doubtful)),
            "advice": suggestion.advice,
            "protocol": json.loads(plan.content) if plan else None,
            "runs": plan.run_count if plan else 0,
            "max_reserved_gpu_hours": plan.max_reserved_gpu_hours if plan else 0,
        }
    )


def _write_new(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("xb") as file:
            file.write(content)
    except FileExistsError:
        raise InputError(Problem(str(path), "already exists.", "choose a new name.")) from None


def _as_json(option: "Option") -> dict[str, Any]:
    settings = {
        key: value for key, value in option.case.row.settings().items() if value is not None
    }
    return asdict(option.prediction) | {"settings": settings}


def _print_suggestion(suggestion: "Suggestion", plan: "Plan | None", out: Path | None) -> None:
    if suggestion.fitting:
        say(
            "These fit, the likely fastest first (mb: micro batch, util: vLLM's share):",
            style="bold",
        )
        print_predictions([option.prediction for option in suggestion.fitting])
    else:
        say("Nothing is sure to fit.", style="bold")
    for line in suggestion.advice:
        say(textwrap.fill(line, 80, subsequent_indent="  ", break_on_hyphens=False))
    if suggestion.doubtful:
        say(f"\nDoubtful, but worth having: {len(suggestion.doubtful)}.", style="bold")
        say("If these pass, so do the others, which need less:")
        print_predictions([option.prediction for option in suggestion.to_run])
    if plan is None:
        say("There is nothing worth measuring, so there is no protocol.")
        return
    aim = "settle the doubtful settings" if suggestion.doubtful else "confirm the first setting"
    hours = plan.max_reserved_gpu_hours
    say(f"\nRuns to {aim}: {plan.run_count}, in at most {hours:g} GPU-hours.")
    say(f"Next: rlvram plan {shlex.quote(str(out))}" if out else "Add --out FILE for the protocol.")
    print_warnings(remarks([option.prediction for option in suggestion.to_run]))
    print_warnings(
        f"The protocol reads your prompts from {workload.train}."
        for workload in plan.protocol.workloads.values()
    )
