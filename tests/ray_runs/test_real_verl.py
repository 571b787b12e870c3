"""Campaigns of stock verl, with real Ray, FSDP and vLLM. Only the GPUs are simulated."""

import os
from itertools import pairwise
from pathlib import Path

import psutil
import pytest
from support.campaigns import outcomes, rlvram, rlvram_json
from support.ray_runs import (
    PROXY_PORT,
    destinations,
    lines,
    run_isolated,
    watched,
    write_gpu_study,
    write_study,
)

pytestmark = [pytest.mark.ray, pytest.mark.verl]

STEP = ["rollout", "actor_logprob", "reference_logprob", "advantage", "actor_update", "weight_sync"]
WORKER_CALLS = {"initializing", "weight_sync", "actor_logprob", "reference_logprob", "actor_update"}
FINISHED = [("within_margin", "completed")]


def only_run(study):
    return Path(study[-1], "claims/00000/run-1")


def stages_longer_than(least_ms, run):
    """A shorter one can fall between two samples."""
    changes = pairwise(lines(run / "events.jsonl"))
    return {a["stage"] for a, b in changes if 1000 * (b["time"] - a["time"]) > least_ms}


def check_evidence(run, ranks, steps=2):
    events = lines(run / "events.jsonl")
    # A note would say that one of the hook's patches was lost.
    stages = [event.get("stage", event) for event in events if event.get("stage") != "reward"]
    assert stages == ["initializing", "weight_sync", *STEP * steps]
    metrics = lines(run / "metrics.jsonl")
    assert [step["step"] for step in metrics] == list(range(1, steps + 1))
    assert all(step["data"]["perf/total_num_tokens"] > 0 for step in metrics)
    traces = [lines(path) for path in run.glob("allocator-*.jsonl")]
    assert sorted(trace[0]["rank"] for trace in traces) == list(range(ranks))
    for trace in traces:
        assert {reading["during"] for reading in trace} == WORKER_CALLS
        assert all(0 < r["allocated_mib"] <= r["max_allocated_mib"] for r in trace)


def test_a_run_stays_on_loopback_and_a_workers_error_has_its_stage(tmp_path, tiny_model):
    """One run answers both, to save time: the fault comes after a whole step."""
    study = write_study(tmp_path, tiny_model, fault="cpu_out_of_memory")
    with watched() as seen:
        (audit,) = run_isolated(study, trace=tmp_path / "strace.txt")
    assert audit["ok"]
    (slot,) = audit["slots"]
    # The machine refused, below the protocol's capacity, so this proves nothing about that.
    assert outcomes(audit) == [("unresolved", "host_memory")]
    assert slot["diagnosis"]["stage"] == "actor_update"
    assert len(lines(only_run(study) / "metrics.jsonl")) == 1

    reached = destinations((tmp_path / "strace.txt").read_text(errors="replace"))
    assert len(reached) > 5
    assert [(host, port) for host, port in reached if not host.is_loopback] == []
    assert not {port for _, port in reached} & {53, PROXY_PORT}  # each would pass it on
    assert seen.listeners
    assert [host for host in seen.listeners if not host.is_loopback] == []

    (token,) = seen.tokens
    assert (len(token), seen.modes) == (64, {"token"})
    files = [path for path in tmp_path.glob("campaign/**/*") if path.is_file()]
    assert [path for path in files if token.encode() in path.read_bytes()] == []
    assert not Path(os.environ["HOME"], ".ray").exists()


@pytest.mark.slow
@pytest.mark.slurm
@pytest.mark.nvml
def test_sbatch_runs_a_pair_on_one_rank_and_on_two(tmp_path, tiny_model, slurm, nvml):
    rows = [{"gpu_count": 1}, {"gpu_count": 2}]
    study = write_gpu_study(tmp_path, tiny_model, rows, design="paired", host_memory_mib=20000)
    (tmp_path / "job.slurm").write_text(rlvram("sbatch", *study).stdout)
    free_before_mib = psutil.virtual_memory().available >> 20
    with watched(cancel=slurm.cancel_all) as seen:
        slurm.run("sbatch", "job.slurm", cwd=tmp_path)
        slurm.wait_until_empty(1800)
    audit = rlvram_json("audit", study[-1])
    assert audit["ok"]
    assert outcomes(audit) == FINISHED * 2
    assert sorted(slot["gpu_count"] for slot in audit["slots"]) == [1, 2]
    for slot in audit["slots"]:
        check_evidence(Path(study[-1], slot["folder"]), ranks=slot["gpu_count"])
        lasting = stages_longer_than(slot["longest_gap_ms"] + 100, Path(study[-1], slot["folder"]))
        assert {"initializing", "rollout"} <= lasting <= set(slot["stages"])
        peaks = [device["peak_mib"] for device in slot["devices"]]
        assert len(peaks) == slot["gpu_count"]
        assert min(peaks) > 1000  # each worker showed its memory on its own GPU
        taken_mib = free_before_mib - seen.least_free_mib
        assert (
            sum(peaks) < slot["host_peak_mib"] < 1.25 * taken_mib
        )  # the page cache counts as free


@pytest.mark.slow
@pytest.mark.nvml
def test_a_cuda_error_in_a_worker_is_a_memory_failure(tmp_path, tiny_model, nvml):
    study = write_gpu_study(tmp_path, tiny_model, [{"gpu_count": 1}], fault="cuda_out_of_memory")
    with watched():
        (audit,) = run_isolated(study)
    (slot,) = audit["slots"]
    assert (slot["state"], slot["diagnosis"]["stage"]) == ("memory_failure", "actor_update")


@pytest.mark.slow
def test_a_killed_worker_is_unresolved(tmp_path, tiny_model):
    study = write_study(tmp_path, tiny_model, fault="killed")
    with watched():
        (audit,) = run_isolated(study)
    assert [slot["state"] for slot in audit["slots"]] == ["unresolved"]
    assert lines(only_run(study) / "events.jsonl")[-1]["stage"] == "actor_update"


@pytest.mark.slow
def test_two_runs_at_once_on_one_node_both_finish(tmp_path, tiny_model):
    studies = [write_study(tmp_path / name, tiny_model) for name in ("first", "second")]
    with watched() as seen:
        audits = run_isolated(*studies)
    assert list(map(outcomes, audits)) == [FINISHED] * 2
    assert len(seen.tokens) == 2
    times = [[event["time"] for event in lines(only_run(s) / "events.jsonl")] for s in studies]
    assert max(map(min, times)) < min(map(max, times))
    for study in studies:
        check_evidence(only_run(study), ranks=1)


@pytest.mark.slow
def test_the_older_trainer_completes_a_step_with_offload(tmp_path, tiny_model):
    row = {"total_training_steps": 1, "parameter_offload": True, "optimizer_offload": True}
    study = write_study(tmp_path, tiny_model, [row], ["trainer.use_v1=False"])
    with watched():
        (audit,) = run_isolated(study)
    assert outcomes(audit) == FINISHED
    check_evidence(only_run(study), ranks=1, steps=1)


@pytest.mark.slow
def test_two_ranks_are_ended_at_the_hosts_capacity_and_leave_nothing(tmp_path, tiny_model):
    keys = {"device_capacity_mib": 13000, "memory_margin_limit_mib": 12000, "allocation_gpus": 2}
    study = write_study(tmp_path, tiny_model, [{"gpu_count": 2}], fault="grows", **keys)
    with watched():
        (audit,) = run_isolated(study)
    assert outcomes(audit) == [("memory_failure", "over_capacity")]
    stages = audit["slots"][0]["stages"]
    assert max(stages, key=stages.get) == "actor_update"
    assert len(list(only_run(study).glob("allocator-*.jsonl"))) == 2
