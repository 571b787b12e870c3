"""When a run counts as hung, second by second, with a patience of 60 s."""

import json
from types import SimpleNamespace

import pytest

from rlvram.launch.supervisor import hang_watch
from rlvram.results.store.records import EVENTS, METRICS

LINES = {
    "stage": (EVENTS, {"stage": "rollout"}),
    "step": (EVENTS, {"step": 1}),
    "metrics": (METRICS, {"step": 1, "data": {}}),
    "head's stage": (f"head/{EVENTS}", {"stage": "rollout"}),
    "head's step": (f"head/{EVENTS}", {"step": 1, "time": 2e9}),
}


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
