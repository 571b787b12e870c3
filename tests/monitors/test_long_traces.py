"""A long trace is condensed as it is read, and gives the figures of the whole."""

import numpy as np
import pytest
from support.composed import Script, compose_campaign

from rlvram.monitors.trace import read
from rlvram.monitors.trace.format import row_format, trace_header
from rlvram.monitors.trace.read import largest, parse_trace
from rlvram.results.run.evidence import read_evidence
from rlvram.results.run.growth import run_growth
from rlvram.results.run.result import run_result
from rlvram.results.store.campaign import open_campaign


def condense_everything(monkeypatch):
    for name, value in {"WHOLE_BYTES": 0, "BLOCK_BYTES": 3000, "SPANS": 7}.items():
        monkeypatch.setattr(read, name, value)


@pytest.mark.parametrize("seed", range(12))
def test_gaps_failed_readings_and_damage_count_as_in_the_whole(tmp_path, monkeypatch, seed):
    condense_everything(monkeypatch)
    random = np.random.default_rng(seed)
    times = np.cumsum(random.choice([0.1, 0.101, 0.8, 12], 600, p=[0.5, 0.3, 0.195, 0.005]))
    values = random.integers(0, 80_000, (600, 7)).astype(float)
    values[random.random(values.shape) < 0.05] = np.nan
    rows = [row_format(2) % (time, *row) for time, row in zip(times, values, strict=True)]
    rows.insert(random.integers(600), ["junk\n", "\0" * 9000, rows[0]][seed % 3] * (seed > 3))
    path = tmp_path / "trace.csv"
    path.write_text(trace_header(2) + "".join(rows) + "999,1,999999")
    run, cuts = tuple(times[[0, -1]] + random.uniform(-1, 1, 2)), np.sort(random.choice(times, 9))
    whole, short = parse_trace(path.read_bytes(), 2), read.read_trace(path, 2, run, cuts)
    assert len(short.seconds) < len(whole.seconds) / 4
    assert short.coverage(*run) == whole.coverage(*run)
    assert short.rises_mib() == whole.rises_mib()
    assert short.device_peaks_mib() == whole.device_peaks_mib()
    np.testing.assert_equal(short.used_mib[[0, -1]], whole.used_mib[[0, -1]])
    if not whole.coverage(*run).damage:
        assert figures_between(short, cuts) == pytest.approx(figures_between(whole, cuts))


def figures_between(trace, cuts):
    edges = np.searchsorted(trace.seconds, cuts)
    parts = list(map(slice, edges, edges[1:]))
    peaks = [largest(trace.used_mib[part, 1]) for part in parts]
    return peaks + [trace.mean_power_watts(part, 0) for part in parts]


def test_a_result_and_each_steps_peak_are_the_same(tmp_path, monkeypatch):
    script = Script(steps=8, growth_mib=-300, stage_samples=90)
    store = open_campaign(compose_campaign(tmp_path, lambda row, seed: script, taken=1)).store
    whole = read_evidence(store, "claims/00000/run-1")
    condense_everything(monkeypatch)
    short = read_evidence(store, "claims/00000/run-1")
    assert len(short.trace.seconds) < len(whole.trace.seconds) / 4
    assert (run_result(short), run_growth(short)) == (run_result(whole), run_growth(whole))
