"""When repeated unresolved runs stop a campaign, and what the stop says."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from support.campaigns import launches, rlvram, wait_for, write_protocol
from support.composed import Script, compose_records

from rlvram.monitors.trace.read import parse_trace
from rlvram.orchestrator.allocation.earlier_runs import repeated_failure
from rlvram.protocols.planning.load import load_plan
from rlvram.results.run.events import Events, Step
from rlvram.results.run.evidence import Evidence
from rlvram.results.run.time_needed import time_needed
from rlvram.results.store import records
from rlvram.results.store.campaign import open_campaign
from rlvram.results.store.history import History


@pytest.mark.parametrize(
    ("start_up", "step_ends", "required", "expected"),
    [
        (600, [1800, 2800], 4, (4800, True)),
        (1200, [2700], 2, (4200, True)),
        (None, [2700], 2, (5400, True)),
        (600, [], 2, (6600, False)),
        (None, [], 2, (3600, False)),
        (100, [200, 300], 4, (3700, False)),
        (100, [200, 300], 2, (3600, False)),
    ],
    ids=["pace", "one step", "no stages", "no step", "nothing", "stalled", "no exit"],
)
def test_the_time_that_a_run_needs(start_up, step_ends, required, expected):
    stages = [
        (0, "initializing"),
        *([(50, "weight_sync"), (start_up, "rollout")] if start_up else []),
    ]
    events = Events(stages, {n: Step(seconds) for n, seconds in enumerate(step_ends, 1)})
    launch, ended = (
        {"rule": {"required_steps": required}, "configuration_id": "a", "variables": {}},
        {"start_seconds": 0, "end_seconds": 3600},
    )
    trace = parse_trace(b"", 1)
    assert time_needed(Evidence(Path(), launch, ended, trace, events, {}, None))[:2] == expected


def first_stop(folder, runs, at_once=False):
    """Each of `runs` is a configuration and a reason. Returns after how many the campaign stops."""
    rows = [{"configuration_id": name} for name in "abcd"]
    protocol = write_protocol(folder, configurations=rows, evaluation_seeds=[1, 2, 3, 4])
    campaign = open_campaign(compose_records(protocol, folder / "out", lambda *_: Script()))
    unused, store = list(load_plan(protocol).claims), campaign.store
    kept = {}
    for claim in unused:
        for name in (
            records.claim_record(claim.index),
            *(
                f"{records.run_folder(claim.index, 0)}/{kind}"
                for kind in (records.LAUNCH, records.RESULT)
            ),
        ):
            kept[name] = store.read(name)
            (store.root / name).unlink()
        shutil.move(store.root / records.claim_folder(claim.index), folder / str(claim.index))
    for number, (name, reason) in enumerate(map(str.split, runs), 1):
        claim = next(each for each in unused if each.runs[0].configuration_id == name)
        unused.remove(claim)
        shutil.move(folder / str(claim.index), store.root / records.claim_folder(claim.index))
        run, taken = records.run_folder(claim.index, 0), records.claim_record(claim.index)
        launch, result = f"{run}/{records.LAUNCH}", f"{run}/{records.RESULT}"
        state = "within_margin" if reason == "completed" else "unresolved"
        store.create(taken, kept[taken])
        store.create(launch, kept[launch] | {"launched_at": 1 if at_once else 100 * number})
        store.create(result, kept[result] | {"state": state, "reason": reason})
        if repeated_failure(campaign, run, store.read(result)):
            return number
    return None


@pytest.mark.parametrize(
    ("runs", "stops_after"),
    [
        ("a timeout, b timeout", 2),
        ("a timeout, a timeout, b timeout", 3),
        ("a timeout, b host_memory, c timeout", 3),
        ("a completed, b timeout, c timeout, d timeout", None),
        ("a timeout, b completed, c timeout", None),
        ("a completed, b contaminated, b contaminated, b contaminated", 4),
        ("a invalid_trace, b invalid_trace, c completed, d invalid_trace", None),
        ("a host_memory, b host_memory, c host_memory", 3),
        ("a failed_rollouts, a failed_rollouts, a failed_rollouts", None),
        ("a completed, b unclean_exit, c unclean_exit, d unclean_exit", None),
        ("a preempted, b preempted, c preempted", None),
    ],
)
def test_only_a_cause_that_is_no_candidates_own_stops_a_campaign(tmp_path, runs, stops_after):
    assert first_stop(tmp_path, runs.split(", ")) == stops_after


def test_runs_that_one_bad_moment_spoils_stop_nothing(tmp_path):
    assert first_stop(tmp_path, [f"{name} invalid_trace" for name in "abc"], at_once=True) is None


SLOW_TRAINER = """
hold(1000 * config["size"])
stage("rollout")
for number in range(1, 101):
    time.sleep(0.9)
    step(number)
"""


@pytest.mark.nvml
@pytest.mark.slurm
@pytest.mark.xdist_group("slurm-4")
def test_on_slurm_a_search_whose_runs_time_out_stops_after_two(tmp_path, slurm, nvml):
    protocol = write_protocol(
        tmp_path,
        SLOW_TRAINER,
        cap={"payload_timeout_seconds": 4},
        design="search",
        search={"maximize": "size", "max_runs": 8},
        configurations={"size": list(range(1, 17)), "total_training_steps": 100},
    )
    out = tmp_path / "out"
    said = rlvram("run", protocol, "--out", out, "--executor", "slurm", exit_code=1).stdout
    history = History(open_campaign(out))
    assert (len(launches(protocol)), len(history.allocations)) == (2, 1)
    assert history.stop["reason"] in " ".join(said.split())
    advice = re.search(
        r"needs about (\d+) s\. .* payload_timeout_seconds to (\d+)", history.stop["reason"]
    )
    assert 90 <= int(advice[1]) < int(advice[2]) <= 180
    wait_for(lambda: not subprocess.run(["squeue", "-h"], capture_output=True, check=True).stdout)
