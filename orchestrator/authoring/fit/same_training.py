"""Keep a search of whole runs from changing the training, and say where a candidate does."""

from collections.abc import Sequence

from ....frameworks.verl.keys import USE_V1
from ....frameworks.verl.scripts.batches import Batches
from ....frameworks.verl.scripts.columns import row_columns
from ....frameworks.verl.search_axes import Columns
from ....frameworks.verl.split_loss import Effect, loss_settings, split_effect
from ....protocols.probing.stages import ACTOR_UPDATE, CRITIC_UPDATE, SPLIT_COLUMNS, UPDATES
from ....protocols.search.candidates import SPEED
from ....protocols.tunables import CHANGES_LOSS, LAST_RESORT, LEFT_ALONE
from .request import FitRequest, parsed_row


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


def with_loss_marks(request: FitRequest, own: Batches, rows: Sequence[Columns]) -> list[Columns]:
    """Say in each row's `condition` what it does to the loss. The first row is the baseline."""
    if not (effects := split_effects(request, own)):
        return list(rows)
    settings, size = own.settings, {"gpu_count": own.all_gpus}
    as_written, marked = Batches(settings, size), []
    unasked = [stage for stage in effects if _is_left_alone(request, stage)]
    for row in rows:
        batches = Batches(settings, row_columns(parsed_row("--vary", size | row)))
        changed = {stage: _changed_split(as_written, batches, stage) for stage in effects}
        text = " ".join(
            f"This changes the training, as {words}. {effects[stage].sentences()}"
            for stage, words in changed.items()
            if words
        )
        is_last_resort = any(_changed_split(own, batches, stage) for stage in unasked)
        mark = LAST_RESORT if is_last_resort else CHANGES_LOSS
        marked.append(row | {"condition": mark + text} if text else row)
    column = _size_column(own, ACTOR_UPDATE)  # whole runs vary no other update by themselves
    if ACTOR_UPDATE in unasked and column not in request.fixed and "condition" not in marked[0]:
        text = f"The search keeps {column}. {effects[ACTOR_UPDATE].sentences()}"
        marked[0] = marked[0] | {"condition": LEFT_ALONE + text}
    return marked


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
