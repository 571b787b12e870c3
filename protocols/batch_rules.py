"""Rules on batch shapes that trainers check only after the queue and their start-up."""

from collections.abc import Callable, Iterator

from .configuration import LATER_COLUMNS, Configuration
from .errors import Problem

_ONLY_VERL_CHANGES = ("algorithm", "adaptation", *sorted(LATER_COLUMNS))


def trl_problems(row: Configuration) -> Iterator[Problem]:
    yield from split_problems(row, ("actor_micro_batch",))
    for name in _ONLY_VERL_CHANGES:
        if (value := getattr(row, name)) != Configuration.model_fields[name].default:
            cause = f"has {name} {value}, which the trl trainer cannot do."
            yield Problem(f"configuration {row.configuration_id}", cause, 'use trainer "verl".')
    if row.rollout_n < 2:
        cause = "GRPO compares responses, but rollout_n is 1."
        yield Problem(f"configuration {row.configuration_id}", cause, "set it to 2 or more.")


def split_problems(
    row: Configuration, micro_batches: tuple[str, ...], gpus_per_sequence: int = 1
) -> Iterator[Problem]:
    """A step's sequences must split evenly over the GPUs, and then into each micro batch."""
    place = f"configuration {row.configuration_id}"
    sequences = row.train_batch_size * row.rollout_n
    per_gpu, left_over = divmod(sequences, row.gpu_count)
    if left_over:
        cause = (
            f"train_batch_size × rollout_n = {sequences} is not divisible by "
            f"gpu_count {row.gpu_count}."
        )
        yield Problem(place, cause, f"make train_batch_size a multiple of {row.gpu_count}.")
        return
    per_gpu *= gpus_per_sequence
    for name in micro_batches:
        if per_gpu % (size := getattr(row, name)):
            cause = f"{name} {size} does not divide the {per_gpu} sequences of each GPU."
            yield Problem(place, cause, f"use one of {divisors(per_gpu)}.")


def divisors(number: int, allowed: Callable[[int], bool] = lambda _: True) -> str:
    """As a list for a message."""
    found = [n for n in range(1, min(number, 256) + 1) if number % n == 0 and allowed(n)]
    return ", ".join(map(str, found))
