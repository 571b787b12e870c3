"""Stock verl on a CPU, with one rank on each of two Slurm nodes that reach only each other."""

import json
from pathlib import Path

import pytest
from support.campaigns import RLVRAM, outcomes, rlvram_json
from support.ray_runs import SCRATCH, destinations, lines, strace, watched, write_study
from support.scripts import write_script, write_script_protocol

from rlvram.frameworks.verl import cpu
from rlvram.orchestrator.authoring.script_protocol import script_protocol
from rlvram.protocols.planning.load import SHIPPED
from rlvram.results.run.script_record import composed_config

pytestmark = [pytest.mark.ray, pytest.mark.verl, pytest.mark.slurm, pytest.mark.slow]

STEP = ["rollout", "actor_logprob", "reference_logprob", "advantage", "actor_update", "weight_sync"]
RUN = "campaign/claims/00000/run-1"


def train(two_nodes, protocol, **site):
    """Returns the variables of each node's Ray, the head's first."""
    site_file, out = protocol.with_name("site.json"), protocol.with_name("campaign")
    # Ray gives its workers so low a priority that on a busy machine they would time out.
    environment = {"PYTHONPATH": str(protocol.with_name("modules")), "RAY_worker_niceness": "0"}
    site_file.write_text(
        json.dumps(site | {"scratch_root": str(SCRATCH), "environment": environment})
    )
    options = ("--site", site_file, "--out", out, "--executor=slurm", "--no-wait")
    with watched(cancel=two_nodes.cancel_all) as seen:
        two_nodes.run(*RLVRAM, "run", protocol, *options)
        two_nodes.wait_until_empty(1500)
    audit = rlvram_json("audit", out, exit_code=None)
    assert outcomes(audit) == [("within_margin", "completed")]
    assert audit["ok"]

    (token,) = seen.tokens
    assert (len(token), seen.modes) == (64, {"token"})
    files = [path for path in out.rglob("*") if path.is_file()]
    assert [path for path in files if token.encode() in path.read_bytes()] == []
    raylets = sorted(seen.raylets.values(), key=lambda each: each["SLURMD_NODENAME"])
    assert [each["VLLM_HOST_IP"] for each in raylets] == list(two_nodes.addresses)
    return raylets


def test_a_step_runs_across_two_nodes_and_reaches_only_them(tmp_path, tiny_model, two_nodes):
    row = {"gpu_count": 2, "total_training_steps": 1}
    study = write_study(tmp_path, tiny_model, [row], allocation_nodes=2, allocation_gpus=2)
    trace = tmp_path / "strace.txt"
    # Without -D, strace would be the command, and wait for the orphans that vLLM leaves.
    site = {"python": str(cpu.PYTHON), "wrapper": [*strace(trace, "connect"), "-D"]}
    raylets = train(two_nodes, Path(study[0]), **site)

    head, peer = (Path(each["RLVRAM_EVENTS"]).parent for each in raylets)
    assert head == tmp_path / RUN
    # A note would say that one of the hook's patches was lost.
    stages = [event.get("stage", event) for event in lines(head / "events.jsonl")]
    assert [stage for stage in stages if stage != "reward"] == [
        "initializing",
        "weight_sync",
        *STEP,
    ]
    assert [step["step"] for step in lines(head / "metrics.jsonl")] == [1]
    for rank, folder in enumerate((head, peer)):
        (readings,) = map(lines, folder.glob("allocator-*.jsonl"))
        assert {reading["rank"] for reading in readings} == {rank}
        assert {"reference_logprob", "actor_update"} <= {reading["during"] for reading in readings}

    reached = destinations(trace.read_text(errors="replace"))
    assert {str(host) for host, _ in reached if not host.is_loopback} == set(two_nodes.addresses)


def test_what_a_script_exports_reaches_the_second_node(tmp_path, tiny_model, two_nodes):
    script = write_script(
        tmp_path,
        "export OWN_SETTING=7 GLOO_SOCKET_IFNAME=absent",
        more="trainer.nnodes=2",
        MODEL=tiny_model,
        DATA=SHIPPED / "sums.parquet",
    )
    drafted = script_protocol(script, tmp_path)
    protocol = write_script_protocol(
        tmp_path,
        [{"actor_micro_batch": 2}],
        device="host",
        device_capacity_mib=16000,
        memory_margin_limit_mib=15000,
        **{key: drafted[key] for key in ("allocation_nodes", "allocation_gpus")},
    )
    raylets = train(two_nodes, protocol)

    assert [each["OWN_SETTING"] for each in raylets] == ["7", "7"]
    trainer = composed_config(tmp_path / RUN)["trainer"]
    assert (trainer["nnodes"], trainer["n_gpus_per_node"]) == (2, 1)
