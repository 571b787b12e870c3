"""Every method's predictions for a protocol, for `freeze` to seal."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from ...frameworks.verl.launched import as_launched, stack_overrides
from ...frameworks.verl.overrides import Overrides
from ...frameworks.verl.settings.reading import read_changes
from ...protocols.configuration import Configuration
from ...protocols.planning.plan import Plan
from ...protocols.schema import Protocol, SealedPrediction
from ..launches import cases_of, script_cases
from ..memory.case import Case
from ..metadata.from_checkpoint import ModelFinder
from ..observations import benchmark_observations, calibrated_estimator, own_observations
from ..unmodelled import modelled
from . import baselines

_ByMethod = dict[str, dict[str, SealedPrediction]]  # and then by configuration_id
_BASELINES = (baselines.source_copy, baselines.donor_copy, baselines.regression, baselines.logistic)


def predictions_to_seal(
    rows: Iterable[Configuration],
    calibrate: Iterable[str | Path] = (),
    protocol: Protocol | None = None,
) -> _ByMethod:
    """Predict these rows with every method, as they would run under the protocol's overrides.

    A copying method with nothing to copy predicts `unresolved`. Raises InputError for a model that
    cannot be found, and for what is not modelled.
    """
    overrides, revision, find_model = [], None, ModelFinder({})
    if protocol:
        overrides = stack_overrides(protocol.verl_overrides, protocol.allocation_nodes)
        revision = protocol.model_revision
    launched = [as_launched(row, Overrides(overrides)) for row in rows]
    cases = cases_of(launched, modelled(read_changes(overrides))[1], find_model, revision)
    return _sealed(cases, calibrate, find_model)


def script_predictions_to_seal(
    plan: Plan, site_variables: Mapping[str, str], calibrate: Iterable[str | Path] = ()
) -> _ByMethod:
    """Predict the rows of a protocol with a `script`, with every method."""
    find_model = ModelFinder({})
    cases = script_cases(plan, find_model, site_variables=site_variables)
    return _sealed(cases, calibrate, find_model)


def _sealed(
    cases: list[Case], calibrate: Iterable[str | Path], find_model: ModelFinder
) -> _ByMethod:
    own = own_observations(calibrate, find_model)
    ours = baselines.answers_of(calibrated_estimator(own), cases)
    measured = [*(each for each in own if each.is_whole_run), *benchmark_observations()]
    answers = {"rlvram": ours} | {each.__name__: each(measured, cases) for each in _BASELINES}
    marks = [{"retrospective": each.retrospective} for each in ours]
    sealed: _ByMethod = {method: {} for method in answers}
    for method, given in answers.items():
        for case, answer, mark in zip(cases, given, marks, strict=True):
            sealed[method][case.row.configuration_id] = answer.model_copy(update=mark)
    return sealed
