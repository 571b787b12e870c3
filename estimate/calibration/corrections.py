"""Shift predictions by what related measurements show."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from statistics import median

from ...protocols.vocabulary import Label
from ..gpus import find_gpu
from ..memory.case import Case
from ..memory.moments import Moments, demand, startup_check_mib
from ..memory.overheads import Constants
from ..memory.volumes import volumes
from .bounds import high_moments, largest_but_outliers
from .constants import Observation
from .coverage import device_of
from .own_errors import Basis, Error, Residuals, errors_of, mechanism_of

_PASSES = ("reward", "logprob", "critic", "update")  # their peak depends on the batch that comes
_SAME_CARD_SHARE = 0.02  # drivers report slightly different totals for one card


@dataclass(frozen=True)
class Shift:
    """What is added to one moment's estimate, and to its upper and lower bound."""

    estimate_mib: float = 0
    upper_mib: float = 0
    lower_mib: float = 0
    from_own: bool = False  # from the user's own measurements


class Corrections:
    """The errors that calibration leaves, by device, model and moment.

    Those of a user's own measurements also apply to other models.
    """

    def __init__(
        self, constants: Constants, sources: Sequence[Observation], own: Sequence[Observation]
    ) -> None:
        self._constants, self._published = constants, sources
        self._by_model: dict[str, dict[object, Shift]] = {}
        self._own: dict[object, list[Error]] = defaultdict(list)
        for each in own:
            self._own[_kind(each.case)] += errors_of(each, constants)
        self._evidence: dict[object, _Evidence | None] = {}

    def shifts(self, case: Case) -> list[Shift]:
        """Return the shift of each moment, in the order of `Moments`."""
        model_id, kind = case.model.model_id, _kind(case)
        if model_id not in self._by_model:
            rows = [each for each in self._published if each.case.model.model_id == model_id]
            self._by_model[model_id] = _published_shifts(self._constants, rows)
        published = self._by_model[model_id]
        shifts = [published.get((kind, mechanism_of(name)), Shift()) for name in Moments._fields]
        if kind in self._own:
            modelled = demand(case, volumes(case), self._constants)
            high = high_moments(case, self._constants)
            for index, (name, mib) in enumerate(modelled._asdict().items()):
                if mib and (evidence := self._about(kind, case.model.parameter_count, name)):
                    shifts[index] = evidence.shift(case, mib, high[index], shifts[index])
        return shifts

    def _about(self, kind: object, parameters: int, moment: str) -> "_Evidence | None":
        """A model is known by its size, since a run may name a folder or a fine-tuned copy."""
        key = kind, parameters, moment
        if key not in self._evidence:
            errors = [x for x in self._own[kind] if mechanism_of(x.moment) == mechanism_of(moment)]
            same = [x for x in errors if x.observation.case.model.parameter_count == parameters]
            self._evidence[key] = _Evidence(moment, errors, same) if errors else None
        return self._evidence[key]


class _Evidence:
    """What a user's measurements say of one moment of one model."""

    def __init__(self, moment: str, errors: list[Error], of_model: list[Error]) -> None:
        """`errors` are those of the moment's mechanism, and `of_model` this model's among them."""
        self._is_a_pass = moment in _PASSES
        here = [each for each in of_model if each.moment == moment]
        staged, related = _with(here, Basis.STAGE), _with(of_model, Basis.STAGE, Basis.RUN)
        measured = staged or related or _with(here, Basis.CEILING)
        exact = measured or _with(errors, Basis.STAGE, Basis.RUN)
        is_a_curve = self._is_a_pass and bool(staged)
        self._residuals = Residuals(exact, _with(here, Basis.FLOOR), is_a_curve)
        # A run that recorded this moment's stage says nothing more of it through a related one.
        recorded = {each.observation for each in staged}
        bounding = [
            each
            for each in (of_model if measured else errors)
            if each.moment == moment or each.observation not in recorded
        ]
        self._excess_mib = max(each.excess_mib for each in bounding)
        runs = set() if self._is_a_pass else {each.observation for each in measured}
        self._runs = [(run, _layout(run.case)) for run in runs if run.is_whole_run and run.peak_mib]

    def shift(self, case: Case, modelled_mib: float, high_mib: float, usual: Shift) -> Shift:
        residual_mib = self._residuals.at(modelled_mib)
        estimate_mib = usual.estimate_mib if residual_mib is None else residual_mib
        upper_mib = max(estimate_mib, self._excess_mib)
        if self._is_a_pass:  # the bound is for a fuller batch
            upper_mib = max(upper_mib, self._residuals.at(high_mib) or 0)
        steps, layout = case.row.total_training_steps, _layout(case)
        if any(run.vouches_for(steps) and own == layout for run, own in self._runs):
            # A floor, such as another run's failure, does not show that this run needs as much.
            lower_mib = self._residuals.measured_at(modelled_mib)
            return Shift(estimate_mib, upper_mib, lower_mib, from_own=True)
        # Anything else may widen the bounds, but is too weak a reason to narrow them.
        upper_mib, lower_mib = max(upper_mib, usual.upper_mib), min(estimate_mib, usual.lower_mib)
        has_moved = (estimate_mib, upper_mib) != (usual.estimate_mib, usual.upper_mib)
        return Shift(estimate_mib, upper_mib, lower_mib, from_own=has_moved)


def _with(errors: list[Error], *bases: Basis) -> list[Error]:
    return [each for each in errors if each.basis in bases]


def _kind(case: Case) -> object:
    """Errors carry over only between runs with the same GPU, adaptation and algorithm."""
    device = _known_card(case.gpu.name, case.capacity_mib) or device_of(case)
    return device, case.row.adaptation, case.row.algorithm


@cache
def _known_card(name: str, capacity_mib: int) -> tuple[str, int] | None:
    known = find_gpu(name)
    if known and math.isclose(known.capacity_mib, capacity_mib, rel_tol=_SAME_CARD_SHARE):
        return known.name, known.capacity_mib
    return None


def _layout(case: Case) -> object:
    """What must be alike before a run that needed less than modelled lowers another's bound."""
    row, software = case.row, (case.release, case.stack.engine, case.row.strategy)
    offload = row.parameter_offload, row.optimizer_offload, row.free_cache_engine
    return software, offload, row.gpu_count, row.rollout_tp_size


def _published_shifts(constants: Constants, rows: Sequence[Observation]) -> dict[object, Shift]:
    """The published rows are many and alike, so each mechanism takes their median residual."""
    residuals: dict[object, list[float]] = defaultdict(list)
    excesses: dict[object, list[float]] = defaultdict(list)
    for each in rows:
        case, moments = each.case, each.moments(constants)
        reached = each.peak_mib or _unexplained_failure_mib(each, max(moments))
        if reached is None:
            continue
        key = _kind(case), mechanism_of(Moments._fields[moments.index(max(moments))])
        excesses[key].append(reached - max(high_moments(case, constants)))
        if each.peak_mib:
            residuals[key].append(each.peak_mib - max(moments))
    typical = {key: median(residuals[key] or [0]) for key in excesses}
    return {
        key: Shift(mib, max(mib, largest_but_outliers(excesses[key])), mib)
        for key, mib in typical.items()
    }


def _unexplained_failure_mib(observation: Observation, modelled_mib: float) -> float | None:
    """A failure that the model did not foresee needed at least the whole device."""
    case = observation.case
    modelled_mib = max(modelled_mib, startup_check_mib(case, observation.sizes))
    if observation.state != Label.MEMORY_FAILURE or modelled_mib > case.capacity_mib:
        return None
    engine = observation.sizes.engine
    return case.capacity_mib if engine.kv_cache >= engine.kv_needed else None
