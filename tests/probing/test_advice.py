"""What the rule of probing advises, on a made-up trainer whose best settings are known."""

import pytest
from support.toy_probes import CAPACITY_MIB, LIMIT_MIB, PROMPT, START, STATE_MIB, Toy

from rlvram.protocols.probing.advice import advise, holding_length, speedup
from rlvram.protocols.probing.history import RESPONSE_LENGTH, Proof, Startup
from rlvram.protocols.probing.stages import ACTOR_UPDATE, ROLLOUT, UTILIZATION, WEIGHT_SYNC
from rlvram.protocols.probing.startups import failure, next_startup, proof_seconds

FIXED = ["use_dynamic_bsz"]  # held, so that only micro batches change
RESTARTS = {UTILIZATION: [percent / 100 for percent in range(10, 96)]}
UPDATE_COLUMNS = {"use_dynamic_bsz", "actor_micro_batch", "max_tokens_per_gpu"}


def test_a_real_gain_is_advised_with_an_interval_that_holds_it():
    toy = Toy()
    space, startups = toy.search(held=FIXED)
    advice = advise(space, startups)
    assert advice.changes["actor_micro_batch"] == 8
    assert advice.own_fits
    assert advice.peak_mib == pytest.approx(toy.peak_mib(ACTOR_UPDATE, toy.own | advice.changes))
    step = toy.step_seconds(advice.changes)
    found = speedup(
        space, startups, advice.changes, [Proof(advice.changes, True, stage_seconds=step)]
    )
    assert 1 < found.low < toy.step_seconds({})["step"] / step["step"] < found.high < 1.3
    assert speedup(space, startups, {}) == (1, 1, 1)


@pytest.mark.lengthy
def test_noise_and_offsets_between_start_ups_are_not_advised():
    changed = 0
    for seed in range(12):
        toy = Toy(half_speed_tokens=0, noise=0.08, offset=0.02, seed=seed)
        found = (
            toy.search(900, 3, on_gpus=True, held=FIXED, restarts=RESTARTS)
            if seed < 4
            else toy.search()
        )
        changed += bool(advise(*found).changes)
    assert changed <= 1


def test_of_equally_fast_settings_the_smallest_change_is_advised():
    toy = Toy({"actor_micro_batch": 16}, half_speed_tokens=0, noise=0.001)
    space, startups = toy.search(on_gpus=True)
    advice = advise(space, startups)
    assert advice.own_fits is False
    assert advice.changes == {"actor_micro_batch": 1}  # and then the most headroom
    assert speedup(space, startups, advice.changes) is None


def test_own_settings_that_do_not_fit_get_the_length_up_to_which_they_hold():
    toy = Toy({"actor_micro_batch": 16})
    space, startups = toy.search()
    length = holding_length(space, startups)
    assert toy.fits({}, length)
    assert not toy.fits({}, length + 48)
    assert toy.fits(advise(space, startups).changes)
    assert holding_length(*Toy().search()) is None


def test_a_follower_is_pinned_where_only_its_leader_changes():
    own = {"use_dynamic_bsz": True, "rollout_logprob_dynamic_bsz": True}
    found = Toy(own).search(on_gpus=True, held=[*FIXED, "rollout_logprob_max_tokens"])
    assert advise(*found).changes == {
        "max_tokens_per_gpu": 8192,
        "rollout_logprob_max_tokens": 2048,
    }


@pytest.mark.parametrize(
    ("difference", "mode", "reported"),
    [(0.7, "vanilla", 0.7), (None, "vanilla", None), (0.04, "kl_cov", None)],
)
def test_an_update_that_is_not_shown_to_train_the_same_is_left_alone(difference, mode, reported):
    loss = {"actor_rollout_ref.actor.policy_loss.loss_mode": mode}
    toy = Toy(gradient_difference=difference, job={"loss_settings": loss}, half_speed_tokens=3000)
    advice = advise(*toy.search(on_gpus=True))
    assert "rollout_logprob_micro_batch" in advice.changes
    assert not UPDATE_COLUMNS & advice.changes.keys()
    assert advice.loss_effects == [(ACTOR_UPDATE, reported, False, loss)]


@pytest.mark.parametrize(
    ("own", "values", "advised"), [(16, {}, 8), (2, {"actor_micro_batch": [2, 4]}, 4)]
)
def test_the_loss_changes_only_if_nothing_else_fits_or_the_user_asks(own, values, advised):
    toy = Toy({"actor_micro_batch": own}, gradient_difference=0.7)
    advice = advise(*toy.search(on_gpus=True, values=values))
    assert advice.changes["actor_micro_batch"] == advised
    assert advice.loss_effects == [(ACTOR_UPDATE, 0.7, True, {})]


@pytest.mark.parametrize("how", [{"failed_stage": ACTOR_UPDATE}, {"peak_mib": LIMIT_MIB + 1}])
def test_each_failed_proof_steps_down_until_nothing_is_left(how):
    toy = Toy({UTILIZATION: 0.1})
    space, startups = toy.search(on_gpus=True, held=FIXED)
    proofs, sizes = [], []
    while (advice := advise(space, startups, proofs)) and len(proofs) < 20:
        assert all(advice.changes != proof.changes for proof in proofs)
        sizes.append((toy.own | advice.changes)["actor_micro_batch"])
        proofs.append(Proof(advice.changes, False, **how))
    assert advice is None
    assert list(dict.fromkeys(sizes)) == [8, 4, 2, 1]


def test_a_proof_that_fails_awake_gets_a_leaner_engine_or_offload():
    toy = Toy(half_speed_tokens=0)
    space, startups = toy.search(runs=1, on_gpus=True, restarts=RESTARTS)
    failed = Proof({}, False, stage_peaks_mib={"validation": LIMIT_MIB + 9000, ACTOR_UPDATE: 1})
    advice = advise(space, startups, [failed])
    assert advice.own_fits is False
    assert toy.peak_mib(ROLLOUT, toy.own | advice.changes) <= toy.peak_mib(ROLLOUT, toy.own) - 9000


@pytest.mark.parametrize(("moving_seconds", "offloaded"), [(0.01, True), (2, False)])
def test_the_utilization_is_solved_for_the_offload_that_pays(moving_seconds, offloaded):
    toy = Toy(half_speed_tokens=0, cache_gain=0.8, moving_seconds=moving_seconds, noise=0.01)
    space, startups = toy.search(on_gpus=True, restarts=RESTARTS)
    changes = advise(space, startups).changes
    assert all(changes.get(name, False) == offloaded for name in STATE_MIB)
    assert LIMIT_MIB - 0.025 * CAPACITY_MIB < toy.peak_mib(ROLLOUT, toy.own | changes) <= LIMIT_MIB
    assert speedup(space, startups, changes).low > 1
    assert {str(orders["lengths"]) for orders in toy.orders[1:]} == {
        str(startups[0].log["job"]["lengths"])
    }


def test_a_start_up_that_runs_out_of_memory_moves_down_the_ladder():
    toy = Toy({UTILIZATION: 0.9})
    starts = [START, START | {UTILIZATION: 0.85}, START | {UTILIZATION: 0.5}]
    space, startups = toy.search(starts=starts)
    assert [each.settings for each in startups] == starts
    advice = advise(space, startups)
    assert (advice.own_fits, advice.changes[UTILIZATION]) == (False, 0.5)
    assert holding_length(space, startups) == 0


def test_only_a_cache_that_is_too_small_gets_the_start_with_more_utilization():
    roomy = START | {UTILIZATION: 0.7, "max_model_len": 1024}
    toy = Toy()
    space = toy.search(runs=0, starts=[START, START | {UTILIZATION: 0.3}, roomy])[0]
    starved = Startup(START, None, out_of_memory=True, cache_too_small=True)
    wanted = next_startup(space, [starved], 7200, 5)
    assert wanted.settings == roomy
    changes = advise(space, [starved, toy.start_up(*wanted)]).changes
    assert (changes[UTILIZATION], changes["max_model_len"]) == (0.7, 1024)
    too_full = [Startup(each, None, out_of_memory=True) for each in space.starts[:2]]
    assert next_startup(space, too_full, 7200, 5) is None
    assert "out of memory" in failure(space, too_full)


def test_probing_says_why_it_failed():
    space, startups = Toy().search()
    assert failure(space, startups) == ""
    assert 100 < proof_seconds(startups) < 150
    log = {"job": None, "results": [], "unfinished": None, "ended": False}
    no_seam = [Startup(START, log | {"unavailable": "This verl has no seam."})]
    assert next_startup(space, no_seam, 7200, 5) is None
    assert failure(space, no_seam) == "This verl has no seam."
    assert advise(space, no_seam) is proof_seconds(no_seam) is None
    assert ACTOR_UPDATE in failure(*Toy(cliff_tokens=1).search())


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("mib_per_token", [3, 8, 18])
def test_the_longest_response_is_found_to_256_tokens(dynamic, mib_per_token):
    own = {"use_dynamic_bsz": dynamic, "rollout_logprob_dynamic_bsz": dynamic}
    own |= {"max_tokens_per_gpu": 1024}
    toy = Toy(own, update_mib_per_token=mib_per_token)
    space, startups = toy.search(goal=RESPONSE_LENGTH)
    advice = advise(space, startups)
    length = advice.changes[RESPONSE_LENGTH]
    assert length % 256 == 0
    assert toy.fits(advice.changes, length)
    assert not toy.fits({"max_tokens_per_gpu": PROMPT + length + 256}, length + 256)
    assert advice.changes.get("max_tokens_per_gpu") == (PROMPT + length if dynamic else None)
    expected = toy.peak_mib(ACTOR_UPDATE, toy.own | advice.changes, length)
    assert advice.peak_mib == expected
    shorter = advise(space, startups, [Proof(advice.changes, False, failed_stage=ACTOR_UPDATE)])
    assert shorter.changes.get(RESPONSE_LENGTH, 768) < length


def test_the_longest_response_stays_within_the_context():
    found = Toy(update_mib_per_token=0.1, job={"context_tokens": 4000}).search(goal=RESPONSE_LENGTH)
    assert advise(*found).changes == {RESPONSE_LENGTH: 3584}


def test_the_engine_is_still_tuned_where_the_loss_has_to_change():
    toy = Toy({"actor_micro_batch": 16}, gradient_difference=0.7, cache_gain=0.8)
    assert advise(*toy.search(on_gpus=True, runs=2, restarts=RESTARTS)).changes[UTILIZATION] > 0.7


@pytest.mark.parametrize(("held", "sizes"), [([], [8, 4]), ([UTILIZATION, *STATE_MIB], [4, 2])])
def test_a_weight_sync_that_the_engine_does_not_mend_gets_a_smaller_update(held, sizes):
    toy = Toy({"actor_micro_batch": 16})
    space, startups = toy.search(runs=1, on_gpus=True, held=FIXED + held, restarts=RESTARTS)
    changes, proofs = advise(space, startups).changes, []
    for size in sizes:
        proofs.append(Proof(changes, False, failed_stage=WEIGHT_SYNC))
        changes = advise(space, startups, proofs).changes
        assert changes["actor_micro_batch"] == size
