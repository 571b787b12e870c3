"""From the tensors that each pass allocates to what PyTorch's allocator reserves for them."""

from typing import NamedTuple

from .case import Case
from .fsdp import RoleVolumes
from .overheads import Constants
from .volumes import Volumes


class PassPeaks(NamedTuple):
    """The trainer's memory in each pass, in MiB, without contexts and the rollout engine."""

    scorer: float  # beyond all the roles at rest
    logprob: float  # likewise; the largest of the passes without gradients
    critic: float  # with the critic's own state, and without the actor's
    update: float  # with the actor's own state, and without the critic's
    working: float  # the most gradients and activations of any pass


def pass_peaks(case: Case, sizes: Volumes, constants: Constants) -> PassPeaks:
    def passing(role: RoleVolumes) -> float:
        """What a pass without gradients adds to the role at rest."""
        fetched = (role.shard if role.parameter_offload else 0) - role.left_gathered
        copies, slack = constants.inference_unit_copies, constants.inference_slack
        held = (x.state + copies * x.units + slack * x.activations for x in role.forward.values())
        return fetched + max(held, default=0)

    def working(role: RoleVolumes, copies: float) -> float:
        slack = constants.training_slack
        held = (x.state + copies * x.units + slack * x.activations for x in role.update.values())
        return max(held, default=0)

    def updating(role: RoleVolumes) -> float:
        # The blocks that a frozen model gathered into belong to its streams, and are not reused.
        frozen = sizes.reference.gathered + sizes.scorer.gathered
        state = role.loaded + role.added_optimizer
        return frozen + state + working(role, constants.training_unit_copies)

    forward = max((each.activations for each in sizes.actor.forward.values()), default=0)
    return PassPeaks(
        scorer=passing(sizes.scorer),
        logprob=max(map(passing, (sizes.actor, sizes.reference, sizes.critic))),
        critic=updating(sizes.critic),
        update=updating(sizes.actor),
        working=max(
            working(sizes.actor, 0), working(sizes.critic, 0), constants.inference_slack * forward
        ),
    )
