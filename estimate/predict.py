"""Predict whether verl runs will fit on their GPUs."""

from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

from ..protocols.configuration import OWN_WORKLOAD
from ..protocols.errors import refuse
from .advice.remedy import with_remedy
from .calibration.estimator import Estimator, Prediction
from .calibration.refusals import refusals
from .inputs import read_cases
from .memory.case import Case
from .metadata.from_checkpoint import ModelFinder
from .metadata.model_metadata import read_metadata
from .metadata.token_counts import count_prompt_tokens
from .observations import calibrated_estimator, own_observations

_MOST_REMEDIES = 50  # each is a search of up to a few hundred predictions


def predict(source: str | Path | None = None, **options: Any) -> list[Prediction]:
    """Predict the peak GPU memory of verl runs. Raises InputError for what is not modelled.

    `source` is a CSV table of configurations, a protocol or a launch script. `options` are those
    of `prepare_cases`, and any column of a configuration, which then holds for every row:

        predict(model="Qwen/Qwen2.5-7B-Instruct", gpus=4, parameter_offload=True)
    """
    cases, estimator = prepare_cases(source, **options)
    predictions = [estimator.predict(case) for case in cases]
    failing = [index for index, each in enumerate(predictions) if each.verdict == "no"]
    for index in failing[:_MOST_REMEDIES]:
        predictions[index] = with_remedy(cases[index], predictions[index], estimator)
    return predictions


def prepare_cases(
    source: str | Path | None = None,
    *,
    model: str | None = None,
    gpus: int | None = None,
    revision: str | None = None,
    model_metadata: str | Path | None = None,
    overrides: Sequence[str] = (),
    data: str | Path | None = None,
    calibrate: Iterable[str | Path] = (),
    **columns: Any,
) -> tuple[list[Case], Estimator]:
    """The cases that a user asks about, and the estimator calibrated for them."""
    given = read_metadata(Path(model_metadata)) if model_metadata else {}
    if model is None and source is None and len(given) == 1:
        [model] = given
    find_model = ModelFinder(given, revision)
    if data and source is None:
        columns.setdefault("workload_id", OWN_WORKLOAD)
    named = {"model_id": model, "gpu_count": gpus, **columns}
    settings = {column: value for column, value in named.items() if value is not None}
    path = None if source is None else Path(source)
    cases = read_cases(path, overrides, settings, find_model)
    if data:
        cases = _with_real_prompts(cases, Path(data))
    return cases, calibrated_estimator(own_observations(calibrate, find_model))


def _with_real_prompts(cases: list[Case], data: Path) -> list[Case]:
    count = cache(count_prompt_tokens)
    counted = []
    for case in cases:
        counts = count(data, case.model.model_id, case.model.revision)
        # verl drops overlong prompts. If all are overlong, they are kept, so their mean is refused.
        kept = [tokens for tokens in counts if tokens <= case.row.max_prompt_length] or counts
        counted.append(case.with_columns(mean_prompt_tokens=round(fmean(kept), 1)))
    refuse(problem for case in counted for problem in refusals(case))
    return counted
