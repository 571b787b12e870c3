"""How a configuration is spelled as verl's Hydra keys."""

from .batch_rules import VERL_TOTAL_EPOCHS

_MODEL = "actor_rollout_ref.model"
_ACTOR = "actor_rollout_ref.actor"
_ROLLOUT = "actor_rollout_ref.rollout"
_REF = "actor_rollout_ref.ref"

COLUMN_KEYS: dict[str, tuple[str, ...]] = {
    "model_id": (f"{_MODEL}.path",),
    "lora_rank": (f"{_MODEL}.lora_rank",),
    "lora_alpha": (f"{_MODEL}.lora_alpha",),
    "gpu_count": ("trainer.n_gpus_per_node",),
    "actor_micro_batch": (f"{_ACTOR}.ppo_micro_batch_size_per_gpu",),
    "train_batch_size": ("data.train_batch_size", f"{_ACTOR}.ppo_mini_batch_size"),
    "parameter_offload": (f"{_ACTOR}.fsdp_config.param_offload",),
    "optimizer_offload": (f"{_ACTOR}.fsdp_config.optimizer_offload",),
    "vllm_gpu_memory_utilization": (f"{_ROLLOUT}.gpu_memory_utilization",),
    "rollout_tp_size": (f"{_ROLLOUT}.tensor_model_parallel_size",),
    "rollout_n": (f"{_ROLLOUT}.n",),
    "free_cache_engine": (f"{_ROLLOUT}.free_cache_engine",),
    "max_model_len": (f"{_ROLLOUT}.max_model_len",),
    "max_num_seqs": (f"{_ROLLOUT}.max_num_seqs",),
    "rollout_logprob_micro_batch": (f"{_ROLLOUT}.log_prob_micro_batch_size_per_gpu",),
    "ref_logprob_micro_batch": (f"{_REF}.log_prob_micro_batch_size_per_gpu",),
    "max_prompt_length": ("data.max_prompt_length",),
    "max_response_length": ("data.max_response_length",),
    "train_max_samples": ("data.train_max_samples",),
    "val_max_samples": ("data.val_max_samples",),
    "total_training_steps": ("trainer.total_training_steps",),
    "save_freq": ("trainer.save_freq",),
    "test_freq": ("trainer.test_freq",),
    "val_before_train": ("trainer.val_before_train",),
    "resume_mode": ("trainer.resume_mode",),
    "max_actor_ckpt_to_keep": ("trainer.max_actor_ckpt_to_keep",),
}

SEED_KEYS = (
    "data.seed",
    f"{_ACTOR}.data_loader_seed",
    f"{_ACTOR}.fsdp_config.seed",
    f"{_REF}.fsdp_config.seed",
)
ROLLOUT_SEED_KEY = f"{_ROLLOUT}.seed"
ROLLOUT_SEED_KEY_BEFORE_0_9 = f"{_ROLLOUT}.engine_kwargs.vllm.seed"

# The settings behind the published measurements, by Hydra key.
FIXED_OVERRIDES: dict[str, bool | int | float | str] = {
    "algorithm.adv_estimator": "grpo",
    "algorithm.use_kl_in_reward": False,
    "data.shuffle": False,
    "data.filter_overlong_prompts": True,
    "data.truncation": "error",
    "data.dataloader_num_workers": 0,
    f"{_MODEL}.target_modules": "all-linear",
    f"{_MODEL}.use_remove_padding": True,
    f"{_MODEL}.enable_gradient_checkpointing": True,
    f"{_ACTOR}.optim.lr": 3e-6,
    f"{_ACTOR}.use_kl_loss": True,
    f"{_ACTOR}.kl_loss_coef": 0.001,
    f"{_ACTOR}.kl_loss_type": "low_var_kl",
    f"{_ACTOR}.entropy_coeff": 0,
    f"{_ROLLOUT}.name": "vllm",
    f"{_ROLLOUT}.load_format": "safetensors",
    f"{_ROLLOUT}.layered_summon": True,
    f"{_REF}.fsdp_config.param_offload": True,
    "trainer.nnodes": 1,
    "trainer.critic_warmup": 0,
    "trainer.total_epochs": VERL_TOTAL_EPOCHS,
}
