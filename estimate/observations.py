"""The measurements that predictions learn from: the published ones, and a user's own."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path

from ..frameworks.verl.launched import stack_overrides
from ..frameworks.verl.settings.reading import read_changes
from ..frameworks.verl.stack import Stack
from ..protocols.errors import InputError, Problem, map_or_refuse, refuse
from ..protocols.reading.encoding import expand_home
from ..protocols.reading.field_types import parse_flag
from ..protocols.trainers import FRAMEWORKS, framework_named
from ..protocols.vocabulary import Label
from .calibration.constants import Observation
from .calibration.estimator import Estimator
from .calibration.measurements import (
    ONLY_REAL,
    Measurement,
    exported_nodes,
    further_measurements,
    published_measurements,
    published_stages,
    read_measurements,
)
from .calibration.refusals import HOST_ACCELERATOR
from .calibration.stored import PUBLISHED_CALIBRATION
from .launches import case_problems
from .memory.case import Case
from .metadata.from_checkpoint import ModelFinder
from .metadata.model_metadata import known_models
from .unmodelled import modelled

_MEASURED_STACK = Stack()


@cache
def benchmark_observations() -> tuple[Observation, ...]:
    """The measurements that RLVRAMBench's tasks and baselines use: LoRA on the A100."""
    return tuple(map(_published, published_measurements()))


@cache
def published_observations() -> tuple[Observation, ...]:
    return (*benchmark_observations(), *map(_published, further_measurements()))


def _published(measurement: Measurement) -> Observation:
    row = measurement.configuration
    case = Case(row, known_models()[str(row.model_id)], _MEASURED_STACK)
    stages = published_stages().get(row.configuration_id, {})
    return Observation(case, measurement.state, measurement.peak_mib, stages)


def published_without(model_id: str) -> list[Observation]:
    return [each for each in published_observations() if each.case.model.model_id != model_id]


def calibrated_estimator(own: Iterable[Observation] = ()) -> Estimator:
    return Estimator(
        published_observations(), published_observations(), list(own), PUBLISHED_CALIBRATION
    )


def own_observations(
    paths: str | Path | Iterable[str | Path], find_model: ModelFinder
) -> list[Observation]:
    """What folders of `measure`, `fit` and `run` show, and tables that `export` wrote."""
    given = [paths] if isinstance(paths, str | Path) else paths
    distinct = {os.path.realpath(path): path for path in map(expand_home, map(str, given))}
    by_path = map_or_refuse(lambda path: _observations(path, find_model), distinct.values())
    return [each for observations in by_path for each in observations]


def _observations(path: Path, find_model: ModelFinder) -> list[Observation]:
    if os.path.isdir(path):  # noqa: PTH112, as Path.is_dir raises for a name that is too long
        from .folders.reading import folder_observations  # it loads slowly

        observations = folder_observations(path, find_model)
    else:
        observations = list(_table_observations(path, find_model))
    if not observations:
        cause = "has no resolved configuration or probe to learn from."
        fix = "let it finish, or leave it out. `rlvram status` shows why a run is unresolved."
        raise InputError(Problem(str(path), cause, fix))
    refuse(dict.fromkeys(problem for each in observations for problem in case_problems(each.case)))
    return observations


def _table_observations(path: Path, find_model: ModelFinder) -> Iterator[Observation]:
    for each in read_measurements(path):
        row = each.configuration.model_dump(exclude_none=True)
        refuse(Problem(str(path), cause, ONLY_REAL) for cause in _not_measured(row))
        try:
            overrides = list(map(str, json.loads(str(row.get("verl_overrides", [])))))
        except (ValueError, TypeError):
            place = f"{path}, verl_overrides"
            raise InputError(Problem(place, "is no JSON list.", "export it again.")) from None
        overrides = stack_overrides(overrides, exported_nodes(each.configuration, str(path)))
        _, stack = modelled(read_changes(overrides))
        if each.state != Label.UNRESOLVED:
            model = find_model(str(row["model_id"]), str(row.get("model_revision", "")) or None)
            yield Observation(Case(each.configuration, model, stack), each.state, each.peak_mib)


def _not_measured(row: Mapping[str, object]) -> Iterator[str]:
    """Why an exported row cannot be learnt from. One sign is enough, as columns may be missing."""
    marks = {column: str(value).lower() for column, value in row.items()}
    method = marks.get("peak_measurement", "")
    if not _is_absent_or(marks.get("simulated"), False) or "simulated" in method:
        yield "has rows from a rehearsal, whose figures are simulated."
    on_host = marks.get("accelerator") == HOST_ACCELERATOR or marks.get("device") == "host"
    if on_host or HOST_ACCELERATOR in method:
        yield "has rows that measured host memory, not a GPU."
    trainer = marks.get("trainer", "")
    if trainer in FRAMEWORKS and not framework_named(trainer).is_modelled:
        yield f"has rows from {trainer}, and only verl is modelled."
    if marks.get("script"):
        yield "has rows of a script, whose own settings only its campaign's folder holds."
    if not _is_absent_or(marks.get("audit_ok"), True):
        yield "has rows from a campaign that fails its audit."


def _is_absent_or(mark: str | None, expected: bool) -> bool:
    try:
        return mark is None or parse_flag(mark) == expected
    except ValueError:
        return False
