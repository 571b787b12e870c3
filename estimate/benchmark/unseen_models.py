"""Estimate the accuracy on a new model: predict each published row without its model's rows."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from statistics import fmean
from typing import Any

from ...protocols.vocabulary import Label, Stage
from ..calibration.constants import Observation
from ..calibration.estimator import Estimator
from ..observations import benchmark_observations, published_observations, published_without
from .baselines import answers_of
from .scoring import score_pairs


def score_models() -> dict[str, Any]:
    """Score each model, over the rows of RLVRAMBench's own tasks."""
    return _scores((each.case.model.model_id, each) for each in benchmark_observations())


def score_groups() -> dict[str, Any]:
    """Score all published rows, by GPU and adaptation."""
    return _scores((_group(each), each) for each in published_observations())


def _group(observation: Observation) -> str:
    case = observation.case
    return "mi250x" if case.is_amd else f"a100_{case.row.adaptation}"


def _scores(named: Iterable[tuple[str, Observation]]) -> dict[str, Any]:
    groups = defaultdict(list)
    for name, each in named:
        groups[name].append(each)
    return {name: _score(groups[name]) for name in sorted(groups)}


@cache
def _estimator_without(model_id: str) -> Estimator:
    return Estimator(published_without(model_id))


def _score(targets: list[Observation]) -> dict[str, Any]:
    pairs, stage_errors = [], defaultdict(list)
    for truth in targets:
        estimator = _estimator_without(truth.case.model.model_id)
        pairs.append((answers_of(estimator, [truth.case])[0], truth))
        stages = estimator.predict(truth.case).stages
        for stage, mib in truth.stages.items():
            # The measured start-up includes the first weight sync, so ours cannot be compared.
            if stage != Stage.INITIALIZING:
                stage_errors[stage].append(abs(stages[stage] / mib - 1))
    fitting = [truth.state for answer, truth in pairs if answer.verdict == "fits"]
    return score_pairs(pairs) | {
        "usable": sum(each.state == Label.WITHIN_MARGIN for each in targets),
        "fits_usable": fitting.count(Label.WITHIN_MARGIN),
        "fits_wrongly": len(fitting) - fitting.count(Label.WITHIN_MARGIN),
        "stages": {
            stage: {"mean_relative_error": round(fmean(errors), 4), "scored": len(errors)}
            for stage, errors in stage_errors.items()
        },
    }
