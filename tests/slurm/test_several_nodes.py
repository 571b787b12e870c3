"""Campaigns on a real Slurm of two nodes, each in its own network namespace."""

import json
import os
from contextlib import suppress
from dataclasses import replace

import psutil
import pytest
from support.campaigns import (
    RLVRAM,
    launches,
    outcomes,
    rlvram,
    rlvram_json,
    wait_for,
    write_protocol,
)
from support.nvml import RESERVED_MIB

from rlvram.results.run.evidence import read_evidence
from rlvram.results.run.result import run_result
from rlvram.results.store.campaign import open_campaign
from rlvram.results.store.history import History

on_two_nodes = pytest.mark.xdist_group("two-nodes")
TWO = {"allocation_nodes": 2, "allocation_gpus": 4}
# The second node holds the most. When it runs out of memory, the first waits for it in vain.
TRAINER = """
second = os.environ["RLVRAM_NODE_RANK"] == "1"
hold(config.get("mib", 20000) if second else 9000)
if config.get("oom") and second:
    time.sleep(0.5)
    sys.exit(OUT_OF_MEMORY)
if config.get("oom") or config.get("waits"):
    subprocess.Popen(["sleep", "600"], start_new_session=True)
    time.sleep(600)
if second:
    time.sleep(0.5)
    until_sampled()
    hold(5000)
    open(f"done-{config['configuration_id']}", "w")
    time.sleep(0.5)
else:
    stage("rollout")
    while not os.path.exists(f"done-{config['configuration_id']}"):
        time.sleep(0.05)
    # The node's clock is an hour ahead. Its samples look later by the time that its report took.
    launch = json.load(open(os.environ["RLVRAM_EVENTS"].replace("events.jsonl", "launch.json")))
    time.sleep(0.2 + abs(3600 - launch["peers"][0]["clock_offset_seconds"]))
    stage("actor_update")
    hold(9000)
    until_sampled()
    step(1)
"""
# What the second node does with an error, beside what becomes of the head's two steps.
ERROR_STORIES = """
story, second = config["configuration_id"], os.environ["RLVRAM_NODE_RANK"] == "1"
def after(moment):
    while not os.path.exists(f"{story}-{moment}"):
        time.sleep(0.05)
hold(9000)
if second:
    time.sleep(0.5)
    if story != "late":
        print(OUT_OF_MEMORY)
    open(f"{story}-error", "w")
    after("trained")
    sys.exit(OUT_OF_MEMORY if story == "late" else 0)
after("error")
time.sleep(0.5 if story == "late" else 3)
step(1)
if story == "crash":
    raise KeyError("reward")
time.sleep(5 if story == "survived" else 0)
step(2)
open(f"{story}-trained", "w")
"""
AN_HOUR_AHEAD = "import time\nreal = time.time\ntime.time = lambda: real() + 3600\n"
# Like root on an NFS client, it then cannot enter another user's folder.
SQUASHED_ROOT = """
import os, sys
del os.environ["PYTHONPATH"]
os.execvp("setpriv", ["setpriv", "--bounding-set=-dac_override,-dac_read_search", *sys.orig_argv])
"""


def start(two_nodes, folder, rows, *options, trainer=TRAINER, **keys):
    protocol = write_protocol(
        folder, trainer, {"idle_timeout_seconds": 2}, configurations=rows, **TWO, **keys
    )
    two_nodes.run(
        *RLVRAM, "run", protocol, "--executor=slurm", "--no-wait", "--out", folder / "out", *options
    )
    return protocol


def audit_when_over(two_nodes, folder):
    two_nodes.wait_until_empty(200)
    return json.loads(two_nodes.run(*RLVRAM, "audit", "--json", folder / "out", check=False))


def job_processes(two_nodes):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            env = process.environ()
            if env.get("SLURM_CONF") == two_nodes.variables["SLURM_CONF"] and "SLURM_JOB_ID" in env:
                found.append((env.get("SLURMD_NODENAME"), " ".join(process.cmdline()), process))
    return found


def check_what_undoes_a_memory_failure(out, run):
    """On the head, which we ended for the second node's failure."""
    evidence = read_evidence(open_campaign(out).store, run)
    for fault, reason in (
        ({"host_memory_kills": 1}, "host_memory"),
        ({"host_memory_kills": 1, "ended_by": "timeout", "detail": ""}, "host_memory"),
        ({"ended_by": "sampler_lost", "detail": ""}, "invalid_trace"),
    ):
        result = run_result(replace(evidence, ended=evidence.ended | fault))
        assert (result["state"], result["reason"]) == ("unresolved", reason)


@pytest.mark.slurm
@on_two_nodes
def test_the_second_nodes_peak_and_failure_decide_whatever_its_clock(
    tmp_path, two_nodes, node_gpus
):
    (tmp_path / "clock").mkdir()
    (tmp_path / "clock/sitecustomize.py").write_text(AN_HOUR_AHEAD)
    two_nodes.export("node1", node_gpus[1].variables | {"PYTHONPATH": tmp_path / "clock"})
    rows = [{"configuration_id": "fits", "mib": 30000, "gpu_count": 2}]
    rows += [{"configuration_id": "above", "mib": 39000}, {"configuration_id": "oom", "oom": True}]
    start(two_nodes, tmp_path, rows)
    audit = audit_when_over(two_nodes, tmp_path)
    slots = {slot["configuration_id"]: slot for slot in audit["slots"]}
    assert audit["ok"]
    assert {name: slot["state"] for name, slot in slots.items()} == {
        "fits": "within_margin",
        "above": "above_margin",
        "oom": "memory_failure",
    }
    peaks = [(each["node"], each["peak_mib"] - RESERVED_MIB) for each in slots["fits"]["devices"]]
    assert peaks == [("node0", 9000), ("node1", 30000)]
    stages = slots["fits"]["stages"]
    assert max(stages.get("initializing", 0), stages["rollout"]) == slots["fits"]["peak_mib"]
    assert stages["actor_update"] == 9000 + RESERVED_MIB
    assert slots["oom"]["detail"].startswith("node1: ")
    assert job_processes(two_nodes) == []

    check_what_undoes_a_memory_failure(tmp_path / "out", slots["oom"]["folder"])

    trace = tmp_path / "out" / f"{slots['fits']['folder']}.node-2/log.txt"
    trace.write_text("edited")
    reasons = [reason for _, reason in outcomes(audit_when_over(two_nodes, tmp_path))]
    assert reasons.count("evidence_changed") == 1


@pytest.mark.slurm
@on_two_nodes
def test_the_second_nodes_error_is_held_against_the_heads_steps(tmp_path, two_nodes, node_gpus):
    (tmp_path / "sitecustomize.py").write_text(AN_HOUR_AHEAD)
    two_nodes.export("node1", node_gpus[1].variables | {"PYTHONPATH": tmp_path})
    expected = {
        "survived": ("within_margin", "completed"),
        "crash": ("unresolved", "unknown"),
        "late": ("unresolved", "unclean_exit"),
    }
    rows = [{"configuration_id": story, "total_training_steps": 2} for story in expected]
    start(two_nodes, tmp_path, rows, trainer=ERROR_STORIES, hang_timeout_seconds=6)
    audit = audit_when_over(two_nodes, tmp_path)
    assert {s["configuration_id"]: (s["state"], s["reason"]) for s in audit["slots"]} == expected
    assert audit["ok"]


@pytest.mark.slurm
@on_two_nodes
@pytest.mark.parametrize("stays_busy", [False, True])
def test_a_claims_second_run_starts_only_if_every_node_is_idle(
    tmp_path, two_nodes, node_gpus, stays_busy
):
    trainer = """
        hold(9000)
        while not os.path.exists("go"):
            time.sleep(0.05)
        time.sleep(0.5)
        until_sampled()
        step(1)
    """
    rows = [{"configuration_id": f"on-{n}", "gpu_count": n} for n in (2, 4)]
    protocol = start(two_nodes, tmp_path, rows, trainer=trainer, design="paired")
    wait_for(lambda: len(launches(protocol)) == 2)
    node_gpus[1].set([0], base_mib=5000 * stays_busy)
    (tmp_path / "go").touch()
    second = audit_when_over(two_nodes, tmp_path)["slots"][1]
    expected = ("not_idle", 2) if stays_busy else ("completed", 4)
    assert (second["reason"], len(launches(protocol))) == expected


@pytest.mark.slurm
@on_two_nodes
@pytest.mark.parametrize("victim", ["supervisor.main", "nodes.task", "the job"])
def test_a_kill_leaves_the_slot_unresolved_and_no_process(tmp_path, two_nodes, node_gpus, victim):
    protocol = start(two_nodes, tmp_path, [{"configuration_id": "only", "waits": True}])
    wait_for(lambda: len(launches(protocol)) == 2)
    wait_for(lambda: [line for _, line, _ in job_processes(two_nodes)].count("sleep 600") == 2)
    secrets = tmp_path / "out/work/00000-1/secrets.json"  # as verl's, while the nodes join
    secrets.parent.mkdir(parents=True)
    secrets.write_text("a token")
    if victim == "the job":
        two_nodes.run("scancel", *two_nodes.jobs())
    else:
        [process] = [
            p for node, line, p in job_processes(two_nodes) if node == "node1" and victim in line
        ]
        process.kill()
    [(state, reason)] = outcomes(audit_when_over(two_nodes, tmp_path))
    assert state == "unresolved"
    assert reason == "missing_node" or (reason == "interrupted" and victim != "supervisor.main")
    wait_for(lambda: not job_processes(two_nodes), 30)
    assert not secrets.exists()
    # For all that the head knows, the node's evidence may yet come.
    assert victim != "nodes.task" or not list(tmp_path.glob("out/claims/*/*/result.json"))


@pytest.mark.slurm
@on_two_nodes
@pytest.mark.parametrize(
    ("fault", "reason", "expected"),
    [
        ({"name": "NVIDIA A100-PCIE-40GB"}, "wrong_node", "nodes of one kind"),
        ({"capacity_mib": 81920}, "wrong_node", "GPUs of 81,920 MiB"),
        ({"base_mib": 5000}, "not_idle", "holds 5,"),
    ],
)
def test_an_unfit_second_node_costs_no_claim(
    tmp_path, two_nodes, node_gpus, fault, reason, expected
):
    node_gpus[1].set(**fault)
    protocol = start(two_nodes, tmp_path, [{"configuration_id": "only"}])
    audit = audit_when_over(two_nodes, tmp_path)
    [end] = History(open_campaign(tmp_path / "out")).ends.values()
    assert (audit["untaken_claims"], launches(protocol), end["reason"]) == ([0], [], reason)
    assert end["detail"].startswith("node1")
    assert expected in end["detail"]


@pytest.mark.slurm
@on_two_nodes
def test_a_node_that_cannot_see_the_campaign_costs_no_claim(tmp_path, two_nodes, node_gpus):
    (tmp_path / "sitecustomize.py").write_text(SQUASHED_ROOT)
    two_nodes.export("node1", node_gpus[1].variables | {"PYTHONPATH": tmp_path})
    hidden = tmp_path / "hidden"
    hidden.mkdir(mode=0o700)
    os.chown(hidden, 65534, 65534)
    protocol = start(two_nodes, hidden, [{"configuration_id": "only"}])
    audit = audit_when_over(two_nodes, hidden)
    [end] = History(open_campaign(hidden / "out")).ends.values()
    assert (audit["untaken_claims"], launches(protocol), end["reason"]) == ([0], [], "wrong_node")
    assert end["detail"].startswith("node1")
    assert "every node mounts" in end["detail"]


@pytest.mark.slurm
@on_two_nodes
def test_a_script_for_sbatch_rehearses_a_search(tmp_path, two_nodes):
    search = {"design": "search", "search": {"maximize": "size"}}
    protocol = write_protocol(tmp_path, configurations={"size": [1, 2]}, **TWO, **search)
    script = two_nodes.run(*RLVRAM, "sbatch", protocol, "--rehearse", "--out", tmp_path / "out")
    assert {"#SBATCH --nodes=2", "#SBATCH --gpus-per-node=2"} <= set(script.splitlines())
    two_nodes.run("sbatch", input=script, cwd=tmp_path)
    audit = audit_when_over(two_nodes, tmp_path)
    assert audit["answer"]["configuration_id"] == "size2"
    assert {len(slot["devices"]) for slot in audit["slots"] if slot["peak_mib"]} == {4}


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"allocation_gpus": 3}, "does not divide among 2 nodes"),
        ({"configurations": [{"gpu_count": 1}]}, "gpu_count 1 does not divide"),
        ({"allocation_gpus": 34}, "at most 16 for each node"),
        ({}, "use --executor slurm"),
    ],
)
def test_what_cannot_run_on_several_nodes_is_refused(tmp_path, keys, expected):
    protocol = write_protocol(tmp_path, **TWO | keys)
    done = rlvram("run", protocol, "--rehearse", "--out", tmp_path / "out", exit_code=2)
    assert expected in done.stderr
    assert not (tmp_path / "out").exists()


def test_the_cost_counts_every_nodes_gpus(tmp_path):
    assert rlvram_json("plan", write_protocol(tmp_path, **TWO))["max_reserved_gpu_hours"] == 4 / 6
