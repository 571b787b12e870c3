"""Advice follows from the settings that a log or a campaign holds."""

import importlib.util
import pprint
import re
import time
from pathlib import Path

import pytest

from rlvram.estimate.past_runs import read_log
from rlvram.estimate.predict import prepare_cases
from rlvram.frameworks.log_format import log_formats
from rlvram.frameworks.log_settings import Settings, option_name
from rlvram.frameworks.verl.log_reader import LoggedSettings
from rlvram.launch.supervisor.progress import Progress
from rlvram.protocols.configuration import Configuration
from rlvram.protocols.vocabulary import Stage
from rlvram.results.logs import advice
from rlvram.results.logs.activity import Activity
from rlvram.results.logs.log_rule import Situation, Work
from rlvram.results.logs.rules import RULES
from rlvram.results.logs.scanner import LogScanner, scan

ACTOR, ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
MICRO_BATCH = f"{ACTOR}.ppo_micro_batch_size_per_gpu"
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
DEVICE = "GPU 0 has a total capacity of 80.00 GiB of which 1.00 GiB is free."


def banner(*overrides):
    return f"Error executing job with overrides: {list(overrides)}\n"


def failure(*functions, error=OOM):
    frames = "".join(f'  File "/v/a.py", line 1, in {function}\n' for function in functions)
    return f"Traceback (most recent call last):\n{frames}{error}\n"


def advised(log, **known):
    scanner, replayed = LogScanner(), LogScanner()
    for start in range(0, len(log), 1000):
        scanner.feed(log[start : start + 1000].encode())
    replayed.feed("\n".join(scanner.kept_lines()).encode())
    assert replayed.diagnosis(1, **known) == scanner.diagnosis(1, **known)
    return scanner.diagnosis(1, **known).advice


def settings_of(framework, columns=(), overrides=None):
    known = log_formats().get(framework)
    kind, words = (known.settings, known.words) if known else (Settings, {})
    return kind(framework, words, dict(columns), {}, overrides)


def all_advice(settings):
    """Of every rule, and of every stage and work where the rule leaves that open."""
    places = [(stage, work) for stage in (None, *Stage) for work in (None, *Work)]
    return {
        advice.worded(rule.code, Situation(settings, stage, work))
        for rule in RULES
        for stage, work in ([(None, None)] if rule.cause else places)
    }


def printed_config(micro_batch):
    actor = {"optim": {"betas": [0.9, 0.99], "kwargs": {}}, "note": "a } in a text" * 9}
    config = {
        "actor_rollout_ref": {"actor": {**actor, "ppo_micro_batch_size_per_gpu": micro_batch}},
        "critic": {"ppo_micro_batch_size_per_gpu": 3 - micro_batch},
    }
    other = "(WorkerDict pid=7) }\n"
    lines = pprint.pformat(config).splitlines()
    return "".join(f"\x1b[36m(TaskRunner pid=3)\x1b[0m {line}\n{other}" for line in lines)


SOURCES = {
    "banner": lambda n: banner(f"{MICRO_BATCH}={n}"),
    "long banner": lambda n: banner(*["a.b=c"] * 500, f"++{MICRO_BATCH}={n}", *["a.b=c"] * 500),
    "last word": lambda n: banner(f"{MICRO_BATCH}={3 - n}", f"{MICRO_BATCH}={n}"),
    "shell trace": lambda n: f"+ python3 -m verl.trainer.main_ppo {MICRO_BATCH}={n} a=b\n",
    "older key": lambda n: banner(
        f"{ACTOR}.ppo_micro_batch_size={4 * n}", "trainer.n_gpus_per_node=4"
    ),
    "printed config": printed_config,
}


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_a_micro_batch_is_lowered_only_above_1(source):
    assert "micro_batch" not in advised(source(1) + failure("update_actor"))
    assert "lower actor_micro_batch" in advised(source(2) + failure("update_actor"))


@pytest.mark.parametrize(
    ("more", "warning"),
    [
        ("trainer.use_v1=True", ""),
        (f"{ACTOR}.loss_agg_mode=seq-mean-token-mean", ""),
        ("", "may change its loss: the release of verl is not known"),
        (f"trainer.use_v1=True {ACTOR}.loss_agg_mode=seq-mean-token-sum-norm", "loss_scale_factor"),
    ],
)
def test_a_micro_batch_that_changes_the_loss_is_the_last_resort(more, warning):
    settings = banner(f"{MICRO_BATCH}=4", *more.split())
    update = advised(settings + failure("update_actor"))
    assert update.startswith("Lower actor_micro_batch") == (not warning)
    assert ("If that is not enough, lower actor_micro_batch" in update) == bool(warning)
    assert warning in update
    assert "loss" not in advised(settings + failure("compute_log_prob"))


def test_from_0_8_a_critic_has_a_token_budget_whatever_its_micro_batch():
    settings = banner("trainer.use_v1=True", "critic.ppo_micro_batch_size_per_gpu=4")
    text = advised(settings + failure("update_critic"))
    assert "Lower ++critic.ppo_infer_max_token_len_per_gpu" in text
    assert "micro_batch" not in text


def test_a_hint_in_the_log_is_not_a_setting():
    assert "micro_batch" in advised(f"Try {MICRO_BATCH}=1.\n" + failure("update_actor"))


def test_the_campaigns_settings_beat_the_logs_and_its_stage_only_fills_in():
    log = scan([(banner(f"{MICRO_BATCH}=1") + failure("f")).encode()])
    row = Configuration(configuration_id="a", gpu_count=1, actor_micro_batch=4, verl_version="0.9")
    found = log.diagnosis(1, settings=row.settings(), stage="actor_update")
    assert found.stage == "actor_update"
    assert found.advice.startswith("Lower actor_micro_batch")
    log = scan([failure("update_weights").encode()])
    assert log.diagnosis(1, stage="actor_update").stage == "weight_sync"


@pytest.mark.parametrize(
    ("function", "budget"),
    [
        ("update_actor", f"{ACTOR}.ppo_max_token_len_per_gpu"),
        ("compute_log_prob", f"{ROLLOUT}.log_prob_max_token_len_per_gpu"),
        ("compute_ref_log_prob", "actor_rollout_ref.ref.log_prob_max_token_len_per_gpu"),
        ("update_critic", "critic.ppo_max_token_len_per_gpu"),
    ],
)
def test_dynamic_batches_lower_their_budget_while_it_holds_more_than_a_sequence(function, budget):
    dynamic = (f"{ACTOR}.use_dynamic_bsz=True", "data.max_response_length=1536")
    roomy = advised(banner(*dynamic, f"{budget}=4096") + failure(function))
    tight = advised(banner(*dynamic, f"{budget}=2048") + failure(function))
    assert f"lower {budget}" in roomy.lower()
    assert budget not in tight
    assert "sequence_parallel_size) and divide each max_token_len_per_gpu" in tight
    assert "micro_batch" not in roomy + tight


def test_no_advice_asks_for_a_change_that_is_made_already():
    extremes = {
        "actor_micro_batch": 1,
        "rollout_logprob_micro_batch": 1,
        "ref_logprob_micro_batch": 1,
        "critic.ppo_micro_batch_size_per_gpu": 1,
        "critic.forward_micro_batch_size_per_gpu": 1,
        "reward_model.micro_batch_size_per_gpu": 1,
        "max_num_batched_tokens": 2,
        "max_num_seqs": 1,
        "rollout_tp_size": 1,
        "total_training_steps": 1,
        "max_actor_ckpt_to_keep": 1,
        "vllm_gpu_memory_utilization": 0.1,
        "max_response_length": 1,
        "max_prompt_length": 1,
        "max_model_len": 2,
        "lora_rank": 1,
        "data.dataloader_num_workers": 0,
    }
    switches = ["parameter_offload", "optimizer_offload", "free_cache_engine", "offload_policy"]
    switches += ["enforce_eager", "layered_summon", "gradient_checkpointing", "remove_padding"]
    switches += ["use_fused_kernels"]
    for on, verbs in ((True, "lower|turn on|LoRA by"), (False, "lower|turn off|LoRA by")):
        columns = extremes | dict.fromkeys(switches, on)
        # Through a log, so that a key which the scanner drops fails here too.
        keys = {name: settings_of("verl")[name].split("(")[-1].rstrip(")") for name in columns}
        logged = LoggedSettings()
        line = banner(*(f"{keys[name]}={v}" for name, v in columns.items())).encode()
        logged.read(line, line)
        for settings in (settings_of("verl", columns), settings_of("verl", (), logged.overrides())):
            lowers_rays_share = advice.worded("shared_memory_full", Situation(settings))
            texts = all_advice(settings) - {lowers_rays_share}
            assert [text for text in texts if re.search(rf"(?i)\b(?:{verbs})\b", text)] == []


def test_advice_gives_verls_key_for_every_setting():
    texts = " ".join(all_advice(settings_of("verl")))
    named = re.findall(r"(?i:lower|raise|turn o\w+|set|choose) ([a-z]+_\w+)([\w.]| \()?", texts)
    assert len(named) > 50
    assert [name for name, key_follows in named if not key_follows] == []
    assert "{" not in texts


@pytest.mark.parametrize(
    ("log", "says", "never"),
    [
        (
            banner(f"{MICRO_BATCH}=8") + failure("update_actor", "_optimizer_step"),
            "optimizer's state.*LoRA.*offload_policy",
            "micro|optimizer_offload",
        ),
        (
            banner("actor_rollout_ref.model.lora_rank=64") + failure("optimizer_step"),
            "lower lora_rank",
            "with LoRA",
        ),
        (failure("update_actor", "load_fsdp_model_to_gpu"), "weights did not fit", "micro"),
        (failure("init_model", "_build_model_optimizer"), "model_dtype", "utilization|optimizer"),
        (failure("update_critic", "backward"), r"critic\.ppo_micro", "actor_micro"),
        (
            banner(f"{ROLLOUT}.free_cache_engine=False") + failure("update_actor"),
            "Turn on free_cache_engine",
            "gradient",
        ),
        (
            banner(f"{ACTOR}.megatron.param_offload=True") + failure("wake_up"),
            "Lower vllm_gpu_memory_utilization",
            "offload",
        ),
        (banner() + "MemoryError\n", "--mem", "offload"),
        (
            banner("trainer.save_freq=-1") + "OSError: [Errno 28] No space left on device\n",
            "Free space",
            "to_keep|save_freq",
        ),
    ],
)
def test_advice_fits_what_was_being_allocated(log, says, never):
    text = advised(log)
    assert re.search(says, text)
    assert not re.search(never, text)


@pytest.mark.parametrize(
    ("holders", "utilization", "asks"),
    [
        ("Process 9 has 60.00 GiB memory in use. this process has 19.00 GiB memory", 0.3, True),
        ("Process 9 has 60.00 GiB memory in use. this process has 19.00 GiB memory", 0.8, False),
        ("Process 9 has 500.00 MiB memory in use. this process has 78.00 GiB memory", 0.3, False),
        # A container's own process, under its pid on the host.
        ("Process 9 has 79.00 GiB memory in use. 77.00 GiB is allocated by PyTorch", 0.3, False),
        ("Of the allocated memory 9.00 GiB is allocated by PyTorch", 0.3, True),
    ],
)
def test_another_job_is_suspected_only_of_memory_that_the_run_cannot_explain(
    holders, utilization, asks
):
    log = failure("update_weights", error=f"{OOM} {DEVICE} {holders}")
    text = advised(log, settings={"vllm_gpu_memory_utilization": utilization})
    assert ("another job" in text) == asks


VERLS_WORDS = re.compile(
    r"actor_rollout_ref|\b(?:trainer|data|critic|ray_kwargs|reward_model)\.\w|_per_gpu|\bverl\b"
    r"|(?i:hydra)|gpu_count|micro_batch|rollout_tp_size|max_response_length|save_freq|[{}]|<its"
)
# Only verl prints the messages behind these.
ONLY_VERLS = {advice.ADVICE["micro_batch_keys"]}


@pytest.mark.parametrize("trainer", ["trl", "slime", "other"])
def test_no_advice_gives_a_trainer_the_settings_of_another(trainer):
    texts = all_advice(settings_of(trainer)) - ONLY_VERLS
    foreign = {"trl": "--sglang|--rollout", "slime": "per_device|vllm_[a-z]"}
    pattern = foreign.get(trainer, "|".join(foreign.values()))
    assert [t for t in texts if VERLS_WORDS.search(t) or re.search(pattern, t)] == []
    assert [t for t in texts if re.search(r"  | [,.](?: |$)|^ |\b(?:to|or|set|with)\.$", t)] == []


def test_trls_settings_exist_in_its_source():
    def source(package, *files):
        folder = Path(importlib.util.find_spec(package).origin).parent
        return "".join((folder / file).read_text() for file in files)

    declared = source("trl", "trainer/grpo_config.py", "trainer/model_config.py")
    declared += source("trl", "trainer/grpo_trainer.py") + source(
        "transformers", "training_args.py"
    )
    names = set(map(option_name, log_formats()["trl"].words.values()))
    names = {name for name in names if "_" in name}
    assert len(names) > 15
    assert [name for name in names if f"    {name}: " not in declared] == []


@pytest.mark.parametrize(
    ("path", "says"),
    [
        ("/envs/verl/lib/site-packages/trl/trainer/sft_trainer.py", "per_device_train_batch_size"),
        ("/envs/trl/lib/site-packages/verl/workers/actor/dp_actor.py", MICRO_BATCH),
        ("/root/slime/slime/backends/megatron_utils/model.py", "--max-tokens-per-gpu"),
        ("/envs/verl/lib/site-packages/torch/nn/modules/linear.py", "the micro batch"),
    ],
)
def test_the_package_tells_the_trainer_and_the_environments_name_does_not(path, says):
    assert says in advised(failure("backward").replace("/v/a.py", path))


def test_trls_micro_batch_is_lowered_only_above_1_and_by_a_campaigns_column():
    log, command = failure("training_step"), ["python", "/payload/trl_grpo.py"]
    for size in (1, 2):
        row = Configuration(configuration_id="a", gpu_count=1, actor_micro_batch=size)
        in_campaign = advised(log, settings=row.settings(), command=command)
        by_hand = advised(f"+ accelerate launch a.py --per_device_train_batch_size {size}\n{log}")
        assert ("actor_micro_batch (per_device_train_batch_size)" in in_campaign) == (size > 1)
        assert ("per_device_train_batch_size" in by_hand) == (size > 1)


@pytest.mark.parametrize(
    ("engine", "argument"), [("vllm", "gpu_memory_utilization"), ("sglang", "mem_fraction_static")]
)
def test_advice_names_the_key_that_predict_reads(engine, argument, tmp_path):
    winner = f"{ROLLOUT}.engine_kwargs.{engine}.{argument}"
    launch = [f"{ROLLOUT}.name={engine}", f"{ROLLOUT}.gpu_memory_utilization=0.4", f"{winner}=0.9"]
    launch += [f"{MICRO_BATCH}=2", "actor_rollout_ref.model.path=Qwen/Qwen2.5-3B-Instruct"]
    log = banner("algorithm.adv_estimator=grpo", *launch) + failure("wake_up")
    (tmp_path / "run.log").write_text(log)
    [case], _ = prepare_cases(tmp_path / "run.log")
    assert case.row.vllm_gpu_memory_utilization == 0.9
    assert f"Lower vllm_gpu_memory_utilization ({winner})" in advised(log)
    assert "utilization" not in advised(log.replace("=0.9", "=0.1"))


@pytest.mark.parametrize(
    "mangle",
    [
        lambda log: log,
        lambda log: re.sub(" +", " ", log),
        lambda log: log.replace("\x1b[36m(TaskRunner pid=3)\x1b[0m", "0:"),
    ],
    ids=["as printed", "without indentation", "with srun's labels"],
)
def test_predict_and_diagnose_read_the_same_printed_config(mangle, tmp_path):
    log = mangle(printed_config(1).replace("'a } in", "'a}, in"))
    (tmp_path / "run.log").write_text(log)
    actor = read_log(tmp_path / "run.log").config["actor_rollout_ref"]["actor"]
    assert (actor["ppo_micro_batch_size_per_gpu"], actor["optim"]["betas"]) == (1, [0.9, 0.99])
    assert "micro_batch" not in advised(log + failure("update_actor"))
    cut_off = log[: log.index("'critic'")]
    assert "micro_batch" not in advised(f"{cut_off}\n{failure('update_actor')}")


@pytest.mark.parametrize(
    ("line", "number"),
    [
        ("step:7 - actor/entropy:0.3", 7),
        ("{'loss': 0.1}", 0),
        ("step 7: {'train/loss': 0.1}", 7),
        ("✨ Global step 7: {'reward': 0.1}", 7),
    ],
)
def test_the_scanner_and_the_supervisor_know_the_same_step_lines(line, number, tmp_path):
    raw = f"(Worker pid=3) {line}\n".encode()
    activity, progress = Activity(), Progress(tmp_path, (0, 0), 0)
    activity.read(raw, re.sub(rb"\d", b"0", raw))
    time.sleep(0.06)  # lines that arrive with the error do not count
    progress.note_output(raw)
    assert (activity.steps_done, progress.printed_steps) == (number, 1)
    assert scan([f"{OOM}\n".encode(), raw, raw]).diagnosis(0).code == "survived"
