"""The rows among which a script's search chooses."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...estimate.launches import arguments_reading
from ...protocols.configuration import Configuration
from ...protocols.errors import InputError, Problem, refuse
from ...protocols.planning.configuration_rows import build_configurations, unknown_settings
from ...protocols.search.candidates import MAX_CANDIDATES
from ...protocols.verl.scripts.batches import batch_problems
from ...protocols.verl.scripts.columns import without_defaults
from ...protocols.verl.scripts.reading import Script
from ...protocols.verl.stack import Stack
from .axes import BASELINE, Columns, candidate_rows
from .request import FitRequest


def search_rows(
    request: FitRequest, script: Script, document: Mapping[str, Any], notes: list[str]
) -> list[Columns]:
    refuse(unknown_settings([("--vary", dict(request.varied)), ("--set", dict(request.fixed))]))
    if math.prod(map(len, request.varied.values())) > MAX_CANDIDATES:
        cause = f"gives more than {MAX_CANDIDATES:,} candidates."
        raise InputError(Problem("--vary", cause, "give fewer values."))
    steps = document["configurations"][0]["total_training_steps"]
    fixed = {"total_training_steps": steps, **request.fixed}
    given = {"gpu_count": document["allocation_gpus"], **fixed}
    own, stack = _own_settings(script, given)
    if own.total_training_steps < steps:
        cause = "is too few: the second step is the first to meet the optimizer's state."
        raise InputError(Problem("total_training_steps", cause, f"give {steps} or more."))

    if "model_id" in request.varied:
        raise InputError(Problem("--vary model_id", "is no setting.", "fit each model on its own."))
    if "train_batch_size" in {request.maximize, *request.varied, *request.fixed}:
        notes.append("train_batch_size also sets ppo_mini_batch_size, to the same value.")

    on_gpus = request.resources.device != "host"
    rows = candidate_rows(own, stack, request.maximize, request.varied, fixed, on_gpus)
    nodes = document.get("allocation_nodes", 1)
    problems = [_refusals({**given, **row}, script, nodes) for row in rows[1:]]
    kept = [rows[0], *(row for row, found in zip(rows[1:], problems, strict=True) if not found)]
    if refused := [found[0] for found in problems if found]:
        first = f"{refused[0].place}: {refused[0].cause}"
        notes.append(f"verl would refuse {len(refused)} more candidates, such as {first}")
    return [{"configuration_id": row["configuration_id"], **fixed, **row} for row in kept]


def _refusals(written: Columns, script: Script, nodes: int) -> list[Problem]:
    [row] = build_configurations([("--vary", written)])
    return batch_problems(without_defaults(row, written), script, nodes=nodes)


def _own_settings(script: Script, given: Columns) -> tuple[Configuration, Stack]:
    refuse(script.unread)
    try:  # the model plays no part in the choice of candidates
        columns, stack = arguments_reading(
            script.launch.arguments, {"model_id": "any", **given}, script.folder
        )
    except InputError as error:
        instead = " With `fit`, give its column as --set COLUMN=VALUE."
        raise InputError(
            *(
                replace(each, fix=each.fix + instead * ("=VALUE" in each.fix))
                for each in error.problems
            )
        ) from None
    [own] = build_configurations([("script", {"configuration_id": BASELINE, **columns})])
    return own, stack
