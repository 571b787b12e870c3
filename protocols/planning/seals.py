"""Seals: hashes that tie predictions to the configurations that they were made for."""

from collections.abc import Mapping
from typing import Any

from ..configuration import Row
from ..errors import InputError, Problem, refuse
from ..hashing import sha256_of_json
from ..schema import SealedPrediction
from .format_1 import stated
from .load import load_plan
from .plan import Plan

UNAVAILABLE_NOTE = "The sealed predictions that the protocol inherits are unavailable."

Predictions = dict[str, dict[str, SealedPrediction]]  # by method, then configuration_id


def configurations_sha256(configurations: Mapping[str, Row]) -> str:
    rows = {name: stated(row, exclude_none=True) for name, row in configurations.items()}
    return sha256_of_json(rows)


def dump_predictions(predictions: Predictions) -> dict[str, Any]:
    return {
        method: {name: stated(one, exclude_none=True) for name, one in by_id.items()}
        for method, by_id in predictions.items()
    }


def prediction_seal(predictions: Predictions, configurations: Mapping[str, Row]) -> str:
    return sha256_of_json([dump_predictions(predictions), configurations_sha256(configurations)])


def seal_problems(plan: Plan) -> list[Problem]:
    protocol = plan.protocol
    problems = [
        Problem(f"predictions.{method}.{name}", "is not a configuration.", "remove or rename it.")
        for method, by_id in protocol.predictions.items()
        for name in by_id
        if name not in plan.configurations
    ]
    seal = protocol.prediction_seal_sha256
    if seal and seal != prediction_seal(protocol.predictions, plan.configurations):
        cause = "does not match: a prediction or a configuration changed after it was sealed."
        fix = "restore the frozen protocol, or `rlvram freeze` this one anew."
        problems.append(Problem("prediction_seal_sha256", cause, fix))
    return problems


def predictions_unavailable(plan: Plan) -> bool:
    """Whether the protocol inherits sealed predictions, but does not name the file with them."""
    protocol = plan.protocol
    inherits = protocol.original_prediction_seal_sha256 is not None
    return inherits and not protocol.original_protocol and not protocol.predictions


def preregistered_predictions(plan: Plan) -> Predictions:
    """The protocol's own predictions, or else those that it inherits."""
    refuse(seal_problems(plan))
    return plan.protocol.predictions or inherited_predictions(plan)


def original_plan(plan: Plan) -> Plan | None:
    name = plan.protocol.original_protocol
    return load_plan(plan.path.parent / name) if name and plan.protocol.prediction_origins else None


def inherited_predictions(plan: Plan) -> Predictions:
    """The original protocol's sealed predictions, under this protocol's configuration ids."""
    protocol, original = plan.protocol, original_plan(plan)
    if original is None:
        return {}
    for key, pinned, actual in (
        ("original_protocol_sha256", protocol.original_protocol_sha256, original.protocol_sha256),
        (
            "original_prediction_seal_sha256",
            protocol.original_prediction_seal_sha256,
            original.protocol.prediction_seal_sha256,
        ),
    ):
        if pinned not in (None, actual):
            cause = f"does not match {original.path}."
            raise InputError(Problem(key, cause, "restore the original protocol as it was frozen."))
    origins = protocol.prediction_origins
    problems = []
    for name, origin in origins.items():
        ours, source = plan.configurations[name].settings(), original.configurations.get(origin)
        theirs = source.settings() if source else {}
        differences = [key for key, value in ours.items() if value not in (None, theirs.get(key))]
        if keys := ", ".join(differences[:5]):
            cause = f"differs from {origin!r} of {original.path.name} in {keys}."
            fix = "make them agree: a prediction holds only for its own settings and device."
            problems.append(Problem(f"prediction_origins.{name}", cause, fix))
    refuse(problems)
    return {
        method: {name: by_id[origin] for name, origin in origins.items() if origin in by_id}
        for method, by_id in preregistered_predictions(original).items()
    }
