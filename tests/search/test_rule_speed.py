"""A search by whole runs advises a change only for a gain that noise cannot explain."""

from statistics import fmean

import pytest
from support.played_searches import (
    SPEED,
    like_fit,
    noisy_search,
    plan_of,
    played,
    size_of,
    sizes,
    space_of,
)

from rlvram.protocols.errors import InputError
from rlvram.protocols.schema import SealedPrediction
from rlvram.protocols.search.conclusion import conclude
from rlvram.protocols.search.runs import NextSlot, Run, SlotResult


def exact(speed_of, peak_of=lambda size: 9000):
    return lambda slot: {
        "peak_mib": peak_of(size_of(slot)),
        "tokens_per_second": speed_of(size_of(slot)),
    }


@pytest.mark.lengthy
@pytest.mark.parametrize("least_seeds", [1, 3])
def test_noise_is_not_advised_and_a_real_gain_is(least_seeds):
    space = space_of(sizes(24, SPEED, 10, baseline="s4", least_seeds=least_seeds))
    flat = [noisy_search(space, seed, 1) for seed in range(1000, 1100)]
    faster = [noisy_search(space, seed, 1.3) for seed in range(1100, 1200)]
    assert all(found.configuration_id for found in flat + faster)
    assert sum(found.configuration_id == "s4" for found in flat) >= 95
    changed = [found.speedup for found in faster if found.basis == "faster"]
    assert len(changed) >= 92
    assert all(gain["low"] >= 1 for gain in changed)
    assert fmean(gain["low"] <= 1.3 <= gain["high"] for gain in changed) >= 0.9


def test_more_timed_steps_find_a_gain_in_fewer_runs():
    space = like_fit(24, SPEED, 2, baseline="s4")
    found = {
        steps: sum(noisy_search(space, seed, 1.3, steps).basis == "faster" for seed in range(40))
        for steps in (1, 6)
    }
    assert found[1] < 20
    assert found[6] >= 38


@pytest.mark.parametrize(("gain", "max_runs"), [(2, 2), (1.1, 4)])
def test_a_gain_of_a_noiseless_trainer_takes_few_runs(gain, max_runs):
    space = like_fit(24, SPEED, max_runs, baseline="s4")
    found, _ = played(space, exact(lambda size: 100 * (gain if size > 4 else 1)))
    assert (found.basis, found.speedup["estimate"]) == ("faster", gain)
    assert 1 < found.speedup["low"] < gain < found.speedup["high"]


def test_without_a_gain_the_baseline_is_the_answer_and_has_its_proof():
    found, runs = played(like_fit(6, SPEED, baseline="s3"), exact(lambda size: 100 + size / 10))
    assert (found.configuration_id, found.basis, found.baseline_fits) == (
        "s3",
        "no_clear_gain",
        True,
    )
    assert found.speedup == {"low": 1, "estimate": 1, "high": 1}
    assert runs[found.proof_choice - 1].chosen[:3] == ("s3", 1, "proof")


@pytest.mark.parametrize("max_runs", [3, 4, 5])
def test_runs_are_not_kept_for_a_comparison_that_has_no_rival(max_runs):
    trainer = exact({1: 100, 2: 200, 3: 300}.get, {1: 9000, 2: 9000, 3: 39000}.get)
    plan = sizes(3, SPEED, max_runs, baseline="s1", least_seeds=1)
    fits = SealedPrediction(predicted_state="within_margin", peak_mib=9000, verdict="fits")
    found, runs = played(space_of(plan, dict.fromkeys(plan.configurations, fits)), trainer)
    assert [run.chosen.configuration_id for run in runs[:3]] == ["s1", "s3", "s2"]
    assert found.configuration_id == "s2"


def test_a_baseline_that_does_not_fit_gives_way_to_slower_settings():
    trainer = exact(lambda size: 100 * size, lambda size: 9000 if size < 3 else 39000)
    found, _ = played(like_fit(6, SPEED, baseline="s4"), trainer)
    assert (found.configuration_id, found.basis) == ("s2", "baseline_too_large")
    assert (found.baseline_fits, found.speedup["estimate"]) == (False, 0.5)


@pytest.mark.parametrize(("roomy", "answer"), [((), "s2"), ((8,), "s8"), ((9,), "s2")])
def test_of_equal_speeds_the_smallest_change_wins_and_then_the_most_headroom(roomy, answer):
    speeds = {2: 200, 8: 201, 9: 202}  # the first two are each a doubling from the baseline
    trainer = exact(lambda size: speeds.get(size, 100), lambda n: 5000 if n in roomy else 9000 + n)
    assert played(like_fit(9, SPEED, 30, baseline="s4"), trainer)[0].configuration_id == answer


def test_without_a_baseline_the_fastest_comes_with_those_that_it_is_not_told_from():
    found, _ = played(space_of(sizes(3, SPEED)), exact({1: 20, 2: 100, 3: 99.9}.get))
    assert (found.configuration_id, found.basis, found.speedup) == ("s2", "fastest", None)
    assert found.not_told_apart == ["s3"]


def with_a_loss_change(last_resorts):
    rows = [
        {"configuration_id": f"s{size}", "size": size, "total_training_steps": 2} for size in (1, 2)
    ]
    keys = {"loss_changes": {"s1": "The gradient doubles."}, "left_alone": "The split is held."}
    return space_of(plan_of(rows, SPEED, baseline="s2", last_resorts=last_resorts, **keys))


def test_a_fault_of_the_usual_settings_is_no_reason_to_change_the_loss():
    found, runs = played(with_a_loss_change(["s1"]), lambda _: {"reason": "host_memory"})
    assert (found.ending, [run.chosen.configuration_id for run in runs]) == ("unresolved", ["s2"])


def test_a_last_resort_must_be_a_configuration():
    with pytest.raises(InputError, match="names 's3', but no row does"):
        with_a_loss_change(["s3"])


@pytest.mark.parametrize(
    ("last_resorts", "own_peak", "answer"),
    [(["s1"], 9000, "s2"), (["s1"], 50000, "s1"), ([], 9000, "s1")],
)
def test_settings_that_change_the_loss_need_a_reason_and_are_stated(last_resorts, own_peak, answer):
    trainer = exact({1: 300, 2: 100}.get, {1: 9000, 2: own_peak}.get)
    found, runs = played(with_a_loss_change(last_resorts), trainer)
    assert found.configuration_id == answer
    assert found.changes_loss == ("The gradient doubles." if answer == "s1" else "")
    assert ("The split is held." in found.notes) == (answer == "s2")
    assert ("s1" in {run.chosen.configuration_id for run in runs}) == (answer == "s1")


def test_a_search_of_the_first_rule_keeps_its_answer_however_small_the_gain():
    space = space_of(sizes(2, SPEED, 10, baseline="s1"))
    runs = [
        Run(NextSlot(name, seed, purpose), SlotResult(name, seed, "within_margin", 9000, speed), 1)
        for name, seed, purpose, speed in [
            *(("s1", 1, "baseline", 100), ("s2", 1, "screen", 101)),
            *(("s2", 2, "confirm", 99), ("s2", 3, "confirm", 103)),
        ]
    ]
    found = conclude(space, runs)
    assert (found.configuration_id, found.value, found.finished) == ("s2", 101, True)
    assert not conclude(space, runs[:3]).finished
    today = conclude(space, [run._replace(rule_version=2) for run in runs])
    assert (today.configuration_id, today.finished) == (None, False)


def test_a_search_that_the_first_rule_began_ends_with_the_fastest():
    space = space_of(sizes(2, SPEED, 6, baseline="s1"))
    begun = [
        Run(NextSlot(name, 1, "screen"), SlotResult(name, 1, "within_margin", 9000, speed), 1)
        for name, speed in (("s1", 100), ("s2", 101))
    ]
    found, runs = played(space, exact({1: 100, 2: 101}.get), earlier=begun)
    assert (found.configuration_id, found.finished, len(runs)) == ("s2", True, 4)
