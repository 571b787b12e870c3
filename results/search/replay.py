"""Check that a search's choices, and its probes, are those that the rules would have made."""

import json
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from ...protocols.errors import Problem
from ...protocols.probing.records import Probe, ProbeLog, ProbeOrders
from ...protocols.probing.rule import next_probe
from ...protocols.search.runs import NextSlot, SlotResult
from ...protocols.vocabulary import Label, Reason
from ..store.files import numbered
from ..store.history import History
from ..store.records import CHOICES, CONFIG, LAUNCH, PROBE_ORDERS, PROBES, claim_folder, run_folder
from .state import FIRST_RESULT_FIELDS, SearchState, as_stored

_NEW_SEARCH = "the labels still hold; for a search that kept to its rule, use a new campaign."
# A rule raises one of these if a record holds what no run could have written.
_OF_A_FORGED_RECORD = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


def replay_problems(search: SearchState, corrected_claims: Collection[int]) -> Iterator[Problem]:
    """Check each choice. The audit has given `corrected_claims` a label by a newer rule."""
    for claim in sorted(search.unchosen_claims):
        yield Problem(claim_folder(claim), "was run, but no choice names it.", _NEW_SEARCH)
    for number in search.unsound:
        cause = "does not match its claim or the choice before it, or has no known rule."
        yield Problem(numbered(CHOICES, number), cause, _NEW_SEARCH)
    for number, choice in enumerate(search.choices if search.is_intact else (), 1):
        has_this_rule = choice["rule_version"] == search.design.rule_version
        cause = _false_premise(search, number, corrected_claims)
        if has_this_rule and not cause:
            cause = _wrong_choice(search, number)
        if cause:
            yield Problem(numbered(CHOICES, number), cause, _NEW_SEARCH)
        elif has_this_rule:
            yield from _probing_problems(search, number)


def wrong_run_problems(history: History) -> Iterator[tuple[int, Reason, Problem]]:
    """The runs that were not what their choices say, each with its index and its slot's reason."""
    for number, choice in history.choices.items():
        run = run_folder(choice["claim"], 0)
        row = history.plan.configurations.get(choice["configuration_id"])
        launch = history.read(f"{run}/{LAUNCH}")
        if not (row and launch):
            continue
        ran = _json_in(history.campaign.folder / run / CONFIG)
        settings = choice.get("settings") or {}
        planned = as_stored(row.model_dump()) | settings
        # A column that a later release added is in the plan, and not in the run's file.
        differs = [key for key in (*ran, *settings) if ran and ran.get(key) != planned.get(key)]
        keys = ("configuration_id", "seed", *(["purpose"] if "settings" in choice else []))
        differs += [key for key in keys if launch.get(key) != choice.get(key)]
        if differs:
            names = ", ".join(dict.fromkeys(differs))
            cause = f"differs from {numbered(CHOICES, number)} in {names}."
            problem = Problem(run, cause, "use a new campaign.")
            yield choice["claim"], Reason.EVIDENCE_CHANGED, problem


def _false_premise(search: SearchState, number: int, corrected_claims: Collection[int]) -> str:
    """How the result that a choice followed departs from the evidence. Empty if it does not."""
    if not (recorded := search.choices[number - 1]["previous"]):
        return ""
    seen, now = SlotResult(**recorded), search.runs[number - 2].result
    if now.probes and not _begins_with(now.probes, seen.probes):
        return f"rests on probes of {_named(recorded)} that its {PROBES} does not hold."
    # An unresolved run may get its label later, and a label may be voided.
    if Label.UNRESOLVED in (seen.label, now.label):
        return ""
    has_this_rule = search.choices[number - 1]["rule_version"] == search.design.rule_version
    keys, today = SlotResult._fields if has_this_rule else FIRST_RESULT_FIELDS, now._asdict()
    is_same = all(getattr(seen, key) == as_stored(today[key]) for key in keys)
    if is_same or search.choices[number - 2]["claim"] in corrected_claims:
        return ""
    said = f"{seen.label} at {seen.peak_mib} MiB for {_named(recorded)}"
    return f"rests on {said}, but that run's evidence gives another result."


def _begins_with(log: ProbeLog, seen: ProbeLog | None) -> bool:
    """Whether `seen` is this log as it once was. A killed run's trainer may have added to it."""
    if not seen or seen["job"] not in (None, log["job"]):
        return False
    if (seen["ended"] and not log["ended"]) or (seen["unavailable"] and not log["unavailable"]):
        return False
    # An error's text is left out, as secrets may have been removed from it since.
    then, now = ([{**each, "detail": ""} for each in one["results"]] for one in (seen, log))
    return then == now[: len(then)]


def _wrong_choice(search: SearchState, number: int) -> str:
    """How a choice departs from the rule. Empty if it does not."""
    choice = search.choices[number - 1]
    try:
        right = search.choice_after(search.runs_before(number), choice.get("seconds_left"))
    except _OF_A_FORGED_RECORD as error:
        return f"rests on results that the rule cannot read ({error!r})."
    made = f"chose {_named(choice)} to {choice['purpose']}, but the rule would have"
    if right is None:
        return f"{made} ended the search."
    differs = [key for key in ("claim", *NextSlot._fields) if right.get(key) != choice.get(key)]
    if not differs:
        return ""
    if (_named(right), right["purpose"]) == (_named(choice), choice["purpose"]):
        return f"{made} given it other {', '.join(differs)}."
    return f"{made} chosen {_named(right)} to {right['purpose']}."


def _probing_problems(search: SearchState, number: int) -> Iterator[Problem]:
    index, log = search.choices[number - 1]["claim"], search.runs[number - 1].result.probes
    taken, run = search.history.claims.get(index), run_folder(index, 0)
    if not (taken and log and log["job"]):
        return
    orders = search.probe_orders(number, taken.get("seconds_left"))
    if not orders or _json_in(search.history.campaign.folder / run / PROBE_ORDERS) != orders:
        cause = f"does not hold the orders of {numbered(CHOICES, number)}."
        yield Problem(f"{run}/{PROBE_ORDERS}", cause, _NEW_SEARCH)
    elif cause := _wrong_probe(orders, log):
        yield Problem(f"{run}/{PROBES}", cause, _NEW_SEARCH)


def _wrong_probe(orders: ProbeOrders, log: ProbeLog) -> str:
    """How the first probe that departs from the rule does so. Empty if none does."""
    made: list[Probe | None] = [*log["results"]]
    if log["unfinished"] or log["ended"]:
        made.append(log["unfinished"])
    for done, probe in enumerate(made):
        try:
            right = log["job"] and next_probe(orders, log["job"], log["results"][:done])
        except _OF_A_FORGED_RECORD as error:
            return f"holds what the rule cannot read, before probe {done + 1} ({error!r})."
        if _probe_fields(probe) != _probe_fields(right):
            return (
                f"has {_probe_in_words(probe)} as probe {done + 1}, but the rule would have "
                f"chosen {_probe_in_words(right)}."
            )
    return ""


def _probe_fields(probe: Mapping[str, Any] | None) -> Any:
    return probe and as_stored({key: probe.get(key) for key in Probe.__annotations__})


def _probe_in_words(probe: Probe | None) -> str:
    return json.dumps(_probe_fields(probe)) if probe else "none"


def _json_in(path: Path) -> dict[str, Any]:
    """The mapping in a run's file. The check of its hash names one that is lost or damaged."""
    try:
        found = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return found if isinstance(found, dict) else {}


def _named(record: Mapping[str, Any]) -> str:
    return f"{record['configuration_id']} with seed {record['seed']}"
