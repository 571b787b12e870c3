"""Other campaigns on the same machine, and a set-up that changes under a campaign."""

import pytest
from support.campaigns import wait_for
from support.composed import Script, compose_campaign
from support.study import FITS, Study, unresolved

from rlvram.orchestrator.allocation.admission import lock_gpus
from rlvram.orchestrator.allocation.earlier_runs import require_same_setup
from rlvram.protocols.errors import InputError
from rlvram.results.store.campaign import open_campaign

IMPATIENT = {"idle_timeout_seconds": 0.5}


@pytest.fixture
def neighbour(tmp_path_factory, nvml):
    other = Study(tmp_path_factory.mktemp("neighbour"))
    yield other
    other.end_processes()


def test_gpus_are_locked_all_or_none():
    with lock_gpus(["GPU-b"]):
        assert lock_gpus(["GPU-a", "GPU-b"]) is None
        lock_gpus(["GPU-a"]).close()
    lock_gpus(["GPU-a", "GPU-b"]).close()


def test_two_local_campaigns_take_turns_on_a_gpu(study, neighbour):
    # The first holds no memory as it pauses, so its GPU looks idle, as while verl starts.
    study.write("hold(None); pause()", cap=IMPATIENT)
    neighbour.write(cap=IMPATIENT)
    study.start("run")
    study.wait_for_pause()
    assert neighbour.claim(exit_code=1)["reason"] == "no_turn"
    neighbour.run("--no-wait")
    log = neighbour.out / "logs/dispatcher-1.log"
    wait_for(lambda: "Waiting for GPUs" in log.read_text())
    assert neighbour.status()["claims"]["queued"] == 1
    study.resume()
    study.check(FITS)
    neighbour.check(FITS)


@pytest.mark.slow
def test_a_campaign_that_waits_for_its_turn_can_be_stopped(study, nvml):
    study.write()
    with lock_gpus(nvml.uuids):
        study.run("--no-wait")
        study.rlvram("stop", study.out, "--reason", "later")
        assert study.check(unresolved("stopped"))["allocations"] == []


def test_a_second_seed_on_another_gpu_model_takes_no_claim(study, nvml):
    study.write(evaluation_seeds=[1, 2])
    study.claim(0)
    nvml.set(name="NVIDIA H100 PCIe")
    assert "began on NVIDIA A100-SXM4-40GB" in study.claim(1, exit_code=1)["detail"]
    audit = study.audit()
    assert (audit["untaken_claims"], audit["stopped"]) == ([1], False)


def test_of_two_that_start_together_on_different_models_one_takes_no_claim(study, nvml):
    study.write(evaluation_seeds=[1, 2], cap={"max_concurrent_allocations": 2})
    nvml.set([1], name="NVIDIA H100 PCIe", base_mib=9000)  # so that it waits after its first check
    study.variables["CUDA_VISIBLE_DEVICES"] = "1"
    late = study.start("claim", 1)
    wait_for(lambda: list(study.out.glob("inputs/*.json")))
    study.variables["CUDA_VISIBLE_DEVICES"] = "0"
    study.claim(0)
    nvml.set([1], base_mib=0)
    late.wait()
    assert study.record("allocations/00001.end.json")["reason"] == "wrong_node"
    assert study.audit()["untaken_claims"] == [1]


@pytest.mark.parametrize(
    ("exit_code", "versions", "is_refused"),
    [
        (0, {"vllm": "0.12.0"}, True),
        (0, {"vllm": "0.11.0", "driver": "580.1", "peft": "0.17"}, False),
        (1, {"vllm": "0.12.0"}, False),  # the run failed, and the upgrade may be the cure
    ],
)
def test_packages_must_be_those_of_the_first_result(tmp_path, exit_code, versions, is_refused):
    script = Script(exit_code=exit_code)
    folder = compose_campaign(tmp_path, lambda row, seed: script, 1, evaluation_seeds=[1, 2])
    campaign, name = open_campaign(folder), "claims/00000/run-1/launch.json"
    launch = campaign.store.read(name) | {"versions": {"vllm": "0.11.0", "driver": "570.1"}}
    (folder / name).unlink()
    campaign.store.create(name, launch)
    devices = [{"name": "NVIDIA A100-PCIE-40GB"}]  # another board of the same GPU
    if is_refused:
        with pytest.raises(InputError, match=r"vllm 0\.12\.0, not 0\.11\.0"):
            require_same_setup(campaign, versions, devices)
    else:
        require_same_setup(campaign, versions, devices)
