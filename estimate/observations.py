"""The measurements that predictions learn from: the published ones, and a user's own."""

import json
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path

from ..protocols.errors import InputError, Problem, map_or_refuse, refuse
from ..protocols.reading.field_types import parse_flag
from ..protocols.trainers import TRAINERS
from ..protocols.verl.read_settings import read_changes
from ..protocols.verl.stack import Stack
from ..protocols.vocabulary import Label
from .fit.constants import Observation
from .fit.coverage import HOST_ACCELERATOR, refusals
from .fit.estimator import Estimator
from .fit.measurements import Measurement, published_measurements, read_measurements
from .memory.moments import Constants
from .memory.volumes import Case
from .metadata.from_checkpoint import ModelFinder
from .metadata.model_metadata import known_models

# The constants and allowance of a fit to all published rows, so that `predict` needs no scipy.
# A test repeats the fit, and shows the new values if the model or the rows have changed.
PUBLISHED_FIT = Constants(2385.745741, 6.691691812, 963.0728758, 1.136248811, 4.83308154), 800
_ONLY_REAL = "calibrate on verl campaigns that ran on real GPUs."

_OwnRow = tuple[Measurement, Stack, str | None]  # the last is the model's revision


@cache
def published_observations() -> tuple[Observation, ...]:
    observations = []
    for each in published_measurements():
        case = Case(each.configuration, known_models()[str(each.configuration.model_id)], Stack())
        observations.append(Observation(case, each.state, each.peak_mib))
    return tuple(observations)


def published_without(model_id: str) -> list[Observation]:
    return [each for each in published_observations() if each.case.model.model_id != model_id]


def calibrated_estimator(own: Iterable[Observation] = ()) -> Estimator:
    return Estimator(published_observations(), published_observations(), list(own), PUBLISHED_FIT)


def own_observations(paths: Iterable[str | Path], find_model: ModelFinder) -> list[Observation]:
    """The resolved configurations of campaign folders, and of tables that `export` wrote."""
    distinct = dict.fromkeys(map(Path, paths))
    by_path = map_or_refuse(lambda path: _observations(path, find_model), distinct)
    return [each for observations in by_path for each in observations]


def _observations(path: Path, find_model: ModelFinder) -> list[Observation]:
    observations = []
    for each, stack, revision in _campaign(path) if path.is_dir() else _table(path):
        if each.state != Label.UNRESOLVED:
            model = find_model(str(each.configuration.model_id), revision)
            case = Case(each.configuration, model, stack)
            observations.append(Observation(case, each.state, each.peak_mib))
    if not observations:
        cause = "has no resolved configuration to learn from."
        raise InputError(Problem(str(path), cause, "let the campaign finish, or leave it out."))
    refuse(problem for each in observations for problem in refusals(each.case))
    return observations


def _campaign(folder: Path) -> list[_OwnRow]:
    from ..results.audit.recompute import audit_campaign

    audit = audit_campaign(folder)
    protocol, rows = audit.plan.protocol, audit.plan.configurations
    not_verl = protocol.trainer_description.is_verl is False
    lacks_model = any(row.model_id is None for row in rows.values())
    for unusable, cause, fix in (
        (audit.rehearsal, "is a rehearsal, whose figures are simulated.", _ONLY_REAL),
        (protocol.device == "host", "measured host memory, not a GPU.", _ONLY_REAL),
        (not_verl, f"ran {protocol.trainer_name}, and only verl is modelled.", _ONLY_REAL),
        (not audit.ok, "fails its audit.", "see why with `rlvram audit`."),
        (lacks_model, "names no model.", _ONLY_REAL),
    ):
        if unusable:
            raise InputError(Problem(str(folder), cause, fix))
    measurements = [
        Measurement(rows[each.configuration_id], Label(each.label), each.peak_mib)
        for each in audit.configurations
    ]
    _, stack = read_changes(protocol.verl_overrides)
    return [(each, stack, protocol.model_revision) for each in measurements]


def _table(path: Path) -> list[_OwnRow]:
    own = []
    for each in read_measurements(path):
        row = each.configuration.model_dump(exclude_none=True)
        refuse(Problem(str(path), cause, _ONLY_REAL) for cause in _not_measured(row))
        try:
            overrides = list(map(str, json.loads(str(row.get("verl_overrides", [])))))
        except (ValueError, TypeError):
            place = f"{path}, verl_overrides"
            raise InputError(Problem(place, "is no JSON list.", "export it again.")) from None
        revision = str(row.get("model_revision", "")) or None
        own.append((each, read_changes(overrides)[1], revision))
    return own


def _not_measured(row: Mapping[str, object]) -> Iterator[str]:
    """Why a row is no real measurement. Any sign counts, as a user may have dropped columns."""
    marks = {column: str(value).lower() for column, value in row.items()}
    method = marks.get("peak_measurement", "")
    if not _is(marks.get("simulated"), False) or "simulated" in method:
        yield "has rows from a rehearsal, whose figures are simulated."
    on_host = marks.get("accelerator") == HOST_ACCELERATOR or marks.get("device") == "host"
    if on_host or HOST_ACCELERATOR in method:
        yield "has rows that measured host memory, not a GPU."
    if (trainer := marks.get("trainer", "")) in TRAINERS and TRAINERS[trainer].is_verl is False:
        yield f"has rows from {trainer}, and only verl is modelled."
    if not _is(marks.get("audit_ok"), True):
        yield "has rows from a campaign that fails its audit."


def _is(mark: str | None, expected: bool) -> bool:
    """Whether a mark is absent, or clearly says what is expected."""
    try:
        return mark is None or parse_flag(mark) == expected
    except ValueError:
        return False
