"""What each kind of a user's own evidence may do to a prediction."""

from dataclasses import replace

import pytest

from rlvram.estimate.calibration.constants import Observation
from rlvram.estimate.observations import calibrated_estimator
from rlvram.estimate.predict import prepare_cases
from rlvram.protocols.vocabulary import Label

[BASE], PLAIN = prepare_cases(
    model="Qwen/Qwen2.5-3B-Instruct",
    gpus=2,
    accelerator="H100",
    total_training_steps=100,
    mean_prompt_tokens=200,
    force_response_length=True,
)
UPDATE = "actor_update"


def sized(micro_batch):
    return BASE.with_columns(actor_micro_batch=micro_batch)


def probe(case, error_mib, stage=UPDATE, **more):
    stages = {stage: PLAIN.predict(case).stages[stage] + error_mib}
    return Observation(case, Label.UNRESOLVED, None, stages, is_whole_run=False, **more)


def moved_mib(evidence, case, stage=UPDATE):
    after = calibrated_estimator(evidence).predict(case)
    return after.stages[stage] - PLAIN.predict(case).stages[stage]


def test_a_probe_moves_its_own_stage_alone():
    evidence = [probe(BASE, 3000)]
    moved = {stage: moved_mib(evidence, BASE, stage) for stage in PLAIN.predict(BASE).stages}
    assert moved.pop(UPDATE) == pytest.approx(3000, abs=1)
    assert set(moved.values()) == {0}


def test_an_error_that_grows_with_the_batch_goes_on_growing():
    evidence = [probe(sized(2), 1000), probe(sized(8), 4000)]
    assert [moved_mib(evidence, sized(n)) for n in (4, 16)] == pytest.approx([2000, 8000], rel=0.2)


def test_a_floor_only_raises():
    assert moved_mib([probe(BASE, -3000, is_floor=True)], BASE) == 0
    assert moved_mib([probe(BASE, 3000, is_floor=True)], BASE) == pytest.approx(3000, abs=1)


@pytest.mark.parametrize(
    ("run_changes", "is_whole_run", "narrows"),
    [
        ({}, True, True),
        ({}, False, False),
        ({"total_training_steps": 2}, True, False),
    ],
)
def test_only_a_long_whole_run_makes_fits(run_changes, is_whole_run, narrows):
    case = BASE.with_columns(vllm_gpu_memory_utilization=0.85)
    assert PLAIN.predict(case).verdict == "measure"
    run = Observation(
        case.with_columns(**run_changes), Label.WITHIN_MARGIN, 70000, is_whole_run=is_whole_run
    )
    after = calibrated_estimator([run]).predict(case)
    assert after.peak_mib == pytest.approx(70000, abs=100)
    assert after.verdict == ("fits" if narrows else "measure")


def test_a_probe_never_makes_no():
    assert calibrated_estimator([probe(BASE, 55000)]).predict(sized(16)).verdict == "measure"


def test_a_lean_pass_leaves_the_bound_of_a_larger_one():
    large = sized(64).with_columns(train_batch_size=256)
    lean = replace(probe(large, -20000), is_whole_run=True, state=Label.WITHIN_MARGIN)
    lean = replace(lean, peak_mib=lean.stages[UPDATE])
    larger = large.with_columns(actor_micro_batch=128)
    after = calibrated_estimator([lean]).predict(larger)
    assert after.binding_stage == UPDATE
    assert after.upper_mib > PLAIN.predict(larger).peak_mib


def test_one_runs_spike_moves_the_bound_and_not_the_estimate():
    cases = [BASE.with_columns(vllm_gpu_memory_utilization=x) for x in (0.5, 0.6, 0.7)]
    runs = [
        Observation(case, Label.WITHIN_MARGIN, PLAIN.predict(case).peak_mib + spike_mib)
        for case, spike_mib in zip(cases, (0, 0, 5000), strict=True)
    ]
    nearby = BASE.with_columns(vllm_gpu_memory_utilization=0.72)
    after = calibrated_estimator(runs).predict(nearby)
    assert after.peak_mib == pytest.approx(PLAIN.predict(nearby).peak_mib, abs=1)
    assert after.upper_mib > after.peak_mib + 5000


def test_another_runs_failure_does_not_refuse_settings_like_those_that_completed():
    case = BASE.with_columns(total_training_steps=20, mean_response_tokens=200)
    stages = PLAIN.predict(case).stages
    completed = Observation(case, Label.WITHIN_MARGIN, max(stages.values()), stages)
    larger = case.with_columns(actor_micro_batch=2 * case.row.actor_micro_batch)
    failed = Observation(larger, Label.MEMORY_FAILURE, None, failed_stage="weight_sync")
    estimator = calibrated_estimator([completed, failed])
    assert estimator.predict(larger).verdict == "no"
    assert estimator.predict(case.with_columns(mean_response_tokens=100)).verdict == "measure"
