"""The allocations of all of a run's models on one GPU, for an estimate or for either bound."""

from dataclasses import dataclass, replace

from .case import Case, Outlook, defers_reduction
from .engine import EngineVolumes, engine_volumes
from .fsdp import RoleVolumes, reference_instants, role_volumes
from .lengths import (
    expected_lengths,
    micro_batches,
    optimistic_lengths,
    pessimistic_lengths,
)
from .roles import (
    actor_role,
    critic_role,
    has_reference_pass,
    reference_batching,
    reference_role,
    scorer_role,
    with_images,
)
from .weight_sync import Unfreed, trainer_at_start_mib, transfer_mib, unfreed_mib

_LENGTHS = {
    Outlook.LOW: optimistic_lengths,
    Outlook.EXPECTED: expected_lengths,
    Outlook.HIGH: pessimistic_lengths,
}


@dataclass(frozen=True)
class Volumes:
    """All that a run's demand is made of, in MiB."""

    engine: EngineVolumes
    actor: RoleVolumes
    reference: RoleVolumes
    critic: RoleVolumes
    scorer: RoleVolumes
    reward_engine: float  # the budget of a reward model's own engine on the same GPUs
    transfer: float  # the actor's peak during a weight sync
    unfreed: Unfreed
    lingers: bool  # the update's memory is not yet free when the engine wakes


def volumes(case: Case, outlook: Outlook = Outlook.EXPECTED) -> Volumes:
    row, lengths = case.row, _LENGTHS[outlook](case.row)
    defers = defers_reduction(case)
    role = actor_role(case)
    actor = role_volumes(case, with_images(case, role, lengths), lengths, defers)
    if row.lora_rank and has_reference_pass(case):
        tokens, _ = micro_batches(row, lengths, reference_batching(case, role))
        as_reference = reference_instants(case, role, tokens, outlook)
        actor = replace(actor, forward={**actor.forward, **as_reference})
    reward = case.stack.reward_model
    reward_engine_mib = 0.0
    if reward and reward.in_engine and not reward.own_gpus:
        reward_engine_mib = reward.gpu_memory_utilization * case.usable_mib
    # Memory that lingers after an update was seen only on AMD GPUs under verl 0.9's legacy trainer.
    # Both trainers share the weight sync, so the estimate blames the GPU, and the bounds either.
    # Older releases train on NVIDIA's GPUs with budgets that leave no room for it.
    causes = case.is_amd, case.uses_legacy_trainer and case.release.has_v1_trainer
    lingers = {Outlook.LOW: all(causes), Outlook.EXPECTED: case.is_amd, Outlook.HIGH: any(causes)}
    reference = role_volumes(case, reference_role(case, role), lengths, defers)
    values = critic_role(case, role)
    critic = role_volumes(case, values and with_images(case, values, lengths), lengths, defers)
    scorer = role_volumes(case, scorer_role(case, role), lengths, defers)
    found = trainer_at_start_mib(case, role, (actor, critic, reference, scorer), outlook)
    engine = engine_volumes(case, lengths, found)
    return Volumes(
        engine=engine,
        actor=actor,
        reference=reference,
        critic=critic,
        scorer=scorer,
        reward_engine=reward_engine_mib,
        transfer=transfer_mib(case, role, actor, engine, outlook),
        unfreed=unfreed_mib(case, role, actor, outlook),
        lingers=lingers[outlook],
    )
