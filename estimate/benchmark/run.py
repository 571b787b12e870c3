"""Run every method on the published tasks, refitting ours inside each."""

from collections.abc import Sequence
from typing import Any

from ...protocols.schema import SealedPrediction
from ...protocols.vocabulary import Label
from ..fit.constants import Observation
from ..fit.estimator import Estimator
from ..memory.volumes import Case
from ..observations import published_observations, published_without
from . import baselines
from .decision_replay import RULES, decision_cases, replay
from .scoring import score_pairs, score_tasks
from .tasks import all_tasks

# RLVRAMBench's own figures for the methods that we cannot compute exactly. Only ever displayed.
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


METHODS: dict[str, dict[str, baselines.Method]] = {
    "transfer": {"source_copy": baselines.source_copy, "rlvram": _ours_on_transfer},
    "holdout": {
        "donor_copy": baselines.donor_copy,
        "regression": baselines.regression,
        "logistic": baselines.logistic,
        "rlvram": _ours_on_holdout,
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
        "unseen_model": _leave_one_model_out(),
        "published": {
            kind: {name: dict(zip(_PUBLISHED_KEYS, row, strict=True)) for name, row in rows.items()}
            for kind, rows in _PUBLISHED.items()
        },
    }


def _leave_one_model_out() -> dict[str, Any]:
    """Every published row, predicted with nothing of its own model: what a new model may expect."""
    scores = {}
    for model_id in sorted({each.case.model.model_id for each in published_observations()}):
        others = published_without(model_id)
        targets = [each for each in published_observations() if each not in others]
        answers = baselines.answers_of(Estimator(others), [each.case for each in targets])
        pairs = list(zip(answers, targets, strict=True))
        fitting = [truth.state for answer, truth in pairs if answer.verdict == "fits"]
        scores[model_id] = score_pairs(pairs) | {
            "usable": sum(each.state == Label.WITHIN_MARGIN for each in targets),
            "fits_usable": fitting.count(Label.WITHIN_MARGIN),
            "fits_wrongly": len(fitting) - fitting.count(Label.WITHIN_MARGIN),
        }
    return scores
