"""The hook, loaded by real verl, with the variables and overrides of a real run."""

import json
import subprocess
import sys

import pytest
from support.verl import NEWEST, ON_CPU, VERSIONS, make_run, make_trainer, search_path

from rlvram.launch.environment import PAYLOAD, process_environment
from rlvram.results.run.events import Step

STEP_STAGES = [
    "rollout",
    "reward",
    "actor_logprob",
    "reference_logprob",
    "advantage",
    "actor_update",
    "weight_sync",
]


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module", params=VERSIONS)
def finished(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hook") / "it's 100%, really"
    environment = {"PYTHONPATH": search_path(folder, request.param, ())}
    row = {"total_training_steps": 2, "allocator_trace_enabled": True, "allocator_trace_sync": True}
    trainer = make_trainer(
        folder, [row | {"configuration_id": "extras"}], {"environment": environment}
    )
    run = make_run(trainer, folder, "extras", request.param)
    run.evidence.mkdir()
    run.scratch.mkdir()
    invocation = trainer.invocation(run)
    subprocess.run(
        [sys.executable, ON_CPU, *invocation.argv[1:]],
        cwd=invocation.cwd,
        env=process_environment(trainer.site, invocation),
        check=True,
    )
    return run


@pytest.mark.verl
def test_timers_become_stages_and_no_patch_is_lost(finished):
    events = lines(finished.evidence / "events.jsonl")
    assert [event.get("stage", event) for event in events] == STEP_STAGES * 2


@pytest.mark.verl
def test_steps_are_on_disk_and_padding_marks_only_its_own_step(finished):
    steps = lines(finished.evidence / "metrics.jsonl")
    assert [step["step"] for step in steps] == [1, 2]
    assert steps[0]["data"]["timing_s/update_actor"] > 0.1
    assert steps[0]["data"]["response/aborted_ratio"] == 0
    pads = finished.versions["verl"] == NEWEST
    assert [Step(metrics=step["data"]).lost_rollouts() for step in steps] == [False, pads]


@pytest.mark.verl
def test_both_ends_of_weight_sync_meet_in_the_runs_own_folder(finished):
    sockets = json.loads((finished.scratch / "seen.json").read_text())["sockets"]
    assert sockets == [f"ipc://{finished.scratch}/sync-01000000-replica-0-rank-0.sock"] * 2


@pytest.mark.verl
def test_allocator_is_read_around_worker_methods(finished):
    (path,) = finished.evidence.glob("allocator-*.jsonl")
    readings = lines(path)
    assert [(reading["during"], reading["moment"]) for reading in readings] == [
        ("checkpoint", "start"),
        ("checkpoint", "end"),
        ("weight_sync", "start"),
        ("weight_sync", "failed"),
    ]
    assert (readings[0]["allocated_mib"], readings[0]["reserved_mib"]) == (3, 5)
    assert json.loads((finished.scratch / "seen.json").read_text())["dispatchable"]


def run_hook(tmp_path, code, **variables):
    """Load the hook where there is no verl, beside a Ray and a CUDA that are stand-ins."""
    (tmp_path / "ray.py").write_text("def init(): print('started')")
    (tmp_path / "torch.py").write_text(
        "from types import SimpleNamespace as N\n"
        "cuda = N(device_count=lambda: 2, get_device_properties=lambda i: N(uuid=f'ab-{i}'))"
    )
    (tmp_path / "verl.py").touch()
    variables |= {"PYTHONPATH": str(PAYLOAD), "RLVRAM_EVENTS": str(tmp_path / "events.jsonl")}
    command = [sys.executable, "-c", f"import rlvram_verl_hook; {code}"]
    return subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)


def test_with_another_timer_the_stages_are_lost_and_the_run_is_kept(tmp_path):
    (tmp_path / "codetiming.py").touch()
    assert run_hook(tmp_path, "import codetiming; print('ran')").stdout == "ran\n"
    assert "stages are lost" in lines(tmp_path / "events.jsonl")[0]["note"]


def test_a_verl_whose_failed_rollouts_cannot_be_counted_does_not_train(tmp_path):
    for name in ("verl/__init__.py", "verl/trainer/ppo/padding_utils.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    done = run_hook(tmp_path, "import verl.trainer.ppo.padding_utils; print('ran')")
    assert (done.returncode, done.stdout) == (2, "")
    assert "failed rollouts would go unseen" in done.stderr


def test_ray_starts_on_the_sampled_gpus(tmp_path):
    done = run_hook(tmp_path, "import ray; ray.init()", RLVRAM_GPU_UUIDS="GPU-AB-1,GPU-AB-0")
    assert (done.returncode, done.stdout) == (0, "started\n")


def test_ray_does_not_start_on_other_gpus(tmp_path):
    done = run_hook(tmp_path, "import ray; ray.init()", RLVRAM_GPU_UUIDS="GPU-ab-0,GPU-ab-2")
    assert (done.returncode, done.stdout) == (2, "")
    assert "rlvram: configuration error: CUDA shows the GPUs [ab-0, ab-1]" in done.stderr


@pytest.mark.parametrize(
    ("metrics", "failed"),
    [
        ({"response/aborted_ratio": 0.0, "response_length_non_aborted/mean": 300.0}, False),
        ({"response/aborted_ratio": 0.25}, True),
        ({"training/rollout_failure/evicted_samples": 1}, True),
        ({"response/aborted_ratio": None}, False),
    ],
)
def test_failed_rollouts(metrics, failed):
    assert Step(metrics=metrics).lost_rollouts() is failed
