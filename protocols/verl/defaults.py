"""verl's keys that bear on memory: their defaults, and which values are measured or modelled."""

from .keys import FIXED_OVERRIDES

MODEL = "actor_rollout_ref.model"
ACTOR = "actor_rollout_ref.actor"
ROLLOUT = "actor_rollout_ref.rollout"
REF = "actor_rollout_ref.ref"

# Of verl 0.9.1's ppo_trainer config; a test compares them with it.
VERL_DEFAULTS = {
    "algorithm.adv_estimator": "gae",
    "data.max_prompt_length": "512",
    "data.max_response_length": "512",
    "data.train_batch_size": "1024",
    "trainer.n_gpus_per_node": "8",
    "trainer.nnodes": "1",
    f"{MODEL}.lora_rank": "0",
    f"{MODEL}.lora.merge": "false",
    f"{MODEL}.target_modules": "all-linear",
    f"{MODEL}.enable_gradient_checkpointing": "true",
    f"{MODEL}.enable_activation_offload": "false",
    f"{MODEL}.use_remove_padding": "true",
    f"{MODEL}.use_fused_kernels": "false",
    f"{MODEL}.use_liger": "false",
    f"{ACTOR}.strategy": "fsdp",
    f"{ACTOR}.entropy_coeff": "0",
    f"{ACTOR}.use_dynamic_bsz": "false",
    f"{ACTOR}.ppo_max_token_len_per_gpu": "16384",
    f"{ACTOR}.ulysses_sequence_parallel_size": "1",
    f"{ACTOR}.fsdp_config.param_offload": "false",
    f"{ACTOR}.fsdp_config.optimizer_offload": "false",
    f"{ACTOR}.fsdp_config.offload_policy": "false",
    f"{ACTOR}.fsdp_config.use_orig_params": "false",
    f"{ACTOR}.fsdp_config.reshard_after_forward": "true",
    f"{ACTOR}.fsdp_config.model_dtype": "fp32",
    f"{ACTOR}.fsdp_config.fsdp_size": "-1",
    f"{ROLLOUT}.n": "1",
    f"{ROLLOUT}.dtype": "bfloat16",
    f"{ROLLOUT}.gpu_memory_utilization": "0.5",
    f"{ROLLOUT}.tensor_model_parallel_size": "2",
    f"{ROLLOUT}.pipeline_model_parallel_size": "1",
    f"{ROLLOUT}.free_cache_engine": "true",
    f"{ROLLOUT}.enforce_eager": "false",
    f"{ROLLOUT}.max_num_seqs": "256",
    f"{ROLLOUT}.max_num_batched_tokens": "8192",
    f"{ROLLOUT}.load_format": "dummy",
    f"{ROLLOUT}.layered_summon": "false",
    f"{ROLLOUT}.multi_turn.enable": "false",
    f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes": "2048",
}
MEASURED = VERL_DEFAULTS | {key: str(value) for key, value in FIXED_OVERRIDES.items()}

# Keys whose other values change memory in ways that no measurement covers.
WIDENING = (
    f"{MODEL}.target_modules",
    f"{MODEL}.enable_gradient_checkpointing",
    f"{MODEL}.enable_activation_offload",
    f"{MODEL}.use_remove_padding",
    f"{MODEL}.use_fused_kernels",
    f"{MODEL}.use_liger",
    f"{ACTOR}.strategy",
    f"{ACTOR}.use_dynamic_bsz",
    f"{ACTOR}.ulysses_sequence_parallel_size",
    f"{ACTOR}.fsdp_config.offload_policy",
    f"{ACTOR}.fsdp_config.use_orig_params",
    f"{ACTOR}.fsdp_config.model_dtype",
    f"{ROLLOUT}.enforce_eager",
    f"{ROLLOUT}.max_num_batched_tokens",
    f"{ROLLOUT}.load_format",
    f"{ROLLOUT}.layered_summon",
    f"{ROLLOUT}.multi_turn.enable",
)
# Key -> (the values that the model covers, what any other value brings).
MODELLED_ONLY = {
    "algorithm.adv_estimator": (r"(?!gae$).*", "a critic"),
    "critic.enable": ("false", "a critic"),
    "reward_model.enable": ("false", "a reward model"),
    "reward.reward_model.enable": ("false", "a reward model"),
    "trainer.nnodes": ("1", "several nodes"),
    "model_engine": ("dp", "an engine other than FSDP"),
    "--config-name": (r"ppo_trainer(\.yaml)?", "another config's defaults"),
    "actor_rollout_ref.hybrid_engine": ("true", "a rollout on GPUs of its own"),
    f"{MODEL}.lora.merge": ("false", "merged adapters"),
    f"{ACTOR}.strategy": ("fsdp2?", "an engine other than FSDP"),
    f"{ACTOR}.fsdp_config.fsdp_size": ("-1", "partial sharding"),
    f"{ACTOR}.fsdp_config.reshard_after_forward": ("true", "an actor that stays unsharded"),
    f"{ROLLOUT}.name": ("vllm", "an engine other than vLLM"),
    f"{ROLLOUT}.dtype": ("b?float16", "weights that are not 16 bits wide"),
    f"{ROLLOUT}.quantization": ("", "a quantised rollout"),
    f"{ROLLOUT}.pipeline_model_parallel_size": ("1", "pipeline parallelism"),
}
VLLM_ARGUMENTS = f"{ROLLOUT}.engine_kwargs.vllm."
