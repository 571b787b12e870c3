"""What TRL and transformers' Trainer print, and their words for the settings that advice names."""

from ..log_format import LogFormat, Sign

_WORDS = {
    "actor_micro_batch": "per_device_train_batch_size",
    "rollout_logprob_micro_batch": "per_device_train_batch_size",
    "ref_logprob_micro_batch": "per_device_train_batch_size",
    "critic_micro_batch": "per_device_train_batch_size",
    "critic_forward_micro_batch": "per_device_train_batch_size",
    "reward_micro_batch": "per_device_train_batch_size",
    "evaluation_batch": "per_device_eval_batch_size",
    "generation_batch": "generation_batch_size (or steps_per_generation)",
    "train_batch_size": "generation_batch_size",
    "gpu_count": "the number of processes (--num_processes, or --nproc-per-node)",
    "max_response_length": "max_completion_length (max_length outside GRPO and RLOO)",
    "gradient_checkpointing": "gradient_checkpointing",
    "remove_padding": "",
    "use_fused_kernels": "use_liger_kernel",
    "sequence_parallel_size": "",
    "lora_rank": "lora_r (r in peft_config)",
    "model_dtype": "dtype (in model_init_kwargs)",
    "strategy": "",
    "parameter_offload": "offloading of the weights (FSDP's cpu_offload, DeepSpeed's "
    "offload_param)",
    "optimizer_offload": "offloading of the optimizer (DeepSpeed's offload_optimizer)",
    "vllm_gpu_memory_utilization": "vllm_gpu_memory_utilization (a vLLM server's "
    "--gpu-memory-utilization)",
    "rollout_tp_size": "vllm_tensor_parallel_size",
    "max_model_len": "vllm_max_model_length",
    "max_num_seqs": "steps_per_generation (a vLLM server's --max-num-seqs)",
    "max_num_batched_tokens": "a vLLM server's --max-num-batched-tokens",
    "enforce_eager": "a vLLM server's --enforce-eager",
    "free_cache_engine": "vllm_enable_sleep_mode",
    "total_training_steps": "max_steps",
    "save_freq": "save_steps",
    "max_actor_ckpt_to_keep": "save_total_limit",
    "model_id": "model_name_or_path",
    "data_files": "the dataset's name or path",
    "data_workers": "dataloader_num_workers (and dataset_num_proc)",
    "checkpoint_folder": "output_dir",
    "reward_function": "reward_funcs",
    "loggers": "report_to",
    "use_lora": "train with LoRA (peft_config)",
    "smaller_optimizer": "set optim to paged_adamw_8bit",
    "evaluate_in_parts": "set eval_accumulation_steps",
    "sleep_engine": "turn on vllm_enable_sleep_mode if vLLM is colocated",
    "if_engine_shares": " if vLLM is colocated",
    "save_less": "turn on save_only_model",
    "load_less": "set {model_dtype} to bfloat16, load in one process (FSDP's "
    "cpu_ram_efficient_loading, DeepSpeed's zero3_init_flag)",
    "in_16_bits": "set {model_dtype} to bfloat16",
    "use_fsdp_1": "set fsdp_version to 1",
    "divide_batches": "Make per_device_train_batch_size × the number of processes × "
    "gradient_accumulation_steps (or generation_batch_size, if it is set) divisible by "
    "num_generations. So must per_device_eval_batch_size × the number of processes be.",
    "start_server": "Start `trl vllm-serve` (`vllm serve` in newer TRL) before the trainer, on "
    "GPUs of its own, and read its output. Check vllm_server_host and vllm_server_port, raise "
    "vllm_server_timeout if it loads slowly, or set vllm_mode to colocate.",
}
LOG = LogFormat(
    signs={
        Sign.FOUNDATION: "/trl/trainer/|/trl/generation/|/trl/extras/|/trl/experimental/"
        "|/trl/scripts/|vllm_client|/transformers/train|trl_grpo.py|{'loss': "
        "|per_device_train_batch_size|GRPOConfig|GRPOTrainer|SFTConfig|TrainingArguments"
        "|Server is not up yet|`trl vllm-serve|/trl/models/|-packages/trl/"
    },
    words=_WORDS,
    step_line=r"\{'loss': ",
    finish_line=r"\{'train_runtime': ",
    step_cue=b"{'loss': ",
    finish_cue=b"'train_runtime'",
    saving_cues=(b"Saving model checkpoint to",),
    option_cue=b"--per_device_",
)
