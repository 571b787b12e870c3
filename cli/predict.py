"""The `rlvram predict` command."""

import re
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..protocols.notes import MeasuredNote
from .options import PATH, json_option, verbose_option
from .output import (
    STYLES,
    can_draw_blocks,
    print_json,
    print_table,
    print_warnings,
    say,
    show_or_hint,
    wrapped,
)

if TYPE_CHECKING:
    from ..estimate.calibration.estimator import Prediction

# Each has a flag, estimate.predict's name for it, a metavar and its help. Values stay text here,
# so that they are read and refused exactly as a table's cells are.
_SETTINGS = (
    ("--workload", "workload_id", "ID", "gsm8k, math, code_standard or longer_prompt_code."),
    ("--micro-batch", "actor_micro_batch", "N", "Actor micro batch on each GPU."),
    ("--utilization", "vllm_gpu_memory_utilization", "SHARE", "vLLM's gpu_memory_utilization."),
    ("--tensor-parallel", "rollout_tp_size", "N", "vLLM's tensor parallel size."),
    ("--lora-rank", "lora_rank", "N", "Rank of the adapters; 0 is full fine-tuning."),
    ("--batch-size", "train_batch_size", "N", "Prompts in a step."),
    ("--rollout-n", "rollout_n", "N", "Responses to each prompt."),
    ("--logprob-micro-batch", "rollout_logprob_micro_batch", "N", "Log-probability micro batch."),
    ("--max-prompt-length", "max_prompt_length", "N", "Cap on prompt tokens."),
    ("--max-response-length", "max_response_length", "N", "Cap on response tokens."),
    ("--max-model-len", "max_model_len", "N", "vLLM's context length."),
    ("--max-num-seqs", "max_num_seqs", "N", "vLLM's concurrent sequences."),
    ("--steps", "total_training_steps", "N", "Training steps."),
    ("--prompt-tokens", "mean_prompt_tokens", "N", "Real mean prompt length."),
    ("--response-tokens", "mean_response_tokens", "N", "Real mean response length."),
    ("--accelerator", "accelerator", "NAME", "The GPU, such as H100 or A100-80GB."),
    ("--capacity-mib", "device_capacity_mib", "N", "Memory of one GPU, if it is not a known one."),
    ("--limit-mib", "margin_limit_mib", "N", "Margin limit. [default: 95% of the capacity]"),
)
_SWITCHES = (
    ("offload", "parameter_offload", "Offload the actor's parameters."),
    ("optimizer-offload", "optimizer_offload", "Offload the optimizer's state."),
    ("free-cache-engine", "free_cache_engine", "Let vLLM sleep during training."),
)
_OPTIONS = (
    click.option("--model", metavar="ID_OR_DIR", help="Hub id, folder or config.json."),
    click.option("--gpus", "gpu_count", metavar="N", help="GPUs, of all nodes together."),
    click.option("--revision", metavar="COMMIT", help="The hub model's revision."),
    click.option(
        "--model-metadata", type=PATH, metavar="FILE", help="Sizes from `rlvram model --json`."
    ),
    *(click.option(flag, name, metavar=kind, help=text) for flag, name, kind, text in _SETTINGS),
    *(
        click.option(f"--{flag}/--no-{flag}", name, default=None, help=text)
        for flag, name, text in _SWITCHES
    ),
    click.option("--data", type=PATH, metavar="PARQUET", help="Count real prompt lengths here."),
    click.option(
        "--calibrate",
        type=PATH,
        multiple=True,
        metavar="DIR",
        help="Learn from your own campaign, or a table from `export`. Repeatable.",
    ),
    click.option("--verl-version", metavar="V", help="Your verl, if not the one measured."),
    click.option("--vllm-version", metavar="V", help="Your vLLM, if not the one measured."),
)
_OVERRIDE = re.compile(r"[+~]*[\w.@/]+=|~\w+\.")
_BAR_WIDTH = 40
_MEANING = {
    "fits": "even the upper bound is within the margin",
    "measure": "only a run can tell whether it fits",
    "no": "it will likely fail, or exceed the margin",
}


def estimate_options(function: Callable[..., Any]) -> Callable[..., Any]:
    for option in reversed(_OPTIONS):
        function = option(function)
    return function


def given_options(options: dict[str, Any]) -> dict[str, Any]:
    """Drop the options that were not given. --logprob-micro-batch sets two columns."""
    both = {"ref_logprob_micro_batch": options["rollout_logprob_micro_batch"], **options}
    return {name: value for name, value in both.items() if value is not None}


@click.command()
@click.argument("arguments", nargs=-1, metavar="[FILE] [KEY=VALUE]...", type=click.Path())
@estimate_options
@click.option("--stages", "show_stages", is_flag=True, help="Draw the memory of each stage.")
@verbose_option
@json_option
def predict_command(
    arguments: tuple[str, ...], show_stages: bool, as_json: bool, **options: Any
) -> None:
    """Say whether a verl run will fit, before it is queued.

    FILE is your launch script (which is read, never run), a verl log, Hydra's output folder, a
    table of configurations or a protocol. KEY=VALUE are verl's overrides. Options win over
    overrides, and overrides over FILE. A script starts from verl's defaults. Options alone start
    from the measured set-up: gsm8k, micro batch 8, utilization 0.6, no offload, LoRA rank 64.

    \b
    Example:
      rlvram predict --model Qwen/Qwen2.5-7B-Instruct --gpus 4 --offload
      rlvram predict configurations.csv --json
      rlvram predict run_grpo.sh --response-tokens 600 trainer.n_gpus_per_node=4
    """
    from ..estimate.calibration.coverage import MEASURED_STACK
    from ..estimate.predict import predict

    source, overrides = None, arguments
    if arguments:
        first = arguments[0]
        if not _OVERRIDE.match(first) or (len(first) < 255 and Path(first).is_file()):
            source, overrides = first, arguments[1:]
    predictions = predict(source, overrides=overrides, **given_options(options))
    if as_json:
        print_json([asdict(prediction) for prediction in predictions])
        return
    if len(predictions) == 1:
        _print_answer(predictions[0])
    else:
        print_predictions(predictions)
    if show_stages or show_or_hint("each stage's memory"):
        for prediction in predictions:
            _print_stages(prediction)
    print_notes(predictions)
    say(f"Calibrated on {MEASURED_STACK}.")


def _print_answer(prediction: "Prediction") -> None:
    verdict, stages = prediction.verdict, prediction.stages
    meaning = f"{_MEANING[verdict]} (expected: {prediction.predicted_state})"
    say(f"{verdict}: {meaning}.", style=STYLES[verdict])
    peak = f"Peak {prediction.peak_mib:,} MiB in {max(stages, key=stages.__getitem__)}"
    limit = f"margin limit {prediction.margin_limit_mib:,}"
    say(f"{peak}, upper bound {prediction.upper_mib:,}; {limit}.")
    stage, excess_mib = prediction.binding_stage, prediction.excess_mib
    if prediction.kv_cache_mib < prediction.kv_needed_mib:
        say(f"In {stage}, the KV cache is {excess_mib:,} MiB too small.")
    elif excess_mib:
        say(f"In {stage} it needs {excess_mib:,} MiB more than the limit.")
    if remedy := prediction.remedy:
        outcome = "fits" if remedy.verdict == "fits" else "should fit, but needs measuring"
        say(f"With this change it {outcome}, at {remedy.peak_mib:,} MiB:")
        for override in remedy.overrides:
            say(f"  {override}")
        for note in remedy.notes:
            say(wrapped(note))
    elif verdict == "no":
        say("No change of settings helps, even on eight times the GPUs. Use larger GPUs.")


def print_predictions(predictions: "list[Prediction]") -> None:
    print_table(
        {
            "configuration": prediction.configuration_id,
            "peak MiB": prediction.peak_mib,
            "upper": prediction.upper_mib,
            "binding stage": prediction.binding_stage,
            "verdict": prediction.verdict,
        }
        for prediction in predictions
    )


def print_notes(predictions: "list[Prediction]") -> None:
    """Print each note once, with the rows that it is about."""
    rows_of: dict[str, list[str]] = {}
    for prediction in predictions:
        for note in prediction.notes:
            rows_of.setdefault(note, []).append(prediction.configuration_id)
    for note, rows in rows_of.items():
        is_detail = len(predictions) > 1 and isinstance(note, MeasuredNote)
        if is_detail and not show_or_hint("measured results"):
            continue
        others = f" and {len(rows) - 1} more" if len(rows) > 1 else ""
        about = "" if len(rows) == len(predictions) else f"{rows[0]}{others}: "
        print_warnings([wrapped(about + note, indent=2, width=74)])


def _print_stages(prediction: "Prediction") -> None:
    limit = prediction.margin_limit_mib
    scale = _BAR_WIDTH / max(prediction.device_capacity_mib, prediction.upper_mib)
    block = "█" if can_draw_blocks() else "#"
    say(f"\n{prediction.model_id}, {prediction.configuration_id}", style="bold")
    for name, mib in (*prediction.stages.items(), ("upper bound", prediction.upper_mib)):
        bar = (block * round(mib * scale)).ljust(_BAR_WIDTH)
        mark = round(limit * scale)
        binds = " binds" if name == prediction.binding_stage else ""
        say(f"{name:17} {bar[:mark]}|{bar[mark:]} {mib:7,} MiB{binds}")
    say(f"| marks the margin limit, {limit:,} of {prediction.device_capacity_mib:,} MiB.")
