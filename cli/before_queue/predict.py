import re
import sys
import textwrap
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..options import json_option
from ..output import STYLES, figure, print_json, print_table, print_warnings, say
from .estimate_options import estimate_options, given_options

if TYPE_CHECKING:
    from ...estimate.fit.estimator import Prediction

_BAR_WIDTH = 40
_MEANING = {
    "fits": "its upper bound is within the margin",
    "measure": "it is too close to call",
    "no": "it is expected to fail or to pass the margin",
}


@click.command()
@click.argument("arguments", nargs=-1, metavar="[FILE] [KEY=VALUE]...", type=click.Path())
@estimate_options
@click.option("--stages", "show_stages", is_flag=True, help="Show the bars for every row.")
@json_option
def command(arguments: tuple[str, ...], show_stages: bool, as_json: bool, **options: Any) -> None:
    """Say whether a verl run will fit, before it is queued.

    FILE is a table of configurations, a protocol, or your launch script (which is read, never
    run). KEY=VALUE are verl's overrides. Options go before overrides, and overrides before FILE.
    A script, or overrides that name the model, start from verl's defaults; all else starts from
    the measured set-up: gsm8k, micro batch 8, utilization 0.6, no offload, LoRA rank 64.

    \b
    Example:
      rlvram predict --model Qwen/Qwen2.5-7B-Instruct --gpus 4 --offload
      rlvram predict configurations.csv --json
      rlvram predict run_grpo.sh --response-tokens 600 trainer.n_gpus_per_node=4
    """
    from ...estimate.memory.stack import MEASURED_STACK
    from ...estimate.predict import predict

    source, overrides = None, arguments
    if arguments and (
        not re.match(r"[+~]*[\w.@/]+=|~\w+\.", arguments[0]) or _is_file(arguments[0])
    ):
        source, overrides = arguments[0], arguments[1:]
    predictions = predict(source, overrides=overrides, **given_options(options))
    if as_json:
        print_json([asdict(prediction) for prediction in predictions])
        return
    if show_stages or len(predictions) == 1:
        for prediction in predictions:
            _print_stages(prediction)
    else:
        print_predictions(predictions)
        print_warnings(remarks(predictions))
    say(f"Fitted to {MEASURED_STACK}.")


def _is_file(argument: str) -> bool:
    return len(argument) < 255 and Path(argument).is_file()


def print_predictions(predictions: "list[Prediction]") -> None:
    print_table(
        ("configuration", "peak MiB", "upper", "binding stage", "verdict"),
        (
            (
                p.configuration_id,
                figure(p.peak_mib),
                figure(p.upper_mib),
                p.binding_stage,
                p.verdict,
            )
            for p in predictions
        ),
        right=("peak MiB", "upper"),
    )


def remarks(predictions: "list[Prediction]") -> Iterator[str]:
    """Each note once, with the rows that it is about."""
    rows_of: dict[str, list[str]] = {}
    for prediction in predictions:
        for note in prediction.notes:
            rows_of.setdefault(note, []).append(prediction.configuration_id)
    for note, rows in rows_of.items():
        others = f" and {len(rows) - 1} more" if len(rows) > 1 else ""
        about = "" if len(rows) == len(predictions) else f"{rows[0]}{others}: "
        yield textwrap.fill(about + note, 74, subsequent_indent="  ", break_on_hyphens=False)


def _print_stages(prediction: "Prediction") -> None:
    limit = prediction.margin_limit_mib
    scale = _BAR_WIDTH / max(prediction.device_capacity_mib, prediction.upper_mib)
    block = "█" if (sys.stdout.encoding or "").lower().startswith("utf") else "#"
    say(f"{prediction.model_id}, {prediction.configuration_id}", style="bold")
    for name, mib in (*prediction.stages.items(), ("upper bound", prediction.upper_mib)):
        bar = (block * round(mib * scale)).ljust(_BAR_WIDTH)
        mark = round(limit * scale)
        binds = " binds" if name == prediction.binding_stage else ""
        say(f"{name:17} {bar[:mark]}|{bar[mark:]} {mib:7,} MiB{binds}")
    say(f"| marks the margin limit, {limit:,} of {prediction.device_capacity_mib:,} MiB.")
    say(
        f"{prediction.verdict}: {_MEANING[prediction.verdict]} "
        f"(expected: {prediction.predicted_state}).",
        style=STYLES[prediction.verdict],
    )
    print_warnings(remarks([prediction]))
    say()
