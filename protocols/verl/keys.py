"""How a configuration is spelled as verl's Hydra keys."""

from ..batch_rules import VERL_TOTAL_EPOCHS

MODEL = "actor_rollout_ref.model"
ACTOR = "actor_rollout_ref.actor"
ROLLOUT = "actor_rollout_ref.rollout"
REF = "actor_rollout_ref.ref"
VLLM = f"{ROLLOUT}.engine_kwargs.vllm"

COLUMN_KEYS: dict[str, tuple[str, ...]] = {
    "model_id": (f"{MODEL}.path",),
    "lora_rank": (f"{MODEL}.lora_rank",),
    "lora_alpha": (f"{MODEL}.lora_alpha",),
    "gpu_count": ("trainer.n_gpus_per_node",),
    "actor_micro_batch": (f"{ACTOR}.ppo_micro_batch_size_per_gpu",),
    "train_batch_size": ("data.train_batch_size", f"{ACTOR}.ppo_mini_batch_size"),
    "parameter_offload": (f"{ACTOR}.fsdp_config.param_offload",),
    "optimizer_offload": (f"{ACTOR}.fsdp_config.optimizer_offload",),
    "vllm_gpu_memory_utilization": (f"{ROLLOUT}.gpu_memory_utilization",),
    "rollout_tp_size": (f"{ROLLOUT}.tensor_model_parallel_size",),
    "rollout_n": (f"{ROLLOUT}.n",),
    "free_cache_engine": (f"{ROLLOUT}.free_cache_engine",),
    "max_model_len": (f"{ROLLOUT}.max_model_len",),
    "max_num_seqs": (f"{ROLLOUT}.max_num_seqs",),
    "rollout_logprob_micro_batch": (f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu",),
    "ref_logprob_micro_batch": (f"{REF}.log_prob_micro_batch_size_per_gpu",),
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
    f"{ACTOR}.data_loader_seed",
    f"{ACTOR}.fsdp_config.seed",
    f"{REF}.fsdp_config.seed",
)
ROLLOUT_SEED_KEY = f"{ROLLOUT}.seed"
ROLLOUT_SEED_KEY_BEFORE_0_9 = f"{VLLM}.seed"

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
    "trainer.total_epochs": VERL_TOTAL_EPOCHS,
}
