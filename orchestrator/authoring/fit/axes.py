"""The settings that `fit` tries around a script's own."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import product
from typing import Any

from ....frameworks.verl.batch_rules import MICRO_BATCHES
from ....frameworks.verl.engines import SEQUENCE_PARALLEL
from ....frameworks.verl.keys import COLUMN_KEYS
from ....frameworks.verl.scripts.batches import LOGPROB, REFERENCE, UPDATE, Batches
from ....frameworks.verl.scripts.idle_columns import OFFLOADS, TOKEN_BUDGET, why_idle
from ....protocols.errors import InputError, Problem, nearest
from ....protocols.planning.configuration_rows import name_part
from ....protocols.search.candidates import MAX_CANDIDATES, SPEED

Columns = dict[str, Any]
Axis = list[Columns]  # one setting's values, of which some are several columns

BASELINE = "own"
_UTILIZATION = "vllm_gpu_memory_utilization"
_FACTORS = (0.25, 0.5, 1, 2, 4, 8)
_MOST_COMBINATIONS = 4 * MAX_CANDIDATES  # those that verl would refuse are no candidates


def candidate_rows(
    own: Batches,
    maximize: str,
    varied: Mapping[str, Sequence[Any]],
    fixed: Collection[str],
    on_gpus: bool,
    notes: list[str],
) -> list[Columns]:
    """The script's own settings first. Columns in `varied` or `fixed` get no usual values."""
    given = {*varied, *fixed}
    axes: list[Axis] = []
    if maximize == SPEED:
        usual = [column for column in _harmless_columns(own, on_gpus) if column not in given]
        if unread := [column for column in usual if own.columns[column] is None]:
            notes.append(
                f"The script's own {', '.join(unread)} cannot be read, so the search leaves that "
                "as it is. --vary COLUMN=A,B gives values to try."
            )
        axes = [_harmless_axis(own, column) for column in usual if column not in unread]
    elif maximize not in given:
        axes = [_maximized_axis(own, maximize)]
    notes += [f"{name} has no effect {why}." for name in varied if (why := why_idle(own, name))]
    axes = [[{k: v for k, v in each.items() if k not in fixed} for each in axis] for axis in axes]
    axes += [[{column: value} for value in values] for column, values in varied.items()]
    # An axis is named by its first column, since the others follow that.
    sizes = {next(iter(axis[0])): len(axis) for axis in axes if len(axis) > 1}
    if (count := math.prod(sizes.values())) > _MOST_COMBINATIONS:
        factors = " × ".join(f"{size:,} of {column}" for column, size in sizes.items())
        raise too_many_candidates(f"{count:,} candidates ({factors})")
    rows = [{k: v for part in parts for k, v in part.items()} for parts in product(*axes)]
    as_written = {column: own.columns.get(column) for column in rows[0]}
    others = {
        "-".join(name_part(column, row[column]) for column in sizes) or "changed": row
        for row in rows
        if row != as_written
    }
    first = {column: value for column, value in as_written.items() if value is not None}
    return [{"configuration_id": name, **row} for name, row in ({BASELINE: first} | others).items()]


def too_many_candidates(how_many: str) -> InputError:
    cause = f"gives {how_many}, over a search's limit of {MAX_CANDIDATES:,}."
    return InputError(Problem("--vary", cause, "give fewer values, or hold a column with --set."))


def _harmless_columns(own: Batches, on_gpus: bool) -> list[str]:
    """These trade memory for speed, and leave the training's mathematics alone."""
    columns = [UPDATE, TOKEN_BUDGET, *((_UTILIZATION, *OFFLOADS) if on_gpus else ())]
    return [each for each in columns if own.settings.keys(each) and not why_idle(own, each)]


def _harmless_axis(own: Batches, column: str) -> Axis:
    if column in OFFLOADS:
        return [{column: False}, {column: True}]
    axis = _ladder(own, column)
    if column == UPDATE:
        return [each | _logprob_batches(own, each[UPDATE] / own.columns[UPDATE]) for each in axis]
    return axis


def _maximized_axis(own: Batches, column: str) -> Axis:
    value = own.columns.get(column)
    if why := why_idle(own, column):
        cause = f"names {column}, which has no effect {why}."
        raise InputError(Problem("--maximize", cause, "name another, or change that setting."))
    if column != _UTILIZATION and (type(value) is not int or value < 1 or column == "gpu_count"):
        known = nearest(column, [SPEED, *COLUMN_KEYS])
        fix = f"give its values with --vary; or did you mean {known!r}?"
        raise InputError(Problem("--maximize", f"has no usual values to try for {column}.", fix))
    return _ladder(own, column)


def _ladder(own: Batches, column: str) -> Axis:
    value = own.columns[column]
    values: Iterable[float]
    if column == _UTILIZATION:
        shares = (round(value + step / 10, 3) for step in (-2, -1, 1, 2))
        values = [value, *(share for share in shares if 0.1 <= share <= 0.9)]
    elif column in MICRO_BATCHES:
        values = {_micro_batch_near(own, column, factor) for factor in _FACTORS}
    else:
        least = _least_token_budget(own) if column == TOKEN_BUDGET else 1
        values = {max(min(least, value), round(value * factor)) for factor in _FACTORS}
    return [{column: each} for each in sorted(values)]


def _least_token_budget(own: Batches) -> int:
    """verl refuses one that cannot hold the longest sequence. If that is unknown, the script's."""
    prompt, response = own.columns["max_prompt_length"], own.columns["max_response_length"]
    if not (prompt and response):
        return int(own.columns[TOKEN_BUDGET])
    # TorchTitan does not spread the budget over its context-parallel GPUs.
    gpus = None if own.settings.strategy == "torchtitan" else own.columns[SEQUENCE_PARALLEL]
    return int(-(-(prompt + response) // (gpus or 1)))


def _logprob_batches(own: Batches, factor: float) -> Columns:
    """They grow and shrink with the actor's."""
    names = [name for name in (LOGPROB, REFERENCE) if own.is_used(name) and own.columns[name]]
    return {name: _micro_batch_near(own, name, factor) for name in names}


def _micro_batch_near(own: Batches, column: str, factor: float) -> int:
    """The largest size up to `factor` times the script's that divides a GPU's sequences."""
    size: int = own.columns[column]
    if factor == 1:
        return size
    sequences = own.sequences_on_a_gpu(column)
    if sequences is None:  # a GPU has a multiple of these, whatever the values that are unknown
        whole = (own.prompts(column) or own.mini_batch or 0) * (own.responses or 1)
        is_even = whole and own.gpus and whole % own.gpus == 0
        sequences = math.lcm(size, whole // own.gpus) if own.gpus and is_even else size
    most = int(size * factor)
    small = [n for n in range(1, min(most, math.isqrt(sequences)) + 1) if sequences % n == 0]
    divisors = (*small, *(sequences // n for n in small))
    return max((n for n in divisors if n <= most and n % own.unit == 0), default=own.unit)
