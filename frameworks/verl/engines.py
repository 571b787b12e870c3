"""How verl's training and rollout engines differ: their keys, and the GPUs that they share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from .keys import ACTOR, ADVANTAGE, COLUMN_KEYS, MODEL, REF, ROLLOUT, USE_V1

STRATEGY, ROLLOUT_NAME = f"{ACTOR}.strategy", f"{ROLLOUT}.name"
SEQUENCE_PARALLEL = "sequence_parallel_size"
# Every column that a key of verl's can carry, with the keys of FSDP.
FSDP_KEYS = COLUMN_KEYS | {"algorithm": [ADVANTAGE], "verl_trainer": [USE_V1]}
_OF_FSDP = (
    *("parameter_offload", "optimizer_offload", "activation_offload", SEQUENCE_PARALLEL),
    *("strategy", "layered_summon", "lora_rank", "lora_alpha", "use_fused_kernels"),
)


@dataclass(frozen=True)
class Engine:
    """A training engine."""

    name: str
    own_keys: Mapping[str, str] = field(default_factory=dict)  # for the columns in _OF_FSDP
    model_parallel: tuple[str, ...] = ()  # sizes that, like the sequence's, divide the GPUs
    reference_parallel: str = ""  # the reference model's own sequence-parallel size
    offloads_itself: str = ""  # with this flag on, the two offload columns do nothing

    def keys(self, column: str) -> list[str]:
        """Empty if the engine has no such setting."""
        if column not in _OF_FSDP:
            return FSDP_KEYS[column]
        return [self.own_keys[column]] if column in self.own_keys else []


def _section(name: str, sequence_parallel: str) -> dict[str, str]:
    return {
        "parameter_offload": f"{ACTOR}.{name}.param_offload",
        "optimizer_offload": f"{ACTOR}.{name}.optimizer_offload",
        SEQUENCE_PARALLEL: f"{ACTOR}.{name}.{sequence_parallel}",
    }


_FSDP_COLUMNS = {column: COLUMN_KEYS[column][0] for column in _OF_FSDP}
_FUSED = {"use_fused_kernels": _FSDP_COLUMNS["use_fused_kernels"]}
_ULYSSES = f"{REF}.ulysses_sequence_parallel_size"
# By the value of actor.strategy.
ENGINES = {
    "fsdp": Engine("FSDP", _FSDP_COLUMNS, reference_parallel=_ULYSSES),
    "fsdp2": Engine("FSDP", _FSDP_COLUMNS, (), _ULYSSES, f"{ACTOR}.fsdp_config.offload_policy"),
    "megatron": Engine(
        "Megatron",
        _section("megatron", "context_parallel_size")
        | {"lora_rank": f"{MODEL}.lora.rank", "lora_alpha": f"{MODEL}.lora.alpha", **_FUSED},
        tuple(f"{ACTOR}.megatron.{kind}_model_parallel_size" for kind in ("tensor", "pipeline")),
    ),
    "veomni": Engine(
        "VeOmni",
        _section("veomni", "ulysses_parallel_size") | _FUSED,
        reference_parallel=f"{REF}.veomni.ulysses_parallel_size",
        offloads_itself=f"{ACTOR}.veomni.enable_fsdp_offload",
    ),
    "torchtitan": Engine(
        "TorchTitan",
        _section("torchtitan", "context_parallel_size"),
        tuple(f"{ACTOR}.torchtitan.{kind}_parallel_size" for kind in ("tensor", "pipeline")),
    ),
}
OTHER_ENGINE = Engine("this training engine")

# By the value of rollout.name: the columns whose keys that engine never reads.
_OF_A_SERVER = (
    *("vllm_gpu_memory_utilization", "rollout_tp_size", "max_num_seqs", "max_model_len"),
    *("free_cache_engine", "enforce_eager", "layered_summon", "force_response_length"),
)
IGNORED_BY_ROLLOUT = {
    "sglang": ("force_response_length",),
    "trtllm": ("force_response_length", "enforce_eager"),
    "hf": _OF_A_SERVER,
}

# Where a script sets one of these keys, it wins over the column's own.
_ENGINE_ARGUMENTS = {
    "vllm": {
        "vllm_gpu_memory_utilization": "gpu_memory_utilization",
        "rollout_tp_size": "tensor_parallel_size",
        "max_model_len": "max_model_len",
        "max_num_seqs": "max_num_seqs",
        "enforce_eager": "enforce_eager",
    },
    "sglang": {
        "vllm_gpu_memory_utilization": "mem_fraction_static",
        "rollout_tp_size": "tp_size",
        "max_num_seqs": "max_running_requests",
        "enforce_eager": "disable_cuda_graph",
    },
    "trtllm": {
        "vllm_gpu_memory_utilization": "kv_cache_config.free_gpu_memory_fraction",
        "rollout_tp_size": "tensor_parallel_size",
        "max_model_len": "max_seq_len",
        "max_num_seqs": "max_batch_size",
    },
}
FSDP_SEQUENCE_PARALLEL = f"{ACTOR}.fsdp_config.ulysses_sequence_parallel_size"
_STRONGER_KEYS = {
    "vllm_gpu_memory_utilization": f"{ROLLOUT}.standalone_gpu_memory_utilization",
    "max_prompt_length": f"{ROLLOUT}.prompt_length",
    "max_response_length": f"{ROLLOUT}.response_length",
    SEQUENCE_PARALLEL: FSDP_SEQUENCE_PARALLEL,
}


def stronger_keys(column: str, rollout: str | None = None) -> list[str]:
    """The other keys of a column, strongest first: with that rollout engine, or with any."""
    arguments = [
        f"{ROLLOUT}.engine_kwargs.{name}.{keys[column]}"
        for name, keys in _ENGINE_ARGUMENTS.items()
        if column in keys and rollout in (None, name)
    ]
    return [*arguments, _STRONGER_KEYS[column]] if column in _STRONGER_KEYS else arguments


class PoolKeys(NamedTuple):
    """Where a role asks for GPUs beside the trainer's, by `nnodes` and `n_gpus_per_node`."""

    sections: tuple[str, ...]  # the first one with a value holds
    switches: tuple[str, ...]  # all of these must be on


POOLS = {
    "rollout": PoolKeys(("rollout", ROLLOUT), ()),
    "reward model": PoolKeys(
        ("reward_model", "reward.reward_model"), ("enable", "enable_resource_pool")
    ),
    "teacher": PoolKeys(("distillation",), ("enabled",)),
}
