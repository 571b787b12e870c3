"""The methods that RLVRAMBench compares with. Each answers cases from measured observations.

The copies follow the published rules exactly. The regression and the logistic classifier are our
approximations: their features were not published.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize, nnls
from scipy.special import log_softmax

from ...protocols.schema import SealedPrediction
from ...protocols.vocabulary import Label
from ..calibration.constants import Observation
from ..calibration.coverage import device_of
from ..calibration.estimator import Estimator
from ..memory.case import Case
from ..memory.moments import startup_check_mib
from ..memory.volumes import volumes

Answers = list[SealedPrediction]  # one for each case
Method = Callable[[Sequence[Observation], Sequence[Case]], Answers]


def answers_of(estimator: Estimator, cases: Sequence[Case]) -> Answers:
    """Our own method's predictions, in the form that every method shares."""
    return [
        SealedPrediction(**{key: getattr(prediction, key) for key in SealedPrediction.model_fields})
        for prediction in map(estimator.predict, cases)
    ]


def source_copy(sources: Sequence[Observation], cases: Sequence[Case]) -> Answers:
    """Copy the source at the same level; among several, the one with most settings in common."""

    def distance(case: Case, source: Case) -> tuple[bool, int]:
        theirs = source.row.settings()
        differing = sum(theirs.get(key) != value for key, value in case.row.settings().items())
        return source.model.model_id != case.model.model_id, differing

    return [_copy(case, sources, distance) for case in cases]


def donor_copy(donors: Sequence[Observation], cases: Sequence[Case]) -> Answers:
    """Copy another model at the same workload and level: by GPU count, family, then size."""

    def distance(case: Case, donor: Case) -> tuple[bool, bool, float]:
        return (
            donor.row.gpu_count != case.row.gpu_count,
            donor.model.model_id.split("/")[0] != case.model.model_id.split("/")[0],
            abs(math.log(donor.model.parameter_count / case.model.parameter_count)),
        )

    def eligible(case: Case) -> list[Observation]:
        return [
            each
            for each in donors
            if each.case.row.workload_id == case.row.workload_id
            and each.case.model.model_id != case.model.model_id
        ]

    return [_copy(case, eligible(case), distance) for case in cases]


def _copy(
    case: Case, donors: Sequence[Observation], distance: Callable[[Case, Case], tuple[float, ...]]
) -> SealedPrediction:
    alike = [each for each in donors if _level(each.case) == _level(case)]
    if not alike:
        return SealedPrediction(predicted_state=Label.UNRESOLVED)
    donor = min(alike, key=lambda each: distance(case, each.case))
    return SealedPrediction(predicted_state=donor.state, peak_mib=donor.peak_mib)


def _level(case: Case) -> object:
    """What RLVRAMBench calls a level: the settings that trade memory for speed, on one device."""
    row = case.row
    sharing = row.vllm_gpu_memory_utilization, row.parameter_offload, row.free_cache_engine
    return row.actor_micro_batch, sharing, device_of(case), row.adaptation, row.algorithm


def regression(measured: Sequence[Observation], cases: Sequence[Case]) -> Answers:
    """Non-negative least squares of the peak on memory volumes, with a start-up guard."""
    completed = [each for each in measured if each.peak_mib is not None]
    peaks = [each.peak_mib for each in completed]
    weights, _ = nnls(_features([each.case for each in completed]), peaks)
    answers = []
    for case, peak in zip(cases, _features(cases) @ weights, strict=True):
        state = case.label_at(peak)
        if startup_check_mib(case, volumes(case)) > case.capacity_mib:
            state = Label.MEMORY_FAILURE
        answers.append(SealedPrediction(predicted_state=state, peak_mib=round(peak)))
    return answers


def logistic(measured: Sequence[Observation], cases: Sequence[Case]) -> Answers:
    """Multinomial logistic regression on the same volumes, with classes weighed equally."""
    states = sorted({each.state for each in measured})
    truth = np.array([[each.state == state for state in states] for each in measured], dtype=float)
    balanced = truth * len(truth) / (len(states) * truth.sum(axis=0))
    known = _features([each.case for each in measured])
    mean, deviation = known.mean(axis=0), known.std(axis=0)
    mean[0], deviation[deviation == 0] = 0, 1  # the first feature is the intercept
    scaled = (known - mean) / deviation

    def loss(flat: NDArray[np.float64]) -> float:
        weights = flat.reshape(-1, len(states))
        likelihood = (balanced * log_softmax(scaled @ weights, axis=1)).sum()
        return float((weights[1:] ** 2).sum() / 2 - likelihood)

    weights = minimize(loss, np.zeros(known.shape[1] * len(states))).x.reshape(-1, len(states))
    chosen = ((_features(cases) - mean) / deviation @ weights).argmax(axis=1)
    return [SealedPrediction(predicted_state=states[index]) for index in chosen]


def _features(cases: Sequence[Case]) -> NDArray[np.float64]:
    rows = []
    for case in cases:
        sizes = volumes(case)
        engine, actor = sizes.engine, sizes.actor
        resident = 0 if case.row.parameter_offload else actor.shard
        update = max(map(sum, actor.update.values()))
        rows.append([1, engine.budget, engine.weights, actor.shard, resident, update])
    return np.array(rows)
