"""verl's command line, as real Hydra and real verl read it."""

import csv
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.verl import NEWEST, VERSIONS, compose_config, make_run, make_trainer, search_path

from rlvram.frameworks.verl.overrides import spell
from rlvram.launch.environment import PAYLOAD, ask_payload, process_environment
from rlvram.protocols.errors import InputError
from rlvram.protocols.planning.load import SHIPPED

pytest.importorskip("hydra")
omegaconf = pytest.importorskip("omegaconf")

TARGETS = SHIPPED / "targets.csv"
A = "actor_rollout_ref"
# Written out apart from the product's own table. No two numbers are alike, so a swap shows.
COLUMNS = [
    ("gpu_count", 4, ["trainer.n_gpus_per_node"]),
    ("rollout_tp_size", 2, [f"{A}.rollout.tensor_model_parallel_size"]),
    ("actor_micro_batch", 6, [f"{A}.actor.ppo_micro_batch_size_per_gpu"]),
    ("rollout_logprob_micro_batch", 9, [f"{A}.rollout.log_prob_micro_batch_size_per_gpu"]),
    ("ref_logprob_micro_batch", 12, [f"{A}.ref.log_prob_micro_batch_size_per_gpu"]),
    ("vllm_gpu_memory_utilization", 0.45, [f"{A}.rollout.gpu_memory_utilization"]),
    ("parameter_offload", True, [f"{A}.actor.fsdp_config.param_offload"]),
    ("optimizer_offload", False, [f"{A}.actor.fsdp_config.optimizer_offload"]),
    ("free_cache_engine", False, [f"{A}.rollout.free_cache_engine"]),
    ("max_prompt_length", 300, ["data.max_prompt_length"]),
    ("max_response_length", 400, ["data.max_response_length"]),
    ("max_model_len", 800, [f"{A}.rollout.max_model_len"]),
    ("max_num_seqs", 50, [f"{A}.rollout.max_num_seqs"]),
    ("rollout_n", 3, [f"{A}.rollout.n"]),
    ("train_batch_size", 48, ["data.train_batch_size", f"{A}.actor.ppo_mini_batch_size"]),
    ("train_max_samples", 96, ["data.train_max_samples"]),
    ("val_max_samples", 17, ["data.val_max_samples"]),
    ("total_training_steps", 11, ["trainer.total_training_steps"]),
    ("save_freq", 5, ["trainer.save_freq"]),
    ("test_freq", 10, ["trainer.test_freq"]),
    ("val_before_train", False, ["trainer.val_before_train"]),
    ("resume_mode", "disable", ["trainer.resume_mode"]),
    ("max_actor_ckpt_to_keep", 13, ["trainer.max_actor_ckpt_to_keep"]),
    ("lora_rank", 16, [f"{A}.model.lora_rank"]),
    ("lora_alpha", 24, [f"{A}.model.lora_alpha"]),
]


def compose(trainer, run):
    argv = trainer.invocation(run).argv
    assert argv[1:3] == ["-m", "verl.trainer.main_ppo"]
    return compose_config(run.versions["verl"], argv[3:])


def at(config, key):
    return omegaconf.OmegaConf.select(config, key)


@pytest.mark.verl
@pytest.mark.parametrize("version", VERSIONS)
def test_each_column_arrives_at_its_key(tmp_path, version):
    trainer = make_trainer(tmp_path, [{column: value for column, value, _ in COLUMNS}])
    config = compose(trainer, make_run(trainer, tmp_path, version=version))
    expected = {key: value for _, value, keys in COLUMNS for key in keys}
    seeds = ["actor.data_loader_seed", "actor.fsdp_config.seed", "ref.fsdp_config.seed"]
    seeds.append("rollout.seed" if version == NEWEST else "rollout.engine_kwargs.vllm.seed")
    expected |= dict.fromkeys(["data.seed", *(f"{A}.{key}" for key in seeds)], 161)
    expected |= {f"{A}.actor.optim.lr": 3e-6, f"{A}.model.target_modules": "all-linear"}
    assert {key: at(config, key) for key in expected} == expected


@pytest.mark.verl
def test_verl_composes_and_validates_the_twelve_targets(tmp_path):
    site = {"environment": {"PYTHONPATH": search_path(tmp_path, NEWEST, ())}}
    trainer = make_trainer(tmp_path, site=site, configurations=str(TARGETS))
    with TARGETS.open() as file:
        names = [row["configuration_id"] for row in csv.DictReader(file)]
    runs = [make_run(trainer, tmp_path, name) for name in names]
    commands = [trainer.invocation(run).argv[3:] for run in runs]
    commands.append([*commands[0], "data.train_batch_size=1"])  # so validation is seen to run
    questions = tmp_path / "questions.json"
    questions.write_text(json.dumps([("validate", command) for command in commands]))
    runs[0].scratch.mkdir()
    checker = trainer.python_invocation(runs[0], [str(PAYLOAD / "rlvram_verl/check.py")])
    *targets, spoilt = ask_payload(trainer.site, checker, str(questions))
    assert targets == [{"value": None}] * 12
    assert "train_batch_size" in spoilt["error"]


@pytest.mark.verl
def test_paths_stay_text_and_ray_stays_in_its_allocation(tmp_path):
    folder = tmp_path / 'it\'s "100%", a=b (é) \\'
    rows = [{"workload_id": "code_heavy_tail"}]
    trainer = make_trainer(folder, rows, model_revision="a09a", cpus_per_task=64)
    run = make_run(trainer, folder)
    config = compose(trainer, run)
    assert trainer.plan_problems() == []
    assert config.data.train_files == f"{folder}/root/data/codecontests/heavy_tail/train.parquet"
    snapshot = f"{folder}/hub/models--Qwen--Qwen2.5-7B-Instruct/snapshots/a09a"
    assert at(config, f"{A}.model.path") == snapshot
    assert config.trainer.default_local_dir == str(run.work)
    assert config.reward.custom_reward_function.name == "score_code"
    ray = config.ray_kwargs.ray_init
    assert (ray.address, ray.num_cpus, ray.include_dashboard) == ("local", 64, False)
    assert ray._temp_dir == str(run.scratch)
    assert f"{run.evidence}/metrics.jsonl" == ray.runtime_env.env_vars.VERL_FILE_LOGGER_PATH
    assert all(isinstance(value, str) for value in ray.runtime_env.env_vars.values())


@pytest.mark.verl
def test_a_protocols_overrides_replace_the_published_settings(tmp_path):
    extra = [f"{A}.actor.optim.lr=1e-5", "+ray_kwargs.ray_init.object_store_memory=99000000"]
    trainer = make_trainer(tmp_path, verl_overrides=[*extra, "trainer.logger=[file]"])
    config = compose(trainer, make_run(trainer, tmp_path))
    assert trainer.plan_problems() == []
    assert at(config, f"{A}.actor.optim.lr") == 1e-5
    assert config.ray_kwargs.ray_init.object_store_memory == 99_000_000
    assert config.ray_kwargs.ray_init.num_cpus > 3 * 4 + 9  # or verl would wait for ever


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.text("ae1./-_ '\"\\,%=:[]{}()$#*~+é\t") | st.sampled_from(["null", "True", "1e3", "INF"]))
def test_any_text_comes_back_from_hydras_parser(text):
    from hydra.core.override_parser.overrides_parser import OverridesParser

    if "${" in text:
        with pytest.raises(InputError):
            spell(text)
    else:
        assert OverridesParser.create().parse_override(f"key={spell(text)}").value() == text


@pytest.mark.parametrize(
    ("override", "said"),
    [
        (f"++{A}.rollout.n=8", "column rollout_n"),
        (f"+{A}.rollout.engine_kwargs.vllm.max_num_seqs=8", "column max_num_seqs"),
        ("data={train_batch_size:8}", "one by one"),
        ("data.seed=1", "evaluation_seeds"),
        ("trainer.logger=[console,wandb]", "file logger"),
        ("~trainer.logger", "file logger"),
        ("trainer.val_only=True", "skip the work"),
        ("+ray_kwargs.ray_init.address=auto", "beyond its own"),
        ("--multirun", "not a Hydra override"),
        ("data.shuffle", "not a Hydra override"),
    ],
)
def test_overrides_that_would_spoil_a_result_are_refused(tmp_path, override, said):
    (problem,) = make_trainer(tmp_path, verl_overrides=[override]).plan_problems()
    assert said in str(problem)
    assert "verl_overrides[0]" in problem.place


@pytest.mark.parametrize(
    ("site", "said"),
    [
        ({"data_root": "/data/run[1]"}, "data loader"),
        ({"model_cache": "/cache/${x}"}, "Hydra"),
        ({"scratch_root": "/" + "long" * 10}, "Ray's sockets"),
        ({"environment": {"VERL_FILE_LOGGER_PATH": "x"}}, "evidence"),
    ],
)
def test_sites_that_verl_cannot_use_are_refused_up_front(tmp_path, site, said):
    assert said in str(make_trainer(tmp_path, site=site).plan_problems()[0])


def test_a_login_shells_variables_do_not_reach_verl(tmp_path, monkeypatch):
    inherited = ("RAY_ADDRESS", "ROCR_VISIBLE_DEVICES", "MASTER_PORT", "PYTORCH_CUDA_ALLOC_CONF")
    for name in inherited:
        monkeypatch.setenv(name, "inherited")
    trainer = make_trainer(tmp_path, site={"environment": {"HF_HUB_OFFLINE": "0"}})
    invocation = trainer.invocation(make_run(trainer, tmp_path, CUDA_VISIBLE_DEVICES="1,3"))
    environment = process_environment(trainer.site, invocation)
    assert not set(inherited) & set(environment)
    expected = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "CUDA_VISIBLE_DEVICES": "1,3",
        "HF_HUB_OFFLINE": "0",
    }
    assert expected.items() <= environment.items()


def test_missing_data_and_model_are_named(tmp_path):
    places = [problem.place for problem in make_trainer(tmp_path).missing_inputs()]
    assert places == [
        f"{tmp_path}/root/data/gsm8k/train.parquet",
        f"{tmp_path}/root/data/gsm8k/test.parquet",
        "model Qwen/Qwen2.5-7B-Instruct",
    ]
