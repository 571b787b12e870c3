"""Read configurations from a CSV table, an inline list or a grid."""

import functools
import itertools
import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ..configuration import Configuration
from ..errors import InputError, Problem, nearest, refuse
from ..reading.field_types import guess_type, plain_key
from ..reading.tables import read_table
from ..reading.validation import field_names, validate
from .plan import MAX_CLAIMS

# In a table of measurements, these columns hold results. They are never read as settings.
RESULT_COLUMNS = (
    "observed_state",
    "eligible_processes",
    "completed_eligible_processes",
    "within_margin_processes",
    "above_margin_processes",
    "memory_failure_processes",
    "max_completed_run_peak_mib",
    "mean_completed_run_peak_mib",
    "recorded_attempts",
    "documented_completed_attempts",
    "excluded_attempts",
    "distinct_seeds",
    "label_scope",
    "used_in_transfer_tasks",
)
_SHORT_NAMES = {
    "workload_id": "",
    "gpu_count": "gpu",
    "actor_micro_batch": "mb",
    "vllm_gpu_memory_utilization": "util",
    "parameter_offload": "offload",
    "lora_rank": "rank",
}
# Configuration derives defaults from these columns, or checks one of them against another.
_LINKED_COLUMNS = {"workload_id", "max_prompt_length", "max_response_length", "train_batch_size"}
_LINKED_COLUMNS |= {"total_training_steps", "lora_rank", "adaptation"}

RawRow = tuple[str, dict[str, Any]]  # its place for messages, and its settings as written


def table_rows(path: Path, required: Collection[str] = ()) -> list[RawRow]:
    """Read a table's rows. An unknown column is kept, unless it looks like a misspelt setting."""
    known = list(Configuration.model_fields)
    table = read_table(path, known, required)
    own_columns = set(table.columns) - set(known) - set(RESULT_COLUMNS)
    refuse(
        Problem(str(path), f"has the unknown column {column!r}.", f"did you mean {similar!r}?")
        for column in sorted(own_columns)
        if (similar := nearest(column, set(known) - set(table.columns), cutoff=0.85))
    )
    result_columns = set(table.columns) & set(RESULT_COLUMNS)
    rows: list[RawRow] = []
    for place, cells in table.rows:
        settings: dict[str, Any] = cells
        for column in itertools.filterfalse(cells.__contains__, required):
            settings[column] = ""  # so that an empty required cell is refused, not defaulted
        for column in result_columns:
            settings.pop(column, None)
        for column in own_columns & cells.keys():
            settings[column] = guess_type(cells[column])
        rows.append((place, settings))
    return rows


def inline_rows(
    given: list[dict[str, Any]] | dict[str, Any], place: str, check_size: Callable[[int], None]
) -> list[RawRow]:
    """Read a list of rows, or expand a grid: a mapping in which each list is an axis."""
    if isinstance(given, list):
        return [
            (f"{place}[{i}]", {"configuration_id": f"row-{i + 1}"} | _plain_keys(row, place))
            for i, row in enumerate(given)
        ]
    grid = _plain_keys(given, place)
    if isinstance(grid.get("grid"), dict):
        grid |= _plain_keys(grid.pop("grid"), place)
    axes = {key: value if isinstance(value, list) else [value] for key, value in grid.items()}
    size = math.prod(map(len, axes.values()))
    if not 0 < size <= MAX_CLAIMS:
        fix = f"give every list a value, and keep the grid to {MAX_CLAIMS:,} rows."
        raise InputError(Problem(place, f"is a grid of {size:,} rows.", fix))
    check_size(size)  # before the rows are built, which is slow
    varied = [key for key, values in axes.items() if len(values) > 1]
    rows = []
    for values in itertools.product(*axes.values()):
        row = dict(zip(axes, values, strict=True))
        prefix = [str(row["configuration_id"])] if "configuration_id" in row else []
        name = "-".join(prefix + [name_part(key, row[key]) for key in varied])
        rows.append((place, row | {"configuration_id": name or "base"}))
    return rows


def unknown_settings(rows: Iterable[RawRow], own_columns: Iterable[str] = ()) -> list[Problem]:
    known = {*field_names(Configuration), *own_columns}
    places = {key: place for place, row in rows for key in row if key not in known}
    return [
        Problem(f"{place}, {key}", "is an unknown key.", f"did you mean {nearest(key, known)!r}?")
        for key, place in places.items()
    ]


def build_configurations(rows: Iterable[RawRow]) -> list[Configuration]:
    """Validate every row, and report the problems of all of them at once."""
    configurations: list[Configuration] = []
    problems: list[Problem] = []
    last_valid: dict[str, Any] = {}
    for place, row in rows:
        try:
            copy = _changed_copy(configurations[-1], last_valid, row) if configurations else None
            configurations.append(copy or validate(Configuration, row, place))
            last_valid = row
        except InputError as error:
            problems += error.problems
    # Ids name folders, and a laptop's file system may ignore letter case.
    uses = Counter(row.configuration_id.lower() for row in configurations)
    problems += [
        Problem(f"configuration {row.configuration_id}", "is a duplicate.", "give it its own id.")
        for row in configurations
        if uses[row.configuration_id.lower()] > 1
    ]
    refuse(problems)
    return configurations


def _changed_copy(
    base: Configuration, base_row: Mapping[str, Any], row: Mapping[str, Any]
) -> Configuration | None:
    """Validate only the cells in which `row` differs from `base_row`, the source of `base`.

    The rows of a large table mostly repeat each other, so this is several times faster.
    Returns None if the whole row must be validated.
    """
    if list(row) != list(base_row):
        return None
    changes = {}
    # Cells are compared by identity, since 1 == True and 1.1 == 1.10.
    differs = map(operator.is_not, row.values(), base_row.values())
    for column, cell in itertools.compress(row.items(), differs):
        if cell is None or column in _LINKED_COLUMNS or column not in field_names(Configuration):
            return None
        try:
            changes[column] = _column_type(column).validate_python(cell)
        except ValidationError:
            return None
    return base.model_copy(update=changes)


@functools.cache
def _column_type(column: str) -> TypeAdapter[Any]:
    return TypeAdapter(Configuration.model_fields[column].rebuild_annotation())


def _plain_keys(row: Mapping[str, Any], place: str) -> dict[str, Any]:
    known = field_names(Configuration)
    plain = {plain_key(k) if plain_key(k) in known else k: value for k, value in row.items()}
    if len(plain) < len(row):
        raise InputError(Problem(place, "has a duplicate key in another letter case.", "keep one."))
    return plain


def name_part(key: str, value: Any) -> str:
    """Spell a setting as a part of a configuration's id, such as `mb8`."""
    text = str(int(value)) if isinstance(value, bool) else str(value).strip()
    return re.sub(r"[^A-Za-z0-9_.+-]+", "_", _SHORT_NAMES.get(key, key) + text)
