"""The host memory that a run needs on each node, in MiB."""

from .case import MIB, Case
from .roles import BF16, actor_role, critic_role, reference_role, scorer_role

# The next two values were chosen to match the only published figures: a 3B model on two GPUs, and
# a 7B model on four. No other measurement has checked them.
_DRIVER_MIB = 32_000  # Ray, the trainer, the agent loops and the data queue
_WORKER_MIB = 7_000  # the processes on each GPU, with torch and vLLM imported
_PINNED_FACTOR = 2  # PyTorch rounds pinned blocks up to a power of two
_HEADROOM = 1.1


def host_memory_mib(case: Case) -> float:
    """The processes' own (anonymous) memory."""
    row, actor, gpus = case.row, actor_role(case), _gpus_on_a_node(case)
    # Each rank holds the whole model if its embeddings are tied, or while it collects adapters.
    collects = row.lora_rank and row.strategy == "fsdp" and row.layered_summon
    copies = gpus if collects or case.model.tie_word_embeddings else 1
    return _DRIVER_MIB + gpus * _WORKER_MIB + copies * actor.elements * actor.element_bytes / MIB


def host_request_mib(case: Case) -> float:
    """What to ask Slurm for. Offloaded tensors are pinned, and count on top of the rest."""
    row, actor = case.row, actor_role(case)
    roles = actor, reference_role(case, actor), critic_role(case, actor), scorer_role(case, actor)
    pinned = 0.0
    for role in filter(None, roles):
        elements = role.elements if role.stays_on_host or role.parameter_offload else 0
        if role.stays_on_host or role.optimizer_offload:
            # Adam has two moments, and a role that stays on the host also has its gradients there.
            elements += (3 if role.stays_on_host else 2) * role.trained_elements
        pinned += elements * role.element_bytes / role.shard_count
    if _engine_sleeps_on_host(case):
        pinned += case.model.parameter_count * BF16 / row.rollout_tp_size
    pinned_mib = _PINNED_FACTOR * _gpus_on_a_node(case) * pinned / MIB
    return _HEADROOM * (host_memory_mib(case) + pinned_mib)


def _engine_sleeps_on_host(case: Case) -> bool:
    """From verl 0.6 on, a sleeping engine drops the weights that the next sync replaces."""
    row, release = case.row, case.release
    is_older = release.sync_order not in ("wake_first", "offload_first")
    keeps_base = bool(row.lora_rank) and not case.stack.merge_adapters
    sleeps = row.free_cache_engine or release.engine_always_sleeps
    return sleeps and (case.stack.engine == "vllm" if is_older else keeps_base)


def _gpus_on_a_node(case: Case) -> float:
    if case.stack.nodes > 1:
        return case.row.gpu_count / case.stack.nodes
    return case.row.gpu_count if case.row.gpu_count <= 16 else 8  # assume nodes of 8
