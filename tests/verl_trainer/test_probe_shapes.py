"""The made-up batches must cost as much as any that verl can make, and tell splits apart."""

import ast
import heapq
import math
import random

import pytest
from support.shaped_probes import padded_tokens
from support.verl import verl_folder

from rlvram.launch.payload.rlvram_verl.probing.shapes import (
    Layout,
    Split,
    fullest_micro_batch,
    uneven,
    worst_case,
)

CAP = (100, 900)


def budget(tokens):
    return Split(dynamic=True, size=tokens)


def fixed(sequences):
    return Split(dynamic=False, size=sequences)


def micro_batch(shape):
    return shape.rows[: shape.split.size]


@pytest.fixture(scope="module")
def split_as_0_8():
    """verl 0.8's own partition, without importing the torch that the rest of its file needs."""
    source = (verl_folder("0.8.0") / "verl/utils/seqlen_balancing.py").read_text()
    (function,) = (n for n in ast.parse(source).body if getattr(n, "name", "") == "karmarkar_karp")
    names = {"heapq": heapq}
    exec(ast.unparse(function), names)

    def tokens_of_parts(lengths, tokens):
        count = min(len(lengths), math.ceil(sum(lengths) / tokens))
        parts = names["karmarkar_karp"]([24576 * n + n**2 for n in lengths], count, False)
        return [sum(lengths[index] for index in part) for part in parts]

    return tokens_of_parts


@pytest.mark.parametrize("tokens", [1000, 1002, 2500, 2950, 4096])
def test_a_hard_budget_is_filled_exactly_and_within_the_caps(tokens):
    shape = worst_case(budget(tokens), Layout(budget_gpus=2), CAP, 64, shortest_prompt=10)
    assert sum(map(sum, micro_batch(shape))) == 2 * tokens
    assert shape.rows == micro_batch(shape) * 2
    assert all(0 < prompt <= CAP[0] and 0 < response <= CAP[1] for prompt, response in shape.rows)


def test_a_budget_above_the_whole_mini_batch_costs_only_the_mini_batch():
    for layout in (Layout(), Layout(has_hard_budget=False), Layout(removes_padding=False)):
        assert worst_case(budget(10**6), layout, CAP, 8, 10) == ([CAP] * 8, fixed(8))


def test_with_padding_one_long_row_makes_every_short_row_cost_as_much():
    shape = worst_case(budget(1500), Layout(removes_padding=False), CAP, 64, shortest_prompt=49)
    assert micro_batch(shape) == [CAP] * 13


@pytest.mark.parametrize("tokens", [1000, 1024, 1500, 1999, 2000, 4100])
@pytest.mark.parametrize("shortest", [11, 50, 101])
def test_no_padded_micro_batch_costs_more_than_the_worst_case(tokens, shortest):
    shape = worst_case(budget(tokens), Layout(removes_padding=False), CAP, 1000, shortest - 1)
    costliest = padded_tokens(tokens, sum(CAP), shortest)
    assert costliest <= len(micro_batch(shape)) * sum(CAP) < costliest + 2 * sum(CAP)


def test_a_deferred_sync_and_a_pipeline_get_more_micro_batches():
    assert len(worst_case(fixed(2), Layout(micro_batches=3), CAP, 64, 10).rows) == 6
    assert len(worst_case(fixed(2), Layout(micro_batches=3, count_unit=4), CAP, 64, 10).rows) == 8


def test_no_batch_overshoots_a_soft_budget_by_more_than_the_worst_case(split_as_0_8):
    draw = random.Random(0)
    for _ in range(400):
        longest, count = draw.choice([100, 4000, 30000]), draw.randint(2, 24)
        tokens, usual = round(longest * draw.uniform(1, 5)), draw.randint(2, longest)
        kinds = [usual] * draw.choice([1, 20]) + [longest, 2, draw.randint(2, longest)]
        lengths = draw.choices(kinds, k=count)
        most = fullest_micro_batch(tokens, longest, count, is_hard=False)
        assert max(split_as_0_8(lengths, tokens)) <= most, (lengths, tokens)


def test_the_worst_overshoot_is_one_that_verl_really_makes(split_as_0_8):
    assert fullest_micro_batch(1000, 1000, 10, is_hard=False) == 1800
    assert max(split_as_0_8([900] * 10, 1000)) == 1800


SPLITS = [*map(fixed, (1, 2, 3, 8, 32, 64)), *map(budget, (1000, 1100, 64000))]


@pytest.mark.parametrize("own", SPLITS)
def test_unequal_splits_give_some_row_another_longest_neighbour(own, split_as_0_8):
    """That is what Dr. GRPO divides by."""

    def longest_of_each_part(shape):
        lengths, size = list(map(sum, shape.rows)), shape.split.size
        if shape.split.dynamic:
            assert size >= max(lengths)
            return len(split_as_0_8(lengths, size)) > 1 and "several"
        parts = [lengths[start : start + size] for start in range(0, len(lengths), size)]
        assert len(parts[-1]) == size
        return len(parts) > 1 and [max(part) for part in parts for _ in part]

    for other in SPLITS:
        first, second = uneven(own, other, Layout(), safe_tokens=1000)
        assert first.rows == second.rows
        assert (longest_of_each_part(first) == longest_of_each_part(second)) == (own == other)


def test_the_uneven_batch_shrinks_until_the_larger_split_fits():
    first, _ = uneven(fixed(64), fixed(1), Layout(), safe_tokens=1000)
    assert 64 * max(map(sum, first.rows)) <= 1000
