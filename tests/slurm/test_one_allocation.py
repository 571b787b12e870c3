"""A search in one allocation on a real Slurm: in a job of its own, or in the user's."""

import json
import os
import shlex
import signal
import subprocess

import pytest
from support.campaigns import RLVRAM, launches, rlvram, rlvram_json, wait_for, write_protocol
from support.scripts import write_script
from support.slurm import FAR

from rlvram.orchestrator.placement import Placement, within_slurm_limit
from rlvram.protocols.errors import InputError
from rlvram.protocols.planning.load import load_plan
from rlvram.results.store.campaign import open_campaign
from rlvram.results.store.history import History
from rlvram.results.store.records import finish_order
from rlvram.slurm.site import Site

pytestmark = [pytest.mark.slurm, pytest.mark.nvml]

TRAINER = """
with open("jobs.txt", "a") as jobs:
    print(os.environ["SLURM_JOB_ID"], os.environ["SLURMD_NODENAME"], file=jobs)
hold(20000)
until_sampled()
while os.path.exists("wait"):
    time.sleep(0.05)
if config["size"] > 1:
    sys.exit(OUT_OF_MEMORY)
step(1)
"""


def write_search(folder, **keys):
    """Two runs: one that fits, and one that does not."""
    return write_protocol(
        folder,
        TRAINER,
        {"wall_minutes_per_allocation": 30},
        design="search",
        search={"maximize": "size", "max_runs": 4, "one_allocation": True},
        configurations=[{"configuration_id": f"s{size}", "size": size} for size in (1, 2)],
        **keys,
    )


def run_words(protocol, *options):
    return [*RLVRAM, "run", protocol, "--out", protocol.parent / "out", "--json", *options]


def places(protocol):
    """The job and the node of each trainer's process."""
    return {tuple(line.split()) for line in (protocol.parent / "jobs.txt").read_text().splitlines()}


def history(protocol):
    return History(open_campaign(protocol.parent / "out"))


def test_inside_salloc_it_runs_on_the_node_and_neither_queues_nor_bills_a_job(
    slurm, nvml, tmp_path
):
    protocol = write_search(tmp_path)
    words = run_words(protocol, "--executor", "slurm")
    found = json.loads(slurm.run("salloc", "--gpus=2", "--time=10", *words))
    assert (found["ok"], found["answer"]["configuration_id"]) == (True, "s1")
    [submission] = history(protocol).submissions.values()
    assert places(protocol) == {(submission["inside_job"], "node0")}
    assert submission["wall_minutes"] in range(2, 11)
    [cost] = found["allocations"]
    assert cost["gpus"] == 1
    assert not history(protocol).accounts_by_key


def test_in_a_small_allocation_fit_says_so_or_asks_for_a_job(slurm, nvml, tmp_path):
    write_script(tmp_path, more="trainer.n_gpus_per_node=2")
    fit = [*RLVRAM, "fit", "run.sh", "--vary=actor_micro_batch=1", "--json"]
    commands = fit, [*fit, "--executor=slurm", "--dry-run"], [*fit, "--gpus=1", "--dry-run"]
    script = "; ".join(map(shlex.join, commands))
    said = slurm.run("srun", "--gpus=1", "--time=10", "bash", "-c", script, cwd=tmp_path)
    refused, queued, inside = map(json.loads, said.splitlines())
    assert "has 1 GPU on node0, but the search needs 2" in json.dumps(refused)
    assert not list(tmp_path.glob("fit-*"))
    assert (queued["inside_job"], queued["within_minutes"]) == (None, 120)
    assert any("a job of its own" in note for note in queued["notes"])
    assert inside["inside_job"]
    assert inside["within_minutes"] in range(2, 11)


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["NoDecay", "DenyOnLimit"])
def test_the_default_time_shrinks_to_that_of_the_qos(slurm, far, tmp_path, flags):
    name = f"brief{flags.lower()}"
    slurm.run("sacctmgr", "-i", "add", "qos", name, "MaxWall=30", f"Flags={flags}")
    slurm.run("sacctmgr", "-i", "modify", "cluster", FAR, "set", f"qos+={name}")
    plan, site = load_plan(write_search(tmp_path)), Site(cluster=FAR, qos=name)
    wait_for(lambda: far.run("sbatch", f"--qos={name}", "-Ht1", "--wrap=true", check=False))
    assert within_slurm_limit(plan, site, Placement("slurm", 120)).minutes == 30


def test_the_default_time_shrinks_to_the_partitions_and_a_stated_one_is_refused(slurm, tmp_path):
    plan, site = load_plan(write_search(tmp_path)), Site(partition="short")
    slurm.run("scontrol", "create", "PartitionName=short", "Nodes=node0", "MaxTime=45")
    try:
        assert within_slurm_limit(plan, site, Placement("slurm", 120)).minutes == 45
        assert within_slurm_limit(plan, site, Placement("slurm", 30)).minutes == 30
        with pytest.raises(InputError, match="--within 45m"):
            within_slurm_limit(plan, site, Placement("slurm", 120, is_stated=True))
    finally:
        slurm.run("scontrol", "delete", "PartitionName=short")


@pytest.mark.slow
@pytest.mark.parametrize("way", ["run", "sbatch", "batch job"])
def test_all_runs_share_one_job(slurm, nvml, tmp_path, way):
    protocol, out = write_search(tmp_path), tmp_path / "out"
    if way == "run":
        rlvram("run", protocol, "--out", out, "--executor", "slurm")
    else:
        script = rlvram("sbatch", protocol, "--out", out).stdout
        if way == "batch job":
            command = shlex.join(map(str, run_words(protocol)))
            script = f"#!/bin/bash\n#SBATCH --gpus=1\n#SBATCH --time=10\n{command}\n"
        slurm.run("sbatch", input=script, cwd=tmp_path)
    slurm.wait_until_empty()
    found = rlvram_json("audit", out)
    assert (found["answer"]["configuration_id"], len(launches(protocol))) == ("s1", 2)
    assert len(places(protocol)) == len(found["allocations"]) == 1


@pytest.mark.slow
def test_stopping_it_inside_salloc_ends_its_run_and_spares_the_allocation(slurm, nvml, tmp_path):
    protocol = write_search(tmp_path)
    (tmp_path / "wait").touch()
    script = f"{shlex.join(map(str, run_words(protocol)))}; squeue -ho %T -j $SLURM_JOB_ID >state"
    salloc = ["salloc", "--gpus=1", "--time=10", "bash", "-c", script]
    with subprocess.Popen(salloc, cwd=tmp_path, stdout=subprocess.DEVNULL):
        wait_for((tmp_path / "jobs.txt").exists)
        rlvram("stop", tmp_path / "out", "--now", "--reason", "test")
    assert (tmp_path / "state").read_text().strip() == "RUNNING"
    [run] = rlvram_json("audit", tmp_path / "out")["answer"]["unresolved_runs"]
    assert run["reason"] == "stopped"


@pytest.mark.slow
def test_ctrl_c_inside_salloc_lets_the_run_finish_and_starts_no_other(slurm, nvml, tmp_path):
    protocol = write_search(tmp_path)
    (tmp_path / "wait").touch()
    script = f"echo $$ >pid; exec {shlex.join(map(str, run_words(protocol)))}"
    salloc = ["salloc", "--gpus=1", "--time=10", "bash", "-c", script]
    with subprocess.Popen(salloc, cwd=tmp_path, stdout=subprocess.DEVNULL):
        try:
            wait_for((tmp_path / "jobs.txt").exists)
            os.kill(int((tmp_path / "pid").read_text()), signal.SIGINT)
            wait_for((tmp_path / "out" / finish_order(1)).exists)
        finally:
            (tmp_path / "wait").unlink()
    answer = rlvram_json("audit", tmp_path / "out")["answer"]
    assert (answer["startups"], answer["unresolved_runs"], answer["finished"]) == (1, [], False)


@pytest.mark.slow
@pytest.mark.xdist_group("two-nodes")
@pytest.mark.parametrize("nodes", [1, 2])
def test_inside_an_allocation_of_two_nodes_it_uses_those_that_it_needs(
    two_nodes, node_gpus, tmp_path, nodes
):
    protocol = write_search(tmp_path, allocation_nodes=nodes, allocation_gpus=2)
    salloc = "salloc", "--nodes=2", "--gpus-per-node=2", "--time=10"
    found = json.loads(two_nodes.run(*salloc, *run_words(protocol)))
    assert (found["ok"], found["answer"]["configuration_id"]) == (True, "s1")
    [submission] = history(protocol).submissions.values()
    assert places(protocol) == {(submission["inside_job"], n) for n in two_nodes.names[:nodes]}
