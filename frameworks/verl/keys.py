"""verl's Hydra keys: which of them carry each setting, their defaults, and which one wins.

A run's supervisor reads this module for its advice, so it must not import pydantic.
"""

from collections.abc import Mapping
from typing import NamedTuple

from .stage_keys import CRITIC_SECTIONS, STAGE_COLUMNS, V1_TRAINER, stage_keys

MODEL = "actor_rollout_ref.model"
ACTOR = "actor_rollout_ref.actor"
ROLLOUT = "actor_rollout_ref.rollout"
REF = "actor_rollout_ref.ref"
CRITIC = "critic"
FSDP = f"{ACTOR}.fsdp_config"
VLLM = f"{ROLLOUT}.engine_kwargs.vllm"
RAY_INIT = "ray_kwargs.ray_init"
RAY_VARIABLES = f"{RAY_INIT}.runtime_env.env_vars"
STORAGE_UNITS = "transfer_queue.backend.SimpleStorage.num_data_storage_units"
ADVANTAGE = "algorithm.adv_estimator"
MINI_BATCH = f"{ACTOR}.ppo_mini_batch_size"
GPUS_PER_NODE, NODES = "trainer.n_gpus_per_node", "trainer.nnodes"
STRATEGY, ROLLOUT_NAME = f"{ACTOR}.strategy", f"{ROLLOUT}.name"
USE_V1 = "trainer.use_v1"
TOTAL_EPOCHS = 20

MICRO_BATCHES = ("actor_micro_batch", "rollout_logprob_micro_batch", "ref_logprob_micro_batch")
SEQUENCE_PARALLEL = "sequence_parallel_size"


class Setting(NamedTuple):
    """The keys that carry one setting. `winning_key` chooses among them."""

    key: str  # the usual key, with FSDP and vLLM
    default: object = None  # in verl 0.9.1, if it bears on memory; a test compares it with verl's
    also_sets: tuple[str, ...] = ()  # rlvram gives these keys the same value
    aliases: tuple[str, ...] = ()  # a protocol may not override these either
    follower: str = ""  # a key that copies the usual one by default, and that verl really reads
    stronger: str = ""  # a key that wins whenever it is set
    # The rollout engine's own argument, under rollout.engine_kwargs. It wins over all of the above.
    vllm: str = ""
    sglang: str = ""
    trtllm: str = ""

    @property
    def key_for_all_gpus(self) -> str:
        """A micro batch's older key, which counts the sequences of all GPUs together."""
        is_micro_batch = self.key.endswith("micro_batch_size_per_gpu")
        return self.key.removesuffix("_per_gpu") if is_micro_batch else ""

    def engine_key(self, rollout: str) -> str:
        """The key of that rollout engine's own argument, or "" if it has none."""
        argument = getattr(self, rollout) if rollout in _ENGINES_WITH_ARGUMENTS else ""
        return f"{ROLLOUT}.engine_kwargs.{rollout}.{argument}" if argument else ""

    @property
    def overriding_keys(self) -> list[str]:
        """Every key that can win over the usual one, with any rollout engine."""
        keys = [*map(self.engine_key, _ENGINES_WITH_ARGUMENTS), self.stronger, self.follower]
        return list(filter(None, keys))


_ENGINES_WITH_ARGUMENTS = ("vllm", "sglang", "trtllm")

# Every command sets these columns, in this order. Campaigns record their commands.
_FIRST_COLUMNS = {
    "model_id": Setting(f"{MODEL}.path"),
    "lora_rank": Setting(f"{MODEL}.lora_rank", 0, aliases=(f"{MODEL}.lora.rank",)),
    "lora_alpha": Setting(f"{MODEL}.lora_alpha"),
    "gpu_count": Setting(GPUS_PER_NODE, 8),
    "actor_micro_batch": Setting(f"{ACTOR}.ppo_micro_batch_size_per_gpu"),
    "train_batch_size": Setting("data.train_batch_size", 1024, also_sets=(MINI_BATCH,)),
    "parameter_offload": Setting(f"{FSDP}.param_offload", False),
    "optimizer_offload": Setting(f"{FSDP}.optimizer_offload", False),
    "vllm_gpu_memory_utilization": Setting(
        f"{ROLLOUT}.gpu_memory_utilization",
        0.5,
        stronger=f"{ROLLOUT}.standalone_gpu_memory_utilization",
        vllm="gpu_memory_utilization",
        sglang="mem_fraction_static",
        trtllm="kv_cache_config.free_gpu_memory_fraction",
    ),
    "rollout_tp_size": Setting(
        f"{ROLLOUT}.tensor_model_parallel_size",
        2,
        vllm="tensor_parallel_size",
        sglang="tp_size",
        trtllm="tensor_parallel_size",
    ),
    "rollout_n": Setting(f"{ROLLOUT}.n", 1),
    "free_cache_engine": Setting(f"{ROLLOUT}.free_cache_engine", True),
    "max_model_len": Setting(
        f"{ROLLOUT}.max_model_len", vllm="max_model_len", trtllm="max_seq_len"
    ),
    "max_num_seqs": Setting(
        f"{ROLLOUT}.max_num_seqs",
        256,
        vllm="max_num_seqs",
        sglang="max_running_requests",
        trtllm="max_batch_size",
    ),
    "rollout_logprob_micro_batch": Setting(f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu"),
    "ref_logprob_micro_batch": Setting(f"{REF}.log_prob_micro_batch_size_per_gpu"),
    "max_prompt_length": Setting(
        "data.max_prompt_length", 512, follower=f"{ROLLOUT}.prompt_length"
    ),
    "max_response_length": Setting(
        "data.max_response_length", 512, follower=f"{ROLLOUT}.response_length"
    ),
    "train_max_samples": Setting("data.train_max_samples"),
    "val_max_samples": Setting("data.val_max_samples"),
    "total_training_steps": Setting("trainer.total_training_steps"),
    "save_freq": Setting("trainer.save_freq"),
    "test_freq": Setting("trainer.test_freq"),
    "val_before_train": Setting("trainer.val_before_train"),
    "resume_mode": Setting("trainer.resume_mode"),
    "max_actor_ckpt_to_keep": Setting("trainer.max_actor_ckpt_to_keep"),
}
# A command sets one of these only if the row changes it. A protocol may also override their keys.
_LATER_COLUMNS = {
    "strategy": Setting(STRATEGY, "fsdp"),
    "use_dynamic_bsz": Setting(f"{ACTOR}.use_dynamic_bsz", False),
    "max_tokens_per_gpu": Setting(f"{ACTOR}.ppo_max_token_len_per_gpu", 16384),
    SEQUENCE_PARALLEL: Setting(
        f"{ACTOR}.ulysses_sequence_parallel_size",
        1,
        aliases=(f"{FSDP}.ulysses_sequence_parallel_size",),
        follower=f"{FSDP}.ulysses_sequence_parallel_size",
    ),
    "use_fused_kernels": Setting(f"{MODEL}.use_fused_kernels", False),
    "activation_offload": Setting(f"{MODEL}.enable_activation_offload", False),
    "use_kl_loss": Setting(f"{ACTOR}.use_kl_loss", False),
    "enforce_eager": Setting(
        f"{ROLLOUT}.enforce_eager", False, vllm="enforce_eager", sglang="disable_cuda_graph"
    ),
    "layered_summon": Setting(f"{ROLLOUT}.layered_summon", False),
    "force_response_length": Setting(f"{ROLLOUT}.ignore_eos", False),
}
# The fields of `Stack`: settings that decide memory and have no column.
_STACK_FIELDS = {
    "target_modules": Setting(f"{MODEL}.target_modules", "all-linear"),
    "gradient_checkpointing": Setting(f"{MODEL}.enable_gradient_checkpointing", True),
    "remove_padding": Setting(f"{MODEL}.use_remove_padding", True),
    "use_liger": Setting(f"{MODEL}.use_liger", False),
    "merge_adapters": Setting(f"{MODEL}.lora.merge", False),
    "entropy_coeff": Setting(f"{ACTOR}.entropy_coeff", 0),
    "entropy_chunking": Setting(f"{ACTOR}.entropy_from_logits_with_chunking", False),
    "torch_compile": Setting(f"{FSDP}.use_torch_compile", True),
    "offload_policy": Setting(f"{FSDP}.offload_policy", False),
    "reshard_after_forward": Setting(f"{FSDP}.reshard_after_forward", True),
    "fsdp_size": Setting(f"{FSDP}.fsdp_size", -1),
    "model_dtype": Setting(f"{FSDP}.model_dtype", "fp32"),
    "ref_offload": Setting(f"{REF}.fsdp_config.param_offload", False),
    "ref_dtype": Setting(f"{REF}.fsdp_config.model_dtype", "fp32"),
    "balances_batch": Setting("trainer.balance_batch", True),
    "calculates_entropy": Setting(f"{ACTOR}.calculate_entropy", False),
    "multi_stage_wake_up": Setting(f"{ROLLOUT}.multi_stage_wake_up", False),
    "graph_sizes": Setting(f"{ROLLOUT}.cudagraph_capture_sizes"),
    "kl_in_reward": Setting("algorithm.use_kl_in_reward", False),
    "engine": Setting(ROLLOUT_NAME),
    "max_num_batched_tokens": Setting(
        f"{ROLLOUT}.max_num_batched_tokens", 8192, vllm="max_num_batched_tokens"
    ),
    "chunked_prefill": Setting(
        f"{ROLLOUT}.enable_chunked_prefill", True, vllm="enable_chunked_prefill"
    ),
    "load_format": Setting(f"{ROLLOUT}.load_format", "dummy"),
    "bucket_mib": Setting(f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes", 2048),
    "nodes": Setting(NODES, 1),
    "defer_gradient_reduction": Setting(f"{FSDP}.use_no_sync_for_gradient_accumulation", False),
}
_COLUMNS = _FIRST_COLUMNS | _LATER_COLUMNS
SETTINGS = _COLUMNS | _STACK_FIELDS

COLUMN_KEYS = {name: [each.key, *each.also_sets] for name, each in _COLUMNS.items()}
COLUMN_ALIASES = {
    name: list(filter(None, [each.key_for_all_gpus, each.engine_key("vllm"), *each.aliases]))
    for name, each in _COLUMNS.items()
} | {"workload_id": ["data.train_files", "data.val_files"]}
LATER_KEYS = {name: each.key for name, each in _LATER_COLUMNS.items()}
STACK_KEYS = {name: each.key for name, each in _STACK_FIELDS.items()}
# A script's row can also change two columns whose values verl spells differently.
SCRIPT_COLUMN_KEYS = COLUMN_KEYS | {"algorithm": [ADVANTAGE], "verl_trainer": [USE_V1]}
SCRIPT_COLUMN_KEYS |= {c: stage_keys(c, V1_TRAINER, CRITIC_SECTIONS[0]) for c in STAGE_COLUMNS}
VERL_DEFAULTS = {
    **{s.key: str(s.default).lower() for s in SETTINGS.values() if s.default is not None},
    ADVANTAGE: "gae",
    MINI_BATCH: "256",
    f"{ROLLOUT}.dtype": "bfloat16",
    f"{ROLLOUT}.pipeline_model_parallel_size": "1",
}

SEEDS = ("data.seed", f"{ACTOR}.data_loader_seed", f"{FSDP}.seed", f"{REF}.fsdp_config.seed")
ROLLOUT_SEED = f"{ROLLOUT}.seed"
VLLM_SEED = f"{VLLM}.seed"  # for the releases that lack ROLLOUT_SEED

# The settings behind the published measurements, by Hydra key.
FIXED_OVERRIDES: dict[str, bool | int | float | str] = {
    ADVANTAGE: "grpo",
    "algorithm.use_kl_in_reward": False,
    "data.shuffle": False,
    "data.filter_overlong_prompts": True,
    "data.truncation": "error",
    "data.dataloader_num_workers": 0,
    f"{MODEL}.target_modules": "all-linear",
    f"{MODEL}.use_remove_padding": True,
    f"{MODEL}.enable_gradient_checkpointing": True,
    f"{ACTOR}.optim.lr": 3e-6,
    f"{ACTOR}.use_kl_loss": True,
    f"{ACTOR}.kl_loss_coef": 0.001,
    f"{ACTOR}.kl_loss_type": "low_var_kl",
    f"{ACTOR}.entropy_coeff": 0,
    ROLLOUT_NAME: "vllm",
    f"{ROLLOUT}.load_format": "safetensors",
    f"{ROLLOUT}.layered_summon": True,
    f"{REF}.fsdp_config.param_offload": True,
    NODES: 1,
    "trainer.critic_warmup": 0,
    "trainer.total_epochs": TOTAL_EPOCHS,
}

# The columns whose keys depend on the training engine.
_ENGINE_COLUMNS = (
    *("parameter_offload", "optimizer_offload", "activation_offload", SEQUENCE_PARALLEL),
    *("strategy", "layered_summon", "lora_rank", "lora_alpha", "use_fused_kernels"),
)


class Engine(NamedTuple):
    """A training engine, such as FSDP or Megatron."""

    name: str
    own_keys: Mapping[str, str]  # for those of _ENGINE_COLUMNS that it has
    model_parallel: tuple[str, ...] = ()  # the keys of its tensor and pipeline parallel sizes
    reference_parallel: str = ""  # the key of the reference model's sequence parallel size
    offloads_itself: str = ""  # when this key is on, the two offload columns have no effect

    def keys(self, column: str) -> list[str]:
        """The keys that set a column with this engine. Empty if it has no such setting."""
        if column not in _ENGINE_COLUMNS:
            return SCRIPT_COLUMN_KEYS[column]
        return [self.own_keys[column]] if column in self.own_keys else []


def _section_keys(section: str, sequence_parallel: str) -> dict[str, str]:
    return {
        "parameter_offload": f"{ACTOR}.{section}.param_offload",
        "optimizer_offload": f"{ACTOR}.{section}.optimizer_offload",
        SEQUENCE_PARALLEL: f"{ACTOR}.{section}.{sequence_parallel}",
    }


_FUSED = {"use_fused_kernels": LATER_KEYS["use_fused_kernels"]}
_FSDP = Engine(
    "FSDP",
    {column: SETTINGS[column].key for column in _ENGINE_COLUMNS},
    reference_parallel=f"{REF}.ulysses_sequence_parallel_size",
)
# By the value of actor.strategy.
ENGINES = {
    "fsdp": _FSDP,
    "fsdp2": _FSDP._replace(offloads_itself=STACK_KEYS["offload_policy"]),
    "megatron": Engine(
        "Megatron",
        _section_keys("megatron", "context_parallel_size")
        | {"lora_rank": f"{MODEL}.lora.rank", "lora_alpha": f"{MODEL}.lora.alpha", **_FUSED},
        tuple(f"{ACTOR}.megatron.{kind}_model_parallel_size" for kind in ("tensor", "pipeline")),
    ),
    "veomni": Engine(
        "VeOmni",
        _section_keys("veomni", "ulysses_parallel_size") | _FUSED,
        reference_parallel=f"{REF}.veomni.ulysses_parallel_size",
        offloads_itself=f"{ACTOR}.veomni.enable_fsdp_offload",
    ),
    "torchtitan": Engine(
        "TorchTitan",
        _section_keys("torchtitan", "context_parallel_size"),
        tuple(f"{ACTOR}.torchtitan.{kind}_parallel_size" for kind in ("tensor", "pipeline")),
    ),
}
OTHER_ENGINE = Engine("this training engine", {})

# By the value of rollout.name: the columns whose keys that rollout engine never reads.
IGNORED_BY_ROLLOUT = {
    "sglang": ("force_response_length",),
    "trtllm": ("force_response_length", "enforce_eager"),
    "hf": (
        *("vllm_gpu_memory_utilization", "rollout_tp_size", "max_num_seqs", "max_model_len"),
        *("free_cache_engine", "enforce_eager", "layered_summon", "force_response_length"),
    ),
}


class PoolKeys(NamedTuple):
    """Where a role asks for GPUs beside the trainer's, with `nnodes` and `n_gpus_per_node`."""

    sections: tuple[str, ...]  # the first section that has a value wins
    switches: tuple[str, ...]  # the role has its own GPUs only if all of these are on


POOLS = {
    "rollout": PoolKeys(("rollout", ROLLOUT), ()),
    "reward model": PoolKeys(
        ("reward_model", "reward.reward_model"), ("enable", "enable_resource_pool")
    ),
    "teacher": PoolKeys(("distillation",), ("enabled",)),
}


def strategy_of(given: Mapping[str, str]) -> str:
    """The name of the training engine. If no key names it, the sections that are used tell."""
    if STRATEGY in given:
        return given[STRATEGY].lower()
    sections = {key.split(".")[2] for key in given if key.startswith(f"{ACTOR}.")}
    return next((name for name in ENGINES if name in sections), "fsdp")


def winning_key(name: str, given: Mapping[str, str]) -> str:
    """The key from which verl takes a setting, or its usual key if none of its keys is set.

    `name` is a column, a field of `Stack`, or one of verl's keys. `given` has the text of each key
    that is set and not null, in the order in which the keys were last set.
    """
    setting = SETTINGS.get(name) or Setting(name)
    key, follower = setting.key, setting.follower
    if name in _ENGINE_COLUMNS:
        engine_key = ENGINES.get(strategy_of(given), OTHER_ENGINE).own_keys.get(name, key)
        if engine_key != key:
            return engine_key
    rollout = given.get(ROLLOUT_NAME, "vllm").lower()
    for stronger in (setting.engine_key(rollout), setting.stronger):
        if stronger and stronger in given:
            return stronger
    if follower and follower in given and given[follower] != given.get(key):
        # verl copies a sequence parallel size above 1 over the follower's own value.
        if name == SEQUENCE_PARALLEL and given.get(key, "1") != "1":
            return key
        # Older releases do not cut prompts to the rollout's length, so the larger limit counts.
        limits = given.get(key, str(setting.default)), given[follower]
        if name == "max_prompt_length" and all(map(str.isdecimal, limits)):
            return key if int(limits[0]) > int(limits[1]) else follower
        return follower
    if (older := setting.key_for_all_gpus) and older in given:
        # verl refuses the two together, so the later one is taken to replace the earlier one.
        return [each for each in given if each in (key, older)][-1] if key in given else older
    return key
