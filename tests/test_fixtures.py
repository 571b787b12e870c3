"""The fixtures behave as the tests that use them assume."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pynvml
import pytest
from support.nvml import RESERVED_MIB, TRAINER


@pytest.fixture
def handles(nvml):
    nvml.load_in_this_process()
    pynvml.nvmlInit()
    yield [pynvml.nvmlDeviceGetHandleByUUID(uuid) for uuid in nvml.uuids]
    pynvml.nvmlShutdown()


def used_mib(handle):
    return pynvml.nvmlDeviceGetMemoryInfo(handle).used >> 20


def listed(handle):
    processes = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
    return [(process.pid, process.usedGpuMemory >> 20) for process in processes]


@pytest.mark.nvml
def test_pynvml_describes_the_gpus(nvml, handles):
    nvml.set([3], name="NVIDIA H100", capacity_mib=81559, mig=True, base_mib=100)
    nvml.set([3], utilization_percent=7)
    gpu = pynvml.nvmlDeviceGetHandleByIndex(3)
    memory = pynvml.nvmlDeviceGetMemoryInfo(gpu, version=pynvml.nvmlMemory_v2)
    assert pynvml.nvmlDeviceGetCount() == len(set(nvml.uuids)) == 12
    assert pynvml.nvmlDeviceGetUUID(gpu) == nvml.uuids[3]
    assert pynvml.nvmlDeviceGetName(gpu) == "NVIDIA H100"
    assert pynvml.nvmlDeviceGetName(handles[0]) == "NVIDIA A100-SXM4-40GB"
    assert pynvml.nvmlDeviceGetMinorNumber(gpu) == 3
    assert pynvml.nvmlDeviceGetPciInfo(gpu).busId == "00000000:20:00.0"
    assert pynvml.nvmlDeviceGetMigMode(gpu) == [1, 1]
    assert (memory.total >> 20, memory.reserved >> 20, memory.used >> 20) == (81559, 490, 100)
    assert used_mib(gpu) == 590
    assert pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu == 7
    assert pynvml.nvmlDeviceGetPowerUsage(gpu) == 55_000
    assert pynvml.nvmlSystemGetDriverVersion() == "570.86.15"
    assert pynvml.nvmlSystemGetCudaDriverVersion() == 12080


@pytest.mark.nvml
def test_memory_is_held_only_while_the_trainer_lives(nvml, handles, tmp_path):
    events = tmp_path / "events"
    env = nvml.env | {"RLVRAM_GPU_UUIDS": ",".join(nvml.uuids[1:3]), "RLVRAM_EVENTS": str(events)}
    with subprocess.Popen([*TRAINER, "--mib=2000", "--seconds=60"], env=env) as trainer:
        try:
            while not events.exists() and trainer.poll() is None:
                time.sleep(0.02)
            assert [used_mib(gpu) - RESERVED_MIB for gpu in handles[:4]] == [0, 1000, 1000, 0]
            assert listed(handles[2]) == [(trainer.pid, 1000)]
        finally:
            trainer.kill()
        os.waitid(os.P_PID, trainer.pid, os.WEXITED | os.WNOWAIT)  # a zombie now
        assert (used_mib(handles[2]), listed(handles[2])) == (RESERVED_MIB, [])

    subprocess.run([*TRAINER, "--seconds=0"], env=env, check=True)
    written = [json.loads(line) for line in events.read_text().splitlines()[-3:]]
    assert [e.get("stage") or e["step"] for e in written] == ["rollout", "actor_update", 1]


@pytest.mark.nvml
def test_faults_begin_and_end_between_calls(nvml, handles):
    nvml.hold(os.getpid(), 64, [0])
    nvml.fail_memory([1])
    nvml.unsupport("power", "utilization", "processes")
    with pytest.raises(pynvml.NVMLError_GpuIsLost):
        used_mib(handles[1])
    for read in (pynvml.nvmlDeviceGetPowerUsage, pynvml.nvmlDeviceGetUtilizationRates, listed):
        with pytest.raises(pynvml.NVMLError_NotSupported):
            read(handles[0])
    nvml.heal()
    start = time.monotonic()
    nvml.block_memory(0.2)
    assert used_mib(handles[1]) == RESERVED_MIB
    assert time.monotonic() - start >= 0.2
    assert listed(handles[0]) == [(os.getpid(), 64)]


@pytest.mark.nvml
def test_a_subprocess_finds_the_library(nvml):
    nvml.set_gpu_count(2)
    code = "import pynvml; pynvml.nvmlInit(); print(pynvml.nvmlDeviceGetCount())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "2\n"


@pytest.mark.slurm
def test_slurm_runs_the_published_request_three_at_a_time(slurm, tmp_path):
    request = ["--gpus=4", "--cpus-per-task=64", "--mem=384G", "--array=0-3"]
    script = "srun printenv CUDA_VISIBLE_DEVICES; sleep 600"
    job = slurm.run("sbatch", "--parsable", *request, "--wrap", script, cwd=tmp_path)

    def given():
        return {path.read_text().strip() for path in tmp_path.glob("slurm-*.out")}

    def accounted():
        return slurm.run("sacct", "-nXP", "-j", job, "--state=RUNNING", "-o", "AllocTRES")

    deadline = time.monotonic() + 60
    while len(given() - {""}) < 3 or accounted().count("gres/gpu=4") < 3:
        assert time.monotonic() < deadline, (given(), accounted())
        time.sleep(0.2)
    assert given() == {"0,1,2,3", "4,5,6,7", "8,9,10,11"}
    assert sorted(slurm.jobs().values()) == ["PENDING", "RUNNING", "RUNNING", "RUNNING"]
    slurm.cancel_all()
    assert slurm.jobs() == {}


def test_tests_inherit_no_job_or_home_and_may_not_skip(tmp_path):
    shutil.copy(Path(__file__).with_name("conftest.py"), tmp_path)
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('absent')\n")
    (tmp_path / "test_inner.py").write_text(
        "import os, pytest\n"
        "def test_skipped(): pytest.skip()\n"
        "def test_clean():\n"
        "    assert not {'SLURM_JOB_ID', 'RLVRAM_SITE'} & set(os.environ)\n"
        f"    assert os.environ['HOME'] != {os.environ['HOME']!r}\n"
        f"    assert os.environ['HF_HOME'] == {os.environ['HF_HOME']!r}\n"
    )
    env = {"SLURM_JOB_ID": "1", "RLVRAM_SITE": "site.yaml", "RLVRAM_TESTS_NO_SKIP": "1"}
    env["PYTHONPATH"] = str(Path(__file__).parent)
    argv = [sys.executable, "-m", "pytest", "-q", "--continue-on-collection-errors"]
    done = subprocess.run(argv, cwd=tmp_path, env=os.environ | env, capture_output=True, text=True)
    assert "1 failed, 1 passed, 1 error" in done.stdout
