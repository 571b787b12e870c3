"""What real clusters do differently: GPUs by socket or by whole node, names, cgroups, mounts."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import two_nodes as two_node_support
from support.campaigns import RLVRAM, launches, outcomes, write_protocol
from support.scripts import write_script, write_script_protocol

from rlvram.launch.trainer import NodePlace
from rlvram.monitors import process_tree
from rlvram.monitors.process_tree import JobProcesses
from rlvram.orchestrator.nodes.session import open_node_session
from rlvram.protocols.planning.load import load_plan
from rlvram.results.store.campaign import ensure_campaign
from rlvram.slurm.site import Site, scratch_root

on_two_nodes = pytest.mark.xdist_group("two-nodes")
# Stands for Debian's /etc/hosts, in which a machine's own name is 127.0.1.1.
OWN_NAME_IS_LOOPBACK = """
import socket
resolve = socket.gethostbyname
socket.gethostbyname = lambda name: "127.0.1.1" if name == "10.99.0.1" else resolve(name)
"""
RENDEZVOUS = """
import socket
hold(9000)
head = os.environ["RLVRAM_HEAD_ADDRESS"], 29500
if os.environ["RLVRAM_NODE_RANK"] == "0":
    server = socket.create_server(head)
    open("listening", "w")
    server.settimeout(30)
    server.accept()
else:
    assert os.environ["CUDA_VISIBLE_DEVICES"] == os.environ["SLURM_STEP_GPUS"][:3] == "0,1"
    while not os.path.exists("listening"):
        time.sleep(0.05)
    socket.create_connection(head)
time.sleep(0.5)
until_sampled()
step(1)
"""
GPUS_OF_OUR_STEP = """
import subprocess
from rlvram.slurm.job_nodes import gpus_by_node, srun_on
srun = srun_on("node0", None, gpus_by_node()["node0"])
subprocess.run([*srun, "printenv", "CUDA_VISIBLE_DEVICES", "SLURM_GPUS_PER_NODE"])
"""


@pytest.mark.slurm
@on_two_nodes
def test_whole_nodes_whose_head_resolves_to_loopback(tmp_path, two_nodes, node_gpus):
    (tmp_path / "hosts").mkdir()
    (tmp_path / "hosts/sitecustomize.py").write_text(OWN_NAME_IS_LOOPBACK)
    two_nodes.export("node0", node_gpus[0].variables | {"PYTHONPATH": tmp_path / "hosts"})
    site = {"gpu_request": "none", "sbatch_options": ["exclusive"]}
    (tmp_path / "site.json").write_text(json.dumps(site))
    keys = {"configurations": [{"gpu_count": 4}], "allocation_nodes": 2, "allocation_gpus": 4}
    protocol, out = write_protocol(tmp_path, RENDEZVOUS, **keys), tmp_path / "out"
    options = "--executor=slurm", "--no-wait", "--out", out, "--site", tmp_path / "site.json"
    two_nodes.run(*RLVRAM, "run", protocol, *options)
    two_nodes.wait_until_empty()
    audit = json.loads(two_nodes.run(*RLVRAM, "audit", "--json", out, check=False))
    assert outcomes(audit) == [("within_margin", "completed")]
    assert len(launches(protocol)) == 2


@pytest.mark.slurm
def test_a_step_gets_the_gpus_of_a_socket_on_which_the_job_has_no_core(tmp_path_factory):
    """Slurm 22.05 looks at sockets only in a job of one node; later releases do so in any."""
    if reason := two_node_support.unavailable():
        pytest.skip(reason)
    folder = tmp_path_factory.mktemp("sockets")
    script = f"""#!/bin/sh
srun --overlap printenv CUDA_VISIBLE_DEVICES
{shlex.join([sys.executable, "-c", GPUS_OF_OUR_STEP])}
"""
    options = "--nodelist=node0", "--gpus-per-node=8", "--output=printed", "--error=complaints"
    with two_node_support.two_node_slurm(folder, two_sockets=True) as slurm:
        slurm.run("sbatch", *options, input=script, cwd=folder)
        slurm.wait_until_empty()
    plain, ours, request = (folder / "printed").read_text().split()
    assert (len(plain.split(",")), len(ours.split(",")), request) == (6, 8, "8")


@pytest.mark.slurm
@on_two_nodes
@pytest.mark.parametrize("short", [0, 1], ids=["head", "other"])
def test_measure_gives_no_label_if_it_cannot_open_a_gpu_of_the_job(
    tmp_path, two_nodes, node_gpus, short
):
    name = two_nodes.names[short]
    node_gpus[short].set_gpu_count(1)  # as in the device cgroup of a step with one of the GPUs
    two_nodes.export(name, node_gpus[short].variables | {"CUDA_VISIBLE_DEVICES": 0})
    command = shlex.join(map(str, [*RLVRAM, "measure", "--json", "--", "touch", "done"]))
    options = "--nodes=2", "--gpus-per-node=2", f"--wrap={command} >result"
    two_nodes.run("sbatch", *options, cwd=tmp_path)
    two_nodes.wait_until_empty()
    result = json.loads((tmp_path / "result").read_text())
    assert (result["state"], result["reason"]) == ("unresolved", "missing_node")
    assert f"{name}: Only 1 of the job's 2 GPUs" in result["detail"]
    assert (tmp_path / "done").exists()


SCOPE = "0::/system.slice/slurmstepd.scope"


@pytest.mark.parametrize(
    ("own", "theirs", "job_variable", "is_ours"),
    [
        (f"{SCOPE}/sEKNKTV3WPV500/step_0/user", f"{SCOPE}/sEKNKTV3WPV500/step_1/user", "", True),
        (f"{SCOPE}/sEKNKTV3WPV500/step_0/user", f"{SCOPE}/s5K1KKYAYG5D00/step_1/user", "71", False),
        (f"{SCOPE}/job_71/step_batch/user", f"{SCOPE}/job_71/step_1/user/task_0", "", True),
        (f"{SCOPE}/job_71/step_batch/user", f"{SCOPE}/job_712/step_1/user", "71", False),
        ("0::/user.slice", "5:memory:/slurm/uid_7/job_71/step_0\n0::/", "", True),
        ("0::/user.slice", f"{SCOPE}/sEKNKTV3WPV500/step_1/user", "71", True),
        ("0::/user.slice", "0::/user.slice", "", False),
    ],
)
def test_a_jobs_processes_are_known_by_their_cgroup(
    monkeypatch, own, theirs, job_variable, is_ours
):
    read = process_tree.read_kernel_file
    with subprocess.Popen(
        ["cat"], stdin=subprocess.PIPE, env={"SLURM_JOB_ID": job_variable}
    ) as cat:
        texts = {"/proc/self/cgroup": own.encode(), f"/proc/{cat.pid}/cgroup": theirs.encode()}
        monkeypatch.setattr(process_tree, "read_kernel_file", lambda p: texts.get(p) or read(p))
        assert JobProcesses(cat.pid, "71").contains(cat.pid) is is_ours


def mount_noexec(monkeypatch, *folders):
    def statvfs(path):
        return SimpleNamespace(f_flag=os.ST_NOEXEC if str(path) in map(str, folders) else 0)

    monkeypatch.setattr(os, "statvfs", statvfs)


def test_the_usual_scratch_folder_is_one_that_can_hold_programs(monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", "/tmp")
    assert scratch_root(Site()) == Path("/tmp")
    mount_noexec(monkeypatch, "/tmp")
    assert scratch_root(Site()) == Path("/var/tmp")


@pytest.mark.parametrize("is_script", [True, False])
def test_a_noexec_scratch_folder_fails_the_node_if_code_runs_from_it(
    tmp_path, monkeypatch, is_script
):
    write_script(tmp_path)
    protocol = write_script_protocol(tmp_path) if is_script else write_protocol(tmp_path)
    campaign = ensure_campaign(tmp_path / "out", load_plan(protocol), rehearsal=True)
    with open_node_session(campaign, Site(scratch_root=str(tmp_path)), NodePlace()) as node:
        assert node.node_problems() == []
        mount_noexec(monkeypatch, tmp_path)
        fixes = [problem.fix for problem in node.node_problems()]
    assert ["scratch_root" in fix for fix in fixes] == ([True] if is_script else [])
