"""How far a real peak may lie from the modelled one."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ..memory.case import Case, Outlook
from ..memory.moments import Moments, demand
from ..memory.overheads import TENSORS_ONLY, Constants
from ..memory.volumes import Volumes, volumes
from .constants import Observation, calibrate_constants
from .doubts import Doubt, combined, enlarged, reduced

_SAFETY_FACTOR = 1.5  # a new model may be further off than any of the few that were measured
_COVERED_SHARE = 0.98
_ALLOCATOR_DOUBT = Doubt(units=0.1, activations=0.1)  # twice the actor stage's mean error
_FORMULA_DOUBT = Doubt(units=0.05, activations=0.05)  # as far as torch's own count differs
_NO_DOUBT = Doubt()
_HOLE_ERROR = 0.1
_MOST_SEQUENCES_WITHOUT_SPIKE = 64


class Allowances(NamedTuple):
    """The margin of error that is added to every bound. Calibration only raises these defaults."""

    nvidia_mib: float = 800
    amd_mib: float = 2400  # the growth from step 1 to step 40 on the MI250X


class Extreme(NamedTuple):
    """A run's allocations and its demand, at one end of what is uncertain."""

    sizes: Volumes
    moments: Moments

    @property
    def kv_spare_mib(self) -> float:
        return self.sizes.engine.kv_cache - self.sizes.engine.kv_needed


def ceiling(case: Case, constants: Constants, doubt: Doubt = _NO_DOUBT) -> Extreme:
    """Take the worst value for everything that is uncertain."""
    sizes = enlarged(volumes(case, Outlook.HIGH), combined([_ALLOCATOR_DOUBT, doubt]))
    high, actor = demand(case, sizes, constants), sizes.actor
    # Some runs still hold a transfer bucket when the KV cache wakes. It was seen only above 64
    # sequences, and in single seeds, so it belongs in the bound and not in the estimate.
    if case.row.max_num_seqs > _MOST_SEQUENCES_WITHOUT_SPIKE:
        spike = sizes.engine.bucket
        high = high._replace(
            rollout=high.rollout + spike, wake=high.wake + (0 if sizes.lingers else spike)
        )
    error_mib = doubt.context_mib
    if actor.holes:
        # Only one measured model is untied. An unsharded root unit left on the GPU would explain
        # its peaks nearly as well as the holes do, so the bound allows for that too.
        error_mib += max(_HOLE_ERROR * actor.holes, actor.loading / 2 - actor.holes)
    return Extreme(sizes, Moments(*(mib + error_mib if mib else 0 for mib in high)))


def high_moments(case: Case, constants: Constants) -> Moments:
    return ceiling(case, constants).moments


def calibrated_floor(case: Case, constants: Constants) -> Extreme:
    """On the measured stack: short sequences, and the allocator's holes only half as large."""
    sizes = _with_holes(volumes(case, Outlook.LOW), share=0.5)
    return Extreme(sizes, demand(case, sizes, constants))


def arithmetic_floor(case: Case, doubt: Doubt) -> Extreme:
    """On any other stack: short sequences, and nothing but the tensors that must exist."""
    sizes = reduced(volumes(case, Outlook.LOW), combined([_FORMULA_DOUBT, doubt]))
    sizes = replace(_with_holes(sizes, share=0), lingers=False)
    return Extreme(sizes, demand(case, sizes, TENSORS_ONLY))


def _with_holes(sizes: Volumes, share: float) -> Volumes:
    actor, critic = sizes.actor, sizes.critic
    return replace(
        sizes,
        actor=replace(actor, load_holes=share * actor.load_holes),
        critic=replace(critic, load_holes=share * critic.load_holes),
        transfer=sizes.transfer - (1 - share) * actor.holes,
    )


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
