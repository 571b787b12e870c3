"""The memory model: what one GPU holds at each moment that can set a run's peak."""

from typing import NamedTuple

from ...protocols.vocabulary import Stage
from .volumes import DRIVER_RESERVED_MIB, ActorVolumes, Case, EngineVolumes

_IN_USE_AT_CHECK_MIB = 1650  # beside the shard, by the free memory that vLLM's refusals report


class Constants(NamedTuple):
    """All that is fitted. The defaults are where a fit starts; demand is linear in each."""

    context_mib: float = 2500  # the driver, two CUDA contexts, NCCL and library workspaces
    graph_mib_per_sequence: float = 4  # CUDA graphs, which never sleep
    sync_mib: float = 500  # the weight sync's own overhead
    prefill_share: float = 1  # of the activations of prefilling every prompt at once
    sampler_copies: float = 4  # of the running sequences' fp32 logits


class Moments(NamedTuple):
    """Demand in MiB, in the order in which a run meets it."""

    load: float  # FSDP flattens the root unit
    start: float  # vLLM has taken its budget
    gather: float  # vLLM's weights are awake while the adapters are collected and sent
    rollout: float
    logprob: float
    update: float
    wake: float  # the KV cache returns, beside the optimizer's state


STAGE_OF = {
    "load": Stage.INITIALIZING,
    "start": Stage.INITIALIZING,
    "gather": Stage.WEIGHT_SYNC,
    "rollout": Stage.ROLLOUT,
    "logprob": Stage.REFERENCE_LOGPROB,
    "update": Stage.ACTOR_UPDATE,
    "wake": Stage.WEIGHT_SYNC,
}


def demand(case: Case, engine: EngineVolumes, actor: ActorVolumes, constants: Constants) -> Moments:
    row = case.row
    base = constants.context_mib + constants.graph_mib_per_sequence * engine.captured_sequences
    weights = engine.weights + engine.spare_head
    kv_cache = max(engine.kv_cache, engine.kv_needed)
    workspace = constants.prefill_share * engine.prefill
    workspace += constants.sampler_copies * engine.sampler_logits

    # Offloading the shard also frees the holes around it; else the optimizer's state fills them.
    holes = 0 if row.parameter_offload else actor.load_holes
    optimizer = max(0, actor.optimizer - holes)
    loaded = actor.shard + holes
    resting = 0 if row.parameter_offload else loaded
    resting_optimizer = 0 if row.optimizer_offload else optimizer
    earlier_optimizer = resting_optimizer if row.total_training_steps > 1 else 0

    # An engine that does not sleep keeps its cache and its workspace under every later stage.
    kept = 0 if row.free_cache_engine else kv_cache + workspace
    training = base + loaded + (0 if row.free_cache_engine else weights + kept)
    awake = base + weights + kv_cache + resting
    transfer = max(loaded + actor.gather, resting + case.stack.bucket_mib)
    return Moments(
        load=constants.context_mib + actor.shard + actor.load_holes + 2 * actor.root,
        start=awake,
        gather=base + weights + kept + transfer + constants.sync_mib,
        rollout=awake + earlier_optimizer + workspace,
        logprob=training + earlier_optimizer + actor.logprob,
        update=training + optimizer + actor.update,
        wake=awake + resting_optimizer,
    )


def startup_check_mib(case: Case, engine: EngineVolumes, actor: ActorVolumes) -> float:
    """The capacity below which vLLM refuses to start: its whole budget must be free."""
    resting = 0 if case.row.parameter_offload else actor.shard + actor.load_holes
    return DRIVER_RESERVED_MIB + _IN_USE_AT_CHECK_MIB + resting + engine.budget
