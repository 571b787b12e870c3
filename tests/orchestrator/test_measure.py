import json
import os
import sys

import numpy as np
import pytest
from support.campaigns import rlvram, rlvram_json
from support.nvml import TRAINER

import rlvram as api
from rlvram.cli.measure import sparkline

HOLD_300_MIB = "import os, time; held = b'x' * 300 * 2**20; "


@pytest.fixture
def two_gpus(nvml, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "6,3")
    return nvml


@pytest.mark.nvml
def test_peaks_by_device_and_stage(two_gpus, tmp_path):
    two_gpus.set([3], base_mib=100)
    found = rlvram_json("measure", "--out", tmp_path / "m", "--", *TRAINER, "--seconds", 1)
    assert (found["state"], found["exit_code"], found["peak_mib"]) == ("within_margin", 0, 20590)
    assert found["devices"] == [
        {"uuid": two_gpus.uuids[6], "peak_mib": 20490},
        {"uuid": two_gpus.uuids[3], "peak_mib": 20590},
    ]
    assert (found["stages"]["rollout"], found["stages"]["actor_update"]) == (10590, 20590)
    launch = json.loads((tmp_path / "m/run/launch.json").read_text())
    assert launch["versions"]["driver"] == "570.86.15"


@pytest.mark.nvml
@pytest.mark.parametrize(
    ("options", "trainer", "state", "reason"),
    [
        (["--limit-mib", 20000], [], "above_margin", "completed"),
        ([], ["--oom"], "memory_failure", "gpu_memory"),
        ([], ["--exit-code", 5], "unresolved", "unknown"),
        (["--timeout", 1], ["--seconds", 600], "unresolved", "timeout"),
    ],
)
def test_other_endings_exit_with_one(two_gpus, options, trainer, state, reason):
    found = rlvram_json("measure", *options, "--", *TRAINER, *trainer, exit_code=1)
    assert (found["state"], found["reason"]) == (state, reason)


@pytest.mark.nvml
def test_a_foreign_process_takes_the_label_away(two_gpus):
    two_gpus.hold(os.getpid(), 500, gpus=[3])
    assert rlvram_json("measure", "--", "true", exit_code=1)["reason"] == "contaminated"


@pytest.mark.nvml
def test_mig_and_no_gpu_are_refused(two_gpus):
    two_gpus.set([3], mig=1)
    assert "MIG" in rlvram("measure", "--", "true", exit_code=2).stderr
    two_gpus.fail_init()
    assert "--device host" in rlvram("measure", "--", "true", exit_code=2).stderr


def test_every_mistake_is_listed_and_nothing_is_overwritten(tmp_path):
    (tmp_path / "mine.txt").write_text("kept")
    options = "--device", "host", "--out", tmp_path, "--timeout", "nan", "--interval-ms", 0
    found = rlvram_json("measure", *options, "--", "no-such-program", exit_code=2)
    places = {problem["place"] for problem in found["problems"]}
    assert places == {"--timeout", "--interval-ms", "no-such-program", str(tmp_path)}
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]


def test_output_passes_through_and_a_sparkline_follows():
    done = rlvram("measure", "--device", "host", "--", "cat", input="through\n")
    assert done.stdout.startswith("through\n")
    assert "\nhost " in done.stdout


def test_a_sparkline_hides_no_spike():
    values = np.zeros(10_000)
    values[4321], values[9000:] = 80, np.nan
    line = sparkline(values, 80)
    assert len(line) == 50
    assert line.count(line[21]) == 1
    assert line.endswith(" ")


@pytest.mark.parametrize(
    ("then", "copies"),
    [
        ("time.sleep(1)", 1),
        ("os.fork(); time.sleep(1)", 1),
        ("del held; os.fork(); held = b'y' * 300 * 2**20; time.sleep(2)", 2),
    ],
    ids=["alone", "shared pages", "own pages"],
)
def test_host_memory_counts_each_page_once(then, copies):
    measured = api.measure([sys.executable, "-c", HOLD_300_MIB + then], device="host")
    assert 300 * copies <= measured.peak_mib < 300 * copies + 100
