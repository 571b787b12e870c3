"""The table of releases agrees with the real config and source of each one."""

import re
from functools import cache

import pytest
from support.release_keys import real_keys, table_text
from support.verl import NEWEST, OLD_VERSIONS, VERSIONS, verl_folder

from rlvram.frameworks.verl import release_keys, releases
from rlvram.frameworks.verl.keys import VERL_DEFAULTS
from rlvram.frameworks.verl.releases import Release, verl_release

pytestmark = pytest.mark.verl
EVERY = (*OLD_VERSIONS, *VERSIONS)
A = "actor_rollout_ref"
# What a release does where its config has no key for it. Other absent keys do as they do today.
WITHOUT_KEY = {
    f"{A}.model.use_remove_padding": "false",
    "critic.model.use_remove_padding": "false",
    f"{A}.ref.fsdp_config.model_dtype": "bf16",
    "reward_model.use_reward_loop": "false",
}
OLD_WORKERS = "**/fsdp_workers.py"
OLD_ACTOR = "**/dp_actor.py"
ENGINE = "workers/engine/fsdp/transformer_impl.py"
VLLM = "**/vllm_rollout/*.py"
TRAINER = "trainer/ppo/ray_trainer.py"


@cache
def source(version, pattern):
    files = sorted((verl_folder(version) / "verl").glob(pattern))
    return "\n".join(file.read_text() for file in files if "experimental" not in file.parts)


def has(files, pattern):
    return lambda version: bool(re.search(pattern, source(version, files)))


def lacks(files, pattern):
    return lambda version: not has(files, pattern)(version)


def in_actor(version):
    """The source of the actor that a launch gets by default."""
    return source(version, OLD_ACTOR) or source(version, ENGINE)


def method(version, name):
    """A method of the older workers, or "" if the release has none."""
    return source(version, OLD_WORKERS).partition(f"def {name}(")[2].partition("    def ")[0]


def division(version):
    if "_is_scalar_unit_temperature" in in_actor(version):
        return "copy_unless_1"
    return "in_place" if ".div_(temperature" in in_actor(version) else "copy"


def deferral(version):
    if "no_sync()" not in in_actor(version):
        return "never"
    return "if_asked" if "use_no_sync_for_gradient" in in_actor(version) else "always"


def resharded_strategies(version):
    workers = source(version, OLD_WORKERS)
    calls = {"fsdp": "_handle.reshard(True)", "fsdp2": "reshard()"}
    return tuple(name for name, x in calls.items() if f"ref_policy.actor_module.{x}" in workers)


def sync_order(version):
    workers = source(version, OLD_WORKERS)
    if not workers:
        sync = source(version, "workers/engine_workers.py")
        assert "get_per_tensor_param(" in sync.partition('resume(tags=["weights"])')[2]
        return "wake_first"
    if sync := workers.partition("def rollout_mode")[2]:
        assert sync.index("offload_fsdp_model_to_cpu") < sync.index('resume(tags=["weights"])')
        return "offload_first"
    if "offload_fsdp" in source(version, "**/fsdp_vllm.py"):
        return "collect_first"
    rollout = workers.partition("def generate_sequences")[2]
    is_early = rollout.index("offload_fsdp") < rollout.index("self.rollout.generate_sequences")
    return "offload_last" if is_early else "offload_after_rollout"


def sleeps_unasked(version):
    manager = source(version, "**/fsdp_vllm.py")
    return bool(manager) and "free_cache_engine" not in manager


def refuses_graphs(version):
    rollout = source(version, "**/vllm_rollout_spmd.py") or source(version, VLLM)
    return "disable CUDA graph" in rollout


# A field of `Release` -> its value, as a release's source shows it.
SHOWN_BY_SOURCE = {
    "has_v1_trainer": has("trainer/ppo/v1/*.py", "class "),
    "has_engine_workers": lacks(OLD_WORKERS, "class ActorRolloutRefWorker"),
    "has_only_global_batches": lacks("trainer/config/**/*.yaml", "micro_batch_size_per_gpu"),
    "always_has_reference": lacks("trainer/**/*.py", "use_kl_in_reward"),
    "token_budget_is_a_limit": has("utils/seqlen_balancing.py", r"\) <= max_token_len"),
    "legacy_trainer_sorts": has(TRAINER, r"partition\.sort\("),
    "pads_to_caps": lambda version: "to_padded_tensor" not in in_actor(version),
    "ignores_val_batch_size": lacks(TRAINER, r"batch_size ?= ?self\.config\.data\.val_batch_size"),
    "defers_gradient_reduction": deferral,
    "divides_by_temperature": division,
    "always_computes_entropy": lambda version: "calculate_entropy" not in in_actor(version),
    "keeps_frozen_models_on_host": lambda version: (
        "CPUOffload(offload_params=True)" in (source(version, OLD_WORKERS) or in_actor(version))
    ),
    "reshards_frozen_root": resharded_strategies,
    "empties_cache_after_passes": lambda version: (
        "empty_cache()" in method(version, "update_actor")
    ),
    "fsdp1_can_stay_unsharded": lambda version: (
        "zero3_enable" in (source(version, OLD_WORKERS) or in_actor(version))
    ),
    "vllm_shares_process": lacks(VLLM, "worker_extension_cls"),
    "max_model_len_follows_lengths": lacks(VLLM, r"max_model_len = \S*max_position_embeddings"),
    "ignores_max_model_len": has(VLLM, r"max_model_len = self\.model_config\.hf_config\.max_pos"),
    "passes_max_num_seqs": has(VLLM, r"config\.max_num_seqs"),
    "engine_always_sleeps": sleeps_unasked,
    "refuses_graphs_with_free_cache": refuses_graphs,
    "needs_whole_prefill": has(VLLM, "max_num_batched_tokens is smaller than max_model_len"),
    "sync_order": sync_order,
    "waits_for_peers_to_wake": has("workers/engine_workers.py", r"distributed\.barrier"),
    "stages_fsdp2_for_sync": lacks(ENGINE, "_skip_staging"),
}
# The table describes 0.1 as projects copied it, up to January 2025. These came after its tag.
AFTER_THE_FIRST_TAG = {"divides_by_temperature", "ignores_val_batch_size"}


@pytest.mark.parametrize("field", SHOWN_BY_SOURCE)
def test_a_behaviour_is_that_of_each_releases_source(field):
    versions = EVERY[1:] if field in AFTER_THE_FIRST_TAG else EVERY
    tabled = {version: getattr(verl_release(version), field) for version in versions}
    assert tabled == {version: SHOWN_BY_SOURCE[field](version) for version in versions}


@pytest.mark.parametrize("version", EVERY)
def test_the_defaults_are_those_of_the_real_config(version):
    real = {key: text.lower() for key, text in real_keys(version).items()}
    tabled = {**VERL_DEFAULTS, **verl_release(version).defaults}
    # Every key that any release has an entry for, so that a missing entry shows too.
    for key in {*tabled, *verl_release("0.1").defaults}:
        wanted = real.get(key, WITHOUT_KEY.get(key))
        if wanted is not None and key in tabled:
            assert tabled[key] == wanted, key
        elif key in real:
            assert real[key] in ("null", "-1", "true"), key  # as the readers take an unset key


@pytest.mark.parametrize("version", EVERY[3:])
def test_the_keys_that_moved_exist_and_are_read_where_the_table_says(version):
    release, real = verl_release(version), real_keys(version)
    assert {release.compile_key, *release.entropy_chunking_keys} <= real.keys()
    assert f"{release.critic_fsdp_section}.param_offload" in real
    assert release.bucket_key in real or version == "0.4.1"
    for key in (release.compile_key, release.entropy_chunking_keys[0]):
        section = "engine_config" if ".fsdp_config." in key else "self.config"
        assert re.search(rf'{section}\.(get\(")?{key.rpartition(".")[2]}', in_actor(version))


def test_the_shipped_keys_are_those_of_the_real_configs():
    assert release_keys.LISTED == EVERY
    assert release_keys.TABLE.read_text() == table_text()
    for version in EVERY:
        assert release_keys.keys_of(version) >= real_keys(version).keys()
        # The table has only a first and a last release for each key, and a few had a gap.
        absent = release_keys.keys_of(version) - real_keys(version).keys()
        assert [key for key in absent if "profiler" not in key] == []


def test_the_tables_defaults_describe_the_newest_release():
    assert releases.NEWEST == NEWEST
    assert verl_release(None) == verl_release(NEWEST) == verl_release("1.2") == Release()
