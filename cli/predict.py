"""The `rlvram predict` command."""

import re
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..protocols.notes import MeasuredNote
from ..protocols.vocabulary import Label
from .options import PATH, json_option, site_option, verbose_option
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
        metavar="PATH",
        help="Learn from your runs: a folder of measure, fit or run, or a table. Repeatable.",
    ),
    click.option("--verl-version", metavar="V", help="Your verl. [default: found, or the newest]"),
    click.option("--vllm-version", metavar="V", help="Your vLLM, if not the one measured."),
    site_option,
)
_OVERRIDE = re.compile(r"[+~]*[\w.@/]+=|~\w+\.")
_BAR_WIDTH = 40


def estimate_options(function: Callable[..., Any]) -> Callable[..., Any]:
    for option in reversed(_OPTIONS):
        function = option(function)
    return function


def given_options(options: dict[str, Any]) -> dict[str, Any]:
    """The options that were given, for `prepare_cases`. --logprob-micro-batch sets two columns."""
    from ..slurm.site_gpu import site_clues

    both = {"ref_logprob_micro_batch": options["rollout_logprob_micro_batch"], **options}
    both["site_clues"] = site_clues(both.pop("site_file"))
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

    The GPU comes from --accelerator, the #SBATCH lines, the site file, the log or this machine.
    If a script or a log leaves it open, each likely GPU gets an answer. Options or a table alone
    are answered for the A100 40GB.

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
    if len({each.configuration_id for each in predictions}) == 1:
        for prediction in predictions:
            _print_answer(prediction, indent="  " if len(predictions) > 1 else "")
    else:
        _print_rows(predictions)
    if show_stages or show_or_hint("each stage's memory"):
        for prediction in predictions:
            _print_stages(prediction)
    print_notes(predictions)
    say(f"Calibrated on {MEASURED_STACK}.")


def _first_line(prediction: "Prediction") -> str:
    verdict, state, gpu = prediction.verdict, prediction.predicted_state, prediction.accelerator
    if verdict == "fits":
        return f"fits: even the upper bound is within the margin of the {gpu}."
    if state == Label.WITHIN_MARGIN:
        if verdict == "no":
            return f"no: verl will reject these settings, on the {gpu} or any other."
        outlook = "Some settings are in doubt" if prediction.objections else "It probably fits"
        return f"measure: only a run can tell on the {gpu}. {outlook}."
    failure = "runs out of memory" if state == Label.MEMORY_FAILURE else "exceeds the margin"
    stage = prediction.binding_stage
    if verdict == "no":
        failure = f"probably {failure}" if prediction.objections else failure
        return f"no: it {failure} on the {gpu}, in {stage}."
    return f"measure: only a run can tell on the {gpu}. It probably {failure}, in {stage}."


def _print_answer(prediction: "Prediction", indent: str) -> None:
    say(wrapped(_first_line(prediction), indent=2), style=STYLES[prediction.verdict])
    for line in _answer_lines(prediction):
        say(wrapped(indent + line, indent=len(indent)))


def _answer_lines(prediction: "Prediction") -> Iterator[str]:
    stages, stage, excess_mib = prediction.stages, prediction.binding_stage, prediction.excess_mib
    peak = f"Peak {prediction.peak_mib:,} MiB in {max(stages, key=stages.__getitem__)}"
    limit = f"margin limit {prediction.margin_limit_mib:,}"
    yield f"{peak}, upper bound {prediction.upper_mib:,}; {limit}."
    if prediction.kv_cache_mib < prediction.kv_needed_mib:
        yield f"In {stage}, the KV cache is {excess_mib:,} MiB too small."
    elif excess_mib:
        yield f"In {stage} it needs {excess_mib:,} MiB more than the limit."
    if tokens := prediction.fits_up_to_response_tokens:
        condition = "as long as" if prediction.verdict == "fits" else "if"
        yield f"It fits {condition} responses average at most {tokens:,} tokens."
    if remedy := prediction.remedy:
        outcome = "fits" if remedy.verdict == "fits" else "should fit, but needs measuring"
        yield f"With this change it {outcome}, at {remedy.peak_mib:,} MiB:"
        yield from (f"  {override}" for override in remedy.overrides)
        yield from remedy.notes
    elif prediction.predicted_state != Label.WITHIN_MARGIN:
        yield "No change of settings was found to help, even on eight times the GPUs."


def _print_rows(predictions: "list[Prediction]") -> None:
    """Print a table for each GPU."""
    for gpu in dict.fromkeys(each.accelerator for each in predictions):
        rows = [each for each in predictions if each.accelerator == gpu]
        print_predictions(rows, f"configuration on the {gpu}")
    for each in predictions:
        if each.remedy and show_or_hint("each failing row's remedy"):
            say(wrapped(f"Remedy for {each.configuration_id} on the {each.accelerator}:"))
            for override in each.remedy.overrides:
                say(f"  {override}")


def print_predictions(predictions: "list[Prediction]", heading: str = "configuration") -> None:
    print_table(
        {
            heading: prediction.configuration_id,
            "peak MiB": prediction.peak_mib,
            "upper": prediction.upper_mib,
            "binding stage": prediction.binding_stage,
            "verdict": prediction.verdict,
        }
        for prediction in predictions
    )


def print_notes(predictions: "list[Prediction]") -> None:
    """Print each note once, with the rows that it is about, or else with its GPUs."""
    is_by_gpu = len({each.configuration_id for each in predictions}) == 1
    has_repeats = len({each.configuration_id for each in predictions}) < len(predictions)
    subjects_of: dict[str, list[str]] = {}
    for prediction in predictions:
        row, gpu = prediction.configuration_id, prediction.accelerator
        subject = gpu if is_by_gpu else f"{row} on the {gpu}" if has_repeats else row
        for note in dict.fromkeys(prediction.notes):
            subjects_of.setdefault(note, []).append(subject)
    for note, subjects in subjects_of.items():
        is_about_all = len(subjects) == len(predictions)
        if is_by_gpu and not (is_about_all or show_or_hint("notes on single GPUs")):
            continue
        is_detail = len(predictions) > 1 and isinstance(note, MeasuredNote)
        if is_detail and not show_or_hint("measured results"):
            continue
        others = f" and {len(subjects) - 1} more" if len(subjects) > 1 else ""
        about = "" if is_about_all else f"{subjects[0]}{others}: "
        print_warnings([wrapped(about + note, indent=2, width=74)])


def _print_stages(prediction: "Prediction") -> None:
    limit = prediction.margin_limit_mib
    scale = _BAR_WIDTH / max(prediction.device_capacity_mib, prediction.upper_mib)
    block = "█" if can_draw_blocks() else "#"
    names = prediction.model_id, prediction.configuration_id, prediction.accelerator
    say("\n" + wrapped(", ".join(names)), style="bold")
    for name, mib in (*prediction.stages.items(), ("upper bound", prediction.upper_mib)):
        bar = (block * round(mib * scale)).ljust(_BAR_WIDTH)
        mark = round(limit * scale)
        binds = " binds" if name == prediction.binding_stage else ""
        say(f"{name:17} {bar[:mark]}|{bar[mark:]} {mib:7,} MiB{binds}")
    say(f"| marks the margin limit, {limit:,} of {prediction.device_capacity_mib:,} MiB.")
