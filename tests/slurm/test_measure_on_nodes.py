"""`measure` in a job of two nodes, and the pages and tables of what it leaves."""

import csv
import json
import os
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
from support import fake_gpu
from support.campaigns import RLVRAM, rlvram_json, wait_for, write_protocol
from support.nvml import RESERVED_MIB
from support.reports import page_of, words

from rlvram.estimate.metadata.model_metadata import known_models
from rlvram.estimate.observations import own_observations
from rlvram.estimate.predict import read_cases
from rlvram.monitors.process_tree import JobProcesses, read_kernel_file
from rlvram.protocols.errors import InputError
from rlvram.protocols.planning.load import load_plan
from rlvram.results.export.tables import export_tables
from rlvram.results.store.campaign import ensure_campaign

on_two_nodes = pytest.mark.xdist_group("two-nodes")
AN_HOUR_AHEAD = "import time\nreal = time.time\ntime.time = lambda: real() + 3600\n"
# One task for each GPU. The first reports the steps, and the last holds the most in step 2.
TASK = """
import os, pathlib, runpy, sys, time
gpus = runpy.run_path(sys.argv[1])
def hold(mib):
    gpu = int(os.environ["SLURM_LOCALID"])
    gpus["set_hold"](os.environ[gpus["STATE_VARIABLE"]], os.getpid(), [gpu], mib)
    time.sleep(0.5)
def after(name):
    while not os.path.exists(name):
        time.sleep(0.05)
rank = os.environ["SLURM_PROCID"]
hold(9000)
if rank == "0":
    gpus["step"](1)
    time.sleep(0.3)
    pathlib.Path("first").touch()
    after("second")
    gpus["step"](2)
if rank == "3":
    after("first")
    hold(30000)
    hold(None)
    pathlib.Path("second").touch()
"""


def submit(two_nodes, folder, *lines, gpus=("--gpus-per-node=2",)):
    script = "\n".join(["#!/bin/sh", *lines, ""])
    return two_nodes.run("sbatch", "--parsable", "--nodes=2", *gpus, input=script, cwd=folder)


def measure(*arguments):
    return shlex.join(map(str, [*RLVRAM, "measure", *arguments]))


def samplers(two_nodes, folder):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            ours = process.environ().get("SLURM_CONF") == two_nodes.variables["SLURM_CONF"]
            is_sampling = any("sampling" in word for word in process.cmdline())
            if is_sampling and (ours or str(folder) in " ".join(process.cmdline())):
                found.append(process)
    return found


def find_known_model(name, revision):
    return known_models()[name]


def table(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.mark.slurm
@on_two_nodes
def test_the_peak_of_the_users_own_step_on_the_second_node(tmp_path, two_nodes, node_gpus):
    (tmp_path / "clock").mkdir()
    (tmp_path / "clock/sitecustomize.py").write_text(AN_HOUR_AHEAD)
    two_nodes.export("node1", node_gpus[1].variables | {"PYTHONPATH": tmp_path / "clock"})
    command = measure("--out", "m", "--", "srun", sys.executable, "-c", TASK, fake_gpu.__file__)
    gpus = ("--ntasks-per-node=2", "--gpus-per-task=1")
    submit(two_nodes, tmp_path, f"{command} >printed 2>&1", gpus=gpus)
    two_nodes.wait_until_empty()
    folder, peak_mib = tmp_path / "m", 30000 + RESERVED_MIB
    printed = (tmp_path / "printed").read_text()
    assert "within_margin (completed): peak 30,490 MiB" in printed
    assert "Node node1: up to 30,490 MiB on GPU 1" in printed
    assert samplers(two_nodes, tmp_path) == []

    status = rlvram_json("status", folder)
    assert [(n["name"], n["peak_mib"]) for n in status["nodes"]] == [
        ("node0", 9000 + RESERVED_MIB),
        ("node1", peak_mib),
    ]
    assert status["growth"]["step_peaks_mib"] == {"1": 9000 + RESERVED_MIB, "2": peak_mib}

    page = page_of(folder, tmp_path)
    assert "The highest sample was on GPU 1 of node1." in words(page)
    assert "node0, node1" in words(page, "provenance")
    assert "4 × NVIDIA A100" in words(page, "provenance")

    export_tables(folder, tmp_path / "tables")
    [attempt] = table(tmp_path / "tables/attempts.csv")
    columns = ("gpu_count", "gpu_nodes", "peak_node", "peak_gpu")
    assert [attempt[name] for name in columns] == ["4", "node0 node0 node1 node1", "node1", "1"]
    second = table(tmp_path / "tables/steps.csv")[1]
    assert float(second["gpu/3/allocated_memory"]) == peak_mib / 1024

    (folder / "run.node-2/log.txt").write_text("edited")
    status = rlvram_json("status", folder)
    assert (status["reason"], status["peak_mib"]) == ("evidence_changed", None)


@pytest.mark.slurm
@on_two_nodes
def test_a_lost_node_is_missing_and_the_command_goes_on(tmp_path, two_nodes, node_gpus):
    waits = "touch begun; until [ -e go ]; do sleep 0.1; done; touch done"
    submit(two_nodes, tmp_path, f"{measure('--json', '--', 'sh', '-c', waits)} >result")
    wait_for((tmp_path / "begun").exists)
    assert list(tmp_path.glob(".rlvram-*/run.node-2/started.json"))
    [waiting] = [process for process in samplers(two_nodes, tmp_path) if process.name() == "sh"]
    waiting.kill()
    (tmp_path / "go").touch()
    two_nodes.wait_until_empty()
    result = json.loads((tmp_path / "result").read_text())
    assert (result["state"], result["reason"]) == ("unresolved", "missing_node")
    assert [node["missing"] for node in result["nodes"]] == [False, True]
    assert (tmp_path / "done").exists()
    assert not list(tmp_path.glob(".rlvram-*"))


@pytest.mark.slurm
@on_two_nodes
def test_a_node_with_no_driver_and_a_node_alone(tmp_path, two_nodes, node_gpus):
    node_gpus[1].fail_init()
    submit(
        two_nodes,
        tmp_path,
        f"{measure('--out', 'all', '--', 'true')} &",
        f"{measure('--out', 'flag', '--this-node', '--', 'true')} &",
        f"srun --overlap {measure('--out', 'task', '--', 'true')}",
        "wait",
    )
    two_nodes.wait_until_empty()
    page = words(page_of(tmp_path / "all", tmp_path))
    assert "unresolved: missing node" in page
    assert "node1: No sampler started there: no NVIDIA GPU can be reached" in page
    assert "The peak may have been on that node." in page
    for name in ("flag", "task"):
        assert [path.name for path in (tmp_path / name).iterdir()] == ["run"]


def test_an_export_keeps_its_nodes_for_predict_and_calibrate(tmp_path):
    rows = [{"configuration_id": "only", "model_id": "Qwen/Qwen2.5-3B-Instruct", "gpu_count": 4}]
    protocol = write_protocol(tmp_path, configurations=rows, allocation_nodes=2, allocation_gpus=4)
    ensure_campaign(tmp_path / "out", load_plan(protocol), rehearsal=False)
    export_tables(tmp_path / "out", tmp_path / "tables")
    path = tmp_path / "tables/configurations.csv"
    path.write_text(path.read_text().replace("unresolved", "memory_failure"))
    [predicted] = read_cases(path, [], {}, find_known_model)
    [observed] = own_observations([path], find_known_model)
    assert (predicted.stack.nodes, observed.case.stack.nodes) == (2, 2)

    path.write_text(path.read_text().replace(",2,False,True,", ",3,False,True,"))
    with pytest.raises(InputError, match="allocation_nodes"):
        read_cases(path, [], {}, find_known_model)


def test_a_node_that_cannot_see_the_folder_says_so(tmp_path):
    place = {"root": str(tmp_path), "folder": "run.node-2", "source": {"kind": "nvidia"}}
    task = [sys.executable, "-m", "rlvram.orchestrator.nodes.sampling_task"]
    done = subprocess.run(task, input=f"{json.dumps(place)}\n", capture_output=True, text=True)
    assert "Give --out a folder that every node mounts" in done.stderr


@pytest.mark.parametrize(("job_id", "is_ours"), [("71", True), ("7", False), ("712", False)])
def test_only_the_jobs_own_processes_are_ours(job_id, is_ours):
    if b"/job_" in read_kernel_file("/proc/self/cgroup"):
        pytest.skip("the tests themselves run in a Slurm job")
    # The child has no environment of its own, like a worker of Ray's.
    argv = [shutil.which("sh"), "-c", "env -i sh -c 'echo $$; read line'; true"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(argv, env=os.environ | {"SLURM_JOB_ID": job_id}, **pipes) as parent:
        child = int(parent.stdout.readline())
        assert JobProcesses(child, "71").contains(child) is is_ours


def test_a_process_that_is_ending_is_not_yet_taken_for_a_foreign_one():
    with subprocess.Popen(["true"], env={"SLURM_JOB_ID": "71"}) as ended:
        os.waitid(os.P_PID, ended.pid, os.WEXITED | os.WNOWAIT)
        assert JobProcesses(ended.pid, "71").contains(ended.pid) is None
