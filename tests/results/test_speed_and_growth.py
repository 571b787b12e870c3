import numpy as np
import pytest
from support.composed import ORIGIN_AT, Script, compose_campaign

from rlvram.results.run.events import Step
from rlvram.results.run.evidence import read_evidence
from rlvram.results.run.growth import run_growth
from rlvram.results.run.speed import mean_speed, run_speed
from rlvram.results.run.trend import fit_growth
from rlvram.results.store.campaign import open_campaign


def verl_step(seconds, tokens):
    return Step(None, {"timing_s/step": seconds, "perf/total_num_tokens": tokens})


@pytest.mark.parametrize(
    ("steps", "speed"),
    [
        ({1: verl_step(90, 5), 2: verl_step(1, 100), 3: verl_step(3, 700)}, (200, 2)),
        ({1: Step(50), 2: Step(52, {"tokens": 100}), 3: Step(58, {"tokens": 300})}, (50, 4)),
        ({1: Step(5, {"num_tokens": 900}), 2: Step(7, {"num_tokens": 1000})}, (50, 2)),
        ({0: Step(1), 1: verl_step(90, 5), 2: verl_step(2, 100)}, (50, 2)),
        ({41: verl_step(90, 5), 42: verl_step(2, 100)}, (50, 2)),
        ({1: Step(1), 2: Step(2, {"tokens": 100}), 3: Step(3)}, (None, 1)),
        ({1: Step(1), 2: Step(2, {"tokens": 9}), 3: Step(2, {"tokens": 9})}, (None, None)),
        ({1: Step(1), 2: Step(None, {"tokens": 100})}, (None, None)),
        ({1: verl_step(1, 100)}, (None, None)),
        ({1: Step(0), 2: verl_step(1e-300, 1e300)}, (None, 1e-300)),
    ],
    ids=[
        "verl",
        "command",
        "trl",
        "validation",
        "resumed",
        "uncounted",
        "instant",
        "undated",
        "one",
        "overflow",
    ],
)
def test_speed_leaves_out_the_first_step_and_guesses_nothing(steps, speed):
    assert run_speed(steps) == speed


def test_a_mean_speed_needs_every_run():
    assert [mean_speed(values) for values in ([1, 2], [1, None], [])] == [1.5, None, None]


@pytest.mark.parametrize(
    ("peaks_mib", "expected"),
    [
        ([100, 110, 120, 130], (None, None)),
        ([100, 110, 120, 130, 140], (10, 92)),
        ([900, 110, 120, 130, 140], (10, 92)),
        ([500] * 20, (0, None)),
        ([900 - 10 * n for n in range(20)], (-10, None)),
        ([100, 1001, 100], (None, 2)),
        ([800 if n == 7 else 100 + 10 * n for n in range(30)], (10, 92)),
    ],
    ids=["few", "line", "start-up", "flat", "falling", "passed", "outlier"],
)
def test_growth_and_the_first_step_above_the_limit(peaks_mib, expected):
    assert fit_growth(dict(enumerate(peaks_mib, 1)), 1000) == expected


def test_a_peak_that_has_levelled_off_reaches_no_limit():
    assert fit_growth({step: 10 * min(step, 40) for step in range(1, 101)}, 1000)[1] is None


@pytest.mark.parametrize(
    ("peak_mib", "steps", "expected"),
    [
        (lambda n: 20_000 + 600 * max(0, n - 200), 203, (600, 231)),
        (lambda n: 20_000 + 50 * n + 550 * max(0, n - 10), 14, (600, 40)),
        (lambda n: 20_000 + 100 * n + 900 * min(n, 6), 20, (100, 127)),
        (lambda n: 20_000 + 500 * min(n, 10), 14, (0, None)),
        (lambda n: 20_000 + (5000 if n > 28 else 0), 30, (0, None)),
        (lambda n: 20_000 + 300 * (n % 8), 39, (0, None)),
    ],
    ids=["late", "faster", "slower", "plateau", "jump", "emptied"],
)
def test_recent_steps_decide(peak_mib, steps, expected):
    assert fit_growth({n: peak_mib(n) for n in range(1, steps + 1)}, 38_000) == expected


@pytest.mark.parametrize("steps", range(5, 30))
def test_a_cache_that_fills_reaches_no_limit(steps):
    peaks_mib = {n: round(24_000 - 4000 * 0.6**n) for n in range(1, steps + 1)}
    assert fit_growth(peaks_mib, 38_000)[1] is None


@pytest.mark.parametrize("steps", range(40, 45))
def test_a_leak_in_blocks_is_seen_between_its_blocks(steps):
    slope, step = fit_growth({n: 20_000 + 500 * (n // 5) for n in range(1, steps + 1)}, 38_000)
    assert (slope, step) == pytest.approx((100, 185), rel=0.1)


def test_a_leak_is_seen_whichever_step_its_memory_is_counted_in():
    random = np.random.default_rng(0)
    for steps in range(35, 135):
        blocks = np.arange(steps) + (random.random(steps) < 0.25)
        peaks_mib = dict(enumerate((13.328125 + blocks * 257 / 256).round(7).tolist(), 1))
        assert fit_growth(peaks_mib, 5000)[0] == pytest.approx(1, abs=0.1)


def test_noise_hides_no_late_start_and_seldom_makes_a_trend_of_a_jump():
    steps, noise = np.arange(1, 61), np.random.default_rng(2).normal(20_000, 150, (50, 60))

    def forecasts(rises_mib):
        return [fit_growth(dict(enumerate(row + rises_mib, 1)), 38_000)[1] for row in noise]

    assert forecasts(600 * np.maximum(0, steps - 52)) == pytest.approx([83] * 50, abs=8)
    assert forecasts(np.where(steps > 45, 3000, 0)).count(None) >= 48


def test_noise_is_seldom_growth_and_does_not_hide_it():
    noise = np.random.default_rng(1).normal(30_000, 200, (200, 60))
    flat = [fit_growth(dict(enumerate(row, 1)), 38_000) for row in noise]
    assert sum(step is not None for _, step in flat) <= 5
    leaky = [fit_growth(dict(enumerate(row + 30 * np.arange(60), 1)), 38_000) for row in noise]
    assert all(slope == pytest.approx(30, abs=6) and 210 < step < 310 for slope, step in leaky)


def test_the_time_of_the_limit_follows_from_the_pace_by_the_clock(tmp_path):
    script = Script(20_000, steps=6, growth_mib=100, metrics={"timing_s/step": 0.1})
    store = open_campaign(compose_campaign(tmp_path, lambda row, seed: script, taken=1)).store
    evidence = read_evidence(store, "claims/00000/run-1")
    growth = run_growth(evidence)
    assert growth.step_peaks_mib == {step: 19_900 + 100 * step for step in range(1, 7)}
    step = (evidence.launch["rule"]["limit_mib"] - 19_900) // 100 + 1
    assert (growth.mib_per_step, growth.limit.step, growth.limit.passed) == (100, step, False)
    assert growth.limit.at - ORIGIN_AT == pytest.approx(1.2 * step, abs=0.2)
