"""A user's own launch is read as verl reads it, from arguments, a log or Hydra's folder."""

import gzip
import pprint

import pytest
from support.verl import NEWEST, VERSIONS, compose_config

from rlvram.estimate.past_runs import read_log
from rlvram.estimate.predict import prepare_cases
from rlvram.frameworks.verl.releases import uses_legacy_trainer
from rlvram.protocols.errors import InputError
from rlvram.shell.unknown import unknown

A = "actor_rollout_ref"
MODEL, SMALLER = "Qwen/Qwen2.5-7B-Instruct", "Qwen/Qwen2.5-3B-Instruct"
GRPO = [
    "algorithm.adv_estimator=grpo",
    f"{A}.model.path={MODEL}",
    f"{A}.rollout.name=vllm",
    f"{A}.actor.ppo_micro_batch_size_per_gpu=4",
    f"{A}.rollout.log_prob_micro_batch_size_per_gpu=16",
]
PPO = [*GRPO[1:], f"critic.model.path={SMALLER}", "critic.ppo_micro_batch_size_per_gpu=2"]
DEFERS = f"{A}.actor.fsdp_config.use_no_sync_for_gradient_accumulation"
NOT_KNOWN = unknown("depends on a command")
STEPS = [
    "step:1 - response_length/mean:210.5 - prompt_length/mean:98.0 - prompt_length/max:180.0",
    "step:2 - response_length/mean:np.float64(260.25) - prompt_length/mean:np.float64(96.0)",
]


def case_of(*overrides, source=None, **options):
    [case], _ = prepare_cases(source, overrides=overrides, **{"accelerator": "H100", **options})
    return case


def test_what_a_launch_leaves_out_is_verls_default():
    case = case_of(*GRPO)
    row = case.row
    assert (row.adaptation, row.gpu_count, row.rollout_tp_size) == ("full", 8, 2)
    assert (row.use_kl_loss, row.train_batch_size, case.stack.mini_batch_size) == (False, 1024, 256)
    assert (case.stack.critic, case.stack.defer_gradient_reduction) == (None, False)


def test_a_critic_and_a_reward_model_have_their_own_sizes():
    reward = ["reward.reward_model.enable=True", "reward.reward_model.model_path=/gone/judge"]
    case = case_of(*PPO, *reward, "critic.fsdp.optimizer_offload=True")
    assert (case.row.algorithm, case.critic_model.model_id) == ("ppo", SMALLER)
    assert case.stack.critic.optimizer_offload
    assert case.reward_model is None
    assert "a reward model of unknown size" in case.stack.differences


def test_older_keys_count_the_sequences_of_all_nodes():
    sizes = [f"{A}.actor.ppo_micro_batch_size=64", f"{A}.rollout.log_prob_micro_batch_size=128"]
    case = case_of(*GRPO[:3], *sizes, "trainer.nnodes=2")
    assert (case.row.gpu_count, case.stack.nodes) == (16, 2)
    assert (case.row.actor_micro_batch, case.row.rollout_logprob_micro_batch) == (4, 8)
    assert (case.row.verl_trainer, case.release.has_engine_workers) == ("legacy", False)


@pytest.mark.parametrize("value", [True, False])
def test_deferred_reduction_is_read(value):
    assert case_of(*GRPO, f"{DEFERS}={value}").stack.defer_gradient_reduction is value


@pytest.mark.parametrize(("value", "scales"), [("1.0", False), ("0.7", True), (NOT_KNOWN, True)])
def test_a_temperature_other_than_1_scales_the_logits(value, scales):
    assert case_of(*GRPO, f"{A}.rollout.temperature={value}").stack.scales_logits is scales


def test_an_unknown_value_blocks_only_where_it_bears_on_memory():
    harmless = [f"trainer.experiment_name={NOT_KNOWN}", f"{A}.model.path={NOT_KNOWN}"]
    harmless += [f"{A}.actor.ppo_max_token_len_per_gpu={NOT_KNOWN}", f"critic.optim.lr={NOT_KNOWN}"]
    assert case_of(*GRPO, *harmless, model=MODEL) == case_of(*GRPO)
    with pytest.raises(InputError, match=rf"depends on a command.*add {A}.rollout.n=VALUE"):
        case_of(*GRPO, f"{A}.rollout.n={NOT_KNOWN}")


@pytest.mark.parametrize(
    "override", [f"{A}.actor.strategy=megatron", "--config-name=ppo_megatron_trainer.yaml"]
)
def test_megatron_is_refused(override):
    with pytest.raises(InputError, match="Megatron"):
        case_of(*GRPO, override)


def test_sglang_gets_a_wider_bound(cli):
    [vllm], [sglang] = cli("predict", *GRPO), cli("predict", *GRPO, f"{A}.rollout.name=sglang")
    assert "SGLang" in sglang["outside"]
    assert sglang["upper_mib"] - sglang["lower_mib"] > vllm["upper_mib"] - vllm["lower_mib"]


def test_a_scripts_own_config_is_read_or_named(tmp_path):
    script = tmp_path / "run.sh"
    launch = "python3 -m verl.trainer.main_ppo --config-path=conf --config-name=mine"
    script.write_text(" ".join([launch, *GRPO, "data.max_prompt_length=300"]))
    assert "a config that was not read" in case_of(source=script).stack.differences
    (tmp_path / "conf").mkdir()
    own = "defaults: [ppo_trainer, _self_]\ndata: {max_prompt_length: 9, max_response_length: 700}"
    (tmp_path / "conf/mine.yaml").write_text(own)
    case = case_of(source=script)
    assert (case.row.max_prompt_length, case.row.max_response_length) == (300, 700)
    assert "a config that was not read" not in case.stack.differences


def log_of(config):
    """As Ray forwards it, with another process's lines in between."""
    from omegaconf import OmegaConf

    printed = pprint.pformat(OmegaConf.to_container(config, resolve=True)).splitlines()
    lines = [f"\x1b[36m(TaskRunner pid=71)\x1b[0m {line}" for line in [*printed, *STEPS]]
    lines.insert(40, "\x1b[36m(WorkerDict pid=72)\x1b[0m    'n': 99}},")
    lines.insert(90, "\x1b[36m(TaskRunner pid=71)\x1b[0m   warnings.warn(")
    return "\n".join(["Started a local Ray instance.", *lines, ""])


@pytest.mark.verl
@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("arguments", [GRPO, PPO], ids=["grpo", "ppo"])
def test_a_log_and_hydras_folder_give_what_the_arguments_give(tmp_path, version, arguments):
    from omegaconf import OmegaConf

    config = compose_config(version, arguments)
    (tmp_path / ".hydra").mkdir()
    OmegaConf.save(config, tmp_path / ".hydra/config.yaml")
    (tmp_path / "slurm-5.out").write_text(log_of(config))
    for changes in ((), (f"{A}.actor.use_dynamic_bsz=True", "data.max_response_length=900")):
        wanted = case_of(*arguments, *changes, verl_version=version)
        for source in (tmp_path, tmp_path / "slurm-5.out"):
            case = case_of(*changes, source=source)
            aside = {name for name in vars(case.row) if name.endswith("_tokens")}
            aside |= {"verl_version", "verl_trainer"}
            assert case.row.model_dump(exclude=aside) == wanted.row.model_dump(exclude=aside)
            assert uses_legacy_trainer(case.row) == (version != NEWEST)
            assert (case.stack.critic, case.critic_model) == (
                wanted.stack.critic,
                wanted.critic_model,
            )
            assert case.release == wanted.release
            assert not any("=" in each for each in case.stack.differences)


@pytest.mark.verl
def test_a_log_gives_its_real_lengths_however_it_was_saved(tmp_path):
    text, log = log_of(compose_config(NEWEST, GRPO)), tmp_path / "train"
    plain = text.encode()
    for content in (plain, gzip.compress(plain), text.replace("\n", "\r\n").encode("utf-16")):
        log.write_bytes(content)
        row = case_of(source=log).row
        assert (row.mean_prompt_tokens, row.longest_prompt_tokens) == (98, 180)
        assert row.mean_response_tokens == 260.2
    assert case_of(source=log, mean_response_tokens=400).row.mean_response_tokens == 400
    assert case_of("data.max_response_length=4096", source=log).row.mean_response_tokens is None
    log.write_bytes(plain[: len(plain) // 2])
    with pytest.raises(InputError, match="only in part"):
        case_of(source=log)


@pytest.mark.parametrize(
    "line",
    [
        f"Error executing job with overrides: {GRPO}",
        f"+ python3 -m verl.trainer.main_ppo {' '.join(GRPO)} 'trainer.logger=[console]'",
    ],
)
def test_a_log_without_the_config_gives_its_command(tmp_path, line):
    (tmp_path / "run.log").write_text(f"starting\n{line}\n")
    logged, given = case_of(source=tmp_path / "run.log"), case_of(*GRPO)
    assert (logged.row, logged.stack.memory_key) == (given.row, given.stack.memory_key)


def test_the_steps_and_runs_at_the_end_of_a_long_log_count(tmp_path, monkeypatch):
    monkeypatch.setattr("rlvram.estimate.past_runs.MAX_BYTES_BEFORE_VERL", 1000)
    log, chatter = tmp_path / "run.log", f"{'sample ' * 100}\n" * 15_000
    first, last = (f"step:{n} - response_length/mean:{100 * n}\n" for n in (1, 3))
    log.write_text(f"+ python3 -m verl.trainer.main_ppo {' '.join(GRPO)}\n{first}{chatter}{last}")
    assert case_of(source=log).row.mean_response_tokens == 300
    with log.open("a") as file:
        file.write(f"{chatter}{{'actor_rollout_ref': {{'actor': {{}}}}}}\n{first}")
    later = read_log(log)
    assert later.tokens == {"mean_response_tokens": 100}


def test_what_holds_no_settings_is_refused(tmp_path):
    (tmp_path / "run.log").write_text("nothing of note\n")
    for source, said in ((tmp_path, "no .hydra/config.yaml"), (tmp_path / "run.log", "shows no")):
        with pytest.raises(InputError, match=said):
            case_of(source=source)
