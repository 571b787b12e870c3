"""How a probing start-up records its probes, and ends. test_probed_workers.py has real workers."""

import importlib
import json
import shutil
import sys
import time
from types import SimpleNamespace

import pytest
from omegaconf import OmegaConf
from support.fake_gpu import OUT_OF_MEMORY
from support.script_hook import REAL_JOB, run_entry, trial_orders, write_entry, write_light_copy
from support.verl import OLD_VERSIONS, VERSIONS, verl_folder

from rlvram.launch.environment import PAYLOAD
from rlvram.launch.trainers.verl.script_orders import PROBING_RULE
from rlvram.protocols.probing import stages
from rlvram.results.run.probes import read_probe_log
from rlvram.results.store.records import PROBES

RULE = "def next_probe(orders, job, results):\n    return (orders['todo'] + [None])[len(results)]"
CONFIG = {
    "data": {"max_prompt_length": 8, "max_response_length": 24, "train_batch_size": 2},
    "actor_rollout_ref": {
        "actor": {"ppo_mini_batch_size": 2, "ppo_epochs": 3},
        "rollout": {"n": 2},
    },
    "critic": {"ppo_mini_batch_size": 2, "ppo_epochs": 1},
}
SCRIPT = {"own": {}, "launched": {}, "same_value": [], "followers": {}, "loss_settings": {}}
SCRIPT["own_batch"] = {"prompts": 64, "actor_mini_batch": 16, "critic_mini_batch": 32}


@pytest.fixture
def probing(monkeypatch):
    monkeypatch.syspath_prepend(PAYLOAD)
    yield lambda name: importlib.import_module(f"rlvram_verl.probing.{name}")
    for name in [name for name in sys.modules if name.startswith("rlvram_probing_rule")]:
        del sys.modules[name]


@pytest.fixture
def run_loop(tmp_path, probing):
    """Probe the actor's update at these micro batches, on two replicas of two GPUs each."""
    shapes, reading = probing("shapes"), probing("peaks").Reading

    def facts(role, rank):
        rows = [(f"prompt {rank // 2}", 5, response) for response in (1, 2)]
        layout, is_critic = shapes.Layout(budget_gpus=2), role == "critic"
        sizes = (is_critic, 1, 32, layout, rank // 2, 2, rows, False, 4096)
        return shapes.StageFacts(role, *sizes, can_switch_split=True, can_switch_offload=is_critic)

    def run(sizes, error=None):
        def call(method, *arguments):
            if method == "run_made_up":
                assert read_probe_log(tmp_path)["unfinished"], "a kill now would hide the probe"
                if arguments[1].split.size == 8:
                    raise probing("remote").WorkerFailure(error)
                return [(2.0, 0.5), (3.0, 0.25)]
            if method == "stop_meter":
                return [reading("a", 900, 100, 600, 0), reading("b", 700, 200, 1000, 10)]
            return [False]

        roles = {"actor_logprob": "actor", "critic_update": "critic", "actor_update": "actor"}
        seen = [{stage: facts(role, rank) for stage, role in roles.items()} for rank in range(4)]
        trainer = SimpleNamespace(config=OmegaConf.create(CONFIG))
        runner = probing("training").Runner(trainer, SimpleNamespace(call=call), seen)
        shutil.copy(stages.__file__, tmp_path)
        (tmp_path / "rule.py").write_text(RULE)
        probe = {"stage": "actor_update", "batch": "worst_case"}
        probe |= {"sequences": None, "response_tokens": None}
        todo = [probe | {"settings": {"actor_micro_batch": size}} for size in sizes]
        (tmp_path / "orders").write_text(json.dumps({"todo": todo}))
        (tmp_path / "launch").write_text(json.dumps({"launched_at": time.time()}))
        paths = {name: str(tmp_path / name) for name in ("orders", "launch")}
        paths |= {"log": str(tmp_path / PROBES), "rule": str(tmp_path)}
        probing("loop").Loop(paths, runner, SCRIPT).run()
        return read_probe_log(tmp_path)

    return run


def test_the_job_has_the_scripts_own_batch_and_only_what_can_be_switched(run_loop):
    job = run_loop([])["job"]
    assert job["stages"] == ["actor_logprob", "critic_update", "actor_update"]
    assert list(job["step_sequences"].values()) == [64, 64, 3 * 64]
    assert list(job["divisible_sequences"].values()) == [64, 32, 16]
    assert job["lengths"] == [[5, [1, 2]]] * 2
    assert set(job["switchable"]) == {
        *stages.SPLIT_COLUMNS["actor_logprob"],
        *stages.SPLIT_COLUMNS["actor_update"],
        *("critic_max_tokens", "critic_parameter_offload", "critic_optimizer_offload"),
    }


def test_a_result_has_the_fullest_device_and_the_slowest_rank(run_loop):
    log = run_loop([0, 2])  # no engine takes the first
    assert ([each["outcome"] for each in log["results"]], log["ended"]) == (["failed", "ok"], True)
    wanted = {"peak_mib": 1510, "worker_peak_mib": 900, "resting_mib": 1000}
    assert log["results"][1].items() >= (wanted | {"seconds": 3, "moving_seconds": 0.25}).items()


def test_the_worst_case_has_the_rollouts_own_lengths(probing):
    config = OmegaConf.create(CONFIG)
    config.actor_rollout_ref.rollout.update(prompt_length=16, response_length=48)
    assert probing("training").Runner(SimpleNamespace(config=config), None, []).cap == (16, 48)


def test_workers_on_one_host_add_up(probing):
    peaks = probing("peaks")
    readings = [peaks.Reading("host", 900, 100, 5000, 0), peaks.Reading("host", 700, 200, 0, 0)]
    assert peaks.fullest(readings)["peak_mib"] == 5000 + 800 + 500


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        (OUT_OF_MEMORY, "out_of_memory"),
        ("RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried", "out_of_memory"),
        ("MemoryError", "out_of_memory"),
        ("KeyError: 'values'", "failed"),
    ],
)
def test_a_workers_error_is_recorded_and_ends_the_start_up(run_loop, error, outcome):
    log = run_loop([1, 8, 2], f"Traceback:\n    retry_if_out of memory()\n{error}\n")
    assert [each["outcome"] for each in log["results"]] == ["ok", outcome]
    assert log["results"][1]["detail"] in error
    assert (log["ended"], log["unfinished"]) == (False, None)


@pytest.mark.parametrize("version", [*OLD_VERSIONS[-3:], *VERSIONS])
def test_only_verl_from_0_8_has_a_seam(probing, version):
    path = verl_folder(version) / "verl/trainer/config/_generated_ppo_trainer.yaml"
    config = OmegaConf.to_container(OmegaConf.load(path))
    assert bool(probing("seam").why_no_seam(config, config)) == (version < "0.8")


OWN_TRAINER = "from verl.single_controller.ray.base import RayWorkerGroup; RayWorkerGroup(); "


@pytest.mark.parametrize(
    ("version", "overrides", "body", "reason"),
    [
        ("0.6.1", [], "", "before 0.8"),
        ("0.9.1", ["trainer.v1.trainer_mode=colocate_async"], "", "asynchronous"),
        ("0.9.1", [], OWN_TRAINER, "a trainer of its own"),
    ],
)
def test_a_start_up_without_a_seam_says_why_and_ends_well_before_it_trains(
    tmp_path, version, overrides, body, reason
):
    write_light_copy(tmp_path, version)
    write_entry(tmp_path, f"{body}open('trained', 'w')")
    orders = trial_orders(tmp_path)
    orders["probe"] = {"log": str(tmp_path / PROBES), "rule": str(PROBING_RULE)}
    found = run_entry(tmp_path, *REAL_JOB, *overrides, orders=orders)
    assert (found.code, found.record.failed, found.trained) == (0, False, False), found.output
    assert reason in read_probe_log(tmp_path)["unavailable"]
