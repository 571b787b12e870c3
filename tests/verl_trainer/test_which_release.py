"""Which release a prediction models, and what it then reads and allocates."""

import shutil

import pytest
from support.engines import words
from support.release_keys import real_config
from support.verl import NEWEST, OLD_VERSIONS, VERSIONS, verl_folder

from rlvram.estimate.memory import roles
from rlvram.estimate.memory.case import Case, defers_reduction
from rlvram.estimate.metadata.model_metadata import known_models
from rlvram.estimate.observations import published_observations
from rlvram.estimate.predict import predict, prepare_cases
from rlvram.frameworks.verl.keys import VERL_DEFAULTS
from rlvram.frameworks.verl.overrides import Overrides
from rlvram.frameworks.verl.release_keys import listed_release
from rlvram.frameworks.verl.releases import MEASURED_VERSION
from rlvram.frameworks.verl.settings.reading import read_config, read_launch
from rlvram.frameworks.verl.settings.values import Values
from rlvram.frameworks.verl.which_release import Found
from rlvram.protocols.configuration import Configuration

MODEL = "Qwen/Qwen2.5-3B-Instruct"
BASE = f"algorithm.adv_estimator=grpo A.model.path={MODEL} A.rollout.n=4 trainer.n_gpus_per_node=8"
PER_GPU = "A.actor.ppo_micro_batch_size_per_gpu=4 A.rollout.log_prob_micro_batch_size_per_gpu=4"
GLOBAL = "A.actor.ppo_micro_batch_size=16 A.rollout.log_prob_micro_batch_size=32"
QWEN_32B = """{"model_type": "qwen2", "hidden_size": 5120, "intermediate_size": 27648,
"num_hidden_layers": 64, "num_attention_heads": 40, "num_key_value_heads": 8,
"vocab_size": 152064, "tie_word_embeddings": false, "max_position_embeddings": 32768}"""


def as_case(settings):
    row = Configuration(configuration_id="c", workload_id="own", **settings.columns)
    return Case(row, known_models()[MODEL], settings.stack)


def case_of(overrides=PER_GPU, version=None, **found):
    values = Values({}, VERL_DEFAULTS).overridden_by(Overrides(words(f"{BASE} {overrides}")))
    stated = {"verl_version": version} if version else {}
    return as_case(read_launch(values, stated, Found(**found)))


def write_script(folder, overrides=PER_GPU):
    launch = " ".join(["python3 -m verl.trainer.main_ppo", *words(f"{BASE} {overrides}")])
    (folder / "run.sh").write_text(launch)
    return folder / "run.sh"


def copy_verl(folder, version, saying):
    shutil.copytree(verl_folder(version) / "verl/trainer/config", folder / "verl/trainer/config")
    (folder / "verl/version").mkdir()
    (folder / "verl/version/version").write_text(saying)


@pytest.mark.parametrize(
    ("clues", "version", "why"),
    [
        ({"version": "0.3.0", "own": "0.4.1", "logged": "0.5.0"}, "0.3.0", ""),
        ({"own": "0.4.1", "logged": "0.5.0", "installed": "0.8.0"}, "0.4.1", "own verl/"),
        ({"logged": "0.5.0", "installed": "0.8.0"}, "0.5.0", "the log"),
        ({"installed": "0.8.0"}, "0.8.0", "is installed"),
        ({}, NEWEST, "the newest"),
    ],
)
def test_the_first_clue_decides_and_is_named(clues, version, why):
    case = case_of(**clues)
    assert (case.verl_version, case.stack.differences) == (version, ())
    assert why in case.release_note
    assert (version in case.release_note) == bool(why)


@pytest.mark.parametrize(
    ("overrides", "version"),
    [
        (f"{PER_GPU} A.actor.fsdp_config.grad_offload=True", "0.2"),
        (f"{PER_GPU} A.rollout.load_format=dummy_dtensor", "0.5.0"),
        (f"{PER_GPU} A.rollout.mode=sync", "0.6.1"),
        (f"{PER_GPU} critic.model.fsdp_config.param_offload=True", "0.7.1"),
        (f"{PER_GPU} +critic.model.fsdp_config.param_offload=True", NEWEST),
        (f"{GLOBAL} A.model.use_remove_padding=True", "0.1"),
        (f"{GLOBAL} algorithm.use_kl_in_reward=False", "0.7.1"),
    ],
)
def test_keys_rule_out_releases_and_even_the_installed_one(overrides, version):
    for case in (case_of(overrides), case_of(overrides, installed=NEWEST)):
        assert case.verl_version == version
    assert case_of(overrides, "0.8.0").verl_version == "0.8.0"


def test_the_note_names_the_key_that_rules_out_later_releases():
    assert "rollout.mode=sync" in case_of(f"{PER_GPU} A.rollout.mode=sync").release_note


@pytest.mark.parametrize(
    ("named", "listed"),
    [
        ("0.2.0.dev", "0.2"),
        ("0.3.1.dev", "0.3.0.post1"),
        ("0.4.0", "0.4.1"),
        ("0.4.1.dev", "0.4.1"),
        ("0.5.0.dev0", "0.5.0"),
        ("0.7.0.dev", "0.6.1"),
        ("0.8.0.dev0+g1a2b", "0.7.1"),
        ("0.9.0.dev", "0.8.0"),
        ("2.0", NEWEST),
    ],
)
def test_a_forks_version_is_taken_for_the_release_that_it_follows(named, listed):
    assert listed_release(case_of(version=named).verl_version) == listed
    assert listed_release(case_of(own=named).verl_version) == listed


def test_keys_move_a_development_version_to_the_release_that_it_is_named_for():
    assert case_of(f"{PER_GPU} trainer.use_v1=True", "0.9.0.dev").verl_version == "0.9.0"
    for named in ("0.10.0.dev", MEASURED_VERSION):
        assert defers_reduction(case_of(version=named))
        switch = "A.actor.fsdp_config.use_no_sync_for_gradient_accumulation=False"
        assert not defers_reduction(case_of(f"{PER_GPU} {switch}", named))


@pytest.mark.verl
@pytest.mark.parametrize("version", [*OLD_VERSIONS, *VERSIONS])
def test_a_printed_config_shows_its_release_and_reads_as_its_defaults(version):
    sizes = GLOBAL if version == "0.1" else PER_GPU
    printed = as_case(read_config(real_config(version), {}, words(f"{BASE} {sizes}")))
    named = case_of(sizes, version)
    assert (printed.verl_version, printed.stack.differences) == (version, ())
    assert printed.release == named.release
    aside = {"verl_version", "verl_trainer"}
    assert printed.row.model_dump(exclude=aside) == named.row.model_dump(exclude=aside)
    assert printed.stack.memory_key == named.stack.memory_key


@pytest.mark.verl
def test_a_projects_own_config_beats_its_version_and_gives_the_defaults(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    copy_verl(tmp_path, "0.2", saying="0.1")
    config = tmp_path / "verl/trainer/config/ppo_trainer.yaml"
    config.write_text(config.read_text().replace("utilization: 0.5", "utilization: 0.35"))
    [case], _ = prepare_cases(write_script(tmp_path), accelerator="H100")
    assert (case.verl_version, case.row.vllm_gpu_memory_utilization) == ("0.2", 0.35)
    assert "project's own verl/" in case.release_note


def test_a_few_keys_of_a_config_show_the_release_only_roughly():
    case = as_case(read_config({"data": {"train_batch_size": 64}}, {}, words(f"{BASE} {PER_GPU}")))
    assert (case.verl_version, len(case.stack.differences)) == ("0.8.0", 1)
    assert "a config without trainer.use_v1" in case.release_note


def test_the_installed_vllm_counts_only_beside_a_verl_that_can_use_it():
    def vllm(**found):
        return case_of(**found).row.vllm_version

    assert vllm(installed="0.5.0", installed_vllm="0.9.1") == "0.9.1"
    assert vllm(installed="0.5.0", installed_vllm="0.24.0") is None
    assert vllm(installed_vllm="0.24.0") is None


@pytest.mark.parametrize("route", ["script", "overrides", "options", "table"])
def test_a_large_model_on_many_gpus_does_not_fail_for_want_of_a_release(tmp_path, route):
    (tmp_path / "config.json").write_text(QWEN_32B)
    launch = f"{PER_GPU} A.model.path={tmp_path} trainer.nnodes=128 A.rollout.max_model_len=1024"
    launch += " A.rollout.tensor_model_parallel_size=8 data.train_batch_size=4096"
    launch += " A.actor.ppo_mini_batch_size=4096"
    row = {
        "configuration_id": "c",
        "model_id": tmp_path,
        "gpu_count": 1024,
        "lora_rank": 0,
        "rollout_tp_size": 8,
        "train_batch_size": 4096,
        "actor_micro_batch": 4,
        "vllm_gpu_memory_utilization": 0.5,
    }
    (tmp_path / "rows.csv").write_text(f"{','.join(row)}\n{','.join(map(str, row.values()))}\n")
    given = {
        "script": {"source": write_script(tmp_path, launch)},
        "overrides": {"overrides": words(f"{BASE} {launch}")},
        "options": row | {"model_id": str(tmp_path)},
        "table": {"source": tmp_path / "rows.csv"},
    }[route]
    [answer] = predict(accelerator="H100", **given)
    assert answer.predicted_state == "within_margin"
    assert any(f"verl {NEWEST} is assumed" in note for note in answer.notes)
    [deferring] = predict(accelerator="H100", verl_version="0.9.0", **given)
    assert deferring.lower_mib > 32e9 * 2 / 2**20 > answer.lower_mib  # a whole gradient


def test_the_studys_rows_keep_the_builds_that_they_were_measured_with():
    versions = {(each.case.is_amd, each.case.verl_version) for each in published_observations()}
    assert versions == {(False, MEASURED_VERSION), (True, "0.9.0")}


def test_the_first_release_counts_the_prompts_of_all_gpus():
    def sizes(case):
        return case.row.actor_micro_batch, case.row.rollout_logprob_micro_batch

    assert sizes(case_of(GLOBAL, "0.1")) == (16 // 8 * 4, 32 // 8 * 4)
    assert sizes(case_of(GLOBAL, "0.2")) == (16 // 8, 32 // 8)
    assert sizes(case_of("", "0.1")) == (64 // 8 * 4, 128 // 8 * 4)
    critic = case_of("algorithm.adv_estimator=gae", "0.1").stack.critic
    assert (critic.micro_batch, critic.gradient_checkpointing) == (64 // 8, False)


@pytest.mark.parametrize(
    ("version", "element_bytes", "is_on_host", "computes_entropy"),
    [("0.1", 2, False, True), ("0.3.0", 2, True, True), ("0.6.1", 4, True, False)],
)
def test_the_reference_model_is_its_releases(version, element_bytes, is_on_host, computes_entropy):
    case = case_of(f"{PER_GPU} A.actor.use_kl_loss=True", version)
    reference = roles.reference_role(case, roles.actor_role(case))
    assert (reference.element_bytes, reference.stays_on_host) == (element_bytes, is_on_host)
    assert reference.computes_entropy == computes_entropy


def test_a_copy_with_the_kl_switch_has_no_forced_reference_or_entropy():
    def forced(overrides):
        case = case_of(f"{PER_GPU} A.actor.entropy_coeff=0 {overrides}", "0.3.0")
        return roles.has_reference_pass(case), roles.actor_role(case).options.entropy_in_loss

    assert forced("") == (True, True)
    assert forced("algorithm.use_kl_in_reward=False") == (False, False)


@pytest.mark.parametrize(
    ("version", "overrides", "pads_to_caps", "is_sorted", "is_limit"),
    [
        ("0.5.0", "", True, False, False),
        ("0.7.1", "", True, True, False),
        ("0.7.1", "trainer.balance_batch=False", True, False, False),
        ("0.7.1", "trainer.use_legacy_worker_impl=disable", False, True, False),
        (NEWEST, "", False, True, True),
    ],
)
def test_batches_are_cut_as_the_release_does(version, overrides, pads_to_caps, is_sorted, is_limit):
    batching = roles.actor_role(case_of(f"{PER_GPU} {overrides}", version)).training
    assert (batching.pads_to_caps, batching.sorted_by_length) == (pads_to_caps, is_sorted)
    assert batching.budget_is_a_limit == is_limit


def test_each_release_reads_its_own_key_for_compiling():
    def compiles(version, section):
        return case_of(
            f"{PER_GPU} A.{section}.use_torch_compile=False", version
        ).stack.torch_compile

    assert (compiles("0.7.1", "actor"), compiles("0.7.1", "actor.fsdp_config")) == (False, True)
    assert (compiles("0.8.0", "actor"), compiles("0.8.0", "actor.fsdp_config")) == (True, False)


@pytest.mark.parametrize(
    ("version", "overrides", "tokens"),
    [
        ("0.6.1", "", 1024),
        ("0.7.0", "A.rollout.max_model_len=2000", None),
        ("0.7.1", "A.rollout.max_model_len=2000", "2000"),
        ("0.7.1", "", None),
        ("0.7.1", "A.rollout.name=sglang", 1024),
    ],
)
def test_an_unset_model_length_is_the_lengths_or_the_whole_context(version, overrides, tokens):
    arguments = Overrides(words(f"{BASE} {PER_GPU} {overrides}"))
    values = Values({}, VERL_DEFAULTS).overridden_by(arguments)
    assert read_launch(values, {"verl_version": version}).columns.get("max_model_len") == tokens


@pytest.mark.parametrize(
    ("version", "overrides", "sequences"),
    [
        (NEWEST, "", None),
        (NEWEST, "trainer.val_before_train=False", 0),
        (NEWEST, "trainer.val_before_train=False trainer.test_freq=5", None),
        (NEWEST, "data.val_batch_size=64 data.val_max_samples=30 A.rollout.val_kwargs.n=8", 240),
        ("0.3.0", "data.val_batch_size=64", None),
        ("0.4.1", "data.val_batch_size=64", 64),
    ],
)
def test_validations_sequences_are_read(version, overrides, sequences):
    assert case_of(f"{PER_GPU} {overrides}", version).stack.validation_sequences == sequences
