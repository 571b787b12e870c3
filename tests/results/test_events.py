import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlvram.results.run.events import MAX_LINE_BYTES, MAX_STAGE_NAMES, read_events

ENDED = {
    "ended_by": "exit",
    "origin_at": 1000.0,
    "clock_step_seconds": 0,
    "start_seconds": 0.1,
    "end_seconds": 9.0,
}


def read(folder, *lines, seen_at=(), **ended):
    lines = [n if isinstance(n, bytes) else json.dumps(n).encode() + b"\n" for n in lines]
    (folder / "events.jsonl").write_bytes(b"".join(lines))
    sizes = [len(b"".join(lines[: n + 1])) for n in range(len(seen_at))]
    observed = [
        {"seconds": t, "events_bytes": size} for t, size in zip(seen_at, sizes, strict=True)
    ]
    return read_events(folder, ENDED | ended, observed)


def test_a_stage_starts_at_its_own_time_or_else_when_it_was_seen(tmp_path):
    stages = {"stage": "a", "time": 1001.25}, {"stage": "b"}, {"stage": "c", "time": 5}
    events = read(tmp_path, *stages, seen_at=[1.3, 2.0, 3.0])
    assert events.stage_changes == [(0.1, "initializing"), (1.25, "a"), (2.0, "b"), (3.0, "c")]


def test_after_a_clock_step_the_trainers_times_are_not_believed(tmp_path):
    events = read(tmp_path, {"stage": "a", "time": 1001.0}, seen_at=[4.0], clock_step_seconds=-3)
    assert events.stage_changes[-1] == (4.0, "a")


@pytest.mark.parametrize(
    "line",
    [
        *({"step": value} for value in (True, "1", 1.5, -1, 0, 2, 10**400, [1], None)),
        [{"step": 1}],
        b'{"step": 1',
        b"[" * 100_000 + b"\n",
        b" " * MAX_LINE_BYTES + b'{"step": 1}\n',
    ],
    ids=lambda line: str(line)[:20],
)
def test_what_is_no_evidence_of_step_one(tmp_path, line):
    assert read(tmp_path, line).missing_steps(1) == 1


def test_every_step_is_needed_and_a_repeat_counts_once(tmp_path):
    assert read(tmp_path, {"step": 1}, {"step": 1}, {"step": 3}).missing_steps(3) == 1


def test_steps_survive_damage_around_them_and_join_verls_metrics(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step":2,"data":{"actor/loss":0.5}}\n{"step":3,"da')
    events = read(tmp_path, b"\xff\x00\n", b'{"step": 1, "loss": NaN, "lr": 1}\r\n', b'{"sta')
    assert {n: step.metrics for n, step in events.steps.items()} == {
        1: {"lr": 1},
        2: {"actor/loss": 0.5},
    }


def test_a_trainer_can_report_failed_rollouts(tmp_path):
    assert read(tmp_path, {"step": 1, "failed_rollouts": 2}).has_failed_rollouts()
    assert not read(tmp_path, {"step": 1, "failed_rollouts": 0}).has_failed_rollouts()


def test_endless_stage_names_are_capped(tmp_path):
    events = read(tmp_path, *({"stage": f"s{n}"} for n in range(1000)))
    assert len(events.stage_changes) == MAX_STAGE_NAMES


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()), st.lists
)
LINES = st.binary() | st.dictionaries(
    st.sampled_from(["stage", "step", "time", "note", "x"]), VALUES
)


@given(st.lists(LINES, max_size=8))
def test_any_file_gives_ordered_stages_and_plain_values(tmp_path_factory, lines):
    events = read(tmp_path_factory.mktemp("events"), *lines)
    times = [seconds for seconds, _ in events.stage_changes]
    assert times == sorted(times)
    assert times[-1] <= 9.05
    plain = [events.stage_changes, events.notes, [step.metrics for step in events.steps.values()]]
    assert json.dumps(plain, allow_nan=False, ensure_ascii=False).encode()
