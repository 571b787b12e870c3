"""Audit a folder that a user gave to `--calibrate`, and refuse one that measured no real GPU."""

from pathlib import Path

from ...protocols.errors import InputError, Problem
from ...results.audit.audited_folder import AuditedFolder, open_audited
from ...results.store.campaign import CONFIGURATIONS, HEADER, is_measure
from ..calibration.constants import Observation
from ..calibration.measurements import ONLY_REAL
from ..metadata.from_checkpoint import ModelFinder
from .campaign import campaign_observations
from .measured import measured_observation

_EXPORTED_TABLE = "configurations.csv"


def folder_observations(folder: Path, find_model: ModelFinder) -> list[Observation]:
    if not _is_ours(folder):
        cause = "is no folder of `measure`, `fit` or `run`."
        raise InputError(Problem(str(folder), cause, _where_else(folder)))
    audited = open_audited(folder)
    _refuse_unusable(folder, audited)
    if audited.summary:
        return list(campaign_observations(audited, audited.summary, find_model))
    assert audited.measured
    return [measured_observation(str(folder), audited.slots[0], audited.measured, find_model)]


def _is_ours(folder: Path) -> bool:
    """A campaign that has lost its header counts too, since its audit says how to restore that."""
    return is_measure(folder) or any((folder / name).exists() for name in (HEADER, CONFIGURATIONS))


def _where_else(folder: Path) -> str:
    if (folder / _EXPORTED_TABLE).is_file():
        return f"give the table {folder / _EXPORTED_TABLE}, or the folder that was exported."
    near = [*folder.resolve().parents[:3], *sorted(folder.glob("*/"))]
    if found := next(filter(_is_ours, near), None):
        return f"did you mean {found}?"
    return "give the folder that their --out named, or that they printed."


def _refuse_unusable(folder: Path, audited: AuditedFolder) -> None:
    see_why = f"see why with `rlvram {'audit' if audited.summary else 'status'}`."
    faults = [
        (audited.simulated, "is a rehearsal, whose figures are simulated.", ONLY_REAL),
        (audited.on_host, "measured host memory, not a GPU.", ONLY_REAL),
        (bool(audited.problems), "fails its audit.", see_why),
    ]
    if audited.summary:
        protocol, rows = audited.summary.plan.protocol, audited.summary.plan.configurations
        is_other = not protocol.framework.may_be_modelled
        lacks_model = not protocol.script and any(row.model_id is None for row in rows.values())
        faults += [
            (is_other, f"ran {protocol.trainer_name}, and only verl is modelled.", ONLY_REAL),
            (lacks_model, "names no model.", ONLY_REAL),
        ]
    for is_at_fault, cause, fix in faults:
        if is_at_fault:
            raise InputError(Problem(str(folder), cause, fix))
