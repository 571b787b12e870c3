"""What the hook does after a proof's steps, and how it probes the rollout.

The workers are stand-ins here. tests/ray_runs/test_proof.py has real ones.
"""

import importlib
import json
import runpy
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from omegaconf import OmegaConf
from support.fake_gpu import OUT_OF_MEMORY
from support.old_verl import calls, write_project
from support.script_hook import run_entry, trial_orders
from support.scripts import write_script, write_script_protocol

from rlvram.launch.environment import PAYLOAD
from rlvram.launch.trainer import RunContext, trainer_for
from rlvram.protocols.planning.load import load_plan
from rlvram.results.run.proof import read_proof_record
from rlvram.slurm.site import Site

TRAINER = """
class Trainer:
    global_steps, use_critic, actor_rollout_wg = 2, False, None

    def fit(self):
        pass

    def _save_checkpoint(self):
        (self.work / "global_step_2").mkdir(parents=True)
        (self.work / "latest_checkpointed_iteration.txt").write_text("2")
        self.call("save")

    def _validate(self):
        self.call(f"validate {[len(batch) for batch in self.val_dataloader]}")
"""
STAGES = ["actor_logprob", "actor_update"]
LAUNCH = {"configuration_id": "c0", "variables": {}}


@pytest.fixture
def probing(monkeypatch):
    monkeypatch.syspath_prepend(PAYLOAD)
    return lambda name: importlib.import_module(f"rlvram_verl.probing.{name}")


@pytest.fixture
def job(tmp_path, probing, monkeypatch):
    """A trainer after its last step. `errors` holds what each of its calls is to raise."""
    (tmp_path / "trainer").mkdir()
    (tmp_path / "trainer/own.py").write_text(TRAINER)
    monkeypatch.setitem(sys.modules, "verl", SimpleNamespace(__path__=[str(tmp_path)]))
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "model.safetensors").write_bytes(bytes(2000))
    trainer = runpy.run_path(str(tmp_path / "trainer/own.py"))["Trainer"]()
    job = SimpleNamespace(trainer=trainer, calls=[], errors={}, work=tmp_path / "work")

    def call(name):
        job.calls.append(name)
        if name in job.errors:
            raise job.errors[name]
        return {"peak_mib": 100 + len(job.calls)}

    rollout = {"max_num_seqs": 8, "tensor_model_parallel_size": 2, "val_kwargs": {"n": 4}}
    trainer.config = {
        "actor_rollout_ref": {"model": {"path": str(tmp_path)}, "rollout": rollout},
        "trainer": {"n_gpus_per_node": 4, "val_before_train": False},
    }
    trainer.call, trainer.work = call, job.work
    trainer.val_dataloader = SimpleNamespace(dataset=range(50), batch_size=50, collate_fn=list)
    trainer.checkpoint_manager = SimpleNamespace(
        sleep_replicas=lambda: call("sleep"), update_weights=lambda _: call("sync")
    )
    runner = SimpleNamespace(
        stages=STAGES, run=lambda probe: call(probe["stage"]), measure=lambda action: action()
    )
    runner.has_images, job.runner = False, runner

    def prove(is_proof=True, has_seam=True, duties=("validates", "saves")):
        started = {"event": "started", **dict.fromkeys(duties, True)}
        (tmp_path / "settings.jsonl").write_text(json.dumps(started))
        settings = {"trainer.default_local_dir": str(job.work)}
        orders = {
            "settings": settings | {"trainer.save_freq": -1, "trainer.test_freq": -1},
            "record": str(tmp_path / "settings.jsonl"),
            "proof": {"log": str(tmp_path / "proof.jsonl"), "validates_and_saves": is_proof},
        }
        probing("proof").Proof(orders, trainer, runner if has_seam else None, "No seam.").run()
        return job.record().coverage(did_all_steps=True)

    job.prove, job.record = prove, lambda: read_proof_record(tmp_path, LAUNCH)
    return job


def test_a_proof_goes_in_the_order_of_a_step_and_leaves_no_checkpoint(job):
    coverage = job.prove()
    # Two engines of 8 sequences each, at four responses to a prompt.
    assert job.calls == ["sleep", *STAGES, "save", "sync", "validate [4]"]
    assert coverage["stages"] == [*STAGES, "checkpoint", "weight_sync", "validation"]
    assert (coverage["worst_case"], list(job.work.iterdir())) == (True, [])
    assert job.runner.is_proof
    assert job.record().peaks_mib == {"actor_logprob": 102, "actor_update": 103}
    resuming, validation = coverage["not_covered"]
    assert ("Resuming" in resuming, "4 of its 50 prompts" in validation) == (True, True)


@pytest.mark.parametrize(("options", "notes"), [({"duties": ()}, 0), ({"is_proof": False}, 3)])
def test_only_a_proof_of_a_script_that_has_them_validates_and_saves(job, options, notes):
    coverage = job.prove(**options)
    assert job.calls == ["sleep", *STAGES, "sync"]
    assert (coverage["worst_case"], len(coverage["not_covered"])) == (True, notes)


def test_with_no_seam_it_still_saves_and_validates(job):
    coverage = job.prove(has_seam=False)
    assert job.calls == ["sleep", "save", "sync", "validate [4]"]
    assert (coverage["worst_case"], "No seam." in coverage["not_covered"][0]) == (False, True)


@pytest.mark.parametrize("why", ["GiB free", "HDFS", "its own way", "size is unknown"])
def test_a_save_that_is_not_safe_is_left_out_with_the_reason(job, monkeypatch, tmp_path, why):
    if why == "GiB free":  # a byte too few for 1,000 parameters and the spare GiB
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**30 + 15999))
    elif why == "HDFS":
        job.trainer.config["trainer"]["default_hdfs_dir"] = "hdfs://checkpoints"
    elif why == "its own way":
        job.trainer._save_checkpoint = lambda: job.calls.append("save")
    else:
        (tmp_path / "model.safetensors").unlink()
    coverage = job.prove()
    assert ("save" in job.calls, coverage["worst_case"]) == (False, True)
    assert [line for line in coverage["not_covered"] if line.startswith("A save") and why in line]


@pytest.mark.parametrize("stage", ["actor_update", "save", "sync"])
@pytest.mark.parametrize(
    "text",
    [OUT_OF_MEMORY, "CUBLAS_STATUS_ALLOC_FAILED", "The actor died unexpectedly", "NCCL error"],
)
def test_an_error_that_may_come_of_memory_ends_the_run(job, stage, text):
    job.errors[stage] = ValueError("the call failed")
    job.errors[stage].__cause__ = RuntimeError(text)
    with pytest.raises(ValueError, match="the call failed"):
        job.prove()
    assert (job.calls[-1], job.record().was_cut_off, list(job.work.glob("*"))) == (stage, True, [])


def test_any_other_error_costs_only_the_coverage(job):
    quoted = "Traceback:\n  File \"memory_utils.py\", line 3\n    cuda_alloc()\nKeyError: 'pixels'"
    job.errors["actor_logprob"] = RuntimeError(quoted)
    coverage = job.prove()
    assert (job.calls, job.record().was_cut_off) == (["sleep", "actor_logprob"], False)
    assert (coverage["worst_case"], coverage["stages"]) == (False, [])
    assert any("KeyError: 'pixels'" in line for line in coverage["not_covered"])


def test_what_made_up_tokens_leave_out_is_named(job, tmp_path):
    (tmp_path / "config.json").write_text('{"text_config": {"num_experts": 8}}')
    job.runner.has_images = True
    job.trainer.config["actor_rollout_ref"]["rollout"]["multi_turn"] = {"enable": True}
    images, experts, turns = job.prove(duties=())["not_covered"]
    assert ("Images" in images, "experts" in experts, "multi-turn" in turns) == (True,) * 3


def test_a_rollout_probe_has_the_same_prompts_each_time_and_checks_its_lengths(probing):
    rollout, lengths = probing("rollout"), [(5, [3, 9]), (2, [4])]
    tokenizer = SimpleNamespace(vocab_size=6, all_special_ids=[0, 1])
    requests = rollout.seeded_requests(tokenizer, lengths, 3)
    shapes = [(len(prompt), tokens) for prompt, tokens in requests]
    assert shapes == [(5, 3), (5, 9), (2, 4), (5, 3), (5, 9)]
    assert requests[0].prompt == requests[1].prompt != requests[3].prompt
    assert min(min(prompt) for prompt, _ in requests) == 2
    assert rollout.seeded_requests(tokenizer, lengths, 2) == requests[:3]

    async def stop_at_8(_, prompt_ids, sampling_params):
        return SimpleNamespace(token_ids=[2] * min(8, sampling_params["max_tokens"]))

    keys = dict.fromkeys(("temperature", "top_p", "top_k", "calculate_log_probs"), 1)
    config = OmegaConf.create({"actor_rollout_ref": {"rollout": keys | {"max_model_len": 14}}})
    servers = SimpleNamespace(get_client=lambda: SimpleNamespace(generate=stop_at_8))
    trainer = SimpleNamespace(config=config, llm_server_manager=servers)
    rollout.generate(trainer, requests)  # the context leaves no more
    config.actor_rollout_ref.rollout.max_model_len = 100
    with pytest.raises(probing("training").InvalidProbe, match="8 tokens where 9"):
        rollout.generate(trainer, requests)


@pytest.mark.parametrize("engine_lives", [True, False])
def test_a_failed_generation_puts_only_a_living_engine_to_sleep(job, probing, engine_lives):
    invalid = probing("training").InvalidProbe
    error = invalid("too few tokens") if engine_lives else RuntimeError(OUT_OF_MEMORY)
    job.runner.trainer, job.runner.measure = job.trainer, Mock(side_effect=[None, error])
    job.trainer.tokenizer = SimpleNamespace(vocab_size=6, all_special_ids=[])
    probe = {"stage": "rollout", "settings": {}, "sequences": 1}
    with pytest.raises(type(error)):
        probing("rollout").run(job.runner, probe, [(5, [3])])
    assert job.calls == ["sleep"] * engine_lives


@pytest.mark.verl
@pytest.mark.slow
@pytest.mark.parametrize("version", ["0.3.0.post1", "0.6.1"])
def test_an_old_release_validates_and_saves_with_its_own_code(tmp_path, version):
    overrides, orders = write_project(tmp_path, version), trial_orders(tmp_path)
    (tmp_path / "model/model.safetensors").write_bytes(bytes(2000))
    orders["proof"] = {"log": str(tmp_path / "proof.jsonl"), "validates_and_saves": True}
    found = run_entry(tmp_path, *overrides, orders=orders)
    assert (found.code, list(found.steps)) == (0, [1, 2, 3]), found.output
    assert calls(tmp_path) == [*["generate", "update"] * 3, "save", "save", "validate"]
    coverage = read_proof_record(tmp_path, LAUNCH).coverage(did_all_steps=True)
    assert (coverage["worst_case"], coverage["stages"]) == (False, ["checkpoint", "validation"])
    assert list((tmp_path / "run/work").iterdir()) == []


@pytest.mark.parametrize("purpose", ["probe", "screen", "proof"])
def test_a_searchs_run_gets_its_orders_and_a_container_sees_what_they_name(tmp_path, purpose):
    write_script(tmp_path)
    search = {"maximize": "tokens_per_second", "baseline": "c0", "worst_case": True}
    rows = [{"actor_micro_batch": size, "total_training_steps": 2} for size in (1, 2)]
    plan = load_plan(write_script_protocol(tmp_path, rows, design="search", search=search))
    site = Site.model_validate({"container": {"image": "verl.sif"}})
    evidence, work = tmp_path / "out/claims/00000/run-1", tmp_path / "out/work/00000-1"
    wanted = {"lengths": [[9, [9]]] * 50_000} if purpose == "probe" else None
    run = RunContext(plan.configurations["c1"], 7, evidence, work, tmp_path / "scratch")
    run = replace(run, purpose=purpose, probe_orders=wanted)
    run.write_probe_orders()
    invocation = trainer_for(plan, site).invocation(run)
    orders = json.loads(invocation.variables["RLVRAM_SCRIPT"])
    assert ("probe" in orders, "proof" in orders) == (purpose == "probe", purpose != "probe")
    own = orders.get("probe") or orders["proof"]
    assert (Path(own["rule"], "records.py").is_file(), own["rule"] in invocation.argv) == (
        True,
    ) * 2
    assert (str(tmp_path / "out") in invocation.argv) == (purpose == "proof")
    if wanted:
        assert json.loads(Path(own["orders"]).read_text()) == wanted
        assert max(map(len, invocation.argv)) < 2**17  # Linux's limit on one argument
    else:
        assert own["validates_and_saves"] == (purpose == "proof")
