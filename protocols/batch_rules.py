"""Rules on batch shapes that trainers check only after the queue and their start-up."""

from collections.abc import Callable, Iterator

from .configuration import Configuration
from .errors import Problem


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
    """The allowed divisors up to 256, as a list for a message."""
    found = [n for n in range(1, min(number, 256) + 1) if number % n == 0 and allowed(n)]
    return ", ".join(map(str, found))
