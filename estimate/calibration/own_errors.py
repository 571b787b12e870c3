"""How far the model was off at each moment that a user's own measurements are about."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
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
    **({} if Stage.VALIDATION in STAGE_OF.values() else {Stage.VALIDATION: Stage.ROLLOUT}),
}
_FIRST_WITH_OWN_SYNC = (0, 7, 1)  # before this verl, each generation begins with the weight sync
_LEAST_SPAN_MIB = 1000  # between two sizes, before their residuals show a slope and not noise
_SAME_PEAK = 1.01  # figures within this ratio are one peak, which a stage passed on to the next


class Error(NamedTuple):
    """One measured figure, beside the model's for the moment that it is about."""

    observation: Observation
    moment: str
    modelled_mib: float
    residual_mib: float | None  # measured less modelled; None if it is too unsure for an estimate
    excess_mib: float  # measured less the bound
    is_floor: bool  # the true residual may be larger


def errors_of(observation: Observation, constants: Constants) -> Iterator[Error]:
    """Each figure counts against the largest of the moments at which it may have been taken."""
    case, modelled = observation.case, observation.moments(constants)._asdict()
    high = high_moments(case, constants)._asdict()

    def error(moments: Sequence[str], mib: float, is_floor: bool) -> Error:
        moment = max(moments, key=modelled.__getitem__)
        excess_mib = mib - max(high[each] for each in moments)
        residual_mib = mib - modelled[moment]
        return Error(observation, moment, modelled[moment], residual_mib, excess_mib, is_floor)

    def moments_in(stage: str | None) -> list[str]:
        stages = {_MODELLED_AS.get(stage or "", stage)}
        if Stage.ROLLOUT in stages and release_of(case.verl_version) < _FIRST_WITH_OWN_SYNC:
            stages.add(Stage.WEIGHT_SYNC)
        return [name for name in Moments._fields if STAGE_OF[name] in stages and modelled[name]]

    peaks: dict[tuple[str, ...], float] = {}
    for stage, mib in observation.stages.items():
        if moments := tuple(moments_in(stage)):
            peaks[moments] = max(mib, peaks.get(moments, 0))
    found = [error(moments, mib, observation.is_floor) for moments, mib in peaks.items()]
    peak_mib = observation.peak_mib
    if peak_mib and peak_mib > _SAME_PEAK * max(peaks.values(), default=0):
        # If stages were recorded, the peak lay in one that the model lacks, such as a save.
        found.append(error(Moments._fields, peak_mib, observation.is_floor or bool(peaks)))
    # No other moment can have held more than its stage did, or than the whole run.
    most = dict.fromkeys(Moments._fields if peak_mib else (), peak_mib or 0)
    most |= {moment: mib for moments, mib in peaks.items() for moment in moments}
    counted = {each.moment for each in found if not each.is_floor}
    for moment, mib in most.items():
        if modelled[moment] > mib and moment not in counted and not observation.is_floor:
            found.append(error([moment], mib, is_floor=False))
    yield from found
    if observation.state == Label.MEMORY_FAILURE and not _engine_refused(observation):
        failed = moments_in(observation.failed_stage)
        failure = error(failed or Moments._fields, case.capacity_mib + 1, is_floor=True)
        yield failure if failed else failure._replace(residual_mib=None)


def _engine_refused(observation: Observation) -> bool:
    """Whether the model explains a failure by the engine's checks, which come before any peak."""
    case, engine = observation.case, observation.sizes.engine
    is_refused = startup_check_mib(case, observation.sizes) > case.capacity_mib
    at_start = observation.failed_stage in (None, Stage.INITIALIZING)
    return at_start and (is_refused or engine.kv_cache < engine.kv_needed)


class Residuals:
    """One moment's residual as a function of its modelled size, through the measured ones."""

    def __init__(self, errors: Sequence[Error], is_a_pass: bool) -> None:
        self._is_a_pass = is_a_pass
        exact: dict[float, list[float]] = defaultdict(list)
        floors: dict[float, float] = {}
        for each in errors:
            size, mib = round(each.modelled_mib), each.residual_mib
            if mib is not None and each.is_floor:
                floors[size] = max(mib, floors.get(size, mib))
            elif mib is not None:
                exact[size].append(mib)
        self._points = {size: median(mib) for size, mib in exact.items()}
        self._points |= {size: mib for size, mib in floors.items() if mib > (self.at(size) or 0)}

    def at(self, modelled_mib: float) -> float | None:
        """None if no measurement tells."""
        if not self._points:
            return None
        import numpy as np  # it loads slowly, and most predictions have no measurements

        sizes, residuals = zip(*sorted(self._points.items()), strict=True)
        growth_mib, span_mib = 0.0, sizes[-1] - sizes[0]
        if self._is_a_pass and span_mib >= _LEAST_SPAN_MIB:  # an error that grew goes on growing
            slope = max(0, residuals[-1] - residuals[0]) / span_mib
            growth_mib = slope * max(0, modelled_mib - sizes[-1])
        # A pass's error shrinks with its tokens, and no moment can save more than it holds.
        if self._is_a_pass or residuals[0] < 0:
            sizes, residuals = (0, *sizes), (0, *residuals)
        return float(np.interp(modelled_mib, sizes, residuals)) + growth_mib
