"""From the tensors that each pass allocates to what the GPU holds, pass after pass of a step.

The allocator keeps what a pass has freed. It stays under the later passes until verl offloads a
model or syncs the weights, both of which empty the cache.
"""

from collections.abc import Mapping
from typing import NamedTuple

from .case import Case
from .fsdp import Instant, RoleVolumes
from .overheads import Constants
from .pools import Pools
from .volumes import Volumes


class PassPeaks(NamedTuple):
    """The trainer's memory in each pass, in MiB, without contexts and the rollout engine."""

    scorer: float  # beyond all the roles at rest
    logprob: float  # likewise; the largest of the passes without gradients
    critic: float  # with the critic's own state, and without the actor's
    update: float  # with the actor's own state, and without the critic's
    working: float  # the most gradients and activations of any pass
    cached: Mapping[str, float]  # by moment, the part of the first four that is free blocks

    def within(self, capacity_mib: float, moment: str, mib: float) -> float:
        """A moment's demand, given that the allocator returns free blocks before it fails."""
        return max(mib - self.cached.get(moment, 0), min(mib, capacity_mib))


class _Peak(NamedTuple):
    needed: float = 0
    cached: float = 0


class _Cache:
    """The free blocks that a step's passes have left so far."""

    def __init__(self, is_always_emptied: bool) -> None:
        self._is_always_emptied = is_always_emptied
        self._own: dict[int, float] = {}  # by role; no other role's streams can use these
        self._compute = 0.0

    def run(self, role: RoleVolumes, pools: Pools, in_holes: float = 0) -> float:
        """Add the step's next pass. Return what is reserved but free at its peak."""
        compute = pools.compute - in_holes
        self._own.pop(id(role), None)
        free = pools.idle + sum(self._own.values()) + max(0, self._compute - compute)
        self._own[id(role)] = max(0, pools.own - role.left_gathered)
        self._compute = max(self._compute, compute)
        if self._is_always_emptied or (role.parameter_offload and role.shard):
            self._own, self._compute = {}, 0
        return free


def pass_peaks(case: Case, sizes: Volumes, constants: Constants) -> PassPeaks:
    cache, share = _Cache(case.release.empties_cache_after_passes), constants.cached_share
    actor, reference, critic, scorer = sizes.actor, sizes.reference, sizes.critic, sizes.scorer

    def passing(role: RoleVolumes) -> _Peak:
        if not role.forward:
            return _Peak()
        fetched = (role.shard if role.parameter_offload else 0) - role.left_gathered
        tensors = _peak(role.forward, constants.activation_slack)
        # A LoRA actor's passes as the reference are among its instants, but not in its pools.
        compute = max(role.forward_pools.compute, *(x.activations for x in role.forward.values()))
        cached = share * cache.run(role, role.forward_pools._replace(compute=compute))
        return _Peak(fetched + tensors, cached)

    def updating(role: RoleVolumes) -> _Peak:
        if not role.update:
            return _Peak()
        held = reference.left_gathered + scorer.left_gathered + role.loaded + role.added_optimizer
        # Adam's moments take the holes first.
        in_holes = min(role.update_pools.fits_holes, max(0, role.holes - role.optimizer))
        tensors = _peak(role.update, constants.activation_slack) - in_holes
        cached = share * cache.run(role, role.update_pools, in_holes)
        return _Peak(held + tensors + constants.update_mib, cached)

    # In the order of a step.
    scoring = passing(scorer)
    without_gradients = [passing(role) for role in (actor, reference, critic)]
    needed = max(each.needed for each in without_gradients)
    logprob = _Peak(needed, max(map(sum, without_gradients)) - needed)
    in_critic, in_actor = updating(critic), updating(actor)
    peaks = {"reward": scoring, "logprob": logprob, "critic": in_critic, "update": in_actor}

    instants = *actor.forward.values(), *actor.update.values(), *critic.update.values()
    working = max(each.state + each.activations for each in instants)
    cached = {name: each.cached for name, each in peaks.items()}
    return PassPeaks(sum(scoring), sum(logprob), sum(in_critic), sum(in_actor), working, cached)


def _peak(instants: Mapping[str, Instant], slack: float) -> float:
    return max(each.state + each.units + slack * each.activations for each in instants.values())
