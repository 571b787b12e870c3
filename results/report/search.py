"""What the report says of a search, beside its answer."""

from typing import Any

from ..audit.summary import Summary
from ..search.answer import Answer


def search_content(summary: Summary, answer: Answer) -> dict[str, Any]:
    search, never_timed = summary.plan.protocol.search, set(answer.never_timed)
    rows = {row.configuration_id: row for row in summary.configurations}
    slots = {slot.claim: slot for slot in summary.slots}
    return {
        "answer_settings": _telling_settings(summary, answer.configuration_id),
        "baseline": rows.get(search.baseline) if search and search.baseline else None,
        "still_open": [name for name in answer.undecided if name not in never_timed],
        "choices": [(each, slots[each["claim"]]) for each in answer.choices],
    }


def _telling_settings(summary: Summary, name: str | None) -> dict[str, Any]:
    """That candidate's settings, but for those which all the candidates share."""
    settings = {key: row.settings() for key, row in summary.plan.configurations.items()}
    return {
        column: value
        for column, value in (settings[name] if name else {}).items()
        if value is not None and any(other.get(column) != value for other in settings.values())
    }
