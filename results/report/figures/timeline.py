"""Choose runs and draw their memory over time: a line for each GPU, and a lane for each stage."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, cycle, pairwise
from math import ceil
from typing import Any

import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes

from ....monitors.trace.read import Floats, largest
from ....protocols.vocabulary import Label, Reason, Stage
from ...audit.audited_folder import AuditedFolder, has_evidence, seen_peak_mib
from ...audit.slots import Slot
from ...run.events import json_lines
from ...run.evidence import Evidence
from .. import wording
from . import canvas
from .canvas import Gallery
from .downsample import BUCKETS, break_at_gaps, downsample, isolated, merge_spans
from .headroom import best_first, closest_first

_ALLOCATOR_FILES = "allocator-*.jsonl"
_ALLOCATOR_READINGS = ("allocated_mib", "reserved_mib")
MAX_LANES = 12
_PLOT_HEIGHT, _LANE_HEIGHT, _LEFT, _RIGHT = 2.1, 0.17, 1.5, 1.45
_STAGE_COLOURS: dict[str, str] = {
    Stage.INITIALIZING: "#8a929c",
    Stage.ROLLOUT: "#3f83c4",
    Stage.REFERENCE_LOGPROB: "#4aa58c",
    Stage.ACTOR_LOGPROB: "#93a83c",
    Stage.ACTOR_UPDATE: "#dd9436",
    Stage.WEIGHT_SYNC: "#9a72c2",
    Stage.VALIDATION: "#d173a0",
    Stage.CHECKPOINT: "#a58562",
}
_OTHER_COLOURS = ("#4fa7b8", "#c4766a", "#7d86cf", "#b5a642")
_DASHES = ((0, (5, 2)), (0, (1, 1.5)), (0, (5, 1.5, 1, 1.5)), (0, (2.5, 2.5)))
_LINE_COLOURS = ("#2a62a8", "#a8552a", "#5b6470")
_LEGEND_COLUMNS = 4
_NODE_COLOURS = (*_LINE_COLOURS, "#12695f", "#7a4fa8")
_NODE_LEGEND_COLUMNS, _MOST_NAMED_NODES = 2, 12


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


def draw_timeline(gallery: Gallery, slot: Slot, evidence: Evidence) -> Markup:
    audited, trace = gallery.audited, evidence.trace
    start = evidence.ended["start_seconds"]
    end = max(evidence.ended["end_seconds"], largest(trace.seconds) or 0, start + 0.1)
    if not evidence.launch.get("only_serves"):  # another node's command may outlast the head's
        end = max(end, *(node.ended["end_seconds"] + shift for node, shift in evidence.nodes()))
    unit, unit_seconds = ("minutes", 60) if end - start > 600 else ("seconds", 1)
    spans = _stage_spans(evidence, slot)
    legend_rows = 0 if audited.on_host else ceil(len(evidence.launch["devices"]) / _LEGEND_COLUMNS)
    if evidence.peers:
        named_nodes = min(len(list(evidence.nodes())), _MOST_NAMED_NODES)
        legend_rows = ceil(named_nodes / _NODE_LEGEND_COLUMNS)
    top, lanes = 0.12 + 0.2 * legend_rows, _LANE_HEIGHT * len(spans) + 0.04
    title = f"{slot.configuration_id}, seed {slot.seed}" if audited.summary else audited.name
    words = wording.LOOKS[slot.state].words.capitalize()
    subtitle = f"{words} ({slot.reason}). This is partial evidence: the run has no completed peak."
    if slot.reason == Reason.PROBED:
        subtitle = "A start-up that probed. Its peaks are those of its probes, and give no label."
    elif slot.peak_mib is not None:
        left = wording.room(audited.limit_mib - slot.peak_mib)
        subtitle = f"{words}: a peak of {wording.number(slot.peak_mib)} MiB, {left}."
    figure = gallery.figure(title, subtitle, top + _PLOT_HEIGHT + lanes + 0.6)
    axes = lowest = canvas.place(figure, _LEFT, top, _RIGHT, _PLOT_HEIGHT)
    width = 1.1 if len(evidence.events.stage_changes) < 100 else 0.4  # many steps would be a blot
    draw_lines = _draw_nodes if evidence.peers else _draw_devices
    draw_lines(axes, evidence, unit_seconds, width)
    if evidence.peers or not audited.on_host:
        across = _NODE_LEGEND_COLUMNS if evidence.peers else _LEGEND_COLUMNS
        spacing = None if evidence.peers else 1.2
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1.05), ncols=across, columnspacing=spacing)
    axes.set_ylabel(f"{wording.memory(audited)}, MiB", labelpad=8)
    axes.locator_params(axis="y", nbins=5)
    axes.yaxis.set_major_formatter(canvas.THOUSANDS)
    _draw_limits(axes, audited, max(_peak_mib(node) for node, _ in evidence.nodes()))
    if spans:
        lowest = canvas.place(figure, _LEFT, top + _PLOT_HEIGHT + 0.06, _RIGHT, lanes)
        axes.set_xticks([])
        canvas.name_rows(lowest, [canvas.plain(stage, 19) for stage in spans])
    spare_colours = cycle(_OTHER_COLOURS)
    for lane, (stage, times) in enumerate(spans.items()):
        colour = _STAGE_COLOURS.get(stage) or next(spare_colours)
        merged = merge_spans(times, (end - start) / BUCKETS)
        bars = [((a - start) / unit_seconds, (b - a) / unit_seconds) for a, b in merged]
        shade = axes.get_xaxis_transform()
        axes.broken_barh(bars, (0, 1), transform=shade, color=colour, alpha=0.14, lw=0, zorder=0)
        lowest.broken_barh(bars, (lane - 0.3, 0.6), color=colour, linewidth=0.4)
        mib = slot.stages.get(stage)
        text = "no sample" if mib is None else f"up to {wording.number(mib)}"
        beside = lowest.get_yaxis_transform()
        lowest.text(1.015, lane, text, color=canvas.MUTED, va="center", transform=beside)
    for each in {axes, lowest}:
        each.set_xlim(-0.01 * (end - start) / unit_seconds, (end - start) / unit_seconds)
    lowest.set_xlabel(f"{unit} since the launch")
    name = f"memory-{audited.run_name(slot)}" if audited.summary else "memory"
    return gallery.finish(figure, name, f"Memory over time of {title}. {subtitle}")


def _stage_spans(evidence: Evidence, slot: Slot) -> dict[str, list[tuple[float, float]]]:
    """Each stage's spans of time, in order of appearance. Only the fullest stages are kept."""
    spans = defaultdict(list)
    changes = [*evidence.events.stage_changes, (evidence.ended["end_seconds"], "")]
    for (start, stage), (end, _) in pairwise(changes):
        spans[stage].append((start, max(start, end)))
    kept = sorted(spans, key=lambda stage: -slot.stages.get(stage, 0))[:MAX_LANES]
    return {stage: spans[stage] for stage in spans if stage in kept and len(spans) > 1}


def _draw_devices(axes: Axes, evidence: Evidence, unit_seconds: int, width: float) -> None:
    lines = _lines(evidence, evidence.ended["start_seconds"], unit_seconds)
    peaks = evidence.trace.device_peaks_mib()
    fullest = max(range(len(peaks)), key=lambda n: peaks[n] or 0)
    styles = zip(cycle(_DASHES), cycle(_LINE_COLOURS))
    for n, (device, (x, y)) in enumerate(zip(evidence.launch["devices"], lines, strict=True)):
        dashes, colour = ("-", canvas.INK) if n == fullest else next(styles)
        label = f"GPU {device['index']}, up to {wording.number(peaks[n])}"
        in_front = 3 if n == fullest else 2
        axes.plot(x, y, ls=dashes, c=colour, lw=width, label=label, zorder=in_front)
        dots = isolated(y) + ([int(np.nanargmax(y))] if n == fullest and peaks[n] else [])
        axes.plot(x[dots], y[dots], "o", color=colour, markersize=3.5, clip_on=False)


def _draw_nodes(axes: Axes, evidence: Evidence, unit_seconds: int, width: float) -> None:
    """Draw every node's GPUs on the head's time axis, in one style for each node."""
    nodes = sorted(evidence.nodes(), key=lambda each: -_peak_mib(each[0]))
    styles = chain([("-", canvas.INK)], zip(cycle(_DASHES), cycle(_NODE_COLOURS)))
    for place, (node, shift_seconds) in enumerate(nodes):
        peaks, (dashes, colour) = node.trace.device_peaks_mib(), next(styles)
        fullest = int(np.argmax([mib or 0 for mib in peaks]))
        # The space keeps a name that starts with `_` in the legend.
        label = f" {canvas.plain(node.launch['node'], 20)}, up to {wording.number(peaks[fullest])}"
        label += f" on GPU {node.launch['devices'][fullest]['index']}"
        style: dict[str, Any] = {"c": colour, "zorder": 2 if place else 3}
        start_seconds = evidence.ended["start_seconds"] - shift_seconds
        for n, (x, y) in enumerate(_lines(node, start_seconds, unit_seconds)):
            named = label if n == fullest and place < _MOST_NAMED_NODES else None
            axes.plot(x, y, ls=dashes, lw=width, label=named, **style)
            is_peak = place == 0 and n == fullest and peaks[n]
            dots = isolated(y) + ([int(np.nanargmax(y))] if is_peak else [])
            axes.plot(x[dots], y[dots], "o", markersize=3.5, **style)


def _lines(
    node: Evidence, start_seconds: float, unit_seconds: int
) -> Iterator[tuple[Floats, Floats]]:
    """The times and readings of each device of one node."""
    trace, launch = node.trace, node.launch
    order = np.argsort(trace.seconds, kind="stable")
    seconds = trace.seconds[order] - start_seconds
    longest_gap = min(launch["rule"]["max_gap_ms"], 10 * launch["interval_ms"]) / 1000
    longest_gap = max(longest_gap, trace.span_seconds)
    for n in range(len(launch["devices"])):
        x, y = downsample(*break_at_gaps(seconds, trace.used_mib[order, n], longest_gap))
        yield x / unit_seconds, y


def _peak_mib(node: Evidence) -> float:
    return largest(node.trace.used_mib) or 0


def _draw_limits(axes: Axes, audited: AuditedFolder, highest_mib: float) -> None:
    """Draw the margin limit and capacity. A `measure` far below them only names them."""
    limits = (
        ("margin limit", audited.limit_mib, canvas.LIMIT_LINE, "top"),
        ("capacity", audited.capacity_mib, canvas.CAPACITY_LINE, "bottom"),
    )
    reach = 4 * highest_mib if audited.summary is None and highest_mib else np.inf
    top = 1.05 * max(highest_mib, *(mib if mib <= reach else 0 for _, mib, _, _ in limits))
    axes.set_ylim(0, top)
    beside, off_scale = axes.get_yaxis_transform(), []
    crowded = abs(audited.capacity_mib - audited.limit_mib) < 0.1 * top
    for name, mib, line, side in limits:
        text = f"{name} {wording.number(mib)}"
        if mib > top:
            off_scale.append(text)
        else:
            axes.axhline(mib, **line)
            axes.text(1.015, mib, text, va=side if crowded else "center", transform=beside)
    if off_scale:
        note = "\n".join(["above this scale:", *off_scale])
        axes.text(1.015, 0.5, note, color=canvas.MUTED, va="center", transform=axes.transAxes)
