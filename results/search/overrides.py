"""The overrides that give a user's script the settings of a search's answer."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...frameworks.verl.keys import COLUMN_KEYS
from ...frameworks.verl.overrides import spell
from ...frameworks.verl.scripts.columns import SAMPLES_KEY
from ..run.script_record import applied_columns

if TYPE_CHECKING:
    from ..audit.summary import Summary

# These only make a trial short, or force its lengths. In training they would do harm.
_ONLY_OF_A_TRIAL = (SAMPLES_KEY, *COLUMN_KEYS["force_response_length"])


def answer_folder(summary: "Summary") -> Path | None:
    """Find the folder of a run in which the search's answer passed. None if there is no answer."""
    name = summary.answer.configuration_id if summary.answer else None
    passed = (s.folder for s in summary.slots_of[name] if s.peak_mib is not None) if name else ()
    folder = next(filter(None, passed), None)
    return summary.campaign.folder / folder if folder else None


def answer_overrides(summary: "Summary") -> list[str] | None:
    """List what to paste after the script's arguments. It is empty if they need no change.

    None if there is no answer, the search had no script, or its records do not name the keys.
    """
    folder = answer_folder(summary) if summary.plan.protocol.script else None
    applied = applied_columns(folder) if folder else None
    return None if applied is None else applied_overrides(applied)


def applied_overrides(applied: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """Spell the keys that a run changed for its columns, from the record of `applied_columns`."""
    return [
        f"{'' if each['existed'] else '++'}{key}={spell(each['value'])}"
        for key, each in applied.items()
        # Earlier releases did not record whether the script had the value already.
        if each.get("changed", True) and key not in _ONLY_OF_A_TRIAL
    ]
