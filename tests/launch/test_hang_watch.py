"""When a run counts as hung, second by second, with a patience of 60 s."""

import json
import os
import subprocess
from contextlib import ExitStack
from types import SimpleNamespace

import psutil
import pytest
from support.campaigns import wait_for

from rlvram.launch.supervisor import hang_watch, progress
from rlvram.monitors.trace.format import TRACE_FILE, row_format, trace_header
from rlvram.results.store.records import EVENTS, METRICS

LINES = {
    "stage": (EVENTS, {"stage": "rollout"}),
    "step": (EVENTS, {"step": 1}),
    "metrics": (METRICS, {"step": 1, "data": {}}),
    "head's stage": (f"head/{EVENTS}", {"stage": "rollout"}),
    "head's step": (f"head/{EVENTS}", {"step": 1, "time": 2e9}),
}


@pytest.fixture
def no_processes(monkeypatch):
    """Other tests leave Slurm's daemons below this process, and their work is not the run's."""
    monkeypatch.setattr(progress, "_efforts", lambda *_: {})


@pytest.mark.parametrize(
    ("happenings", "hung_at"),
    [
        ({}, None),
        ({10: "error"}, 70),
        ({5: "step", 10: "error"}, 70),
        ({10: "error", 11: "stage"}, 70),  # written as it unwinds
        ({10: "error", 30: "error", 60: "error"}, 70),  # echoes do not put it off
        ({10: "error", 11: "step"}, None),
        ({10: "error", 11: "metrics"}, None),
        ({10: "error", 30: "stage"}, None),
        ({10: "error", 11: "step", 12: "error"}, 70),
        ({10: "error", 30: "stage", 40: "error"}, 124),
        ({10: "error", 30: "stage", 40: "error", 41: "step"}, None),
        ({5: "head's step", 10: "error", 11: "head's stage"}, 70),
        ({10: "error", 11: "head's step"}, None),
        ({10: "error", 30: "head's stage"}, None),
    ],
)
@pytest.mark.usefixtures("no_processes")
def test_a_run_hangs_only_if_nothing_follows_its_error(tmp_path, monkeypatch, happenings, hung_at):
    clock = SimpleNamespace(monotonic=lambda: now, time=lambda: now)
    monkeypatch.setattr(hang_watch, "time", clock)
    (tmp_path / "head").mkdir()
    watch, errors = hang_watch.HangWatch(tmp_path, 60, tmp_path / "head"), 0
    for now in range(300):
        if happenings.get(now) == "error":
            errors += 1
        elif now in happenings:
            name, line = LINES[happenings[now]]
            with (tmp_path / name).open("a") as file:
                file.write(json.dumps(line) + "\n")
        if watch.hung(errors):
            break
    else:
        now = None
    assert now == hung_at


@pytest.mark.parametrize(
    ("limit", "error_at", "stages_at", "load", "hung_at"),
    [
        (600, 10, [], lambda _: (20000, 0), 70),
        (600, 10, [], lambda now: (20000, 100 if now < 100 else 0), 190),
        (600, 10, [], lambda now: (20000 + 100 * (now % 2), 0), None),
        (600, 10, [], lambda now: (20000, 60 + now % 40), None),
        (600, 10, [], lambda _: (20000, 100), 599),  # as ranks that spin in NCCL
        (3600, 10, [], lambda _: (20000, 100), 610),
        (3600, 10, [], lambda now: (20000 if now < 400 else 30000, 100), 1030),
        (600, 400, [], lambda _: (20000, 100), None),  # the limit came too soon to tell
        (600, 10, [500], lambda _: (20000, 100), None),
        (600, 120, [5, 105], lambda _: (20000, 0), 360),  # its stages take 100 s
        (600, 120, [5, 105, 250], lambda _: (20000, 0), None),
    ],
)
@pytest.mark.usefixtures("no_processes")
def test_a_long_step_is_no_hang(tmp_path, monkeypatch, limit, error_at, stages_at, load, hung_at):
    """`load` gives the second GPU's memory and utilisation."""
    now, clock = 0, SimpleNamespace(monotonic=lambda: now, time=lambda: now)
    for module in hang_watch, progress:
        monkeypatch.setattr(module, "time", clock)
    watch, ended_at = hang_watch.HangWatch(tmp_path, 60, deadline=limit), None
    with (tmp_path / TRACE_FILE).open("a", 1) as trace, (tmp_path / EVENTS).open("a", 1) as events:
        trace.write(trace_header(2))
        for now in range(limit):
            mib, percent = load(now)
            trace.write(row_format(2) % (now, 900, 490, 55, float("nan"), mib, 55, percent))
            if now in stages_at:
                print(json.dumps({"stage": "rollout", "time": 2e9 + now}), file=events)
            if watch.hung(int(now >= error_at)):
                ended_at = now
                break
    assert ended_at == hung_at


def test_workers_that_crowd_each_other_off_a_core_are_not_idle(tmp_path, monkeypatch):
    now, core = 0, min(os.sched_getaffinity(0))
    monkeypatch.setattr(hang_watch, "time", SimpleNamespace(monotonic=lambda: now, time=lambda: 0))
    with ExitStack() as stack:
        workers = []
        for _ in range(12):
            argv = ["sh", "-c", "read line; while :; do :; done"]
            workers.append(stack.enter_context(subprocess.Popen(argv, stdin=subprocess.PIPE)))
            stack.callback(workers[-1].kill)
            os.sched_setaffinity(workers[-1].pid, [core])
        watch = hang_watch.HangWatch(tmp_path, 60)
        for now in range(100):
            assert not watch.hung(1)
            if now == 30:  # each gets a twelfth of the core at most
                for worker in workers:
                    worker.stdin.close()
                wait_for(
                    lambda: all(psutil.Process(w.pid).cpu_times().user > 0.02 for w in workers)
                )
