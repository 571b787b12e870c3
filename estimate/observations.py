"""The measurements that predictions learn from: the published ones, and a user's own."""

import json
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from ..frameworks.verl.launched import as_launched, stack_overrides
from ..frameworks.verl.overrides import Overrides
from ..frameworks.verl.settings.reading import read_changes, read_config
from ..frameworks.verl.stack import Stack
from ..protocols.errors import InputError, Problem, map_or_refuse, refuse
from ..protocols.reading.field_types import parse_flag
from ..protocols.trainers import FRAMEWORKS, framework_named
from ..protocols.vocabulary import Label
from .calibration.constants import Observation
from .calibration.estimator import Estimator
from .calibration.measurements import (
    Measurement,
    exported_nodes,
    further_measurements,
    published_measurements,
    published_stages,
    read_measurements,
)
from .calibration.refusals import HOST_ACCELERATOR
from .calibration.stored import PUBLISHED_CALIBRATION
from .launches import case_problems, columns_without_keys, script_case
from .memory.case import Case
from .metadata.from_checkpoint import ModelFinder
from .metadata.model_metadata import known_models
from .unmodelled import modelled

if TYPE_CHECKING:
    from ..results.audit.summary import Summary

_MEASURED_STACK = Stack()
_ONLY_REAL = "calibrate on verl campaigns that ran on real GPUs."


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


def own_observations(paths: Iterable[str | Path], find_model: ModelFinder) -> list[Observation]:
    """The resolved configurations of campaign folders, and of tables that `export` wrote."""
    distinct = dict.fromkeys(map(Path, paths))
    by_path = map_or_refuse(lambda path: _observations(path, find_model), distinct)
    return [each for observations in by_path for each in observations]


def _observations(path: Path, find_model: ModelFinder) -> list[Observation]:
    if path.is_dir():
        audit = _usable_audit(path)
        read = _script_observations if audit.plan.protocol.script else _campaign_observations
        observations = list(read(audit, find_model))
    else:
        observations = list(_table_observations(path, find_model))
    if not observations:
        cause = "has no resolved configuration to learn from."
        fix = "let the campaign finish, or leave it out. Runs with a worst-case batch do not count."
        raise InputError(Problem(str(path), cause, fix))
    refuse(problem for each in observations for problem in case_problems(each.case))
    return observations


def _usable_audit(folder: Path) -> "Summary":
    from ..results.audit.recompute import audit_campaign

    audit = audit_campaign(folder)
    protocol, rows = audit.plan.protocol, audit.plan.configurations
    not_verl = not protocol.framework.may_be_modelled
    lacks_model = not protocol.script and any(row.model_id is None for row in rows.values())
    for unusable, cause, fix in (
        (audit.rehearsal, "is a rehearsal, whose figures are simulated.", _ONLY_REAL),
        (protocol.device == "host", "measured host memory, not a GPU.", _ONLY_REAL),
        (not_verl, f"ran {protocol.trainer_name}, and only verl is modelled.", _ONLY_REAL),
        (not audit.ok, "fails its audit.", "see why with `rlvram audit`."),
        (lacks_model, "names no model.", _ONLY_REAL),
    ):
        if unusable:
            raise InputError(Problem(str(folder), cause, fix))
    return audit


def _script_observations(audit: "Summary", find_model: ModelFinder) -> Iterator[Observation]:
    """Read each row from the config that verl composed, as the script may have changed since."""
    from ..results.run.evidence import read_evidence
    from ..results.run.forced_lengths import responses_below_cap
    from ..results.run.script_record import composed_config

    for each in audit.configurations:
        slots = audit.slots_of[each.configuration_id]
        config = composed_config(audit.campaign.folder / (slots[0].folder or ""))
        # After its steps, a search's run passes made-up sequences, which no case describes.
        ran_on = any(x.coverage and (x.coverage["stages"] or x.failed_stage) for x in slots)
        if config and each.label != Label.UNRESOLVED and not ran_on:
            given = columns_without_keys(audit.plan.configurations[each.configuration_id])
            case = script_case(audit.plan, modelled(read_config(config, given)), find_model)
            if case.row.force_response_length:  # some engines and releases ignore ignore_eos
                runs = (read_evidence(audit.campaign.store, x.folder) for x in slots if x.folder)
                if any(responses_below_cap(run) for run in runs if run):
                    case = case.with_columns(force_response_length=False)
            yield Observation(case, Label(each.label), each.peak_mib)


def _campaign_observations(audit: "Summary", find_model: ModelFinder) -> Iterator[Observation]:
    protocol = audit.plan.protocol
    given = Overrides(protocol.verl_overrides)
    rows = {row.configuration_id: as_launched(row, given) for row in audit.plan.complete_rows}
    overrides = stack_overrides(protocol.verl_overrides, protocol.allocation_nodes)
    _, stack = modelled(read_changes(overrides))
    for each in audit.configurations:
        if each.label != Label.UNRESOLVED:
            row = rows[each.configuration_id]
            case = Case(row, find_model(str(row.model_id), protocol.model_revision), stack)
            yield Observation(case, Label(each.label), each.peak_mib)


def _table_observations(path: Path, find_model: ModelFinder) -> Iterator[Observation]:
    for each in read_measurements(path):
        row = each.configuration.model_dump(exclude_none=True)
        refuse(Problem(str(path), cause, _ONLY_REAL) for cause in _not_measured(row))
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
