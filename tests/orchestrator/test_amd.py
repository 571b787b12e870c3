"""`device: amd` from protocol to prediction, on a stand-in sysfs tree. Its figures are made up."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import fake_amd
from support.campaigns import outcomes, rlvram, rlvram_json, write_protocol
from support.fake_amd import CAPACITY_MIB, IDLE_MIB, VARIABLES, FakeAmd
from support.scripts import write_script, write_script_protocol, write_stand_in
from support.verl import make_run, make_trainer

from rlvram import measure, predict
from rlvram.launch.environment import PAYLOAD, process_environment, wrap
from rlvram.protocols.planning.load import load_plan
from rlvram.results.store.campaign import open_campaign
from rlvram.results.store.history import History
from rlvram.slurm.site import Site

ON_AMD = {"device": "amd", "device_capacity_mib": CAPACITY_MIB, "memory_margin_limit_mib": 62000}
QWEN = "Qwen/Qwen2.5-3B-Instruct"
ONLY_HIP = ["HIP_VISIBLE_DEVICES"]
TRAINER = """
import fake_amd
stage("rollout")
with fake_amd.hold(56000):
    time.sleep(0.5)
    if config.get("oom"):
        sys.exit("torch.OutOfMemoryError: HIP out of memory. Tried to allocate 2.00 GiB.")
    step(1)
"""


@pytest.fixture
def amd(tmp_path, monkeypatch):
    tree = FakeAmd(tmp_path).create()
    monkeypatch.setenv("RLVRAM_SYSFS_ROOT", str(tree.root))
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "3,1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1")
    monkeypatch.delenv("HIP_VISIBLE_DEVICES", raising=False)
    return tree


def shown(folder):
    return sorted(map(json.loads, (folder / "shown.jsonl").read_text().splitlines()))


def test_a_campaign_is_audited_and_its_export_calibrates_an_amd_gpu(amd, tmp_path):
    rows = [
        {"configuration_id": "fits", "vllm_gpu_memory_utilization": 0.5},
        {"configuration_id": "fails", "vllm_gpu_memory_utilization": 0.95, "oom": True},
    ]
    rows = [row | {"gpu_count": 1} for row in rows]
    keys = {"model": QWEN, "configurations": rows, "cap": {"max_concurrent_allocations": 2}}
    protocol, out = write_protocol(tmp_path, TRAINER, **keys, **ON_AMD), tmp_path / "out"
    rlvram("run", protocol, "--out", out, "--executor", "local")
    audit = rlvram_json("audit", out)
    slots = {slot["configuration_id"]: slot for slot in audit["slots"]}
    assert (audit["ok"], audit["device"], slots["fails"]["reason"]) == (True, "amd", "gpu_memory")
    assert (slots["fits"]["state"], slots["fits"]["peak_mib"]) == ("within_margin", 56011)
    assert shown(tmp_path) == [[[1], ONLY_HIP], [[3], ONLY_HIP]]
    assert {s["devices"][0]["uuid"] for s in slots.values()} == {amd.uuid(1), amd.uuid(3)}

    rlvram("report", out, "--out", tmp_path / "report.html")
    assert "56,011" in (tmp_path / "report.html").read_text()
    rlvram("export", out, "--out", tmp_path / "tables")
    table = tmp_path / "tables/configurations.csv"
    exported = csv.DictReader(table.read_text().splitlines())
    assert {row["accelerator"] for row in exported} == {"AMD Instinct MI250X"}

    def peak_mib(accelerator, *own):
        settings = {"gpus": 1, "vllm_gpu_memory_utilization": 0.5, "accelerator": accelerator}
        return predict(model=QWEN, calibrate=own, **settings)[0].peak_mib

    assert peak_mib("MI250X") < 54000
    assert peak_mib("MI250X", table) == pytest.approx(56011, abs=500)
    assert peak_mib("A100", table) == peak_mib("A100")
    assert {row.accelerator for row in load_plan(protocol).configurations.values()} == {"AMD GPU"}


@pytest.mark.slurm
def test_a_slurm_job_runs_on_the_gpus_that_slurm_gave_it(amd, tmp_path, slurm):
    keys = {"accelerator": "MI250X", "allocation_gpus": 2, **ON_AMD}
    rows = [{"configuration_id": "two", "gpu_count": 2}]
    protocol = write_protocol(tmp_path, TRAINER, configurations=rows, **keys)
    audit = rlvram_json("run", protocol, "--out", tmp_path / "out", "--executor", "slurm")
    assert outcomes(audit) == [("within_margin", "completed")]
    assert shown(tmp_path) == [[[0, 1], ONLY_HIP]]  # and not the submitter's 3 and 1


def test_a_node_of_another_model_or_vendor_is_refused(amd, tmp_path):
    protocol = write_protocol(tmp_path, accelerator="MI210", **ON_AMD)
    doctor = ("doctor", protocol, "--executor", "local", "--out", tmp_path / "out")
    assert "has AMD Instinct MI250X" in str(rlvram_json(*doctor, exit_code=None))
    elsewhere = os.environ | {"RLVRAM_SYSFS_ROOT": str(tmp_path)}
    assert "no AMD GPU" in rlvram("run", protocol, env=elsewhere, exit_code=2).stderr


@pytest.mark.parametrize(
    ("line", "used"),
    [(":", [3, 1]), ("export HIP_VISIBLE_DEVICES=0", [3]), ("export CUDA_VISIBLE_DEVICES=1", [1])],
)
def test_measure_finds_the_vendor_and_a_script_keeps_its_gpus(
    amd, tmp_path, monkeypatch, line, used
):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setenv("PYTHONPATH", str(Path(fake_amd.__file__).parent))
    program = "import fake_amd, time\nwith fake_amd.hold(700): time.sleep(0.5)"
    measured = measure(["sh", "-c", f'{line}; "$0" -c "$1"', sys.executable, program]).as_json()
    assert (measured["device"], measured["peak_mib"]) == ("amd", 700 + IDLE_MIB)
    assert [gpus for gpus, _ in shown(tmp_path)] == [used]
    assert rlvram_json("measure", "--", "true", exit_code=None)["device"] == "amd"


def test_fit_init_and_suggest_write_the_vendor(amd, tmp_path):
    write_script(tmp_path)
    found = rlvram_json("fit", "run.sh", "--dry-run", cwd=tmp_path)["protocol"]
    assert (found["device"], found["accelerator"]) == ("amd", "AMD Instinct MI250X")
    for *words, name in (
        ("init", "--capacity-mib", 196592, "grid.yaml"),
        ("init", "--script", "run.sh", "script.yaml"),
        ("suggest", "--model", QWEN, "--gpus", 1, "--out", "suggested.json"),
    ):
        rlvram(*words, name, "--accelerator", "MI300X", cwd=tmp_path)
        assert load_plan(tmp_path / name).protocol.device == "amd"


def test_a_container_gets_rocm_and_no_wrapper_brings_a_rival_variable_back(amd, tmp_path):
    trainer = make_trainer(tmp_path, site={"container": {"image": "verl.sif"}}, **ON_AMD)
    argv = trainer.invocation(make_run(trainer, tmp_path, HIP_VISIBLE_DEVICES="3")).argv
    assert ("--rocm" in argv, "--nv" in argv, "HIP_VISIBLE_DEVICES=3" in argv) == (1, 0, 1)
    site = Site(wrapper=["env", "ROCR_VISIBLE_DEVICES=0"])
    run = wrap(site, ["env"], cwd=tmp_path, variables={"HIP_VISIBLE_DEVICES": "3"})
    said = subprocess.check_output(run.argv, env=process_environment(site, run), text=True)
    assert [name for name in VARIABLES if f"{name}=" in said] == ONLY_HIP


@pytest.mark.verl
@pytest.mark.slow
def test_a_scripts_own_lists_of_gpus_do_not_reach_verl(amd, tmp_path):
    write_script(tmp_path, "export ROCR_VISIBLE_DEVICES=0 CUDA_VISIBLE_DEVICES=0", entry="entry")
    (tmp_path / "site.json").write_text(json.dumps(write_stand_in(tmp_path)))
    (tmp_path / "fake_gpu.py").write_text("hold = until_sampled = lambda *_: None")
    protocol = write_script_protocol(tmp_path, **ON_AMD)
    options = "--executor", "local", "--site", tmp_path / "site.json", "--out", tmp_path / "out"
    rlvram("run", protocol, *options, exit_code=None)
    environment = json.loads((tmp_path / "environment.json").read_text())
    assert [environment.get(name) for name in VARIABLES] == [None, "3", None]


def in_payload(program, **variables):
    environment = os.environ | variables | {"PYTHONPATH": str(PAYLOAD)}
    argv = [sys.executable, "-c", program]
    return subprocess.run(argv, env=environment, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("buses", "is_refused"),
    [([0xC6, 0xC1], False), ([0xC6, 0xD1], True), ([], True), ([0, 0], False), ([0], True)],
)
def test_the_trainer_ends_unless_torch_shows_the_sampled_gpus(amd, buses, is_refused):
    """A bus of 0 stands for a torch that gives no addresses."""
    program = f"""
import sys, rlvram_evidence
from types import SimpleNamespace as Fields
gpus = [Fields(pci_domain_id=0, pci_bus_id=b, pci_device_id=0) if b else Fields() for b in {buses}]
cuda = Fields(device_count=gpus.__len__, get_device_properties=gpus.__getitem__)
sys.modules["torch"] = Fields(cuda=cuda)
rlvram_evidence.check_gpu_uuids()
"""
    done = in_payload(program, RLVRAM_GPU_UUIDS=f"{amd.uuid(3)},{amd.uuid(1)}")
    assert (done.returncode, "ROCm shows" in done.stderr) == (2 * is_refused, is_refused)


@pytest.mark.slurm
def test_an_apu_costs_no_claim(amd, tmp_path, slurm):
    for n in range(4):
        fake_amd.write(amd.device(n) / "device", "0x74a0")
    protocol, out = write_protocol(tmp_path, TRAINER, **ON_AMD), tmp_path / "out"
    rlvram("run", protocol, "--out", out, "--executor", "slurm", "--no-wait")
    slurm.wait_until_empty()
    [end] = History(open_campaign(out)).ends.values()
    assert (end["took_claim"], end["reason"]) == (False, "wrong_node")
    assert "APUs" in end["detail"]
