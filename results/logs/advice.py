"""What to do about each failure but a lack of memory. Braces name a row of `WORDING`."""

import re

from ...protocols.vocabulary import Reason
from . import gpu_memory, host_memory
from .log_rule import Advice, Situation
from .settings import Settings, choices

CANCELLED = "The job was cancelled, and the log does not say why. sacct shows by whom."
SHARED_MEMORY = (
    "/dev/shm is full. Give the job or its container more, or lower Ray's share "
    "({ray_object_store})."
)
FILE_SYSTEM = "The file system failed. Check that it is mounted and writable on this node."
AS_IT_SAYS = "Correct what the line names, then check with `rlvram doctor`."
OVERRIDE = "{correct_override}"
EXPANDABLE = (
    "Remove expandable_segments:True from PYTORCH_CUDA_ALLOC_CONF (or PYTORCH_ALLOC_CONF, "
    "PYTORCH_HIP_ALLOC_CONF): the rollout engine cannot release or share such memory."
)
ALLOCATOR = (
    "Correct or unset PYTORCH_CUDA_ALLOC_CONF (or PYTORCH_ALLOC_CONF): torch cannot read it."
)
SHARING_TENSORS = (
    "The kernel or the container forbids sharing expandable segments between processes. Remove "
    "expandable_segments:True from PYTORCH_CUDA_ALLOC_CONF, or give the container CAP_SYS_PTRACE."
)
NEEDS_V1 = "This needs vLLM's V1 engine: export VLLM_USE_V1=1 before Ray starts."
REFUSES_V1 = (
    "vLLM's V1 engine cannot do what the line names. Remove that, which is often an old "
    "VLLM_ATTENTION_BACKEND, or unset VLLM_USE_V1."
)
VARIABLE = "Correct the environment variable that the line names, before Ray starts."
ROCR = (
    "Unset ROCR_VISIBLE_DEVICES, which Slurm sets, and keep only one of HIP_VISIBLE_DEVICES and "
    "CUDA_VISIBLE_DEVICES."
)
RAY_START = (
    "Ray did not start. It starts a worker for each CPU of the node, also those outside the job: "
    "set {ray_cpus} to the job's CPUs. If that does not help, read raylet.err and "
    "dashboard_agent.log in Ray's session folder."
)
RAY_ADDRESS = (
    "Ray's options do not fit the cluster that it found, or it found none. Check RAY_ADDRESS; on a "
    "running cluster, leave {ray_cpus} unset."
)
RAY_RESOURCES = (
    "Ray has fewer free GPUs or CPUs than the run asks for. Match {gpu_count} and {node_count} "
    "to `ray status`, check that every node has joined, and check {ray_cpus}.{other_ray_gpus}"
)
NODES_MISSING = (
    "Not every node joined Ray's cluster. Run `ray start --head` on one node and `ray start "
    "--address=HEAD:PORT` on each other one, and start the trainer once `ray status` shows them "
    "all; or ask for fewer with {node_count}."
)
RAY_HEAD = (
    "A node never reached Ray's head. Check that `ray start --head` ran and stayed up, that "
    "--address or RAY_ADDRESS names an address that the node can reach, and the firewall."
)
RANKS_MISSING = (
    "Not every rank joined. Check that the launcher started on every node with the same number of "
    "nodes, that all can reach MASTER_ADDR and MASTER_PORT, and what the missing ranks printed."
)
STEP_PENDING = (
    "srun waited for CPUs, GPUs or memory that another step of the job holds. Give the steps "
    "--overlap, or each its own part."
)
NO_SERVER = "The rollout engine's server never came up. {start_server}"
SERVER_OPTIONS = "Restart the vLLM server as the line says, on other GPUs than the trainer's."
ENGINE_STALLED = (
    "vLLM waited for one of its workers, which hung or was compiling. Look at the workers with "
    "`py-spy dump`; if they are in NCCL, try NCCL_P2P_DISABLE=1, or else {enforce_eager}."
)
STALLED_COLLECTIVE = (
    "A collective stalled: one rank died, hung or was far slower than the others, and they waited "
    "for it. Read that rank's last lines, or look at it with `py-spy dump`; NCCL_DEBUG=INFO shows "
    "more. A longer timeout for collectives helps only if it was slow, as in a save or a reward."
)
WEIGHT_BUCKET = (
    "One tensor is larger than the bucket in which weights go to the rollout engine. Raise "
    "{weight_bucket} above that tensor's size; the line's shorter key does not exist."
)
THREADS = (
    "The limit on threads and processes was reached. Set {ray_cpus} to the job's CPUs, set "
    "OMP_NUM_THREADS=1, or raise `ulimit -u` (in a container, its limit on pids)."
)
OPEN_FILES = "Too many files are open. Raise `ulimit -n`, or set {ray_cpus} to the job's CPUs."
SOCKET_PATH = "Give Ray a shorter temporary folder ({ray_folder})."
NESTED_SRUN = (
    "srun inherited another job's SLURM_* variables. Submit from a login shell, or unset them "
    "(SLURM_CPU_BIND above all)."
)
REQUEST = "Slurm refused the request. Correct the partition, account, QOS or GPUs in the site file."
CONTAINER = "Correct the container's image, binds or interpreter in the site file."
ENVIRONMENT = (
    "The trainer's environment lacks a package or program, or has a version that does not fit. "
    "Install it, or name another interpreter in the site file; `rlvram doctor` checks it."
)
WRONG_BUILD = (
    "torch or one of its extensions was not built for this GPU or its driver. Install builds for "
    "this architecture and for the driver's version of CUDA or ROCm."
)
OLD_GPU = (
    "This GPU is too old for bfloat16 and FlashAttention. Use an Ampere or later GPU, or float16 "
    "and another attention implementation in both the actor and the rollout engine."
)
NO_SLEEP = (
    "vLLM cannot sleep here. Install a build that can, or {never_sleep}; it then keeps its share."
)
NO_PEER_ACCESS = "These GPUs cannot reach each other directly: export NCCL_P2P_DISABLE=1."
CHAT_TEMPLATE = (
    "The tokenizer has no chat template. Use the model's instruct version, or set {chat_template}."
)
LORA = (
    "The model or the rollout engine refused the adapter. Check {lora_rank} against the ranks "
    "that the line allows, and {target_modules} against the model's layers."
)
MODEL = (
    "Check {model_id}, its revision and your access to it. Compute nodes are often offline: "
    "download it first{by_prepare}."
)
DATA = "Check {data_files}, and build the data first{by_prepare}."
NO_BATCH = (
    "Less than one batch of data is left. Check {data_files} against "
    "{train_batch_size}; prompts longer than {max_prompt_length} may have been dropped."
)
LONG_PROMPT = "A prompt is too long. Raise {max_prompt_length}, or drop the longest prompts."
REWARD = (
    "Correct {reward_function}, or the other custom module that the line names. Give an absolute "
    "path that every node can read."
)
NO_REWARD = (
    "There is no reward for this data_source. Set {reward_function}, or correct the data's "
    "data_source column."
)
RESUME = (
    "The checkpoint is incomplete, or was saved with another {gpu_count}. Use as many GPUs as "
    "then, or start anew after changing {checkpoint_folder}."
)
BATCH = "{divide_batches}"
BATCH_KEYS = "Set the key that ends in micro_batch_size_per_gpu, and not the one without _per_gpu."
TENSOR_PARALLEL = (
    "Choose {rollout_tp_size} so that it divides both {gpu_count} and the model's attention "
    "heads; 1 always does."
)
MODEL_PARALLEL = (
    "The product of {model_parallel_sizes} must divide the number of GPUs, and the tensor parallel "
    "size the model's attention heads."
)
SEQUENCE_PARALLEL = (
    "Choose {sequence_parallel_size} so that it divides both {gpu_count} and the model's attention "
    "heads. Above 1, it needs {remove_padding}."
)
EAGER = "This release cannot free the cache beside CUDA graphs. Set {enforce_eager} to True."
LOGGER = "Give the job WANDB_API_KEY or WANDB_MODE=offline, or take wandb out of {loggers}."
NEEDS_BASE_MODEL = "With layered_summon, set {load_format} to safetensors."
CONTEXT = (
    "{max_model_len} must hold {max_prompt_length} plus {max_response_length}, within the model's "
    "own limit."
)
UTILIZATION = "Give {vllm_gpu_memory_utilization} as a fraction between 0 and 1."
REQUEST_SLOTS = (
    "SGLang ran out of slots for requests, not of GPU memory. Change {max_num_seqs}, which is its "
    "max_running_requests; SGLang asks for a smaller number."
)
BATCHED_TOKENS = "Raise {max_num_batched_tokens} to at least {max_model_len} and {max_num_seqs}."
REFUSED_SETTING = (
    "The trainer or its rollout engine refused a setting. Correct the one that the error names."
)
GPU_ACCESS = (
    "The trainer does not see the GPUs that it expects. Match {gpu_count} to the job's GPUs, check "
    "CUDA_VISIBLE_DEVICES and the driver, and give a container --nv."
)
AMD_GPU_ACCESS = (
    "The trainer does not see the GPUs that it expects. Check that the job has GPUs, set only one "
    "of ROCR_VISIBLE_DEVICES and HIP_VISIBLE_DEVICES, and give a container --rocm. Under Ray, try "
    "RAY_EXPERIMENTAL_NOSET_HIP_VISIBLE_DEVICES=1."
)
SHARED_GPU = (
    "The engine's check of memory was upset by another process on the GPU; it did not run out. "
    "Check with nvidia-smi for another job, or for what is left of an earlier run."
)
UNBALANCED = (
    f"{SHARED_GPU} If there is none, the run's own workers upset it: export "
    "SGL_DISABLE_TP_MEMORY_INBALANCE_CHECK=True, or its successor in your SGLang."
)
BUSY_GPU = (
    "The GPU refused another process. A run may need several on each, so check with nvidia-smi "
    "for an exclusive compute mode, and for another job."
)
KERNEL = (
    "A GPU kernel failed, which does not show a lack of memory. Run once with "
    "CUDA_LAUNCH_BLOCKING=1 (AMD_SERIALIZE_KERNEL=3 on AMD) to find it."
)
GARBLED_SIZE = (
    "The size is garbage from a collective that failed or was out of step, so no memory setting "
    "helps. Check for a rank that died or stalled; NCCL_DEBUG=INFO shows more."
)
ABSURD_SIZE = (
    "No machine has that much memory, so no memory setting helps. The size comes from a bug, or "
    "from a collective that failed: read the traceback, and what the other ranks printed."
)
DIED = (
    "A process died without saying why; Ray's mention of the OOM killer is only a guess. Check "
    "sacct (State, MaxRSS) and the node's kernel log."
)
DATA_WORKER_DIED = (
    "A worker of the DataLoader died. If it was killed, the host's memory is the likely cause: "
    "check sacct (State, MaxRSS), and try fewer in {data_workers}. With none, "
    "its own error shows."
)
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


def ray_lacks_gpus(situation: Situation) -> str:
    s = situation.settings
    figures = re.search(
        r"available GPUs (\d+)\S* is less than total desired GPUs (\d+)", situation.line
    )
    if not figures or not int(figures[1]):
        return GPU_ACCESS.format_map(s)
    has, wants = int(figures[1]), int(figures[2])
    whole_nodes = has % s.number("gpu_count") == 0 if s.number("gpu_count") > 0 else False
    if whole_nodes and s.number("node_count") > 1:
        return f"Ray has {has} of the {wants} GPUs. {NODES_MISSING.format_map(s)}"
    return (
        f"Ray has {has} of the {wants} GPUs. {GPU_ACCESS.format_map(s)} On several nodes, check "
        "with `ray status` that all have joined."
    )


def crashed(situation: Situation) -> str:
    how = re.search(
        r"Segmentation fault|Aborted|Bus error|Illegal instruction|Floating point exception",
        situation.line,
    )
    hint = " A bus error often means a full /dev/shm." if "Bus error" in situation.line else ""
    said = f" ({how[0]})" if how else ""
    return f"A process crashed in native code{said}. PYTHONFAULTHANDLER=1 shows where.{hint}"


def token_budget(situation: Situation) -> str:
    s = situation.settings
    longest = re.search(r"max_(?:seq|group_token)_len=(\d+)", situation.line)
    return (
        f"A sequence is longer than a dynamic batch's budget. Raise {s['max_tokens_per_gpu']}"
        f"{s['other_budgets']} to the longest prompt plus the longest response"
        + (f"; this batch needed {longest[1]}." if longest else ".")
    )


def unsharded_summon(situation: Situation) -> str:
    s = situation.settings
    fsdp_2 = "" if s.text("strategy") == "fsdp2" else f"set {s['strategy']} to fsdp2"
    changes = choices(s.turn_off("layered_summon"), fsdp_2, "shard over at least two GPUs")
    return f"FSDP cannot gather to the host a model that one GPU holds whole. {changes}"


def too_few_gpus(situation: Situation) -> str:
    s = situation.settings
    changes = choices(s.lower("rollout_tp_size"), "give the job more GPUs")
    return (
        f"The rollout engine needs more GPUs than it can see. {changes} Check {s['gpu_count']} "
        "and CUDA_VISIBLE_DEVICES too."
    )


def _timeout(situation: Situation) -> str:
    changes = choices(
        "raise the time limit (sbatch --time, and payload_timeout_seconds in the protocol)",
        situation.settings.lower("total_training_steps"),
    )
    if situation.settings.trainer_is_known and situation.activity.steps_done is None:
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


_BY_KIND: dict[Reason, Advice] = {
    Reason.GPU_MEMORY: gpu_memory.by_stage,
    Reason.HOST_MEMORY: host_memory.by_cause,
    Reason.TIMEOUT: _timeout,
    Reason.DISK: _disk,
    Reason.PREEMPTED: (
        "The scheduler took the job back. Use a partition or QOS that is not preempted."
    ),
    Reason.NODE_FAILURE: (
        "The node failed; no setting caused it. Report it, and avoid it (sbatch --exclude)."
    ),
    Reason.HARDWARE: (
        "A GPU is faulty; no setting caused it. Report the node, and avoid it (sbatch --exclude)."
    ),
    Reason.COMMUNICATION: (
        "The processes could not reach each other, and none said why. Check for a rank that died "
        "or stalled and for a port that another run holds; NCCL_DEBUG=INFO shows more."
    ),
    Reason.UNKNOWN: NO_KNOWN_CAUSE + "{whole_traceback}",
    Reason.NONE: "The log shows no failure.",
}


def worded(kind: Reason, situation: Situation, advice: Advice = "") -> str:
    """A rule's own advice for this run, or else the usual advice for the kind."""
    advice = advice or _BY_KIND[kind]
    own = advice.format_map(situation.settings) if isinstance(advice, str) else advice(situation)
    others = gpu_memory.other_processes(situation) if kind == Reason.GPU_MEMORY else ""
    return f"{others} Otherwise: {own}" if others else own


def usual(kind: Reason, stage: str | None = None) -> str:
    """The advice where neither a message nor a setting is known."""
    return worded(kind, Situation(Settings(), stage))
