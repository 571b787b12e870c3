"""Each setting, change and sentence of advice that differs between trainers, in their words."""

from typing import NamedTuple

from .logged_trainer import Trainer

BY_KEY = "<its key>"  # verl's key, which depends on the release and the back end
LACKS = ""  # the trainer has no such setting


class Words(NamedTuple):
    """A setting's first word is its name on the trainer's command line, if it has one."""

    other: str
    trl: str | None = None  # None: as for any other trainer
    slime: str | None = None
    verl: str = BY_KEY

    def of(self, trainer: Trainer) -> str:
        own: str | None = getattr(self, trainer.value)
        return self.other if own is None else own


_TRL_BATCH = "per_device_train_batch_size"
_SLIME_BATCH = "--max-tokens-per-gpu (--micro-batch-size without --use-dynamic-batch-size)"
_LOGPROB_BATCH = Words("the micro batch for log-probabilities", _TRL_BATCH, _SLIME_BATCH)
_CRITIC_BATCH = Words("the critic's micro batch", _TRL_BATCH, _SLIME_BATCH)
_ROLLOUT = "actor_rollout_ref.rollout"

_SETTINGS = {
    "actor_micro_batch": Words("the micro batch on each GPU", _TRL_BATCH, _SLIME_BATCH),
    "rollout_logprob_micro_batch": _LOGPROB_BATCH,
    "ref_logprob_micro_batch": _LOGPROB_BATCH,
    "critic.ppo_micro_batch_size_per_gpu": _CRITIC_BATCH,
    "critic.forward_micro_batch_size_per_gpu": _CRITIC_BATCH,
    "reward_model.micro_batch_size_per_gpu": Words("the reward model's micro batch", _TRL_BATCH),
    "evaluation_batch": Words("the evaluation's batch", "per_device_eval_batch_size", LACKS, LACKS),
    "generation_batch": Words(
        "the number of sequences that are generated at once",
        "generation_batch_size (or steps_per_generation)",
        LACKS,
        LACKS,
    ),
    "train_batch_size": Words("the batch size", "generation_batch_size", "--rollout-batch-size"),
    "max_tokens_per_gpu": Words("the token budget of each GPU", None, "--max-tokens-per-gpu"),
    "gpu_count": Words(
        "the number of GPUs",
        "the number of processes (--num_processes, or --nproc-per-node)",
        "--actor-num-gpus-per-node",
    ),
    "node_count": Words("the number of nodes", None, "--actor-num-nodes"),
    "max_prompt_length": Words("the prompts' length", None, "--rollout-max-prompt-len"),
    "max_response_length": Words(
        "the sequences' length",
        "max_completion_length (max_length outside GRPO and RLOO)",
        "--rollout-max-response-len",
    ),
    "gradient_checkpointing": Words(
        "activation checkpointing", "gradient_checkpointing", "--recompute-granularity full"
    ),
    "remove_padding": Words("packing of sequences without padding", LACKS, LACKS),
    "use_fused_kernels": Words("a fused or chunked loss", "use_liger_kernel", LACKS),
    "sequence_parallel_size": Words("the sequence parallel size", LACKS, "--context-parallel-size"),
    "lora_rank": Words("the adapter's rank", "lora_r (r in peft_config)", LACKS),
    "model_dtype": Words("the weights' type", "dtype (in model_init_kwargs)", LACKS),
    "strategy": Words("the kind of sharding", LACKS, LACKS),
    "parameter_offload": Words(
        "offloading of the weights",
        "offloading of the weights (FSDP's cpu_offload, DeepSpeed's offload_param)",
        "--offload-train (--colocate implies it)",
    ),
    "optimizer_offload": Words(
        "offloading of the optimizer",
        "offloading of the optimizer (DeepSpeed's offload_optimizer)",
        "--optimizer-cpu-offload",
    ),
    "offload_policy": Words(LACKS),
    "layered_summon": Words(LACKS),
    "vllm_gpu_memory_utilization": Words(
        "the rollout engine's share of the GPU "
        "(vLLM's gpu_memory_utilization, SGLang's mem_fraction_static)",
        "vllm_gpu_memory_utilization (a vLLM server's --gpu-memory-utilization)",
        "--sglang-mem-fraction-static",
    ),
    "rollout_tp_size": Words(
        "the rollout engine's tensor parallel size",
        "vllm_tensor_parallel_size",
        "--rollout-num-gpus-per-engine",
    ),
    "max_model_len": Words(
        "the rollout engine's context length (max_model_len)",
        "vllm_max_model_length",
        "--sglang-context-length",
    ),
    "max_num_seqs": Words(
        "the rollout engine's number of running sequences (max_num_seqs)",
        "steps_per_generation (a vLLM server's --max-num-seqs)",
        "--sglang-max-running-requests",
    ),
    "max_num_batched_tokens": Words(
        "the rollout engine's tokens in a batch (max_num_batched_tokens)",
        "a vLLM server's --max-num-batched-tokens",
        "--sglang-chunked-prefill-size",
    ),
    "enforce_eager": Words(
        "the rollout engine's eager mode (enforce_eager)",
        "a vLLM server's --enforce-eager",
        "--sglang-disable-cuda-graph",
    ),
    "free_cache_engine": Words(
        "the rollout engine's sleep mode", "vllm_enable_sleep_mode", "--offload-rollout"
    ),
    "load_format": Words("the rollout engine's format of weights"),
    "weight_bucket": Words(
        "the size of the weight sync's bucket",
        slime="--update-weight-buffer-size",
        verl=f"{_ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes",
    ),
    "total_training_steps": Words("the number of steps", "max_steps", "--num-rollout"),
    "save_freq": Words("the interval between checkpoints", "save_steps", "--save-interval"),
    "max_actor_ckpt_to_keep": Words("the number of checkpoints kept", "save_total_limit", LACKS),
    "model_id": Words("the model's name or path", "model_name_or_path", "--hf-checkpoint"),
    "data_files": Words(
        "the data's paths",
        "the dataset's name or path",
        "--prompt-data and --eval-prompt-data",
        "data.train_files and data.val_files",
    ),
    "data_workers": Words(
        "the DataLoader's num_workers",
        "dataloader_num_workers (and dataset_num_proc)",
        verl="data.dataloader_num_workers (and data.filter_overlong_prompts_workers)",
    ),
    "checkpoint_folder": Words(
        "the checkpoints' folder", "output_dir", "--load and --save", "trainer.default_local_dir"
    ),
    "reward_function": Words(
        "the reward function's path and name",
        "reward_funcs",
        "--custom-rm-path or --rm-type",
        "custom_reward_function.path and .name (under `reward.` in newer verl)",
    ),
    "target_modules": Words("target_modules", verl="actor_rollout_ref.model.target_modules"),
    "chat_template": Words(
        "the tokenizer's chat_template", verl="actor_rollout_ref.model.custom_chat_template"
    ),
    "loggers": Words(
        "the loggers", "report_to", "the options (--use-wandb)", verl="trainer.logger"
    ),
    "critic_model": Words("critic", verl="critic.model.path"),
    "model_parallel_sizes": Words(
        "the tensor, pipeline and context parallel sizes",
        slime="--tensor-model-parallel-size, --pipeline-model-parallel-size and "
        "--context-parallel-size",
        verl="the tensor, pipeline and context parallel sizes (under "
        "actor_rollout_ref.actor.megatron)",
    ),
    "ray_cpus": Words(
        "Ray's num_cpus (`ray start --num-cpus`)",
        verl="ray_kwargs.ray_init.num_cpus (ray_init.num_cpus in older verl)",
    ),
    "ray_object_store": Words(
        "object_store_memory, if the run uses Ray", verl="ray_kwargs.ray_init.object_store_memory"
    ),
    "ray_folder": Words("RAY_TMPDIR", verl="RAY_TMPDIR, or ray_kwargs.ray_init._temp_dir"),
}

_CHANGES = {
    # Without sharding, each further GPU holds another whole copy.
    "more_gpus": Words(
        "shard the model over more GPUs (FSDP, or DeepSpeed's ZeRO stage 3)",
        slime="split the model over more GPUs (--tensor-model-parallel-size)",
        verl="raise {gpu_count}",
    ),
    "use_lora": Words(
        "train with LoRA",
        "train with LoRA (peft_config)",
        LACKS,
        "train with LoRA by setting {lora_rank}",
    ),
    "smaller_optimizer": Words(
        "use an 8-bit or offloaded optimizer",
        "set optim to paged_adamw_8bit",
        "turn on --optimizer-cpu-offload",
        LACKS,
    ),
    "chunk_logits": Words(LACKS, slime="set --log-probs-chunk-size", verl=LACKS),
    "evaluate_in_parts": Words(LACKS, "set eval_accumulation_steps", verl=LACKS),
    "sleep_engine": Words(LACKS, "turn on vllm_enable_sleep_mode if vLLM is colocated", verl=LACKS),
    "if_engine_shares": Words(
        " if an engine shares the GPU", " if vLLM is colocated", LACKS, LACKS
    ),
    "save_less": Words(
        "leave the optimizer out of the checkpoint, or save it in shards",
        "turn on save_only_model",
        "turn on --no-save-optim",
        "leave optimizer and hf_model out of actor_rollout_ref.actor.checkpoint.save_contents",
    ),
    "load_less": Words(
        "load the weights in 16 bits and in one process of each node",
        "set {model_dtype} to bfloat16, load in one process (FSDP's cpu_ram_efficient_loading, "
        "DeepSpeed's zero3_init_flag)",
        "load a converted torch_dist checkpoint (--ref-load)",
        "load the weights in 16 bits (under FSDP, set {model_dtype} to bf16)",
    ),
    "in_16_bits": Words(
        "load the weights in 16 bits",
        "set {model_dtype} to bfloat16",
        LACKS,
        "set {model_dtype} to bf16",
    ),
    "use_fsdp_1": Words("use FSDP1", "set fsdp_version to 1", LACKS, "set {strategy} to fsdp"),
    "save_rarely": Words("raise {save_freq}", verl="set {save_freq} to -1"),
}

_SENTENCES = {
    "correct_override": Words(
        "Correct the option that the line names: options differ between releases.",
        verl="Correct the Hydra override: keys differ between verl versions, and a new key needs "
        "a leading +. `rlvram doctor` composes the configuration without queueing.",
    ),
    "divide_batches": Words(
        "Make the batch divisible by the number of GPUs, and each GPU's share by the micro batch.",
        "Make per_device_train_batch_size × the number of processes × gradient_accumulation_steps "
        "(or generation_batch_size, if it is set) divisible by num_generations. So must "
        "per_device_eval_batch_size × the number of processes be.",
        "Make --rollout-batch-size × --n-samples-per-prompt divisible by --global-batch-size, and "
        "that by --micro-batch-size × the data parallel size.",
        "Make {train_batch_size} × rollout_n divisible by {gpu_count}, and each GPU's share by "
        "{actor_micro_batch}. ppo_mini_batch_size must divide in the same way, and be no larger "
        "than the batch. `rlvram plan` checks this.",
    ),
    "never_sleep": Words(
        "turn off {free_cache_engine}",
        verl=f"set both enable_sleep_mode and free_cache_engine (under {_ROLLOUT}) to False",
    ),
    "start_server": Words(
        "Read the server's own output, and check its address and port.",
        "Start `trl vllm-serve` (`vllm serve` in newer TRL) before the trainer, on GPUs of its "
        "own, and read its output. Check vllm_server_host and vllm_server_port, raise "
        "vllm_server_timeout if it loads slowly, or set vllm_mode to colocate.",
        "Read the SGLangEngine workers' output, and check --sglang-router-ip and that no proxy "
        "(http_proxy) stands between the nodes.",
        "Read the rollout servers' output, and check that no proxy (http_proxy) stands between "
        "the nodes.",
    ),
    "other_ray_gpus": Words(
        LACKS, slime=" Without --colocate, --rollout-num-gpus comes on top.", verl=LACKS
    ),
    "other_budgets": Words(
        LACKS,
        verl=", and log_prob_max_token_len_per_gpu of the rollout and the reference where they "
        "are set,",
    ),
    "by_prepare": Words(LACKS, verl=" with `rlvram prepare`"),
    "whole_traceback": Words(LACKS, verl=" HYDRA_FULL_ERROR=1 shows the whole traceback."),
}

WORDING = _SETTINGS | _CHANGES | _SENTENCES


def option_name(words: str) -> str:
    """A setting's name as both `--a-b` and `--a_b` give it."""
    return words.partition(" ")[0].lstrip("-").replace("-", "_")


# The options of TRL and slime whose values advice can use.
OPTIONS = frozenset(
    option_name(words)
    for row in _SETTINGS.values()
    for words in (row.trl, row.slime)
    if words and "_" in option_name(words)
)
