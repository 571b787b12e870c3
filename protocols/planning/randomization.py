"""Draw balanced random orders and GPU subsets. SHA-256 keeps them the same on every Python."""

import hashlib
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")
Subset = tuple[int, ...]


def shuffled(items: Iterable[T], seed: int, purpose: str) -> list[T]:
    return sorted(items, key=lambda item: _draw(seed, purpose, item))


def _draw(seed: int, purpose: str, item: object) -> bytes:
    return hashlib.sha256(f"{seed}/{purpose}/{item}".encode()).digest()


def balanced_orders(strata: Sequence[tuple[str, str]], seed: int) -> list[bool]:
    """For each (workload, pair of configurations), whether its smaller run goes first.

    The items are shuffled with each workload and pair kept together, and the order alternates
    along the result. So it is balanced to within one: overall, by workload and by pair.
    """

    def sort_key(index: int) -> tuple[bytes, bytes, bytes]:
        workload, pair = strata[index]
        return _draw(seed, "workload", workload), _draw(seed, "pair", pair), _draw(seed, "", index)

    smaller_first = set(sorted(range(len(strata)), key=sort_key)[::2])
    return [index in smaller_first for index in range(len(strata))]


def balanced_subsets(sizes: Sequence[int], gpus: int, seed: int) -> list[Subset]:
    """Choose GPUs for runs of these sizes. Each subset, and each GPU, is used equally often ± 1."""
    ordinals = shuffled(range(gpus), seed, "ordinals")
    drawn = {}
    for size, count in sorted(Counter(sizes).items()):
        rounds, rest = divmod(count, math.comb(gpus, size))
        every = list(itertools.combinations(range(gpus), size))
        subsets = every * rounds + _even_selection(shuffled(every, seed, "subset")[:rest], ordinals)
        order = shuffled(range(count), seed, f"assignment of {size}")
        drawn[size] = iter([subsets[position] for position in order])
        # The next size favours the ordinals that this one used less.
        extra = rest * size % gpus
        ordinals = ordinals[extra:] + ordinals[:extra]
    return [next(drawn[size]) for size in sizes]


def _even_selection(subsets: list[Subset], ordinals: Sequence[int]) -> list[Subset]:
    """Swap members until the distinct subsets use all ordinals evenly, the first ones most.

    While `over` is used more than `under`, some subset holds `over` without `under` and has
    its swapped twin outside the selection, so each step succeeds.
    """
    share, extra = divmod(sum(map(len, subsets)), len(ordinals))
    surplus = {ordinal: -share - (rank < extra) for rank, ordinal in enumerate(ordinals)}
    for ordinal in itertools.chain.from_iterable(subsets):
        surplus[ordinal] += 1
    chosen = dict.fromkeys(subsets)
    while surplus[over := max(ordinals, key=surplus.__getitem__)] > 0:
        under = min(ordinals, key=surplus.__getitem__)
        swap = {over: under, under: over}
        twins = ((s, tuple(sorted(swap.get(o, o) for o in s))) for s in chosen if over in s)
        old, new = next((s, twin) for s, twin in twins if twin not in chosen)
        del chosen[old]
        chosen[new] = None
        surplus[over] -= 1
        surplus[under] += 1
    return list(chosen)
