"""Options that `predict` and `suggest` share. Each is named as estimate.prediction takes it."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from ..options import PATH

Function = TypeVar("Function", bound=Callable[..., Any])

# Settings stay text here, so that they are read and refused exactly as a table's cells are.
_SETTINGS = (
    ("--workload", "workload_id", "ID", "gsm8k, math, code_standard or longer_prompt_code."),
    ("--micro-batch", "actor_micro_batch", "N", "Actor micro batch on each GPU."),
    ("--utilization", "vllm_gpu_memory_utilization", "SHARE", "vLLM's gpu_memory_utilization."),
    ("--tensor-parallel", "rollout_tp_size", "N", "vLLM's tensor parallel size."),
    ("--lora-rank", "lora_rank", "N", "Rank of the all-linear adapters."),
    ("--batch-size", "train_batch_size", "N", "Prompts in a step."),
    ("--rollout-n", "rollout_n", "N", "Responses to each prompt."),
    ("--logprob-micro-batch", "rollout_logprob_micro_batch", "N", "For log-probabilities."),
    ("--max-prompt-length", "max_prompt_length", "N", "Cap on prompt tokens."),
    ("--max-response-length", "max_response_length", "N", "Cap on response tokens."),
    ("--max-model-len", "max_model_len", "N", "vLLM's context length."),
    ("--max-num-seqs", "max_num_seqs", "N", "vLLM's concurrent sequences."),
    ("--steps", "total_training_steps", "N", "Training steps."),
    ("--prompt-tokens", "mean_prompt_tokens", "N", "Real mean prompt length."),
    ("--response-tokens", "mean_response_tokens", "N", "Real mean response length."),
    ("--accelerator", "accelerator", "NAME", "The GPU's name as NVML gives it."),
    ("--capacity-mib", "device_capacity_mib", "N", "Memory of one GPU. [default: 40960]"),
    ("--limit-mib", "margin_limit_mib", "N", "Margin limit. [default: 95% of the capacity]"),
)
_SWITCHES = (
    ("offload", "parameter_offload", "Offload the actor's parameters."),
    ("optimizer-offload", "optimizer_offload", "Offload the optimizer's state."),
    ("free-cache-engine", "free_cache_engine", "Let vLLM sleep during training."),
)
_OPTIONS = (
    click.option("--model", metavar="ID_OR_DIR", help="Hub id, folder or config.json."),
    click.option("--gpus", "gpu_count", metavar="N", help="GPUs, all on one node."),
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
    click.option("--verl-version", metavar="V", help="Your verl, if not the measured one."),
    click.option("--vllm-version", metavar="V", help="Your vLLM, if not the measured one."),
)


def estimate_options(function: Function) -> Function:
    for option in reversed(_OPTIONS):
        function = option(function)
    return function


def given_options(options: dict[str, Any]) -> dict[str, Any]:
    both = {"ref_logprob_micro_batch": options["rollout_logprob_micro_batch"], **options}
    return {name: value for name, value in both.items() if value is not None}
