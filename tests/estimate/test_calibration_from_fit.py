"""`--calibrate` with a folder that `fit` wrote. Its probes are real, and its workers stand-ins."""

import json
import shutil
from pathlib import Path

import pytest
from support import probed_entry
from support.campaigns import rlvram
from support.nvml import FakeNvml
from support.scripts import write_script, write_stand_in

from rlvram.estimate.benchmark.seal import predictions_to_seal
from rlvram.estimate.metadata.from_checkpoint import ModelFinder
from rlvram.estimate.observations import own_observations
from rlvram.estimate.predict import predict
from rlvram.protocols.configuration import Configuration

pytestmark = [pytest.mark.nvml, pytest.mark.verl]
ACTOR = "actor_rollout_ref.actor"
CAP_TOKENS = 256 + 768
ARGUMENTS = (
    "data.max_prompt_length=256 data.max_response_length=768 data.train_batch_size=64",
    f"{ACTOR}.ppo_mini_batch_size=16 {ACTOR}.ppo_micro_batch_size=null",
    f"{ACTOR}.ppo_micro_batch_size_per_gpu=2 actor_rollout_ref.rollout.max_model_len=1024",
    "trainer.save_freq=-1 trainer.test_freq=-1 trainer.val_before_train=False",
)
CARD = {"accelerator": "A100 40GB", "verl_version": "0.9.1"}


@pytest.fixture(scope="module")
def job(nvml_library, tmp_path_factory):
    """A script with a micro batch of 2, after its search. One of 4 runs out of memory."""
    folder = tmp_path_factory.mktemp("job")
    write_script(folder, entry="entry", more=" ".join(ARGUMENTS))
    (folder / "site.json").write_text(json.dumps(write_stand_in(folder)))
    shutil.copy(probed_entry.__file__, folder / "entry.py")
    options = "--site=site.json", "--out=out", "--max-runs=3"
    held = ("enforce_eager=false", "max_num_seqs=4", "use_fused_kernels=false")
    held = [f"--set={each}" for each in (*held, "vllm_gpu_memory_utilization=0.5")]
    gpus = FakeNvml(nvml_library, folder, gpu_count=1)
    rlvram("fit", "run.sh", *options, *held, cwd=folder, env=gpus.env)
    return folder


def answer(job, micro_batch, **options):
    """For the script with every sequence at its cap, as a worst-case probe has them."""
    overrides = [f"{ACTOR}.ppo_micro_batch_size_per_gpu={micro_batch}"]
    at_cap = {"mean_prompt_tokens": 256, "force_response_length": True}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(job)
        return predict("run.sh", overrides=overrides, **CARD, **at_cap, **options)[0]


@pytest.mark.parametrize("micro_batch", [1, 2])
def test_an_update_takes_the_peak_of_its_probe(job, micro_batch):
    found = answer(job, micro_batch, calibrate="out").stages["actor_update"]
    expected = probed_entry.peak_mib("actor_update", micro_batch * CAP_TOKENS)
    assert found == pytest.approx(expected, rel=0.02)


def test_a_probe_that_ran_out_of_memory_takes_fits_away(job):
    before, after = answer(job, 4), answer(job, 4, calibrate="out")
    assert (before.verdict, after.verdict) == ("fits", "measure")
    assert (after.predicted_state, after.binding_stage) == ("memory_failure", "actor_update")


@pytest.mark.parametrize("steps", [2, 100])
def test_nothing_in_it_narrows_a_bound_or_counts_as_measured(job, steps):
    before = answer(job, 2, total_training_steps=steps)
    after = answer(job, 2, total_training_steps=steps, calibrate="out")
    assert (after.retrospective, after.outside) == (False, before.outside)
    assert after.lower_mib <= before.lower_mib <= before.upper_mib <= after.upper_mib


def test_the_proofs_real_steps_are_kept_apart_from_its_worst_case(job):
    *_, real, logprob, update, _ = own_observations(job / "out", ModelFinder({}))
    size = real.case.row.actor_micro_batch
    assert real.case.row.mean_response_tokens == probed_entry.RESPONSE_TOKENS
    assert real.stages["actor_update"] == probed_entry.peak_mib("actor_update", size * 400)
    assert update.stages == {"actor_update": probed_entry.peak_mib("actor_update", size * 1024)}
    assert (update.case.row.force_response_length, logprob.is_floor) == (True, True)


def test_a_probe_is_of_the_scripts_own_batch(job):
    probe = own_observations(job / "out", ModelFinder({}))[0].case
    assert (probe.row.train_batch_size, probe.stack.mini_batch_size) == (64, 16)


def test_the_baselines_are_sealed_without_probes(job):
    row = Configuration(configuration_id="c", model_id="Qwen/Qwen2.5-3B-Instruct", gpu_count=2)
    plain, learnt = (predictions_to_seal([row], calibrate) for calibrate in ([], [job / "out"]))
    assert learnt.pop("rlvram") != plain.pop("rlvram")
    assert learnt == plain


def test_a_releases_search_gives_its_whole_runs():
    folder = Path(__file__).parents[1] / "data/release-5871471/fit/campaign"
    found = own_observations(folder, ModelFinder({}))
    assert {x.case.row.actor_micro_batch: x.peak_mib for x in found} == {1: 15490, 2: 30490}
