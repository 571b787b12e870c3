"""Run every method on the published tasks, and calibrate ours afresh inside each."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import groupby
from operator import attrgetter
from statistics import fmean
from typing import Any

from ...protocols.schema import SealedPrediction
from ...protocols.vocabulary import Label, Stage
from ..calibration.bounds import Allowances
from ..calibration.constants import Observation
from ..calibration.estimator import Estimator
from ..memory.case import Case
from ..memory.overheads import Constants
from ..observations import benchmark_observations, published_observations, published_without
from . import baselines
from .baselines import answers_of
from .decision_replay import RULES, decision_cases, replay
from .scoring import score_pairs, score_tasks
from .tasks import all_tasks

# RLVRAMBench's own figures for the methods that we cannot compute exactly. They are only shown.
_PUBLISHED_KEYS = ("correct", "total", "approved_failures", "approved_above_margin", "mae_mib")
_PUBLISHED: dict[str, dict[str, tuple[int | None, ...]]] = {
    "transfer": {"analytic": (366, 400, 0, 12, None)},
    "holdout": {"regression": (79, 90, 4, 7, 2145), "logistic": (71, 90, 0, 5, None)},
}


def _ours_on_transfer(sources: Sequence[Observation], cases: Sequence[Case]) -> baselines.Answers:
    [model_id] = {case.model.model_id for case in cases}
    return answers_of(Estimator(published_without(model_id), own=sources), cases)


def _ours_on_holdout(sources: Sequence[Observation], cases: Sequence[Case]) -> baselines.Answers:
    return answers_of(Estimator(sources), cases)


def _ours_uncalibrated(sources: Sequence[Observation], cases: Sequence[Case]) -> baselines.Answers:
    """Use the formulas alone. Their score shows how much the choice of formulas contributes."""
    return answers_of(Estimator(sources, calibration=(Constants(), Allowances())), cases)


METHODS: dict[str, dict[str, baselines.Method]] = {
    "transfer": {
        "source_copy": baselines.source_copy,
        "rlvram": _ours_on_transfer,
        "rlvram_unfitted": _ours_uncalibrated,
    },
    "holdout": {
        "donor_copy": baselines.donor_copy,
        "regression": baselines.regression,
        "logistic": baselines.logistic,
        "rlvram": _ours_on_holdout,
        "rlvram_unfitted": _ours_uncalibrated,
    },
}


def run_benchmark() -> dict[str, Any]:
    results: dict[str, Any] = {}
    for kind, tasks in all_tasks().items():
        results[kind] = {}
        for name, method in METHODS[kind].items():
            answers: dict[str, SealedPrediction] = {}
            for task in tasks:
                given = method(task.sources, [each.case for each in task.targets])
                answers.update(zip(task.queries, given, strict=True))
            results[kind][name] = score_tasks(tasks, answers)
    cases = decision_cases()
    return results | {
        "decision": {name: replay(rule, cases) for name, rule in RULES.items()},
        "unseen_model": _unseen_model_scores(
            benchmark_observations(), attrgetter("case.model.model_id")
        ),
        "groups": _unseen_model_scores(published_observations(), _group),
        "actor_stage": _actor_stage_scores(),
        "published": {
            kind: {name: dict(zip(_PUBLISHED_KEYS, row, strict=True)) for name, row in rows.items()}
            for kind, rows in _PUBLISHED.items()
        },
    }


def _group(observation: Observation) -> str:
    case = observation.case
    return "mi250x" if case.is_amd else f"a100_{case.row.adaptation}"


def _unseen_model_scores(
    rows: Iterable[Observation], group_of: Callable[[Observation], str]
) -> dict[str, Any]:
    """Estimate the accuracy on a new model: predict each row without any row of its own model."""
    groups = groupby(sorted(rows, key=group_of), group_of)
    return {name: _score(list(group)) for name, group in groups}


@cache
def _estimator_without(model_id: str) -> Estimator:
    return Estimator(published_without(model_id))


def _actor_stage_scores() -> dict[str, Any]:
    """The error of the actor's stage for each model and GPU, with that model left out."""
    errors: dict[str, list[float]] = defaultdict(list)
    for truth in published_observations():
        if mib := truth.stages.get(Stage.ACTOR_UPDATE):
            case = truth.case
            stages = _estimator_without(case.model.model_id).predict(case).stages
            group = f"{case.model.model_id} on {case.gpu.name}"
            errors[group].append(stages[Stage.ACTOR_UPDATE] / mib - 1)
    groups = dict(sorted(errors.items())) | {"all": [x for each in errors.values() for x in each]}
    return {
        name: {
            "mean_relative_error": round(fmean(map(abs, each)), 4),
            "bias": round(fmean(each), 4),
            "worst": round(sorted(each, key=abs)[-1], 4),
            "scored": len(each),
        }
        for name, each in groups.items()
    }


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
