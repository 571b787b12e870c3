"""Run every method on the published tasks, and calibrate ours afresh inside each."""

from collections.abc import Sequence
from typing import Any

from ...protocols.schema import SealedPrediction
from ..calibration.bounds import Allowances
from ..calibration.constants import Observation
from ..calibration.estimator import Estimator
from ..memory.case import Case
from ..memory.moments import Constants
from ..observations import published_without
from . import baselines
from .decision_replay import RULES, decision_cases, replay
from .scoring import score_tasks
from .tasks import all_tasks
from .unseen_models import score_groups, score_models

# RLVRAMBench's own figures for the methods that we cannot compute exactly. They are only shown.
_PUBLISHED_KEYS = ("correct", "total", "approved_failures", "approved_above_margin", "mae_mib")
_PUBLISHED: dict[str, dict[str, tuple[int | None, ...]]] = {
    "transfer": {"analytic": (366, 400, 0, 12, None)},
    "holdout": {"regression": (79, 90, 4, 7, 2145), "logistic": (71, 90, 0, 5, None)},
}


def _ours_on_transfer(sources: Sequence[Observation], cases: Sequence[Case]) -> baselines.Answers:
    [model_id] = {case.model.model_id for case in cases}
    return baselines.answers_of(Estimator(published_without(model_id), own=sources), cases)


def _ours_on_holdout(sources: Sequence[Observation], cases: Sequence[Case]) -> baselines.Answers:
    return baselines.answers_of(Estimator(sources), cases)


def _ours_uncalibrated(sources: Sequence[Observation], cases: Sequence[Case]) -> baselines.Answers:
    """Use the formulas alone. Their score shows how much the choice of formulas contributes."""
    return baselines.answers_of(Estimator(sources, calibration=(Constants(), Allowances())), cases)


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
        "unseen_model": score_models(),
        "groups": score_groups(),
        "published": {
            kind: {name: dict(zip(_PUBLISHED_KEYS, row, strict=True)) for name, row in rows.items()}
            for kind, rows in _PUBLISHED.items()
        },
    }
