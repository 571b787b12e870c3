"""What a search chooses among, and which candidates need at least as much memory as others."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..configuration import Configuration
from ..errors import Problem, nearest
from ..reading.field_types import parse_number
from ..schema import Protocol, SealedPrediction, Search
from ..vocabulary import Label

SPEED = "tokens_per_second"
MAX_CANDIDATES, MAX_RUNS = 1000, 200

# More of these never needs less memory, and more of those never needs more.
_COSTS = (
    *("actor_micro_batch", "rollout_logprob_micro_batch", "ref_logprob_micro_batch"),
    *("max_tokens_per_gpu", "vllm_gpu_memory_utilization", "max_num_seqs", "rollout_n"),
    *("train_batch_size", "max_prompt_length", "max_response_length"),
)
_SAVINGS = ("parameter_offload", "optimizer_offload", "activation_offload", "free_cache_engine")
_DIRECTION = dict.fromkeys(_COSTS, 1) | dict.fromkeys(_SAVINGS, -1)

_Settings = Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Candidate:
    """One configuration, as the rule sees it."""

    configuration_id: str
    value: float  # of the maximized column; for speed, how heavy its settings are among the rest
    loads: tuple[float, ...]  # the settings of known direction, signed so that more needs more
    kind: tuple[str, ...]  # the others: candidates that differ in them cannot be compared
    predicted_mib: float | None = None
    is_ruled_out: bool = False  # its sealed verdict is `no`

    def needs_at_least(self, other: "Candidate") -> bool:
        pairs = zip(self.loads, other.loads, strict=True)
        return self.kind == other.kind and all(own >= theirs for own, theirs in pairs)


@dataclass(frozen=True)
class Space:
    """All that is sealed before a search's first run."""

    candidates: list[Candidate]  # by rising value
    seeds: list[int]
    limit_mib: float
    max_runs: int
    for_speed: bool
    baseline: str | None = None


def search_space(
    protocol: Protocol,
    configurations: Mapping[str, Configuration],
    predictions: Mapping[str, SealedPrediction],
) -> Space:
    """`predictions` count only if every candidate has a peak."""
    search = protocol.search or Search(maximize=SPEED)
    names, for_speed = sorted(configurations), search.maximize == SPEED
    rows = [configurations[name].settings() for name in names]
    varying = _varying(rows)
    # A script's row may leave a column to the script, and its value is then unknown here.
    directed = [k for k in varying if k in _DIRECTION and all(r[k] is not None for r in rows)]
    values = _heaviness(rows, varying) if for_speed else [_value(row, search) for row in rows]
    others = [key for key in varying if key not in directed and key != search.maximize]
    if not for_speed:
        others = [key for key in others if not _follows(rows, values, key)]
    if not all(name in predictions and predictions[name].peak_mib for name in names):
        predictions = {}
    candidates = []
    for name, row, value in zip(names, rows, values, strict=True):
        signed = [key for key in directed if key != search.maximize]
        loads = [_DIRECTION[key] * row[key] for key in signed] + [value] * (not for_speed)
        kind = tuple(str(row.get(key)) for key in others)
        expected = _expected(predictions.get(name), protocol)
        candidates.append(Candidate(name, value, tuple(loads), kind, *expected))
    return Space(
        candidates=sorted(candidates, key=lambda each: (each.value, each.loads)),
        seeds=sorted(protocol.evaluation_seeds),
        limit_mib=protocol.memory_margin_limit_mib,
        max_runs=most_runs(protocol, len(names)),
        for_speed=for_speed,
        baseline=search.baseline,
    )


def most_runs(protocol: Protocol, candidates: int) -> int:
    cap, seeds = protocol.resource_cap, len(protocol.evaluation_seeds)
    minutes = cap.wall_minutes_per_allocation * protocol.allocation_gpus
    affordable = int(cap.maximum_reserved_gpu_hours * 60 / minutes + 1e-9)
    stated = protocol.search.max_runs if protocol.search else None
    return min(candidates * seeds, stated or max(seeds, min(affordable, MAX_RUNS)))


def search_problems(protocol: Protocol, rows: Sequence[Configuration]) -> Iterator[Problem]:
    search, seeds = protocol.search, len(protocol.evaluation_seeds)
    if search is None:
        if protocol.design == "search":
            yield Problem("search", "is missing.", "add, say, search: {maximize: COLUMN}.")
        return
    if protocol.design != "search":
        yield Problem(
            "search", f"has no effect on design {protocol.design}.", "set design: search."
        )
    if not seeds <= (runs := most_runs(protocol, len(rows))) <= MAX_RUNS:
        cause = f"is {runs}, but proving an answer takes {seeds} runs, and {MAX_RUNS} is the limit."
        yield Problem("search.max_runs", cause, "give a number between them.")
    names = [row.configuration_id for row in rows]
    if search.baseline not in (None, *names):
        fix = f"did you mean {nearest(str(search.baseline), names)!r}?"
        yield Problem("search.baseline", "is no configuration.", fix)
    yield from _goal_problems(search, rows)


def _goal_problems(search: Search, rows: Sequence[Configuration]) -> Iterator[Problem]:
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


def _expected(prediction: SealedPrediction | None, protocol: Protocol) -> tuple[float | None, bool]:
    if prediction is None or prediction.peak_mib is None:
        return None, False
    # An engine with too small a cache fails at a low peak.
    fails = prediction.predicted_state == Label.MEMORY_FAILURE
    return max(
        prediction.peak_mib, fails * protocol.device_capacity_mib
    ), prediction.verdict == "no"


def _value(row: _Settings, search: Search) -> float:
    return _number(row.get(search.maximize)) or 0


def _number(value: object) -> float | None:
    """A table's own columns are text."""
    try:
        return None if isinstance(value, bool) else float(parse_number(value))
    except ValueError:
        return None


def _varying(rows: Sequence[_Settings]) -> list[str]:
    keys = sorted({key for row in rows for key in row})
    return [key for key in keys if len({str(row.get(key)) for row in rows}) > 1]


def _follows(rows: Sequence[_Settings], values: Sequence[float], key: str) -> bool:
    """Whether a column is part of the maximized one's ladder: a number or name for each rung."""
    texts = {value: str(row.get(key)) for row, value in zip(rows, values, strict=True)}
    if any(texts[value] != str(row.get(key)) for row, value in zip(rows, values, strict=True)):
        return False
    is_numeric = all(_number(row.get(key)) is not None for row in rows)
    return is_numeric or len(set(texts.values())) == len(texts)


def _heaviness(rows: Sequence[_Settings], varying: Sequence[str]) -> list[float]:
    """Each numeric setting adds from 0 to 1. It only orders the runs: heavier is often faster."""
    totals = [0.0] * len(rows)
    for key in varying:
        numbers = [
            _DIRECTION[key] * (row[key] or 0) if key in _DIRECTION else _number(row.get(key)) or 0
            for row in rows
        ]
        levels = sorted(set(numbers))
        for position, number in enumerate(numbers):
            totals[position] += levels.index(number) / max(1, len(levels) - 1)
    return totals
