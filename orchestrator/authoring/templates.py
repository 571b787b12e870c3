"""A commented protocol to start from."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from ...protocols.vendors import vendor_named

PAYLOAD_SECONDS = 1500  # as in the published host-capacity protocol
MINUTES_AROUND_RUNS = 5
CPUS_PER_GPU = 16
HOST_MIB_PER_GPU = 96 * 1024
MARGIN = 0.95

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
  payload_timeout_seconds: {payload_seconds}  # for each run
  wall_minutes_per_allocation: {wall_minutes}
  max_concurrent_allocations: 3
  maximum_reserved_gpu_hours: {gpu_hours}  # a plan that could reserve more is refused
"""
_SCRIPT_COMMENTS = {
    "script": "A trial runs only its launch. `rlvram plan` lists what is skipped.",
    "configurations": "Only these columns override the script. Add rows to compare settings.",
    "evaluation_seeds": "A label needs every one of them.",
    "device_capacity_mib": "A node whose devices differ from this takes no claim.",
    "allocation_gpus": "What each allocation asks Slurm for.",
    "resource_cap": "A run needs time for the start-up and its steps.",
}


def script_protocol_text(document: Mapping[str, Any]) -> str:
    """A script's protocol as commented YAML."""
    parts = []
    for key, value in document.items():
        comment = f"\n# {_SCRIPT_COMMENTS[key]}\n" if key in _SCRIPT_COMMENTS else ""
        parts.append(comment + yaml.safe_dump({key: value}, sort_keys=False, allow_unicode=True))
    return "".join(parts).lstrip()


@dataclass(frozen=True)
class Starter:
    """The choices from which `init` writes a protocol."""

    model: str
    revision: str | None
    trainer: str
    workloads: Sequence[str]
    gpu_counts: Sequence[int]
    micro_batches: Sequence[int]
    utilizations: Sequence[float]
    seeds: Sequence[int]
    accelerator: str | None
    capacity_mib: int

    def text(self) -> str:
        runs_per_claim = 2 if len(self.gpu_counts) == 2 else 1
        axes = self.workloads, self.gpu_counts, self.micro_batches, self.utilizations, self.seeds
        claims, gpus = math.prod(map(len, axes)) // runs_per_claim, max(self.gpu_counts)
        wall_minutes = runs_per_claim * PAYLOAD_SECONDS // 60 + MINUTES_AROUND_RUNS
        values = vars(self) | {
            "design": "paired" if runs_per_claim == 2 else "single",
            "device": vendor_named(self.accelerator),
            "limit_mib": int(self.capacity_mib * MARGIN),
            "gpus": gpus,
            "cpus": gpus * CPUS_PER_GPU,
            "host_mib": gpus * HOST_MIB_PER_GPU,
            "payload_seconds": PAYLOAD_SECONDS,
            "wall_minutes": wall_minutes,
            "gpu_hours": math.ceil(claims * gpus * wall_minutes / 60),
        }
        # JSON values are YAML too, and keep any text as text.
        spelled = {key: json.dumps(value, ensure_ascii=False) for key, value in values.items()}
        return _TEMPLATE.format_map(spelled)
