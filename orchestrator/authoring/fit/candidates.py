"""The rows among which a script's search chooses."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from ....frameworks.verl.keys import COLUMN_KEYS
from ....frameworks.verl.scripts.batches import Batches, column_problems, row_problems
from ....frameworks.verl.scripts.columns import given_values, without_defaults
from ....frameworks.verl.scripts.reading import Script
from ....frameworks.verl.scripts.settings import ScriptSettings
from ....protocols.configuration import Configuration
from ....protocols.errors import InputError, Problem, refuse
from ....protocols.planning.configuration_rows import build_configurations, unknown_settings
from ....protocols.search.candidates import MAX_CANDIDATES
from .axes import BASELINE, Columns, candidate_rows, too_many_candidates
from .request import FitRequest


def search_rows(
    request: FitRequest, script: Script, document: Mapping[str, Any], notes: list[str]
) -> list[Columns]:
    """The script's own settings come first. Warnings for the user are added to `notes`."""
    refuse(unknown_settings([("--vary", dict(request.varied)), ("--set", dict(request.fixed))]))
    if (count := math.prod(map(len, request.varied.values()))) > MAX_CANDIDATES:
        raise too_many_candidates(f"{count:,} candidates or more")
    refuse(script.unread)
    steps = document["configurations"][0]["total_training_steps"]
    fixed = {"total_training_steps": steps, **request.fixed}
    given = {"configuration_id": BASELINE, "gpu_count": document["allocation_gpus"], **fixed}
    held = _typed("--set", given)
    if held.total_training_steps < steps:
        cause = "is too few: the second step is the first to meet the optimizer's state."
        raise InputError(Problem("total_training_steps", cause, f"give {steps} or more."))
    if "model_id" in request.varied:
        raise InputError(Problem("--vary model_id", "is no setting.", "fit each model on its own."))
    if "train_batch_size" in {request.maximize, *request.varied, *request.fixed}:
        notes.append("train_batch_size also sets ppo_mini_batch_size, to the same value.")

    settings = ScriptSettings(script)
    for name in settings.config.missing:
        notes.append(f"The config {name} was not found, so only the script's arguments are read.")
    own = Batches(settings, vars(held))
    refuse(_request_problems(request, given, own))
    on_gpus = request.resources.device != "host"
    rows = candidate_rows(own, request.maximize, request.varied, fixed, on_gpus, notes)
    nodes = document.get("allocation_nodes", 1)
    problems = [row_problems(_typed("--vary", given | row), settings, nodes) for row in rows[1:]]
    kept = [rows[0], *(row for row, found in zip(rows[1:], problems, strict=True) if not found)]
    if len(kept) > MAX_CANDIDATES:
        raise too_many_candidates(f"{len(kept):,} candidates with the settings that `fit` varies")
    if refused := [found[0] for found in problems if found]:
        first = f"{refused[0].place}: {refused[0].cause}"
        notes.append(f"verl would refuse {len(refused)} more candidates, such as {first}")
    return [{"configuration_id": row["configuration_id"], **fixed, **row} for row in kept]


def _typed(place: str, written: Columns) -> Configuration:
    [row] = build_configurations([(place, written)])
    return without_defaults(row, written)


def _request_problems(request: FitRequest, given: Columns, own: Batches) -> Iterator[Problem]:
    """Columns that were asked for, and that this script cannot be searched over."""
    settings, goal = own.settings, request.maximize
    yield from column_problems("--set", given_values(_typed("--set", given)), settings)
    for column, values in request.varied.items():
        for value in values:
            row = _typed("--vary", given | {column: value})
            changed = {name: each for name, each in given_values(row).items() if name == column}
            yield from column_problems("--vary", changed, settings)
    if goal in COLUMN_KEYS and not (keys := settings.keys(goal)):
        yield from column_problems("--maximize", {goal: math.inf}, settings)
    elif goal in COLUMN_KEYS and own.columns[goal] is None:
        cause = f"names {goal}, whose value in the script is not set or cannot be read."
        yield Problem("--maximize", cause, f"set {keys[0]} in the script or its arguments.")
