"""The `rlvram suggest` command."""

import json
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..protocols.errors import InputError, Problem
from .options import PATH, json_option, verbose_option
from .output import print_json, print_warnings, say, show_or_hint, wrapped
from .predict import estimate_options, given_options, print_notes, print_predictions

if TYPE_CHECKING:
    from ..estimate.advice.suggest import Option, Suggestion
    from ..protocols.planning.plan import Plan


_FITTING_SHOWN = 3


@click.command()
@click.argument("script", type=PATH, required=False)
@estimate_options
@click.option(
    "--seeds", type=click.IntRange(1, 100), default=3, show_default=True, help="Runs per setting."
)
@click.option("--out", type=PATH, metavar="FILE", help="Write the protocol to a new file.")
@verbose_option
@json_option
def suggest_command(
    script: Path | None, seeds: int, out: Path | None, as_json: bool, **options: Any
) -> None:
    """Rank the settings that fit, and plan runs for those in doubt.

    Searches offload, micro batch and utilization, except for those that you give. With your
    launch SCRIPT it starts from its settings; with dynamic batches it searches the token budget.
    It finds the GPU as `predict` does, but answers for one, which its first line names.

    \b
    Example:
      rlvram suggest --model Qwen/Qwen2.5-7B-Instruct --gpus 4 --out check.json
      rlvram plan check.json
      rlvram suggest run_grpo.sh --accelerator H100 --out run_check.json
    """
    from ..orchestrator.authoring.suggestion import suggestion_with_plan
    from ..results.store.files import create_file

    path = (out or Path("suggested.json")).absolute()
    suggestion, plan = suggestion_with_plan(script, given_options(options), seeds, path)
    if plan and out and not create_file(out, plan.content):
        raise InputError(Problem(str(out), "already exists.", "choose a new name."))
    if not as_json:
        _print_suggestion(suggestion, plan, out)
        return

    def described(option: "Option") -> dict[str, Any]:
        settings = {k: v for k, v in option.case.row.settings().items() if v is not None}
        return asdict(option.prediction) | {"settings": settings}

    print_json(
        {
            "accelerator": suggestion.accelerator,
            "fitting": list(map(described, suggestion.fitting)),
            "doubtful": list(map(described, suggestion.doubtful)),
            "advice": suggestion.advice,
            "notes": suggestion.notes,
            "protocol": json.loads(plan.content) if plan else None,
            "runs": plan.run_count if plan else 0,
            "max_reserved_gpu_hours": plan.max_reserved_gpu_hours if plan else 0,
        }
    )


def _print_suggestion(suggestion: "Suggestion", plan: "Plan | None", out: Path | None) -> None:
    if fitting := [option.prediction for option in suggestion.fitting]:
        say(f"These fit on the {suggestion.accelerator}, likely fastest first:", style="bold")
        say("(mb: micro batch, util: vLLM's share)")
        detail = f"all {len(fitting)} settings that fit"
        whole = len(fitting) <= _FITTING_SHOWN or show_or_hint(detail)
        print_predictions(fitting if whole else fitting[:_FITTING_SHOWN])
    else:
        say(f"Nothing is sure to fit on the {suggestion.accelerator}.", style="bold")
    for line in suggestion.advice:
        say(wrapped(line, indent=2))
    if suggestion.doubtful:
        say(f"\nSettings that only a run can decide: {len(suggestion.doubtful)}.", style="bold")
        say("If these pass, so do the others, which need less memory:")
        print_predictions([option.prediction for option in suggestion.to_run])
    if plan is None:
        say("There is nothing worth measuring, so there is no protocol.")
        print_warnings(wrapped(note, indent=2, width=74) for note in suggestion.notes)
        return
    aim = "settle the doubtful settings" if suggestion.doubtful else "confirm the first setting"
    hours = plan.max_reserved_gpu_hours
    say(f"\nRuns to {aim}: {plan.run_count}, in at most {hours:g} GPU-hours.")
    say(f"Next: rlvram plan {shlex.quote(str(out))}" if out else "Add --out FILE for the protocol.")
    print_notes([option.prediction for option in suggestion.to_run])
    print_warnings(
        f"The protocol reads your prompts from {workload.train}."
        for workload in plan.protocol.workloads.values()
    )
