"""Campaigns of a user's script, with verl's real Hydra configuration and logger. No Ray starts."""

import json
import sys

import pytest
from support.campaigns import outcomes, rlvram_json
from support.scripts import write_script, write_script_protocol, write_stand_in
from support.verl import NEWEST, VERSIONS

from rlvram.estimate.metadata.from_checkpoint import ModelFinder
from rlvram.estimate.observations import own_observations
from rlvram.results.run.script_record import composed_config

pytestmark = [pytest.mark.verl, pytest.mark.nvml]


def run(folder, rows=({},), version=NEWEST, **keys):
    (folder / "site.json").write_text(json.dumps(write_stand_in(folder, version)))
    options = "--executor", "local", "--site", folder / "site.json", "--out", folder / "out"
    rlvram_json("run", write_script_protocol(folder, rows, **keys), *options, exit_code=None)
    return rlvram_json("audit", folder / "out", exit_code=None)


@pytest.mark.parametrize("version", [pytest.param(VERSIONS[0], marks=pytest.mark.slow), NEWEST])
def test_only_the_given_columns_and_the_runs_own_settings_change(tmp_path, nvml, version):
    exports = "export PYTHONPATH=$PYTHONPATH:x VERL_USE_EXTERNAL_MODULES="
    exports += " CUDA_VISIBLE_DEVICES=5 RAY_ADDRESS=auto"
    unheeded = "actor_rollout_ref.rollout.ignore_eos=True"  # no step will show forced lengths
    write_script(tmp_path, exports, entry="entry", more=unheeded)
    audit = run(tmp_path, [{"actor_micro_batch": 2}], version, script=["bash", "run.sh", "fast"])
    assert outcomes(audit) == [("within_margin", "completed")]
    folder = tmp_path / "out/claims/00000/run-1"
    config = composed_config(folder)
    actor, trainer = config["actor_rollout_ref"]["actor"], config["trainer"]
    assert (actor["ppo_micro_batch_size_per_gpu"], actor["ppo_micro_batch_size"]) == (2, None)
    assert (actor["optim"]["lr"], actor["use_kl_loss"], config["data"]["seed"]) == (1e-4, False, 7)
    rollout = config["actor_rollout_ref"]["rollout"]
    assert rollout["gpu_memory_utilization"] == 0.5
    assert (rollout if version == NEWEST else rollout["engine_kwargs"]["vllm"])["seed"] == 7
    assert trainer["default_local_dir"].startswith(str(tmp_path / "out"))
    off = {"resume_mode": "disable", "save_freq": -1, "test_freq": -1, "rollout_data_dir": None}
    assert trainer.items() >= (off | {"logger": ["console", "file"]}).items()
    environment = json.loads((tmp_path / "environment.json").read_text())
    assert (environment["CUDA_VISIBLE_DEVICES"], environment.get("RAY_ADDRESS")) == ("0", None)
    assert not (tmp_path / "outputs").exists()
    assert "lora_rank" not in json.loads((folder / "config.json").read_text())
    (tmp_path / "run.sh").write_text("exit")  # what ran is learnt from the record
    [learnt] = own_observations([tmp_path / "out"], ModelFinder({}))
    assert (learnt.case.row.actor_micro_batch, learnt.case.row.lora_rank) == (2, 8)
    assert rollout["ignore_eos"]
    assert not learnt.case.row.force_response_length


def test_running_out_of_memory_counts_behind_tee_with_another_python(tmp_path, nvml):
    own = f'python3() {{ FAULT=memory CUDA_VISIBLE_DEVICES=5 {sys.executable} "$@"; }}'
    write_script(tmp_path, own, entry="entry")
    assert outcomes(run(tmp_path)) == [("memory_failure", "gpu_memory")]
    assert json.loads((tmp_path / "environment.json").read_text())["CUDA_VISIBLE_DEVICES"] == "0"


def test_a_script_that_does_not_reach_verl_costs_no_claim(tmp_path, nvml):
    write_script(tmp_path, "echo 'torch.OutOfMemoryError: CUDA out of memory.'; exit 1")
    audit = run(tmp_path, evaluation_seeds=[1, 2])
    assert {state for state, _ in outcomes(audit)} == {"unresolved"}
    assert audit["untaken_claims"] == [0, 1]


def test_verl_reads_a_written_config_and_prepared_data_and_no_file_changes(tmp_path, nvml):
    config = "defaults: [ppo_trainer, _self_]\nhydra: {searchpath: [pkg://verl.trainer.config]}\n"
    before = f"""rm -rf checkpoints; python3 prep.py
mkdir -p conf; cat > conf/own.yaml <<END\n{config}trainer: {{project_name: p$((6 * 7))}}\nEND"""
    entry = "entry --config-path $PWD/conf --config-name own"
    write_script(tmp_path, before, entry=entry, DATA="made.parquet")
    (tmp_path / "prep.py").write_text("open('made.parquet', 'w')")
    (tmp_path / "train.log").write_text("an old log")
    audit = run(tmp_path, script_allow=["python3 prep.py"])
    assert outcomes(audit) == [("within_margin", "completed")]
    assert audit["skipped"] == ["rm -rf checkpoints", "mkdir -p conf"]
    assert composed_config(tmp_path / "out/claims/00000/run-1")["trainer"]["project_name"] == "p42"
    assert (tmp_path / "train.log").read_text() == "an old log"
    assert not (tmp_path / "conf").exists()


def test_no_label_if_verl_reads_a_file_that_the_script_would_have_rewritten(tmp_path, nvml):
    write_script(tmp_path, "echo '# new' >> fake_gpu.py", entry="entry")  # the entry point runs it
    [slot] = run(tmp_path)["slots"]
    assert (slot["reason"], "verl reads fake_gpu.py" in slot["detail"]) == ("wrong_settings", True)


def test_a_second_start_of_verl_is_refused_before_the_queue(tmp_path, nvml):
    write_script(tmp_path, "python3 -m entry data.train_batch_size=4", entry="entry")
    (tmp_path / "site.json").write_text(json.dumps(write_stand_in(tmp_path)))
    options = "--site", tmp_path / "site.json", "--out", tmp_path / "out"
    refused = rlvram_json("run", write_script_protocol(tmp_path), *options, exit_code=2)
    assert "more than once" in refused["problems"][0]["cause"]
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_kill_after_the_last_step_is_not_hidden_by_tee(tmp_path, nvml):
    write_script(tmp_path, "export FAULT=killed", entry="entry")
    assert outcomes(run(tmp_path)) == [("unresolved", "unclean_exit")]
