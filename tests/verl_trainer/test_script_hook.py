"""The hook in a project's own copy of verl: real configs, Hydra and loggers; a light trainer."""

import json
import shutil
import subprocess

import pytest
from support.script_hook import (
    REAL_JOB,
    imported_verl,
    run_entry,
    trial_orders,
    write_entry,
    write_light_copy,
)
from support.verl import NEWEST, OLD_VERSIONS, VERSIONS

from rlvram.results.run.script_record import applied_columns

pytestmark = pytest.mark.verl

A, VLLM = "actor_rollout_ref", "rollout.engine_kwargs.vllm"
# It starts nothing, and keeps the options that it got.
RAY = """
import json, os, sys, types
def is_initialized(): return False
def init(address=None, **options):
    json.dump({**options, "address": address, "inherited": dict(os.environ)}, open("ray.json", "w"))
def remote(**_): return lambda function: types.SimpleNamespace(remote=function)
def get(value): return value and "UNHOOKED" not in os.environ
_private = types.SimpleNamespace(worker=types.SimpleNamespace(init=init))
"""
OWN_TRAINER = "from verl.utils.tracking import Tracking; from omegaconf import OmegaConf"
WORKERS = "from verl.single_controller.ray.base import RayWorkerGroup"


def flat(config, prefix=""):
    for name, value in config.items():
        if isinstance(value, dict):
            yield from flat(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def project(folder, version="0.2", **entry):
    write_light_copy(folder, version)
    write_entry(folder, **entry)
    (folder / "ray.py").write_text(RAY)
    return folder


def assert_refused(found, cause):
    assert (found.code, found.trained, found.steps) == (2, False, {})
    assert cause in found.record.fault
    assert f"rlvram: configuration error: {found.record.fault}" in found.output
    assert "Traceback" not in found.output


@pytest.mark.parametrize("version", OLD_VERSIONS)
def test_settings_arrive_and_steps_are_recorded_in_a_copy_beside_the_script(tmp_path, version):
    orders = trial_orders(project(tmp_path, version), {"vllm_gpu_memory_utilization": 0.35})
    before = set(tmp_path.iterdir())
    found = run_entry(tmp_path, *REAL_JOB, orders=orders, FIRST_STEP=str(int(version != "0.1")))
    assert (found.code, found.record.fault, found.record.failed) == (0, "", False), found.output
    assert list(found.steps) == [1, 2, 3]
    assert found.steps[3].items() >= {"timing_s/step": 2, "perf/total_num_tokens": 500}.items()
    assert (found.stages, found.notes) == (["rollout", "actor_update"] * 3, [])
    off = {"resume_mode": "disable", "save_freq": -1, "default_hdfs_dir": None}
    off |= {"val_before_train": False, "default_local_dir": str(tmp_path / "run/work")}
    assert found.config["trainer"].items() >= off.items()
    assert found.config["data"]["seed"] == 7
    column = {"value": 0.35, "existed": True, "changed": True}
    assert applied_columns(found.evidence)[f"{A}.rollout.gpu_memory_utilization"] == column
    assert found.config[A]["rollout"]["gpu_memory_utilization"] == 0.35
    assert imported_verl(found.evidence) == {"path": str(tmp_path / "verl"), "version": version}
    made = {path.name for path in set(tmp_path.iterdir()) - before}
    assert made - {"__pycache__"} == {"trained"}


@pytest.mark.parametrize(
    ("version", "name", "overrides", "seeds"),
    [
        ("0.2", "ppo_megatron_trainer", [], {"actor.megatron", "ref.megatron", "rollout"}),
        ("0.5.0", "ppo_trainer", [], {"rollout"}),
        ("0.6.1", "ppo_trainer", [], set()),
        (
            VERSIONS[0],
            "ppo_megatron_trainer",
            [],
            {"actor.megatron", "ref.megatron", VLLM},
        ),
        (NEWEST, "ppo_trainer", ["model_engine=veomni"], {"actor.veomni", "ref.veomni", "rollout"}),
        ("0.7.0", "ppo_trainer", [], {"actor.fsdp_config", "ref.fsdp_config", VLLM}),
    ],
)
def test_the_seed_goes_only_where_the_release_and_engine_take_it(
    tmp_path, version, name, overrides, seeds
):
    found = run_entry(project(tmp_path, version, name=name), *REAL_JOB, *overrides)
    assert (found.code, found.record.fault) == (0, ""), found.output
    seeded = {key: value for key, value in flat(found.config[A]) if key.endswith(".seed")}
    assert seeded == {f"{section}.seed": 7 for section in seeds}


def test_dumps_profiles_and_a_forks_own_outputs_leave_the_users_folders(tmp_path):
    theirs = (
        *("trainer.rollout_data_dir=mine/a", "trainer.validation_data_dir=mine/b"),
        *("trainer.resume_from_path=mine/c", "trainer.del_local_ckpt_after_load=true"),
        *("trainer.profile_steps=[1]", "ray_init.timeline_json_file=mine/d"),
        *("+trainer.best_model_save_dir=mine/e", "+env.output_file=mine/f"),
        *("+env.ref_log_prob_path=input", f"+{A}.model.load_checkpoint_path=input"),
    )
    found = run_entry(project(tmp_path, "0.4.1"), *REAL_JOB, *theirs)
    assert found.code == 0, found.output
    config = dict(flat(found.config))
    assert [key for key, value in config.items() if str(value).startswith("mine")] == []
    assert not any(
        config[f"trainer.{key}"] for key in ("profile_steps", "del_local_ckpt_after_load")
    )
    assert list(config.values()).count("input") == 2
    assert (tmp_path / "run/scratch/outputs/trainer.best_model_save_dir").is_dir()


def test_hydra_writes_only_in_scratch_and_inputs_follow_no_output_there(tmp_path):
    mine = tmp_path / "mine"
    theirs = (
        *(f"hydra.run.dir={mine}", f"hydra.output_subdir={mine}/sub"),
        f"hydra.job_logging.handlers.file.filename={mine}/train.log",
        *("+trainer.output_dir=/exp", "+env.root=${trainer.output_dir}"),
        *(f"{A}.model.path=${{env.root}}/sft", "+trainer.best=${trainer.default_local_dir}/best"),
        "data.train_files=['${trainer.default_local_dir}/a','b']",
    )
    handler = f"{{class:logging.FileHandler,filename:{mine}/hydra.log}}"
    asked = [f"+hydra.hydra_logging.handlers.file={handler}", "data.val_files=${env.root}/v"]
    orders = trial_orders(project(tmp_path, "0.4.1"), verl_overrides=asked)
    mine.mkdir()
    found = run_entry(tmp_path, *REAL_JOB, *theirs, orders=orders)
    assert (found.code, found.record.fault, list(mine.iterdir())) == (0, "", []), found.output
    config = dict(flat(found.config))
    assert config[f"{A}.model.path"] == config["critic.model.tokenizer_path"] == "/exp/sft"
    assert (config["data.train_files"], config["data.val_files"]) == (
        ["checkpoints/a", "b"],
        "/exp/v",
    )
    assert config["trainer.best"] == str(tmp_path / "run/work/best")
    assert config["trainer.output_dir"].startswith(str(tmp_path / "run/scratch"))


@pytest.mark.parametrize(("version", "sign", "steps"), [("0.2", "+", 4), ("0.4.1", "++", 3)])
def test_a_key_that_the_script_adds_does_not_tell_the_release(tmp_path, version, sign, steps):
    added = f"{sign}trainer.max_actor_ckpt_to_keep=1"
    found = run_entry(project(tmp_path, version), *REAL_JOB, added)
    assert (found.config["trainer"]["total_training_steps"], list(found.steps)) == (
        steps,
        [1, 2, 3],
    )


def test_verl_0_1_gets_its_own_keys_though_the_script_adds_later_ones(tmp_path):
    orders = trial_orders(project(tmp_path, "0.1"), {"actor_micro_batch": 2})
    added = f"+{A}.actor.ppo_micro_batch_size_per_gpu=8", "+trainer.total_training_steps=9"
    config = run_entry(tmp_path, *REAL_JOB, *added, orders=orders, FIRST_STEP="0").config
    assert config[A]["actor"]["ppo_micro_batch_size"] == 2
    assert config["trainer"]["test_freq"] > 3


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("config.trainer.resume_mode = 'auto'; RayPPOTrainer(config).fit()", "resume_mode=auto"),
        (
            "config.trainer.resume_from_path = 'd'; RayPPOTrainer(config).fit()",
            "resume_from_path=d",
        ),
        ("config.data.seed = 1; import ray; ray.init(); open('trained', 'w')", "data.seed=1"),
        ("it = RayPPOTrainer(config); config.trainer.save_freq = 1; it.fit()", "save_freq=1"),
        (
            "config.trainer.default_local_dir = 'mine'; "
            "Tracking('p', 'e', config=OmegaConf.to_container(config)); open('trained', 'w')",
            "default_local_dir=mine",
        ),
    ],
)
def test_a_config_that_the_code_changes_is_refused_before_training(tmp_path, body, cause):
    assert_refused(run_entry(project(tmp_path, body=body, before=OWN_TRAINER), *REAL_JOB), cause)


@pytest.mark.parametrize(
    "start", ["RayPPOTrainer(config).fit()", "Tracking('p', 'e')", "RayWorkerGroup()"]
)
def test_a_config_that_does_not_come_from_hydra_main_is_refused(tmp_path, start):
    (project(tmp_path, "0.2") / "entry.py").write_text(
        f"from verl.trainer.ppo.ray_trainer import RayPPOTrainer\n{OWN_TRAINER}\n{WORKERS}\n"
        "config = OmegaConf.load('verl/trainer/config/ppo_trainer.yaml')\n"
        f"{start}\nopen('trained', 'w')"
    )
    assert_refused(run_entry(tmp_path), "did not come from hydra.main")


@pytest.mark.parametrize(
    ("old", "new", "missing"),
    [(A, "worker", A), ("default_local_dir", "save_checkpoint_path", "trainer.default_local_dir")],
)
def test_a_fork_with_other_keys_is_refused_before_its_entry_point_runs(tmp_path, old, new, missing):
    path = project(tmp_path, "0.2", body="open('trained', 'w')") / "verl/trainer/config"
    (path / "ppo_trainer.yaml").write_text(
        (path / "ppo_trainer.yaml").read_text().replace(old, new)
    )
    assert_refused(run_entry(tmp_path), f"has no {missing}, so")
    assert not (tmp_path / "outputs").exists()


def test_a_logger_that_cannot_be_guarded_is_refused(tmp_path):
    (project(tmp_path) / "verl/utils/tracking.py").write_text("Tracking = None")
    assert_refused(run_entry(tmp_path, *REAL_JOB), "verl.utils.tracking is not as in any release")


def test_a_python_in_which_the_hook_does_not_load_never_imports_verl(tmp_path):
    (project(tmp_path) / "rlvram_patches.py").write_text("too new for this Python")
    found = run_entry(tmp_path, *REAL_JOB)
    assert (found.code, found.trained) == (1, False)
    assert "configuration error: rlvram's hook does not load" in found.output


def test_a_recipes_own_trainer_reaches_no_tracker_and_stops_after_the_runs_steps(tmp_path):
    body = "log = Tracking('p', 'e', ['wandb']).log; "
    body += "[log({'timing_s/step': 1}, step) for step in range(1, 99)]"
    found = run_entry(project(tmp_path, "0.3.0.post1", body=body, before=OWN_TRAINER), *REAL_JOB)
    assert (found.code, found.record.failed, list(found.steps)) == (0, False, [1, 2, 3])
    assert "step:5" not in found.output


@pytest.mark.parametrize(
    ("path", "saves"), [("'mine/best'", 0), ("config.trainer.default_local_dir", 1)]
)
def test_workers_save_only_in_the_runs_folder(tmp_path, path, saves):
    body = f"RayWorkerGroup().execute_all_async('actor_save_checkpoint', [{path}], [None], [3])"
    found = run_entry(project(tmp_path, body=body, before=WORKERS), *REAL_JOB)
    assert (tmp_path / "saved").exists() == saves
    assert ("save a checkpoint in mine/best" in found.record.fault) != saves


def test_ray_is_private_and_installs_nothing_even_if_it_starts_before_hydra(tmp_path):
    runtime = {"py_executable": "uv run", "pip": ["x"], "env_vars": {"PYTHONPATH": "own", "A": "b"}}
    early = (
        f"import os, ray; os.environ['PYTHONPATH'] = 'own'; ray.init('auto', runtime_env={runtime})"
    )
    orders = trial_orders(project(tmp_path, before=early))
    found = run_entry(tmp_path, *REAL_JOB, orders=orders, RAY_ADDRESS="auto")
    assert (found.code, found.record.fault, list(found.steps)) == (0, "", [1, 2, 3]), found.output
    options = json.loads((tmp_path / "ray.json").read_text())
    search_path = f"{orders['lists']['PYTHONPATH'][0]}:own"
    assert (options["address"], options["include_dashboard"]) == ("local", False)
    assert options["runtime_env"] == {"env_vars": {"PYTHONPATH": search_path, "A": "b"}}
    inherited = options["inherited"]
    assert (inherited["PYTHONPATH"], inherited.get("RAY_ADDRESS")) == (search_path, None)
    assert inherited["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] == "0"


def test_workers_without_the_hook_are_refused(tmp_path):
    project(tmp_path, body="import ray; ray.init(); RayPPOTrainer(config).fit()")
    assert_refused(run_entry(tmp_path, *REAL_JOB, UNHOOKED="1"), "workers start without")


def test_a_program_that_only_imports_verl_runs_as_it_is(tmp_path):
    project(tmp_path, body="print(config.size)", name="prepare", before="import ray; ray.init()")
    (tmp_path / "verl/trainer/config/prepare.yaml").write_text("size: 3")
    found = run_entry(tmp_path, "size=5")
    assert (found.code, found.output) == (0, "5\n")
    assert not (found.evidence / "settings.jsonl").exists()


@pytest.mark.parametrize("before", ["", "import ray; ray.init()", f"{WORKERS}; RayWorkerGroup()"])
def test_nothing_starts_in_a_walkthrough(tmp_path, before):
    lists = trial_orders(project(tmp_path, before=before))["lists"]
    orders = {"walkthrough": True, "variables": {}, "lists": lists, "unset": [], "rivals": []}
    found = run_entry(tmp_path, orders=orders | {"record": str(tmp_path / "record")})
    assert (found.code, found.trained, (tmp_path / "ray.json").exists()) == (2, False, False)
    assert "An allowed command starts verl or Ray" in found.output


@pytest.mark.slow
def test_the_hook_runs_on_python_3_9(tmp_path):
    python = shutil.which("python3.9")
    if not python or subprocess.call([python, "-c", "import codetiming, hydra"]):
        pytest.skip("needs a python3.9 that has hydra-core and codetiming")
    project(tmp_path, body="import ray; ray.init(); RayPPOTrainer(config).fit()")
    found = run_entry(tmp_path, *REAL_JOB, command=[python])
    assert (found.code, found.record.fault, list(found.steps)) == (0, "", [1, 2, 3]), found.output
