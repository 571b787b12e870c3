"""What differs between verl's releases. Other modules ask `verl_release`, and compare no versions.

The code in launch/payload/ cannot import this module, and inspects the verl that it finds instead.
"""

from collections.abc import Container, Mapping
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from ...protocols.configuration import Row
from ...protocols.reading.field_types import release_of
from .keys import CRITIC, FSDP, ROLLOUT_SEED, SETTINGS, VLLM_SEED


class Release(NamedTuple):
    """How one release of verl behaves. The defaults describe the newest one, 0.9.1."""

    defaults: Mapping[str, str] = {}  # by key, where they differ from keys.VERL_DEFAULTS

    # What a launch can ask for, and by which keys.
    is_supported: bool = True  # rlvram's own command can launch it; a script may use any release
    has_v1_trainer: bool = True
    can_force_lengths: bool = True
    rollout_seed_key: str = ROLLOUT_SEED  # with a + if the config lacks the key
    critic_fsdp_section: str = f"{CRITIC}.fsdp"
    critic_parallel_section: str = f"{CRITIC}.fsdp"  # holds ulysses_sequence_parallel_size

    # How it forms batches.
    has_engine_workers: bool = True  # they need equal micro batches, and a critic's are dynamic
    has_only_global_batches: bool = False  # a micro batch counts the prompts of all GPUs
    always_has_reference: bool = False  # it runs the reference model even with no KL term
    token_budget_is_a_limit: bool = True  # otherwise a dynamic micro batch can pass the budget

    # What it allocates.
    max_model_len_follows_lengths: bool = False  # if unset; otherwise it is the model's context
    defers_gradient_reduction: Literal["never", "always", "if_asked", "unknown"] = "if_asked"
    divides_by_temperature: Literal["in_place", "copy", "copy_unless_1"] = "copy_unless_1"
    summons_only_layers: bool = False  # layered summon gathers one layer at a time, and no more
    needs_bucket_for_largest_weight: bool = False  # its weight sync cannot split a tensor

    # What it needs of its environment.
    needs_flash_attn_to_unpad: bool = False  # whichever attention the model uses
    first_incompatible_peft: tuple[int, ...] | None = None  # layered summon then sends nothing
    can_use_chosen_amd_gpus: bool = True


# Newest first. Each entry says what is different in all the releases before that version.
_BEFORE: dict[tuple[int, ...], dict[str, Any]] = {
    (0, 9, 1): {"token_budget_is_a_limit": False},
    (0, 9): {
        "defaults": {SETTINGS["max_num_seqs"].key: "1024"},
        "has_v1_trainer": False,
        "can_force_lengths": False,
        "rollout_seed_key": f"+{VLLM_SEED}",
        "defers_gradient_reduction": "never",
        "divides_by_temperature": "in_place",
        "summons_only_layers": True,
        "needs_flash_attn_to_unpad": True,
        "first_incompatible_peft": (0, 21),
    },
    (0, 8): {
        "critic_fsdp_section": f"{CRITIC}.model.fsdp_config",
        "critic_parallel_section": CRITIC,
        "has_engine_workers": False,
        "max_model_len_follows_lengths": True,
        "needs_bucket_for_largest_weight": True,
    },
    (0, 7, 1): {"is_supported": False},
    (0, 4): {"can_use_chosen_amd_gpus": False},  # 0.3 reads ROCR_VISIBLE_DEVICES, which runs lack
    (0, 3): {"can_use_chosen_amd_gpus": True, "always_has_reference": True},
    (0, 2): {"has_only_global_batches": True},
}
# The two builds behind the published measurements.
_MEASURED = Release(
    token_budget_is_a_limit=False, defers_gradient_reduction="always", divides_by_temperature="copy"
)
_MEASURED_VERSIONS = ("0.9.0", "0.10.0.dev0")
_NOT_STATED = _MEASURED._replace(token_budget_is_a_limit=True, defers_gradient_reduction="unknown")

# A launch that sets a key with one of these prefixes is for a release before 0.8.
KEYS_BEFORE_0_8 = (
    "critic.model.fsdp_config.",
    "reward_model.model.fsdp_config.",
    "reward_model.micro_batch_size",
    "trainer.use_legacy_worker_impl",
    f"{FSDP}.grad_offload",
)
_LAST_BEFORE_0_8 = "0.7.1"


@lru_cache(maxsize=64)
def verl_release(version: str | None, has_older_keys: bool = False) -> Release:
    """The behaviour of that version. With no version, a key from before 0.8 may tell the release.

    If neither tells, the result has the newest release's keys, and allocates as the measured ones.
    """
    if not (numbers := release_of(version or "")):
        return verl_release(_LAST_BEFORE_0_8) if has_older_keys else _NOT_STATED
    if version in _MEASURED_VERSIONS:
        return _MEASURED
    release = Release()
    for first_without, changes in _BEFORE.items():
        if numbers < first_without:
            defaults = {**release.defaults, **changes.get("defaults", {})}
            release = release._replace(**changes)._replace(defaults=defaults)
    return release


def release_with_keys(keys: Container[str]) -> Release:
    """How a copy of verl forms batches, judged by all the keys that its config has.

    A project's own copy can differ from its version number, so each feature is judged apart.
    """
    return _NOT_STATED._replace(
        has_engine_workers="model_engine" in keys,
        has_only_global_batches=SETTINGS["actor_micro_batch"].key not in keys,
        always_has_reference=SETTINGS["kl_in_reward"].key not in keys,
    )


def uses_legacy_trainer(row: Row) -> bool:
    return row.verl_trainer == "legacy" or not verl_release(row.verl_version).has_v1_trainer
