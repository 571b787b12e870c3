"""What verl would refuse in a user's own launch, and its columns no longer show.

Each function yields sentences for `Stack.objections`.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ..frameworks.verl.keys import (
    GPUS_PER_NODE,
    MICRO_BATCHES,
    MINI_BATCH,
    ROLLOUT,
    ROLLOUT_NAME,
    SETTINGS,
    STRATEGY,
)
from ..frameworks.verl.release_keys import keys_of
from ..frameworks.verl.releases import Release, verl_release
from ..frameworks.verl.settings.values import Values, parse_count
from ..frameworks.verl.stack import Stack
from ..shell.sbatch_header import Header
from ..shell.unknown import UNKNOWN
from .unread_keys import listed

if TYPE_CHECKING:
    from ..frameworks.verl.scripts.reading import Script
    from ..frameworks.verl.scripts.settings import ScriptSettings

# Each of these saves memory, but only in a release that has its key. FSDP2 came with its policy.
_SAVINGS = ("lora_rank", "use_fused_kernels", "activation_offload", "offload_policy")


def key_conflicts(
    values: Values, stated: Mapping[str, Any], columns: Mapping[str, Any], stack: Stack
) -> Iterator[str]:
    """Keys that verl checks against each other, unless its batches are dynamic."""
    if _is_on(columns.get("use_dynamic_bsz")):
        return
    if _release(stack).has_only_global_batches:
        return
    for setting in (SETTINGS[column] for column in _checked_batches(columns, stack)):
        if setting.key in values and setting.key_for_all_gpus in values:
            yield (
                f"verl may reject this: {setting.key} and {setting.key_for_all_gpus} are both "
                "set. Fix: set one of them to null."
            )
    # A fork has its own default, and the column train_batch_size sets both keys.
    if (MINI_BATCH in values or not stack.may_be_fork) and "train_batch_size" not in stated:
        with suppress(ValueError):
            batch = parse_count(str(columns.get("train_batch_size")))
            if (mini_batch := parse_count(values.peek(MINI_BATCH) or "")) > batch:
                yield (
                    f"verl may reject this: {MINI_BATCH} is {mini_batch}, which is more than the "
                    f"batch of {batch}. Fix: set it to {batch} or less."
                )


def script_objections(script: "Script", settings: "ScriptSettings") -> Iterator[str]:
    if settings.is_complete:
        known = settings.config.keys
        absent = [
            each.key
            for each in script.overrides.entries
            if "." in each.key
            and not each.argument.startswith("+")
            and not each.key.startswith(("hydra.", "-"))
            and UNKNOWN not in each.key
            and not any(f"{key}.".startswith(f"{each.key}.") for key in known)
            # A value that copies a section brings that section's keys.
            and "${" not in known.get(each.key.rpartition(".")[0], "")
        ]
        if absent:
            yield (
                f"verl may reject this: the project's config has no key {listed(absent)}. "
                "Fix: correct it, or put a + before it."
            )


def unset_batches(
    values: Values, stated: Mapping[str, Any], columns: Mapping[str, Any], stack: Stack
) -> Iterator[str]:
    """The micro batches that verl's main_ppo demands, and for which the prediction took a size."""
    if _is_on(columns.get("use_dynamic_bsz")) or _release(stack).has_only_global_batches:
        return
    for column in _checked_batches(columns, stack):
        keys = SETTINGS[column].key, SETTINGS[column].key_for_all_gpus
        if column not in stated and all(values.peek(key) == "" for key in keys):
            yield f"verl may reject this: {keys[0]} is not set. Fix: set it to {columns[column]}."


def outdated_rollout(values: Values, stack: Stack) -> Iterator[str]:
    """What an older launch may say of its rollout, and a release that is known rejects."""
    if not stack.release_choice.named:
        return
    release, mode = _release(stack), f"{ROLLOUT}.mode"
    if values.peek(mode) == "sync" and not release.has_sync_rollout:
        yield f"verl may reject this: this release has no {mode}=sync. Fix: remove it."
    if ROLLOUT_NAME not in values and not release.has_default_engine:
        yield f"verl may reject this: {ROLLOUT_NAME} is not set. Fix: set it to vllm."


def absent_features(values: Values, own_keys: Collection[str], stack: Stack) -> Iterator[str]:
    """The savings that are asked of a release which lacks them, as do the `own_keys`."""
    choice = stack.release_choice
    if not choice.version:
        return
    wanted = {key: key for name in _SAVINGS if _is_on(values.peek(key := SETTINGS[name].key))}
    if values.peek(STRATEGY) == "fsdp2":
        wanted[SETTINGS["offload_policy"].key] = f"{STRATEGY}=fsdp2"
    known = keys_of(choice.version).union(own_keys)
    if absent := [what for key, what in wanted.items() if key not in known]:
        yield (
            f"verl {choice.version} has no {listed(absent)}, so it may reject or ignore that. "
            "Fix: remove it, or use a later release."
        )


def missing_gpus(
    values: Values, stack: Stack, header: Header, variables: Mapping[str, str]
) -> Iterator[str]:
    """Where the script's trainer takes more than the script gets, so that it would wait."""
    try:
        needed, request = parse_count(values.peek(GPUS_PER_NODE) or ""), header.gpus
    except ValueError:
        return
    limits = []
    if request and request.per_node and request.option != "gpus-per-task":
        nodes = stack.nodes if request.option == "gpus" and not header.count("nodes") else 1
        limits.append((needed * nodes, "GPUs", "its #SBATCH lines ask for", request.per_node))
    if header.options.get("nodes", "").isdecimal() and header.count("nodes"):
        limits.append((stack.nodes, "nodes", "its #SBATCH lines ask for", header.count("nodes")))
    if re.fullmatch(r"\d+(,\d+)*", visible := variables.get("CUDA_VISIBLE_DEVICES", "")):
        limits.append((needed, "GPUs", "CUDA_VISIBLE_DEVICES shows", visible.count(",") + 1))
    for taken, what, source, granted in limits:
        if taken > granted:
            yield (
                f"verl may not start: the script's trainer takes {taken} {what} where {source} "
                f"{granted}. Fix: make the two agree."
            )


def _release(stack: Stack) -> Release:
    return verl_release(stack.release_choice.version, stack.release_choice.changes)


def _checked_batches(columns: Mapping[str, Any], stack: Stack) -> tuple[str, ...]:
    has_kl_term = _is_on(columns.get("use_kl_loss")) or stack.kl_in_reward
    return MICRO_BATCHES[: 3 if has_kl_term or _release(stack).always_has_reference else 2]


def _is_on(value: object) -> bool:
    return str(value or "false").lower() not in ("false", "0")
