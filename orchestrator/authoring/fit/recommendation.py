"""What a search over a script has found, in the script's own terms."""

from dataclasses import dataclass

from ....frameworks.verl.keys import COLUMN_KEYS, GPUS_PER_NODE, NODES
from ....frameworks.verl.scripts.batches import Batches
from ....frameworks.verl.scripts.columns import given_values
from ....frameworks.verl.scripts.paste import overrides_to_paste, proven_overrides
from ....frameworks.verl.scripts.reading import Script
from ....frameworks.verl.scripts.settings import script_settings
from ....protocols.planning.plan import Plan
from ....results.audit.summary import Summary
from ....results.run.script_record import applied_columns, composed_config
from .candidates import BASELINE


@dataclass(frozen=True)
class Recommendation:
    """The overrides to paste, and what was measured of them. It is empty if nothing is proven."""

    overrides: list[str] | None = None
    headroom_mib: float | None = None  # from the highest seed's peak up to the margin limit
    tokens_per_second: float | None = None
    own_tokens_per_second: float | None = None  # of the script as it is, if it was timed
    longest_response_tokens: float | None = None
    response_cap_tokens: int | None = None
    held: tuple[str, ...] = ()  # columns that the options set in every run, the baseline too


def _held_columns(plan: Plan, script: Script) -> tuple[str, ...]:
    """List the columns in which every candidate differs from the script in the same way."""
    own, *others = plan.configurations.values()
    settings, nodes = script_settings(script), plan.protocol.allocation_nodes
    as_written = Batches(settings, {"gpu_count": own.gpu_count}).columns
    held = [
        name
        for name, value in given_values(own).items()
        if name in COLUMN_KEYS
        and value != as_written[name]
        and all(getattr(row, name) == value for row in others)
    ]
    sizes = {NODES: nodes, GPUS_PER_NODE: own.gpu_count // nodes}
    if not settings.other_pools and any(settings.count(k) not in (None, sizes[k]) for k in sizes):
        held.append("gpu_count")
    return tuple(held)


def recommendation(summary: Summary, script: Script) -> Recommendation:
    name = summary.answer.configuration_id if summary.answer else None
    if name is None:
        return Recommendation()
    plan, slots = summary.plan, summary.slots_of[name]
    labelled = {row.configuration_id: row for row in summary.configurations}
    proof = summary.campaign.folder / next(slot.folder for slot in slots if slot.folder)
    config = composed_config(proof) or {}
    if applied := applied_columns(proof):
        overrides = proven_overrides(applied, script)
    else:  # an older record does not say which keys were set for the columns
        row = plan.configurations[name].model_copy(update={"force_response_length": None})
        overrides = overrides_to_paste(row, script, plan.protocol.allocation_nodes)
    responses = (slot.longest_response_tokens for slot in slots)
    return Recommendation(
        overrides=overrides,
        headroom_mib=labelled[name].room_mib,
        tokens_per_second=labelled[name].tokens_per_second,
        own_tokens_per_second=labelled[BASELINE].tokens_per_second,
        longest_response_tokens=max(filter(None, responses), default=None),
        response_cap_tokens=config.get("data", {}).get("max_response_length"),
        held=_held_columns(summary.plan, script),
    )
