"""A configuration: one row of settings, with the published ones as defaults.

A column is declared once, as a field of `Configuration`. The marks in its annotation say how verl
spells it and what it bears on, and every list of columns or keys is derived from them.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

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
    release_of,
)
from .reading.validation import UserModel
from .workloads import DEFAULT_WORKLOAD, WORKLOADS, canonical_workload

OWN_WORKLOAD = "own"  # the data of a user's own script
FIRST_WITH_V1 = (0, 9)  # the release of verl that brought its V1 trainer


@dataclass(frozen=True)
class Hydra:
    """A key of verl's that takes the setting's value. Predictions read a setting's first key.

    Keys under `actor_rollout_ref` are written without that prefix.
    """

    key: str
    verl_default: object = None  # without it, a script that omits the key gets the field's default


@dataclass(frozen=True)
class Alias:
    """An older or indirect key for the same setting. A protocol may not override it either."""

    key: str


class Role(Enum):
    """What a setting bears on."""

    MEMORY = "decides memory"
    REQUIRED = "decides memory, and every table for verl must have it"
    DESCRIPTION = "only describes its row, or its protocol"


MEMORY, REQUIRED, DESCRIPTION = Role
_Remark = Annotated[Description | None, DESCRIPTION]


class Configuration(UserModel):
    """Settings left out take the published value for the row's workload."""

    model_config = ConfigDict(extra="allow")

    configuration_id: Name
    model_id: Annotated[Line | None, MEMORY, Hydra("model.path")] = None
    workload_id: Annotated[
        Name,
        AfterValidator(canonical_workload),
        REQUIRED,
        Alias("data.train_files"),
        Alias("data.val_files"),
    ] = DEFAULT_WORKLOAD
    gpu_count: Annotated[Count, REQUIRED, Hydra("trainer.n_gpus_per_node", 8)]
    rollout_tp_size: Annotated[
        Count,
        REQUIRED,
        Hydra("rollout.tensor_model_parallel_size", 2),
        Alias("rollout.engine_kwargs.vllm.tensor_parallel_size"),
    ] = 1
    actor_micro_batch: Annotated[
        Count,
        REQUIRED,
        Hydra("actor.ppo_micro_batch_size_per_gpu"),
        Alias("actor.ppo_micro_batch_size"),
    ] = 8
    rollout_logprob_micro_batch: Annotated[
        Count,
        REQUIRED,
        Hydra("rollout.log_prob_micro_batch_size_per_gpu"),
        Alias("rollout.log_prob_micro_batch_size"),
    ]
    ref_logprob_micro_batch: Annotated[
        Count,
        REQUIRED,
        Hydra("ref.log_prob_micro_batch_size_per_gpu"),
        Alias("ref.log_prob_micro_batch_size"),
    ]
    vllm_gpu_memory_utilization: Annotated[
        Number,
        Field(gt=0, le=1),
        REQUIRED,
        Hydra("rollout.gpu_memory_utilization", 0.5),
        Alias("rollout.engine_kwargs.vllm.gpu_memory_utilization"),
    ] = 0.6
    parameter_offload: Annotated[
        Flag, REQUIRED, Hydra("actor.fsdp_config.param_offload", False)
    ] = False
    optimizer_offload: Annotated[
        Flag, REQUIRED, Hydra("actor.fsdp_config.optimizer_offload", False)
    ] = False
    free_cache_engine: Annotated[Flag, REQUIRED, Hydra("rollout.free_cache_engine", True)] = True
    max_prompt_length: Annotated[Count, REQUIRED, Hydra("data.max_prompt_length", 512)]
    max_response_length: Annotated[Count, REQUIRED, Hydra("data.max_response_length", 512)]
    max_model_len: Annotated[
        Count,
        REQUIRED,
        Hydra("rollout.max_model_len"),
        Alias("rollout.engine_kwargs.vllm.max_model_len"),
    ]
    max_num_seqs: Annotated[
        Count,
        REQUIRED,
        Hydra("rollout.max_num_seqs", 256),
        Alias("rollout.engine_kwargs.vllm.max_num_seqs"),
    ]
    rollout_n: Annotated[Count, REQUIRED, Hydra("rollout.n", 1)] = 2
    train_batch_size: Annotated[
        Count, REQUIRED, Hydra("data.train_batch_size", 1024), Hydra("actor.ppo_mini_batch_size")
    ]
    train_max_samples: Annotated[Integer, Hydra("data.train_max_samples")]
    val_max_samples: Annotated[Integer, Hydra("data.val_max_samples")]
    total_training_steps: Annotated[Count, REQUIRED, Hydra("trainer.total_training_steps")] = 1
    lora_rank: Annotated[
        Integer,
        Field(ge=0, le=10**9),
        MEMORY,
        Hydra("model.lora_rank", 0),
        Alias("model.lora.rank"),
    ] = 64
    lora_alpha: Annotated[Count, Hydra("model.lora_alpha")] = 32
    allocator_trace_enabled: Flag = False
    allocator_trace_sync: Flag = False
    save_freq: Annotated[Integer, Hydra("trainer.save_freq")] = -1
    test_freq: Annotated[Integer, Hydra("trainer.test_freq")] = -1
    val_before_train: Annotated[Flag, Hydra("trainer.val_before_train")] = False
    resume_mode: Annotated[Literal["disable", "auto"], AnyCase, Hydra("trainer.resume_mode")] = (
        "disable"
    )
    max_actor_ckpt_to_keep: Annotated[Count, Hydra("trainer.max_actor_ckpt_to_keep")] = 1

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

    # These came after format 1, so a protocol may also set them in verl_overrides.
    strategy: Annotated[Literal["fsdp", "fsdp2"], AnyCase, MEMORY, Hydra("actor.strategy")] = "fsdp"
    use_dynamic_bsz: Annotated[Flag, MEMORY, Hydra("actor.use_dynamic_bsz")] = False
    max_tokens_per_gpu: Annotated[Count, MEMORY, Hydra("actor.ppo_max_token_len_per_gpu")] = 16384
    sequence_parallel_size: Annotated[
        Count,
        MEMORY,
        Hydra("actor.ulysses_sequence_parallel_size"),
        Alias("actor.fsdp_config.ulysses_sequence_parallel_size"),
    ] = 1
    use_fused_kernels: Annotated[Flag, MEMORY, Hydra("model.use_fused_kernels")] = False
    activation_offload: Annotated[Flag, MEMORY, Hydra("model.enable_activation_offload")] = False
    use_kl_loss: Annotated[Flag, MEMORY, Hydra("actor.use_kl_loss", False)] = True
    enforce_eager: Annotated[Flag, MEMORY, Hydra("rollout.enforce_eager")] = False
    layered_summon: Annotated[Flag, MEMORY, Hydra("rollout.layered_summon", False)] = True
    force_response_length: Annotated[Flag, MEMORY, Hydra("rollout.ignore_eos")] = False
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
            **_adaptation(row),
            **row,
        }

    @model_validator(mode="after")
    def _consistent(self) -> "Configuration":
        if (self.adaptation == "full") != (self.lora_rank == 0):
            raise ValueError(
                f"has adaptation {self.adaptation} with lora_rank {self.lora_rank}, but full "
                "means rank 0; leave one of the two out"
            )
        if self.verl_trainer == "v1" and self.uses_legacy_trainer:
            raise ValueError(
                f"has verl_trainer v1, which verl {self.verl_version} lacks; use legacy, or 0.9"
            )
        return self

    @property
    def uses_legacy_trainer(self) -> bool:
        is_older = self.verl_version is not None and release_of(self.verl_version) < FIRST_WITH_V1
        return self.verl_trainer == "legacy" or is_older

    def settings(self) -> dict[str, Any]:
        """Everything but names and descriptions."""
        return self.model_dump(exclude=set(DESCRIPTIONS))


def _adaptation(row: Mapping[str, Any]) -> dict[str, Any]:
    """`adaptation: full` and `lora_rank: 0` each imply the other."""
    if "lora_rank" in row:
        with suppress(ValueError):  # the field's own check reports it
            return {} if parse_integer(row["lora_rank"]) else {"adaptation": "full"}
    return {"lora_rank": 0} if str(row.get("adaptation")).strip().lower() == "full" else {}


def _count(row: Mapping[str, Any], key: str, default: int) -> int:
    try:
        return max(1, parse_integer(row.get(key, default)))
    except ValueError:
        return default  # the field's own check reports it


def settings_with(*roles: Role, of: type[BaseModel] = Configuration) -> tuple[str, ...]:
    """The names of the fields that have one of these roles, in their order."""
    fields = of.model_fields.items()
    return tuple(name for name, field in fields if any(role in field.metadata for role in roles))


MEMORY_SETTINGS = settings_with(MEMORY, REQUIRED)
REQUIRED_SETTINGS = settings_with(REQUIRED)
# Two rows that differ only in these have the same settings.
DESCRIPTIONS = ("configuration_id", *settings_with(DESCRIPTION))
_COLUMNS = tuple(Configuration.model_fields)
LATER_COLUMNS = frozenset(_COLUMNS[_COLUMNS.index("strategy") :])
