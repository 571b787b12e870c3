"""Keep a search of whole runs from changing the training, and say where a candidate does."""

from collections.abc import Mapping, Sequence
from typing import Any

from ....frameworks.verl.keys import USE_V1
from ....frameworks.verl.scripts.batches import Batches
from ....frameworks.verl.scripts.columns import row_columns
from ....frameworks.verl.scripts.reading import Script
from ....frameworks.verl.scripts.settings import script_settings
from ....frameworks.verl.search_axes import Columns
from ....frameworks.verl.split_loss import Effect, loss_settings, split_effect
from ....protocols.probing.stages import ACTOR_UPDATE, CRITIC_UPDATE, SPLIT_COLUMNS, UPDATES
from ....protocols.search.candidates import SPEED
from .request import BASELINE, FitRequest, held_row, parsed_row


def split_effects(request: FitRequest, own: Batches) -> dict[str, Effect]:
    """The updates of this script whose loss another split may change."""
    settings = own.settings
    values = loss_settings(lambda key: "" if settings.is_null(key) else settings.text(key))
    if "verl_trainer" in own.changes:
        values[USE_V1] = str(own.changes["verl_trainer"] == "v1")
    version = release_version(request, own)
    stages = [stage for stage in UPDATES if stage != CRITIC_UPDATE or own.may_have_critic]
    effects = {stage: split_effect(stage, values, version) for stage in stages}
    return {stage: effect for stage, effect in effects.items() if effect}


def release_version(request: FitRequest, own: Batches) -> str | None:
    """The version of verl that was found, or else the one that the user states with --set."""
    stated: str | None = own.changes.get("verl_version")
    return request.verl_version or own.settings.config.verl_version or stated


def loss_keys(
    request: FitRequest, script: Script, document: Mapping[str, Any], rows: Sequence[Columns]
) -> dict[str, Any]:
    """The keys of the protocol's `search` that say what these rows do to the loss."""
    settings = script_settings(script)
    own = Batches(settings, row_columns(parsed_row("--set", held_row(request, document))))
    if not (effects := split_effects(request, own)):
        return {}
    size = {"gpu_count": own.all_gpus}
    as_written, changes, last_resorts, left_alone = Batches(settings, size), {}, [], ""
    unasked = [stage for stage in effects if _is_left_alone(request, stage)]
    for row in rows:
        batches = Batches(settings, row_columns(parsed_row("--vary", size | row)))
        changed = {stage: _changed_split(as_written, batches, stage) for stage in effects}
        text = " ".join(
            f"This changes the training, as {words}. {effects[stage].sentences()}"
            for stage, words in changed.items()
            if words
        )
        if text:
            changes[row["configuration_id"]] = text
            if any(_changed_split(own, batches, stage) for stage in unasked):
                last_resorts.append(row["configuration_id"])
    column = _size_column(own, ACTOR_UPDATE)  # whole runs vary no other update by themselves
    if ACTOR_UPDATE in unasked and column not in request.fixed and BASELINE not in changes:
        left_alone = f"The search keeps {column}. {effects[ACTOR_UPDATE].sentences()}"
    keys = {"loss_changes": changes, "last_resorts": last_resorts, "left_alone": left_alone}
    return {key: value for key, value in keys.items() if value}


def _is_left_alone(request: FitRequest, stage: str) -> bool:
    return request.maximize == SPEED and not request.varied.keys() & SPLIT_COLUMNS[stage]


def _size_column(batches: Batches, stage: str) -> str:
    split = SPLIT_COLUMNS[stage]
    return split.token_budget if batches.columns[split.dynamic] else split.micro_batch


def _changed_split(before: Batches, after: Batches, stage: str) -> str:
    """Say how a stage's split differs, or give "" if it does not."""
    for column in (SPLIT_COLUMNS[stage].dynamic, _size_column(after, stage)):
        old, new = before.columns[column], after.columns[column]
        if new != old:
            return f"{column} is {new}" + ("" if old is None else f" and not {old}")
    return ""
