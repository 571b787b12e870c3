"""`fit` probes and proves inside real verl, with Ray and vLLM on a CPU."""

import pytest
from support.ray_runs import watched
from support.real_fit import ACTOR, ROLLOUT, RealJob, write_wide_model

pytestmark = [pytest.mark.ray, pytest.mark.verl, pytest.mark.slow]


@pytest.fixture(scope="module")
def model(tmp_path_factory, tiny_model):
    return write_wide_model(tmp_path_factory.mktemp("wide") / "model")


def assert_proven(found, *stages):
    assert (found["exit_code"], found["ok"], found["allocations"]) == (0, True, 1)
    assert found["proof"]["worst_case"]
    usual = {"actor_logprob", "actor_update", "weight_sync", "validation", "checkpoint"}
    assert usual | set(stages) <= set(found["proof"]["stages"])
    assert found["headroom_mib"] >= 0


@pytest.mark.slurm
def test_a_legacy_trainer_with_a_critic_does_not_fit_and_gets_settings_that_do(
    tmp_path, model, slurm
):
    arguments = [
        *("trainer.use_v1=False", "algorithm.adv_estimator=gae", f"critic.model.path={model}"),
        *("critic.ppo_micro_batch_size_per_gpu=1", "critic.ppo_max_token_len_per_gpu=192"),
        *("data.max_response_length=160", f"{ROLLOUT}.max_model_len=192"),
        f"{ACTOR}.ppo_micro_batch_size_per_gpu=32",
    ]
    job = RealJob(tmp_path, model, *arguments, executor="slurm")
    with watched(cancel=slurm.cancel_all):
        found = job.fit("--limit-mib=11200", "--host-memory-mib=16000")
        slurm.wait_until_empty(60)
    assert_proven(found, "critic_values", "critic_update")
    assert found["own_holds_up_to_response_tokens"] < 160
    assert found["overrides"]
    probed = {(probe["stage"], probe["batch"]) for probe in found["probes"]}
    for stage in ("actor_logprob", "critic_values", "critic_update", "actor_update"):
        assert {(stage, "real"), (stage, "worst_case")} <= probed


def test_one_of_two_workers_runs_out_of_memory_in_a_probe(tmp_path, model):
    job = RealJob(tmp_path, model, "trainer.n_gpus_per_node=2", fault="last_rank_is_limited")
    with watched():  # it fails if any process is left
        found = job.fit("--capacity-mib=18000")
    assert_proven(found)
    assert "out_of_memory" in {probe["outcome"] for probe in found["probes"]}
