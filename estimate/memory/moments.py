"""The memory model: what one GPU holds at each moment that can set a run's peak."""

from functools import partial
from typing import NamedTuple

from ...protocols.vocabulary import Stage
from .case import Case
from .engine import PROCESS_MIB
from .overheads import Constants
from .passes import pass_peaks
from .volumes import Volumes

_IN_USE_AT_CHECK_MIB = 1650  # beside the shard, going by vLLM's errors about free memory
_REWARD_CONTEXT_MIB = 1000  # a reward model's engine is one more process on each GPU


class Moments(NamedTuple):
    """Demand in MiB, in the order in which a run meets it. It is 0 where a run lacks the role."""

    load: float  # FSDP flattens its largest unit
    start: float  # the engine has taken its budget
    gather: float  # the actor's weights are collected, and sent to the engine's
    rollout: float
    reward: float
    logprob: float
    critic: float
    update: float
    wake: float  # the KV cache returns, beside the optimizers' state


STAGE_OF: dict[str, str] = {
    "load": Stage.INITIALIZING.value,
    "start": Stage.INITIALIZING.value,
    "gather": Stage.WEIGHT_SYNC.value,
    "rollout": Stage.ROLLOUT.value,
    "reward": Stage.REWARD.value,
    "logprob": Stage.REFERENCE_LOGPROB.value,
    "critic": Stage.CRITIC_UPDATE.value,
    "update": Stage.ACTOR_UPDATE.value,
    "wake": Stage.WEIGHT_SYNC.value,
}


def demand(case: Case, sizes: Volumes, constants: Constants) -> Moments:
    """Add up the allocations that one GPU holds at each moment."""
    row, engine = case.row, sizes.engine
    actor, reference, critic, scorer = sizes.actor, sizes.reference, sizes.critic, sizes.scorer
    context = constants.rocm_context_mib if case.is_amd else constants.context_mib
    base = context + constants.graph_mib_per_sequence * engine.captured_sequences
    base += engine.residue + _reward_engine_resting(case, sizes) + _frozen_shards(sizes)
    weights = engine.weights + engine.spare_head
    kv_cache = max(engine.kv_cache, engine.kv_needed)
    workspace = constants.prefill_share * engine.prefill
    workspace += constants.sampler_copies * engine.sampler_logits

    # An engine that does not sleep keeps its cache and its workspace under every later stage.
    kept = weights + max(workspace, engine.warm_up) if engine.keeps_weights else 0
    training = base + kept + engine.kept_cache
    syncing = base + max(weights, kept) + sizes.transfer + constants.sync_mib
    awake = base + weights + kv_cache
    frozen = reference.left_gathered + scorer.left_gathered
    is_later_step = row.total_training_steps > 1
    actor_before, critic_before = actor.resting(is_later_step), critic.resting(is_later_step)
    before, after = actor_before + critic_before, actor.resting(True) + critic.resting(True)

    passes = pass_peaks(case, sizes, constants)
    scoring = passes.scorer + (sizes.reward_engine if _reward_engine_sleeps(case) else 0)
    lingering = _lingering_mib(case, sizes, constants)
    reloaded = actor.shard if actor.parameter_offload and sizes.lingers else 0
    others = after - actor.resting(True) + frozen
    idle_optimizer = actor.resting(True) - actor.resting(False)
    started = awake + engine.warm_up + actor.resting(False) + sizes.unfreed.start
    if engine.cache_at_first_sync > engine.cache_at_sync:  # start-up includes that sync
        started = max(started, syncing + engine.cache_at_first_sync)
    generating = awake + workspace + sizes.unfreed.rollout
    not_free = max(0, lingering - actor.holes)
    # The critic loads first and then the actor. Each is offloaded only once it has loaded.
    loading_critic = critic.shard + critic.load_holes + critic.loading
    loading_actor = critic.resting(False) + actor.shard + actor.load_holes + actor.loading
    has_reward_model = scorer.gathered or sizes.reward_engine
    moments = Moments(
        load=context + max(loading_critic, loading_actor),
        start=started + critic.resting(False),
        gather=syncing + engine.cache_at_sync + idle_optimizer + others + not_free,
        rollout=generating + before + (frozen if is_later_step else 0),
        reward=training + before + frozen + scoring if has_reward_model else 0,
        logprob=training + before + frozen + passes.logprob,
        critic=training + actor_before + passes.critic if critic.gathered else 0,
        update=training + critic.resting(True) + passes.update + reloaded,
        wake=awake + after + frozen + sizes.unfreed.wake + not_free,
    )
    return Moments(*map(partial(passes.within, case.capacity_mib), Moments._fields, moments))


def _frozen_shards(sizes: Volumes) -> float:
    """The reference's and the scorer's shards, which verl 0.1 can keep on the GPU."""
    return sum(each.resting(False) - each.left_gathered for each in (sizes.reference, sizes.scorer))


def _lingering_mib(case: Case, sizes: Volumes, constants: Constants) -> float:
    """The memory that the trainer has freed, but that the GPU still counts as in use."""
    if not sizes.lingers:
        return 0
    actor = sizes.actor
    offloaded = actor.shard if actor.parameter_offload else 0
    if actor.optimizer_offload:
        offloaded += actor.optimizer
    working = pass_peaks(case, sizes, constants).working
    return offloaded + constants.lingering_share * working + constants.lingering_mib


def _reward_engine_sleeps(case: Case) -> bool:
    return case.stack.reward_model is None or case.stack.reward_model.parameter_offload


def _reward_engine_resting(case: Case, sizes: Volumes) -> float:
    awake = 0 if _reward_engine_sleeps(case) else sizes.reward_engine
    return _REWARD_CONTEXT_MIB + awake if sizes.reward_engine else 0


def startup_check_mib(case: Case, sizes: Volumes) -> float:
    """The capacity below which vLLM refuses to start, or 0 if this engine makes no such check."""
    if not sizes.engine.checks_free_memory:
        return 0
    resting = sizes.actor.resting(False) + sizes.unfreed.start + sizes.critic.resting(False)
    resting += _frozen_shards(sizes)
    unusable = case.capacity_mib - case.usable_mib + _IN_USE_AT_CHECK_MIB
    unusable -= PROCESS_MIB if case.release.vllm_shares_process else 0
    return unusable + _reward_engine_resting(case, sizes) + resting + sizes.engine.budget
