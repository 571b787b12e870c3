"""Every method's predictions for a protocol, for `freeze` to seal."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from ...frameworks.verl.launched import as_launched
from ...frameworks.verl.overrides import Overrides
from ...frameworks.verl.read_settings import read_changes
from ...protocols.configuration import Configuration
from ...protocols.planning.plan import Plan
from ...protocols.schema import SealedPrediction
from ..inputs import cases_of
from ..launches import script_cases
from ..memory.case import Case
from ..metadata.from_checkpoint import ModelFinder
from ..observations import benchmark_observations, calibrated_estimator, own_observations
from . import baselines

_BASELINES = (baselines.source_copy, baselines.donor_copy, baselines.regression, baselines.logistic)


def predictions_to_seal(
    configurations: Iterable[Configuration],
    revision: str | None = None,
    calibrate: Iterable[str | Path] = (),
    overrides: Sequence[str] = (),
) -> dict[str, dict[str, SealedPrediction]]:
    """By method, then configuration_id. `overrides` are the protocol's verl_overrides.

    A copy with nothing to copy predicts `unresolved`. Raises InputError for a model that cannot
    be found, and for what is not modelled.
    """
    find_model = ModelFinder({})
    rows = [as_launched(row, Overrides(overrides)) for row in configurations]
    cases = cases_of(rows, read_changes(overrides)[1], find_model, revision)
    return _sealed(cases, calibrate, find_model)


def script_predictions_to_seal(
    plan: Plan, calibrate: Iterable[str | Path] = ()
) -> dict[str, dict[str, SealedPrediction]]:
    """Likewise, for a protocol with a `script`."""
    find_model = ModelFinder({})
    return _sealed(script_cases(plan, find_model), calibrate, find_model)


def _sealed(
    cases: list[Case], calibrate: Iterable[str | Path], find_model: ModelFinder
) -> dict[str, dict[str, SealedPrediction]]:
    own = own_observations(calibrate, find_model)
    ours = baselines.answers_of(calibrated_estimator(own), cases)
    measured = [*own, *benchmark_observations()]
    answers = {"rlvram": ours} | {each.__name__: each(measured, cases) for each in _BASELINES}
    marks = [{"retrospective": each.retrospective} for each in ours]
    sealed: dict[str, dict[str, SealedPrediction]] = {method: {} for method in answers}
    for method, given in answers.items():
        for case, answer, mark in zip(cases, given, marks, strict=True):
            sealed[method][case.row.configuration_id] = answer.model_copy(update=mark)
    return sealed
