"""Write the commented protocol that `init` gives a user to start from."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import yaml

from ...estimate.gpus import MEASURED_CAPACITY_MIB, usual_margin_limit_mib
from ...estimate.memory.case import MEASURED_GPU
from ...protocols.errors import InputError, Problem
from ...protocols.kept_secrets import concealed
from ...protocols.planning.plan import MAX_CLAIMS
from ...protocols.vendors import vendor_named
from .budget import CPUS_PER_GPU, HOST_MIB_PER_GPU, resource_cap
from .script_protocol import Resources, script_protocol

_MOST_SCRIPT_ROWS = 10_000  # they are written out, and a YAML protocol holds about so many
# The options that are axes of a script's rows, each with its column and its part of a row's name.
_SCRIPT_AXES = {
    "gpu_counts": ("gpu_count", "gpu"),
    "micro_batches": ("actor_micro_batch", "mb"),
    "utilizations": ("vllm_gpu_memory_utilization", "util"),
}
_TEMPLATE = """\
# Edit, check with `rlvram plan` and `rlvram predict`, and pin with `rlvram freeze`.
# `rlvram schema` describes every key.

# Prose is kept, hashed and shown, and never interpreted.
rationale: Which of these settings fit?

model: {model}
model_revision: {revision}  # a commit; `freeze` fills in the one that `prepare` fetched
trainer: {trainer}  # verl, trl, or {{command: [program, argument]}}

# A grid: each list is an axis. Settings left out take the published value for the workload.
# A CSV path or a list of rows works too.
configurations:
  workload_id: {workloads}
  gpu_count: {gpu_counts}
  actor_micro_batch: {micro_batches}
  vllm_gpu_memory_utilization: {utilizations}
  parameter_offload: false
  lora_rank: 64
  total_training_steps: 1

# paired: a claim runs one seed at two GPU counts, back to back. single: a claim is one run.
design: {design}
evaluation_seeds: {seeds}  # a label needs every one of them
order_seed: 1
subset_seed: 2
acquisition_seed: 3

# A node whose GPUs differ from this takes no claim. `nvidia-smi -L` gives the name.
device: {device}
accelerator: {accelerator}
device_capacity_mib: {capacity_mib}
memory_margin_limit_mib: {limit_mib}  # the highest peak that counts as within_margin

# What each allocation asks Slurm for.
allocation_gpus: {gpus}
cpus_per_task: {cpus}
host_memory_mib: {host_mib}

resource_cap:
  payload_timeout_seconds: {payload_timeout_seconds}  # for each run
  wall_minutes_per_allocation: {wall_minutes_per_allocation}
  max_concurrent_allocations: 3
  maximum_reserved_gpu_hours: {maximum_reserved_gpu_hours}  # plans above it are refused
"""
_SCRIPT_COMMENTS = {
    "script": "A trial runs only its launch. `rlvram plan` lists what is skipped.",
    "configurations": "Only these columns override the script. Add rows to compare settings.",
    "evaluation_seeds": "A label needs every one of them.",
    "device_capacity_mib": "A node whose devices differ from this takes no claim.",
    "allocation_gpus": "What each allocation asks Slurm for.",
    "resource_cap": "A run needs time for the start-up and its steps.",
}


def grid_protocol_text(
    options: Mapping[str, Any], accelerator: str | None, capacity_mib: int | None
) -> str:
    """Write a protocol over a grid. `options` has the model, the trainer and each axis's values."""
    if not capacity_mib:
        if accelerator not in (None, MEASURED_GPU):
            fix = "give it with --accelerator."
            raise InputError(Problem("--capacity-mib", "is missing.", fix))
        accelerator, capacity_mib = MEASURED_GPU, MEASURED_CAPACITY_MIB
    runs_per_claim = 2 if len(options["gpu_counts"]) == 2 else 1
    runs = math.prod(len(options[axis]) for axis in ("workloads", *_SCRIPT_AXES, "seeds"))
    gpus = max(options["gpu_counts"])
    values = {
        **options,
        **resource_cap(runs // runs_per_claim, gpus, runs_per_claim=runs_per_claim),
        "design": "paired" if runs_per_claim == 2 else "single",
        "device": vendor_named(accelerator),
        "accelerator": accelerator,
        "capacity_mib": capacity_mib,
        "limit_mib": usual_margin_limit_mib(capacity_mib),
        "gpus": gpus,
        "cpus": gpus * CPUS_PER_GPU,
        "host_mib": gpus * HOST_MIB_PER_GPU,
    }
    # JSON values are YAML too, and keep any text as text.
    spelled = {key: json.dumps(value, ensure_ascii=False) for key, value in values.items()}
    return _TEMPLATE.format_map(spelled)


def script_protocol_text(
    script: Path,
    folder: Path,
    given: Mapping[str, Any],
    resources: Resources,
    allow: Sequence[str],
) -> str:
    """Write a protocol for a script. `given` has the seeds, and only the options the user gave."""
    if "workloads" in given or given.get("trainer", "verl") != "verl":
        cause = "brings its own data and trainer."
        raise InputError(Problem("--script", cause, "leave out --workload and --trainer."))
    axes = [
        [(*_SCRIPT_AXES[name], v) for v in given[name]] for name in _SCRIPT_AXES if name in given
    ]
    most = min(_MOST_SCRIPT_ROWS, MAX_CLAIMS // len(given["seeds"]))
    if (count := math.prod(map(len, axes))) > most:
        cause = f"would get {count:,} configurations, over the limit of {most:,} with these seeds."
        raise InputError(Problem("--script", cause, "give the options fewer values."))
    rows = [
        {"configuration_id": "-".join(f"{short}{value}" for _, short, value in cell) or "script"}
        | {column: value for column, _, value in cell}
        for cell in product(*axes)
    ]
    resources = replace(resources, gpus=max(given.get("gpu_counts", [0])))
    document = script_protocol(script, folder, resources, rows, given["seeds"], allow)
    model = {"model": given.get("model"), "model_revision": given.get("revision")}
    document |= {key: value for key, value in model.items() if value}
    parts = []
    for key, value in concealed(document, folder).items():
        comment = f"\n# {_SCRIPT_COMMENTS[key]}\n" if key in _SCRIPT_COMMENTS else ""
        parts.append(comment + yaml.safe_dump({key: value}, sort_keys=False, allow_unicode=True))
    return "".join(parts).lstrip()
