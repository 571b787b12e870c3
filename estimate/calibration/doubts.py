"""How unsure each term of the demand is, and those terms at either end of their range."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from ..memory.fsdp import Instant, RoleVolumes
from ..memory.volumes import Volumes


class Doubt(NamedTuple):
    """How far each term may be off. The figures are judgements, and all but the first are shares.

    The engine's budget has no field, because the user sets it.
    """

    context_mib: float = 0  # CUDA contexts, NCCL's buffers and graphs, which every moment holds
    workspace: float = 0  # the engine's prefill and sampler
    transfer: float = 0  # what a weight sync holds beyond the actor's shard
    units: float = 0  # what FSDP gathers
    activations: float = 0
    state: float = 0  # weights, gradients and Adam's moments
    may_save: bool = False  # a setting may save any amount, so that no lower bound holds


def combined(doubts: Iterable[Doubt]) -> Doubt:
    """Doubts are independent and seldom all come true in full, so they add as squares."""
    context, workspace, transfer, units, activations, state, savers = (
        math.hypot(*term) for term in zip(Doubt(), *doubts, strict=True)
    )
    return Doubt(context, workspace, transfer, units, activations, state, savers > 0)


def enlarged(sizes: Volumes, doubt: Doubt) -> Volumes:
    return _scaled(sizes, doubt, 1)


def reduced(sizes: Volumes, doubt: Doubt) -> Volumes:
    return _scaled(sizes, doubt, -1)


def _scaled(sizes: Volumes, doubt: Doubt, power: int) -> Volumes:
    workspace, transfer, units, activations, state = (
        (1 + share) ** power
        for share in (doubt.workspace, doubt.transfer, doubt.units, doubt.activations, doubt.state)
    )

    def instants(named: Mapping[str, Instant]) -> dict[str, Instant]:
        return {
            name: each._replace(
                state=state * each.state,
                units=units * each.units,
                activations=activations * each.activations,
            )
            for name, each in named.items()
        }

    def role(own: RoleVolumes) -> RoleVolumes:
        if not own.forward:  # the run does not have it
            return own
        return replace(
            own,
            shard=state * own.shard,
            optimizer=state * own.optimizer,
            gathered=units * own.gathered,
            forward=instants(own.forward),
            update=instants(own.update),
        )

    engine, in_shard = sizes.engine, min(sizes.transfer, sizes.actor.shard)
    return replace(
        sizes,
        engine=replace(
            engine,
            prefill=workspace * engine.prefill,
            sampler_logits=workspace * engine.sampler_logits,
        ),
        actor=role(sizes.actor),
        reference=role(sizes.reference),
        critic=role(sizes.critic),
        scorer=role(sizes.scorer),
        transfer=state * in_shard + transfer * (sizes.transfer - in_shard),
    )
