"""`--calibrate` with folders that `measure` wrote, of a stand-in trainer on the stand-in GPU."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from support import fake_gpu
from support.campaigns import rlvram, rlvram_json
from support.nvml import RESERVED_MIB, FakeNvml

from rlvram.estimate.metadata.from_checkpoint import ModelFinder
from rlvram.estimate.observations import own_observations
from rlvram.estimate.predict import predict
from rlvram.protocols.errors import InputError

pytestmark = pytest.mark.nvml
ACTOR, ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
SETTINGS = [
    "algorithm.adv_estimator=grpo",
    *("data.train_batch_size=32", "data.max_prompt_length=256", "data.max_response_length=512"),
    "actor_rollout_ref.model.path=Qwen/Qwen2.5-3B-Instruct",
    "actor_rollout_ref.model.lora_rank=64",
    *(f"{ACTOR}.ppo_mini_batch_size=32", f"{ACTOR}.ppo_micro_batch_size_per_gpu=4"),
    *(f"{ROLLOUT}.name=vllm", f"{ROLLOUT}.n=2", f"{ROLLOUT}.tensor_model_parallel_size=1"),
    *(f"{ROLLOUT}.gpu_memory_utilization=0.5", f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu=4"),
    *(f"{ROLLOUT}.max_model_len=768", f"{ROLLOUT}.max_num_seqs=64", "trainer.n_gpus_per_node=2"),
]
PEAKS_MIB = {"rollout": 50000, "actor_logprob": 20000, "actor_update": 30000, "weight_sync": 49000}
LENGTHS = {"mean_prompt_tokens": 100, "longest_prompt_tokens": 200, "mean_response_tokens": 300}
# It prints its config as verl does, unless it is told to be quiet.
TRAINER = f"""
import os, pprint, sys, yaml
from fake_gpu import OUT_OF_MEMORY, hold, stage, step, until_sampled
config = {{}}
for key, value in (word.split("=") for word in sys.argv[1:]):
    *sections, leaf = key.split(".")
    node = config
    for section in sections:
        node = node.setdefault(section, {{}})
    node[leaf] = yaml.safe_load(value)
if "QUIET" not in os.environ:
    pprint.pprint(config)
hold(48000)
until_sampled()
steps = int(os.environ["STEPS"])
for number in range(1, steps + 1):
    for name, mib in {PEAKS_MIB}.items() if number == steps else ():
        stage(name)
        for _ in range(2):
            hold(mib - {RESERVED_MIB})
            until_sampled()
        if name == os.environ.get("FAILS_IN"):
            sys.exit(OUT_OF_MEMORY)
    lengths = {{"prompt_length/mean": 100, "prompt_length/max": 200}}
    step(number, **lengths, **{{"response_length/mean": 300 - steps + number}})
"""
TRAIN = [sys.executable, "train.py", *SETTINGS]


@pytest.fixture(scope="module")
def gpus(nvml_library, tmp_path_factory):
    fake = FakeNvml(nvml_library, tmp_path_factory.mktemp("nvml"), gpu_count=2)
    fake.set(name="NVIDIA H100 80GB HBM3", capacity_mib=81559)
    return fake


def measure(gpus, folder, *command, steps=12, options=(), **variables):
    (folder / "train.py").write_text(TRAINER)
    shutil.copy(fake_gpu.__file__, folder)
    env = gpus.env | {"STEPS": str(steps)} | variables
    words = "measure", "--out=out", "--interval-ms=20", *options, "--", *(command or TRAIN)
    rlvram(*words, cwd=folder, env=env, exit_code=None)
    return folder / "out"


@pytest.fixture(scope="module")
def long_run(gpus, tmp_path_factory):
    return measure(gpus, tmp_path_factory.mktemp("long"))


def answer(*changes, accelerator="H100", **options):
    return predict(overrides=[*SETTINGS, *changes], accelerator=accelerator, **options)[0]


def learnt(folder):
    [observation] = own_observations(folder, ModelFinder({}))
    return observation


def test_each_stage_takes_its_measured_peak(long_run):
    log = long_run / "run/log.txt"
    before, after = (
        predict(log, accelerator="H100", **LENGTHS, calibrate=x)[0] for x in ([], long_run)
    )
    expected = PEAKS_MIB | {"reference_logprob": PEAKS_MIB["actor_logprob"]}
    for stage in ("rollout", "reference_logprob", "actor_update", "weight_sync"):
        assert after.stages[stage] == pytest.approx(expected[stage], abs=1)
    assert (after.peak_mib, after.verdict) == (50000, "fits")
    assert len(after.outside) < len(before.outside)


def test_the_folder_gives_the_card_the_settings_and_the_lengths(long_run):
    observation = learnt(long_run)
    row = observation.case.row
    assert (observation.case.capacity_mib, row.gpu_count, row.actor_micro_batch) == (81559, 2, 4)
    assert row.model_dump(include=set(LENGTHS)) == LENGTHS
    elsewhere = answer(accelerator="A100 80GB", calibrate=long_run)
    assert elsewhere.stages == answer(accelerator="A100 80GB").stages


def test_a_run_is_known_again_from_its_own_log(long_run):
    log = long_run / "run/log.txt"
    [found] = rlvram_json("predict", log, "--accelerator=H100", "--calibrate", long_run)
    assert found["retrospective"]
    assert "These settings were measured: within_margin at 50,000 MiB." in found["notes"]


def test_suggest_learns_too(long_run):
    options = "--model=Qwen/Qwen2.5-3B-Instruct", "--gpus=2", "--accelerator=H100"
    assert "Your measurements moved" in json.dumps(
        rlvram_json("suggest", *options, "--calibrate", long_run)
    )


def test_a_short_run_moves_the_estimate_and_narrows_nothing(gpus, tmp_path):
    short_run = measure(gpus, tmp_path, steps=2, QUIET="1")  # so the command gives the settings
    before, after = answer(**LENGTHS), answer(**LENGTHS, calibrate=short_run)
    assert after.stages["actor_update"] == pytest.approx(30000, rel=0.05)
    assert (after.retrospective, after.outside) == (False, before.outside)
    assert after.upper_mib >= before.upper_mib
    assert answer("trainer.total_training_steps=2", **LENGTHS, calibrate=short_run).retrospective


def test_a_crash_counts_against_its_own_stage(gpus, tmp_path):
    crash = measure(gpus, tmp_path, steps=3, QUIET="1", FAILS_IN="actor_update")
    before, after = answer(), answer(calibrate=crash)
    assert (before.verdict, after.verdict, after.binding_stage) == ("fits", "no", "actor_update")
    larger = answer(f"{ACTOR}.ppo_micro_batch_size_per_gpu=8", calibrate=crash)
    assert (larger.verdict, larger.predicted_state) == ("measure", "memory_failure")
    assert after.stages["reference_logprob"] == before.stages["reference_logprob"]


def test_a_script_serves_until_it_changes_and_only_as_a_part(gpus, tmp_path):
    script = tmp_path / "run.sh"
    script.write_text(f"#!/bin/bash\n{' '.join(TRAIN)} > train.log\n")
    folder = measure(gpus, tmp_path, "bash", "run.sh")
    observation = learnt(folder)
    assert (observation.case.row.actor_micro_batch, observation.is_whole_run) == (4, False)
    assert observation.stages["actor_update"] == 30000
    script.write_text(script.read_text().replace("per_gpu=4", "per_gpu=8"))
    with pytest.raises(InputError, match=r"run\.sh has changed since the run"):
        learnt(folder)


def test_two_runs_in_one_folder_are_refused(gpus, tmp_path):
    twice = "bash", "-c", f"{' '.join(TRAIN)}; {' '.join(TRAIN)}"
    with pytest.raises(InputError, match="holds 2 runs of verl"):
        learnt(measure(gpus, tmp_path, *twice))


def test_a_shared_gpu_is_refused(gpus, tmp_path):
    gpus.hold(os.getpid(), 3000)
    folder = measure(gpus, tmp_path)
    gpus.hold(os.getpid(), None)
    with pytest.raises(InputError, match=r"is unresolved \(contaminated\)"):
        learnt(folder)


def test_host_memory_is_refused(gpus, tmp_path):
    folder = measure(gpus, tmp_path, "true", options=["--device=host"])
    error = rlvram("predict", *SETTINGS, "--calibrate", folder, exit_code=2).stderr
    assert "measured host memory, not a GPU" in error


def test_edited_evidence_is_refused(long_run, tmp_path):
    copy = shutil.copytree(long_run, tmp_path / "a copy")
    assert learnt(copy).peak_mib == 50000
    trace = copy / "run/trace.csv"
    trace.write_text(trace.read_text().replace("50000", "40000"))
    with pytest.raises(InputError, match="fails its audit"):
        learnt(copy)


def test_a_folder_beside_the_right_one_names_it(long_run):
    for near in long_run / "run", long_run.parent:
        with pytest.raises(InputError, match=f"did you mean {long_run}"):
            learnt(near)


@pytest.mark.parametrize("release", ["d9ab4f6", "5871471"])
def test_a_releases_folder_of_another_program_is_read_and_refused(release):
    with pytest.raises(InputError, match="shows no settings of verl's"):
        learnt(Path(__file__).parents[1] / f"data/release-{release}/measured")
