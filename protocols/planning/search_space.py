"""Check a protocol's `search` key, and turn its configurations into a search's candidates."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..configuration import Row
from ..designs import DESIGNS
from ..errors import Problem, nearest
from ..reading.field_types import parse_number
from ..schema import Protocol, SealedPrediction, Search
from ..search.candidates import MAX_RUNS, SPEED, Candidate, SearchSpace
from ..tunables import memory_directions
from ..vocabulary import Label

_Settings = Mapping[str, Any]


def search_space(
    protocol: Protocol,
    configurations: Mapping[str, Row],
    predictions: Mapping[str, SealedPrediction],
) -> SearchSpace:
    """What the search chooses among. Predictions are used only if each has a peak."""
    search = protocol.search or Search(maximize=SPEED)
    names, for_speed = sorted(configurations), search.maximize == SPEED
    rows = [configurations[name].settings() for name in names]
    columns = sorted({key for row in rows for key in row})
    varying = [key for key in columns if len({str(row.get(key)) for row in rows}) > 1]
    directions = memory_directions(protocol.framework.tunables)
    if for_speed:
        values = _heaviness(rows, varying, directions)
    else:
        values = [_number(row.get(search.maximize)) or 0 for row in rows]
    ordered, unordered = [], []
    for key in (key for key in varying if key != search.maximize):
        # A script's row may leave a column to the script, and its value is then unknown here.
        if key in directions and all(_level(row.get(key)) is not None for row in rows):
            ordered.append(key)
        elif for_speed or not _is_tied_to_goal(rows, values, key):
            unordered.append(key)
    if not all(name in predictions and predictions[name].peak_mib for name in names):
        predictions = {}
    candidates = []
    for name, row, value in zip(names, rows, values, strict=True):
        loads = [directions[key] * (_level(row[key]) or 0) for key in ordered]
        if not for_speed:
            loads.append(value)
        kind = tuple(str(row.get(key)) for key in unordered)
        predicted_mib, is_ruled_out = None, False
        if prediction := predictions.get(name):
            predicted_mib, is_ruled_out = prediction.peak_mib, prediction.verdict == "no"
            if prediction.predicted_state == Label.MEMORY_FAILURE:
                # An engine whose KV cache is too small fails at a low peak.
                predicted_mib = max(predicted_mib or 0, protocol.device_capacity_mib)
        candidates.append(Candidate(name, value, tuple(loads), kind, predicted_mib, is_ruled_out))
    return SearchSpace(
        candidates=sorted(candidates, key=lambda each: (each.value, each.loads)),
        seeds=sorted(protocol.evaluation_seeds),
        limit_mib=protocol.memory_margin_limit_mib,
        max_runs=most_runs(protocol, len(names)),
        for_speed=for_speed,
        baseline=search.baseline,
    )


def most_runs(protocol: Protocol, candidate_count: int) -> int:
    """The search's budget: `max_runs`, or else as many runs as the GPU-hour cap pays for."""
    cap, seeds = protocol.resource_cap, len(protocol.evaluation_seeds)
    gpu_minutes = cap.wall_minutes_per_allocation * protocol.allocation_gpus
    affordable = int(cap.maximum_reserved_gpu_hours * 60 / gpu_minutes + 1e-9)
    stated = protocol.search.max_runs if protocol.search else None
    return min(candidate_count * seeds, stated or max(seeds, min(affordable, MAX_RUNS)))


def search_problems(protocol: Protocol, rows: Sequence[Row]) -> Iterator[Problem]:
    search, seeds = protocol.search, len(protocol.evaluation_seeds)
    is_adaptive = DESIGNS[protocol.design].is_adaptive
    if search is None:
        if is_adaptive:
            yield Problem("search", "is missing.", "add, say, search: {maximize: COLUMN}.")
        return
    if not is_adaptive:
        cause = f"has no effect on design {protocol.design}."
        yield Problem("search", cause, "set design: search.")
    if not seeds <= (runs := most_runs(protocol, len(rows))) <= MAX_RUNS:
        cause = f"is {runs}, but proving an answer takes {seeds} runs, and {MAX_RUNS} is the limit."
        yield Problem("search.max_runs", cause, "give a number between them.")
    names = [row.configuration_id for row in rows]
    if search.baseline not in (None, *names):
        fix = f"did you mean {nearest(str(search.baseline), names)!r}?"
        yield Problem("search.baseline", "is no configuration.", fix)
    if search.maximize == SPEED:
        if any(row.total_training_steps < 2 for row in rows):
            cause = "needs two steps or more, as the first is not timed."
            yield Problem("search.maximize", cause, "raise total_training_steps.")
        return
    settings = [row.settings() for row in rows]
    columns = {key for row in settings for key in row}
    if search.maximize not in columns:
        fix = f"did you mean {nearest(search.maximize, [SPEED, *sorted(columns)])!r}?"
        yield Problem("search.maximize", f"names {search.maximize!r}, which is no column.", fix)
    elif any(_number(row.get(search.maximize)) is None for row in settings):
        cause = f"names {search.maximize}, which is not a number in every configuration."
        yield Problem("search.maximize", cause, f"name a numeric column, or {SPEED}.")


def _number(cell: object) -> float | None:
    """The number in a cell, if it holds one. A user's own column in a CSV table is text."""
    try:
        return None if isinstance(cell, bool) else float(parse_number(cell))
    except ValueError:
        return None


def _level(cell: object) -> float | None:
    """A tunable setting as a number. A switch counts as 0 or 1."""
    return {"false": 0.0, "true": 1.0}.get(str(cell).lower(), _number(cell))


def _is_tied_to_goal(rows: Sequence[_Settings], values: Sequence[float], key: str) -> bool:
    """Whether a column only gives each value of the maximized column a number or a name."""
    texts = {value: str(row.get(key)) for row, value in zip(rows, values, strict=True)}
    if any(texts[value] != str(row.get(key)) for row, value in zip(rows, values, strict=True)):
        return False
    is_numeric = all(_number(row.get(key)) is not None for row in rows)
    return is_numeric or len(set(texts.values())) == len(texts)


def _heaviness(
    rows: Sequence[_Settings], varying: Sequence[str], directions: Mapping[str, int]
) -> list[float]:
    """Rank rows by how much memory their settings ask for. Each varied column adds from 0 to 1.

    This only decides the order of runs, as heavier settings are often faster.
    """
    totals = [0.0] * len(rows)
    for key in varying:
        if key in directions:
            numbers = [directions[key] * (_level(row.get(key)) or 0) for row in rows]
        else:
            numbers = [_number(row.get(key)) or 0 for row in rows]
        levels = sorted(set(numbers))
        for position, number in enumerate(numbers):
            totals[position] += levels.index(number) / max(1, len(levels) - 1)
    return totals
