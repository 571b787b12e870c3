"""Predict whether verl runs fit their GPUs, from a table, protocol, script, log or settings."""

import codecs
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

from ..frameworks.verl.launched import as_launched, stack_overrides
from ..frameworks.verl.overrides import Overrides
from ..frameworks.verl.settings.reading import is_whole_launch, read_changes, read_config
from ..protocols.configuration import OWN_WORKLOAD, REQUIRED_SETTINGS, Configuration
from ..protocols.errors import InputError, Problem, map_or_refuse, refuse
from ..protocols.planning.configuration_rows import (
    RawRow,
    build_configurations,
    table_rows,
    unknown_settings,
)
from ..protocols.planning.load import load_plan, shipped_protocols
from ..protocols.reading.documents import read_document
from ..protocols.reading.encoding import read_bytes
from ..protocols.reading.field_types import parse_number
from ..protocols.reading.tables import read_table
from ..protocols.workloads import WORKLOADS
from .advice.remedy import with_remedy
from .calibration.estimator import Estimator, Prediction
from .calibration.measurements import exported_nodes
from .calibration.refusals import refusals
from .launches import (
    LENGTH_CAPS,
    cases_of,
    launch_case,
    read_arguments,
    read_run,
    read_script,
    script_cases,
)
from .memory.case import Case
from .metadata.from_checkpoint import ModelFinder
from .metadata.model_metadata import read_metadata
from .metadata.token_counts import count_prompt_tokens
from .observations import calibrated_estimator, own_observations
from .unmodelled import Modelled, modelled

_MOST_REMEDIES = 50  # each is a search of up to a few hundred predictions
_SHORTEST_DEFAULT_CAP = min(workload.max_prompt_length for workload in WORKLOADS.values())
_SCRIPT_SUFFIXES = (".sh", ".bash", ".slurm", ".sbatch", ".job")
_PROTOCOL_SUFFIXES = (".json", ".yaml", ".yml")
_NEEDED_COLUMNS = (
    "configuration_id",
    "model_id",
    "gpu_count",
    "actor_micro_batch",
    "vllm_gpu_memory_utilization",
)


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
        count = cache(count_prompt_tokens)
        for at, case in enumerate(cases):
            counts = count(Path(data), case.model.model_id, case.model.revision)
            # verl drops overlong prompts. If all are, they are kept, so that their mean is refused.
            kept = [tokens for tokens in counts if tokens <= case.row.max_prompt_length] or counts
            cases[at] = case.with_columns(mean_prompt_tokens=round(fmean(kept), 1))
        refuse(problem for case in cases for problem in refusals(case))
    return cases, calibrated_estimator(own_observations(calibrate, find_model))


def read_cases(
    source: Path | None,
    overrides: Sequence[str],
    settings: Mapping[str, Any],
    find_model: ModelFinder,
) -> list[Case]:
    """The cases to predict. `settings` win over `overrides`, and those win over `source`."""
    refuse(unknown_settings([("settings", dict(settings))]))
    is_shipped = source and str(source) in shipped_protocols() and not source.is_file()
    if not is_shipped and (reading := _read_own_launch(source, overrides, settings)):
        return [launch_case(str(source or "launch"), reading, find_model)]
    if source and (is_shipped or source.suffix.lower() in _PROTOCOL_SUFFIXES):
        return _protocol_cases(source, overrides, settings, find_model)
    changes, stack = modelled(read_changes(overrides, settings))
    given = {**changes, **settings}
    rows = _table_rows(source, given) if source else [("settings", _single_row(given))]

    def on_its_nodes(row: Configuration) -> list[Case]:
        nodes = stack.nodes if stack.nodes > 1 else exported_nodes(row, str(source))
        return cases_of([row], stack.model_copy(update={"nodes": nodes}), find_model)

    return [case for [case] in map_or_refuse(on_its_nodes, build_configurations(rows))]


def _read_own_launch(
    source: Path | None, overrides: Sequence[str], settings: Mapping[str, Any]
) -> Modelled | None:
    """Read a whole launch. None for a table, a protocol, or changes to the measured launch."""
    if source is None:
        is_whole = is_whole_launch(overrides)
        return read_arguments(overrides, settings) if is_whole else None
    suffix = source.suffix.lower()
    if suffix in _SCRIPT_SUFFIXES:
        return read_script(source, overrides, settings)
    from ..results.logs.decoding import log_chunks  # these load slowly
    from .past_runs import read_hydra_folder, read_log

    if os.path.isdir(source):  # noqa: PTH112, as Path.is_dir raises for a name that is too long
        return read_run(read_hydra_folder(source), overrides, settings)
    if suffix in (".csv", ".tsv") or not os.path.isfile(source):  # noqa: PTH113
        return None
    if suffix in _PROTOCOL_SUFFIXES:
        document = read_document(source)
        is_config = "actor_rollout_ref" in document
        return modelled(read_config(document, settings, overrides)) if is_config else None
    if run := read_log(source):
        return read_run(run, overrides, settings)
    start = next(log_chunks(source), b"")
    is_launch = start.startswith(b"#!") or b"actor_rollout_ref." in start
    return read_script(source, overrides, settings) if is_launch else None


def is_script(path: Path) -> bool:
    if path.suffix.lower() in _SCRIPT_SUFFIXES:
        return True
    return read_bytes(path).removeprefix(codecs.BOM_UTF8).startswith(b"#!")


def _table_rows(path: Path, given: Mapping[str, Any]) -> list[RawRow]:
    """Read a table. A missing column takes its published value, but a blank cell is refused."""
    present = read_table(path, list(Configuration.model_fields)).columns
    required = [*_NEEDED_COLUMNS, *(column for column in REQUIRED_SETTINGS if column in present)]
    rows = table_rows(path, [column for column in dict.fromkeys(required) if column not in given])
    return [(place, _changed(row, given)) for place, row in rows]


def _changed(row: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Apply changes to a row. A change to `adaptation` or `lora_rank` drops the other one."""
    implied = {"adaptation"} if "lora_rank" in changes else set()
    if "adaptation" in changes and "full" in str(changes["adaptation"]).lower():
        implied.add("lora_rank")
    return {name: value for name, value in row.items() if name not in implied} | dict(changes)


def _single_row(given: Mapping[str, Any]) -> dict[str, Any]:
    if "gpu_count" not in given:
        fix = "give --model and --gpus, a table, or a launch script; see --help."
        raise InputError(Problem("gpu_count", "is missing.", fix))
    row = {"configuration_id": "settings", **given}
    for mean, cap in LENGTH_CAPS.items():
        with suppress(ValueError):  # Configuration reports a bad value later
            if (tokens := parse_number(given.get(mean, 0))) > _SHORTEST_DEFAULT_CAP:
                row.setdefault(cap, 2 * round(tokens))
    # The measured token lengths apply only at the default workload's own length limits.
    if any(cap in given for cap in LENGTH_CAPS.values()):
        row.setdefault("workload_id", OWN_WORKLOAD)
    return row


def _protocol_cases(
    source: Path, overrides: Sequence[str], settings: Mapping[str, Any], find_model: ModelFinder
) -> list[Case]:
    plan = load_plan(source)
    if not plan.protocol.framework.is_modelled:
        cause = f"runs the trainer {plan.protocol.trainer_name}, and only verl is modelled."
        raise InputError(Problem(str(source), cause, "run it to find out."))
    if plan.protocol.script:
        return script_cases(plan, find_model, overrides, settings)
    own = stack_overrides(plan.protocol.verl_overrides, plan.protocol.allocation_nodes)
    changes, stack = modelled(read_changes([*own, *overrides]))
    rows = []
    given = Overrides(plan.protocol.verl_overrides)
    for planned in plan.complete_rows:
        row = as_launched(planned, given)
        beside = plan.path.parent / str(row.model_id)
        local = {"model_id": str(beside)} if (beside / "config.json").is_file() else {}
        rows.append((str(source), _changed(row.model_dump(), {**local, **changes, **settings})))
    return cases_of(build_configurations(rows), stack, find_model, plan.protocol.model_revision)
