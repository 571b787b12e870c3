"""How far a real peak may lie from the modelled one."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..memory.case import Case, Outlook
from ..memory.fsdp import RoleVolumes
from ..memory.moments import Moments, demand
from ..memory.overheads import Constants
from ..memory.volumes import volumes
from .constants import Observation, calibrate_constants

_SAFETY_FACTOR = 1.5  # a new model may be further off than any of the few that were measured
_COVERED_SHARE = 0.98
_ACTIVATION_ERROR = 0.2  # the share by which the modelled activations may be too low
_HOLE_ERROR = 0.1
_MOST_SEQUENCES_WITHOUT_SPIKE = 64


class Allowances(NamedTuple):
    """The margin of error that is added to every bound. Calibration only raises these defaults."""

    nvidia_mib: float = 800
    amd_mib: float = 2400  # the growth from step 1 to step 40 on the MI250X


def high_moments(case: Case, constants: Constants) -> Moments:
    """Demand with the worst value for everything that is uncertain."""
    sizes = volumes(case, Outlook.HIGH)
    high, actor = demand(case, sizes, constants), sizes.actor
    # Some runs still hold a transfer bucket when the KV cache wakes. It was seen only above 64
    # sequences, and in single seeds, so it belongs in the bound and not in the estimate.
    spike = case.stack.bucket_mib if case.row.max_num_seqs > _MOST_SEQUENCES_WITHOUT_SPIKE else 0
    high = high._replace(
        rollout=high.rollout + spike,
        wake=high.wake + (_update_error_mib(actor) if sizes.lingers else spike),
        gather=high.gather + (_update_error_mib(actor) if sizes.lingers else 0),
        logprob=high.logprob + _ACTIVATION_ERROR * max(map(sum, actor.forward.values())),
        critic=high.critic + _update_error_mib(sizes.critic),
        update=high.update + _update_error_mib(actor),
    )
    if not actor.holes:
        return high
    # Only one measured model is untied. An unsharded root unit left on the GPU would explain its
    # peaks nearly as well as the holes do, so the bound allows for that too.
    error_mib = max(_HOLE_ERROR * actor.holes, actor.loading / 2 - actor.holes)
    return Moments(*(each + error_mib for each in high))


def _update_error_mib(role: RoleVolumes) -> float:
    return _ACTIVATION_ERROR * max(map(sum, role.update.values()), default=0)


def low_moments(case: Case, constants: Constants) -> Moments:
    """Demand with short sequences, and with the allocator's holes only half as large."""
    sizes = volumes(case, Outlook.LOW)
    error_mib = (sizes.actor.holes + sizes.critic.holes) / 2
    return Moments(*(each - error_mib for each in demand(case, sizes, constants)))


def calibrate_allowances(observations: Sequence[Observation]) -> Allowances:
    """Find how far peaks exceed `high_moments` when their own model is left out of calibration."""
    on_nvidia: list[float] = []
    on_amd: list[float] = []
    for model_id in {each.case.model.model_id for each in observations}:
        others = tuple(o for o in observations if o.case.model.model_id != model_id)
        constants = calibrate_constants(others)
        for each in observations:
            if each.case.model.model_id == model_id and each.peak_mib is not None:
                shortfall = each.peak_mib - max(high_moments(each.case, constants))
                (on_amd if each.case.is_amd else on_nvidia).append(shortfall)
    found = [
        round(_SAFETY_FACTOR * largest_but_outliers(mib or [0])) for mib in (on_nvidia, on_amd)
    ]
    return Allowances(*map(max, Allowances(), found))


def largest_but_outliers(values: Sequence[float]) -> float:
    """Take the 98th percentile, so that a spike in one run of fifty does not set every bound."""
    return sorted(values)[math.ceil(_COVERED_SHARE * len(values)) - 1]
