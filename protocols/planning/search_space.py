"""Check a protocol's `search` key, and turn its configurations into a search's candidates."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..configuration import Row
from ..designs import DESIGNS
from ..errors import Problem, nearest
from ..probing.history import RESPONSE_LENGTH, ProbeSpace
from ..reading.field_types import parse_number
from ..schema import Protocol, SealedPrediction, Search
from ..search.candidates import MAX_RUNS, SPEED, Candidate, SearchSpace
from ..tunables import memory_directions
from ..vocabulary import Label
from .probing_problems import probing_problems

_Settings = Mapping[str, Any]
_REPEATED_TIMINGS = 8  # the runs that a search for speed may add, to tell a gain from noise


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
    own = configurations[search.baseline].settings() if search.baseline else None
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
        candidates.append(
            Candidate(
                *(name, value, tuple(loads), kind, predicted_mib, is_ruled_out),
                change=_change(row, own, varying) if own else (0, 0),
                is_last_resort=name in search.last_resorts,
            )
        )
    return SearchSpace(
        candidates=sorted(candidates, key=lambda each: (each.value, each.loads)),
        seeds=sorted(protocol.evaluation_seeds),
        limit_mib=protocol.memory_margin_limit_mib,
        max_runs=most_runs(protocol, len(names)),
        for_speed=for_speed,
        baseline=search.baseline,
        least_seeds=search.least_seeds or len(protocol.evaluation_seeds),
        spare_runs=search.spare_runs,
        worst_case=search.worst_case,
        timeout_seconds=protocol.resource_cap.payload_timeout_seconds,
        probes=_probe_space(protocol, search),
        loss_changes=search.loss_changes,
        left_alone=search.left_alone or "",
    )


def _probe_space(protocol: Protocol, search: Search) -> ProbeSpace | None:
    if search.probes is None:
        return None
    return ProbeSpace(
        goal=search.maximize,
        limit_mib=protocol.memory_margin_limit_mib,
        capacity_mib=protocol.device_capacity_mib,
        on_gpus=protocol.device != "host",
        **search.probes.model_dump(),
    )


def most_runs(protocol: Protocol, candidate_count: int) -> int:
    """The search's budget: `max_runs`, or else as many runs as the GPU-hour cap pays for.

    Runs beyond one for each candidate and seed are added only as far as the cap pays for them.
    """
    search = protocol.search or Search(maximize=SPEED)
    if search.one_allocation and search.max_runs:
        return search.max_runs  # the cap ends the allocation, however many runs it has had
    cap, seeds = protocol.resource_cap, len(protocol.evaluation_seeds)
    minutes: float = cap.wall_minutes_per_allocation
    if search.one_allocation:
        minutes = cap.payload_timeout_seconds / 60
    gpu_minutes = minutes * protocol.allocation_gpus
    affordable = min(int(cap.maximum_reserved_gpu_hours * 60 / gpu_minutes + 1e-9), MAX_RUNS)
    sealed = candidate_count * seeds
    useful = sealed + search.spare_runs + search.worst_case
    if search.maximize == SPEED and search.baseline and candidate_count > 1:
        useful += _REPEATED_TIMINGS
    if search.probes:
        useful = MAX_RUNS
    allowed = search.max_runs or max(search.least_seeds or seeds, affordable)
    return min(allowed, max(sealed, min(useful, affordable)))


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
    if (search.least_seeds or 0) > seeds:
        cause = f"is {search.least_seeds}, but there are only {seeds} evaluation_seeds."
        yield Problem("search.least_seeds", cause, "lower it, or give more seeds.")
    seeds = min(seeds, search.least_seeds or seeds)
    if not seeds <= (runs := most_runs(protocol, len(rows))) <= MAX_RUNS:
        cause = f"is {runs}, but proving an answer takes {seeds} runs, and {MAX_RUNS} is the limit."
        yield Problem("search.max_runs", cause, "give a number between them.")
    names = [row.configuration_id for row in rows]
    named = {
        "baseline": [search.baseline] if search.baseline else [],
        "loss_changes": search.loss_changes,
        "last_resorts": search.last_resorts,
    }
    for key, given in named.items():
        for name in sorted({*given}.difference(names)):
            cause = (
                "is no configuration." if key == "baseline" else f"names {name!r}, but no row does."
            )
            yield Problem(f"search.{key}", cause, f"did you mean {nearest(name, names)!r}?")
    if search.probes:
        yield from probing_problems(search.probes)
    if search.probes and search.baseline is None:
        cause = "is missing, but probes look for changes to a baseline."
        yield Problem("search.baseline", cause, "name the configuration with your own settings.")
    if search.probes and search.maximize not in (SPEED, RESPONSE_LENGTH):
        cause = f"can maximize only {SPEED} or {RESPONSE_LENGTH}, not {search.maximize}."
        yield Problem("search.probes", cause, "remove it, and whole runs will find the answer.")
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


def _change(row: _Settings, own: _Settings, varying: Sequence[str]) -> tuple[int, float]:
    """In how many columns a row leaves the baseline, and by how many doublings in all."""
    changed = [key for key in varying if str(row.get(key)) != str(own.get(key))]
    pairs = [(_number(row.get(key)) or 0, _number(own.get(key)) or 0) for key in changed]
    doublings = (abs(math.log2(new / old)) if new * old > 0 else 1 for new, old in pairs)
    return len(changed), round(sum(doublings), 6)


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
