"""What slime prints, and its words for the settings that advice names."""

from ..log_format import LogFormat, Sign

_MICRO_BATCH = "--max-tokens-per-gpu (--micro-batch-size without --use-dynamic-batch-size)"
_WORDS = {
    "actor_micro_batch": _MICRO_BATCH,
    "rollout_logprob_micro_batch": _MICRO_BATCH,
    "ref_logprob_micro_batch": _MICRO_BATCH,
    "critic_micro_batch": _MICRO_BATCH,
    "critic_forward_micro_batch": _MICRO_BATCH,
    "evaluation_batch": "",
    "generation_batch": "",
    "train_batch_size": "--rollout-batch-size",
    "max_tokens_per_gpu": "--max-tokens-per-gpu",
    "gpu_count": "--actor-num-gpus-per-node",
    "node_count": "--actor-num-nodes",
    "max_prompt_length": "--rollout-max-prompt-len",
    "max_response_length": "--rollout-max-response-len",
    "gradient_checkpointing": "--recompute-granularity full",
    "remove_padding": "",
    "use_fused_kernels": "",
    "sequence_parallel_size": "--context-parallel-size",
    "lora_rank": "",
    "model_dtype": "",
    "strategy": "",
    "parameter_offload": "--offload-train (--colocate implies it)",
    "optimizer_offload": "--optimizer-cpu-offload",
    "vllm_gpu_memory_utilization": "--sglang-mem-fraction-static",
    "rollout_tp_size": "--rollout-num-gpus-per-engine",
    "max_model_len": "--sglang-context-length",
    "max_num_seqs": "--sglang-max-running-requests",
    "max_num_batched_tokens": "--sglang-chunked-prefill-size",
    "enforce_eager": "--sglang-disable-cuda-graph",
    "free_cache_engine": "--offload-rollout",
    "weight_bucket": "--update-weight-buffer-size",
    "total_training_steps": "--num-rollout",
    "save_freq": "--save-interval",
    "max_actor_ckpt_to_keep": "",
    "model_id": "--hf-checkpoint",
    "data_files": "--prompt-data and --eval-prompt-data",
    "checkpoint_folder": "--load and --save",
    "reward_function": "--custom-rm-path or --rm-type",
    "loggers": "the options (--use-wandb)",
    "model_parallel_sizes": "--tensor-model-parallel-size, --pipeline-model-parallel-size and "
    "--context-parallel-size",
    "more_gpus": "split the model over more GPUs (--tensor-model-parallel-size)",
    "use_lora": "",
    "smaller_optimizer": "turn on --optimizer-cpu-offload",
    "chunk_logits": "set --log-probs-chunk-size",
    "if_engine_shares": "",
    "save_less": "turn on --no-save-optim",
    "load_less": "load a converted torch_dist checkpoint (--ref-load)",
    "in_16_bits": "",
    "use_fsdp_1": "",
    "divide_batches": "Make --rollout-batch-size × --n-samples-per-prompt divisible by "
    "--global-batch-size, and that by --micro-batch-size × the data parallel size.",
    "start_server": "Read the SGLangEngine workers' output, and check --sglang-router-ip and that "
    "no proxy (http_proxy) stands between the nodes.",
    "other_ray_gpus": " Without --colocate, --rollout-num-gpus comes on top.",
}
LOG = LogFormat(
    signs={
        Sign.OWN: "TrainRayActor|RolloutManager|SGLangEngine pid|/slime/backends/|/slime/ray/"
        "|/slime/rollout/|/slime/utils/|/slime/train|--rollout-num-gpus|--sglang-|: {'train/"
        "|/slime_plugins/|RolloutRayActor|Creating placement group with|--actor-num-gpus-per-node"
    },
    words=_WORDS,
    step_line=r"step (\d{1,9}): \{'train/",
    step_cue=b"0: {'",
    option_cue=b"--rollout-",
)
