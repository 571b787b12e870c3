"""The intervals of the rule of probing, against published tables and by their coverage."""

import random

import pytest

from rlvram.protocols.probing.intervals import expected_best, ratio_interval, t_quantile


@pytest.mark.parametrize(
    ("probability", "degrees", "expected"),
    [(0.975, 1, 12.706), (0.975, 2, 4.303), (0.975, 5, 2.571), (0.995, 10, 3.169), (0.9, 30, 1.31)],
)
def test_t_quantiles_are_those_of_the_tables(probability, degrees, expected):
    assert t_quantile(probability, degrees) == pytest.approx(expected, abs=0.001)


def test_the_expected_lead_of_the_best_is_that_of_normal_order_statistics():
    found = [expected_best(count) for count in (1, 2, 5, 10)]
    assert found == pytest.approx([0, 0.564, 1.163, 1.539], abs=0.03)


def test_an_interval_holds_the_true_ratio_about_as_often_as_it_says():
    draw, held = random.Random(0), 0
    for _ in range(400):
        above = [1.2 * draw.lognormvariate(0, 0.1) for _ in range(6)]
        found = ratio_interval(above, [draw.lognormvariate(0, 0.04) for _ in range(4)])
        held += found.low <= 1.2 <= found.high
    assert 372 <= held <= 394


def test_no_interval_is_given_without_a_repeat():
    assert ratio_interval([2.0], [1.0]) is None
    assert ratio_interval([], [1.0, 1.1]) is None


def test_equal_timings_do_not_shrink_an_interval_below_the_least_noise():
    found = ratio_interval([2.0, 2.0], [1.0, 1.0], least_noise=0.04)
    assert found.low < 1.9 < found.estimate < 2.1 < found.high
