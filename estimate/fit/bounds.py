"""How far a real peak may lie from the modelled one."""

from collections.abc import Sequence

from ..memory.lengths import optimistic_lengths, pessimistic_lengths
from ..memory.moments import Constants, Moments, demand
from ..memory.volumes import Case, volumes
from .constants import Observation, fit_constants

_SAFETY_FACTOR = 1.5  # a handful of models cannot show the worst that another may do
_LEAST_ALLOWANCE_MIB = 800
_ACTIVATION_DOUBT = 0.2  # activations rarely set a measured peak, so the fit barely checks them
_HOLE_DOUBT = 0.1
_MOST_SEQUENCES_WITHOUT_SPIKE = 64


def high_moments(case: Case, constants: Constants) -> Moments:
    """Demand with the worst value for everything that is uncertain."""
    engine, actor = volumes(case, pessimistic_lengths(case.row))
    high = demand(case, engine, actor, constants)
    # Some runs still hold a transfer bucket when the KV cache wakes. It was seen only above 64
    # sequences, and in single seeds, so it belongs in the bound and not in the estimate.
    spike = case.stack.bucket_mib * (case.row.max_num_seqs > _MOST_SEQUENCES_WITHOUT_SPIKE)
    high = high._replace(
        rollout=high.rollout + spike,
        wake=high.wake + spike,
        logprob=high.logprob + _ACTIVATION_DOUBT * actor.logprob,
        update=high.update + _ACTIVATION_DOUBT * actor.update,
    )
    if case.model.tie_word_embeddings or case.row.parameter_offload:
        return high
    # Only one measured model is untied. An unsharded root unit left on the GPU would explain its
    # peaks nearly as well as the holes do, so the bound allows for that too.
    doubt = max(_HOLE_DOUBT * actor.load_holes, actor.root - actor.load_holes)
    return Moments(*(each + doubt for each in high))


def low_moments(case: Case, constants: Constants) -> Moments:
    """Demand with short sequences, and with the allocator's holes only half as large."""
    engine, actor = volumes(case, optimistic_lengths(case.row))
    low = demand(case, engine, actor, constants)
    doubt = 0 if case.row.parameter_offload else actor.load_holes / 2
    return Moments(*(each - doubt for each in low))


def calibrate_allowance(observations: Sequence[Observation]) -> float:
    """The most that any peak passed `high_moments` with its model left out of the fit, enlarged."""
    shortfall = 0.0
    for model_id in {each.case.model.model_id for each in observations}:
        others = tuple(o for o in observations if o.case.model.model_id != model_id)
        constants = fit_constants(others)
        for each in observations:
            if each.case.model.model_id == model_id and each.peak_mib is not None:
                shortfall = max(shortfall, each.peak_mib - max(high_moments(each.case, constants)))
    return max(_LEAST_ALLOWANCE_MIB, _SAFETY_FACTOR * shortfall)
