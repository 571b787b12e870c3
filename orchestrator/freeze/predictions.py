"""Gather the predictions that `freeze` seals: inherited, kept, the user's, and ours."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ...estimate.benchmark.seal import predictions_to_seal, script_predictions_to_seal
from ...estimate.unmodelled import NotModelledError
from ...launch.model_files import plan_models
from ...protocols.errors import InputError, Problem, nearest, refuse
from ...protocols.planning.plan import Plan
from ...protocols.planning.seals import (
    Predictions,
    inherited_predictions,
    original_plan,
    seal_problems,
)
from ...protocols.reading.tables import read_table
from ...protocols.reading.validation import validate
from ...protocols.schema import SealedPrediction
from ...slurm.site import Site


@dataclass(frozen=True)
class PredictionSources:
    """Whose predictions to seal."""

    built_in: bool = True
    calibrate: Sequence[Path] = ()
    tables: Mapping[str, Path] = field(default_factory=dict)  # the user's own, by method


def predictions_for(
    plan: Plan, site: Site, sources: PredictionSources, notes: list[str]
) -> tuple[Predictions, dict[str, str | None]]:
    """The predictions, and the keys that pin the protocol that they are inherited from."""
    own = {method: read_predictions(path, plan) for method, path in sources.tables.items()}
    if original := original_plan(plan):
        standing = inherited_predictions(plan)
        origin = {
            "original_protocol_sha256": original.protocol_sha256,
            "original_prediction_seal_sha256": original.protocol.prediction_seal_sha256,
        }
    elif plan.protocol.prediction_seal_sha256 and seal_problems(plan):
        notes.append("The earlier predictions no longer match their seal, so they are dropped.")
        standing, origin = {}, {}
    else:
        refuse(seal_problems(plan))
        standing, origin = plan.protocol.predictions, {}
    sealed_before = bool(standing and (origin or plan.protocol.prediction_seal_sha256))
    if sealed_before and sources.calibrate:
        cause = "cannot change predictions that are sealed already."
        raise InputError(Problem("--calibrate", cause, "freeze a protocol that has none."))
    fresh = _built_in(plan, site, sources, notes) if sources.built_in and not sealed_before else {}
    refuse(
        Problem(f"--predictions {method}", "is a method's name already.", "choose another.")
        for method in own
        if method in standing or method in fresh
    )
    return fresh | standing | own, origin


def read_predictions(path: Path, plan: Plan) -> dict[str, SealedPrediction]:
    columns = list(SealedPrediction.model_fields)
    table = read_table(
        path, ["configuration_id", *columns], ["configuration_id", "predicted_state"]
    )
    predictions, problems = {}, []
    for row in table.rows:
        name = row.cells.get("configuration_id", "")
        cells = {column: row.cells[column].lower() for column in columns if column in row.cells}
        if name not in plan.configurations:
            fix = f"did you mean {nearest(name, plan.configurations)!r}?"
            problems.append(Problem(row.place, f"names {name!r}, which is no configuration.", fix))
        elif name in predictions:
            problems.append(Problem(row.place, f"repeats {name!r}.", "keep one row."))
        try:
            predictions[name] = validate(SealedPrediction, cells, row.place)
        except InputError as error:
            problems += error.problems
    refuse(problems)
    return predictions


def _built_in(plan: Plan, site: Site, sources: PredictionSources, notes: list[str]) -> Predictions:
    protocol, rows = plan.protocol, plan.configurations.values()
    has_models = protocol.script or all(row.model_id for row in rows)
    if not protocol.vendor.is_gpu or not protocol.framework.may_be_modelled or not has_models:
        notes.append("rlvram seals no predictions of its own: it models verl on GPUs.")
        return {}
    folders = {name: str(m.folder) for name, m in plan_models(plan, site).items() if not m.on_hub}
    try:
        if protocol.script:
            return script_predictions_to_seal(plan, site.environment, sources.calibrate)
        located = [
            row.model_copy(update={"model_id": folders.get(str(row.model_id), row.model_id)})
            for row in plan.complete_rows
        ]
        predictions = predictions_to_seal(located, sources.calibrate, protocol)
    except NotModelledError as error:
        first = error.problems[0]
        notes.append(f"rlvram seals no predictions of its own. {first.place}: {first.cause}")
        return {}
    except InputError as error:
        last = Problem("predictions", "cannot be made.", "freeze with --no-predictions.")
        raise InputError(*error.problems, last) from None
    if protocol.framework.is_users_command:
        notes.append("The predictions take the trainer's command to be verl.")
    return predictions
