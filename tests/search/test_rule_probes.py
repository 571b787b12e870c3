"""A search that probes proves the advice, and goes on when start-ups or proofs fail."""

from dataclasses import replace
from functools import cache

import pytest
from support import simulated_jobs as jobs
from support import simulated_searches as simulated
from support.played_searches import plan_of, space_of

from rlvram.protocols.probing.history import Advice
from rlvram.protocols.probing.records import ProbeLog
from rlvram.protocols.probing.stages import SPLIT_COLUMNS
from rlvram.protocols.search.conclusion import conclude
from rlvram.protocols.search.rule import next_slot
from rlvram.protocols.search.runs import Run, SlotResult

pytestmark = pytest.mark.lengthy

COLUMNS = [SPLIT_COLUMNS[stage] for stage in jobs.STAGES]
JOB = jobs.Job(3, jobs.CAUTIOUS)
# Its small batches cost so much that the probes cannot miss the gain.
JOB.noise, JOB.half_speed_tokens = 0.01, dict.fromkeys(jobs.STAGES, 6000)
TOO_LARGE = {"label": "memory_failure", "reason": "gpu_memory", "failed_stage": "actor_update"}
FITS = {"label": "within_margin", "peak_mib": 50000, "tokens_per_second": 100, "seconds": 500}


@cache
def space_without_restarts(max_runs=10):
    space, _ = simulated.space_of(JOB, False, 120, max_runs)
    return replace(space, probes=space.probes._replace(restarts={}))


def after(space, runs, facts=None, seconds_left=7000):
    """The runs with one more. It ends as `facts` say, or else probes the simulated job."""
    slot = next_slot(space, runs, seconds_left)
    if facts is None:
        settings = simulated.with_followers(JOB, JOB.own | slot.settings, slot.settings)
        start_up = jobs.StartUp(JOB, settings, len(runs))
        facts = simulated.probing_run(start_up, slot, seconds_left) | {"seconds": start_up.seconds}
    return [*runs, Run(slot, SlotResult(slot.configuration_id, slot.seed, **facts))]


@cache
def probed():
    return after(space_without_restarts(), [])


def names(runs):
    return [(run.chosen.configuration_id, run.chosen.purpose) for run in runs]


@pytest.mark.parametrize("max_runs", [2, 10])
def test_one_start_up_and_one_proof_give_the_answer(max_runs):
    space = space_without_restarts(max_runs)
    runs = after(space, probed(), FITS)
    found = conclude(space, runs)
    assert names(runs) == [("probe1", "probe"), ("advice1", "proof")]
    assert (found.configuration_id, found.ending, found.basis) == ("advice1", "answered", "faster")
    assert found.settings == runs[1].chosen.settings
    assert JOB.step_seconds(JOB.own | found.settings) < JOB.step_seconds(JOB.own)
    assert "probe1" not in found.standings


@pytest.mark.parametrize("later_advice", [None, Advice({"actor_micro_batch": 1}, True, 9000, [])])
def test_a_proven_answer_outlasts_a_change_in_the_rule_of_probing(monkeypatch, later_advice):
    space = space_without_restarts()
    runs = after(space, probed(), FITS)
    before = conclude(space, runs)
    monkeypatch.setattr("rlvram.protocols.search.probed.advise", lambda *_: later_advice)
    found = conclude(space, runs)
    assert (found.settings, found.speedup, found.ending) == (
        before.settings,
        before.speedup,
        "answered",
    )


def test_probing_leaves_time_for_the_proof_and_ends_within_its_own_limit():
    space = space_without_restarts()
    assert next_slot(space, [], 1000).probe_orders["seconds"] <= 500
    assert next_slot(space, [], None).probe_orders["seconds"] < space.timeout_seconds


def test_further_start_ups_leave_the_runs_and_time_of_the_proof():
    space, _ = simulated.space_of(JOB, False, 120, 10)
    runs = after(space, [])
    proof_seconds = conclude(space, runs).seconds_needed
    again = next_slot(space, runs, 6000)
    assert again.purpose == "probe"
    assert again.probe_orders["seconds"] <= 6000 - 2 * (proof_seconds - 1)  # it is rounded up
    assert next_slot(space, runs, 2 * proof_seconds).purpose == "proof"
    assert next_slot(replace(space, max_runs=4), runs, 6000).purpose == "proof"
    proven = after(space, runs, FITS, 2 * proof_seconds)
    assert next_slot(space, proven, 100_000) is None


def test_one_run_goes_to_the_proof_of_the_baseline():
    space = space_without_restarts(1)
    runs = after(space, [], FITS)
    found = conclude(space, runs)
    assert (names(runs), found.configuration_id) == ([("own", "proof")], "own")
    assert "too few runs" in found.notes[0]


def test_a_proof_that_is_too_large_steps_down():
    space = space_without_restarts()
    runs = after(space, after(space, probed(), TOO_LARGE), FITS)
    found = conclude(space, runs)
    assert runs[2].chosen.purpose == "proof"
    assert found.configuration_id == runs[2].chosen.configuration_id != "advice1"
    assert (found.standings["advice1"], found.used_probes) == ("memory_failure", True)


def test_a_proof_that_lacked_memory_before_a_fault_steps_down_too():
    space = space_without_restarts()
    cut_off = {"reason": "interrupted", "lacked_memory": True, "failed_stage": "actor_update"}
    slot = next_slot(space, after(space, probed(), cut_off), 7000)
    assert (slot.configuration_id, slot.replaces) == ("advice2", None)


def test_a_proof_near_the_limit_is_repeated_on_the_other_seeds():
    space, runs = space_without_restarts(), probed()
    for _ in space.seeds:
        runs = after(space, runs, FITS | {"peak_mib": space.limit_mib})
    assert [run.chosen[:4] for run in runs[2:]] == [
        ("advice1", seed, "confirm", runs[1].chosen.settings) for seed in (2, 3)
    ]
    assert conclude(space, runs).ending == "answered"


def test_spare_slots_repeat_a_start_up_and_a_proof():
    space, flake = space_without_restarts(), {"reason": "communication", "seconds": 30}
    runs = after(space, after(space, [], flake))
    runs = after(space, after(space, runs, flake), FITS)
    assert [run.chosen.replaces for run in runs] == [None, 1, None, 3]
    assert runs[0].chosen.settings == runs[1].chosen.settings
    assert conclude(space, runs).configuration_id == runs[2].chosen.configuration_id


def test_a_proof_that_does_not_fit_the_time_waits_for_another_allocation():
    space = space_without_restarts()
    found = conclude(space, probed())
    assert next_slot(space, probed(), 200) is None
    assert (found.finished, found.wanted) == (False, "the proof of advice1 with seed 1")
    assert found.seconds_needed > JOB.start_seconds + 2 * JOB.step_seconds(JOB.own)
    assert next_slot(space, probed(), found.seconds_needed).purpose == "proof"


def test_a_start_up_that_was_cut_off_is_not_repeated_in_as_little_time():
    space = space_without_restarts()
    runs = after(space, [], {"reason": "no_time_left", "seconds": 100}, 100)
    assert next_slot(space, runs, 100) is None
    assert next_slot(space, runs, conclude(space, runs).seconds_needed).replaces == 1


def test_without_a_seam_whole_runs_decide():
    space = space_without_restarts()
    log = ProbeLog(job=None, results=[], unfinished=None, ended=False, unavailable="No seam.")
    runs = after(space, after(space, [], {"reason": "probed", "probes": log}), FITS)
    found = conclude(space, runs)
    assert names(runs)[1] == ("own", "proof")
    assert next_slot(space, runs, 7000).purpose == "screen"
    assert (found.used_probes, found.notes[0]) == (
        False,
        "No seam. The search went on with whole runs.",
    )


def test_advice_that_the_trainer_cannot_run_gives_way_to_whole_runs():
    space = space_without_restarts()
    runs = after(space, after(space, probed(), {"reason": "host_memory"}), FITS)
    found = conclude(space, runs)
    assert (found.configuration_id, found.standings["advice1"]) == ("own", "unresolved")
    assert "could not be confirmed" in found.notes[0]


@pytest.mark.parametrize("unseen_tokens", [0, 3000])
def test_the_longest_response_is_a_sealed_length_that_passed_its_proof(unseen_tokens):
    lengths = range(256, 32768 - jobs.PROMPT_CAP + 1, 256)
    rows = [{"configuration_id": f"r{n}", "max_response_length": n} for n in lengths]
    search = {"baseline": f"r{jobs.RESPONSE_CAP}", "probes": {"starts": simulated.starts(JOB)}}
    search |= {"least_seeds": 1, "worst_case": True, "one_allocation": True, "max_runs": 14}
    keys = {"device_capacity_mib": jobs.CAPACITY_MIB, "memory_margin_limit_mib": jobs.LIMIT_MIB}
    space = space_of(plan_of(rows, "max_response_length", keys=keys, **search))

    def peak_mib(length):
        tokens = jobs.PROMPT_CAP + length + unseen_tokens  # as if a proof needed more than probes
        budgets = {c.token_budget: max(JOB.own[c.token_budget], tokens) for c in COLUMNS}
        return max(JOB.peak_mib(stage, JOB.own | budgets, tokens) for stage in jobs.STAGES)

    runs = after(space, [], seconds_left=50000)
    while slot := next_slot(space, runs, 50000):
        peak = peak_mib(int(slot.configuration_id[1:]))
        label = "within_margin" if peak <= jobs.LIMIT_MIB else "above_margin"
        runs = after(space, runs, FITS | {"label": label, "peak_mib": peak}, 50000)
    longest = max(length for length in lengths if peak_mib(length) <= jobs.LIMIT_MIB)
    found = conclude(space, runs)
    assert longest < lengths[-1]
    assert longest - 256 <= found.value <= longest
    assert runs[found.proof_choice - 1].chosen[:3:2] == (found.configuration_id, "proof")
    assert any(run.result.label == "above_margin" for run in runs) == bool(unseen_tokens)
