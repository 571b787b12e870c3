"""What a search over a script has found, in the script's own terms."""

import os
from dataclasses import dataclass

from ...protocols.planning.plan import Plan
from ...protocols.verl.keys import COLUMN_KEYS, STACK_KEYS
from ...protocols.verl.scripts.columns import RUN_COLUMNS, column_settings
from ...protocols.verl.scripts.paste import overrides_to_paste
from ...protocols.verl.scripts.reading import Script, read_command
from ...results.audit.summary import Summary
from ...results.run.script_record import composed_config
from .axes import BASELINE


@dataclass(frozen=True)
class Recommendation:
    """The overrides to paste, with what is known of them. All is None if nothing is proven."""

    overrides: list[str] | None = None
    headroom_mib: float | None = None  # from the highest seed's peak up to the margin limit
    tokens_per_second: float | None = None
    own_tokens_per_second: float | None = None  # of the script as it is, if it was timed
    longest_response_tokens: float | None = None
    response_cap_tokens: int | None = None
    held: tuple[str, ...] = ()  # what the options set in every run, so in the script's own too


def _held_columns(plan: Plan, script: Script) -> tuple[str, ...]:
    own, *others = plan.configurations.values()
    settings = column_settings(own, plan.protocol.allocation_nodes)
    held = [
        name
        for name, (key, *_) in COLUMN_KEYS.items()
        if name not in RUN_COLUMNS
        and (value := getattr(own, name)) is not None
        and all(getattr(row, name) == value for row in others)
        and str(settings[key]).lower() != str(script.text(key)).lower()
    ]
    nodes = STACK_KEYS["nodes"]
    if script.text(nodes) not in (None, str(settings[nodes])):
        held.append("gpu_count")
    return tuple(dict.fromkeys(held))


def recommendation(summary: Summary) -> Recommendation:
    name = summary.answer.configuration_id if summary.answer else None
    if name is None:
        return Recommendation()
    plan, slots = summary.plan, summary.slots_of[name]
    labelled = {row.configuration_id: row for row in summary.configurations}
    script = read_command(plan.protocol.script or [], plan.path.parent, os.environ)
    # Forced lengths only prove the worst case. In training they would spoil every response.
    row = plan.configurations[name].model_copy(update={"force_response_length": None})
    config = composed_config(summary.campaign.folder / (slots[0].folder or "")) or {}
    responses = (slot.longest_response_tokens for slot in slots)
    return Recommendation(
        overrides=overrides_to_paste(row, script, plan.protocol.allocation_nodes),
        headroom_mib=labelled[name].room_mib,
        tokens_per_second=labelled[name].tokens_per_second,
        own_tokens_per_second=labelled[BASELINE].tokens_per_second,
        longest_response_tokens=max(filter(None, responses), default=None),
        response_cap_tokens=config.get("data", {}).get("max_response_length"),
        held=_held_columns(summary.plan, script),
    )
