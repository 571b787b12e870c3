"""What verl on a CPU changes and refuses, and what keeps any run private. No Ray starts here."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from support import campaigns
from support.campaigns import outcomes, rlvram, rlvram_json
from support.verl import NEWEST, make_run, make_trainer, search_path, write_model, write_protocol

from rlvram.frameworks.verl import cpu
from rlvram.launch.environment import PAYLOAD, process_environment
from rlvram.protocols.errors import InputError
from rlvram.protocols.planning.load import SHIPPED

ON_HOST = {"device": "host", "allocation_gpus": 1, "device_capacity_mib": 9000}
ON_HOST |= {"memory_margin_limit_mib": 8500}
MANUAL = (Path(__file__).parents[2] / "docs/verl.md").read_text()
RIGHT = {"verl": "0.9.1", "vllm": "0.24.0+cpu", "torch": "2.11.0+cpu"}


def invocation(folder, **keys):
    trainer = make_trainer(folder, **keys)
    return trainer, trainer.invocation(make_run(trainer, folder))


def test_a_cpus_changes_are_in_the_manual_and_never_in_a_gpus_command(tmp_path):
    trainer, on_cpu = invocation(tmp_path, **ON_HOST)
    _, on_gpu = invocation(tmp_path, allocation_gpus=1)
    row = trainer.plan.configurations["c0"]
    changed = {word.partition("=")[0] for word in set(on_cpu.argv[1:]) - set(on_gpu.argv)}
    assert changed == set(cpu.settings(row))
    assert dict(on_cpu.variables.items() - on_gpu.variables.items()) == cpu.variables(row)
    assert (on_cpu.argv[0], on_gpu.argv[0]) == (str(cpu.PYTHON), sys.executable)
    names = [key.rpartition(".")[2] for key in changed] + list(cpu.variables(row))
    assert [name for name in names if name not in MANUAL] == []


def test_no_site_or_shell_puts_a_run_on_the_nodes_network(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "the shell's")
    site = {"environment": {"NCCL_SOCKET_IFNAME": "ib0", "RAY_AUTH_MODE": "disabled"}}
    trainer, command = invocation(tmp_path, site=site)
    environment = process_environment(trainer.site, command)
    assert (environment["NCCL_SOCKET_IFNAME"], environment["RAY_AUTH_MODE"]) == ("lo", "token")
    assert "RAY_AUTH_TOKEN" not in environment
    assert environment["HOME"] == str(Path.home())


@pytest.mark.verl
def test_torchs_store_listens_on_loopback_and_can_be_opened_twice(tmp_path):
    program = """
import psutil, socket, sys, torch.distributed, rlvram_patches, rlvram_verl.privacy
rlvram_verl.privacy.keep_private(rlvram_patches.Patches())
with socket.create_server(("127.0.0.1", 0)) as free:
    url = f"tcp://127.0.0.1:{free.getsockname()[1]}"
stores = [next(torch.distributed.rendezvous(url, 0, 1)) for _ in range(2)]
print([c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"])
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=PAYLOAD, capture_output=True)
    assert done.stdout == b"['127.0.0.1']\n", done.stderr


def test_a_missing_environment_is_refused_with_its_fix(tmp_path, monkeypatch):
    monkeypatch.setattr(cpu, "PYTHON", tmp_path / "verl-cpu/bin/python")
    trainer = make_trainer(tmp_path, **ON_HOST)
    assert "bootstrap prepare" in trainer.missing_inputs()[0].fix
    with pytest.raises(InputError, match="holds no environment"):
        trainer.probe()


@pytest.mark.parametrize(
    ("versions", "free_mib", "cause"),
    [
        ({}, 8000, ""),
        ({"vllm": "0.24.0"}, 8000, "has vllm 0.24.0, but verl on a CPU needs 0.24.0+cpu."),
        ({"verl": "0.8.0"}, 8000, "has verl 0.8.0, but verl on a CPU needs 0.9.1."),
        ({}, 7999, "has 7,999 MiB of memory free, but verl on a CPU needs 8,000."),
    ],
)
def test_a_machine_that_could_not_finish(tmp_path, monkeypatch, versions, free_mib, cause):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=free_mib << 20))
    trainer = make_trainer(tmp_path, **ON_HOST)
    problems = cpu.machine_problems(trainer.plan, "python", RIGHT | versions)
    assert "".join(problem.cause for problem in problems) == cause


def test_plan_refuses_a_capacity_that_ray_alone_would_pass(tmp_path):
    small = ON_HOST | {"device_capacity_mib": 4000, "memory_margin_limit_mib": 3000}
    assert "8,000 MiB" in rlvram("plan", write_protocol(tmp_path, **small), exit_code=2).stderr


@pytest.mark.verl
def test_a_mismatched_environment_takes_no_claim(tmp_path):
    protocol = write_protocol(
        tmp_path,
        [{"workload_id": "sums"}],
        model=str(write_model(tmp_path / "model")),
        workloads={"sums": {"train": str(SHIPPED / "sums.parquet")}},
        **ON_HOST,
    )
    site = {"python": sys.executable, "environment": {"PYTHONPATH": search_path(tmp_path, NEWEST)}}
    (tmp_path / "site.json").write_text(json.dumps(site))
    options = ("--site", tmp_path / "site.json", "--out", tmp_path / "out")
    done = rlvram("run", protocol, *options, exit_code=None)
    assert done.returncode
    assert "on a CPU needs 0.24.0+cpu" in " ".join((done.stdout + done.stderr).split())
    assert list(tmp_path.glob("out/claims/*/claim.json")) == []


def test_the_quickstarts_sums_are_right():
    rows = pytest.importorskip("pyarrow.parquet").read_table(SHIPPED / "sums.parquet").to_pylist()
    assert len(rows) == 64
    for row in rows:
        terms = map(int, re.findall(r"\d+", row["prompt"][0]["content"]))
        assert row["reward_model"]["ground_truth"] == str(sum(terms))


def test_a_run_ended_at_its_capacity_leaves_no_shared_memory(tmp_path):
    trainer = """
        from multiprocessing.shared_memory import SharedMemory
        segment = SharedMemory(create=True, size=4096)
        open("segment.txt", "w").write(segment.name)
        time.sleep(1)
        block = b"x" * (400 << 20)
        time.sleep(60)
    """
    limits = {"device_capacity_mib": 200, "memory_margin_limit_mib": 150}
    protocol = campaigns.write_protocol(tmp_path, trainer, device="host", **limits)
    audit = rlvram_json("run", protocol, "--out", tmp_path / "out")
    assert outcomes(audit) == [("memory_failure", "over_capacity")]
    assert not Path("/dev/shm", (tmp_path / "segment.txt").read_text()).exists()


@pytest.mark.verl
@pytest.mark.parametrize(("gpus", "refused"), [(1, False), (2, True)])
def test_older_verl_is_refused_where_this_peft_would_lose_its_adapters(tmp_path, gpus, refused):
    site = {"environment": {"PYTHONPATH": search_path(tmp_path, "0.8.0")}}
    trainer = make_trainer(tmp_path, [{"gpu_count": gpus}], site)
    if refused:
        with pytest.raises(InputError, match="no adapters"):
            trainer.probe()
    else:
        assert trainer.probe()["verl"] == "0.8.0"


def test_only_0_7_gets_a_bucket_that_holds_the_embedding(tmp_path):
    model = write_model(tmp_path / "model")
    (model / "config.json").write_text('{"vocab_size": 152064, "hidden_size": 3584}')
    trainer = make_trainer(tmp_path, [{"gpu_count": 1}], model=str(model))
    for version, buckets in (("0.7.1", ["2079"]), ("0.8.0", [])):
        words = trainer.overrides(make_run(trainer, tmp_path, version=version))
        assert [word.partition("=")[2] for word in words if "bucket_megabytes" in word] == buckets


@pytest.mark.verl
def test_a_workers_peak_is_never_below_an_earlier_reading(tmp_path):
    code = """if True:
        import psutil, resource
        from types import SimpleNamespace as N
        from rlvram_verl.cpu import CpuPlatform
        device = CpuPlatform.device_module
        sizes_kib, kernel_peaks_kib = [900, 800, 950, 700, 600], [850, 850, 850, 1000]
        psutil.Process.memory_info = lambda _: N(rss=sizes_kib.pop(0) << 10)
        resource.getrusage = lambda _: N(ru_maxrss=kernel_peaks_kib.pop(0))
        reads = [device.memory_allocated, *[device.max_memory_allocated] * 4]
        print(*(read() >> 10 for read in reads))
    """
    variables = os.environ | {"PYTHONPATH": f"{PAYLOAD}:{search_path(tmp_path, NEWEST, ())}"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=variables, text=True)
    assert printed.splitlines()[-1] == "900 900 950 950 1000"
