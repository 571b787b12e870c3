"""Build the rows among which the search over a script chooses."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

from ....estimate.advice.suggest import ranked_options
from ....estimate.launches import script_cases
from ....estimate.metadata.local_models import LocalModels
from ....estimate.observations import calibrated_estimator
from ....frameworks.verl.keys import COLUMN_KEYS, SCRIPT_COLUMN_KEYS
from ....frameworks.verl.scripts.batches import Batches, column_problems, row_problems, why_idle
from ....frameworks.verl.scripts.columns import given_values, row_columns
from ....frameworks.verl.scripts.reading import Script
from ....frameworks.verl.scripts.settings import script_settings
from ....frameworks.verl.search_axes import (
    Axis,
    Columns,
    held_split_axes,
    maximized_axis,
    searched_columns,
    speed_axis,
)
from ....frameworks.verl.split_loss import UPDATE_COLUMNS
from ....frameworks.verl.stage_keys import STAGE_COLUMNS
from ....protocols.errors import InputError, Problem, nearest, refuse
from ....protocols.planning.configuration_rows import (
    name_part,
    unknown_settings,
)
from ....protocols.planning.plan import Plan
from ....protocols.response_lengths import RESPONSE_LENGTH
from ....protocols.search.candidates import MAX_CANDIDATES, SPEED
from ....slurm.site import Site
from .found import find_model_shape
from .lengths import length_axis, lengths_to_try
from .request import BASELINE, FitRequest, held_row, parsed_row
from .same_training import release_version, split_effects

__all__ = ["BASELINE", "FitRequest", "search_rows", "suggested_rows"]

_MOST_COMBINATIONS = 4 * MAX_CANDIDATES  # before those that verl would refuse are left out


def search_rows(
    request: FitRequest, script: Script, document: Mapping[str, Any], notes: list[str]
) -> list[Columns]:
    """Return the candidates, the script's own first. Warnings for the user are added to `notes`."""
    asked = [("--vary", dict(request.varied)), ("--set", dict(request.fixed))]
    refuse(unknown_settings(asked, STAGE_COLUMNS))
    if (count := math.prod(map(len, request.varied.values()))) > MAX_CANDIDATES:
        raise _too_many(f"{count:,} candidates or more")
    refuse(script.unread)
    steps = document["configurations"][0]["total_training_steps"]
    fixed, given = {"total_training_steps": steps, **request.fixed}, held_row(request, document)
    held = parsed_row("--set", given)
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
    own = Batches(settings, row_columns(held))
    refuse(_request_problems(request, given, own))
    axes, last_resort = _usual_axes(request, script, own, fixed, notes)
    notes += [f"{c} has no effect {why}." for c in request.varied if (why := why_idle(own, c))]
    for column, values in request.varied.items():
        axis = [{column: value} for value in values]
        if column == RESPONSE_LENGTH == request.maximize and own.columns["max_prompt_length"]:
            lengths = [getattr(parsed_row("--vary", given | each), column) for each in axis]
            all_given = {*fixed, *request.varied}
            axis = length_axis(own, lengths, all_given, release_version(request, own))
        axes.append(axis)
    baseline, *others = _combinations(axes, own.columns)
    if last_resort:  # it takes the place of the first axis
        others += _combinations([last_resort, *axes[1:]], own.columns, names_first=True)[1:]

    nodes = document.get("allocation_nodes", 1)
    kept, refusals = [baseline], []
    for row in others:
        if problems := row_problems(parsed_row("--vary", given | row), settings, nodes):
            refusals.append(f"{problems[0].place}: {problems[0].cause}")
        else:
            kept.append(row)
    if len(kept) > MAX_CANDIDATES:
        raise _too_many(f"{len(kept):,} candidates with the settings that `fit` varies")
    if refusals:
        notes.append(f"verl would refuse {len(refusals)} more candidates, such as {refusals[0]}")
    return [{"configuration_id": row["configuration_id"], **fixed, **row} for row in kept]


def suggested_rows(
    plan: Plan, rows: list[Columns], request: FitRequest, script: Script, site: Site
) -> list[Columns]:
    """The settings that `suggest` ranks and that are not among the plan's `rows`.

    Only a prediction can lead a search to them, so there are none where nothing can be predicted.
    """
    if request.maximize != SPEED or request.varied or request.resources.device == "host":
        return []
    varied = set(rows[0]) - {"configuration_id", "total_training_steps", *request.fixed}
    varied -= {*STAGE_COLUMNS}  # `suggest` leaves these as the script has them
    settings, nodes = script_settings(script), plan.protocol.allocation_nodes
    own = Batches(settings, row_columns(plan.configurations[BASELINE]))
    effects = split_effects(request, own)
    left_alone = {column for column, stage in UPDATE_COLUMNS.items() if stage in effects}
    gpu = {"accelerator": request.resources.accelerator}  # the protocol leaves a short name out
    baseline = replace(plan, configurations={BASELINE: plan.configurations[BASELINE]})
    try:
        [base] = script_cases(baseline, LocalModels({}), (), gpu, site.environment)
        held, estimator = set(vars(base.row)) - varied, calibrated_estimator([])
        _, fitting, doubtful = ranked_options(base, estimator, held | left_alone)
        if varied & left_alone and not fitting:  # these are marked as a last resort
            _, fitting, others = ranked_options(base, estimator, held)
            doubtful += [each for each in others if each not in doubtful]
    except InputError:
        return []
    known = {tuple(row[column] for column in varied) for row in rows}
    added = []
    for option in (*fitting, *doubtful):
        values = {column: getattr(option.case.row, column) for column in varied}
        row = rows[0] | values | {"configuration_id": option.case.row.configuration_id}
        parsed = parsed_row("suggest", {"gpu_count": plan.protocol.allocation_gpus, **row})
        if tuple(values.values()) not in known and not row_problems(parsed, settings, nodes):
            added.append(row)
    return added


def _usual_axes(
    request: FitRequest, script: Script, own: Batches, fixed: Collection[str], notes: list[str]
) -> tuple[list[Axis], Axis]:
    """The axes that `fit` adds by itself. Columns given with --vary or --set get none.

    Where the first axis holds a split that changes the loss, its smaller sizes are returned apart.
    """
    goal, given = request.maximize, {*request.varied, *fixed}
    if goal != SPEED:
        return [] if goal in given else [_goal_axis(request, script, own, given, notes)], []
    on_gpus = request.resources.device != "host"
    columns = [column for column in searched_columns(own, on_gpus) if column not in given]
    if unread := [column for column in columns if own.columns[column] is None]:
        notes.append(
            f"The script's own {', '.join(unread)} cannot be read, so the search leaves that "
            "as it is. --vary COLUMN=A,B gives values to try."
        )
    columns = [column for column in columns if column not in unread]
    axes, last_resort = [speed_axis(own, column) for column in columns], Axis()
    if columns and UPDATE_COLUMNS.get(columns[0]) in split_effects(request, own):
        axes[0], last_resort = held_split_axes(own, columns[0])

    def without_given(axis: Axis) -> Axis:
        entries = [{k: v for k, v in entry.items() if k not in given} for entry in axis]
        return [entry for number, entry in enumerate(entries) if entry not in entries[:number]]

    return list(map(without_given, axes)), without_given(last_resort)


def _goal_axis(
    request: FitRequest, script: Script, own: Batches, given: Collection[str], notes: list[str]
) -> Axis:
    """The values to try for the column that the search maximizes."""
    if why := why_idle(own, goal := request.maximize):
        cause = f"names {goal}, which has no effect {why}."
        raise InputError(Problem("--maximize", cause, "name another, or change that setting."))
    if goal == RESPONSE_LENGTH:
        if not own.columns["max_prompt_length"]:
            cause = f"names {goal}, but the script's max_prompt_length cannot be read."
            raise InputError(Problem("--maximize", cause, "give it with --set."))
        context = find_model_shape(script, request.fixed.get("model_id")).context_tokens
        most = MAX_CANDIDATES // math.prod(map(len, request.varied.values()))
        lengths = lengths_to_try(own, request.fixed, context, most, notes)
        return length_axis(own, lengths, given, release_version(request, own))
    if axis := maximized_axis(own, goal):
        return axis
    known = nearest(goal, [SPEED, *SCRIPT_COLUMN_KEYS])
    fix = f"give its values with --vary; or did you mean {known!r}?"
    raise InputError(Problem("--maximize", f"has no usual values to try for {goal}.", fix))


def _combinations(
    axes: list[Axis], own: Mapping[str, Any], names_first: bool = False
) -> list[Columns]:
    """Return a named row for each combination of the axes' entries, the script's own first.

    A name has the axes with several entries, and with `names_first` the first axis in any case.
    """
    sizes = {
        _naming_column(axis): len(axis)
        for number, axis in enumerate(axes)
        if len(axis) > 1 or (names_first and number == 0)
    }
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


def _naming_column(axis: Axis) -> str:
    """The first of the columns that best tell an axis's entries apart."""
    return max(axis[0], key=lambda column: len({str(entry[column]) for entry in axis}))


def _too_many(how_many: str) -> InputError:
    cause = f"gives {how_many}, over a search's limit of {MAX_CANDIDATES:,}."
    return InputError(Problem("--vary", cause, "give fewer values, or hold a column with --set."))


def _request_problems(request: FitRequest, given: Columns, own: Batches) -> Iterator[Problem]:
    """Report each column that the user asked for and that this script cannot be searched over."""
    settings, goal = own.settings, request.maximize
    yield from column_problems("--set", given_values(parsed_row("--set", given)), settings)
    for column, values in request.varied.items():
        for value in values:
            row = parsed_row("--vary", given | {column: value})
            changed = {name: each for name, each in given_values(row).items() if name == column}
            yield from column_problems("--vary", changed, settings)
    is_column = goal in COLUMN_KEYS or goal in STAGE_COLUMNS
    if is_column and not (keys := settings.keys(goal)):
        yield from column_problems("--maximize", {goal: math.inf}, settings)
    elif is_column and not why_idle(own, goal) and own.columns[goal] is None:
        cause = f"names {goal}, whose value in the script is not set or cannot be read."
        yield Problem("--maximize", cause, f"set {keys[0]} in the script or its arguments.")
