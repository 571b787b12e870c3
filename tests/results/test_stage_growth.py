"""Growth of one stage or GPU under the higher peak of another."""

import sys
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
from support import fake_gpu
from support.campaigns import rlvram, rlvram_json
from support.composed import Script, compose_campaign
from support.reports import page_of, words

from rlvram.cli.measure import _growth_words
from rlvram.monitors.trace import read
from rlvram.monitors.trace.format import row_format, trace_header
from rlvram.monitors.trace.read import Trace
from rlvram.results.report.figures.growth import _growing, outlook
from rlvram.results.run import trend
from rlvram.results.run.events import Events, Step
from rlvram.results.run.evidence import Evidence, _cuts
from rlvram.results.run.growth import GrowingGpu, run_growth
from rlvram.results.run.trend import GpuPeaks, fit_gpus

LIMIT_MIB, ROLLOUT = 38_000, ("rollout", [34_000] * 10)


def update_mib(step):
    return 10_000 + 600 * step  # above the limit in step 47


def job(step_of, steps=range(1, 13), then=(), exit_code=0):
    """Ten samples a second. `step_of` gives a step's stages with their samples; `then` follows."""
    used, events = [0.0], Events([(0.05, "initializing")])
    for number, stages in [*((n, step_of(n)) for n in steps), (None, then)]:
        for stage, samples in stages:
            if stage:
                events.stage_changes.append((len(used) / 10 - 0.03, stage))
            used += samples
        if number:
            events.steps[number] = Step(len(used) / 10 - 0.04)
    ended = {"start_seconds": 0.05, "end_seconds": len(used) / 10 - 0.02, "origin_at": 0}
    trace = Trace(np.arange(len(used)) / 10, np.zeros(len(used)), np.array(used)[:, None])
    launch = {"rule": {"limit_mib": LIMIT_MIB}, "node": "head", "devices": [{"index": 0}]}
    return Evidence(Path(), launch, ended | {"exit_code": exit_code}, trace, events, {}, None)


def usual_step(step):
    return [ROLLOUT, ("update", [34_000] * 3 + [update_mib(step)] * 7)]


@pytest.mark.parametrize(
    "samples",
    [
        lambda mib: [mib] * 10,
        lambda mib: [34_000, mib],
        lambda mib: [mib],
        lambda mib: [34_000] * 5 + [mib] * 5,
        lambda mib: [34_002, 30_000, 25_000, 20_000, *[mib] * 6],
        lambda mib: [34_000, 3000, 3000, mib, *[3000] * 6],
        lambda mib: [34_000, *[mib] * 4, *[3000] * 5],
    ],
    ids=["clean", "two samples", "one sample", "late", "slow release", "spike", "offloaded"],
)
def test_the_memory_that_a_stage_inherits_hides_no_growth(samples):
    growth = run_growth(job(lambda n: [ROLLOUT, ("update", samples(update_mib(n)))]))
    update, rollout = growth.stages["update"], growth.stages["rollout"]
    assert update.step_peaks_mib == {n: update_mib(n) for n in range(1, 13)}
    assert (growth.mib_per_step, rollout.mib_per_step, update.mib_per_step) == (0, 0, 600)
    assert growth.limit == update.limit
    assert (growth.limit.step, growth.limit.stage, rollout.limit) == (47, "update", None)


def test_a_stage_that_holds_what_it_inherits_has_that_peak():
    rollout = ("rollout", [34_000] * 9 + [3000])
    growth = run_growth(job(lambda n: [("weight_sync", [34_000] * 5), rollout]))
    assert set(growth.stages["rollout"].step_peaks_mib.values()) == {34_000}


def test_a_stage_with_no_sample_of_its_own_has_no_figure():
    brief = [("reward", [34_000]), ("advantage", [])]
    growth = run_growth(job(lambda n: [ROLLOUT, *brief, usual_step(n)[1]]))
    assert not {"reward", "advantage"} & set(growth.stages)
    assert growth.stages["update"].mib_per_step == 600


def test_a_stage_of_every_tenth_step_passes_the_limit_in_such_a_step():
    def step_of(n):
        between_steps = [(None, [5000 + 300 * (n - 1)] * 2)] if n % 10 == 1 else []
        validation = [("validation", [5000 + 300 * n] * 5)] if n % 10 == 0 else []
        return [*between_steps, ROLLOUT, *validation]

    growth = run_growth(job(step_of, range(1, 54)))
    validation = growth.stages["validation"]
    assert list(validation.step_peaks_mib) == [10, 20, 30, 40, 50]
    assert (validation.mib_per_step, growth.limit.step) == (300, 120)


def test_a_stage_that_no_longer_comes_has_no_forecast():
    growth = run_growth(job(lambda n: usual_step(n) if n < 8 else [ROLLOUT]))
    assert growth.limit is None


def test_the_limit_is_that_of_the_stage_that_reaches_it_first():
    growth = run_growth(job(lambda n: [("rollout", [34_000 + 150 * n] * 9), usual_step(n)[1]]))
    assert (growth.limit.stage, growth.limit.step) == ("rollout", 27)
    assert list(growth.growing_stages()) == ["update", "rollout"]


def test_a_resumed_job_counts_in_its_own_steps():
    growth = run_growth(job(usual_step, range(21, 31)))
    assert list(growth.stages["update"].step_peaks_mib) == list(range(21, 31))
    assert (growth.limit.step, growth.limit.seconds) == (47, pytest.approx(2 * 27, abs=0.1))


@pytest.mark.parametrize(("mib", "expected"), [(3000, (47, False)), (40_000, (13, True))])
def test_a_step_that_fails_counts_only_above_the_limit(mib, expected):
    growth = run_growth(job(usual_step, then=[ROLLOUT, ("update", [mib] * 4)], exit_code=1))
    assert (growth.limit.step, growth.limit.passed, growth.limit.stage) == (*expected, "update")
    assert growth.stages["update"].mib_per_step == 600


def test_one_stage_may_last_for_all_steps_or_none_be_reported():
    named = run_growth(job(lambda n: [("train" if n == 1 else None, [update_mib(n)] * 3)]))
    assert named.stages["train"].step_peaks_mib == named.step_peaks_mib
    unnamed = run_growth(job(lambda n: [(None, [update_mib(n)] * 3)]))
    assert (unnamed.stages, unnamed.limit.step, unnamed.limit.stage) == ({}, 47, None)


def test_a_stage_grows_on_another_node_with_another_clock():
    head, other = job(lambda n: [ROLLOUT, ("update", [5000] * 10)]), job(usual_step)
    later = replace(other.trace, seconds=other.trace.seconds + 7)
    other = replace(other, trace=later, ended=other.ended | {"origin_at": 93})
    peers = [{"name": "other", "clock_offset_seconds": 100}]
    growth = run_growth(
        replace(head, launch=head.launch | {"peers": peers}, peers={"other": other})
    )
    assert (growth.stages["update"].mib_per_step, growth.limit.step) == (600, 47)


def gpus(*updates_mib, stage="update", samples=10):
    """A job with a GPU for each function of the step. Their indexes begin at 4."""

    def on_one(mib_of):
        rollout = [("rollout", [36_000] * samples)] if stage else []
        return job(lambda n: [*rollout, (stage, [mib_of(n)] * samples)])

    jobs = [on_one(mib_of) for mib_of in updates_mib]
    trace = replace(jobs[0].trace, used_mib=np.hstack([each.trace.used_mib for each in jobs]))
    devices = [{"index": 4 + n} for n in range(len(jobs))]
    return replace(jobs[0], trace=trace, launch=jobs[0].launch | {"devices": devices})


def flat_mib(step):
    return 33_000


def hidden_mib(step):
    return 24_000 + 600 * step  # above the limit in step 24


HIDDEN_MIB = {step: hidden_mib(step) for step in range(1, 13)}


def test_a_fuller_gpu_hides_no_growth():
    growth = run_growth(gpus(flat_mib, hidden_mib))
    update = growth.stages["update"]
    assert (update.mib_per_step, update.limit.step, growth.limit) == (600, 24, update.limit)
    assert set(update.step_peaks_mib.values()) == {33_000}
    assert (update.gpu, growth.gpu) == (GrowingGpu(None, 5, HIDDEN_MIB), None)
    assert _growth_words(asdict(growth)) == "+600 MiB a step in update on GPU 5"
    assert "The peak of update on GPU 5 grows by 600 MiB a step." in outlook(growth, False)
    assert _growing(growth)["update on GPU 5"].step_peaks_mib == HIDDEN_MIB


def test_a_fuller_gpu_hides_no_growth_in_a_job_without_stages():
    growth = run_growth(gpus(flat_mib, hidden_mib, stage=None))
    assert (growth.mib_per_step, growth.limit.step, growth.gpu.index) == (600, 24, 5)
    assert _growth_words(asdict(growth)) == "+600 MiB a step on GPU 5"
    assert _growing(growth)["whole steps on GPU 5"].step_peaks_mib == HIDDEN_MIB


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        ([lambda n: 33_000 + 50 * n], (600, 24, 4)),
        ([lambda n: 32_000 + 300 * n], (300, 21, None)),
        ([flat_mib, lambda n: 1000 + 900 * n], (600, 24, 4)),
        ([flat_mib, *[lambda n: 1000 + 900 * n] * 62], (600, 24, 4)),
        ([lambda n: 30_000], (600, 24, 4)),
        ([hidden_mib], (600, 24, None)),
        ([lambda n: np.nan], (600, 24, None)),
        ([lambda n: 39_000], (600, 1, 4)),
    ],
    ids=["slower", "sooner", "faster", "64 GPUs", "overtaken", "alike", "unread", "passed"],
)
def test_the_growth_is_that_of_the_gpu_that_reaches_the_limit_first(others, expected):
    update = run_growth(gpus(hidden_mib, *others)).stages["update"]
    assert (update.mib_per_step, update.limit.step, update.gpu and update.gpu.index) == expected


def test_a_gpu_grows_although_some_of_its_steps_have_no_sample():
    growth = run_growth(gpus(flat_mib, lambda n: hidden_mib(n) if n % 4 else np.nan))
    assert (growth.limit.step, growth.stages["update"].mib_per_step) == (24, 600)


def test_a_fuller_node_hides_no_growth():
    head, other = gpus(flat_mib, flat_mib), gpus(lambda n: 5000, hidden_mib)
    peers = [{"name": name, "clock_offset_seconds": 0} for name in ("lost", "other")]
    nodes = {"lost": None, "other": replace(other, launch=other.launch | {"node": "other"})}
    growth = run_growth(replace(head, launch=head.launch | {"peers": peers}, peers=nodes))
    assert (growth.limit.step, growth.stages["update"].gpu.step_peaks_mib) == (24, HIDDEN_MIB)
    assert _growth_words(asdict(growth)) == "+600 MiB a step in update on GPU 5 of other"


def test_many_noisy_gpus_seldom_alarm_and_hide_no_growth():
    steps, random = np.arange(1.0, 41), np.random.default_rng(0)
    runs = random.normal(20_000, 200, (100, len(steps), 64))
    runs[:, :, 0] += 13_000

    def limit_steps(count):
        return [fit_gpus(GpuPeaks(steps[:count], r[:count]), LIMIT_MIB).limit_step for r in runs]

    assert min(limit_steps(count).count(None) for count in (5, 8, 40)) >= 95
    runs[:, :, 9] += 200 * steps
    assert limit_steps(40) == pytest.approx([90] * 100, abs=6)


def test_few_of_many_growing_gpus_are_fitted(monkeypatch):
    fitted, fit = [], trend.fit_growth
    monkeypatch.setattr(trend, "fit_growth", lambda *given: fitted.append(1) or fit(*given))
    steps = np.arange(1.0, 41)
    found = fit_gpus(GpuPeaks(steps, 9000 + np.outer(steps, np.arange(100, 164))), LIMIT_MIB)
    assert (found.mib_per_step, found.column) == (163, None)
    assert len(fitted) <= 5


@pytest.mark.parametrize(
    ("evidence", "step"),
    [
        (job(lambda n: [(stage, np.repeat(x, 9).tolist()) for stage, x in usual_step(n)]), 47),
        (gpus(flat_mib, hidden_mib, samples=90), 24),
    ],
    ids=["under another stage", "under another GPU"],
)
def test_a_long_trace_gives_the_same_growth(evidence, step, tmp_path, monkeypatch):
    trace, ended, path = evidence.trace, evidence.ended, tmp_path / "trace.csv"
    count = trace.used_mib.shape[1]
    rows = (
        row_format(count) % (seconds, 0, *(cell for mib in used for cell in (mib, 0, 0)))
        for seconds, used in zip(trace.seconds, trace.used_mib, strict=True)
    )
    path.write_text(trace_header(count) + "".join(rows))
    for name, value in {"WHOLE_BYTES": 0, "BLOCK_BYTES": 4096, "SPANS": 3}.items():
        monkeypatch.setattr(read, name, value)
    cuts = _cuts(evidence.events, ended)
    short = read.read_trace(path, count, (0.05, ended["end_seconds"]), cuts)
    assert len(short.seconds) < len(trace.seconds) / 4
    growth = run_growth(replace(evidence, trace=short))
    assert (growth, growth.limit.step) == (run_growth(evidence), step)


def test_a_campaigns_report_names_the_stages_that_grow(tmp_path):
    script = Script(30_000, steps=6, growth_mib=100, stages={"rollout": 1, "actor_update": 0.5})
    page = page_of(compose_campaign(tmp_path, lambda *_: script), tmp_path)
    assert "actor_update 15,250 +50.0 480" in words(page, "growth")


TRAINER = """
import time
from fake_gpu import hold, stage, step
for number in range(1, 9):
    stage("rollout")
    hold(34000)
    time.sleep(0.2)
    stage("actor_update")
    time.sleep(0.05)
    hold(26000 + 600 * number)
    time.sleep(0.3)
    step(number)
"""


@pytest.mark.nvml
def test_measure_names_the_update_that_grows_under_the_rollout(nvml, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("PYTHONPATH", str(Path(fake_gpu.__file__).parent), prepend=":")
    out, command = tmp_path / "job", (sys.executable, "-c", TRAINER)
    said = rlvram("measure", "--interval-ms", 20, "--out", out, "--", *command).stdout
    assert "Growth: +600 MiB a step in actor_update" in said
    assert "the peak of actor_update would pass the margin limit in step 21," in said
    growth = rlvram_json("status", out)["growth"]
    assert (growth["mib_per_step"], growth["stages"]["rollout"]["mib_per_step"]) == (0, 0)
    assert growth["limit"] == growth["stages"]["actor_update"]["limit"]
    assert "The peak of actor_update grows by 600 MiB a step." in words(page_of(out, tmp_path))


UNEVEN_TRAINER = """
import os, time
from fake_gpu import hold, stage, step
first, second = os.environ["RLVRAM_GPU_UUIDS"].split(",")
hold(33000, [first])
stage("actor_update")
for number in range(1, 9):
    hold(24000 + 600 * number, [second])
    time.sleep(0.3)
    step(number)
    time.sleep(0.05)
"""


@pytest.mark.nvml
def test_measure_names_the_gpu_that_grows_under_a_fuller_one(nvml, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    monkeypatch.setenv("PYTHONPATH", str(Path(fake_gpu.__file__).parent), prepend=":")
    out, command = tmp_path / "job", (sys.executable, "-c", UNEVEN_TRAINER)
    said = rlvram("measure", "--interval-ms", 20, "--out", out, "--", *command).stdout
    assert "Growth: +600 MiB a step in actor_update on GPU 1" in said
    update = rlvram_json("status", out)["growth"]["stages"]["actor_update"]
    assert (update["limit"]["step"], update["gpu"]["index"]) == (25, 1)
    latest_mib = update["gpu"]["step_peaks_mib"]["8"]
    assert update["step_peaks_mib"]["8"] - latest_mib == 33_000 - 28_800
    row = f"actor_update on GPU 1 {latest_mib:,.0f} +600.0 25"
    assert row in words(page_of(out, tmp_path), "growth")
