"""A configuration: one row of settings, with the published ones as defaults.

Each column is a field of `Configuration`, and the lists of columns are derived from the marks in
its annotation. Its key in verl is a row in frameworks/verl/keys.py.
"""

from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, create_model, model_validator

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
    Version,
    parse_integer,
)
from .reading.validation import UserModel
from .workloads import DEFAULT_WORKLOAD, WORKLOADS, canonical_workload

OWN_WORKLOAD = "own"  # the data of a user's own script


class Purpose(Enum):
    """What a setting is for. A field has one of these in its annotation, or none."""

    MEMORY = "decides memory"
    REQUIRED = "decides memory, and every table for verl must have it"
    DESCRIPTION = "only describes its row, or its protocol"


MEMORY, REQUIRED, DESCRIPTION = Purpose
_Remark = Annotated[Description | None, DESCRIPTION]


class _Columns(UserModel):
    # Looking for the fields' docstrings would slow the start of every command, and they have none.
    model_config = ConfigDict(extra="allow", use_attribute_docstrings=False)

    def settings(self) -> dict[str, Any]:
        """The row's columns, without those that only name or describe it."""
        return self.model_dump(exclude=set(DESCRIPTIONS))


class Configuration(_Columns):
    """One set of training settings. Those left out take the published values for the workload."""

    configuration_id: Name
    model_id: Annotated[Line | None, MEMORY] = None
    workload_id: Annotated[Name, AfterValidator(canonical_workload), REQUIRED] = DEFAULT_WORKLOAD
    gpu_count: Annotated[Count, REQUIRED]
    rollout_tp_size: Annotated[Count, REQUIRED] = 1
    actor_micro_batch: Annotated[Count, REQUIRED] = 8
    rollout_logprob_micro_batch: Annotated[Count, REQUIRED]
    ref_logprob_micro_batch: Annotated[Count, REQUIRED]
    vllm_gpu_memory_utilization: Annotated[Number, Field(gt=0, le=1), REQUIRED] = 0.6
    parameter_offload: Annotated[Flag, REQUIRED] = False
    optimizer_offload: Annotated[Flag, REQUIRED] = False
    free_cache_engine: Annotated[Flag, REQUIRED] = True
    max_prompt_length: Annotated[Count, REQUIRED]
    max_response_length: Annotated[Count, REQUIRED]
    max_model_len: Annotated[Count, REQUIRED]
    max_num_seqs: Annotated[Count, REQUIRED]
    rollout_n: Annotated[Count, REQUIRED] = 2
    train_batch_size: Annotated[Count, REQUIRED]
    train_max_samples: Integer
    val_max_samples: Integer
    total_training_steps: Annotated[Count, REQUIRED] = 1
    lora_rank: Annotated[Integer, Field(ge=0, le=10**9), MEMORY] = 64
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

    algorithm: Annotated[Literal["grpo", "ppo"], AnyCase, MEMORY] = "grpo"
    adaptation: Annotated[Literal["lora", "full"], AnyCase] = "lora"  # full is lora_rank 0
    case_id: _Remark = None
    study: _Remark = None
    model_family: _Remark = None
    model_name: _Remark = None
    workload_name: _Remark = None
    legacy_dataset_id: _Remark = None
    configuration_level: _Remark = None
    condition: _Remark = None
    peak_measurement: _Remark = None

    # Protocols of format 1 could set these only in verl_overrides, so that is still allowed.
    strategy: Annotated[Literal["fsdp", "fsdp2"], AnyCase, MEMORY] = "fsdp"
    use_dynamic_bsz: Annotated[Flag, MEMORY] = False
    max_tokens_per_gpu: Annotated[Count, MEMORY] = 16384
    sequence_parallel_size: Annotated[Count, MEMORY] = 1
    use_fused_kernels: Annotated[Flag, MEMORY] = False
    activation_offload: Annotated[Flag, MEMORY] = False
    use_kl_loss: Annotated[Flag, MEMORY] = True
    enforce_eager: Annotated[Flag, MEMORY] = False
    layered_summon: Annotated[Flag, MEMORY] = True
    force_response_length: Annotated[Flag, MEMORY] = False
    verl_version: Version | None = None
    vllm_version: Version | None = None
    verl_trainer: Annotated[Literal["v1", "legacy"] | None, AnyCase, MEMORY] = None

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
        implied: dict[str, Any] = {}  # `adaptation: full` and `lora_rank: 0` each imply the other
        if "lora_rank" in row:
            with suppress(ValueError):  # the field's validator reports a bad value
                implied = {} if parse_integer(row["lora_rank"]) else {"adaptation": "full"}
        elif str(row.get("adaptation")).strip().lower() == "full":
            implied = {"lora_rank": 0}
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
            **implied,
            **row,
        }

    @model_validator(mode="after")
    def _consistent(self) -> "Configuration":
        if (self.adaptation == "full") != (self.lora_rank == 0):
            raise ValueError(
                f"has adaptation {self.adaptation} with lora_rank {self.lora_rank}, but full "
                "means rank 0; leave one of the two out"
            )
        return self


if TYPE_CHECKING:

    class _OptionalColumns(_Columns):
        def __getattr__(self, column: str) -> Any | None: ...

else:  # the same columns in the same order, since seals and records hold the dumps of rows
    _OptionalColumns = create_model(
        "_OptionalColumns",
        __base__=_Columns,
        **dict.fromkeys(Configuration.model_fields, (Any, None)),
    )


class ScriptChanges(_OptionalColumns):
    """A row of a protocol with a `script`. A column that is None keeps the script's own value."""

    # These always have a value.
    configuration_id: str
    workload_id: str
    gpu_count: int
    total_training_steps: int
    save_freq: int
    allocator_trace_sync: bool


Row = Configuration | ScriptChanges  # one of a plan's rows


def complete(row: Row) -> Configuration:
    """The row as a `Configuration`, for code that never sees a protocol with a `script`."""
    if not isinstance(row, Configuration):
        raise TypeError(f"{row.configuration_id} holds only the changes to a script")
    return row


def _count(row: Mapping[str, Any], key: str, default: int) -> int:
    try:
        return max(1, parse_integer(row.get(key, default)))
    except ValueError:
        return default  # the field's validator reports a bad value


def settings_with(*purposes: Purpose, of: type[BaseModel] = Configuration) -> tuple[str, ...]:
    """The names of the fields that have one of these purposes, in their order."""
    fields = of.model_fields.items()
    return tuple(name for name, field in fields if any(p in field.metadata for p in purposes))


MEMORY_SETTINGS = settings_with(MEMORY, REQUIRED)
REQUIRED_SETTINGS = settings_with(REQUIRED)
# Two rows that differ only in these have the same settings.
DESCRIPTIONS = ("configuration_id", *settings_with(DESCRIPTION))
_COLUMNS = tuple(Configuration.model_fields)
LATER_COLUMNS = frozenset(_COLUMNS[_COLUMNS.index("strategy") :])
