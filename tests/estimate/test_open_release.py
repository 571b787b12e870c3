"""Where a launch may be for several releases, its verdict holds for each of them."""

import pytest
from support.engines import words

from rlvram.estimate.observations import calibrated_estimator
from rlvram.estimate.predict import predict, prepare_cases

LAUNCH = """algorithm.adv_estimator=grpo A.model.path=Qwen/Qwen2.5-3B-Instruct A.rollout.n=8
trainer.n_gpus_per_node=4 data.train_batch_size=64 A.actor.ppo_mini_batch_size=64
data.max_prompt_length=512 data.max_response_length=1024 A.model.use_remove_padding=True
A.rollout.tensor_model_parallel_size=1 A.rollout.gpu_memory_utilization=0.5"""
CHECKPOINTED = "A.model.enable_gradient_checkpointing=True"
GLOBAL = """A.actor.ppo_micro_batch_size=32 A.rollout.log_prob_micro_batch_size=32
A.ref.log_prob_micro_batch_size=32"""
PER_GPU = "A.actor.ppo_micro_batch_size_per_gpu=8 A.rollout.log_prob_micro_batch_size_per_gpu=8"
DYNAMIC = "A.actor.use_dynamic_bsz=True A.actor.ppo_max_token_len_per_gpu=20000"
KEEPS_CACHE = f"{PER_GPU} A.rollout.free_cache_engine=False A.rollout.gpu_memory_utilization=0.55"
OPTIONS = {"accelerator": "H100", "mean_prompt_tokens": 400, "mean_response_tokens": 800}


@pytest.fixture(autouse=True)
def no_projects_own_verl(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def answer(overrides, version=None):
    named = {"verl_version": version} if version else {}
    [prediction] = predict(overrides=words(f"{LAUNCH} {overrides}"), **OPTIONS, **named)
    return prediction


@pytest.mark.parametrize(
    ("overrides", "failing", "fitting"),
    [
        # Only 0.1 multiplies these micro batches by rollout.n.
        (f"{GLOBAL} {CHECKPOINTED}", "0.1", "0.4.1"),
        # It has no gradient checkpointing by default, and the newest release takes these keys too.
        (f"{GLOBAL} {DYNAMIC}", "0.1", "0.4.1"),
    ],
)
def test_a_guessed_release_decides_nothing_on_which_releases_disagree(overrides, failing, fitting):
    no, fits, guessed = answer(overrides, failing), answer(overrides, fitting), answer(overrides)
    assert (no.verdict, fits.verdict, guessed.verdict) == ("no", "fits", "measure")
    assert guessed.lower_mib <= fits.peak_mib < no.peak_mib <= guessed.upper_mib


def test_the_last_release_that_takes_the_keys_does_not_speak_for_the_earlier_ones():
    overrides = f"{PER_GPU} A.rollout.name=sglang A.rollout.mode=sync"
    overrides += " A.rollout.gpu_memory_utilization=0.8"
    overrides += " A.actor.fsdp_config.param_offload=True"
    overrides += " A.actor.fsdp_config.optimizer_offload=True"
    verdicts = [answer(overrides, version).verdict for version in ("0.6.1", "0.5.0", None)]
    assert verdicts == ["fits", "measure", "measure"]


def test_a_copy_that_says_0_2_may_count_its_micro_batches_as_0_1_does():
    assert answer(f"{GLOBAL} {CHECKPOINTED}", "0.2").verdict == "measure"


def test_the_main_branch_after_0_4_1_may_keep_its_engine_awake():
    verdicts = [answer(KEEPS_CACHE, version).verdict for version in ("0.4.1", "0.4.1.dev")]
    assert verdicts == ["fits", "measure"]


def test_a_changed_setting_holds_under_every_release():
    [case], _ = prepare_cases(overrides=words(f"{LAUNCH} {GLOBAL} {CHECKPOINTED}"), **OPTIONS)
    assert {each.row.actor_micro_batch for each in case.under_other_releases()} == {8}
    smaller = case.with_columns(actor_micro_batch=4, rollout_logprob_micro_batch=4)
    assert {each.row.actor_micro_batch for each in smaller.under_other_releases()} == {4}
    assert calibrated_estimator().predict(smaller).verdict == "fits"
