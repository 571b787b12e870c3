"""The rule of probing on jobs of other shapes than the usual one, and on a machine that drifts."""

import pytest
from support import simulated_jobs, simulated_searches
from support.shaped_probes import Shaped
from support.toy_probes import PROMPT, Toy, results_of

from rlvram.protocols.probing.advice import advise, holding_length
from rlvram.protocols.probing.choices import split_in
from rlvram.protocols.probing.history import SPEED
from rlvram.protocols.probing.records import FAILED, OK, UNEVEN
from rlvram.protocols.probing.stages import ACTOR_LOGPROB, ACTOR_UPDATE, CRITIC_UPDATE, UPDATES
from rlvram.protocols.probing.startups import failure

DYNAMIC = {"use_dynamic_bsz": True, "rollout_logprob_dynamic_bsz": True}


@pytest.mark.lengthy
@pytest.mark.parametrize("seed", [7, 17, 23, 38, 48, 49, 131, 132])
def test_advice_for_any_shape_runs_and_says_where_it_changes_the_loss(seed):
    job = Shaped(seed)
    startups, space = job.search(), job.space
    assert not [r for r in results_of(startups) if r["outcome"] == FAILED and r["batch"] != UNEVEN]
    advice = advise(space, startups)
    settings = job.settings(advice.changes)
    assert job.proof(advice.changes).fits
    assert advice.own_fits in (None, job.proof({}).fits)
    assert all(len({settings[name] for name in group}) == 1 for group in job.same_value)
    assert all(settings[name] == job.own[name] for name in space.held)
    if length := holding_length(space, startups):
        assert job.proof({}, length).fits
    if space.goal == SPEED:
        updates = {stage for stage in UPDATES if stage in job.stages}
        moved = {s for s in updates if split_in(s, settings) != split_in(s, job.own)}
        stated = {each.stage for each in advice.loss_effects if each.changed}
        assert stated == {stage for stage in moved if job.gradient[stage] != 0.01}


@pytest.mark.parametrize("seed", [27, 58, 392])
def test_no_advice_where_even_the_least_padded_budget_does_not_fit(seed):
    job = Shaped(seed)
    assert not job.proof(job.space.starts[0] | dict.fromkeys(job.offloads, True)).fits
    assert failure(job.space, job.search()).endswith("(out_of_memory).")


def test_a_budget_that_holds_no_whole_sequence_does_not_fit():
    space, startups = Toy(DYNAMIC | {"max_tokens_per_gpu": 800}).search()
    advice = advise(space, startups)
    assert advice.own_fits is False
    assert advice.changes["max_tokens_per_gpu"] >= 1024
    assert 800 - PROMPT - 48 < holding_length(space, startups) <= 800 - PROMPT


def test_a_budget_above_the_mini_batch_costs_only_the_mini_batch():
    job = Shaped(23)
    assert job.own["max_tokens_per_gpu"] > job.mini_batch * (job.prompt + job.response)
    advice = advise(job.space, job.search())
    assert "max_tokens_per_gpu" not in advice.changes


def test_the_second_point_of_a_padded_budget_is_lighter_than_the_first():
    toy = Toy(DYNAMIC, {"padded_stages": [ACTOR_LOGPROB, ACTOR_UPDATE]}, update_mib_per_token=7)
    results = results_of(toy.search(held=["use_dynamic_bsz"])[1])
    assert {each["outcome"] for each in results} == {OK}
    (short, *_) = (r for r in results if r["stage"] == ACTOR_UPDATE and r["response_tokens"])
    assert short["settings"]["max_tokens_per_gpu"] == PROMPT + short["response_tokens"]


def test_no_length_is_advised_at_which_a_padded_budget_holds_too_many_rows():
    job = Shaped(493)
    assert not job.proof({}, 256).fits
    assert advise(job.space, job.search()) is None


def test_varying_one_size_lets_no_other_change_the_loss():
    toy = Toy({"actor_micro_batch": 1}, gradient_difference=0.7)
    advice = advise(*toy.search(on_gpus=True, values={"max_tokens_per_gpu": [1024]}))
    assert "actor_micro_batch" not in advice.changes


def test_one_update_that_must_train_differently_does_not_free_the_other():
    job = Shaped(49)
    job.mini_batch, job.step, job.gpus, job.gradient = 8, 8, 1, dict.fromkeys(UPDATES, 0.7)
    job.switchable += job.offloads
    job.own |= dict.fromkeys(job.offloads, False)
    job.own |= {"max_tokens_per_gpu": 1024, "critic_max_tokens": 512}
    # The critic's own budget fits once both of the actor's states are offloaded.
    job.mib_per_row = dict.fromkeys(job.stages, 300) | {ACTOR_UPDATE: 6000, CRITIC_UPDATE: 8000}
    start = job.space.starts[0] | {name: 128 for name in job.own if name.endswith("_tokens")}
    job.space = job.space._replace(starts=[start | {"max_tokens_per_gpu": 128}])
    advice = advise(job.space, job.search())
    assert [each.stage for each in advice.loss_effects if each.changed] == [ACTOR_UPDATE]
    assert job.proof(advice.changes).fits


@pytest.mark.parametrize("count", range(4, 8))
def test_a_machine_that_becomes_faster_is_no_gain(count):
    class Drifting(Toy):
        def _result(self, probe, launched, results, offset):
            timed = [r for r in results if (r["stage"], r["batch"]) == (ACTOR_UPDATE, "real")]
            return super()._result(probe, launched, results, 1.25 if len(timed) < count else 1)

    toy = Drifting(half_speed_tokens=0, noise=0.01)
    assert advise(*toy.search(on_gpus=True)).changes == {}


@pytest.mark.parametrize("seed", [0, 6])
def test_a_proof_of_long_steps_starts_if_it_fits(seed):
    found = simulated_searches.search(simulated_jobs.Job(seed, "cautious", step_seconds=1500))
    assert found.answer
    assert [run.chosen.purpose for run in found.runs] == ["probe", "proof"]
