"""The wording of labels, amounts and headlines, shared by the page and its figures."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ...protocols.counts import counted
from ...protocols.vocabulary import Label, Reason
from ..audit.audited_folder import AuditedFolder
from ..audit.slots import REFUSED_TO_START, LabelledConfiguration, Slot
from .search.names import rate as known_rate
from .search.story import tell


class Look(NamedTuple):
    """How a label is shown. Its words and shape suffice without its colour."""

    words: str
    glyph: str
    marker: str  # matplotlib's
    colour: str
    tint: str


LOOKS: dict[str, Look] = {
    Label.WITHIN_MARGIN: Look("within margin", "●", "o", "#12695f", "#dff0ec"),
    Label.ABOVE_MARGIN: Look("above margin", "▲", "^", "#9a5b00", "#fbeed3"),
    Label.MEMORY_FAILURE: Look("memory failure", "✖", "X", "#b3261e", "#f9e0dd"),
    Label.UNRESOLVED: Look("unresolved", "◇", "D", "#5b6470", "#f0f1f3"),
}
_NOT_BEGUN = (Reason.NOT_STARTED, Reason.STOPPED, *REFUSED_TO_START)
UNKNOWN = "–"


def number(value: float | None) -> str:
    return UNKNOWN if value is None else f"{value:,.0f}".replace("-", "−")


def signed(value: float | None, decimals: int = 0) -> str:
    if value is None or not round(value, decimals):
        return UNKNOWN if value is None else "0"
    return f"{value:+,.{decimals}f}".replace("-", "−")


def duration(seconds: float | None) -> str:
    """A duration, always in seconds so that a column can be compared at a glance."""
    return UNKNOWN if seconds is None else f"{seconds:,.1f} s"


def rate(value: float | None) -> str:
    return UNKNOWN if value is None else known_rate(value)


def speed(row: Slot | LabelledConfiguration) -> str:
    step = f"{rate(row.step_seconds)} s a step"
    return f"{rate(row.tokens_per_second)} tokens/s, {step}" if row.tokens_per_second else step


def room(room_mib: float) -> str:
    amount = "under 1" if 0 < abs(room_mib) < 1 else number(abs(room_mib))
    return f"{amount} MiB {'to spare' if room_mib >= 0 else 'over'}"


def peak(row: Slot | LabelledConfiguration) -> str:
    if row.partial_peak_mib is None:
        return number(row.peak_mib)
    return f"(partial {number(row.partial_peak_mib)})"


def peak_place(audited: AuditedFolder, slot: Slot) -> str | None:
    """The GPU and node of the highest sample, in words. None for a run on one node."""
    place = audited.peak_place(slot)
    return f"GPU {place[1]} of {place[0]}" if place else None


def memory(audited: AuditedFolder) -> str:
    return "host memory" if audited.on_host else "GPU memory"


def printable(text: str) -> str:
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]", "\ufffd", text)


def is_pending(slot: Slot) -> bool:
    """Whether the run has not begun, or is still running."""
    return slot.reason == Reason.RUNNING or (slot.folder is None and slot.reason in _NOT_BEGUN)


def headline(audited: AuditedFolder) -> str:
    if audited.summary is None:
        return _measure_headline(audited)
    rows = audited.summary.configurations
    if audited.summary.answer:
        return tell(audited.summary, audited.summary.answer).sentence
    labels = Counter(row.label for row in rows)
    fit, unresolved = labels[Label.WITHIN_MARGIN], labels[Label.UNRESOLVED]
    if unresolved == len(rows):
        yet = " yet" if any(map(is_pending, audited.slots)) else ""
        return f"No configuration has a label{yet}."
    if len(rows) == 1:
        answer = f"The configuration {'fits' if fit else 'does not fit'}"
    else:
        verb = "fits" if fit <= 1 else "fit"
        answer = f"{f'{fit:,}' if fit else 'None'} of {len(rows):,} configurations {verb}"
        answer = answer if fit or not unresolved else "No configuration is known to fit"
    if rooms := [row.room_mib for row in rows if row.room_mib is not None and row.room_mib >= 0]:
        least = "" if len(set(map(round, rooms))) == 1 else f"{number(min(rooms))} to "
        answer += f", with {least}{room(max(rooms))}"
    open_ones = f"; {unresolved:,} {'is' if unresolved == 1 else 'are'} unresolved"
    return f"{answer}{open_ones if unresolved else ''}."


def side_by_side_headline(folders: Sequence[AuditedFolder]) -> str:
    return f"{counted(len(folders), 'campaign')}, side by side."


def _measure_headline(audited: AuditedFolder) -> str:
    slot = audited.slots[0]
    if slot.peak_mib is not None:
        left = audited.limit_mib - slot.peak_mib
        limit = "" if left >= 0 else " the margin limit"
        return f"The command peaked at {number(slot.peak_mib)} MiB, {room(left)}{limit}."
    if slot.reason == Reason.RUNNING:
        seen = slot.partial_peak_mib
        so_far = "" if seen is None else f", with a peak of {number(seen)} MiB so far"
        return f"The command is still running{so_far}."
    if slot.state == Label.MEMORY_FAILURE:
        return f"The command ran out of {memory(audited)}."
    return f"The measurement is unresolved: {slot.reason.replace('_', ' ')}."
