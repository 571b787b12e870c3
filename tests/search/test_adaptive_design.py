"""A design that picks its slots from results is treated as the search is, with no other change."""

import json

import pytest
from support.campaigns import launches, rlvram, rlvram_json, write_protocol
from support.changed_copy import changed_copy
from support.composed import Script, compose_campaign

from rlvram.protocols.designs import DESIGNS, AdaptiveDesign
from rlvram.protocols.search.runs import NextSlot
from rlvram.results.audit.recompute import audit_campaign

CLIMB = '''
class Climb(AdaptiveDesign):
    """Try each size in turn, until one does not fit."""

    def next_slot(self, space, runs, seconds_left):
        if any(run.result.label != "within_margin" for run in runs):
            return None
        return NextSlot(space.candidates[len(runs)].configuration_id, 1, "screen")

DESIGNS = {"climb": Climb(), '''
TRAINER = """
hold(1000)
time.sleep(0.3)
until_sampled()
if config["size"] > 1:
    sys.exit(OUT_OF_MEMORY)
step(1)
"""
SIZES = [{"configuration_id": f"s{size}", "size": size} for size in range(1, 6)]


@pytest.mark.nvml
def test_a_toy_design_gets_choices_an_answer_and_a_replay(tmp_path, nvml):
    env = changed_copy(tmp_path, [("protocols/designs.py", "\nDESIGNS = {", CLIMB)])
    keys = {"design": "climb", "search": {"maximize": "size", "max_runs": 4}}
    cap, out = {"max_concurrent_allocations": 3}, tmp_path / "out"
    protocol = write_protocol(tmp_path, TRAINER, cap, configurations=SIZES, **keys)
    assert "--array=0-3%1\n" in rlvram("sbatch", protocol, env=env).stdout

    audit = rlvram_json("run", protocol, "--out", out, env=env)
    answer = audit["answer"]
    assert [launch[0] for launch in launches(protocol)] == ["s1", "s2"]
    assert [choice["configuration_id"] for choice in answer["choices"]] == ["s1", "s2"]
    assert (answer["configuration_id"], answer["finished"], audit["ok"]) == ("s1", True, True)
    assert [slot["reason"] for slot in audit["slots"]].count("not_needed") == 3

    designs = tmp_path / "copy/rlvram/protocols/designs.py"
    designs.write_text(designs.read_text().replace('!= "within_margin"', '== "within_margin"'))
    problems = rlvram_json("audit", out, env=env, exit_code=1)["problems"]
    assert "but the rule would have ended the search" in json.dumps(problems)


def test_no_design_can_pass_the_budget_or_run_a_slot_twice(tmp_path, monkeypatch):
    class Greedy(AdaptiveDesign):
        def next_slot(self, space, runs, seconds_left):
            return NextSlot("s1", 1, "screen")

    monkeypatch.setitem(DESIGNS, "search", Greedy())
    keys = {"design": "search", "search": {"maximize": "size", "max_runs": 3}}
    folder = compose_campaign(tmp_path, lambda *_: Script(), configurations=SIZES, **keys)
    answer = audit_campaign(folder).answer
    sealed, *open_slots = [choice["claim"] for choice in answer.choices]
    assert sealed < len(SIZES)
    assert open_slots == [len(SIZES), len(SIZES) + 1]
    assert answer.finished
