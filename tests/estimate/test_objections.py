"""Never `fits` for what was ignored or would be refused, and never `no` for what a fork accepts."""

import json

import pytest

import rlvram
from rlvram.estimate.unread_keys import foreign_keys
from rlvram.frameworks.verl.release_keys import all_keys
from rlvram.frameworks.verl.settings.values import Values

A = "actor_rollout_ref"
MODEL = "Qwen/Qwen2.5-3B-Instruct"
WORDS = [
    "algorithm.adv_estimator=grpo",
    "data.train_batch_size=64",
    "trainer.n_gpus_per_node=2",
    f"{A}.model.path={MODEL}",
    f"{A}.actor.ppo_mini_batch_size=32",
    f"{A}.actor.ppo_micro_batch_size_per_gpu=4",
    f"{A}.rollout.log_prob_micro_batch_size_per_gpu=4",
    f"{A}.ref.log_prob_micro_batch_size_per_gpu=4",
    f"{A}.rollout.name=vllm",
]
SMALL_BUDGET = [f"{A}.actor.use_dynamic_bsz=True", f"{A}.actor.ppo_max_token_len_per_gpu=800"]


@pytest.fixture
def predict(tmp_path):
    def answer(*words, entry="verl.trainer.main_ppo", header="", **options):
        script = tmp_path / "run.sh"
        script.write_text(f"#SBATCH {header}\npython3 -m {entry} {' '.join([*WORDS, *words])}\n")
        [prediction] = rlvram.predict(script, **{"accelerator": "H200", **options})
        return prediction

    return answer


@pytest.mark.parametrize(
    ("word", "said"),
    [
        ("worker.rollout.gpu_memory_utilization=0.99", f"mean {A}.rollout.gpu_memory_utilization"),
        ("worker.actor.offload.offload_params=false", "worker.actor.offload.offload_params"),
        ("rollout.n=64", f"mean {A}.rollout.n?"),
        (f"{A}.rolout.n=64", f"mean {A}.rollout.n?"),
        (f"{A}.actor.param_offload=False", f"mean {A}.actor.fsdp_config.param_offload?"),
        ("+data.max_respone_length=30000", "mean data.max_response_length?"),
        ("+algorithm.adv_estimater=gae", "mean algorithm.adv_estimator?"),
        (f"+{A}.rollout.gpu_mem_util=0.99", "gpu_mem_util"),
        (f"+{A}.rollout.n_agent=5", "n_agent"),
        (f"'+{A}.rollout={{beams:8}}'", "rollout.beams"),
        (f"{A}.rollout.dtype=float32", "dtype=float32"),
        (f"+{A}.rollout.engine_kwargs.vllm.kv_cache_memory_bytes=9", "kv_cache_memory_bytes"),
        (f"+{A}.model.override_config.attn_implementation=eager", "attn_implementation=eager"),
        (f"+{A}.ref.model.path=lab/larger", "lab/larger"),
        (f"+{A}.rollout.engine_kwargs.gpu_memory_utilization=0.99", "was not read"),
        (f"+{A}.rollout.engine_kwargs.vllm.gpu-memory-utilization=0.99", "with underscores"),
        ("--gpu-memory-utilization=0.99", "--gpu-memory-utilization"),
        ("model.path=lab/larger", "model.path"),
        ("+data.max_length=30000", "data.max_length"),
        ("config=examples/config.yaml", "no key config"),
        (f"'~{A}.rollout.log_prob_micro_batch_size_per_gpu'", "is not set. Fix: set it to 4"),
        (f"{A}.actor.use_kl_loss=True {A}.ref.log_prob_micro_batch_size=8", "are both set"),
        (f"{A}.actor.ppo_mini_batch_size=1", "= 1 is not divisible by 2"),
        (f"{A}.actor.ppo_mini_batch_size=24 trainer.use_v1=False", "24 does not divide the batch"),
        (f"trainer.n_gpus_per_node=4 {A}.actor.fsdp_config.fsdp_size=3", "fsdp_size 3"),
        ("$(cat more.txt)", "An argument was not read"),
        ("--config-name=absent", "absent.yaml was not found"),
        (f"{A}.actor.ppo_mini_batch_size=128", "more than the batch of 64"),
        (f"{A}.actor.ppo_micro_batch_size=8", "are both set"),
        (f"{A}.actor.ppo_micro_batch_size_per_gpu=32", "does not divide the 16 sequences"),
        (f"{A}.rollout.max_model_len=256", "max_model_len 256"),
        (" ".join(SMALL_BUDGET), "cannot hold one sequence of 1024"),
    ],
)
def test_what_is_ignored_or_may_be_refused_never_fits(predict, word, said):
    answer = predict(word)
    assert (answer.verdict, answer.fits_up_to_response_tokens) == ("measure", None)
    assert said in " ".join(answer.objections)


@pytest.mark.parametrize(
    "word",
    [
        "",
        "+data.system_prompt=brief",
        "+algorithm.filter_groups.max_retries=3 algorithm.my_batch_size=4",
        "+reward_model.reward_kwargs.max_resp_len=4096 reward_model.overlong_buffer.len=512",
        "+trainer.wandb_entity=lab env.max_steps=10 retriever.topk=3",
        f"+{A}.actor.clip_ratio_neg=0.3 {A}.actor.sft_loss_coef=0.1",
        f"+{A}.actor.use_my_trick=False",
        f"+{A}.model.override_config.attention_dropout=0",
    ],
)
def test_a_forks_harmless_keys_cost_nothing(predict, word):
    answer = predict(word)
    assert (answer.verdict, answer.objections) == ("fits", [])
    assert answer.upper_mib == predict().upper_mib


def test_no_key_of_any_release_is_foreign():
    assert foreign_keys(Values(dict.fromkeys(all_keys(), "1"), {})) == []


def test_only_a_plain_release_surely_refuses(predict, tmp_path):
    """Before 0.8 the budget must hold the padded length, and since then the longest real one."""
    assert predict(*SMALL_BUDGET, verl_version="0.6.1").verdict == "no"
    assert predict(*SMALL_BUDGET, verl_version="0.9.1").verdict == "measure"
    lengths = {"mean_prompt_tokens": 400, "mean_response_tokens": 450}
    assert predict(*SMALL_BUDGET, verl_version="0.9.1", **lengths).verdict == "no"
    assert predict(*SMALL_BUDGET, verl_version="0.6.1", entry="lab.main").verdict == "measure"
    assert predict(*SMALL_BUDGET, "env.seed=1", verl_version="0.6.1").verdict == "measure"


def test_sequences_beyond_the_models_context_need_it_extended(predict, cli, tmp_path):
    metadata = tmp_path / "models.json"
    metadata.write_text(json.dumps({MODEL: cli("model", MODEL) | {"max_position_embeddings": 900}}))
    assert "context of 900" in predict(model_metadata=metadata).objections[0]
    longer = f"+{A}.model.override_config.max_position_embeddings=2048"
    stated = f"{A}.rollout.max_model_len=1024"
    assert predict(longer, stated, model_metadata=metadata).verdict == "fits"


def test_older_workers_take_uneven_log_probability_batches(predict):
    uneven = f"{A}.rollout.log_prob_micro_batch_size_per_gpu=5"
    assert predict(uneven, verl_version="0.6.1").verdict == "fits"
    assert predict(uneven, verl_version="0.9.1").verdict == "no"


def test_a_header_with_too_few_gpus_is_named(predict):
    assert predict(header="--gres=gpu:2").verdict == "fits"
    assert "takes 2 GPUs" in predict(header="--gres=gpu:1").objections[0]
    assert "takes 2 nodes" in predict("trainer.nnodes=2", header="-N 1").objections[0]
    assert "shows 1" in predict(header="\nexport CUDA_VISIBLE_DEVICES=3").objections[0]
    fewer = ["trainer.n_gpus_per_node=2"]
    assert not predict("trainer.n_gpus_per_node=4", header="-G 2", overrides=fewer).objections


@pytest.mark.parametrize("word", [f"+{A}.model.lora_rank=32", f"{A}.actor.strategy=fsdp2"])
def test_a_saving_that_the_release_lacks_is_named(predict, word):
    assert "verl 0.3.0 has no" in predict(word, verl_version="0.3.0").objections[0]
    assert predict(word, verl_version="0.4.1").verdict == "fits"


def test_a_key_that_the_projects_config_lacks_is_named(predict, tmp_path):
    config = tmp_path / "verl/trainer/config"
    config.mkdir(parents=True)
    listed = "".join(f"{word.partition('=')[0]}: null\n" for word in WORDS)
    (config / "ppo_trainer.yaml").write_text(listed)
    assert predict("+trainer.tag=a").objections == []
    assert "has no key trainer.tag" in predict("trainer.tag=a").objections[0]


def test_a_run_that_trained_breaks_no_rule(tmp_path):
    log = tmp_path / "run.log"
    command = f"+ python3 -m verl.trainer.main_ppo {' '.join([*WORDS, *SMALL_BUDGET])}\n"
    for steps, verdict in (("", "measure"), ("step:1 - response_length/mean:200\n", "fits")):
        log.write_text(command + steps)
        assert rlvram.predict(log, accelerator="H200")[0].verdict == verdict


def test_a_log_with_responses_beyond_their_cap_is_answered_but_never_fits(tmp_path):
    command = f"+ python3 -m verl.trainer.main_ppo {' '.join(WORDS)}\n"
    (log := tmp_path / "run.log").write_text(command + "step:1 - response_length/mean:900.5\n")
    [answer] = rlvram.predict(log, accelerator="H200")
    assert (answer.verdict, answer.fits_up_to_response_tokens) == ("measure", None)
    assert "above max_response_length" in answer.objections[0]


def test_the_remedy_for_a_refusal_is_accepted(predict):
    remedy = predict(*SMALL_BUDGET, verl_version="0.6.1").remedy
    assert remedy.overrides == [f"{A}.actor.ppo_max_token_len_per_gpu=1024"]
    assert predict(*SMALL_BUDGET, *remedy.overrides, verl_version="0.6.1").verdict == "fits"


@pytest.mark.parametrize(
    ("words", "version"),
    [
        ([f"+{A}.rollout.engine_kwargs.vllm.gpu_memory_utilization=0.95"], "0.9.1"),
        (
            [f"{A}.actor.ppo_micro_batch_size_per_gpu=null", f"{A}.actor.ppo_micro_batch_size=32"],
            "0.5.0",
        ),
        (["data.max_response_length=4096"], "0.3.0"),
        (["data.max_response_length=16384", f"{A}.rollout.enforce_eager=False"], "0.4.1"),
        (
            ["data.max_response_length=16384", f"{A}.model.enable_gradient_checkpointing=False"],
            "0.9.1",
        ),
        ([f"{A}.actor.ulysses_sequence_parallel_size=2"], "0.6.1"),
    ],
)
def test_a_remedy_uses_the_keys_that_this_launch_reads(predict, words, version):
    options = {"accelerator": "A100 40GB", "verl_version": version}
    remedy = predict(*words, **options).remedy
    assert all(
        each.split("=")[0] in all_keys() or "engine_kwargs" in each for each in remedy.overrides
    )
    after = predict(*words, *remedy.overrides, **options)
    assert (after.verdict, after.peak_mib, after.objections) == (
        remedy.verdict,
        remedy.peak_mib,
        [],
    )


def test_a_remedy_keeps_to_the_critics_key_for_all_gpus(predict):
    words = ("algorithm.adv_estimator=gae", "critic.ppo_micro_batch_size=32")
    words += ("data.max_response_length=8192",)
    options = {"accelerator": "A100 40GB", "verl_version": "0.5.0"}
    remedy = predict(*words, **options).remedy
    keys = {each.partition("=")[0] for each in remedy.overrides}
    assert "critic.ppo_micro_batch_size" in keys
    assert "critic.ppo_micro_batch_size_per_gpu" not in keys
    assert predict(*words, *remedy.overrides, **options).verdict == remedy.verdict


def test_a_remedy_does_not_trade_one_refusal_for_another(predict):
    words = (f"{A}.actor.ppo_mini_batch_size=2", f"{A}.model.path=Qwen/Qwen2.5-7B-Instruct")
    answer = predict(*words, accelerator="L40S", verl_version="0.9.1")
    assert "does not divide" in answer.objections[0]
    assert answer.remedy is None  # it needs four GPUs, which two sequences cannot fill


def test_options_with_an_old_release_take_what_it_has():
    def one(version, **options):
        return rlvram.predict(model=MODEL, gpus=4, verl_version=version, **options)[0]

    assert one("0.4.1", accelerator="H100").verdict == "fits"
    assert "CUDA graphs" in one("0.4.1", enforce_eager=False).objections[0]
    assert "has no LoRA" in one("0.2").objections[0]


def test_options_never_change_a_default_in_silence():
    def one(**options):
        return rlvram.predict(model=MODEL, accelerator="H100", **options)[0]

    assert one(gpus=2, mean_response_tokens=600).fits_up_to_response_tokens == 2048
    assert "is taken as 6,000" in " ".join(one(gpus=2, mean_response_tokens=3000).notes)
    many = one(gpus=64)
    assert (many.verdict, many.objections) == ("fits", [])
    assert "is taken as 256" in " ".join(many.notes)
    assert one(gpus=64, train_batch_size=32).verdict == "no"


def test_the_text_states_the_longest_responses_and_a_likely_failures_remedy(cli):
    options = ("predict", "--model", MODEL, "--gpus", 2, "--max-response-length", 16384)
    [answer] = cli(*options)
    assert (answer["verdict"], answer["predicted_state"]) == ("measure", "memory_failure")
    text = cli(*options, text=True)
    assert f"It fits if responses average at most {answer['fits_up_to_response_tokens']:,}" in text
    assert answer["remedy"]["overrides"][0] in text


@pytest.mark.parametrize(
    ("column", "verdict"),
    [("owner", "fits"), ("gpu_memory_utilization", "measure"), (f"{A}.model.use_liger", "measure")],
)
def test_a_tables_column_that_looks_like_a_setting_is_named(tmp_path, column, verdict):
    needed = "configuration_id,model_id,gpu_count,actor_micro_batch,vllm_gpu_memory_utilization"
    (tmp_path / "table.csv").write_text(f"{needed},{column}\na,{MODEL},2,8,0.6,0.99\n")
    [answer] = rlvram.predict(tmp_path / "table.csv")
    assert (answer.verdict, column in " ".join(answer.objections)) == (verdict, verdict != "fits")


def test_a_remedy_never_joins_fused_kernels_and_fsdp2_on_an_untied_model():
    options = {"model": "Qwen/Qwen2.5-7B-Instruct", "gpus": 2, "use_fused_kernels": True}
    [joined] = rlvram.predict(**options, strategy="fsdp2", accelerator="H200")
    assert "not tied" in joined.objections[0]
    settings = rlvram.predict(**options)[0].remedy.settings
    assert (settings["strategy"], settings["use_fused_kernels"]) == ("fsdp2", False)


@pytest.mark.parametrize(
    ("dropped", "added", "last_to_take_it", "first_to_reject_it"),
    [("", f"{A}.rollout.mode=sync", "0.6.1", "0.7.0"), (WORDS[-1], "", "0.5.0", "0.6.1")],
)
def test_an_older_rollout_passes_only_its_own_releases(
    tmp_path, dropped, added, last_to_take_it, first_to_reject_it
):
    words = " ".join(word for word in [*WORDS, added] if word != dropped)
    (script := tmp_path / "run.sh").write_text(f"python3 -m verl.trainer.main_ppo {words}\n")
    [taken], [rejected] = (
        rlvram.predict(script, accelerator="H200", verl_version=version)
        for version in (last_to_take_it, first_to_reject_it)
    )
    assert (taken.objections, rejected.verdict) == ([], "measure")
    assert f"{A}.rollout." in " ".join(rejected.objections)
