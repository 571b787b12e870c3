"""Predict whether verl runs fit their GPUs, from a table, protocol, script, log or settings."""

import codecs
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

from ..frameworks.verl.settings.reading import is_whole_launch
from ..protocols.configuration import OWN_WORKLOAD
from ..protocols.errors import refuse
from ..protocols.planning.configuration_rows import (
    unknown_settings,
)
from ..protocols.planning.load import shipped_protocols
from ..protocols.reading.documents import read_document
from ..protocols.reading.encoding import read_bytes
from .advice.remedy import needs_remedy, with_remedy
from .calibration.constants import Observation
from .calibration.estimator import Estimator, Prediction
from .calibration.refusals import refusals
from .cards import AS_GIVEN, CARD_COLUMNS, Clue, choose_cards, header_clues, log_clues
from .launches import (
    launch_case,
    read_arguments,
    read_run,
    read_script,
    script_headers,
)
from .memory.case import Case
from .metadata.from_checkpoint import ModelFinder
from .metadata.model_metadata import read_metadata
from .metadata.token_counts import count_prompt_tokens
from .observations import calibrated_estimator, own_observations
from .tables import protocol_cases, table_cases, table_columns
from .unmodelled import Modelled

if TYPE_CHECKING:
    from .past_runs import PastRun

_MOST_REMEDIES = 50  # each is a search of up to a few hundred predictions
_SCRIPT_SUFFIXES = (".sh", ".bash", ".slurm", ".sbatch", ".job")
_PROTOCOL_SUFFIXES = (".json", ".yaml", ".yml")


def predict(source: str | Path | None = None, **options: Any) -> list[Prediction]:
    """Predict the peak GPU memory of verl runs. Raises InputError for what is not modelled.

    `source` is a CSV table of configurations, a protocol, a launch script or a log. `options` are
    those of `prepare_cases`, and any column of a configuration, which then holds for every row:

        predict(model="Qwen/Qwen2.5-7B-Instruct", gpus=4, parameter_offload=True)

    A row whose GPU is left open has an answer for each likely one, smallest first.
    """
    cases, estimator = prepare_cases(source, **options, each_likely_gpu=True, whole_batches=True)
    predictions, remedies_left = [], _MOST_REMEDIES
    for case in cases:
        prediction = estimator.with_longest_fit(case, estimator.predict(case))
        if remedies_left and needs_remedy(prediction):
            prediction, remedies_left = with_remedy(case, prediction, estimator), remedies_left - 1
        predictions.append(prediction)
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
    site_clues: Sequence[Clue] = (),
    each_likely_gpu: bool = False,
    whole_batches: bool = False,
    **columns: Any,
) -> tuple[list[Case], Estimator]:
    """The cases that a user asks about, and the estimator calibrated for them.

    Without `each_likely_gpu` a row gives one case, whose notes say if its GPU had to be assumed.
    With `whole_batches`, a batch size that the user did not give is one that verl can split.
    """
    given = read_metadata(Path(model_metadata)) if model_metadata else {}
    if model is None and source is None and len(given) == 1:
        [model] = given
    find_model = ModelFinder(given, revision)
    if data and source is None:
        columns.setdefault("workload_id", OWN_WORKLOAD)
    named = {"model_id": model, "gpu_count": gpus, **columns}
    settings = {column: value for column, value in named.items() if value is not None}
    path = None if source is None else Path(source)
    logged = list[Observation]()
    cases = read_cases(
        path, overrides, settings, find_model, site_clues, each_likely_gpu, whole_batches, logged
    )
    if data:
        count = cache(count_prompt_tokens)
        for at, case in enumerate(cases):
            counts = count(Path(data), case.model.model_id, case.model.revision)
            # verl drops overlong prompts. If all are, they are kept, so that their mean is refused.
            kept = [tokens for tokens in counts if tokens <= case.row.max_prompt_length] or counts
            cases[at] = case.with_columns(mean_prompt_tokens=round(fmean(kept), 1))
        refuse(problem for case in cases for problem in refusals(case))
    return cases, calibrated_estimator([*own_observations(calibrate, find_model), *logged])


class _Source(NamedTuple):
    """What the user gave, read as far as it does not depend on the GPU."""

    cases_on: Callable[[Mapping[str, Any]], list[Case]]  # given the GPU's columns
    clues: Iterable[Clue] | None  # to the GPU, in their order; None if the rows name their own
    may_be_any_gpu: bool = False  # otherwise it starts from the measured set-up
    run: "PastRun | None" = None


def read_cases(
    source: Path | None,
    overrides: Sequence[str],
    settings: Mapping[str, Any],
    find_model: ModelFinder,
    site_clues: Sequence[Clue] = (),
    each_likely_gpu: bool = False,
    whole_batches: bool = False,
    logged: list[Observation] | None = None,
) -> list[Case]:
    """The cases to predict. `settings` win over `overrides`, and those win over `source`.

    If `source` is a log that ran out of GPU memory, that measurement is added to `logged`.
    """
    refuse(unknown_settings([("settings", dict(settings))]))
    is_shipped = source and str(source) in shipped_protocols() and not source.is_file()
    read = None if is_shipped else _own_launch(source, overrides, settings, find_model, site_clues)
    if not read and source and (is_shipped or source.suffix.lower() in _PROTOCOL_SUFFIXES):
        read = _Source(partial(protocol_cases, source, overrides, settings, find_model), None)
    elif not read:
        has_own_gpus = source and not {*CARD_COLUMNS}.isdisjoint(table_columns(source))
        cases_on = partial(table_cases, source, overrides, settings, find_model, whole_batches)
        read = _Source(cases_on, None if has_own_gpus else site_clues)
    choice = AS_GIVEN
    if read.clues is not None or "accelerator" in settings:
        choice = choose_cards(
            settings, read.clues or (), may_be_any=read.may_be_any_gpu, only_one=not each_likely_gpu
        )
    by_row = zip(*map(read.cases_on, choice.cards), strict=True)
    cases = [case for on_each_gpu in by_row for case in on_each_gpu]
    if run := read.run:
        from .past_failures import after_failure, with_logged_budgets

        cases = [with_logged_budgets(case, run, overrides) for case in cases]
        learn, find = ([] if logged is None else logged).append, find_model.knowing(run.models)
        cases = [after_failure(case, run, settings, find, learn) for case in cases]
    return [replace(c, stack=c.stack.noting(choice.note)) for c in cases] if choice.note else cases


def _own_launch(
    source: Path | None,
    overrides: Sequence[str],
    settings: Mapping[str, Any],
    find_model: ModelFinder,
    site_clues: Sequence[Clue],
) -> _Source | None:
    """Read a whole launch. None for a table, a protocol, or changes to the measured launch."""

    def launch(reading: Modelled, clues: Iterable[Clue], find: ModelFinder = find_model) -> _Source:
        def cases_on(card: Mapping[str, Any]) -> list[Case]:
            return [
                launch_case(str(source or "launch"), ({**reading[0], **card}, reading[1]), find)
            ]

        return _Source(cases_on, clues, may_be_any_gpu=source is not None)

    def script(path: Path) -> _Source:
        from ..frameworks.verl.scripts.reading import one_reading

        with one_reading():
            reading, headers = read_script(path, overrides, settings), script_headers(path)
        return launch(reading, chain(*map(header_clues, headers), site_clues))

    def past(run: "PastRun") -> _Source:
        clues = chain(site_clues, log_clues(run.gpu_name, run.gpu_total_mib))
        read = launch(read_run(run, overrides, settings), clues, find_model.knowing(run.models))
        return read._replace(run=run)

    if source is None:
        is_whole = is_whole_launch(overrides)
        return launch(read_arguments(overrides, settings), site_clues) if is_whole else None
    suffix = source.suffix.lower()
    if suffix in _SCRIPT_SUFFIXES:
        return script(source)
    from ..results.logs.decoding import log_chunks  # these load slowly
    from .past_runs import PastRun, read_hydra_folder, read_log

    if os.path.isdir(source):  # noqa: PTH112, as Path.is_dir raises for a name that is too long
        return past(read_hydra_folder(source))
    if suffix in (".csv", ".tsv") or not os.path.isfile(source):  # noqa: PTH113
        return None
    if suffix in _PROTOCOL_SUFFIXES:
        document = read_document(source)
        return past(PastRun(document)) if "actor_rollout_ref" in document else None
    if run := read_log(source):
        return past(run)
    start = next(log_chunks(source), b"")
    is_launch = start.startswith(b"#!") or b"actor_rollout_ref." in start
    return script(source) if is_launch else None


def is_script(path: Path) -> bool:
    if path.suffix.lower() in _SCRIPT_SUFFIXES:
        return True
    return read_bytes(path).removeprefix(codecs.BOM_UTF8).startswith(b"#!")
