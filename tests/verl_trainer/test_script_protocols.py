"""A protocol with a `script`, before the queue: rows, refusals, pins, predictions and starters."""

import json
from dataclasses import replace

import pytest
from support.campaigns import rlvram, rlvram_json
from support.scripts import write_script, write_script_protocol
from support.trials import snapshot, write_stubs

from rlvram.estimate.predict import predict
from rlvram.frameworks.verl.scripts.paste import overrides_to_paste
from rlvram.launch.trainer import trainer_for
from rlvram.orchestrator.authoring.script_protocol import Resources, script_protocol
from rlvram.orchestrator.doctor.smoke import smoke_plan
from rlvram.protocols.errors import InputError
from rlvram.protocols.planning.load import load_plan
from rlvram.results.run.outcome import RunFacts, run_outcome
from rlvram.results.run.script_record import read_script_record
from rlvram.results.store.campaign import ensure_campaign, open_campaign
from rlvram.slurm.site import Site

MICRO_BATCH = "actor_rollout_ref.actor.ppo_micro_batch_size"


def trainer(folder, before="", rows=({},), more="", **keys):
    write_script(folder, before, more=more)
    return trainer_for(load_plan(write_script_protocol(folder, rows, **keys)), Site())


def test_a_column_that_is_not_given_stays_so_in_a_stored_campaign_and_a_smoke_test(tmp_path):
    plan = trainer(tmp_path, rows=[{"actor_micro_batch": 2, "use_kl_loss": True}, {}]).plan
    ensure_campaign(tmp_path / "out", plan, False)
    row = open_campaign(tmp_path / "out").plan.configurations["c0"]
    assert row.model_dump() == plan.configurations["c0"].model_dump()
    assert (row.actor_micro_batch, row.use_kl_loss) == (2, True)
    assert (row.lora_rank, row.rollout_n, row.strategy, row.train_batch_size) == (None,) * 4
    assert smoke_plan(plan).configurations["c0"].model_dump() == row.model_dump()


def test_overrides_to_paste_replace_older_spellings(tmp_path):
    stronger = "actor_rollout_ref.rollout.engine_kwargs.vllm.gpu_memory_utilization"
    row = {"actor_micro_batch": 2, "vllm_gpu_memory_utilization": 0.4}
    made = trainer(tmp_path, rows=[row], more=f"+{stronger}=0.9")
    assert set(overrides_to_paste(made.plan.configurations["c0"], made.script)) == {
        *(f"{MICRO_BATCH}_per_gpu=2", f"{MICRO_BATCH}=null", f"{stronger}=0.4"),
        "actor_rollout_ref.rollout.gpu_memory_utilization=0.4",
    }


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("echo a \\\r\n b\r", "Windows line ends"),
        ('python3() { docker run image python "$@"; }', "docker"),
        ("MODEL=$(python3 pick.py)", "python3 pick.py"),
        ("ray stop --force || true; trap 'pkill -f vllm' EXIT; rm -rf checkpoints/old", ""),
        ('ray start --head; python3() { srun ray job submit -- python "$@"; }', ""),
        ("export VERL_USE_EXTERNAL_MODULES=mine PYTHONPATH=/mine RAY_ADDRESS=auto", ""),
    ],
)
def test_what_a_script_may_not_do(tmp_path, line, cause):
    problems = trainer(tmp_path, line).plan_problems()
    assert {cause in problem.cause for problem in problems} == ({True} if cause else set())


def test_plan_and_a_dry_run_list_what_is_skipped_and_run_nothing(tmp_path):
    started = write_stubs(tmp_path / "bin", ["hf", "nproc"])
    write_script(
        tmp_path, "bin/nproc; rm -rf checkpoints/*; python3 prep.py --all; bin/hf upload x"
    )
    rlvram("init", "s.yaml", "--script", "run.sh", "--allow", "python3 prep.py", cwd=tmp_path)
    assert load_plan(tmp_path / "s.yaml").protocol.script_allow == ["python3 prep.py"]
    before = snapshot(tmp_path)
    planned = rlvram_json("plan", "s.yaml", cwd=tmp_path)["skipped"]
    assert [text.split()[0] for text in planned] == ["rm", "bin/hf"]
    dry_run = rlvram_json("fit", "run.sh", "--dry-run", cwd=tmp_path)["skipped"]
    assert dry_run == [planned[0], "python3 prep.py --all", planned[1]]
    assert "  bin/hf upload x\n" in rlvram("fit", "run.sh", "--dry-run", cwd=tmp_path).stdout
    assert (snapshot(tmp_path), started.exists()) == (before, False)


@pytest.mark.parametrize("entry", ["", "python3 'prep.py"])
def test_an_allow_must_be_the_start_of_a_command(tmp_path, entry):
    said = rlvram("fit", write_script(tmp_path), "--allow", entry, "--dry-run", exit_code=2)
    assert "first words of a command" in said.stderr
    with pytest.raises(InputError, match="script_allow"):
        trainer(tmp_path, script_allow=[entry])


def test_batch_rules_see_the_scripts_mini_batch(tmp_path):
    [problem] = trainer(tmp_path, rows=[{"actor_micro_batch": n} for n in (4, 8)]).plan_problems()
    assert problem.cause == "actor_micro_batch 8 does not divide the 4 sequences of each GPU."


def test_a_workload_would_be_a_false_name(tmp_path):
    with pytest.raises(InputError, match="brings its own data"):
        trainer(tmp_path, rows=[{"workload_id": "gsm8k"}])


def test_freeze_pins_what_the_script_uses_and_seals_its_own_prediction(tmp_path):
    for name in ("prepare.py", "score.py", "sums.parquet"):
        (tmp_path / name).touch()
    more = "reward.custom_reward_function.path=score.py"
    plan = trainer(tmp_path, "python3 prepare.py", [{"actor_micro_batch": 4}], more).plan
    frozen = load_plan(rlvram_json("freeze", plan.path)["path"])
    pinned = {n for n in frozen.protocol.implementation_sha256 if not n.startswith("rlvram/")}
    assert pinned == {"run.sh", "common.sh", "prepare.py", "score.py"}
    assert frozen.configurations["c0"].lora_rank is None
    settings = {"actor_micro_batch": 4, "total_training_steps": 1, "accelerator": "A100 40GB"}
    [direct] = predict(tmp_path / "run.sh", **settings)
    assert frozen.protocol.predictions["rlvram"]["c0"].peak_mib == direct.peak_mib
    assert predict(frozen.path)[0].stages == direct.stages
    (tmp_path / "common.sh").write_text("DATA=other")
    assert "common.sh" in rlvram("run", frozen.path, "--rehearse", exit_code=2).stderr


def test_the_allocation_comes_from_the_sbatch_lines_unless_it_is_chosen(tmp_path):
    script = write_script(tmp_path)
    header = "#SBATCH --gres=gpu:h100:1 -c 12\n#SBATCH --mem=64G # enough\n#SBATCH -t 0:45:00\n"
    script.write_text(script.read_text().replace("\n", f"\n{header}", 1))
    document = script_protocol(script, tmp_path)
    keys = "device_capacity_mib", "allocation_gpus", "cpus_per_task", "host_memory_mib"
    assert [document[key] for key in keys] == [81559, 1, 12, 65536]
    assert document["resource_cap"]["wall_minutes_per_allocation"] == 45
    chosen = script_protocol(script, tmp_path, Resources(accelerator="L40S", gpus=2, cpus=3))
    assert [chosen[key] for key in keys] == [46068, 2, 3, 65536]


def test_init_gives_only_the_columns_that_were_asked_for(tmp_path):
    rlvram("init", tmp_path / "s.yaml", "--script", write_script(tmp_path), "--micro-batch", "1,2")
    protocol = load_plan(tmp_path / "s.yaml").protocol
    assert (protocol.script, protocol.model) == (["bash", "run.sh"], None)
    assert protocol.configurations == [
        {"configuration_id": f"mb{n}", "actor_micro_batch": n, "total_training_steps": 2}
        for n in (1, 2)
    ]


@pytest.mark.parametrize("dynamic", [False, True])
def test_suggest_varies_the_size_that_the_script_uses(tmp_path, dynamic):
    script = write_script(tmp_path, more=f"actor_rollout_ref.actor.use_dynamic_bsz={dynamic}")
    out = tmp_path / "check.json"
    options = ["--accelerator", "H100", "--verl-version", "0.9.1"]
    answer = rlvram_json("suggest", script, *options, "--out", out)
    size = "max_tokens_per_gpu" if dynamic else "actor_micro_batch"
    assert len({each["settings"][size] for each in answer["fitting"]}) > 2
    plan = load_plan(out)
    assert trainer_for(plan, Site()).plan_problems() == []
    for row in plan.configurations.values():
        assert (row.train_batch_size, row.actor_micro_batch is None) == (None, dynamic)
    suggested = {e["configuration_id"]: e for e in [*answer["fitting"], *answer["doubtful"]]}
    for each in predict(out, accelerator="H100"):
        assert each.peak_mib == suggested[each.configuration_id]["peak_mib"]


def test_a_value_that_the_entry_point_changed_leaves_no_label_even_out_of_memory(tmp_path):
    orders = json.dumps({"always": {"data.seed": [7, "7"]}})
    launch = {"configuration_id": "c0", "variables": {"RLVRAM_SCRIPT": orders}}
    lines = [{"settings": {}}, *({"config": {"data": {"seed": seed}}} for seed in (7, 1))]
    (tmp_path / "settings.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in lines))
    assert "data.seed=1" in read_script_record(tmp_path, launch).fault
    facts = RunFacts(
        9, 10, exit_code=1, missing_steps=1, diagnosis="gpu_memory", wrong_settings=True
    )
    assert run_outcome(facts) == ("unresolved", "wrong_settings")
    assert run_outcome(replace(facts, ended_by="interrupt")) == ("unresolved", "interrupted")
