"""The real driver and CUDA, on an idle GPU of 16 GB or more. `-m gpu -rP` prints the figures."""

import json
import subprocess
from contextlib import contextmanager

import pytest
from support.campaigns import outcomes, rlvram_json, write_protocol
from support.real_gpu import QWEN_1_5B, cuda_uuids, idle_check, on_cuda
from support.step_formulas import most_mib

from rlvram.estimate.memory.case import Case
from rlvram.estimate.memory.volumes import volumes
from rlvram.estimate.metadata.from_config import describe
from rlvram.estimate.metadata.model_metadata import ModelMetadata
from rlvram.estimate.observations import calibrated_estimator
from rlvram.frameworks.verl.stack import Stack
from rlvram.monitors.process_tree import is_running
from rlvram.orchestrator.run_context import gpu_variables
from rlvram.protocols.configuration import Configuration

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("gpu")]

BLOCK_MIB = 2048
CONTEXT_MIB = 1500  # more than a CUDA context takes
FITS = ("within_margin", "completed")


@contextmanager
def holder():
    """A process outside any run. Call the result to make it hold more MiB; it gives CUDA's free."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(on_cuda("hold"), text=True, **pipes) as process:

        def hold(mib):
            print(mib, file=process.stdin, flush=True)
            return float(process.stdout.readline())

        yield hold


@pytest.fixture
def campaign(gpu, tmp_path):
    """Runs a protocol whose trainer is the given code, and returns the audit."""

    def run(trainer, idle_timeout_seconds=20, exit_code=0, **keys):
        protocol = write_protocol(
            tmp_path,
            trainer,
            cap={"idle_timeout_seconds": idle_timeout_seconds},
            device_capacity_mib=round(gpu["capacity_mib"]),
            memory_margin_limit_mib=round(0.95 * gpu["capacity_mib"]),
            **keys,
        )
        rlvram_json("run", protocol, "--out", tmp_path / "out", exit_code=exit_code)
        return rlvram_json("audit", tmp_path / "out")

    return run


def test_nvml_shows_a_known_allocation(source, gpu):
    with holder() as hold:
        hold(1)  # makes the context, and loads the kernel
        before_mib = source.used_mib(gpu["uuid"])
        free_mib = hold(BLOCK_MIB)
        after_mib = source.used_mib(gpu["uuid"])
    print(f"{gpu['name']}, {source.versions()}, reserve {gpu['reserved_mib']} MiB")
    print(f"{BLOCK_MIB} MiB took NVML from {before_mib:,.0f} to {after_mib:,.0f} MiB")
    assert after_mib - before_mib == pytest.approx(BLOCK_MIB, abs=32)
    # This holds only if the reading includes the driver's reserve.
    assert gpu["capacity_mib"] - after_mib == pytest.approx(free_mib, abs=64)


def test_a_trainer_gets_the_gpus_that_are_sampled(source):
    gpus = source.devices()
    for chosen in gpus[::-1], gpus[:1]:
        assert cuda_uuids(**gpu_variables(chosen)) == [gpu["uuid"] for gpu in chosen]


def test_nvml_and_cuda_read_visible_devices_alike(source, monkeypatch):
    gpus = source.devices()[::-1]
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    for names in [gpu["uuid"][:12] for gpu in gpus], [str(gpus[0]["index"]), "-1", "0"]:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(names))
        assert [gpu["uuid"] for gpu in source.devices()] == cuda_uuids() != []


def test_running_out_of_cuda_memory_is_a_memory_failure(source, gpu, campaign):
    idle_mib = source.used_mib(gpu["uuid"])
    too_many = int(gpu["capacity_mib"] // BLOCK_MIB) + 1
    rows = [
        {"configuration_id": name, "blocks": blocks, "block_mib": BLOCK_MIB}
        for name, blocks in (("fits", 1), ("too-large", too_many))
    ]
    audit = campaign(f"os.execv(sys.executable, {on_cuda('train')})", configurations=rows)
    fits, failed = sorted(audit["slots"], key=lambda slot: slot["configuration_id"])
    print(f"one block peaked at {fits['peak_mib']} MiB; too many: {failed['detail']}")
    assert outcomes({"slots": [fits, failed]}) == [FITS, ("memory_failure", "gpu_memory")]
    assert "CUDA out of memory" in failed["detail"]
    assert BLOCK_MIB <= fits["peak_mib"] - idle_mib <= BLOCK_MIB + CONTEXT_MIB


def test_no_run_starts_on_a_busy_gpu(campaign):
    with holder() as hold:
        hold(BLOCK_MIB)
        audit = campaign("step(1)", idle_timeout_seconds=2, exit_code=1)
    assert outcomes(audit) == [("unresolved", "not_idle")]
    assert audit["untaken_claims"] == [0]


def test_an_orphan_that_holds_memory_is_ended(source, gpu, campaign, tmp_path):
    audit = campaign(f"""
        argv = {on_cuda("linger", BLOCK_MIB)}
        orphan = subprocess.Popen(argv, stdout=subprocess.PIPE, start_new_session=True)
        open("orphan.pid", "wb", buffering=0).write(orphan.stdout.readline())
        time.sleep(2)
        step(1)
    """)
    assert outcomes(audit) == [FITS]
    assert audit["slots"][0]["peak_mib"] > BLOCK_MIB
    assert not is_running(int((tmp_path / "orphan.pid").read_text()))
    assert json.loads((tmp_path / "out/claims/00000/run-1/idle-after.json").read_text())["idle"]
    assert idle_check(source, gpu, timeout_seconds=0)["idle"]


@pytest.mark.parametrize("micro_batch", [2, 8])
def test_the_actors_update_takes_what_is_predicted(gpu, tmp_path, micro_batch):
    row = Configuration(
        configuration_id="actor",
        verl_version="0.9.1",
        gpu_count=1,
        actor_micro_batch=micro_batch,
        max_prompt_length=256,
        mean_prompt_tokens=256,
        max_response_length=256,
        force_response_length=True,
        total_training_steps=2,
        device_capacity_mib=round(gpu["capacity_mib"]),
    )
    model = ModelMetadata(model_id="qwen-1.5b", **describe(QWEN_1_5B, None, "config"))
    case = Case(row, model, Stack(scales_logits=True))  # the actor divides by its temperature
    actor = volumes(case).actor
    tensors_mib = actor.shard + actor.optimizer + most_mib(actor.update)
    stage_mib = calibrated_estimator().predict(case).stages["actor_update"]

    path = tmp_path / "figures.json"
    sizes = QWEN_1_5B, row.lora_rank, micro_batch, row.max_model_len
    measured = rlvram_json("measure", "--", *on_cuda("update_actor", *sizes, str(path)))
    peak_mib, by_torch = measured["stages"]["actor_update"], json.loads(path.read_text())
    print(f"{gpu['name']}, micro batch {micro_batch}, in MiB")
    print(f"tensors: measured {by_torch['allocated_mib']:,.0f}, predicted {tensors_mib:,.0f}")
    print(f"reserved by torch: {by_torch['reserved_mib']:,.0f}")
    print(f"actor_update through NVML: measured {peak_mib:,.0f}, predicted {stage_mib:,}")
    assert by_torch["allocated_mib"] == pytest.approx(tensors_mib, rel=0.1)
    # The predicted stage also holds a sleeping vLLM and NCCL, so here it is an upper bound.
    assert by_torch["reserved_mib"] < peak_mib <= stage_mib
