"""The advice for each code of a diagnosis.

Records store the codes, so a code never changes. Its advice may be reworded at any time.
"""

import re
from collections.abc import Callable

from . import gpu_memory, host_memory
from .log_rule import Situation, choices

KILLED = (
    "The run was ended by {signal}, and the log does not say why. Check sacct (State, MaxRSS) "
    "and the node's kernel log."
)
SURVIVED = "The log shows no failure: training went on, or had finished, despite this error."
HUNG = "The run hung until its time limit, so a longer limit does not help."
PERHAPS_HUNG = (
    "The log shows no step after this trouble. If the run hung there, a longer time limit "
    "does not help."
)
ONLY_SLOW = (
    "If it was only slow, it needs a longer time limit (sbatch --time, and "
    "payload_timeout_seconds in the protocol)."
)
NO_KNOWN_CAUSE = "No known cause is in the log."
HIDDEN_EXIT_CODE = (
    "The exit code was 0, but a pipe such as `| tee`, or a later command, may have hidden the "
    "trainer's own; `set -eo pipefail` keeps it."
)


def _ray_lacks_gpus(situation: Situation) -> str:
    s = situation.settings
    figures = re.search(
        r"available GPUs (\d+)\S* is less than total desired GPUs (\d+)", situation.line
    )
    if not figures or not int(figures[1]):
        return worded("gpus_not_visible", situation)
    has, wants = int(figures[1]), int(figures[2])
    whole_nodes = s.number("gpu_count") > 0 and has % s.number("gpu_count") == 0
    count = f"Ray has {has} of the {wants} GPUs."
    if whole_nodes and s.number("node_count") > 1:
        return f"{count} {worded('nodes_missing', situation)}"
    check = "On several nodes, check with `ray status` that all have joined."
    return f"{count} {worded('gpus_not_visible', situation)} {check}"


def _crashed(situation: Situation) -> str:
    how = re.search(
        r"Segmentation fault|Aborted|Bus error|Illegal instruction|Floating point exception",
        situation.line,
    )
    hint = " A bus error often means a full /dev/shm." if "Bus error" in situation.line else ""
    said = f" ({how[0]})" if how else ""
    return f"A process crashed in native code{said}. PYTHONFAULTHANDLER=1 shows where.{hint}"


def _token_budget(situation: Situation) -> str:
    s = situation.settings
    longest = re.search(r"max_(?:seq|group_token)_len=(\d+)", situation.line)
    return (
        f"A sequence is longer than a dynamic batch's budget. Raise {s['max_tokens_per_gpu']}"
        f"{s['other_budgets']} to the longest prompt plus the longest response"
        + (f"; this batch needed {longest[1]}." if longest else ".")
    )


def _unsharded_summon(situation: Situation) -> str:
    s = situation.settings
    fsdp_2 = "" if s.text("strategy") == "fsdp2" else f"set {s['strategy']} to fsdp2"
    changes = choices(s.turn_off("layered_summon"), fsdp_2, "shard over at least two GPUs")
    return f"FSDP cannot gather to the host a model that one GPU holds whole. {changes}"


def _too_few_gpus(situation: Situation) -> str:
    s = situation.settings
    changes = choices(s.lower("rollout_tp_size"), "give the job more GPUs")
    return (
        f"The rollout engine needs more GPUs than it can see. {changes} Check {s['gpu_count']} "
        "and CUDA_VISIBLE_DEVICES too."
    )


def _batch_below_gpus(situation: Situation) -> str:
    keys = " and ".join(situation.settings.batches_below_gpu_count())
    return (
        "A batch was divided among the GPUs and became 0. Raise "
        f"{keys or 'each micro batch and mini batch'} to at least the number of GPUs, or give the "
        "micro batch by the key that ends in _per_gpu."
    )


def _timeout(situation: Situation) -> str:
    changes = choices(
        "raise the time limit (sbatch --time, and payload_timeout_seconds in the protocol)",
        situation.settings.lower("total_training_steps"),
    )
    if situation.framework_is_known and situation.activity.steps_done is None:
        return (
            "The log shows no finished step. If it went quiet long before the limit, the run hung "
            f"as it started, and `py-spy dump` shows where. Otherwise: {changes}"
        )
    return f"{changes} If the log went quiet, the run hung: `py-spy dump` shows where."


def _disk(situation: Situation) -> str:
    s = situation.settings
    advice = "A write failed. Free space or raise the quota."
    if s.number("save_freq") <= 0:
        return advice
    changes = choices(s.lower("max_actor_ckpt_to_keep"), s.change("save_rarely"))
    return f"{advice} Checkpoints may have filled it. {changes}"


# A text names a setting in braces, as in {gpu_count}, and gets the framework's words for it.
ADVICE: dict[str, str | Callable[[Situation], str]] = {
    # Where a rule knows no more than the kind of failure, the kind is the code.
    "gpu_memory": gpu_memory.failed_allocation,
    "host_memory": host_memory.by_cause,
    "timeout": _timeout,
    "disk": _disk,
    "preempted": "The scheduler took the job back. Use a partition or QOS that is not preempted.",
    "node_failure": "The node failed; no setting caused it. Report it, and avoid it (sbatch "
    "--exclude).",
    "hardware": "A GPU is faulty; no setting caused it. Report the node, and avoid it (sbatch "
    "--exclude).",
    "communication": "The processes could not reach each other, and none said why. Check for a "
    "rank that died or stalled and for a port that another run holds; NCCL_DEBUG=INFO shows more.",
    "unknown": NO_KNOWN_CAUSE + "{whole_traceback}",
    "none": "The log shows no failure.",
    # These codes name a cause.
    "ray_lacks_gpus": _ray_lacks_gpus,
    "crashed": _crashed,
    "token_budget_too_small": _token_budget,
    "unsharded_summon": _unsharded_summon,
    "too_few_gpus": _too_few_gpus,
    "batch_below_gpus": _batch_below_gpus,
    "pinned_memory": lambda run: (
        f"The driver could not pin host memory. {host_memory.by_cause(run)}"
    ),
    "cache_too_small": gpu_memory.cache_too_small,
    "token_pool_full": gpu_memory.pool_ran_out,
    "budget_not_free": gpu_memory.budget_not_free,
    "engine_warm_up": gpu_memory.warm_up,
    "graph_capture": gpu_memory.graph_capture,
    "engine_weights": gpu_memory.engine_weights,
    "engine_wake_up": gpu_memory.wake_up,
    "cancelled": "The job was cancelled, and the log does not say why. sacct shows by whom.",
    "shared_memory_full": "/dev/shm is full. Give the job or its container more, or lower Ray's "
    "share ({ray_object_store}).",
    "file_system_failed": "The file system failed. Check that it is mounted and writable on this "
    "node.",
    "refused_by_rlvram": "Correct what the line names, then check with `rlvram doctor`.",
    "bad_override": "{correct_override}",
    "expandable_segments": "Remove expandable_segments:True from PYTORCH_CUDA_ALLOC_CONF (or "
    "PYTORCH_ALLOC_CONF, PYTORCH_HIP_ALLOC_CONF): the rollout engine cannot release or share such "
    "memory.",
    "bad_allocator_option": "Correct or unset PYTORCH_CUDA_ALLOC_CONF (or PYTORCH_ALLOC_CONF): "
    "torch cannot read it.",
    "tensor_sharing_forbidden": "The kernel or the container forbids sharing expandable segments "
    "between processes. Remove expandable_segments:True from PYTORCH_CUDA_ALLOC_CONF, or give the "
    "container CAP_SYS_PTRACE.",
    "needs_vllm_v1": "This needs vLLM's V1 engine: export VLLM_USE_V1=1 before Ray starts.",
    "refused_by_vllm_v1": "vLLM's V1 engine cannot do what the line names. Remove that, which is "
    "often an old VLLM_ATTENTION_BACKEND, or unset VLLM_USE_V1.",
    "bad_variable": "Correct the environment variable that the line names, before Ray starts.",
    "visible_devices_conflict": "Unset ROCR_VISIBLE_DEVICES, which Slurm sets, and keep only one "
    "of HIP_VISIBLE_DEVICES and CUDA_VISIBLE_DEVICES.",
    "ray_did_not_start": "Ray did not start. It starts a worker for each CPU of the node, also "
    "those outside the job: set {ray_cpus} to the job's CPUs. If that does not help, read "
    "raylet.err and dashboard_agent.log in Ray's session folder.",
    "ray_address": "Ray's options do not fit the cluster that it found, or it found none. Check "
    "RAY_ADDRESS; on a running cluster, leave {ray_cpus} unset.",
    "ray_resources": "Ray has fewer free GPUs or CPUs than the run asks for. Match {gpu_count} "
    "and {node_count} to `ray status`, check that every node has joined, and check "
    "{ray_cpus}.{other_ray_gpus}",
    "nodes_missing": "Not every node joined Ray's cluster. Run `ray start --head` on one node and "
    "`ray start --address=HEAD:PORT` on each other one, and start the trainer once `ray status` "
    "shows them all; or ask for fewer with {node_count}.",
    "ray_head_unreachable": "A node never reached Ray's head. Check that `ray start --head` ran "
    "and stayed up, that --address or RAY_ADDRESS names an address that the node can reach, and "
    "the firewall.",
    "ranks_missing": "Not every rank joined. Check that the launcher started on every node with "
    "the same number of nodes, that all can reach MASTER_ADDR and MASTER_PORT, and what the "
    "missing ranks printed.",
    "srun_step_pending": "srun waited for CPUs, GPUs or memory that another step of the job "
    "holds. Give the steps --overlap, or each its own part.",
    "server_did_not_start": "The rollout engine's server never came up. {start_server}",
    "server_options": "Restart the vLLM server as the line says, on other GPUs than the trainer's.",
    "engine_stalled": "vLLM waited for one of its workers, which hung or was compiling. Look at "
    "the workers with `py-spy dump`; if they are in NCCL, try NCCL_P2P_DISABLE=1, or else "
    "{enforce_eager}.",
    "stalled_collective": "A collective stalled: one rank died, hung or was far slower than the "
    "others, and they waited for it. Read that rank's last lines, or look at it with `py-spy "
    "dump`; NCCL_DEBUG=INFO shows more. A longer timeout for collectives helps only if it was "
    "slow, as in a save or a reward.",
    "weight_bucket_too_small": "One tensor is larger than the bucket in which weights go to the "
    "rollout engine. Raise {weight_bucket} above that tensor's size; the line's shorter key does "
    "not exist.",
    "thread_limit": "The limit on threads and processes was reached. Set {ray_cpus} to the job's "
    "CPUs, set OMP_NUM_THREADS=1, or raise `ulimit -u` (in a container, its limit on pids).",
    "open_file_limit": "Too many files are open. Raise `ulimit -n`, or set {ray_cpus} to the "
    "job's CPUs.",
    "socket_path_too_long": "Give Ray a shorter temporary folder ({ray_folder}).",
    "nested_srun": "srun inherited another job's SLURM_* variables. Submit from a login shell, or "
    "unset them (SLURM_CPU_BIND above all).",
    "slurm_refused": "Slurm refused the request. Correct the partition, account, QOS or GPUs in "
    "the site file.",
    "bad_container": "Correct the container's image, binds or interpreter in the site file.",
    "missing_software": "The trainer's environment lacks a package or program, or has a version "
    "that does not fit. Install it, or name another interpreter in the site file; `rlvram doctor` "
    "checks it.",
    "wrong_build": "torch or one of its extensions was not built for this GPU or its driver. "
    "Install builds for this architecture and for the driver's version of CUDA or ROCm.",
    "old_gpu": "This GPU is too old for bfloat16 and FlashAttention. Use an Ampere or later GPU, "
    "or float16 and another attention implementation in both the actor and the rollout engine.",
    "sleep_unsupported": "vLLM cannot sleep here. Install a build that can, or {never_sleep}; it "
    "then keeps its share.",
    "no_peer_access": "These GPUs cannot reach each other directly: export NCCL_P2P_DISABLE=1.",
    "no_chat_template": "The tokenizer has no chat template. Use the model's instruct version, or "
    "set {chat_template}.",
    "bad_adapter": "The model or the rollout engine refused the adapter. Check {lora_rank} "
    "against the ranks that the line allows, and {target_modules} against the model's layers.",
    "model_not_found": "Check {model_id}, its revision and your access to it. Compute nodes are "
    "often offline: download it first{by_prepare}.",
    "data_not_found": "Check {data_files}, and build the data first{by_prepare}.",
    "too_little_data": "Less than one batch of data is left. Check {data_files} against "
    "{train_batch_size}; prompts longer than {max_prompt_length} may have been dropped.",
    "prompt_too_long": "A prompt is too long. Raise {max_prompt_length}, or drop the longest "
    "prompts.",
    "bad_custom_module": "Correct {reward_function}, or the other custom module that the line "
    "names. Give an absolute path that every node can read.",
    "no_reward": "There is no reward for this data_source. Set {reward_function}, or correct the "
    "data's data_source column.",
    "cannot_resume": "The checkpoint is incomplete, or was saved with another {gpu_count}. Use as "
    "many GPUs as saved it, or start anew after changing {checkpoint_folder}.",
    "batch_indivisible": "{divide_batches}",
    "micro_batch_keys": "Set the key that ends in micro_batch_size_per_gpu, and not the one "
    "without _per_gpu.",
    "tensor_parallel_size": "Choose {rollout_tp_size} so that it divides both {gpu_count} and the "
    "model's attention heads; 1 always does.",
    "model_parallel_sizes": "The product of {model_parallel_sizes} must divide the number of "
    "GPUs, and the tensor parallel size the model's attention heads.",
    "sequence_parallel_size": "Choose {sequence_parallel_size} so that it divides both "
    "{gpu_count} and the model's attention heads. Above 1, it needs {remove_padding}.",
    "needs_eager_mode": "This release cannot free the cache beside CUDA graphs. Set "
    "{enforce_eager} to True.",
    "logger_login": "Give the job WANDB_API_KEY or WANDB_MODE=offline, or take wandb out of "
    "{loggers}.",
    "needs_base_model": "With layered_summon, set {load_format} to safetensors.",
    "context_length": "{max_model_len} must hold {max_prompt_length} plus {max_response_length}, "
    "within the model's own limit.",
    "bad_utilization": "Give {vllm_gpu_memory_utilization} as a fraction between 0 and 1.",
    "request_slots": "SGLang ran out of slots for requests, not of GPU memory. Change "
    "{max_num_seqs}, which is its max_running_requests; SGLang asks for a smaller number.",
    "batched_tokens_too_few": "Raise {max_num_batched_tokens} to at least {max_model_len} and "
    "{max_num_seqs}.",
    "refused_setting": "The trainer or its rollout engine refused a setting. Correct the one that "
    "the error names.",
    "gpus_not_visible": "The trainer does not see the GPUs that it expects. Match {gpu_count} to "
    "the job's GPUs, check CUDA_VISIBLE_DEVICES and the driver, and give a container --nv.",
    "amd_gpus_not_visible": "The trainer does not see the GPUs that it expects. Check that the "
    "job has GPUs, set only one of ROCR_VISIBLE_DEVICES and HIP_VISIBLE_DEVICES, and give a "
    "container --rocm. Under Ray, try RAY_EXPERIMENTAL_NOSET_HIP_VISIBLE_DEVICES=1.",
    "shared_gpu": "The engine's check of memory was upset by another process on the GPU; it did "
    "not run out. Check with nvidia-smi for another job, or for what is left of an earlier run.",
    "unbalanced_memory": "The engine's check of memory was upset by another process on the GPU; "
    "it did not run out. Check with nvidia-smi for another job, or for what is left of an earlier "
    "run. If there is none, the run's own workers upset it: export "
    "SGL_DISABLE_TP_MEMORY_INBALANCE_CHECK=True, or its successor in your SGLang.",
    "busy_gpu": "The GPU refused another process. A run may need several on each, so check with "
    "nvidia-smi for an exclusive compute mode, and for another job.",
    "kernel_failed": "A GPU kernel failed, which does not show a lack of memory. Run once with "
    "CUDA_LAUNCH_BLOCKING=1 (AMD_SERIALIZE_KERNEL=3 on AMD) to find it.",
    "garbled_size": "The size is garbage from a collective that failed or was out of step, so no "
    "memory setting helps. Check for a rank that died or stalled; NCCL_DEBUG=INFO shows more.",
    "absurd_size": "No machine has that much memory, so no memory setting helps. The size comes "
    "from a bug, or from a collective that failed: read the traceback, and what the other ranks "
    "printed.",
    "process_died": "A process died without saying why; Ray's mention of the OOM killer is only a "
    "guess. Check sacct (State, MaxRSS) and the node's kernel log.",
    "data_worker_died": "A worker of the DataLoader died. If it was killed, the host's memory is "
    "the likely cause: check sacct (State, MaxRSS), and try fewer in {data_workers}. With 0 "
    "workers, the worker's own error is printed.",
    "empty_override": "A setting that needs a number was given an empty value.",
}


def worded(code: str, situation: Situation) -> str:
    """The advice for a code, fitted to this run's framework and settings."""
    advice = ADVICE[code]
    return advice.format_map(situation.settings) if isinstance(advice, str) else advice(situation)
