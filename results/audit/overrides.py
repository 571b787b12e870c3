"""The overrides that give a user's script the settings of a search's answer."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...frameworks.verl.keys import COLUMN_KEYS
from ...frameworks.verl.overrides import spell
from ...frameworks.verl.scripts.columns import SAMPLES_KEY
from ..run.script_record import applied_columns
from .summary import Summary

# These only make a trial short, or force its lengths. In training they would do harm.
_ONLY_OF_A_TRIAL = (SAMPLES_KEY, *COLUMN_KEYS["force_response_length"])


def answer_folder(summary: Summary) -> Path | None:
    """Find the folder of the run that proves the search's answer. None if there is no answer."""
    if not (answer := summary.answer) or not answer.configuration_id:
        return None
    slots = summary.slots_of[answer.configuration_id]
    if answer.proof_choice:
        slots = [summary.slots[answer.choices[answer.proof_choice - 1]["claim"]]]
    folder = next((slot.folder for slot in slots if slot.peak_mib is not None), None)
    return summary.campaign.folder / folder if folder else None


def answer_overrides(summary: Summary) -> list[str] | None:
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
