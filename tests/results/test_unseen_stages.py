"""Gaps that are each short enough cost a run its label only if they hide a whole stage."""

import pytest
from support.composed import Script, compose_campaign

from rlvram.monitors.trace import read
from rlvram.monitors.trace.format import TRACE_FILE
from rlvram.results.run.evidence import read_evidence
from rlvram.results.run.result import run_result
from rlvram.results.store.campaign import open_campaign
from rlvram.results.store.records import EVENTS

RUN = "claims/00000/run-1"
# Each stage takes 4 s: the rollouts begin at 0 and 8 s, and the updates at 4 and 12 s.
STAGES = {"rollout": 0.8, "actor_update": 1}


def result_with_gaps(folder, gaps, reports_stages=True, peak_mib=20000):
    script = Script(peak_mib, steps=2, stage_samples=40, stages=STAGES)
    store = open_campaign(compose_campaign(folder, lambda row, seed: script)).store
    trace, events = store.root / RUN / TRACE_FILE, store.root / RUN / EVENTS
    header, *rows = trace.read_text().splitlines(keepends=True)
    kept = [row for row in rows if not any(a < float(row.split(",")[0]) < b for a, b in gaps)]
    trace.write_text(header + "".join(kept))
    if not reports_stages:
        events.write_text('{"step": 1}\n')
    return run_result(read_evidence(store, RUN, memory_only=True))


@pytest.mark.parametrize("in_blocks", [False, True])
@pytest.mark.parametrize(
    ("gaps", "reports_stages", "hidden"),
    [
        ([(1, 4), (9, 12)], True, None),  # as vLLM's sleep does with LoRA
        ([(3.9, 8.1)], True, None),
        ([(5, 6.5), (13, 14.5)], True, None),
        ([(3.9, 8.1), (11.9, 16.1)], True, "the stage actor_update"),
        ([(4.5, 7.5), (12.2, 13.5), (13.6, 15.5)], True, "the stage actor_update"),
        ([(0.2, 4), (8.2, 12)], True, "the stage rollout"),
        ([(1, 4), (9, 12)], False, None),
        ([(1, 7), (9, 15)], False, "the run"),
    ],
)
def test_each_stage_must_be_seen_in_some_step(
    tmp_path, monkeypatch, in_blocks, gaps, reports_stages, hidden
):
    if in_blocks:
        for name, value in {"WHOLE_BYTES": 0, "BLOCK_BYTES": 300, "SPANS": 2}.items():
            monkeypatch.setattr(read, name, value)
    result = result_with_gaps(tmp_path, gaps, reports_stages)
    if hidden:
        assert (result["state"], result["reason"]) == ("unresolved", "invalid_trace")
        assert f"hid {hidden}:" in result["detail"]
    else:
        assert (result["state"], result["notes"]) == ("within_margin", [])


def test_a_peak_that_was_seen_above_the_margin_stands(tmp_path):
    result = result_with_gaps(tmp_path, [(0.2, 4), (8.2, 12)], peak_mib=40000)
    assert result["state"] == "above_margin"
    assert "hid the stage rollout" in result["notes"][0]
