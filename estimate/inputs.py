"""What a user asks about, from a table, a protocol, a launch script or settings alone."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..protocols.configuration import REQUIRED_SETTINGS, Configuration
from ..protocols.errors import InputError, Problem, map_or_refuse, refuse
from ..protocols.planning.configuration_rows import (
    RawRow,
    build_configurations,
    table_rows,
    unknown_settings,
)
from ..protocols.planning.load import load_plan, shipped_protocols
from ..protocols.reading.encoding import read_text
from ..protocols.reading.field_types import parse_number
from ..protocols.reading.tables import read_table
from ..protocols.verl.launch_script import launch_arguments
from ..protocols.verl.read_settings import is_whole_launch, read_changes, read_launch
from ..protocols.verl.stack import Stack
from ..protocols.workloads import WORKLOADS
from .fit.coverage import refusals
from .memory.volumes import Case
from .metadata.from_checkpoint import ModelFinder

_SHORTEST_DEFAULT_CAP = min(workload.max_prompt_length for workload in WORKLOADS.values())
OWN_WORKLOAD = "own"
SCRIPT_SUFFIXES = (".sh", ".bash", ".slurm", ".sbatch", ".job")
_PROTOCOL_SUFFIXES = (".json", ".yaml", ".yml")
_NEEDED_COLUMNS = (
    "configuration_id",
    "model_id",
    "gpu_count",
    "actor_micro_batch",
    "vllm_gpu_memory_utilization",
)
_LENGTH_CAPS = {
    "mean_prompt_tokens": "max_prompt_length",
    "mean_response_tokens": "max_response_length",
}


def read_cases(
    source: Path | None,
    overrides: Sequence[str],
    settings: Mapping[str, Any],
    find_model: ModelFinder,
) -> list[Case]:
    """Where they disagree, `settings` win over `overrides`, and those over `source`."""
    refuse(unknown_settings([("settings", dict(settings))]))
    if source is None and is_whole_launch(overrides):
        return [_launch_case("launch", overrides, settings, find_model)]
    if source and _is_script(source):
        arguments = launch_arguments(read_text(source), str(source), os.environ)
        return [_launch_case(str(source), [*arguments, *overrides], settings, find_model)]
    is_shipped = source and str(source) in shipped_protocols() and not source.is_file()
    if source and (is_shipped or source.suffix.lower() in _PROTOCOL_SUFFIXES):
        return _protocol_cases(source, overrides, settings, find_model)
    changes, stack = read_changes(overrides)
    given = {**changes, **settings}
    rows = _table_rows(source, given) if source else [("settings", _single_row(given))]
    return cases_of(build_configurations(rows), stack, find_model)


def cases_of(
    rows: Iterable[Configuration],
    stack: Stack,
    find_model: ModelFinder,
    revision: str | None = None,
) -> list[Case]:
    """Find each row's model, and refuse all that the memory model does not cover."""

    def case_of(row: Configuration) -> Case:
        if row.model_id is None:
            raise InputError(Problem("model", "is missing.", "give --model, or model_id."))
        model = find_model(row.model_id, revision)
        case = Case(row, model, stack).with_columns(model_id=model.model_id)
        refuse(refusals(case))
        return case

    return map_or_refuse(case_of, rows)


def _is_script(source: Path) -> bool:
    if source.suffix.lower() in SCRIPT_SUFFIXES:
        return True
    named_otherwise = source.suffix.lower() in (".csv", ".tsv", *_PROTOCOL_SUFFIXES)
    return not named_otherwise and source.is_file() and "actor_rollout_ref." in read_text(source)


def _table_rows(path: Path, given: Mapping[str, Any]) -> list[RawRow]:
    """A column that is left out has its published value, but a blank cell is a mistake."""
    present = read_table(path, list(Configuration.model_fields)).columns
    required = [*_NEEDED_COLUMNS, *(column for column in REQUIRED_SETTINGS if column in present)]
    rows = table_rows(path, [column for column in dict.fromkeys(required) if column not in given])
    return [(place, {**row, **given}) for place, row in rows]


def _single_row(given: Mapping[str, Any]) -> dict[str, Any]:
    if "gpu_count" not in given:
        fix = "give --model and --gpus, a table, or a launch script; see --help."
        raise InputError(Problem("gpu_count", "is missing.", fix))
    row = {"configuration_id": "settings", **given}
    for mean, cap in _LENGTH_CAPS.items():
        with suppress(ValueError):  # the field's own check reports it
            if (tokens := parse_number(given.get(mean, 0))) > _SHORTEST_DEFAULT_CAP:
                row.setdefault(cap, 2 * round(tokens))
    # The measured token lengths apply only at the default workload's own length limits.
    if any(cap in given for cap in _LENGTH_CAPS.values()):
        row.setdefault("workload_id", OWN_WORKLOAD)
    return row


def _launch_case(
    place: str, arguments: Sequence[str], settings: Mapping[str, Any], find_model: ModelFinder
) -> Case:
    columns, stack = read_launch(arguments, settings)
    row = {"configuration_id": "launch", "workload_id": OWN_WORKLOAD} | columns
    [case] = cases_of(build_configurations([(place, row)]), stack, find_model)
    if "max_model_len" in columns:
        return case
    if context := case.model.max_position_embeddings:  # verl's default
        return case.with_columns(max_model_len=context)
    unknown = "max_model_len left to the model's whole context"
    return replace(case, stack=stack.differing(unknown))


def _protocol_cases(
    source: Path, overrides: Sequence[str], settings: Mapping[str, Any], find_model: ModelFinder
) -> list[Case]:
    plan = load_plan(source)
    if not plan.protocol.trainer_description.is_verl:
        cause = f"runs the trainer {plan.protocol.trainer_name}, and only verl is modelled."
        raise InputError(Problem(str(source), cause, "run it to find out."))
    changes, stack = read_changes([*plan.protocol.verl_overrides, *overrides])
    rows = []
    for row in plan.configurations.values():
        beside = plan.path.parent / str(row.model_id)
        local = {"model_id": str(beside)} if (beside / "config.json").is_file() else {}
        rows.append((str(source), {**row.model_dump(), **local, **changes, **settings}))
    return cases_of(build_configurations(rows), stack, find_model, plan.protocol.model_revision)
