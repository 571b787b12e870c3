"""What verl would refuse in a user's own launch, and its columns no longer show.

Each function yields sentences for `Stack.objections`.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ..frameworks.verl.keys import GPUS_PER_NODE, MICRO_BATCHES, MINI_BATCH, NODES, SETTINGS
from ..frameworks.verl.releases import verl_release
from ..frameworks.verl.settings.values import Values, parse_count
from ..frameworks.verl.stack import Stack
from ..shell.sbatch_header import Header
from ..shell.unknown import UNKNOWN
from .unread_keys import listed

if TYPE_CHECKING:
    from ..frameworks.verl.scripts.reading import Script
    from ..frameworks.verl.scripts.settings import ScriptSettings


def key_conflicts(
    values: Values, stated: Mapping[str, Any], columns: Mapping[str, Any], stack: Stack
) -> Iterator[str]:
    """Keys that verl checks against each other, unless its batches are dynamic."""
    if str(columns.get("use_dynamic_bsz")).lower() == "true":
        return
    release = verl_release(stack.release_choice.version, stack.release_choice.changes)
    if release.has_only_global_batches:
        return
    for setting in (SETTINGS[column] for column in MICRO_BATCHES[:2]):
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


def script_objections(
    script: "Script", settings: "ScriptSettings", header: Header
) -> Iterator[str]:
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
    own, granted = script.overrides, header.gpus and header.gpus.per_node
    if granted and header.gpus and header.gpus.option != "gpus-per-task":
        nodes = (
            own.number(NODES, 1)
            if header.gpus.option == "gpus" and not header.count("nodes")
            else 1
        )
        if (needed := own.number(GPUS_PER_NODE) * nodes) > granted:
            yield (
                f"verl may not start: the script's trainer takes {needed:.0f} GPUs where its "
                f"#SBATCH lines ask for {granted}. Fix: make the two agree."
            )
