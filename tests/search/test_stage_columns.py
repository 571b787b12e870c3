"""The columns that set one stage apart, held against real Hydra and verl's own classes."""

import json
import os
import subprocess
import sys

import pytest
from support.engines import A, composed, search, words, write_launch
from support.verl import NEWEST, search_path, verl_folder, write_model

from rlvram.estimate.predict import predict
from rlvram.frameworks.verl.overrides import spell
from rlvram.frameworks.verl.scripts.columns import column_orders, given_values
from rlvram.frameworks.verl.scripts.paste import overrides_to_paste
from rlvram.frameworks.verl.stage_keys import STAGE_COLUMNS
from rlvram.launch.payload.rlvram_verl.columns import choose
from rlvram.launch.payload.rlvram_verl.job_columns import job_facts, values
from rlvram.launch.trainer import trainer_for
from rlvram.orchestrator.authoring.fit.request import parsed_row
from rlvram.orchestrator.authoring.script_protocol import Resources, script_protocol
from rlvram.protocols.configuration import Configuration
from rlvram.protocols.errors import InputError
from rlvram.protocols.planning.load import plan_from_document
from rlvram.protocols.planning.seals import configurations_sha256
from rlvram.protocols.probing.stages import OFFLOAD_COLUMNS, RESTART_COLUMNS, SPLIT_COLUMNS
from rlvram.slurm.site import Site

PPO = words(
    "data.train_batch_size=256 A.actor.ppo_mini_batch_size=64 A.rollout.n=2 A.rollout.name=vllm "
    "trainer.n_gpus_per_node=8 algorithm.adv_estimator=gae A.actor.use_kl_loss=True "
    "A.model.path=Qwen/Qwen2.5-3B-Instruct"
)
FIXED = words(
    "A.actor.ppo_micro_batch_size_per_gpu=4 A.rollout.log_prob_micro_batch_size_per_gpu=4 "
    "A.ref.log_prob_micro_batch_size_per_gpu=4 critic.ppo_micro_batch_size_per_gpu=4"
)
DYNAMIC = words("A.actor.use_dynamic_bsz=True")
SEAL = "aba13188c28cd173d90c7fcf8dfa01223f19109aa1d39cffdc2c110747589008"  # by release 5871471
LEGACY = ["trainer.use_v1=False"]
BUDGETS = {"rollout_logprob_max_tokens": 4096, "ref_logprob_max_tokens": 5120}
TO_DYNAMIC = {"use_dynamic_bsz": True, "max_tokens_per_gpu": 3072, **BUDGETS}
TO_FIXED = {"use_dynamic_bsz": False, "actor_micro_batch": 2, "rollout_logprob_micro_batch": 8}
CRITIC = {"critic_parameter_offload": True, "critic_optimizer_offload": True}
ONE_BUDGET = CRITIC | {"critic_max_tokens": 2048, "critic_forward_max_tokens": 2048}
TWO_BUDGETS = CRITIC | {"critic_max_tokens": 2048, "critic_forward_max_tokens": 8192}
FIXED_CRITIC = {
    "critic_dynamic_bsz": False,
    "critic_micro_batch": 2,
    "critic_forward_micro_batch": 8,
}
# The release, the script's own arguments, and a row's columns.
CHANGES = [
    (NEWEST, FIXED, TO_DYNAMIC | ONE_BUDGET),
    (NEWEST, [*FIXED, *words("A.rollout.log_prob_use_dynamic_bsz=False")], TO_DYNAMIC),
    (NEWEST, DYNAMIC, TO_FIXED | {"ref_logprob_dynamic_bsz": True}),
    (NEWEST, [*DYNAMIC, *LEGACY], TO_FIXED | TWO_BUDGETS | {"ref_logprob_micro_batch": 16}),
    (NEWEST, ["model_engine=megatron", *FIXED], TO_DYNAMIC | ONE_BUDGET),
    (NEWEST, ["model_engine=veomni", *FIXED], FIXED_CRITIC | CRITIC),
    (NEWEST, ["model_engine=torchtitan", *DYNAMIC], BUDGETS | ONE_BUDGET),
    ("0.8.0", FIXED, TO_DYNAMIC | TWO_BUDGETS),
    ("0.8.0", DYNAMIC, TO_FIXED | FIXED_CRITIC | {"ref_logprob_micro_batch": 4}),
]
# It validates each config as verl does, and shows what the trainer would give the critic's engine.
VALIDATE = """
import json, sys
from omegaconf import OmegaConf
from verl.utils.config import omega_conf_to_dataclass, validate_config
for tree in json.load(sys.stdin):
    config = OmegaConf.create(tree)
    validate_config(config, True, True)
    own = config.actor_rollout_ref
    assert own.actor.use_dynamic_bsz == own.rollout.log_prob_use_dynamic_bsz
    critic = omega_conf_to_dataclass(config.critic)
    engine, forward = critic.engine, critic.ppo_infer_max_token_len_per_gpu
    update = forward if config.trainer.get("use_v1") else critic.ppo_max_token_len_per_gpu
    print("critic", json.dumps({
        "critic_dynamic_bsz": engine.use_dynamic_bsz,
        "critic_micro_batch": engine.micro_batch_size_per_gpu,
        "critic_forward_micro_batch": engine.infer_micro_batch_size_per_gpu,
        "critic_max_tokens": update,
        "critic_forward_max_tokens": forward,
        "critic_parameter_offload": engine.param_offload,
        "critic_optimizer_offload": engine.optimizer_offload,
    }))
"""


def tree_of(version, arguments):
    return composed(verl_folder(version) / "verl/trainer/config", "ppo_trainer", arguments)[1]


def row_of(columns):
    return parsed_row("test", {"configuration_id": "c", "gpu_count": 8, **columns})


def orders_for(columns, baseline=None):
    orders = column_orders(row_of(columns), 1, (), baseline and row_of(baseline))
    return json.loads(json.dumps(orders))


def as_run(version, arguments, columns):
    """The config that Hydra composes with the hook's overrides for these columns."""
    chosen = choose(orders_for(columns), tree_of(version, arguments))
    return tree_of(version, [*arguments, *(f"++{k}={spell(v)}" for k, v in chosen.items())])


def script_plan(folder, *rows, overrides=()):
    named = [{"configuration_id": f"c{number}", **row} for number, row in enumerate(rows)]
    document = script_protocol(folder / "run.sh", folder, Resources(accelerator="H100"), named)
    return plan_from_document(document | {"verl_overrides": list(overrides)}, folder / "p.json")


def test_every_column_of_a_probe_is_one_of_a_scripts_row():
    probed = {*(c for split in SPLIT_COLUMNS.values() for c in split), *OFFLOAD_COLUMNS}
    assert {*probed, *RESTART_COLUMNS} <= {*Configuration.model_fields, *STAGE_COLUMNS}
    assert not row_of({}).model_dump().keys() & set(STAGE_COLUMNS)


@pytest.mark.verl
@pytest.mark.parametrize(
    ("version", "own", "columns"),
    [
        each if number == 2 else pytest.param(*each, marks=pytest.mark.slow)
        for number, each in enumerate(CHANGES)
    ],
)
def test_the_hook_and_pasted_overrides_give_each_column_its_value(tmp_path, version, own, columns):
    arguments = [*PPO, *own]
    run = as_run(version, arguments, columns)
    assert values(orders_for({}), run).items() >= columns.items()
    pasted = overrides_to_paste(row_of(columns), write_launch(tmp_path, arguments, version))
    assert tree_of(version, [*arguments, *pasted]) == run


@pytest.mark.verl
@pytest.mark.slow
@pytest.mark.parametrize("version", ["0.8.0", NEWEST])
def test_verl_accepts_switches_and_starts_and_its_critic_gets_the_values(tmp_path, version):
    write_model(tmp_path / "model")
    shape = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    (tmp_path / "model" / "config.json").write_text(json.dumps(shape))
    model = [f"critic.model.path={tmp_path / 'model'}", "critic.ppo_mini_batch_size=128"]
    cases = [(own, columns) for release, own, columns in CHANGES if release == version]
    for own in (FIXED, DYNAMIC):
        write_launch(tmp_path, [*PPO, *own, *model], version)
        first, *_, last = search(tmp_path).protocol.search.probes.starts
        cases += [(own, first), (own, last)]
    trees = [as_run(version, [*PPO, *own, *model], columns) for own, columns in cases]
    done = subprocess.run(
        [sys.executable, "-c", VALIDATE],
        input=json.dumps(trees),
        env=os.environ | {"PYTHONPATH": search_path(tmp_path, version), "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    critics = [json.loads(x[7:]) for x in done.stdout.splitlines() if x.startswith("critic ")]
    assert len(critics) == len(cases), done.stderr
    for critic, tree in zip(critics, trees, strict=True):
        assert critic.items() <= values(orders_for({}), tree).items()


@pytest.mark.verl
@pytest.mark.lengthy
def test_a_job_has_the_scripts_values_with_the_held_ones_and_its_links():
    stronger = words("+A.rollout.engine_kwargs.vllm.max_num_seqs=48 A.model.lora_rank=8")
    tree = tree_of(NEWEST, [*PPO, *FIXED, *stronger, f"{A}.actor.loss_scale_factor=512"])
    start = {"actor_micro_batch": 1, "train_batch_size": 32, "max_tokens_per_gpu": 2048}
    held = {"train_batch_size": 128, "max_tokens_per_gpu": 4096}
    job = job_facts(orders_for(start, held), tree)
    own, launched = job["own"], job["launched"]
    assert (own["actor_micro_batch"], launched["actor_micro_batch"]) == (4, 1)
    assert (own["ref_logprob_max_tokens"], launched["ref_logprob_max_tokens"]) == (4096, 2048)
    assert (own["max_num_seqs"], own["rollout_tp_size"]) == (48, 2)
    # verl ignores the micro batch that the script gives the critic.
    assert (own["critic_dynamic_bsz"], own["critic_micro_batch"]) == (True, None)
    assert job["own_batch"] == dict.fromkeys(job["own_batch"], 128)
    assert job["same_value"] == [
        ["use_dynamic_bsz", "rollout_logprob_dynamic_bsz", "ref_logprob_dynamic_bsz"],
        ["rollout_logprob_micro_batch", "ref_logprob_micro_batch"],
        ["rollout_logprob_max_tokens", "ref_logprob_max_tokens"],
        ["critic_max_tokens", "critic_forward_max_tokens"],
    ]
    assert job["followers"]["max_tokens_per_gpu"] == list(BUDGETS)
    assert job["loss_settings"]["critic.loss_scale_factor"] == 512

    apart = words("A.ref.log_prob_max_token_len_per_gpu=9000 A.rollout.name=trtllm")
    job = job_facts(orders_for({}), tree_of("0.8.0", [*PPO, *DYNAMIC, *apart]))
    assert job["same_value"] == [["use_dynamic_bsz", "rollout_logprob_dynamic_bsz"]]
    assert job["followers"]["max_tokens_per_gpu"] == ["rollout_logprob_max_tokens"]
    assert (job["own"]["enforce_eager"], job["loss_settings"]["trainer.use_v1"]) == (None, False)


@pytest.mark.verl
def test_older_workers_get_the_critics_older_keys():
    run = as_run("0.6.1", [*PPO, *FIXED], FIXED_CRITIC | CRITIC)["critic"]
    assert (run["ppo_micro_batch_size_per_gpu"], run["forward_micro_batch_size_per_gpu"]) == (2, 8)
    assert run["model"]["fsdp_config"]["param_offload"] is True


@pytest.mark.verl
@pytest.mark.parametrize("columns", [TWO_BUDGETS, {"rollout_logprob_dynamic_bsz": True}])
def test_the_hook_refuses_two_values_where_verl_has_one(columns):
    with pytest.raises(ValueError, match="Give both the same value"):
        choose(orders_for(columns), tree_of(NEWEST, [*PPO, *FIXED]))


@pytest.mark.parametrize(
    ("columns", "overrides", "cause"),
    [
        (TWO_BUDGETS, [], "differs from critic_forward_max_tokens"),
        ({"rollout_logprob_dynamic_bsz": True}, [], "differs from use_dynamic_bsz"),
        ({"critic_max_tokens": 1000}, [], "cannot hold the longest"),
        ({"critic_dynamic_bsz": False}, [], "critic_micro_batch is not set"),
        (FIXED_CRITIC | {"critic_micro_batch": 32}, [], "does not divide the 16 sequences"),
        (CRITIC, ["critic.fsdp.param_offload=False"], "would contradict the column"),
    ],
)
def test_a_plan_refuses_what_verl_would(tmp_path, columns, overrides, cause):
    write_launch(tmp_path, [*PPO, *FIXED])
    plan = script_plan(tmp_path, columns, overrides=overrides)
    assert cause in " ".join(each.cause for each in trainer_for(plan, Site()).plan_problems())


def test_an_override_of_such_a_key_needs_no_column(tmp_path):
    write_launch(tmp_path, [*PPO, *DYNAMIC])
    plan = script_plan(tmp_path, {}, overrides=words("A.ref.log_prob_max_token_len_per_gpu=9000"))
    assert trainer_for(plan, Site()).plan_problems() == []


def test_a_table_with_notes_under_such_names_loads_with_its_seal_and_is_not_run(tmp_path):
    write_launch(tmp_path, [*PPO, *FIXED])
    table = "configuration_id,critic_micro_batch,critic_dynamic_bsz\na,as the actor's,1\n"
    (tmp_path / "rows.csv").write_text(table)
    document = script_protocol(tmp_path / "run.sh", tmp_path) | {"configurations": "rows.csv"}
    rows = plan_from_document(document, tmp_path / "p.json").configurations
    assert configurations_sha256(rows) == SEAL
    with pytest.raises(InputError, match="if the column is a note, rename it"):
        given_values(rows["a"])


def test_a_prediction_uses_each_stages_column(tmp_path):
    write_launch(tmp_path, [*PPO, *DYNAMIC, *LEGACY, "data.max_response_length=4096"])
    budgets = {"critic_max_tokens": 4608, "critic_forward_max_tokens": 4608}
    rows = [{}, {"rollout_logprob_max_tokens": 32768}, {"ref_logprob_max_tokens": 65536}, budgets]
    rows += [FIXED_CRITIC | {"critic_micro_batch": 1}, {"critic_optimizer_offload": True}]
    plan = script_plan(tmp_path, *rows)
    plan.path.write_bytes(plan.content)
    own, logprob, reference, *critics, offloaded = (each.stages for each in predict(plan.path))
    assert (
        min(logprob["reference_logprob"], reference["reference_logprob"]) > own["reference_logprob"]
    )
    assert all(each["critic_update"] < own["critic_update"] for each in critics)
    assert offloaded["actor_update"] < own["actor_update"]


def test_a_prediction_without_a_script_refuses_such_a_column(tmp_path):
    columns = "configuration_id,model_id,gpu_count,actor_micro_batch,vllm_gpu_memory_utilization"
    row = "a,Qwen/Qwen2.5-3B-Instruct,2,4,0.5,4096"
    (tmp_path / "rows.csv").write_text(f"{columns},critic_max_tokens\n{row}\n")
    with pytest.raises(InputError, match="critic_max_tokens, which only a protocol with a script"):
        predict(tmp_path / "rows.csv")
