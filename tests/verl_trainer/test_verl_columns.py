"""The columns beyond GRPO with LoRA are launched, predicted and exported alike."""

import json

import pytest
from support.campaigns import rlvram_json
from support.composed import Script, compose_records
from support.verl import (
    NEWEST,
    VERSIONS,
    compose_config,
    make_run,
    make_trainer,
    search_path,
    write_model,
    write_protocol,
)

from rlvram.estimate.metadata.from_checkpoint import ModelFinder
from rlvram.estimate.observations import own_observations
from rlvram.estimate.predict import prepare_cases
from rlvram.estimate.unmodelled import modelled
from rlvram.frameworks.verl.settings.reading import read_config
from rlvram.frameworks.verl.stack import critic_of
from rlvram.launch.environment import PAYLOAD, ask_payload
from rlvram.launch.trainer import trainer_for
from rlvram.launch.trainers.verl import trainer as trainer_module
from rlvram.protocols.configuration import MEMORY_SETTINGS
from rlvram.protocols.errors import InputError
from rlvram.protocols.planning.load import load_plan
from rlvram.slurm.site import Site

omegaconf = pytest.importorskip("omegaconf")

A = "actor_rollout_ref"
# Written out apart from the product's own table.
COLUMNS = [
    ("algorithm", "ppo", "algorithm.adv_estimator", "gae"),
    ("adaptation", "full", f"{A}.model.lora_rank", 0),
    ("strategy", "fsdp2", f"{A}.actor.strategy", "fsdp2"),
    ("use_dynamic_bsz", True, f"{A}.actor.use_dynamic_bsz", True),
    ("max_tokens_per_gpu", 5000, f"{A}.ref.log_prob_max_token_len_per_gpu", 5000),
    ("sequence_parallel_size", 2, f"{A}.actor.ulysses_sequence_parallel_size", 2),
    ("use_fused_kernels", True, f"{A}.model.use_fused_kernels", True),
    ("activation_offload", True, f"{A}.model.enable_activation_offload", True),
    ("use_kl_loss", False, f"{A}.actor.use_kl_loss", False),
    ("enforce_eager", True, f"{A}.rollout.enforce_eager", True),
    ("layered_summon", False, f"{A}.rollout.layered_summon", False),
    ("force_response_length", True, f"{A}.rollout.ignore_eos", True),
    ("optimizer_offload", True, f"{A}.actor.fsdp_config.optimizer_offload", True),
]
ALL = {column: value for column, value, _, _ in COLUMNS} | {"verl_trainer": "legacy"}


def command(trainer, folder, name="c0", version=NEWEST):
    return trainer.invocation(make_run(trainer, folder, name, version)).argv[3:]


@pytest.mark.verl
@pytest.mark.parametrize("version", VERSIONS)
def test_each_column_arrives_at_its_key(tmp_path, version):
    trainer = make_trainer(tmp_path, [ALL])
    assert trainer.plan_problems() == []
    config = compose_config(version, command(trainer, tmp_path, version=version))
    expected = {key: value for _, _, key, value in COLUMNS}
    expected["critic.model.path"] = config[A].model.path
    expected["trainer.use_v1"] = False if version == NEWEST else None
    assert {key: omegaconf.OmegaConf.select(config, key) for key in expected} == expected


@pytest.mark.verl
@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("row", [ALL, {"algorithm": "ppo", "parameter_offload": True}])
def test_the_critic_that_is_launched_is_the_one_that_is_predicted(tmp_path, version, row):
    row = row | {"verl_version": version, "force_response_length": False}
    trainer = make_trainer(tmp_path, [row])
    config = compose_config(version, command(trainer, tmp_path, version=version))
    _, stack = modelled(read_config(omegaconf.OmegaConf.to_container(config)))
    [case], _ = prepare_cases(trainer.plan.path)
    predicted = critic_of(case.row, case.stack)
    unused = {"micro_batch", "forward_micro_batch"} if predicted.token_cap else set()
    assert stack.critic.model_dump(exclude=unused) == predicted.model_dump(exclude=unused)


@pytest.mark.verl
def test_verl_validates_them(tmp_path):
    site = {"environment": {"PYTHONPATH": search_path(tmp_path, NEWEST, ())}}
    model = tmp_path / "model"
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}  # for the critic
    (write_model(model) / "config.json").write_text(json.dumps(config))
    rows = [ALL, {"algorithm": "ppo"}, {"adaptation": "full"}]
    trainer = make_trainer(tmp_path, rows, site=site, model=str(model))
    questions = tmp_path / "questions.json"
    names = trainer.plan.configurations
    questions.write_text(json.dumps([("validate", command(trainer, tmp_path, n)) for n in names]))
    run = make_run(trainer, tmp_path)
    run.scratch.mkdir()
    checker = trainer.python_invocation(run, [str(PAYLOAD / "rlvram_verl/check.py")])
    assert ask_payload(trainer.site, checker, str(questions)) == [{"value": None}] * 3


def test_columns_at_their_defaults_add_nothing_to_the_command(tmp_path):
    words = " ".join(command(make_trainer(tmp_path), tmp_path))
    added = ("strategy", "dynamic", "token_len", "ulysses", "fused", "eager", "eos", " critic.")
    assert [word for word in added if word in words] == []


@pytest.mark.parametrize(
    ("rows", "keys", "said"),
    [
        ([{"use_dynamic_bsz": True, "max_tokens_per_gpu": 2000}], {}, "as max_tokens_per_gpu"),
        ([{"sequence_parallel_size": 3}], {}, "does not divide gpu_count 4"),
        ([{"force_response_length": True, "verl_version": "0.8.0"}], {}, "before 0.9 cannot"),
        ([{}], {"verl_overrides": [f"{A}.rollout.response_length=8"]}, "max_response_length"),
        ([{"use_fused_kernels": True}], {"device": "host"}, "needs a GPU"),
        ([{"algorithm": "ppo"}], {"trainer": "trl"}, "algorithm ppo, which the trl"),
        ([{"lora_rank": 0}], {"trainer": "trl"}, "adaptation full, which the trl"),
        ([{"strategy": "fsdp2"}], {"trainer": "trl"}, "strategy fsdp2, which the trl"),
        ([{"algorithm": "ppo"}], {"verl_overrides": ["algorithm.adv_estimator=rloo"]}, "against"),
        (
            [{"enforce_eager": False}, {"enforce_eager": True}],
            {"verl_overrides": [f"{A}.rollout.enforce_eager=True"]},
            "makes enforce_eager True in every run",
        ),
    ],
)
def test_a_column_that_would_not_be_honoured_is_refused(tmp_path, rows, keys, said):
    try:
        problems = make_trainer(tmp_path, rows, **keys).plan_problems()
    except InputError as error:
        problems = error.problems
    assert said in " ".join(map(str, problems))


@pytest.mark.parametrize(
    ("row", "overrides"),
    [
        ({"use_dynamic_bsz": True, "actor_micro_batch": 7}, []),
        ({"sequence_parallel_size": 2, "actor_micro_batch": 32}, []),
        ({"adaptation": "full"}, [f"{A}.rollout.load_format=dummy"]),
        ({"algorithm": "GRPO"}, ["algorithm.adv_estimator=rloo", f"{A}.actor.strategy=fsdp2"]),
    ],
)
def test_what_verl_can_run_is_accepted(tmp_path, row, overrides):
    assert make_trainer(tmp_path, [row], verl_overrides=overrides).plan_problems() == []


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ({"verl_version": "0.9.1"}, "has verl 0.8.0, but verl_version is 0.9.1"),
        ({"vllm_version": "0.18"}, "has vllm 0.24.0\\+cpu, but vllm_version is 0.18"),
        ({"force_response_length": True}, "before 0.9 cannot"),
        ({"verl_trainer": "v1"}, "before 0.9 cannot"),
    ],
)
def test_another_installed_release_is_refused(tmp_path, monkeypatch, row, said):
    versions = {"verl": "0.8.0", "vllm": "0.24.0+cpu", "peft": "0.18.0", "flash_attn": "2.8"}
    monkeypatch.setattr(trainer_module, "probe_packages", lambda *_: versions)
    assert make_trainer(tmp_path, [{"verl_version": "0.8", "vllm_version": "0.24.0"}]).probe()
    with pytest.raises(InputError, match=said):
        make_trainer(tmp_path, [row]).probe()


@pytest.mark.parametrize(
    ("keys", "more", "is_refused"),
    [
        ({"device": "host"}, {}, True),
        ({"trainer": "trl"}, {}, True),
        ({"device": "host"}, {"actor_micro_batch": 4}, False),
        ({}, {}, False),
    ],
)
def test_rows_that_differ_only_in_a_column_with_no_effect_are_refused(
    tmp_path, keys, more, is_refused
):
    rows = [{"vllm_gpu_memory_utilization": 0.3}, {"vllm_gpu_memory_utilization": 0.8, **more}]
    plan = load_plan(write_protocol(tmp_path, rows, **keys))
    said = " ".join(map(str, trainer_for(plan, Site()).plan_problems()))
    assert ("vllm_gpu_memory_utilization has no effect" in said) == is_refused


def test_lengths_forced_by_an_override_need_a_release_that_obeys(tmp_path, monkeypatch):
    versions = {"verl": "0.9.1", "vllm": "0.24.0", "flash_attn": "2.8", "transfer_queue": "1"}
    monkeypatch.setattr(trainer_module, "probe_packages", lambda *_: versions)
    trainer = make_trainer(tmp_path, [{}], verl_overrides=[f"{A}.rollout.ignore_eos=True"])
    assert trainer.probe()
    versions |= {"verl": "0.8.0", "peft": "0.18.0"}
    with pytest.raises(InputError, match="force_response_length, which verl before"):
        trainer.probe()


@pytest.mark.parametrize(
    ("row", "overrides"),
    [(ALL, []), ({"gpu_count": 1}, [f"{A}.actor.use_dynamic_bsz=True", "trainer.use_v1=False"])],
)
def test_an_export_calibrates_with_the_columns_that_were_predicted(tmp_path, row, overrides):
    protocol = write_protocol(tmp_path, [row], verl_overrides=overrides)
    campaign = compose_records(protocol, tmp_path / "campaign", lambda *_: Script())
    rlvram_json("export", campaign, "--out", tmp_path / "tables")
    [learnt] = own_observations([tmp_path / "tables/configurations.csv"], ModelFinder({}))
    [case], _ = prepare_cases(protocol)
    assert learnt.case.row.model_dump(include=set(MEMORY_SETTINGS)) == case.row.model_dump(
        include=set(MEMORY_SETTINGS)
    )
    assert (case.row.use_dynamic_bsz, case.row.layered_summon) == (True, False)
    assert case.row.verl_trainer == "legacy"
    assert case.row.algorithm == load_plan(protocol).configurations["c0"].algorithm
