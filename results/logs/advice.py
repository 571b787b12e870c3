"""What to do about each failure. A setting is named by its column, then by verl's key."""

from ...protocols.vocabulary import Reason, Stage

_A = "actor_rollout_ref"
_UTILIZATION = f"vllm_gpu_memory_utilization ({_A}.rollout.gpu_memory_utilization)"
_MICRO_BATCH = f"actor_micro_batch ({_A}.actor.ppo_micro_batch_size_per_gpu)"
_ROLLOUT_LOGPROB = f"rollout_logprob_micro_batch ({_A}.rollout.log_prob_micro_batch_size_per_gpu)"
_REF_LOGPROB = f"ref_logprob_micro_batch ({_A}.ref.log_prob_micro_batch_size_per_gpu)"
_PARAMETER_OFFLOAD = f"parameter_offload ({_A}.actor.fsdp_config.param_offload)"
_OPTIMIZER_OFFLOAD = f"optimizer_offload ({_A}.actor.fsdp_config.optimizer_offload)"
_MODEL_LENGTH = f"max_model_len ({_A}.rollout.max_model_len)"
_SEQUENCES = f"max_num_seqs ({_A}.rollout.max_num_seqs)"
_TENSOR_PARALLEL = f"rollout_tp_size ({_A}.rollout.tensor_model_parallel_size)"
_FREE_CACHE = f"free_cache_engine ({_A}.rollout.free_cache_engine)"
_GPUS = "gpu_count (trainer.n_gpus_per_node)"

_ROLLOUT = f"Lower {_UTILIZATION} or {_SEQUENCES}, to leave room beside vLLM's cache."
_GPU_MEMORY_BY_STAGE: dict[str | None, str] = {
    Stage.INITIALIZING: (
        f"Lower {_UTILIZATION}, or turn on {_PARAMETER_OFFLOAD}. If the weights alone do not fit, "
        f"raise {_GPUS}."
    ),
    Stage.ROLLOUT: _ROLLOUT,
    Stage.VALIDATION: _ROLLOUT,
    Stage.ACTOR_LOGPROB: f"Lower {_ROLLOUT_LOGPROB}, and keep {_FREE_CACHE} on.",
    Stage.REFERENCE_LOGPROB: f"Lower {_REF_LOGPROB}, and keep {_FREE_CACHE} on.",
    Stage.ACTOR_UPDATE: f"Lower {_MICRO_BATCH} or raise {_GPUS}, and keep {_FREE_CACHE} on.",
    Stage.WEIGHT_SYNC: (
        f"The actor's and vLLM's weights share the GPU here. Lower {_UTILIZATION}, turn on "
        f"{_PARAMETER_OFFLOAD}, or raise {_GPUS}."
    ),
    Stage.CHECKPOINT: f"Saving gathers the weights. Lower {_UTILIZATION}, or raise {_GPUS}.",
}
KV_CACHE_TOO_SMALL = (
    f"vLLM's share of the GPU is too small for its cache. Raise {_UTILIZATION}. "
    f"A shorter {_MODEL_LENGTH} needs less cache."
)
BUDGET_NOT_FREE = (
    f"vLLM asked for more than the actor left free. Lower {_UTILIZATION}, or turn on "
    f"{_PARAMETER_OFFLOAD}."
)
WARM_UP = f"vLLM's warm-up did not fit. Lower {_SEQUENCES} or {_UTILIZATION}."
WEIGHTS = (
    f"vLLM's copy of the weights did not fit. Raise {_TENSOR_PARALLEL} or {_GPUS}, or turn on "
    f"{_PARAMETER_OFFLOAD}."
)
WAKE_UP = (
    f"vLLM could not take its memory back from the actor. Lower {_UTILIZATION}, or turn on "
    f"{_PARAMETER_OFFLOAD} and {_OPTIMIZER_OFFLOAD}."
)
_HOST_MEMORY = (
    "The node's RAM ran out, which says nothing about the GPUs. Raise the job's host memory "
    f"(sbatch --mem), or turn off {_PARAMETER_OFFLOAD} and {_OPTIMIZER_OFFLOAD}."
)
PINNED_MEMORY = f"CUDA could not pin host memory. {_HOST_MEMORY}"
CANCELLED = "The job was cancelled, and the log does not say why. sacct shows by whom."
SHARED_MEMORY = (
    "/dev/shm is full. Give the job or its container more, or lower Ray's share "
    "(ray_kwargs.ray_init.object_store_memory)."
)
FILE_SYSTEM = "The file system failed. Check that it is mounted and writable on this node."
AS_IT_SAYS = "Correct what the line names, then check with `rlvram doctor`."
OVERRIDE = (
    "Correct the Hydra override: keys differ between verl versions, and a new key needs a "
    "leading +. `rlvram doctor` composes the configuration without queueing."
)
EXPANDABLE = (
    "Remove expandable_segments:True from PYTORCH_CUDA_ALLOC_CONF: vLLM's sleep mode cannot use it."
)
ROCR = "Unset ROCR_VISIBLE_DEVICES, which Slurm sets beside CUDA_VISIBLE_DEVICES."
SOCKET_PATH = "Give Ray a shorter temporary folder (ray_kwargs.ray_init._temp_dir)."
NESTED_SRUN = (
    "srun inherited another job's SLURM_* variables. Submit from a login shell, or unset them "
    "(SLURM_CPU_BIND above all)."
)
REQUEST = "Slurm refused the request. Correct the partition, account, QOS or GPUs in the site file."
CONTAINER = "Correct the container's image, binds or interpreter in the site file."
ENVIRONMENT = (
    "The trainer's environment lacks a package or program, or does not match the GPU's driver. "
    "Install it, or name another interpreter in the site file; `rlvram doctor` checks it."
)
MODEL = (
    f"Check model_id ({_A}.model.path), its revision and your access to it. Compute nodes are "
    "often offline: download it first with `rlvram prepare`."
)
DATA = (
    "Check data.train_files and data.val_files, and build them with `rlvram prepare`. If prompts "
    "are too long, raise max_prompt_length (data.max_prompt_length)."
)
BATCH = (
    f"Make train_batch_size (data.train_batch_size) × rollout_n divisible by {_GPUS}, and each "
    f"GPU's share by {_MICRO_BATCH}. `rlvram plan` checks both."
)
ENGINE_SETTING = (
    f"The model or vLLM refused the setting that the line names. {_MODEL_LENGTH} must hold prompt "
    "and response, within the model's own limit."
)
REFUSED_SETTING = "verl or vLLM refused a setting. Correct the one that the traceback names."
GPU_ACCESS = (
    f"The trainer does not see the GPUs that it expects. Match {_GPUS} to the job's GPUs, and give "
    "a container --nv."
)
KERNEL = (
    "A CUDA kernel failed, which does not show a lack of memory. Run once with "
    "CUDA_LAUNCH_BLOCKING=1 to find it."
)
DIED = (
    "A process died without saying why; Ray's mention of the OOM killer is only a guess. Check "
    "sacct (State, MaxRSS) and the node's kernel log."
)
KILLED = (
    "The run was ended by {signal}, and the log does not say why. Check sacct (State, MaxRSS) "
    "and the node's kernel log."
)
SURVIVED = "The run exited with 0 after this error. If a pipe hid the exit code, leave it out."

_BY_KIND = {
    Reason.GPU_MEMORY: (
        f"A GPU ran out of memory. In the actor update, lower {_MICRO_BATCH}; in the rollout or "
        f"the weight sync, lower {_UTILIZATION}. Or raise {_GPUS}."
    ),
    Reason.HOST_MEMORY: _HOST_MEMORY,
    Reason.TIMEOUT: (
        "Raise the time limit (sbatch --time, and payload_timeout_seconds in the protocol), or "
        "lower total_training_steps (trainer.total_training_steps). If the log went quiet, the run "
        "hung."
    ),
    Reason.PREEMPTED: (
        "The scheduler took the job back. Use a partition or QOS that is not preempted."
    ),
    Reason.NODE_FAILURE: (
        "The node failed; no setting caused it. Report it, and avoid it (sbatch --exclude)."
    ),
    Reason.HARDWARE: (
        "A GPU is faulty; no setting caused it. Report the node, and avoid it (sbatch --exclude)."
    ),
    Reason.DISK: (
        "A write failed. Free space or raise the quota. Checkpoints take less with a lower "
        "max_actor_ckpt_to_keep (trainer.max_actor_ckpt_to_keep), and none with save_freq "
        "(trainer.save_freq) at -1."
    ),
    Reason.COMMUNICATION: (
        "The processes could not reach each other, and none said why. Check for a rank that died "
        "or stalled and for a port that another run holds; NCCL_DEBUG=INFO shows more."
    ),
    Reason.UNKNOWN: (
        "No known cause is in the log. Read its last traceback; HYDRA_FULL_ERROR=1 shows it all."
    ),
    Reason.NONE: "The log shows no failure.",
}


def usual(kind: Reason, stage: str | None = None) -> str:
    """The advice where the message itself tells no more than the kind of failure."""
    by_stage = _GPU_MEMORY_BY_STAGE if kind == Reason.GPU_MEMORY else {}
    return by_stage.get(stage, _BY_KIND[kind])
