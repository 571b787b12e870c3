"""What `predict` and `diagnose` make of a log's own failure. Every log here is simulated."""

import json

import pytest
from click.testing import CliRunner
from support.crashes import (
    BUDGET,
    MICRO,
    SETTINGS,
    SHARE,
    A,
    error_of,
    nested,
    resumed,
    start_of,
    steps_of,
)

from rlvram.cli.main import rlvram
from rlvram.estimate.advice.crash import Place
from rlvram.estimate.past_runs import RunReader
from rlvram.estimate.predict import predict, prepare_cases
from rlvram.frameworks.verl.stack import token_caps

STEPS = steps_of([600 + 9 * step for step in range(1, 140)])
SMALL = {MICRO: 2}
PPO = {"algorithm.adv_estimator": "gae", "critic.model.path": "/models/not-here"}
SIZELESS = "RuntimeError: CUDA Error: out of memory at /workspace/csrc/cumem_allocator.cpp:62\n"


def run_of(settings, place=None, steps=STEPS, **error):
    start = start_of(nested(SETTINGS | {"trainer.use_v1": True} | settings), "1.5B")
    return start + steps + (error_of(place, **{"total": 79.15} | error) if place else "")


@pytest.fixture
def predicted(tmp_path):
    def read(log, *overrides, **options):
        (tmp_path / "run.log").write_text(log)
        return predict(tmp_path / "run.log", overrides=overrides, **options)

    return read


def diagnosed(log):
    return json.loads(CliRunner().invoke(rlvram, ["diagnose", "-", "--json"], input=log).stdout)


@pytest.mark.parametrize(
    ("place", "settings", "stage"),
    [
        (Place.ACTOR_UPDATE, {}, "actor_update"),
        (Place.ROLLOUT, {}, "rollout"),
        (Place.CRITIC_UPDATE, PPO, "critic_update"),
    ],
)
def test_settings_that_ran_out_of_memory_are_told_no(predicted, place, settings, stage):
    [unharmed] = predicted(run_of(SMALL | settings), accelerator="A100-80GB")
    assert unharmed.verdict == "fits"
    [found] = predicted(run_of(SMALL | settings, place))
    assert (found.verdict, found.binding_stage) == ("no", stage)
    assert found.peak_mib > found.device_capacity_mib
    assert found.fits_up_to_response_tokens is None


def test_nothing_is_sure_after_a_failure_that_the_bound_missed(predicted):
    log = run_of(SMALL, Place.ACTOR_UPDATE)
    for [found] in (predicted(log, f"{MICRO}=1"), predicted(log, accelerator="H200")):
        assert found.verdict == "measure"
        assert "does not explain" in found.objections[-1]


def test_a_change_can_fit_after_a_failure_that_the_bound_foresaw(predicted):
    log = run_of({MICRO: 32}, Place.ACTOR_UPDATE)
    assert [predicted(log, *more)[0].verdict for more in ([], [f"{MICRO}=2"])] == ["no", "fits"]


def test_a_slightly_smaller_stage_keeps_most_of_what_a_failure_showed(predicted):
    [found] = predicted(run_of(SMALL, Place.ROLLOUT), f"{SHARE}=0.48")
    assert found.stages["rollout"] > 0.9 * found.device_capacity_mib


def test_a_failure_on_an_unknown_gpu_leaves_every_gpu_open(predicted):
    found = predicted(run_of(SMALL) + SIZELESS)
    assert len(found) > 1
    assert {each.verdict for each in found} == {"measure"}


def test_an_earlier_failure_counts_only_for_the_same_settings(predicted):
    failed = run_of(SMALL, Place.ACTOR_UPDATE)
    [again] = predicted(failed + run_of(SMALL))
    assert (again.verdict, again.accelerator) == ("measure", "A100 80GB")
    assert predicted(failed + run_of({MICRO: 1}), accelerator="H100")[0].verdict == "fits"


@pytest.mark.parametrize("chunk_bytes", [997, 2**20])
def test_the_failure_of_any_earlier_run_is_found_wherever_the_chunks_end(chunk_bytes):
    runs = run_of(SMALL, Place.ROLLOUT), run_of({MICRO: 8}, Place.ACTOR_UPDATE), run_of(SMALL)
    reader, log = RunReader(), "".join(runs).encode()
    for start in range(0, len(log), chunk_bytes):
        reader.feed(log[start : start + chunk_bytes])
    failure = reader.run().failure
    assert (failure.situation.stage, failure.is_own) == ("rollout", False)


def test_a_logged_budget_is_not_taken_to_follow_a_lower_one(tmp_path, predicted):
    own = [f"{A}.{worker}.log_prob_max_token_len_per_gpu" for worker in ("rollout", "ref")]
    settings = {f"{A}.actor.use_dynamic_bsz": True} | dict.fromkeys([BUDGET, *own], 65536)
    (log := tmp_path / "held.log").write_text(run_of(settings))

    def budgets(*overrides):
        [case], _ = prepare_cases(log, overrides=overrides, accelerator="H100")
        return token_caps(case.row, case.stack)

    assert budgets(f"{BUDGET}=8192") == (8192, 65536, 65536)
    assert budgets(f"{BUDGET}=8192", f"{own[0]}=8192") == (8192, 8192, 65536)
    assert budgets(f"{BUDGET}=99999") == (99999, 99999, 99999)
    [found] = predicted(run_of(settings, Place.ACTOR_LOGPROB))
    assert found.verdict == "no"
    [failed], _ = prepare_cases(tmp_path / "run.log")
    assert token_caps(failed.with_columns(max_tokens_per_gpu=8192).row, failed.stack)[1] == 65536


def test_one_runs_error_gives_no_overrides_for_anothers_settings():
    found = diagnosed(run_of({}, Place.ACTOR_UPDATE) + run_of(SMALL, steps=""))
    assert (found["kind"], found["overrides"]) == ("gpu_memory", None)
    assert "other settings" in found["notes"][0]


def test_the_overrides_are_for_the_last_failure():
    last = run_of(SMALL, Place.ROLLOUT, steps="")
    found = diagnosed(run_of({}, Place.ACTOR_UPDATE) + last)
    assert found["overrides"] == diagnosed(last)["overrides"]
    assert any(each.startswith(SHARE) for each in found["overrides"])


def test_freeing_cached_blocks_is_no_cure():
    dynamic = {f"{A}.actor.use_dynamic_bsz": True, "critic.use_dynamic_bsz": True}
    budget = {f"{A}.actor.ppo_max_token_len_per_gpu": 49152}
    found = resumed(run_of(PPO | dynamic | budget, Place.CRITIC_UPDATE))
    assert any(each.startswith("critic.ppo_max_token_len_per_gpu=") for each in found.overrides)
