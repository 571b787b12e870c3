"""The stages after a proof's steps, with real verl, Ray and vLLM on a CPU."""

import json

import pytest
from support.campaigns import rlvram_json
from support.ray_runs import watched
from support.real_fit import ACTOR, ROLLOUT, RealJob
from support.scripts import write_script_protocol

pytestmark = [pytest.mark.ray, pytest.mark.verl, pytest.mark.slow]

SMALL = (
    *("data.train_batch_size=4", f"{ACTOR}.ppo_mini_batch_size=4"),
    f"{ROLLOUT}.max_num_seqs=8",
)


def prove(job, steps):
    """Run a search whose only run is a proof, and return that run's result."""
    protocol = write_script_protocol(
        job.folder,
        [{"total_training_steps": steps, "actor_micro_batch": size} for size in (2, 4)],
        design="search",
        search={"maximize": "actor_micro_batch", "max_runs": 1, "worst_case": True},
        device="host",
        device_capacity_mib=16000,
        memory_margin_limit_mib=15000,
    )
    out = job.folder / "out"
    with watched():
        job._rlvram("run", protocol, "--out", out)
    assert rlvram_json("audit", out, exit_code=None)["ok"]
    assert list(out.glob("work/**/global_step_*")) == []
    assert not (job.folder / "checkpoints").exists()
    (result,) = out.glob("claims/*/run-1/result.json")
    return json.loads(result.read_text())


def test_running_out_of_memory_in_the_worst_case_ends_the_run(tmp_path, tiny_model):
    # The worker's second update fails, and the run's one step has only one.
    result = prove(RealJob(tmp_path, tiny_model, *SMALL, fault="cuda_out_of_memory"), steps=1)
    assert (result["steps_done"], result["coverage"]["worst_case"]) == (1, False)
    assert (result["reason"], result["failed_stage"]) == ("gpu_memory", "actor_update")
