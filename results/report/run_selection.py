"""Choose and draw the runs whose memory over time is shown."""

from collections import defaultdict
from dataclasses import dataclass

from markupsafe import Markup

from ...protocols.vocabulary import Label
from ..audit.audited_folder import has_evidence, seen_peak_mib
from ..audit.slots import Slot
from ..run.events import json_lines
from ..run.evidence import Evidence
from .figures.canvas import Gallery
from .figures.headroom import best_first, closest_first
from .figures.timeline import MAX_LANES, draw_timeline

_ALLOCATOR_FILES = "allocator-*.jsonl"
_ALLOCATOR_READINGS = ("allocated_mib", "reserved_mib")


@dataclass(frozen=True)
class DrawnRun:
    """A run with its figure of memory over time."""

    slot: Slot
    figure: Markup
    allocator: dict[str, dict[str, float]]  # stage to reading to its highest value


def draw_traces(gallery: Gallery, most: int) -> tuple[list[DrawnRun], list[DrawnRun]]:
    """Draw each configuration's deciding run, and then other seeds up to `most` runs in all."""
    audited, runs = gallery.audited, defaultdict(list)
    for slot in sorted(filter(has_evidence, audited.slots), key=_deciding_first):
        runs[slot.configuration_id].append(slot)
    names = list(runs)[:most]
    if audited.summary:
        rows = closest_first(audited.summary.configurations)
        rows = [row for row in rows if row.configuration_id in runs]
        # The labels take turns, so that each is shown however many there are of another.
        queues = [[row for row in rows if row.label == label] for label in Label]
        turn = {row.configuration_id: n for queue in queues for n, row in enumerate(queue)}
        rows.sort(key=lambda row: turn[row.configuration_id])
        names = [row.configuration_id for row in best_first(rows[:most])]
    others = [slot for name in names for slot in runs[name][1:]]
    deciding = [runs[name][0] for name in names]
    return _draw(gallery, deciding), _draw(gallery, others[: most - len(names)])


def _deciding_first(slot: Slot) -> tuple[bool, bool, float, int]:
    peak = seen_peak_mib(slot) or 0
    return slot.state != Label.UNRESOLVED, slot.state != Label.MEMORY_FAILURE, -peak, slot.seed


def _draw(gallery: Gallery, slots: list[Slot]) -> list[DrawnRun]:
    return [
        DrawnRun(slot, draw_timeline(gallery, slot, evidence), _allocator(evidence))
        for slot in slots
        if (evidence := gallery.audited.evidence(slot))
    ]


def _allocator(evidence: Evidence) -> dict[str, dict[str, float]]:
    """The most that torch's allocator held in each stage, in any worker."""
    highest: dict[str, dict[str, float]] = defaultdict(dict)
    paths = (path for node, _ in evidence.nodes() for path in node.folder.glob(_ALLOCATOR_FILES))
    for path in sorted(paths):
        for _, line in json_lines(path):
            for name in _ALLOCATOR_READINGS:
                if isinstance(mib := line.get(name), int | float) and 0 <= mib < 1e9:
                    stage = highest[str(line.get("during"))[:60]]
                    stage[name] = max(mib, stage.get(name, 0))
    return dict(list(highest.items())[:MAX_LANES])
