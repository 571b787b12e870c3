"""Whether a run that was to force every response to its cap shows that it did.

Only some engines and releases obey `ignore_eos`, and none says when it does not. So the lengths
that each step reports decide, and a setting or a version number never does.
"""

import json
from collections.abc import Mapping
from typing import Any

from ...frameworks.verl.keys import COLUMN_KEYS, ROLLOUT
from ...frameworks.verl.metrics import failed_rollouts
from ...frameworks.verl.overrides import Overrides
from ..store.records import SCRIPT_ORDERS
from .evidence import Evidence
from .script_record import composed_config, select

_COLUMN = "force_response_length"
_FIX = f"Forcing needs verl 0.9 with vLLM. Use those, or leave out {_COLUMN}."


def unforced_responses(evidence: Evidence) -> str:
    """Why a forced run's steps do not bear out its setting. Empty if they do, or it is not forced.

    A memory failure before the first step stands, since longer responses need no less memory.
    """
    launch = evidence.launch
    is_head = launch["variables"].get("RLVRAM_NODE_RANK", "0") == "0"
    if not is_head or launch["source"] == "simulated":  # a rehearsal generates nothing
        return ""
    row = evidence.configuration() or {}
    if not (row.get(_COLUMN) is True or _is_forced_by_an_override(evidence)):
        return ""
    return responses_below_cap(evidence)


def responses_below_cap(evidence: Evidence) -> str:
    """The first step that does not show every response at its cap, in words. Empty if none."""
    launch, row = evidence.launch, evidence.configuration() or {}
    config = composed_config(evidence.folder)
    cap = row.get("max_response_length") or _count(config, f"{ROLLOUT}.response_length")
    cap = cap or _count(config, COLUMN_KEYS["max_response_length"][0])
    context = _count(config, COLUMN_KEYS["max_model_len"][0])
    for number, step in sorted(evidence.events.steps.items()):
        # Step 0 only validates, and lost rollouts have a reason of their own.
        if not 1 <= number <= launch["rule"]["required_steps"] or failed_rollouts(step.metrics):
            continue
        if fault := _step_fault(step.metrics, cap, context):
            return f"Every response was to reach its cap, but step {number} {fault}"
    return ""


def _step_fault(metrics: Mapping[str, float], cap: int | None, context: int | None) -> str:
    """verl's clip_ratio is no proof: 0.9 compares with the batch's longest response."""
    shortest = metrics.get("response_length/min", metrics.get("response_length/mean"))
    if shortest is None or cap is None:
        return "does not show it. The trainer must report response_length/min."
    if shortest >= cap or (context and _fills_the_context(metrics, cap, context)):
        return ""
    return f"had one of {shortest:,.0f} tokens, against a cap of {cap:,}. {_FIX}"


def _fills_the_context(metrics: Mapping[str, float], cap: int, context: int) -> bool:
    """A script's max_model_len may leave a long prompt less room than the cap."""
    return all(
        metrics.get(f"response_length/{response}", 0)
        >= min(cap, context - metrics.get(f"prompt_length/{prompt}", 0))
        for response, prompt in (("min", "max"), ("max", "min"))
    )


def _is_forced_by_an_override(evidence: Evidence) -> bool:
    """By the protocol's verl_overrides. A script's own `ignore_eos` acts as in its real job."""
    launch = evidence.launch
    if launch["configuration_id"] is None:
        return False
    if SCRIPT_ORDERS in launch["variables"]:
        overrides = json.loads(launch["variables"][SCRIPT_ORDERS]).get("overrides", [])
    else:
        overrides = launch["command"] if "VERL_FILE_LOGGER_PATH" in launch["variables"] else []
    return Overrides(overrides).flag(COLUMN_KEYS[_COLUMN][0])


def _count(config: dict[str, Any] | None, key: str) -> int | None:
    value = select(config, key)
    return value if isinstance(value, int) and value > 0 else None
