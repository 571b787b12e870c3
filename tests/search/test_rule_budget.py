"""How the rule of a search spends its time, runs, seeds and spare slots."""

from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.played_searches import (
    LIMIT,
    SPEED,
    TIMEOUT_SECONDS,
    like_fit,
    played,
    size_of,
    sizes,
    space_of,
)

from rlvram.protocols.search.rule import next_slot

GOALS = [{"maximize": "size"}, {"maximize": SPEED, "baseline": "s2"}]


def cliff(largest=6, peak_mib=20000, seconds=100):
    """A trainer that is faster at each size, and runs out of memory above the largest."""

    def trainer(slot):
        size = size_of(slot)
        peak = peak_mib if size <= largest else 50000
        return {"peak_mib": peak, "tokens_per_second": 100 * size, "seconds": seconds}

    return trainer


def with_faults(trainer, numbers, reason="interrupted", seconds=50):
    counter = count(1)
    fault = {"reason": reason, "seconds": seconds}
    return lambda slot: fault if next(counter) in numbers else trainer(slot)


@pytest.mark.parametrize("goal", GOALS)
@pytest.mark.parametrize("max_runs", [1, 2])
def test_one_or_two_runs_give_an_answer_with_its_proof(goal, max_runs):
    found, runs = played(like_fit(8, max_runs=max_runs, **goal), cliff(8))
    assert [run.chosen.purpose for run in runs] == ["proof"] * max_runs
    assert (found.configuration_id, found.proof_choice) == (runs[-1][0][0], max_runs)


@pytest.mark.parametrize(("share", "seeds"), [(0.92, [1]), (0.94, [1, 2, 3])])
def test_only_an_answer_near_the_limit_runs_every_seed(share, seeds):
    found, _ = played(like_fit(1), cliff(peak_mib=share * LIMIT))
    assert (found.configuration_id, found.seeds, found.notes) == ("s1", seeds, [])


@pytest.mark.parametrize(("max_runs", "seconds", "lacking"), [(1, None, "run"), (9, 150, "time")])
def test_an_answer_near_the_limit_says_which_seeds_it_lacks(max_runs, seconds, lacking):
    found, _ = played(like_fit(1, max_runs=max_runs), cliff(peak_mib=LIMIT), seconds)
    assert (found.configuration_id, found.finished) == ("s1", True)
    assert f"no {lacking} was left for seeds 2, 3" in found.notes[0]


def test_a_proof_that_fails_where_screening_passed_steps_down():
    def trainer(slot):
        return cliff(5 if slot.purpose == "proof" else 8)(slot)

    found, runs = played(like_fit(8), trainer)
    assert found.configuration_id == "s5"
    assert runs[found.proof_choice - 1].chosen.purpose == "proof"


@pytest.mark.parametrize("passed", [False, True])
def test_the_answer_has_the_coverage_of_its_proof(passed):
    coverage = {"worst_case": passed, "stages": ["validation"], "not_covered": []}
    found, _ = played(like_fit(1), lambda slot: cliff()(slot) | {"coverage": coverage})
    assert (found.configuration_id, found.proof) == ("s1", coverage)


@pytest.mark.parametrize("goal", GOALS)
@pytest.mark.parametrize(("least_seeds", "max_runs"), [(1, 2), (1, 4), (1, 10), (3, 6), (3, 9)])
@pytest.mark.parametrize("reason", ["interrupted", "unknown"])
def test_one_flake_at_any_run_does_not_cost_the_answer(goal, least_seeds, max_runs, reason):
    space = space_of(sizes(8, max_runs=max_runs, least_seeds=least_seeds, worst_case=True, **goal))
    for number in range(1, max_runs + 1):
        found, _ = played(space, with_faults(cliff(), {number}, reason))
        assert len(found.seeds) >= least_seeds, number


@pytest.mark.parametrize(
    ("reason", "seconds", "runs"),
    [
        *((reason, 50, 3) for reason in ("preempted", "communication", "contaminated", "timeout")),
        ("unknown", 50, 2),
        ("timeout", TIMEOUT_SECONDS, 1),
        ("host_memory", 50, 1),
        ("configuration", 50, 1),
    ],
)
def test_spare_slots_follow_only_faults_that_may_not_be_the_candidates(reason, seconds, runs):
    found, made = played(like_fit(1), with_faults(cliff(), range(99), reason, seconds))
    assert [run.chosen.replaces for run in made] == [None, 1, 2][:runs]
    assert (found.ending, found.standings) == ("unresolved", {"s1": "unresolved"})


def test_an_answer_tells_of_its_own_crash():
    found, _ = played(like_fit(1), with_faults(cliff(), {1}, "unknown"))
    assert found.configuration_id == "s1"
    assert "failed as unknown" in found.notes[0]


@pytest.mark.parametrize("goal", GOALS)
@pytest.mark.parametrize("least_seeds", [1, 3])
def test_short_of_time_it_confirms_its_best_and_stays_finished(goal, least_seeds):
    space = space_of(sizes(32, max_runs=20, least_seeds=least_seeds, worst_case=True, **goal))
    for seconds in range(450, 1500, 37):
        found, runs = played(space, cliff(30), seconds)
        assert found.ending == "answered", seconds
        assert "no_time_left" not in {run.result.reason for run in runs}
        assert next_slot(space, runs, 100_000) is None
        assert seconds > 600 or "time ran out" in found.notes[-1]


def test_a_search_with_no_time_for_its_answer_says_what_it_needs_and_goes_on():
    space = space_of(sizes(1))
    found, runs = played(space, cliff(), 150)
    assert (len(runs), found.finished, found.wanted) == (1, False, "a run of s1 with seed 2")
    assert 200 < found.seconds_needed < 300
    found, runs = played(space, cliff(), found.seconds_needed, runs)
    assert (found.configuration_id, found.finished, len(runs)) == ("s1", True, 3)


def test_an_allocation_that_is_too_short_does_not_use_up_the_spare_slots():
    space, runs = like_fit(1), []
    for _ in range(3):
        found, runs = played(space, cliff(seconds=700), 600, runs)
    assert (len(runs), found.finished) == (1, False)
    assert played(space, cliff(seconds=700), found.seconds_needed, runs)[0].configuration_id == "s1"


def test_a_search_that_was_killed_goes_on_exploring():
    space = like_fit(8, SPEED, baseline="s2")
    _, runs = played(space, with_faults(cliff(), {2}), 7200)
    assert played(space, cliff(), 7200, runs[:2])[0].configuration_id == "s6"


def test_a_search_without_an_answer_says_why():
    assert played(like_fit(8), cliff(0))[0].ending == "nothing_fits"
    assert played(like_fit(8, SPEED, 1, baseline="s8"), cliff(4))[0].ending == "out_of_runs"
    assert played(like_fit(8, SPEED), lambda _: {"peak_mib": 9000})[0].ending == "no_speed"


FACTS = st.one_of(
    st.fixed_dictionaries(
        {
            "peak_mib": st.sampled_from([9000, 20000, LIMIT, LIMIT + 1, 60000]),
            "tokens_per_second": st.sampled_from([100, 110, 300]),
        }
    ),
    st.fixed_dictionaries({"reason": st.sampled_from(["interrupted", "unknown", "host_memory"])}),
)


@pytest.mark.lengthy
@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.data(), st.sampled_from(GOALS), st.integers(1, 12), st.sampled_from([None, 300, 900]))
def test_whatever_happens_an_answer_has_earned_it(data, goal, max_runs, seconds):
    space = like_fit(6, max_runs=max_runs, **goal)
    found, runs = played(space, lambda _: data.draw(FACTS) | {"seconds": 100}, seconds)
    assert found.finished == (next_slot(space, runs, None) is None)
    assert found.finished or (seconds and found.wanted)
    if found.configuration_id:
        own = [run for run in runs if run.chosen.configuration_id == found.configuration_id]
        assert {run.result.label for run in own} <= {"within_margin", "unresolved"}
        assert "host_memory" not in {run.result.reason for run in own}
        chosen, result, _ = runs[found.proof_choice - 1]
        assert (chosen.configuration_id, chosen.purpose) == (found.configuration_id, "proof")
        assert result.label == "within_margin"
