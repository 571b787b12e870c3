import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlvram.monitors.trace.format import row_format, trace_header
from rlvram.monitors.trace.read import largest, parse_trace

NAN = float("nan")


def content(times, second_gpu=lambda _: 200):
    rows = (row_format(2) % (t, 50, 100, 60, 5, second_gpu(t), NAN, NAN) for t in times)
    return (trace_header(2) + "".join(rows)).encode()


def test_what_is_written_is_read():
    trace = parse_trace(content([0, 0.1], lambda t: 81558.5625 + t * 10), 2)
    assert trace.device_peaks_mib() == [100, 81559.5625]
    assert trace.power_watts[0, 0] == 60
    assert np.isnan(trace.power_watts[:, 1]).all()


def test_damaged_power_readings_cost_no_memory_sample():
    """So an export, which also reads power, gives the labels that an audit gives."""
    damaged = content([0]) + b"0.1,50,900,6x,5,200,70,5\n0.2,50,100,60,5,300\n"
    for memory_only in True, False:
        assert parse_trace(damaged, 2, memory_only).device_peaks_mib() == [900, 300]
    assert parse_trace(damaged, 2).mean_power_watts(slice(None), 0) == 60


@pytest.mark.parametrize(
    ("times", "flaw"),
    [
        ([0, 1, 2, 3], ""),
        ([-9, 0.5, 1.5, 2.5, 30], ""),
        ([0, 1, 2.001, 3], "no sample for 1,001 ms from 1.0 s"),
        ([0.6, 1, 2, 3], "no sample from before"),
        ([0, 1, 2, 2.4], "stop at 2.4 s"),
        ([0, 1, 0.5, 1.5, 2.5], "backwards"),
        ([], "no sample from before"),
    ],
)
def test_a_valid_trace_covers_the_run_without_a_gap(times, flaw):
    found = parse_trace(content(times), 2).coverage(0.5, 2.5).flaw(1000, max_gap_ms=1000)
    assert flaw in found
    assert bool(found) == bool(flaw)


@pytest.mark.parametrize(
    ("gaps_ms", "longest_ms", "valid"),
    [
        ([100] * 20, 100, True),
        ([100] * 10 + [9000] + [100] * 10, 9000, True),
        ([100, 9000], 9000, True),
        ([100, 200, 100] * 7, 200, True),
        ([200] * 20, 200, False),
        ([800, 800], 800, False),
        ([100] * 5 + [800] * 9, 800, False),
        ([100] * 600 + [800] * 100, 800, False),
        ([100] * 5 + [3000] * 3, 3000, True),
        (([100] * 40 + [5000]) * 100, 5000, True),
    ],
)
def test_a_trace_that_is_slower_than_asked_throughout_is_not_valid(gaps_ms, longest_ms, valid):
    times = np.cumsum([0, *gaps_ms]) / 1000
    coverage = parse_trace(content(times), 2).coverage(0.01, times[-1] - 0.01)
    assert coverage.longest_gap_ms == longest_ms
    assert (coverage.flaw(100, 10_000) == "") == valid


def test_samples_that_stop_are_a_gap_until_the_end():
    assert parse_trace(content([0, 0.1]), 2).coverage(0, 60).longest_gap_ms == 59_900


def test_only_memory_that_grows_is_use():
    for readings, rise in [([900, 500, NAN, 500], 0), ([900, 500, NAN, 700], 200), ([NAN] * 4, 0)]:
        assert parse_trace(content(range(4), readings.__getitem__), 2).rises_mib() == [0, rise]


def test_failed_readings_of_one_gpu_are_a_gap():
    trace = parse_trace(content(range(5), lambda t: NAN if t == 2 else 1), 2)
    assert "Device 1 has no sample for 2,000 ms" in trace.coverage(0, 4).flaw(1000, 1000)


def test_a_torn_last_line_is_dropped_whole():
    assert parse_trace(content([0, 1])[:-3], 2).seconds.tolist() == [0]


@given(
    st.integers(0, 400),
    st.integers(0, 30),
    st.binary(max_size=30) | st.sampled_from([b"inf", b"\n", b"#", b'"']),
)
def test_damage_costs_only_the_lines_that_it_touches(position, length, damage):
    whole, start = content(range(20)), len(trace_header(2)) + position
    trace = parse_trace(whole[:start] + damage + whole[start + length :], 2, memory_only=True)
    assert len(set(trace.seconds) & set(range(20))) >= 17
    assert 200 <= largest(trace.used_mib) < float("inf")
    assert isinstance(trace.coverage(0, 19).flaw(1000, 1000), str)


@given(st.binary())
def test_bytes_without_the_header_are_no_samples(data):
    assert parse_trace(data, 1).device_peaks_mib() == [None]
