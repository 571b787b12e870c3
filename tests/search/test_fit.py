"""`fit`, with verl's real Hydra configuration and logger. No Ray starts."""

import json
import re

import pytest
from support.campaigns import rlvram, rlvram_json
from support.scripts import write_script, write_stand_in

HARMLESS = {
    *("actor_micro_batch", "rollout_logprob_micro_batch", "vllm_gpu_memory_utilization"),
    *("parameter_offload", "optimizer_offload", "max_tokens_per_gpu"),
}
# A micro batch of 2 is the fastest that fits.
MEMORY_AND_SPEED = {
    '["hold"](20_000)': '["hold"](min(39_500, 15_000 * size))',
    '{"timing_s/step": 1.0}': (
        '{"timing_s/step": 1 / size, "perf/total_num_tokens": 100, "response_length/min": 4,'
        ' "response_length/max": 4}'
    ),
    "    fault, trainer =": (
        "    size = config.actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu\n"
        "    fault, trainer ="
    ),
}


def dry_run(folder, *options, more=""):
    write_script(folder, more=more)
    release = "--set=verl_version=0.9.1"  # without one, the update's split might change the loss
    return rlvram_json("fit", "run.sh", "--dry-run", release, *options, cwd=folder)


def varied(plan):
    own, *others = plan["protocol"]["configurations"]
    return {key for row in others for key in row if row[key] != own[key]} - {"configuration_id"}


def test_a_dry_run_shows_the_cost_and_writes_nothing(tmp_path):
    plan = dry_run(tmp_path, "--max-gpu-hours", 5, "--within", "1h30m")
    assert (plan["max_runs"], plan["max_reserved_gpu_hours"]) == (10, 1.5)
    assert plan["protocol"]["search"]["probes"]
    empty = {"overrides": None, "speedup": None, "probes": [], "startups": 0, "allocations": 0}
    assert empty.items() <= plan.items()
    assert plan["proof"] == {"worst_case": False, "stages": [], "not_covered": []}
    assert varied(plan) == HARMLESS - {"max_tokens_per_gpu"}
    rows = plan["protocol"]["configurations"]
    assert {row["actor_micro_batch"] for row in rows} == {1, 2, 4}  # they divide the mini batch
    assert {row["total_training_steps"] for row in rows} == {2}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["common.sh", "run.sh"]


def test_with_dynamic_batches_it_varies_the_token_budget(tmp_path):
    columns = varied(dry_run(tmp_path, more="actor_rollout_ref.actor.use_dynamic_bsz=True"))
    assert "max_tokens_per_gpu" in columns
    assert "actor_micro_batch" not in columns


def test_it_varies_the_mathematics_only_when_told(tmp_path):
    assert varied(dry_run(tmp_path, "--maximize", "rollout_n")) == {"rollout_n"}
    plan = dry_run(
        tmp_path, "--vary=lora_rank=4", "--vary=lora_rank=16", "--set=parameter_offload=1"
    )
    assert {row["lora_rank"] for row in plan["protocol"]["configurations"]} == {4, 8, 16}
    columns = varied(plan)
    assert columns - HARMLESS == {"lora_rank"}
    assert "parameter_offload" not in columns


def test_it_says_which_candidates_verl_would_refuse(tmp_path):
    write_script(tmp_path)
    options = "--maximize", "actor_micro_batch", "--vary", "actor_micro_batch=1,2,3,5", "--dry-run"
    assert "verl would refuse 2 more" in rlvram("fit", "run.sh", *options, cwd=tmp_path).stderr


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (("--max-gpu-hours", 0.01), "pays for under 1 min"),
        (("--within", "soon"), "write it as 90m"),
        (("--max-runs", 201), "--max-runs: is 201"),
        (("--vary", "actor_mikro_batch=1,2"), "did you mean 'actor_micro_batch'"),
        (("--vary", "actor_micro_batch"), "should be COLUMN=A,B"),
        (("--vary", "actor_micro_batch=many"), "actor_micro_batch"),
        (("--maximize", "strategy"), "give its values with --vary"),
        (("--maximize", "max_tokens_per_gpu"), "no effect"),
        (("--maximize", "max_tokens_per_gpu", "--vary", "max_tokens_per_gpu=64,128"), "no effect"),
        (("--maximize", "ref_logprob_micro_batch", "--set=ref_logprob_micro_batch=2"), "no KL"),
        (("--vary", "model_id=a,b"), "each model on its own"),
        (("--set", "total_training_steps=1"), "give 2 or more"),
    ],
)
def test_bad_options_are_refused(tmp_path, options, expected):
    write_script(tmp_path)
    assert expected in rlvram("fit", "run.sh", *options, cwd=tmp_path, exit_code=2).stderr


def write_job(folder, **changes):
    """A script whose workers cannot be probed. Returns `fit`'s arguments."""
    write_script(folder, entry="entry")
    (folder / "site.json").write_text(json.dumps(write_stand_in(folder)))
    entry = (folder / "entry.py").read_text()
    for old, new in (MEMORY_AND_SPEED | changes).items():
        entry = entry.replace(old, new)
    (folder / "entry.py").write_text(entry)
    held = "vllm_gpu_memory_utilization=0.4", "parameter_offload=false", "optimizer_offload=false"
    settings = (f"--set={column}" for column in (*held, "total_training_steps=4"))
    return ["run.sh", "--site", "site.json", *settings]


@pytest.mark.verl
@pytest.mark.nvml
def test_it_ends_with_the_overrides_to_paste_and_goes_on_with_the_same_search(tmp_path, nvml):
    options = *write_job(tmp_path), "--force-response-length", "--vary=actor_micro_batch=1,2"
    options += "--max-runs=3", "--set=rollout_logprob_max_tokens=64"
    found = rlvram_json("fit", *options, cwd=tmp_path)
    assert set(found["overrides"]) == {
        "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=2",
        "actor_rollout_ref.actor.ppo_micro_batch_size=null",
        "actor_rollout_ref.rollout.gpu_memory_utilization=0.4",
        "actor_rollout_ref.rollout.log_prob_max_token_len_per_gpu=64",
    }
    assert (found["tokens_per_second"], found["own_tokens_per_second"]) == (200, 100)
    assert 1 < found["speedup"]["low"] <= found["speedup"]["estimate"] == pytest.approx(2)
    assert 0 < found["headroom_mib"] < 9000
    held = {"force_response_length", "vllm_gpu_memory_utilization", "rollout_logprob_max_tokens"}
    assert set(found["held"]) == held
    assert found["predictions"]["rlvram"]
    assert (found["allocations"], found["startups"]) == (1, found["answer"]["runs"])
    assert (found["probes"], found["proof"]["worst_case"]) == ([], False)
    assert found["proof"]["not_covered"]

    again = rlvram("fit", *options, "--within", "3h", cwd=tmp_path)
    assert "no more runs" in again.stderr
    said = " ".join(again.stdout.split())
    assert all(override in said for override in found["overrides"])
    assert "whole runs" in said
    assert "proven" not in said.lower()


@pytest.mark.slow
@pytest.mark.verl
@pytest.mark.nvml
def test_a_search_that_is_cut_off_goes_on_with_more_time(tmp_path, nvml):
    waits = "    while os.path.exists('wait'): __import__('time').sleep(0.1)\n    logger = "
    arguments = write_job(tmp_path, **{"    logger = ": waits})
    options = [word for word in arguments if "utilization" not in word]
    options += ["--set=vllm_gpu_memory_utilization=0.5", "--vary=actor_micro_batch=1"]
    options += ["--set=rollout_logprob_micro_batch=1", "--whole-runs"]
    (tmp_path / "wait").touch()
    cut = rlvram_json("fit", *options, "--within=1m", cwd=tmp_path, exit_code=1)
    assert cut["overrides"] is None
    assert "--within" in cut["answer"]["time_note"]
    (tmp_path / "wait").unlink()
    found = rlvram_json("fit", *options, "--within=10m", cwd=tmp_path)
    assert (found["protocol"], found["within_minutes"]) == (cut["protocol"], 10)
    assert found["startups"] == cut["startups"] + 1
    assert found["answer"]["configuration_id"] == "own"
    assert not any("utilization" in each or "offload" in each for each in found["overrides"])


@pytest.mark.slow
@pytest.mark.verl
@pytest.mark.nvml
def test_runs_that_time_out_end_it_with_the_minutes_to_give(tmp_path, nvml):
    write_script(tmp_path, entry="entry")
    (tmp_path / "site.json").write_text(json.dumps(write_stand_in(tmp_path)))
    entry, logs = tmp_path / "entry.py", "        logger.log("
    entry.write_text(
        entry.read_text().replace(logs, f"        __import__('time').sleep(5)\n{logs}")
    )
    options = (
        "--site",
        "site.json",
        "--run-minutes",
        1,
        "--whole-runs",
        "--set",
        "total_training_steps=100",
    )
    said = " ".join(rlvram("fit", "run.sh", *options, cwd=tmp_path, exit_code=1).stdout.split())
    assert "2 runs reached the time limit of 60 s" in said
    assert 9 <= int(re.search(r"--run-minutes (\d+)", said)[1]) <= 15
