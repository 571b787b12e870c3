"""Each doubt widens its own term, arithmetic alone says `no`, and lengths become a statement."""

from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlvram.estimate.calibration.doubts import Doubt, combined
from rlvram.estimate.memory.case import Case, Outlook
from rlvram.estimate.memory.lengths import Batching, Lengths, micro_batches
from rlvram.estimate.metadata.model_metadata import known_models
from rlvram.estimate.observations import calibrated_estimator
from rlvram.frameworks.verl.stack import Stack
from rlvram.protocols.configuration import Configuration

QWEN_3B, QWEN_7B = "Qwen/Qwen2.5-3B-Instruct", "Qwen/Qwen2.5-7B-Instruct"
FULL = {"lora_rank": 0, "total_training_steps": 2, "verl_version": "0.9.1"}
UNKNOWN_LENGTHS = {"workload_id": "own", "mean_prompt_tokens": 200, "max_response_length": 16384}

estimator = cache(calibrated_estimator)


def case_of(stack=None, model=QWEN_3B, **columns):
    columns = {"configuration_id": "c", "gpu_count": 4, "accelerator": "H100", **columns}
    return Case(Configuration(model_id=model, **columns), known_models()[model], stack or Stack())


def one(stack=None, **columns):
    case = case_of(stack, **columns)
    return estimator().with_longest_fit(case, estimator().predict(case))


def width_mib(answer):
    return answer.upper_mib - answer.peak_mib


def test_the_engines_budget_is_not_in_doubt_on_a_new_gpu():
    small, large = (one(vllm_gpu_memory_utilization=share) for share in (0.4, 0.8))
    assert large.peak_mib - small.peak_mib > 30000
    assert width_mib(large) == pytest.approx(width_mib(small), abs=2)
    assert large.verdict == "fits"


def test_a_new_gpu_and_count_add_only_their_contexts():
    measured = one(accelerator="A100 40GB")
    other = one(accelerator="H200", gpu_count=8, verl_version="0.10.0.dev0")
    assert (measured.outside, len(other.outside)) == ([], 2)
    assert 0 < width_mib(other) - width_mib(measured) < 2000


def test_a_doubt_about_activations_leaves_a_peak_in_the_rollout_alone():
    plain, doubted = one(), one(Stack(use_liger=True))
    assert plain.binding_stage in ("rollout", "weight_sync")
    assert (doubted.upper_mib, len(doubted.outside)) == (plain.upper_mib, len(plain.outside) + 1)


def test_doubts_add_as_squares_within_a_term_only():
    both = combined([Doubt(context_mib=300, units=0.2), Doubt(context_mib=400, may_save=True)])
    assert both == Doubt(context_mib=500, units=0.2, may_save=True)


def test_weights_and_adams_state_alone_say_no():
    unknown = {"workload_id": "own", "use_dynamic_bsz": True, "optimizer_offload": True}
    answer = one(Stack(engine="sglang"), model=QWEN_7B, gpu_count=1, **FULL, **unknown)
    assert (answer.verdict, answer.fits_up_to_response_tokens) == ("no", None)
    assert answer.lower_mib > known_models()[QWEN_7B].parameter_count * 16 / 2**20


def test_an_optimizer_that_is_not_modelled_rules_no_out():
    stack = Stack(differences=("optimizer=AdamW8bit",))
    assert one(stack, model=QWEN_7B, gpu_count=1, **FULL).verdict == "measure"


def test_unmeasured_settings_that_may_run_above_the_usual_margin_are_not_refused():
    tight = {"vllm_gpu_memory_utilization": 0.96, "parameter_offload": True, "gpu_count": 8}
    usual = one(**tight)
    assert usual.margin_limit_mib < usual.lower_mib < usual.device_capacity_mib
    assert usual.verdict == "measure"
    assert one(**tight, margin_limit_mib=usual.margin_limit_mib).verdict == "no"


def test_only_a_given_limit_counts_all_that_the_allocator_caches():
    binding_update = {**FULL, "vllm_gpu_memory_utilization": 0.2, "max_response_length": 8192}
    usual = one(**binding_update)
    strict = one(**binding_update, margin_limit_mib=usual.margin_limit_mib)
    assert usual.peak_mib == strict.peak_mib < usual.upper_mib < strict.upper_mib


def test_a_release_that_nothing_names_widens_the_bound():
    columns = {"max_response_length": 8192, "vllm_gpu_memory_utilization": 0.2}
    guessed, named = one(**columns), one(**columns, verl_version="0.9.1")
    assert guessed.peak_mib == named.peak_mib
    assert guessed.upper_mib > named.upper_mib + 1000


def test_the_stated_length_is_the_last_that_fits():
    answer = one(**UNKNOWN_LENGTHS)
    tokens = answer.fits_up_to_response_tokens
    assert answer.verdict == "measure"
    assert one(**UNKNOWN_LENGTHS, mean_response_tokens=tokens).verdict == "fits"
    assert one(**UNKNOWN_LENGTHS, mean_response_tokens=tokens + 1).verdict == "measure"


@pytest.mark.parametrize("mean", [100, 9000])
def test_the_stated_length_does_not_depend_on_the_mean_that_was_given(mean):
    stated = one(**UNKNOWN_LENGTHS, mean_response_tokens=mean).fits_up_to_response_tokens
    assert stated == one(**UNKNOWN_LENGTHS).fits_up_to_response_tokens


@pytest.mark.parametrize("forced", [False, True])
def test_what_fits_at_any_length_fits_up_to_the_cap(forced):
    answer = one(max_response_length=512, force_response_length=forced)
    assert (answer.verdict, answer.fits_up_to_response_tokens) == ("fits", 512)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    model=st.sampled_from(sorted(known_models())),
    accelerator=st.sampled_from(["A100 40GB", "H100", "MI250X", "L40S"]),
    gpu_count=st.sampled_from([1, 2, 8, 64]),
    lora_rank=st.sampled_from([0, 64]),
    actor_micro_batch=st.sampled_from([1, 8]),
    use_dynamic_bsz=st.booleans(),
    remove_padding=st.booleans(),
    parameter_offload=st.booleans(),
    verl_version=st.sampled_from(["0.2", "0.4.1", "0.7.1", "0.9.1", None]),
)
def test_the_bounds_for_unknown_lengths_hold_at_any_length(remove_padding, **columns):
    def at(**means):
        case = case_of(Stack(remove_padding=remove_padding), workload_id="own", **means, **columns)
        return estimator().predict(case)

    unknown = at()
    for mean in (32, 100, 500):
        known = at(mean_prompt_tokens=mean, mean_response_tokens=mean)
        assert unknown.lower_mib <= known.lower_mib <= known.peak_mib
        assert known.peak_mib < known.upper_mib <= unknown.upper_mib


def fullest(outlook, **batching):
    row = case_of(max_prompt_length=512, max_response_length=4096, train_batch_size=256).row
    usual = {"micro_batch": 4, "token_cap": None, "sequence_parallel_size": 1, "padded": False}
    tokens, _ = micro_batches(row, Lengths(100, 300, outlook), Batching(256, **usual | batching))
    return tokens


def test_the_ceiling_holds_a_response_at_the_cap_and_the_floor_only_the_means():
    assert fullest(Outlook.LOW) == 4 * 400
    assert 4 * 400 < fullest(Outlook.EXPECTED) < 4096
    assert 4096 + 3 * 400 < fullest(Outlook.HIGH) < 4 * 4608


def test_sorting_by_length_puts_the_longest_responses_together():
    assert fullest(Outlook.HIGH, sorted_by_length=True) > fullest(Outlook.HIGH) + 1000


def test_the_longest_are_halved_only_where_a_micro_batch_ends_in_the_middle():
    def saved(size):
        batching = {"sorted_by_length": True, "micro_batch": size}
        halved = fullest(Outlook.HIGH, longest_in_middle=True, **batching)
        return fullest(Outlook.HIGH, **batching) - halved

    assert saved(4) > 0
    assert saved(3) == 0


def test_a_token_budget_that_is_no_limit_can_be_passed():
    assert fullest(Outlook.HIGH, token_cap=8192) == 8192
    assert fullest(Outlook.HIGH, token_cap=8192, budget_is_a_limit=False) > 9000
    assert 4096 <= fullest(Outlook.LOW, token_cap=8192) < 8192
