"""A script's verl, model, data and configs are looked for before the queue, or before the claim."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.campaigns import rlvram, rlvram_json
from support.scripts import write_script, write_script_protocol
from support.verl import verl_folder

from rlvram.frameworks.verl.scripts.held_settings import settings_fingerprint
from rlvram.launch.environment import PAYLOAD, answer_in
from rlvram.launch.trainer import trainer_for
from rlvram.protocols.planning.load import load_plan
from rlvram.slurm.site import Site

MODEL = "actor_rollout_ref.model.path"
MEGATRON = "actor_rollout_ref.actor.megatron"
DIST = f"{MEGATRON}.use_dist_checkpointing=True {MEGATRON}.dist_checkpointing_path="
BARE = f"{MODEL}=models/bare"


@pytest.fixture
def project(tmp_path):
    """With a copy of verl that cannot be imported, so nothing may try."""
    for name in ("verl/__init__.py", "verl/trainer/main_ppo.py", "models/small/config.json"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("raise SystemExit('imported')")
    (tmp_path / "sums.parquet").touch()
    (tmp_path / "models/small/model.safetensors").touch()
    return tmp_path


def inspect(folder, *arguments, version=None, entry=("-m", "verl.trainer.main_ppo"), **variables):
    variables |= {"PYTHONPATH": str(verl_folder(version)) if version else ""}
    done = subprocess.run(
        [sys.executable, PAYLOAD / "rlvram_verl/inputs.py", *entry, *arguments],
        cwd=folder,
        env=os.environ | {"HF_HUB_OFFLINE": "0", "HF_HOME": str(folder / "hub")} | variables,
        capture_output=True,
        text=True,
        check=True,
    )
    return answer_in(done.stdout)


def lacking(answer):
    return {each["name"]: each["given"] for each in answer["missing"]}


def look(folder, before="", in_allocation=False, site=(), keys=(), **values):
    write_script(folder, before, **{"MODEL": "models/small"} | values)
    plan = load_plan(write_script_protocol(folder, **dict(keys)))
    site = Site(python=sys.executable, **dict(site))
    return trainer_for(plan, site).look_at_inputs(in_allocation)


@pytest.mark.verl
@pytest.mark.parametrize("version", ["0.2", "0.9.1"])
def test_verls_real_config_names_what_is_missing(tmp_path, version):
    (tmp_path / "own.yaml").write_text(
        "hydra: {searchpath: [pkg://verl.trainer.config]}\ndefaults: [ppo_trainer, _self_]\n"
        "data: {train_files: [a.parquet, 'hdfs://b'], val_files: '${data.train_files}'}\n"
        "algorithm: {adv_estimator: gae}\ncritic: {model: {path: /no/critic}}"
    )
    options = f"--config-path={tmp_path}", "--config-name=own", f"{MODEL}=/no/actor"
    answer = inspect(tmp_path, *options, version=version)
    assert lacking(answer) == {
        MODEL: "/no/actor",
        "critic.model.path": "/no/critic",
        "data.train_files": f"{tmp_path}/a.parquet",
        "data.val_files": f"{tmp_path}/a.parquet",
    }
    assert answer["found"]["verl"]["paths"] == [str(verl_folder(version) / "verl")]
    assert answer["version"] == version
    assert f"the config {tmp_path}/own.yaml" in answer["found"]
    assert lacking(inspect(tmp_path, "--config-name=absent", version=version))["config"] == "absent"


@pytest.mark.verl
def test_a_projects_own_verl_comes_before_pythonpath(project):
    assert inspect(project, version="0.9.1")["found"]["verl"]["paths"] == [f"{project}/verl"]


@pytest.mark.parametrize(
    ("argument", "name"),
    [
        (f"{MODEL}=models/large", MODEL),
        (f"{MODEL}=models", MODEL),
        (f"{MODEL}=", MODEL),
        (f"{MODEL}=checkpoints/sft", MODEL),
        ("reward.custom_reward_function.path=score.py", "reward.custom_reward_function.path"),
        ("data.val_files=['sums.parquet','more.parquet']", "data.val_files"),
        ("reward_model.model.path=/no/judge", None),
        ("reward_model.enable=True reward_model.model.path=/no/judge", "reward_model.model.path"),
        (f"{MODEL}=Qwen/Qwen2.5-3B", None),
        ("data.train_files=", "data.train_files"),
        ("data.val_files=[]", "data.val_files"),
        (f"{BARE} actor_rollout_ref.rollout.load_format=dummy", MODEL),
        (f"{BARE} {DIST}models/small", None),
        (f"{BARE} {DIST}dist", f"{MEGATRON}.dist_checkpointing_path"),
        (f"{MEGATRON}.dist_checkpointing_path=dist critic.model.tokenizer_path=/no", None),
        ("actor_rollout_ref.model.hf_config_path=/no", "actor_rollout_ref.model.hf_config_path"),
    ],
)
def test_what_counts_as_missing(project, argument, name):
    shutil.copytree(project / "models/small", project / "models/bare")
    (project / "models/bare/model.safetensors").unlink()
    assert list(lacking(inspect(project, *argument.split()))) == ([name] if name else [])


@pytest.mark.verl
def test_a_reference_model_is_required_only_by_a_release_that_loads_it(project):
    key = "actor_rollout_ref.ref.model.path"
    words = f"{key}=/no/ref", "actor_rollout_ref.actor.use_kl_loss=True"
    for version, expected in {"0.6.1": [key], "0.9.1": []}.items():
        workers = project / "verl/workers"
        workers.unlink(missing_ok=True)
        workers.symlink_to(verl_folder(version) / "verl/workers")
        assert list(lacking(inspect(project, *words))) == expected


def test_other_paths_are_held_unless_they_are_outputs_or_their_role_is_off(project):
    keys = "actor_rollout_ref.ref.model.path", "a.tool_config_path", "a.log_path", "critic.b_path"
    for key in keys:
        (project / key).touch()
    found = inspect(project, "algorithm.use_kl_in_reward=true", *(f"{x}={x}" for x in keys))[
        "found"
    ]
    assert [key for key in keys if key in found] == list(keys[:2])


def write_entry(project, before, config_path):
    (project / "conf").mkdir(exist_ok=True)
    (project / "conf/own.yaml").write_text("actor_rollout_ref: {model: {path: /no/model}}")
    (project / "train.py").write_text(
        f"import hydra, os\n{before}\n"
        f"@hydra.main(config_path={config_path}, config_name='own')\ndef main(config): pass"
    )


@pytest.mark.verl
@pytest.mark.parametrize(
    ("before", "config_path", "entry"),
    [
        ("from pathlib import Path", "str(Path(__file__).parent / 'conf')", "train.py"),
        ("HERE = os.path.dirname(__file__)", "f'{HERE}/conf'", "thin.py"),
    ],
)
def test_a_config_path_that_is_worked_out_is_found(project, before, config_path, entry):
    write_entry(project, before, config_path)
    (project / "thin.py").write_text("from train import main\nmain()")
    answer = inspect(project, entry=[entry])
    assert lacking(answer) == {MODEL: "/no/model"}
    assert f"the config {project}/conf/own.yaml" in answer["found"]


@pytest.mark.verl
def test_an_override_is_rejected_only_where_the_launch_would_reject_it(project):
    write_entry(project, "", "'conf'")
    for word in ("actor.no_such_key=1", "a=[1"):
        [missing] = inspect(project, word, entry=["train.py"])["missing"]
        assert word.partition("=")[0] in missing["fault"]
    write_entry(project, "import sys; sys.argv.pop()", "'conf'")
    answer = inspect(project, "actor.no_such_key=1", entry=["train.py"])
    assert (answer["missing"], answer["has_unseen_config"]) == ([], True)


@pytest.mark.verl
def test_a_protocol_may_add_a_key_that_the_script_adds_too(project):
    write_entry(project, "", "'../../conf'")
    (project / "train.py").rename(project / "verl/trainer/main_ppo.py")
    words = ["python3", "-m", "verl.trainer.main_ppo", "+a=1"]
    keys = {"script": words, "verl_overrides": ["+a=2"]}
    assert [problem.place for problem in look(project, keys=keys).problems] == [f"script, {MODEL}"]


def test_no_code_of_the_entry_point_runs_to_find_its_config(project):
    write_entry(project, "", "os.mkdir('made')")
    assert inspect(project, entry=["train.py"])["has_unseen_config"]
    assert not (project / "made").exists()


def test_the_entry_points_package_and_imports_are_held(project):
    files = "proj/main.py", "proj/trainer/loop.py", "tools/deep/cut.py", "proj/run-1/saved.py"
    for name in map(Path, files):
        (project / name.parent).mkdir(parents=True, exist_ok=True)
        (project / name).write_text("import tools")
    changes, before = [], inspect(project, entry=("-m", "proj.main"))["found"]
    for name in files[1:]:
        (project / name).write_text("# edited")
        now = inspect(project, entry=("-m", "proj.main"))["found"]
        changes.append([key for key in now if now[key] != before[key]])
        before = now
    assert changes == [["the entry point"], ["the module tools"], []]


@pytest.mark.parametrize(
    ("key", "one", "other", "is_held"),
    [
        ("data.max_response_length", 4, 32768, True),
        ("actor_rollout_ref.actor.ppo_max_token_len_per_gpu", 16384, 32768, True),
        ("actor_rollout_ref.rollout.max_num_batched_tokens", 16384, 32768, True),
        ("actor_rollout_ref.rollout.name", "vllm", "sglang", True),
        ("actor_rollout_ref.rollout.dtype", "float16", "bfloat16", True),
        ("data.train_files", "hdfs://a/short", "hdfs://a/long", True),
        ("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:1024", "max_split_size_mb:2048", True),
        ("trainer.experiment_name", "a", "b", False),
        ("trainer.remark", "Mon Jan 4 10:00:00", "run_2027-01-05", False),
        ("reward.kwargs.judge", "http://a:80/v1", "10.0.0.7", False),
        ("reward.kwargs.api_key", "", "sk-" + "a1" * 20, False),
        ("data.seed", 5, 31007, False),
        ("rollout.master_port", 20001, 20002, False),
        ("ray_kwargs.ray_init.num_cpus", 8, 128, False),
    ],
)
def test_which_settings_are_held(key, one, other, is_held):
    assert (settings_fingerprint({key: one}) != settings_fingerprint({key: other})) == is_held


def test_the_command_that_would_convert_a_checkpoint_is_named(project):
    before = "python3 conv.py --output_path $PWD/dist"
    [problem] = look(project, before, more=f"{DIST}$PWD/dist").problems
    assert "--allow 'python3 conv.py'" in problem.fix


def test_a_hub_model_is_missing_only_offline_and_uncached(project):
    assert lacking(inspect(project, f"{MODEL}=a/b", HF_HUB_OFFLINE="1")) == {MODEL: "a/b"}
    (project / "hub/hub/models--a--b/refs").mkdir(parents=True)
    (project / "hub/hub/models--a--b/refs/main").write_text("abc")
    assert MODEL in inspect(project, f"{MODEL}=a/b", HF_HUB_OFFLINE="1")["found"]


def test_a_missing_entry_point_is_named(project):
    assert lacking(inspect(project, entry=("-m", "recipe.x"))) == {"the entry point": "recipe.x"}


def test_fit_and_doctor_refuse_what_a_dry_run_only_warns_of(tmp_path):
    write_script(tmp_path, MODEL="/no/model")
    (tmp_path / "site.json").write_text(json.dumps({"python": sys.executable}))
    options = "run.sh", "--site", "site.json", "--executor", "slurm"
    warnings = rlvram("fit", *options, "--dry-run", cwd=tmp_path).stderr
    assert all(words in warnings for words in ("verl was not", "/no/model", "sums.parquet"))
    expected = {"script, verl", f"script, {MODEL}", "script, data.train_files"}
    refused = rlvram_json("fit", *options, cwd=tmp_path, exit_code=2)
    assert expected <= {problem["place"] for problem in refused["problems"]}
    assert not list(tmp_path.glob("fit-*"))
    options = write_script_protocol(tmp_path), "--site", "site.json", "--executor", "local"
    report = rlvram_json("doctor", *options, cwd=tmp_path, exit_code=1)
    assert expected <= {problem["place"] for problem in report["problems"]}


def test_it_sees_what_only_running_the_script_shows(project):
    (project / "models/small").rename(project / "models/step_9")
    inputs = look(project, "MODEL=$(ls -d models/step_* | tail -1)")
    assert (inputs.problems, inputs.found[MODEL]["paths"]) == ([], [f"{project}/models/step_9"])


def test_an_allowed_command_runs_only_in_the_allocation(project):
    (project / "sums.parquet").rename(project / "raw")
    (project / "prepare.py").write_text("import shutil; shutil.copy('raw', 'sums.parquet')")
    before, keys = "python3 prepare.py", {"script_allow": ["python3 prepare.py"]}
    assert "--allow 'python3 prepare.py'" in look(project, before).problems[0].fix
    inputs = look(project, before, keys=keys)
    assert (inputs.problems, (project / "sums.parquet").exists()) == ([], False)
    assert "checked in the allocation" in inputs.notes[0]
    inputs = look(project, before, in_allocation=True, keys=keys)
    assert (inputs.problems, "data.train_files" in inputs.found) == ([], True)


def test_a_nodes_own_disk_is_judged_only_there(project):
    assert look(project, DATA="/raid/no.parquet").problems == []
    problems = look(project, DATA="/raid/no.parquet", in_allocation=True).problems
    assert {problem.cause for problem in problems} == {"/raid/no.parquet does not exist."}


@pytest.mark.nvml
def test_what_set_up_lines_may_bring_is_checked_before_the_claim(project, nvml):
    shutil.rmtree(project / "models/small")
    write_script(project, MODEL="models/small")
    (project / "site.json").write_text(json.dumps({"python": sys.executable, "setup": ["true"]}))
    options = write_script_protocol(project), "--site", "site.json", "--out", "out"
    audit = rlvram_json("run", *options, cwd=project, exit_code=1)
    [slot] = audit["slots"]
    assert (slot["reason"], "models/small" in slot["detail"]) == ("stopped", True)
    assert not (project / "out/claims").exists()


FORCED = {"rows": [{"force_response_length": True}]}
FORCED_BY_OVERRIDE = {"verl_overrides": ["actor_rollout_ref.rollout.ignore_eos=True"]}


@pytest.mark.parametrize(
    ("version", "keys", "is_refused"),
    [("0.5.0", FORCED, True), ("0.8.0.dev", FORCED_BY_OVERRIDE, True), ("0.9.1", FORCED, False)],
)
def test_forced_lengths_are_judged_by_the_scripts_own_verl(project, version, keys, is_refused):
    (project / "verl/version").mkdir()
    (project / "verl/version/version").write_text(version)
    causes = [problem.cause for problem in look(project, keys=keys).problems]
    refusal = "has force_response_length, which verl before 0.9 cannot do."
    assert causes == ([refusal] if is_refused else [])


def test_an_override_cannot_force_lengths_on_sglang(tmp_path):
    write_script(tmp_path, more="actor_rollout_ref.rollout.name=sglang")
    plan = load_plan(write_script_protocol(tmp_path, **FORCED_BY_OVERRIDE))
    [problem] = trainer_for(plan, Site()).plan_problems()
    assert problem.cause == "force_response_length has no effect on a sglang rollout."
