"""How far the model was off at each moment that a user's own measurements are about."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from statistics import median
from typing import NamedTuple

from ...protocols.reading.field_types import release_of
from ...protocols.vocabulary import Label, Stage
from ..memory.moments import STAGE_OF, Moments, startup_check_mib
from ..memory.overheads import Constants
from .bounds import high_moments
from .constants import Observation

# The model has one moment for all passes without gradients, and validation is a generation.
_MODELLED_AS: dict[str, str] = {
    Stage.ACTOR_LOGPROB: Stage.REFERENCE_LOGPROB,
    Stage.CRITIC_VALUES: Stage.REFERENCE_LOGPROB,
    Stage.VALIDATION: Stage.ROLLOUT,
}
# Moments that hold the same allocations have the same error, so they share a mechanism.
_MECHANISM = {"start": "engine", "rollout": "engine", "wake": "engine"}
_FIRST_WITH_OWN_SYNC = (0, 7, 1)  # before this verl, each generation begins with the weight sync
_LEAST_SPAN_MIB = 1000  # between two sizes, before their residuals show a slope and not noise
_SAME_PEAK = 1.01  # figures within this ratio are one peak, which a stage passed on to the next


class Basis(Enum):
    """What a figure says of the moment against which it counts."""

    STAGE = "it is the peak of the moment's stage"
    RUN = "it is the peak of the run, and the model expects that at this moment"
    CEILING = "the moment held no more"
    FLOOR = "the moment needs no less"
    BLAMED = "its stage is unknown or not modelled, so it only widens the highest moment's bound"


class Error(NamedTuple):
    """One measured figure, beside the model's for the moment that it is about."""

    observation: Observation
    moment: str
    basis: Basis
    modelled_mib: float
    residual_mib: float  # measured less modelled
    excess_mib: float  # measured less the bound


def mechanism_of(moment: str) -> str:
    return _MECHANISM.get(moment, moment)


def errors_of(observation: Observation, constants: Constants) -> Iterator[Error]:
    """Each figure counts against the largest of the moments at which it may have been taken."""
    case, modelled = observation.case, observation.moments(constants)._asdict()
    high = high_moments(case, constants)._asdict()

    def error(moments: Sequence[str], mib: float, basis: Basis) -> Error:
        moment = max(moments, key=modelled.__getitem__)
        excess_mib = mib - max(high[each] for each in moments)
        residual_mib = mib - modelled[moment]
        return Error(observation, moment, basis, modelled[moment], residual_mib, excess_mib)

    def moments_in(stage: str | None) -> list[str]:
        stages = {_MODELLED_AS.get(stage or "", stage)}
        if Stage.ROLLOUT in stages and release_of(case.verl_version) < _FIRST_WITH_OWN_SYNC:
            stages.add(Stage.WEIGHT_SYNC)
        return [name for name in Moments._fields if STAGE_OF[name] in stages and modelled[name]]

    peaks: dict[tuple[str, ...], float] = {}
    for stage, mib in observation.stages.items():
        moments = tuple(moments_in(stage))
        if stage == Stage.INITIALIZING and _holds_first_sync(mib, moments, modelled):
            continue  # the weight sync's own figure tells that better
        if moments:
            peaks[moments] = max(mib, peaks.get(moments, 0))
    is_floor, peak_mib = observation.is_floor, observation.peak_mib
    found = [error(x, mib, Basis.FLOOR if is_floor else Basis.STAGE) for x, mib in peaks.items()]
    highest = mechanism_of(max(modelled, key=modelled.__getitem__))
    if [*peaks.values()] == [peak_mib] and mechanism_of(found[0].moment) == highest:
        peaks, found = {}, []  # a lone stage, where the model expects the peak, tells nothing more
    if peak_mib and peak_mib > _SAME_PEAK * max(peaks.values(), default=0):
        # If stages were recorded, the peak lay in one that the model lacks, such as a save.
        basis = Basis.BLAMED if peaks else Basis.FLOOR if is_floor else Basis.RUN
        found.append(error(Moments._fields, peak_mib, basis))
    yield from found
    # No moment can have held more than its stage did, or than the whole run.
    most = dict.fromkeys(Moments._fields if peak_mib else (), peak_mib or 0)
    most |= {moment: mib for moments, mib in peaks.items() for moment in moments}
    for moment, mib in most.items():
        if modelled[moment] > mib and not is_floor:
            yield error([moment], mib, Basis.CEILING)
    if observation.state == Label.MEMORY_FAILURE and not _engine_refused(observation):
        failed = moments_in(observation.failed_stage)
        basis = Basis.FLOOR if failed else Basis.BLAMED
        yield error(failed or Moments._fields, case.capacity_mib + 1, basis)


def _holds_first_sync(mib: float, moments: Sequence[str], modelled: Mapping[str, float]) -> bool:
    """Where the first weight sync is reported as no stage, its peak is the start-up's."""
    start_mib, sync_mib = max(modelled[each] for each in moments), modelled["gather"]
    return sync_mib > start_mib and mib > (start_mib + sync_mib) / 2


def _engine_refused(observation: Observation) -> bool:
    """Whether the model explains a failure by the engine's checks, which come before any peak."""
    case, engine = observation.case, observation.sizes.engine
    is_refused = startup_check_mib(case, observation.sizes) > case.capacity_mib
    at_start = observation.failed_stage in (None, Stage.INITIALIZING)
    return at_start and (is_refused or engine.kv_cache < engine.kv_needed)


class Residuals:
    """One moment's residual as a function of its modelled size."""

    def __init__(self, exact: Sequence[Error], floors: Sequence[Error], is_a_curve: bool) -> None:
        """A curve goes through every size. Otherwise the median holds, which ignores a spike."""
        self._is_a_curve = is_a_curve
        smallest = min((each.modelled_mib for each in exact), default=0)
        by_size: dict[float, list[float]] = defaultdict(list)
        for each in exact:
            by_size[round(each.modelled_mib if is_a_curve else smallest, 3)].append(
                each.residual_mib
            )
        self._points = sorted((size, median(mib)) for size, mib in by_size.items())
        self._floors = [(x.modelled_mib, x.residual_mib) for x in floors if x.residual_mib > 0]
        self._failures = [
            (x.modelled_mib, x.residual_mib)
            for x in floors
            if x.residual_mib > 0 and x.observation.state == Label.MEMORY_FAILURE
        ]

    def at(self, modelled_mib: float) -> float | None:
        """None if no measurement tells. A floor holds from about its own size upwards."""
        found = [mib for size, mib in self._floors if size <= _SAME_PEAK * modelled_mib]
        # A slightly smaller stage does not escape what the model missed in a failure.
        for size, mib in self._failures:
            held, held_mib = max((x for x in self._points if x[0] < size), default=(0, 0))
            if held < modelled_mib < size:
                found.append(held_mib + (mib - held_mib) * (modelled_mib - held) / (size - held))
        if self._points:
            found.append(self.measured_at(modelled_mib))
        return max(found, default=None)

    def measured_at(self, modelled_mib: float) -> float:
        """Without the floors. There must be an exact figure."""
        import numpy as np  # it loads slowly, and most predictions have no measurements

        sizes, residuals = zip(*self._points, strict=True)
        growth_mib, span_mib = 0.0, sizes[-1] - sizes[0]
        if span_mib >= _LEAST_SPAN_MIB:  # an error that grew goes on growing
            slope = max(0, residuals[-1] - residuals[0]) / span_mib
            growth_mib = slope * max(0, modelled_mib - sizes[-1])
        # A pass's error shrinks with its tokens, and no moment can save more than it holds.
        if self._is_a_curve or residuals[0] < 0:
            sizes, residuals = (0, *sizes), (0, *residuals)
        return float(np.interp(modelled_mib, sizes, residuals)) + growth_mib
