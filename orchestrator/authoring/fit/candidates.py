"""Build the rows among which the search over a script chooses."""

import math
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

from ....estimate.advice.suggest import ranked_options
from ....estimate.launches import script_cases
from ....estimate.metadata.from_checkpoint import ModelFinder
from ....estimate.metadata.model_metadata import ModelMetadata, known_models
from ....estimate.observations import calibrated_estimator
from ....frameworks.verl.keys import COLUMN_KEYS
from ....frameworks.verl.scripts.batches import Batches, column_problems, row_problems, why_idle
from ....frameworks.verl.scripts.columns import given_values, script_changes
from ....frameworks.verl.scripts.reading import Script
from ....frameworks.verl.scripts.settings import script_settings
from ....frameworks.verl.search_axes import (
    Axis,
    Columns,
    maximized_axis,
    searched_columns,
    speed_axis,
)
from ....protocols.configuration import Row
from ....protocols.errors import InputError, Problem, nearest, refuse
from ....protocols.planning.configuration_rows import (
    build_configurations,
    name_part,
    unknown_settings,
)
from ....protocols.planning.plan import Plan
from ....protocols.search.candidates import MAX_CANDIDATES, SPEED
from ....slurm.site import Site
from ..script_protocol import Resources

BASELINE = "own"  # the candidate with the script's own settings
_MOST_COMBINATIONS = 4 * MAX_CANDIDATES  # before those that verl would refuse are left out


@dataclass(frozen=True)
class FitRequest:
    """The options of one `fit` command. The script runs in the current folder."""

    script: Path
    arguments: Sequence[str] = ()
    resources: Resources = field(default_factory=Resources)
    maximize: str = SPEED
    varied: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    fixed: Mapping[str, Any] = field(default_factory=dict)  # columns of every candidate
    allow: Sequence[str] = ()  # the leading words of commands that a trial also runs
    seeds: int = 3
    max_runs: int | None = None
    max_gpu_hours: float | None = None
    is_local: bool = False


def search_rows(
    request: FitRequest, script: Script, document: Mapping[str, Any], notes: list[str]
) -> list[Columns]:
    """Return the candidates, the script's own first. Warnings for the user are added to `notes`."""
    refuse(unknown_settings([("--vary", dict(request.varied)), ("--set", dict(request.fixed))]))
    if (count := math.prod(map(len, request.varied.values()))) > MAX_CANDIDATES:
        raise _too_many(f"{count:,} candidates or more")
    refuse(script.unread)
    steps = document["configurations"][0]["total_training_steps"]
    fixed = {"total_training_steps": steps, **request.fixed}
    given = {"configuration_id": BASELINE, "gpu_count": document["allocation_gpus"], **fixed}
    held = _parsed("--set", given)
    if held.total_training_steps < steps:
        cause = "is too few: the optimizer's state exists only from the second step."
        raise InputError(Problem("total_training_steps", cause, f"give {steps} or more."))
    if "model_id" in request.varied:
        problem = Problem("--vary model_id", "is not a setting.", "fit each model on its own.")
        raise InputError(problem)
    if "train_batch_size" in {request.maximize, *request.varied, *request.fixed}:
        notes.append("train_batch_size also sets ppo_mini_batch_size, to the same value.")

    settings = script_settings(script)
    for name in settings.config.missing:
        notes.append(f"The config {name} was not found, so only the script's arguments are read.")
    own = Batches(settings, vars(held))
    refuse(_request_problems(request, given, own))
    axes = _usual_axes(request, own, fixed, notes)
    notes += [f"{c} has no effect {why}." for c in request.varied if (why := why_idle(own, c))]
    axes += [[{column: value} for value in values] for column, values in request.varied.items()]
    baseline, *others = _combinations(axes, own.columns)

    nodes = document.get("allocation_nodes", 1)
    kept, refusals = [baseline], []
    for row in others:
        if problems := row_problems(_parsed("--vary", given | row), settings, nodes):
            refusals.append(f"{problems[0].place}: {problems[0].cause}")
        else:
            kept.append(row)
    if len(kept) > MAX_CANDIDATES:
        raise _too_many(f"{len(kept):,} candidates with the settings that `fit` varies")
    if refusals:
        notes.append(f"verl would refuse {len(refusals)} more candidates, such as {refusals[0]}")
    return [{"configuration_id": row["configuration_id"], **fixed, **row} for row in kept]


class _LocalModels(ModelFinder):
    """Finds a hub's model only if it is known or downloaded, as drafting uses no network."""

    def __call__(self, name: str, revision: str | None = None) -> ModelMetadata:
        known = {model.model_id.lower() for model in known_models().values()}
        if name.lower() in known or os.path.exists(name):  # noqa: PTH110, as it may be too long
            return super().__call__(name)
        from huggingface_hub import try_to_load_from_cache

        with suppress(ValueError):  # the name is no hub id
            if isinstance(config := try_to_load_from_cache(name, "config.json"), str):
                return super().__call__(str(Path(config).parent))
        raise InputError(Problem(f"model {name}", "is not on this machine."))


def suggested_rows(
    plan: Plan, rows: list[Columns], request: FitRequest, script: Script, site: Site
) -> list[Columns]:
    """The settings that `suggest` ranks and that are not among the plan's `rows`.

    Only a prediction can lead a search to them, so there are none where nothing can be predicted.
    """
    if request.maximize != SPEED or request.varied or request.resources.device == "host":
        return []
    varied = set(rows[0]) - {"configuration_id", "total_training_steps", *request.fixed}
    gpu = {"accelerator": request.resources.accelerator}  # the protocol leaves a short name out
    baseline = replace(plan, configurations={BASELINE: plan.configurations[BASELINE]})
    try:
        [base] = script_cases(baseline, _LocalModels({}), (), gpu, site.environment)
        held = set(vars(base.row)) - varied
        _, fitting, doubtful = ranked_options(base, calibrated_estimator([]), held)
    except InputError:
        return []
    settings, nodes = script_settings(script), plan.protocol.allocation_nodes
    known = {tuple(row[column] for column in varied) for row in rows}
    added = []
    for option in (*fitting, *doubtful):
        values = {column: getattr(option.case.row, column) for column in varied}
        row = rows[0] | values | {"configuration_id": option.case.row.configuration_id}
        parsed = _parsed("suggest", {"gpu_count": plan.protocol.allocation_gpus, **row})
        if tuple(values.values()) not in known and not row_problems(parsed, settings, nodes):
            added.append(row)
    return added


def _usual_axes(
    request: FitRequest, own: Batches, fixed: Collection[str], notes: list[str]
) -> list[Axis]:
    """The axes that `fit` adds by itself. Columns given with --vary or --set get none."""
    goal, given = request.maximize, {*request.varied, *fixed}
    if goal != SPEED and goal in given:
        return []
    if goal != SPEED:
        if why := why_idle(own, goal):
            cause = f"names {goal}, which has no effect {why}."
            raise InputError(Problem("--maximize", cause, "name another, or change that setting."))
        if axis := maximized_axis(own, goal):
            return [axis]
        known = nearest(goal, [SPEED, *COLUMN_KEYS])
        fix = f"give its values with --vary; or did you mean {known!r}?"
        raise InputError(Problem("--maximize", f"has no usual values to try for {goal}.", fix))
    on_gpus = request.resources.device != "host"
    columns = [column for column in searched_columns(own, on_gpus) if column not in given]
    if unread := [column for column in columns if own.columns[column] is None]:
        notes.append(
            f"The script's own {', '.join(unread)} cannot be read, so the search leaves that "
            "as it is. --vary COLUMN=A,B gives values to try."
        )
    axes = [speed_axis(own, column) for column in columns if column not in unread]
    return [
        [{name: value for name, value in entry.items() if name not in fixed} for entry in axis]
        for axis in axes
    ]


def _combinations(axes: list[Axis], own: Mapping[str, Any]) -> list[Columns]:
    """Return a named row for each combination of the axes' entries, the script's own first."""
    # An axis is named by its first column, since the others follow that.
    sizes = {next(iter(axis[0])): len(axis) for axis in axes if len(axis) > 1}
    if (count := math.prod(sizes.values())) > _MOST_COMBINATIONS:
        factors = " × ".join(f"{size:,} of {column}" for column, size in sizes.items())
        raise _too_many(f"{count:,} candidates ({factors})")
    rows = [{k: v for entry in entries for k, v in entry.items()} for entries in product(*axes)]
    as_written = {column: own.get(column) for column in rows[0]}
    named = {BASELINE: {column: value for column, value in as_written.items() if value is not None}}
    for row in rows:
        if row != as_written:
            named["-".join(name_part(column, row[column]) for column in sizes) or "changed"] = row
    return [{"configuration_id": name, **row} for name, row in named.items()]


def _too_many(how_many: str) -> InputError:
    cause = f"gives {how_many}, over a search's limit of {MAX_CANDIDATES:,}."
    return InputError(Problem("--vary", cause, "give fewer values, or hold a column with --set."))


def _parsed(place: str, written: Columns) -> Row:
    [row] = build_configurations([(place, written)])
    return script_changes(row, written)


def _request_problems(request: FitRequest, given: Columns, own: Batches) -> Iterator[Problem]:
    """Report each column that the user asked for and that this script cannot be searched over."""
    settings, goal = own.settings, request.maximize
    yield from column_problems("--set", given_values(_parsed("--set", given)), settings)
    for column, values in request.varied.items():
        for value in values:
            row = _parsed("--vary", given | {column: value})
            changed = {name: each for name, each in given_values(row).items() if name == column}
            yield from column_problems("--vary", changed, settings)
    if goal in COLUMN_KEYS and not (keys := settings.keys(goal)):
        yield from column_problems("--maximize", {goal: math.inf}, settings)
    elif goal in COLUMN_KEYS and own.columns[goal] is None:
        cause = f"names {goal}, whose value in the script is not set or cannot be read."
        yield Problem("--maximize", cause, f"set {keys[0]} in the script or its arguments.")
