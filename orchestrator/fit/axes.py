"""The settings that `fit` tries around a script's own."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import product
from typing import Any

from ...protocols.configuration import Configuration
from ...protocols.errors import InputError, Problem, nearest
from ...protocols.planning.configuration_rows import name_part
from ...protocols.search.candidates import SPEED
from ...protocols.verl.batch_rules import least_token_budget
from ...protocols.verl.keys import COLUMN_KEYS
from ...protocols.verl.stack import Stack

Columns = dict[str, Any]
Axis = list[Columns]  # one setting's values, of which some are several columns

BASELINE = "own"
_UTILIZATION, _OFFLOADS = "vllm_gpu_memory_utilization", ("parameter_offload", "optimizer_offload")
_FACTORS = (0.25, 0.5, 1, 2, 4, 8)


def candidate_rows(
    own: Configuration,
    stack: Stack,
    maximize: str,
    varied: Mapping[str, Sequence[Any]],
    fixed: Collection[str],
    on_gpus: bool,
) -> list[Columns]:
    """The script's own settings first. A column that the user gives has no axis of ours."""
    axes = _harmless_axes(own, stack, on_gpus) if maximize == SPEED else []
    if maximize != SPEED and maximize not in varied:
        axes.append(_ladder(own, stack, maximize))
    axes = [axis for axis in axes if next(iter(axis[0])) not in {*varied, *fixed}]
    axes = [[{k: v for k, v in each.items() if k not in fixed} for each in axis] for axis in axes]
    axes += [[{column: value} for value in values] for column, values in varied.items()]
    rows = [{k: v for part in parts for k, v in part.items()} for parts in product(*axes)]
    as_written = {column: getattr(own, column) for column in rows[0]}
    # An axis is named by its first column, since the others follow that.
    named = [next(iter(axis[0])) for axis in axes if len(axis) > 1]
    others = {
        "-".join(name_part(column, row[column]) for column in named) or "changed": row
        for row in rows
        if row != as_written
    }
    first = {column: value for column, value in as_written.items() if value is not None}
    return [{"configuration_id": name, **row} for name, row in ({BASELINE: first} | others).items()]


def _harmless_axes(own: Configuration, stack: Stack, on_gpus: bool) -> list[Axis]:
    """These trade memory for speed, and leave the training's mathematics alone."""
    if own.use_dynamic_bsz:
        batches = _ladder(own, stack, "max_tokens_per_gpu")
    else:
        batches = [
            each | _logprob_batches(own, each) for each in _ladder(own, stack, "actor_micro_batch")
        ]
    if not on_gpus:
        return [batches]
    offloads = ([{column: False}, {column: True}] for column in _OFFLOADS)
    return [batches, _ladder(own, stack, _UTILIZATION), *offloads]


def _ladder(own: Configuration, stack: Stack, column: str) -> Axis:
    value = getattr(own, column, None) if column in COLUMN_KEYS else None
    values: Iterable[float]
    if column == _UTILIZATION:
        shares = (round(own.vllm_gpu_memory_utilization + step / 10, 3) for step in range(-2, 3))
        values = [share for share in shares if 0.1 <= share <= 0.9 or share == value]
    elif type(value) is not int or value < 1 or column == "gpu_count":
        known = nearest(column, [SPEED, *COLUMN_KEYS])
        fix = f"give its values with --vary; or did you mean {known!r}?"
        raise InputError(Problem("--maximize", f"has no usual values to try for {column}.", fix))
    elif column == ("actor_micro_batch" if own.use_dynamic_bsz else "max_tokens_per_gpu"):
        cause = f"names {column}, which has no effect with use_dynamic_bsz {own.use_dynamic_bsz}."
        raise InputError(Problem("--maximize", cause, "name the other, or --set use_dynamic_bsz."))
    elif column == "actor_micro_batch":
        prompts = min(stack.mini_batch_size or own.train_batch_size, own.train_batch_size)
        values = _divisors_near(value, _sequences_on_a_gpu(own, prompts))
    else:
        least = least_token_budget(own) if column == "max_tokens_per_gpu" else 1
        values = {max(min(least, value), round(value * factor)) for factor in _FACTORS}
    return [{column: each} for each in sorted(values)]


def _logprob_batches(own: Configuration, actor: Columns) -> Columns:
    """They grow and shrink with the actor's."""
    factor, sequences = (
        actor["actor_micro_batch"] / own.actor_micro_batch,
        _sequences_on_a_gpu(own, own.train_batch_size),
    )
    names = ["rollout_logprob_micro_batch", *["ref_logprob_micro_batch"] * own.use_kl_loss]
    sizes = {name: getattr(own, name) for name in names}
    return (
        sizes
        if factor == 1
        else {n: _divisor_near(s * factor, sequences) for n, s in sizes.items()}
    )


def _divisors_near(size: int, sequences: int) -> set[int]:
    return {size, *(_divisor_near(size * factor, sequences) for factor in _FACTORS)}


def _divisor_near(size: float, sequences: int) -> int:
    return max(n for n in range(1, max(1, min(int(size), sequences)) + 1) if sequences % n == 0)


def _sequences_on_a_gpu(own: Configuration, prompts: int) -> int:
    return max(1, prompts * own.rollout_n * own.sequence_parallel_size // own.gpu_count)
