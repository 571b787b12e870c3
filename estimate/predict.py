"""`predict`: will it fit?"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

from ..protocols.errors import refuse
from .fit.coverage import refusals, version_differences
from .fit.estimator import Estimator, Prediction
from .inputs import OWN_WORKLOAD, read_cases
from .memory.volumes import Case
from .metadata.from_checkpoint import ModelFinder
from .metadata.model_metadata import read_metadata
from .metadata.token_counts import count_prompt_tokens
from .observations import calibrated_estimator, own_observations


def predict(source: str | Path | None = None, **options: Any) -> list[Prediction]:
    """Predict the peak GPU memory of verl runs. Raises InputError for what is not modelled.

    `source` is a CSV table of configurations, a protocol or a launch script. `options` are those
    of `prepare_cases`, and any column of a configuration, which then holds for every row:

        predict(model="Qwen/Qwen2.5-7B-Instruct", gpus=4, parameter_offload=True)
    """
    cases, estimator = prepare_cases(source, **options)
    return [estimator.predict(case) for case in cases]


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
    verl_version: str | None = None,
    vllm_version: str | None = None,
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
    if versions := version_differences(verl_version, vllm_version):
        cases = [replace(case, stack=case.stack.differing(*versions)) for case in cases]
    if data:
        cases = _with_real_prompts(cases, Path(data))
    return cases, calibrated_estimator(own_observations(calibrate, find_model))


def _with_real_prompts(cases: list[Case], data: Path) -> list[Case]:
    count = cache(count_prompt_tokens)
    counted = []
    for case in cases:
        counts = count(data, case.model.model_id, case.model.revision)
        # verl drops overlong prompts. If it would drop them all, their mean shows that.
        kept = [tokens for tokens in counts if tokens <= case.row.max_prompt_length] or counts
        counted.append(case.with_columns(mean_prompt_tokens=round(fmean(kept), 1)))
    refuse(problem for case in counted for problem in refusals(case))
    return counted
