import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rlvram.results.report.figures.downsample import (
    break_at_gaps,
    downsample,
    isolated,
    merge_spans,
)

READINGS = st.floats(0, 80000) | st.just(np.nan)
SAMPLES = st.lists(st.tuples(st.floats(0, 5), READINGS), min_size=30, max_size=200)


@given(SAMPLES, st.integers(1, 9))
def test_every_sample_has_one_as_high_drawn_within_a_bucket_of_it(samples, buckets):
    pauses, y = np.array(samples).T
    x = np.cumsum(pauses)
    drawn_x, drawn_y = downsample(x, y, buckets)
    assert len(drawn_x) <= 3 * buckets + 2
    assert (np.diff(drawn_x) >= 0).all()
    known = ~np.isnan(drawn_y)
    assert set(zip(drawn_x[known], drawn_y[known], strict=True)) <= set(zip(x, y, strict=True))
    for time, mib in zip(x, y, strict=True):
        near = drawn_y[abs(drawn_x - time) <= (x[-1] - x[0]) / buckets + 1e-9]
        assert np.isnan(near).any() if np.isnan(mib) else np.nanmin(near) <= mib <= np.nanmax(near)


def test_single_sample_spikes_survive_in_a_day_of_samples():
    x, y = np.arange(864_000) / 10, np.full(864_000, 20000.0)
    spikes = {1: 39000, 123_457: 40100, 863_998: 38000}
    y[list(spikes)] = list(spikes.values())
    drawn_x, drawn_y = downsample(x, y)
    assert len(drawn_x) < 1000
    high = drawn_y > 20000
    assert dict(zip((drawn_x[high] * 10).round(), drawn_y[high], strict=True)) == spikes


def test_a_gap_breaks_the_line_and_a_lone_sample_gets_a_dot():
    x, y = break_at_gaps(np.array([0, 0.1, 3, 6, 6.1]), np.array([1.0, 2, 9, 3, 4]), longest=1)
    assert np.array_equal(y, [1, 2, np.nan, 9, np.nan, 3, 4], equal_nan=True)
    assert x[isolated(y)].tolist() == [3]


def test_only_spans_too_close_to_tell_apart_are_merged():
    assert merge_spans([(0, 1), (1.1, 2), (5, 6)], closest=0.5) == [(0, 2), (5, 6)]
