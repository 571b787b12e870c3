"""A configuration: one row of settings, with the published ones as defaults."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, ConfigDict, Field, model_validator

from .reading.field_types import (
    AnyCase,
    Count,
    Description,
    Flag,
    Integer,
    Line,
    Name,
    Number,
    Positive,
    parse_integer,
)
from .reading.validation import UserModel
from .workloads import DEFAULT_WORKLOAD, WORKLOADS, canonical_workload

# The settings that decide memory, in the columns that every measured table has.
MEMORY_SETTINGS = (
    "workload_id",
    "gpu_count",
    "rollout_tp_size",
    "actor_micro_batch",
    "rollout_logprob_micro_batch",
    "ref_logprob_micro_batch",
    "vllm_gpu_memory_utilization",
    "parameter_offload",
    "optimizer_offload",
    "free_cache_engine",
    "max_prompt_length",
    "max_response_length",
    "max_model_len",
    "max_num_seqs",
    "rollout_n",
    "train_batch_size",
    "total_training_steps",
)

# Columns that name or describe a row. Two rows that differ only here have the same settings.
DESCRIPTIONS = (
    "configuration_id",
    "case_id",
    "study",
    "model_family",
    "model_name",
    "workload_name",
    "legacy_dataset_id",
    "configuration_level",
    "condition",
    "peak_measurement",
)


class Configuration(UserModel):
    """Settings left out take the published value for the row's workload."""

    model_config = ConfigDict(extra="allow")

    configuration_id: Name
    model_id: Line | None = None
    workload_id: Annotated[Name, AfterValidator(canonical_workload)] = DEFAULT_WORKLOAD
    gpu_count: Count
    rollout_tp_size: Count = 1
    actor_micro_batch: Count = 8
    rollout_logprob_micro_batch: Count
    ref_logprob_micro_batch: Count
    vllm_gpu_memory_utilization: Annotated[Number, Field(gt=0, le=1)] = 0.6
    parameter_offload: Flag = False
    optimizer_offload: Flag = False
    free_cache_engine: Flag = True
    max_prompt_length: Count
    max_response_length: Count
    max_model_len: Count
    max_num_seqs: Count
    rollout_n: Count = 2
    train_batch_size: Count
    train_max_samples: Integer
    val_max_samples: Integer
    total_training_steps: Count = 1
    lora_rank: Count = 64
    lora_alpha: Count = 32
    allocator_trace_enabled: Flag = False
    allocator_trace_sync: Flag = False
    save_freq: Integer = -1
    test_freq: Integer = -1
    val_before_train: Flag = False
    resume_mode: Annotated[Literal["disable", "auto"], AnyCase] = "disable"
    max_actor_ckpt_to_keep: Count = 1

    # Real lengths, where known. They inform predictions and never change a run.
    mean_prompt_tokens: Positive | None = None
    longest_prompt_tokens: Positive | None = None
    mean_response_tokens: Positive | None = None

    # The device. In a campaign, the protocol's values replace these.
    accelerator: Line | None = None
    device_capacity_mib: Count | None = None
    margin_limit_mib: Count | None = None
    gpu_monitor_interval_ms: Count | None = None

    algorithm: Annotated[Literal["grpo"], AnyCase] = "grpo"
    adaptation: Annotated[Literal["lora"], AnyCase] = "lora"
    case_id: Description | None = None
    study: Description | None = None
    model_family: Description | None = None
    model_name: Description | None = None
    workload_name: Description | None = None
    legacy_dataset_id: Description | None = None
    configuration_level: Description | None = None
    condition: Description | None = None
    peak_measurement: Description | None = None

    @model_validator(mode="before")
    @classmethod
    def _workload_defaults(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        row = cls._plain_keys(given)  # type: ignore[operator]
        workload_id = canonical_workload(str(row.get("workload_id", "")).strip())
        shape = WORKLOADS.get(workload_id, WORKLOADS[DEFAULT_WORKLOAD])
        prompt = _count(row, "max_prompt_length", shape.max_prompt_length)
        response = _count(row, "max_response_length", shape.max_response_length)
        batch = _count(row, "train_batch_size", shape.train_batch_size)
        return {
            "rollout_logprob_micro_batch": shape.logprob_micro_batch,
            "ref_logprob_micro_batch": shape.logprob_micro_batch,
            "max_prompt_length": prompt,
            "max_response_length": response,
            "max_model_len": prompt + response,
            "max_num_seqs": shape.max_num_seqs,
            "train_batch_size": batch,
            "train_max_samples": batch * _count(row, "total_training_steps", 1),
            "val_max_samples": batch,
            **row,
        }

    def settings(self) -> dict[str, Any]:
        """Everything but names and descriptions."""
        return self.model_dump(exclude=set(DESCRIPTIONS))


def _count(row: Mapping[str, Any], key: str, default: int) -> int:
    try:
        return max(1, parse_integer(row.get(key, default)))
    except ValueError:
        return default  # the field's own check reports it
