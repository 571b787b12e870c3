"""verl and scripts on several nodes, up to where Ray would start."""

import json
import os
import stat
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.campaigns import rlvram, rlvram_json
from support.scripts import write_script, write_script_protocol
from support.verl import make_run, make_trainer, write_protocol

from rlvram.estimate.metadata.from_checkpoint import ModelFinder
from rlvram.estimate.predict import read_cases
from rlvram.frameworks.verl.overrides import Overrides
from rlvram.frameworks.verl.scripts.paste import overrides_to_paste
from rlvram.launch.environment import PAYLOAD
from rlvram.launch.trainer import NodePlace, trainer_for
from rlvram.orchestrator.authoring.fit.search_protocol import FitRequest, draft_search
from rlvram.orchestrator.authoring.script_protocol import Resources, script_protocol
from rlvram.protocols.planning.load import load_plan
from rlvram.slurm.site import Site

TWO_BY_FOUR = {"allocation_nodes": 2, "allocation_gpus": 8}
HEAD, PEER = (NodePlace(rank, 2, f"10.99.0.{rank + 1}", "10.99.0.1") for rank in (0, 1))
SIZES = "trainer.nnodes=2 trainer.n_gpus_per_node=2"


def test_the_head_counts_the_gpus_of_one_node_and_leaves_each_node_its_own_variables(tmp_path):
    trainer = make_trainer(tmp_path, [{"gpu_count": 8}], **TWO_BY_FOUR)
    head = trainer.invocation(replace(make_run(trainer, tmp_path), node=HEAD))
    texts = Overrides(head.argv[3:]).texts
    assert (texts["trainer.nnodes"], texts["trainer.n_gpus_per_node"]) == ("2", "4")
    for_all = [key.rpartition(".")[2] for key in texts if ".env_vars." in key]
    assert for_all == ["VERL_USE_EXTERNAL_MODULES"]

    run = replace(make_run(trainer, tmp_path), node=PEER, scratch=tmp_path / "own")
    peer = trainer.peer_invocation(run).variables
    assert (peer["VLLM_HOST_IP"], peer["RLVRAM_SCRATCH"]) == (PEER.address, str(run.scratch))
    assert peer["RLVRAM_RAY_INVITATION"] == head.variables["RLVRAM_RAY_INVITATION"]
    for variables in (head.variables, peer):
        assert variables["RAY_AUTH_MODE"] == "token"
        assert variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"


@pytest.mark.parametrize(("size", "is_refused"), [(1, False), (2, True), (3, False), (6, False)])
def test_a_copy_of_vllm_takes_a_part_of_a_node_or_whole_nodes(tmp_path, size, is_refused):
    row = {"gpu_count": 6, "rollout_tp_size": size, "train_batch_size": 48}
    trainer = make_trainer(tmp_path, [row], allocation_nodes=2, allocation_gpus=6)
    causes = " ".join(problem.cause for problem in trainer.plan_problems())
    assert ("3 GPUs on each node" in causes) == is_refused


def test_trl_refuses_several_nodes(tmp_path):
    plan = load_plan(write_protocol(tmp_path, [{"gpu_count": 8}], trainer="trl", **TWO_BY_FOUR))
    assert [each.place for each in trainer_for(plan, Site()).plan_problems()] == [
        "allocation_nodes"
    ]


@pytest.mark.parametrize(
    ("header", "more", "gpus", "expected"),
    [
        ("", SIZES, None, (2, 4)),
        ("", SIZES, 2, (1, 2)),
        ("", SIZES, 8, (4, 8)),
        ("", "", 16, (1, 16)),
        ("--nodes=3", "", None, (1, 1)),  # verl would use one of them
        ("--nodes=3", "trainer.nnodes=$SLURM_NNODES", None, (3, 3)),
        ("-N 2 --gres=gpu:4", "trainer.nnodes=$(n) trainer.n_gpus_per_node=$(g)", None, (2, 8)),
        ("-N 2 --gpus=4", "trainer.nnodes=$(n) trainer.n_gpus_per_node=$(g)", None, (2, 4)),
    ],
)
def test_a_scripts_protocol_counts_all_nodes(tmp_path, header, more, gpus, expected):
    script = write_script(tmp_path, more=more)
    script.write_text(script.read_text().replace("\n", f"\n#SBATCH {header}\n", 1))
    document = script_protocol(script, tmp_path, Resources(gpus=gpus), allow=["n", "g"])
    nodes, count = document.get("allocation_nodes", 1), document["allocation_gpus"]
    assert (nodes, count) == expected
    assert document["cpus_per_task"] == 16 * count // nodes


@pytest.mark.parametrize(
    ("nodes", "gpus", "expected"),
    [(2, 4, []), (2, 2, [1, 2]), (4, 8, [2, 4]), (1, 2, [2, 1])],
)
def test_sizes_are_pasted_only_where_they_differ_from_the_scripts(tmp_path, nodes, gpus, expected):
    write_script(tmp_path, more=SIZES)
    plan = load_plan(write_script_protocol(tmp_path, allocation_nodes=nodes, allocation_gpus=gpus))
    pasted = overrides_to_paste(plan.configurations["c0"], trainer_for(plan, Site()).script, nodes)
    keys = ("trainer.n_gpus_per_node", "trainer.nnodes")
    assert pasted == [f"{key}={size}" for key, size in zip(keys, expected, strict=False)]


def test_predictions_see_a_protocols_nodes(tmp_path):
    write_script(tmp_path / "own", more=SIZES)
    for protocol in (
        write_protocol(tmp_path, [{"gpu_count": 4}], allocation_nodes=2),
        write_script_protocol(tmp_path / "own", allocation_nodes=2, allocation_gpus=4),
    ):
        (case,) = read_cases(protocol, [], {}, ModelFinder({}))
        assert (case.row.gpu_count, case.stack.nodes) == (4, 2)


def test_init_suggest_and_fit_keep_a_scripts_nodes(tmp_path, monkeypatch):
    script = write_script(tmp_path, more=SIZES)
    monkeypatch.chdir(tmp_path)
    rlvram("init", "init.yaml", "--script", script)
    rlvram_json("suggest", script, "--accelerator", "H100", "--out", "suggest.json")
    plans = [load_plan(Path(name)) for name in ("init.yaml", "suggest.json")]
    for plan in (*plans, draft_search(FitRequest(script), Site())):
        assert (plan.protocol.allocation_nodes, plan.protocol.allocation_gpus) == (2, 4)
        assert trainer_for(plan, Site()).plan_problems() == []


@pytest.fixture
def nodes(monkeypatch, tmp_path):
    """The payload's module, with the variables of a head."""
    monkeypatch.syspath_prepend(PAYLOAD)
    (tmp_path / "head").mkdir()
    for name, value in {
        "RLVRAM_SCRATCH": tmp_path / "head",
        "RLVRAM_EVENTS": tmp_path / "events.jsonl",
        "RLVRAM_RAY_INVITATION": tmp_path / "work/run/invitation.json",
        "RLVRAM_NODE_ADDRESS": "127.0.0.1",
        "DROPPED": "1",
    }.items():
        monkeypatch.setenv(name, str(value))
    from rlvram_verl import nodes

    return nodes


@pytest.mark.parametrize("in_container", [False, True])
def test_a_peer_takes_the_heads_python_token_and_exports(
    nodes, monkeypatch, tmp_path, in_container
):
    for folder in ("peer", "head/gate"):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
    peers = os.environ | {"RLVRAM_SCRATCH": f"{tmp_path}/peer", "PYTHONPATH": str(PAYLOAD)}
    command = [sys.executable, "-m", "rlvram_verl.join_ray"]
    python = tmp_path / "python"  # in place of the one that would start Ray
    python.write_text(
        f'#!/bin/sh\n[ "$1" = -c ] && exec {sys.executable} "$@"\n'
        'echo "$RAY_AUTH_TOKEN $OWN_CACHE ${DROPPED-unset} $PWD"; echo "$3"'
    )
    python.chmod(0o755)
    (tmp_path / "head/gate/variables.json").write_text(json.dumps(dict(os.environ)))
    if in_container:  # one that cleans the environment, and binds the node's own scratch folder
        words = ["sh", "-c", 'touch "$0/bound"; exec env -i "$@"', f"{tmp_path}/head"]
        monkeypatch.setenv("RLVRAM_CONTAINER", json.dumps([words, "/", {}]))
    monkeypatch.setenv("RAY_AUTH_TOKEN", "secret")
    monkeypatch.setenv("OWN_CACHE", f"{tmp_path}/head/cache")
    monkeypatch.delenv("DROPPED")
    monkeypatch.setattr(sys, "executable", str(python))
    monkeypatch.chdir(tmp_path)

    path = Path(os.environ["RLVRAM_RAY_INVITATION"])
    with nodes.invitation("127.0.0.1:9", {"num_cpus": 15}, nodes.script_changes()):
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        printed = subprocess.check_output(command, env=peers, cwd="/", text=True, timeout=60)
    variables, options = printed.splitlines()
    assert variables == f"secret {tmp_path}/peer/cache unset {tmp_path}"
    assert (tmp_path / "peer/bound").exists() == in_container
    assert json.loads(options).items() >= {("gcs_address", "127.0.0.1:9"), ("num_cpus", 15)}
    assert "secret" not in options
    assert not path.parent.exists()


def test_a_node_that_never_joins_is_a_configuration_error(nodes, monkeypatch, capsys):
    monkeypatch.setattr(nodes, "JOIN_SECONDS", 0)
    ray = SimpleNamespace(nodes=lambda: [{"Alive": True}, {"Alive": False}])
    with pytest.raises(SystemExit):
        nodes.wait_for_nodes(ray, 2)
    assert "configuration error: Only 1 of 2 nodes" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("given", "gloo"),
    [(None, "eth0"), ("hsn0", "hsn0"), ("hsn0,eth0", "hsn0,eth0"), ("ib9", "eth0"), ("lo", "eth0")],
)
@pytest.mark.parametrize("is_for_ray", [False, True])
def test_the_users_own_network_is_kept(nodes, monkeypatch, given, gloo, is_for_ray):
    addresses = {"lo": "127.0.0.1", "eth0": "192.0.2.1", "hsn0": "198.51.100.1"}
    interfaces = {name: [SimpleNamespace(address=own)] for name, own in addresses.items()}
    monkeypatch.setattr("psutil.net_if_addrs", lambda: interfaces)
    own = {"GLOO_SOCKET_IFNAME": given, "NCCL_SOCKET_IFNAME": "hsn"} if given else {}
    variables = {k: v for k, v in os.environ.items() if not k.endswith("_SOCKET_IFNAME")}
    variables |= {"RLVRAM_NODE_ADDRESS": "192.0.2.1", "RLVRAM_RAY_NODES": "0", "RAY_AUTH_TOKEN": ""}
    monkeypatch.setattr(os, "environ", variables if is_for_ray else variables | own)
    monkeypatch.setattr(nodes, "keep_trainer_here", lambda _: None)
    context = SimpleNamespace(gcs_address="192.0.2.1:9")
    ray = SimpleNamespace(init=dict, nodes=list, get_runtime_context=lambda: context)
    nodes.lead_nodes(ray)
    options = ray.init(address="local", runtime_env={"env_vars": own if is_for_ray else {}})
    of_workers = os.environ | options["runtime_env"]["env_vars"]
    assert of_workers["GLOO_SOCKET_IFNAME"] == gloo
    assert of_workers.get("NCCL_SOCKET_IFNAME") == own.get("NCCL_SOCKET_IFNAME")


def test_a_container_without_the_nodes_address_is_a_configuration_error(nodes, monkeypatch):
    assert nodes.gloo_interface(None) == "lo"
    monkeypatch.setenv("RLVRAM_NODE_ADDRESS", "192.0.2.255")
    with pytest.raises(SystemExit):
        nodes.gloo_interface(None)
