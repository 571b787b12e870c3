"""What differs between verl's releases. Other modules ask `verl_release`, and compare no versions.

tests/verl_trainer/test_release_table.py holds the table to each release's config and source.
The code in launch/payload/ cannot import this module, and inspects the verl that it finds instead.
"""

from collections.abc import Container, Mapping
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from ...protocols.configuration import Row
from ...protocols.reading.field_types import release_of
from .keys import ACTOR, CRITIC, FSDP, REF, ROLLOUT, ROLLOUT_SEED, SETTINGS, STACK_KEYS, VLLM_SEED

NEWEST = "0.9.1"
MEASURED_VERSION = "0.10.0.dev0"  # the build of the study's A100 runs, which behaves as 0.9.0 does
_MEASURED_VLLM = (0, 18)
LEGACY_WORKERS = "trainer.use_legacy_worker_impl"
SyncOrder = Literal[
    "wake_first", "offload_first", "collect_first", "offload_last", "offload_after_rollout"
]


class Release(NamedTuple):
    """How one release of verl behaves. The defaults describe the newest one."""

    defaults: Mapping[str, str] = {}  # by key, where they differ from keys.VERL_DEFAULTS

    # What a launch can ask for, and by which keys.
    is_supported: bool = True  # rlvram's own command can launch it; a script may use any release
    has_v1_trainer: bool = True
    has_sync_rollout: bool = False
    has_default_engine: bool = False  # otherwise a launch must set rollout.name
    can_force_lengths: bool = True
    rollout_seed_key: str = ROLLOUT_SEED  # with a + if the config lacks the key
    critic_fsdp_section: str = f"{CRITIC}.fsdp"
    critic_parallel_section: str = f"{CRITIC}.fsdp"  # holds ulysses_sequence_parallel_size
    compile_key: str = STACK_KEYS["torch_compile"]
    # Of these, the first one that is set wins.
    entropy_chunking_keys: tuple[str, ...] = (
        f"{FSDP}.entropy_from_logits_with_chunking",
        STACK_KEYS["entropy_chunking"],
    )
    bucket_key: str = STACK_KEYS["bucket_mib"]

    # How it forms batches.
    has_engine_workers: bool = True  # they need equal micro batches, and a critic's are dynamic
    has_only_global_batches: bool = False  # a micro batch counts the prompts of all GPUs
    always_has_reference: bool = False  # it runs the reference model even with no KL term
    token_budget_is_a_limit: bool = True  # otherwise a dynamic micro batch can pass the budget
    legacy_trainer_sorts: bool = True  # balancing puts each GPU's sequences in order of length
    pads_to_caps: bool = False  # without remove-padding; otherwise to the longest sequence
    ignores_val_batch_size: bool = False

    # What its trainer allocates.
    defers_gradient_reduction: Literal["never", "always", "if_asked"] = "if_asked"
    divides_by_temperature: Literal["in_place", "copy", "copy_unless_1"] = "copy_unless_1"
    always_computes_entropy: bool = False  # in every pass, and in the loss whatever its weight
    keeps_frozen_models_on_host: bool = True  # otherwise their own param_offload decides
    reshards_frozen_root: tuple[str, ...] = ()  # after a pass, with these strategies
    empties_cache_after_passes: bool = False
    fsdp1_can_stay_unsharded: bool = True  # otherwise only FSDP2 reads reshard_after_forward

    # Its rollout engine and weight sync.
    # The oldest, the usual and the newest vLLM that people run it with.
    vllm_versions: tuple[tuple[int, ...], ...] = ((0, 18), (0, 24), (0, 25))
    vllm_shares_process: bool = False  # vLLM's worker lives in the trainer's process
    max_model_len_follows_lengths: bool = False  # if unset; otherwise it is the model's context
    ignores_max_model_len: bool = False  # vLLM always gets the model's context
    passes_max_num_seqs: bool = True  # otherwise the engine's own default holds
    engine_always_sleeps: bool = False  # whatever free_cache_engine says
    refuses_graphs_with_free_cache: bool = False  # it needs enforce_eager or no free_cache_engine
    needs_whole_prefill: bool = False  # max_num_batched_tokens must hold max_model_len
    # wake_first: the engine's weights wake, and then the actor's are collected.
    # offload_first: collect, offload, wake. collect_first: collect, wake, send, offload, wake the
    # cache. offload_last: the actor is offloaded only when the engine is whole.
    sync_order: SyncOrder = "wake_first"
    waits_for_peers_to_wake: bool = True  # a barrier comes before the KV cache wakes
    stages_fsdp2_for_sync: bool = False  # an offloaded FSDP2 actor is loaded for the sync
    summons_only_layers: bool = False  # layered summon gathers one layer at a time, and no more
    needs_bucket_for_largest_weight: bool = False  # its weight sync cannot split a tensor

    # What it needs of its environment.
    needs_flash_attn_to_unpad: bool = False  # whichever attention the model uses
    first_incompatible_peft: tuple[int, ...] | None = None  # layered summon then sends nothing
    can_use_chosen_amd_gpus: bool = True


# The workers of 0.8, which a launch of 0.7 gets with trainer.use_legacy_worker_impl=disable.
ENGINE_WORKERS: dict[str, Any] = {
    "has_engine_workers": True,
    "pads_to_caps": False,
    "reshards_frozen_root": (),
    "sync_order": "wake_first",
    "compile_key": STACK_KEYS["torch_compile"],
    "entropy_chunking_keys": (f"{FSDP}.entropy_from_logits_with_chunking",),
}
# Newest first. Each entry says what is different in all the releases before that version.
_BEFORE: dict[tuple[int, ...], dict[str, Any]] = {
    (0, 9, 1): {
        "token_budget_is_a_limit": False,
        "defers_gradient_reduction": "always",
        "divides_by_temperature": "copy",
        "waits_for_peers_to_wake": False,
    },
    (0, 9): {
        "defaults": {SETTINGS["max_num_seqs"].key: "1024"},
        "has_v1_trainer": False,
        "can_force_lengths": False,
        "rollout_seed_key": f"+{VLLM_SEED}",
        "entropy_chunking_keys": ENGINE_WORKERS["entropy_chunking_keys"],
        "defers_gradient_reduction": "never",
        "divides_by_temperature": "in_place",
        "vllm_versions": ((0, 11), (0, 12), (0, 20)),
        "stages_fsdp2_for_sync": True,
        "summons_only_layers": True,
        "needs_flash_attn_to_unpad": True,
        "first_incompatible_peft": (0, 21),
    },
    (0, 8): {
        "defaults": {f"{CRITIC}.model.use_remove_padding": "false"},
        "critic_fsdp_section": f"{CRITIC}.model.fsdp_config",
        "critic_parallel_section": CRITIC,
        "compile_key": f"{ACTOR}.use_torch_compile",
        "entropy_chunking_keys": (STACK_KEYS["entropy_chunking"],),
        "has_engine_workers": False,
        "pads_to_caps": True,
        "reshards_frozen_root": ("fsdp", "fsdp2"),
        "sync_order": "offload_first",
        "needs_bucket_for_largest_weight": True,
    },
    (0, 7, 1): {
        "defaults": {
            f"{ROLLOUT}.update_weights_bucket_megabytes": "512",
            "reward_model.use_reward_loop": "true",
        },
        "is_supported": False,
        "bucket_key": f"{ROLLOUT}.update_weights_bucket_megabytes",
        "vllm_versions": ((0, 8, 5), (0, 11), (0, 12)),
        "vllm_shares_process": True,
        "ignores_max_model_len": True,
    },
    (0, 7): {
        "defaults": {
            STACK_KEYS["remove_padding"]: "false",
            "reward_model.use_reward_loop": "false",
        },
        "has_sync_rollout": True,
        "fsdp1_can_stay_unsharded": False,
        "max_model_len_follows_lengths": True,
        "ignores_max_model_len": False,
        "needs_whole_prefill": True,
    },
    (0, 6, 1): {"legacy_trainer_sorts": False},
    (0, 6): {
        "defaults": {
            SETTINGS["enforce_eager"].key: "true",
            STACK_KEYS["load_format"]: "dummy_dtensor",
            STACK_KEYS["ref_dtype"]: "bf16",
        },
        "reshards_frozen_root": ("fsdp",),
        "vllm_versions": ((0, 7, 3), (0, 8, 5), (0, 10, 2)),
        "has_default_engine": True,
        "passes_max_num_seqs": False,
        "sync_order": "collect_first",
    },
    (0, 5): {
        "vllm_versions": ((0, 6, 3), (0, 8, 5), (0, 9, 2)),
        "engine_always_sleeps": True,
        "refuses_graphs_with_free_cache": True,
    },
    (0, 4): {
        "defaults": {STACK_KEYS["entropy_coeff"]: "0.001"},
        "always_has_reference": True,
        "ignores_val_batch_size": True,
        "always_computes_entropy": True,
        "vllm_versions": ((0, 6, 3), (0, 8, 2), (0, 8, 5)),
        "sync_order": "offload_last",
        "can_use_chosen_amd_gpus": False,  # 0.3 reads ROCR_VISIBLE_DEVICES, which runs lack
    },
    (0, 3): {
        "needs_whole_prefill": False,
        "empties_cache_after_passes": True,
        "vllm_versions": ((0, 6, 3), (0, 6, 3), (0, 8, 2)),
        "sync_order": "offload_after_rollout",
        "can_use_chosen_amd_gpus": True,
    },
    (0, 2): {
        "defaults": {
            STACK_KEYS["gradient_checkpointing"]: "false",
            f"{CRITIC}.model.enable_gradient_checkpointing": "false",
            f"{ACTOR}.ppo_micro_batch_size": "64",
            f"{ROLLOUT}.log_prob_micro_batch_size": "128",
            f"{REF}.log_prob_micro_batch_size": "128",
            f"{CRITIC}.ppo_micro_batch_size": "64",
            "reward_model.micro_batch_size": "64",
            "trainer.test_freq": "2",
        },
        "has_only_global_batches": True,
        "keeps_frozen_models_on_host": False,
        "reshards_frozen_root": (),
        "vllm_versions": ((0, 6, 3), (0, 6, 3), (0, 6, 3)),
    },
}
# From 0.7, verl's main branch is named for the release to come. Before, it kept the last one's.
_LAST_RELEASE_BEFORE: dict[tuple[int, ...], str] = {
    (0, 7): "0.6.1",
    (0, 8): "0.7.1",
    (0, 9): "0.8.0",
}

# A launch that sets a key with one of these prefixes is for a release before 0.8.
KEYS_BEFORE_0_8 = (
    "critic.model.fsdp_config.",
    "reward_model.model.fsdp_config.",
    "reward_model.micro_batch_size",
    LEGACY_WORKERS,
    f"{FSDP}.grad_offload",
)


@lru_cache(maxsize=64)
def verl_release(version: str | None, changes: tuple[tuple[str, Any], ...] = ()) -> Release:
    """The behaviour of that version, or of the newest release, with `changes` to its fields."""
    version = version if release_of(version or "") else NEWEST
    is_measured_build = str(version).startswith(MEASURED_VERSION.removesuffix("0"))
    numbers = (0, 9, 0) if is_measured_build else release_of(str(version))
    release = Release()
    for first_without, differing in _BEFORE.items():
        if numbers < first_without:
            defaults = {**release.defaults, **differing.get("defaults", {})}
            release = release._replace(**differing)._replace(defaults=defaults)
    if is_measured_build:
        release = release._replace(vllm_versions=(_MEASURED_VLLM,) * 3)
    return release._replace(**dict(changes))


def last_release(version: str) -> str:
    """The version itself, unless it is a development version that is named for a later release."""
    numbers = release_of(version)
    if "dev" not in version or any(numbers[2:]):
        return version
    return _LAST_RELEASE_BEFORE.get(numbers[:2], version)


def release_with_keys(keys: Container[str]) -> Release:
    """How a copy of verl forms batches, judged by all the keys that its config has.

    A project's own copy can differ from its version number, so each feature is judged apart.
    """
    return Release(
        has_engine_workers="model_engine" in keys,
        has_only_global_batches=SETTINGS["actor_micro_batch"].key not in keys,
        always_has_reference=SETTINGS["kl_in_reward"].key not in keys,
    )


def uses_legacy_trainer(row: Row) -> bool:
    """For a row that is to be launched. A prediction asks its `Case`, which knows more."""
    return row.verl_trainer == "legacy" or not verl_release(row.verl_version).has_v1_trainer
