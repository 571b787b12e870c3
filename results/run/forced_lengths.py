"""Check that a run which was to force every response to its cap really did so.

Only some engines and releases obey `ignore_eos`, and none says when it does not. So the check goes
by the lengths that each step reports, never by a setting or a version number.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from ...protocols.trainers import (
    FRAMEWORKS,
    LengthForcing,
    first_reported,
    framework_named,
    known_metrics,
)
from ..store.records import SCRIPT_ORDERS
from .evidence import Evidence
from .script_record import composed_config, select


def unforced_responses(evidence: Evidence) -> str:
    """Why a forced run's steps contradict its setting. Empty if they do not, or it is not forced.

    A memory failure before the first step stands, since longer responses need no less memory.
    """
    launch, variables = evidence.launch, evidence.launch["variables"]
    is_head = variables.get("RLVRAM_NODE_RANK", "0") == "0"
    if not is_head or launch["source"] == "simulated":  # a rehearsal generates nothing
        return ""
    is_forced = (evidence.configuration() or {}).get("force_response_length") is True
    if launch["configuration_id"] is not None and not is_forced:
        # The protocol's overrides count. A script's own `ignore_eos` acts as in its real job.
        for forcing in _length_forcings():
            if SCRIPT_ORDERS in variables:
                overrides = json.loads(variables[SCRIPT_ORDERS]).get("overrides", [])
            else:
                overrides = launch["command"] if forcing.marker_variable in variables else []
            is_forced |= forcing.is_turned_on_by(overrides)
    return responses_below_cap(evidence) if is_forced else ""


def responses_below_cap(evidence: Evidence) -> str:
    """Describe the first step that does not show every response at its cap. Empty if none."""
    names, forcings = known_metrics(), _length_forcings()
    config = composed_config(evidence.folder)
    cap = (evidence.configuration() or {}).get("max_response_length")
    cap = cap or _first_count(config, (key for each in forcings for key in each.cap_keys))
    context = _first_count(config, (key for each in forcings for key in each.context_keys))
    for number, step in sorted(evidence.events.steps.items()):
        # Step 0 only validates, and lost rollouts have a reason of their own.
        if not 1 <= number <= evidence.launch["rule"]["required_steps"] or step.lost_rollouts():
            continue
        lead = f"Every response was to reach its cap, but step {number}"
        shortest = first_reported(step.metrics, names.shortest_response)
        if shortest is None or cap is None:
            return f"{lead} does not show it. The trainer must report {names.shortest_response[0]}."
        if shortest < cap and not (context and _fills_context(step.metrics, cap, context)):
            fix = " ".join(each.fix for each in forcings)
            return f"{lead} had one of {shortest:,.0f} tokens, against a cap of {cap:,}. {fix}"
    return ""


def _fills_context(values: Mapping[str, float], cap: int, context: int) -> bool:
    """A script's context limit may leave a long prompt less room than the cap."""
    names = known_metrics()
    return all(
        (first_reported(values, response) or 0)
        >= min(cap, context - (first_reported(values, prompt) or 0))
        for response, prompt in (
            (names.shortest_response[:1], names.longest_prompt),  # a mean cannot stand in here
            (names.longest_response, names.shortest_prompt),
        )
    )


def _length_forcings() -> list[LengthForcing]:
    return [each for name in FRAMEWORKS if (each := framework_named(name).length_forcing)]


def _first_count(config: dict[str, Any] | None, keys: Iterable[str]) -> int | None:
    values = (select(config, key) for key in keys)
    return next((value for value in values if isinstance(value, int) and value > 0), None)
