"""Probes in verl's real workers, on a CPU and without Ray. One process runs all of them."""

import pytest
from support.fresh_process import call
from support.verl import write_model

pytestmark = [pytest.mark.verl, pytest.mark.xdist_group("probed_workers")]

CAP = 8 + 24  # of a prompt and its response, in probed_workers.py
LENGTHS = [[5, [3, 1]], [7, [4, 2]]]


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    model = write_model(tmp_path_factory.mktemp("probed") / "model", words=4000)
    return call("verl_trainer.probed_workers", "of_everything", model)


def test_the_worst_case_is_two_micro_batches_at_the_cap_and_an_optimizer_step(found):
    assert found["v1"]["worst_case"] == {"shapes": [[4, CAP]] * 2, "steps": 1}


def test_the_worst_case_has_no_more_than_a_mini_batch_and_can_have_another_cap(found):
    assert found["v1"]["whole_mini_batch"] == {"shapes": [[16, 8 + 40]], "steps": 1}


def test_a_token_budget_is_filled_exactly_and_three_times_if_the_sync_is_deferred(found):
    assert found["fsdp2"]["shapes"] == [[1, 75]] * 3


def test_the_real_batch_is_replayed_in_the_scripts_own_mini_batches(found):
    assert found["v1"]["real"] == {"shapes": [[8, 7 + 4]] * 4, "steps": 2}
    assert found["v1"]["lengths"] == found["legacy"]["lengths"] == LENGTHS


def test_probes_change_neither_the_weights_nor_the_schedule(found):
    assert found["v1"]["is_unchanged"]


def test_adams_state_lies_under_a_forward_pass_even_if_the_real_step_made_none(found):
    assert found["v1"]["adam_steps_under_a_forward_pass"] == 1


def test_dr_grpo_depends_on_the_split_only_under_the_v1_trainer(found):
    """The model has LoRA and dropout, and all its real advantages are 0."""
    assert min(found["v1"]["differences"]["seq-mean-token-sum-norm"]) > 0.3
    assert found["fsdp2"]["dr_grpo"] > 0.3
    assert max(found["v1"]["differences"]["token-mean"]) < 1e-4
    assert found["legacy"]["dr_grpo"] < 1e-4
    assert found["legacy"]["critic"]["gradient_difference"] < 1e-4


def test_a_peak_grows_with_the_micro_batch_and_does_not_carry_over(found):
    small, large, again = (each["peak_mib"] - each["resting_mib"] for each in found["v1"]["peaks"])
    logits_mib = 16 * 160 * 4000 * 4 / 2**20
    assert min(small, again) > logits_mib
    assert large > max(small, again) + logits_mib


def test_offload_is_timed_apart_and_lasts_for_one_probe(found):
    with_offload, without = found["v1"]["moving_seconds"]
    assert (with_offload > 0, without) == (True, 0)


def test_offload_cannot_be_switched_where_fsdp2_does_it_itself(found):
    assert found["fsdp2"]["can_switch_offload"] == [True, False]


def test_every_stage_is_found_although_the_critics_warm_up_skips_the_actor(found):
    twice = [[1, CAP]] * 2
    assert list(found["legacy"]["shapes"].items()) == [
        ("actor_logprob", twice),
        ("reference_logprob", twice),
        ("critic_values", [[4, CAP]]),  # its default budget holds the whole step
        ("critic_update", [[2, CAP]] * 2),  # padding lets a budget of one sequence cost more
        ("actor_update", twice),
    ]


def test_a_probe_that_verl_would_refuse_never_reaches_it(found):
    assert found["v1"]["invalid"] == [["InvalidProbe", None]] * 3


def test_a_worker_that_is_refused_memory_says_so(found):
    assert found["too_large"] == ["WorkerFailure", True]
