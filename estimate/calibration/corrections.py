"""Shift predictions by what related measurements show."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from ...protocols.vocabulary import Label
from ..memory.case import Case
from ..memory.moments import Moments, startup_check_mib
from ..memory.overheads import Constants
from .bounds import high_moments, largest_but_outliers
from .constants import Observation
from .coverage import device_of

# Moments that hold the same allocations have the same error, so they share a mechanism.
_MECHANISM = {"start": "engine", "rollout": "engine", "wake": "engine"}


@dataclass(frozen=True)
class Shift:
    """What is added to one moment's estimate and to its upper bound."""

    estimate_mib: float = 0
    upper_mib: float = 0
    from_own: bool = False  # from the user's own measurements


class Corrections:
    """The errors that calibration leaves, by device, model and mechanism.

    Those of a user's own measurements also apply to other models.
    """

    def __init__(
        self, constants: Constants, sources: Sequence[Observation], own: Sequence[Observation]
    ) -> None:
        self._constants, self._published = constants, sources
        self._own = _shifts(constants, own, from_own=True)
        self._by_model: dict[str, dict[object, Shift]] = {}

    def shifts(self, case: Case) -> list[Shift]:
        """Return the shift of each moment, in the order of `Moments`."""
        return [self._shift(case, _MECHANISM.get(moment, moment)) for moment in Moments._fields]

    def _shift(self, case: Case, mechanism: str) -> Shift:
        model_id = case.model.model_id
        same_model = (_kind(case), model_id, mechanism)
        if own := self._own.get(same_model):
            return own
        if model_id not in self._by_model:
            rows = [each for each in self._published if each.case.model.model_id == model_id]
            self._by_model[model_id] = _shifts(self._constants, rows, from_own=False)
        usual = self._by_model[model_id].get(same_model, Shift())
        if other := self._own.get((_kind(case), None, mechanism)):
            # Another model's rows may raise the bound, but are too weak a reason to lower it.
            return Shift(other.estimate_mib, max(usual.upper_mib, other.upper_mib), from_own=True)
        return usual


def _kind(case: Case) -> object:
    """Errors carry over only between runs with the same GPU, adaptation and algorithm."""
    return device_of(case), case.row.adaptation, case.row.algorithm


def _shifts(
    constants: Constants, observations: Sequence[Observation], from_own: bool
) -> dict[object, Shift]:
    residuals: dict[object, list[float]] = defaultdict(list)
    excesses: dict[object, list[float]] = defaultdict(list)
    for each in observations:
        case, moments = each.case, each.moments(constants)
        reached = each.peak_mib or _unexplained_failure_mib(each, max(moments))
        if reached is None:
            continue
        moment = Moments._fields[moments.index(max(moments))]
        for model_id in (case.model.model_id, *([None] if from_own else [])):
            key = (_kind(case), model_id, _MECHANISM.get(moment, moment))
            excesses[key].append(reached - max(high_moments(case, constants)))
            if each.peak_mib:
                residuals[key].append(each.peak_mib - max(moments))
    typical = {key: median(residuals[key] or [0]) for key in excesses}
    worst = {
        key: max(mib) if from_own else largest_but_outliers(mib) for key, mib in excesses.items()
    }
    return {key: Shift(mib, max(mib, worst[key]), from_own) for key, mib in typical.items()}


def _unexplained_failure_mib(observation: Observation, modelled_mib: float) -> float | None:
    """A failure that the model did not foresee needed at least the whole device."""
    case = observation.case
    modelled_mib = max(modelled_mib, startup_check_mib(case, observation.sizes))
    if observation.state != Label.MEMORY_FAILURE or modelled_mib > case.capacity_mib:
        return None
    engine = observation.sizes.engine
    return case.capacity_mib if engine.kv_cache >= engine.kv_needed else None
