"""A search's open slots, which the plan seals without their settings.

A choice takes one where no sealed claim is left for what it wants: to probe, to run settings that
probes found, or to run a configuration and seed again. They are numbered after the sealed claims.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

from ..configuration import Row
from ..search.runs import NextSlot, Purpose
from .plan import Claim, Plan, PlannedRun, draw_ordinals


def claim_for(sealed: Plan, chosen_claims: Collection[int], wanted: NextSlot) -> int:
    """The sealed claim for this configuration and seed if it is unspent, or the next open slot."""
    if wanted.purpose != Purpose.PROBE:  # probing gives no label, so it must not spend a seed
        for claim in sealed.claims:
            slot = claim.runs[0].configuration_id, claim.seed
            if slot == (wanted.configuration_id, wanted.seed) and claim.index not in chosen_claims:
                return claim.index
    return len(sealed.claims) + sum(index >= len(sealed.claims) for index in chosen_claims)


def with_chosen_slots(sealed: Plan, choices: Iterable[Mapping[str, Any]]) -> Plan:
    """Add a claim for each open slot that these choices took, and a row for each new name.

    It stops at a choice that no rule could have made. The audit names that one.
    """
    protocol, claims, rows = sealed.protocol, list(sealed.claims), dict(sealed.configurations)
    for choice in choices:
        if choice["claim"] < len(sealed.claims):
            continue
        name, position = choice["configuration_id"], len(claims) - len(sealed.claims)
        row = rows.get(name) or _new_row(sealed, name, choice.get("settings"))
        is_next = choice["claim"] == len(claims) and position < sealed.open_slots
        if row is None or not is_next or choice["seed"] not in protocol.evaluation_seeds:
            break
        ordinals = draw_ordinals(protocol, [row.gpu_count] * sealed.open_slots)[position]
        run = PlannedRun(name, row.gpu_count, ordinals)
        claims.append(Claim(len(claims), choice["seed"], row.workload_id, (run,)))
        rows[name] = row
    return replace(sealed, claims=claims, configurations=rows)


def _new_row(sealed: Plan, name: str, settings: Mapping[str, Any] | None) -> Row | None:
    search = sealed.protocol.search
    if not (search and search.baseline) or settings is None or "gpu_count" in settings:
        return None
    baseline = sealed.configurations[search.baseline]
    return baseline.model_copy(update={**settings, "configuration_id": name})
