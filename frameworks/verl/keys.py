"""verl's Hydra keys and defaults: those that the settings declare, and those that rlvram fixes."""

from pydantic import BaseModel

from ...protocols.configuration import LATER_COLUMNS, Alias, Configuration, Hydra
from .stack import Stack

MODEL = "actor_rollout_ref.model"
ACTOR = "actor_rollout_ref.actor"
ROLLOUT = "actor_rollout_ref.rollout"
REF = "actor_rollout_ref.ref"
CRITIC = "critic"
VLLM = f"{ROLLOUT}.engine_kwargs.vllm"
RAY_INIT = "ray_kwargs.ray_init"
RAY_VARIABLES = f"{RAY_INIT}.runtime_env.env_vars"
STORAGE_UNITS = "transfer_queue.backend.SimpleStorage.num_data_storage_units"
ADVANTAGE = "algorithm.adv_estimator"
USE_V1 = "trainer.use_v1"
TOTAL_EPOCHS = 20

# Commands, which campaigns record, start with these columns. The others follow as declared.
_COMMAND_ORDER = """
    model_id lora_rank lora_alpha gpu_count actor_micro_batch train_batch_size parameter_offload
    optimizer_offload vllm_gpu_memory_utilization rollout_tp_size rollout_n free_cache_engine
    max_model_len max_num_seqs rollout_logprob_micro_batch ref_logprob_micro_batch
"""
_COLUMNS = dict.fromkeys([*_COMMAND_ORDER.split(), *Configuration.model_fields])


def _full(key: str) -> str:
    nested = key.startswith(("model.", "actor.", "rollout.", "ref."))
    return f"actor_rollout_ref.{key}" if nested else key


def _keys(model: type[BaseModel], name: str, kind: type[Hydra | Alias]) -> list[str]:
    return [_full(mark.key) for mark in model.model_fields[name].metadata if isinstance(mark, kind)]


COLUMN_KEYS = {name: keys for name in _COLUMNS if (keys := _keys(Configuration, name, Hydra))}
COLUMN_ALIASES = {name: _keys(Configuration, name, Alias) for name in _COLUMNS}
# A protocol of format 1 could set the later columns only by their keys, and still may.
LATER_KEYS = {name: keys[0] for name, keys in COLUMN_KEYS.items() if name in LATER_COLUMNS}
STACK_KEYS = {name: key for name in Stack.model_fields for key in _keys(Stack, name, Hydra)}

# Of verl 0.9.1's ppo_trainer config, where they bear on memory; a test compares them with it.
_DEFAULTS: dict[str, object] = {
    **{key: Stack.model_fields[name].default for name, key in STACK_KEYS.items()},
    **{key: Configuration.model_fields[name].default for name, key in LATER_KEYS.items()},
    **{
        _full(mark.key): mark.verl_default
        for field in (*Configuration.model_fields.values(), *Stack.model_fields.values())
        for mark in field.metadata
        if isinstance(mark, Hydra) and mark.verl_default is not None
    },
    "algorithm.adv_estimator": "gae",
    f"{ACTOR}.ppo_mini_batch_size": 256,
    f"{ROLLOUT}.dtype": "bfloat16",
    f"{ROLLOUT}.pipeline_model_parallel_size": 1,
}
del _DEFAULTS[STACK_KEYS["engine"]]  # verl has none
VERL_DEFAULTS = {key: str(value).lower() for key, value in _DEFAULTS.items()}

SEEDS = (
    "data.seed",
    f"{ACTOR}.data_loader_seed",
    f"{ACTOR}.fsdp_config.seed",
    f"{REF}.fsdp_config.seed",
)
ROLLOUT_SEED = f"{ROLLOUT}.seed"
ROLLOUT_SEED_BEFORE_0_9 = f"{VLLM}.seed"

# The settings behind the published measurements, by Hydra key.
FIXED_OVERRIDES: dict[str, bool | int | float | str] = {
    "algorithm.adv_estimator": "grpo",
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
    f"{ROLLOUT}.name": "vllm",
    f"{ROLLOUT}.load_format": "safetensors",
    f"{ROLLOUT}.layered_summon": True,
    f"{REF}.fsdp_config.param_offload": True,
    "trainer.nnodes": 1,
    "trainer.critic_warmup": 0,
    "trainer.total_epochs": TOTAL_EPOCHS,
}
