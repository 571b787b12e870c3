"""Growth of one stage under the higher peak of another."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support import fake_gpu
from support.campaigns import rlvram, rlvram_json
from support.composed import Script, compose_campaign
from support.reports import page_of, words

from rlvram.monitors.trace import stream
from rlvram.monitors.trace.format import row_format, trace_header
from rlvram.monitors.trace.read import Trace
from rlvram.results.run.events import Events, Step
from rlvram.results.run.evidence import Evidence, _cuts
from rlvram.results.run.growth import run_growth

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
    launch = {"rule": {"limit_mib": LIMIT_MIB}}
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


def test_a_long_trace_gives_the_same_growth(tmp_path, monkeypatch):
    evidence = job(lambda n: [(stage, np.repeat(x, 9).tolist()) for stage, x in usual_step(n)])
    trace, ended, path = evidence.trace, evidence.ended, tmp_path / "trace.csv"
    rows = zip(trace.seconds, trace.used_mib[:, 0], strict=True)
    path.write_text(trace_header(1) + "".join(row_format(1) % (s, 0, mib, 0, 0) for s, mib in rows))
    for name, value in {"WHOLE_BYTES": 0, "BLOCK_BYTES": 4096, "SPANS": 3}.items():
        monkeypatch.setattr(stream, name, value)
    short = stream.read_trace(path, 1, (0.05, ended["end_seconds"]), _cuts(evidence.events, ended))
    assert len(short.seconds) < len(trace.seconds) / 4
    growth = run_growth(replace(evidence, trace=short))
    assert (growth, growth.limit.step) == (run_growth(evidence), 47)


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
