"""Every method's predictions for a protocol, for `freeze` to seal."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from ...protocols.configuration import Configuration
from ...protocols.schema import SealedPrediction
from ...protocols.verl.read_settings import read_changes
from ..inputs import cases_of
from ..metadata.from_checkpoint import ModelFinder
from ..observations import calibrated_estimator, own_observations, published_observations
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
    cases = cases_of(configurations, read_changes(overrides)[1], find_model, revision)
    own = own_observations(calibrate, find_model)
    ours = baselines.answers_of(calibrated_estimator(own), cases)
    measured = [*own, *published_observations()]
    answers = {"rlvram": ours} | {each.__name__: each(measured, cases) for each in _BASELINES}
    marks = [{"retrospective": each.retrospective} for each in ours]
    sealed: dict[str, dict[str, SealedPrediction]] = {method: {} for method in answers}
    for method, given in answers.items():
        for case, answer, mark in zip(cases, given, marks, strict=True):
            sealed[method][case.row.configuration_id] = answer.model_copy(update=mark)
    return sealed
