"""The first figure: each configuration's peak against the margin limit and the capacity."""

from collections import defaultdict

from markupsafe import Markup
from matplotlib.axes import Axes

from ..inventory import LabelledConfiguration
from ..outcome import LABELS, MEMORY_FAILURE
from ..readout import Readout
from . import drawing, wording
from .drawing import Gallery

MAX_ROWS = 24
_ROW_HEIGHT = 0.3


def best_first(rows: list[LabelledConfiguration]) -> list[LabelledConfiguration]:
    return sorted(rows, key=lambda row: (LABELS.index(row.label), row.peak_mib or 0))


def closest_first(rows: list[LabelledConfiguration]) -> list[LabelledConfiguration]:
    """Those nearest the margin limit, then failures, then the unresolved."""
    return sorted(
        rows,
        key=lambda row: (row.room_mib is None, abs(row.room_mib or 0), LABELS.index(row.label)),
    )


def draw_headroom(gallery: Gallery, configurations: list[LabelledConfiguration]) -> Markup:
    readout = gallery.readout
    rows = best_first(closest_first(configurations)[:MAX_ROWS])
    subtitle = "The mark is the highest peak of a configuration's seeds; ticks are its other seeds."
    if len(rows) < len(configurations):
        subtitle = f"The {len(rows)} nearest the margin limit. {subtitle}"
    height = _ROW_HEIGHT * len(rows) + 0.1
    title = f"Peak {wording.memory(readout)} against the margin limit"
    figure = gallery.figure(title, subtitle, height + 1.25)
    names = [drawing.plain(row.configuration_id) for row in rows]
    axes = drawing.place(figure, drawing.room_for(names), 0.4, 1.9, height)
    drawing.name_rows(axes, names)
    peaks = defaultdict(list)
    for slot in readout.slots:
        peaks[slot.configuration_id] += [] if slot.peak_mib is None else [slot.peak_mib]
    beyond = _scale(axes, readout, [mib for row in rows for mib in peaks[row.configuration_id]])
    for y, row in enumerate(rows):
        colour, own = wording.LOOKS[row.label].colour, peaks[row.configuration_id]
        others = [mib for mib in own if mib != row.peak_mib]
        axes.plot(others, [y] * len(others), "|", color=colour, markersize=8)
        if row.peak_mib is not None:
            axes.plot([row.peak_mib, readout.limit_mib], [y, y], color=colour, alpha=0.3, lw=3)
        x = beyond if row.peak_mib is None else row.peak_mib
        axes.plot([x], [y], **drawing.marks(row.label, 9))
        beside = axes.get_yaxis_transform()
        axes.text(1.03, y, _verdict(row), color=colour, va="center", transform=beside)
    drawing.label_legend(figure, (row.label for row in rows))
    return gallery.hang(figure, "headroom", f"{title}. {wording.headline(readout)}")


def _scale(axes: Axes, readout: Readout, peaks: list[float]) -> float:
    """Returns the place, off the scale, of configurations that have no completed peak."""
    limit, capacity = readout.limit_mib, readout.capacity_mib
    low, high = min([limit, *peaks]), max([capacity, *peaks])
    span = max(high - low, 0.02 * capacity)
    start, beyond = max(0, high - 1.15 * span), high + 0.12 * span
    axes.set_xlim(start, beyond + 0.03 * span)
    axes.set_xticks([tick for tick in axes.get_xticks() if start <= tick <= high])
    axes.xaxis.set_major_formatter(drawing.THOUSANDS)
    axes.spines["bottom"].set_bounds(start, high)
    axes.set_xlabel("MiB" if readout.on_host else "MiB on the fullest GPU")
    axes.grid(axis="y", linestyle=":", linewidth=0.7)
    axes.axvspan(limit, capacity, color="#f3f4f5", linewidth=0, zorder=0)
    axes.axvline(limit, **drawing.LIMIT_LINE)
    axes.axvline(capacity, **drawing.CAPACITY_LINE)
    crowded = capacity - limit < 0.25 * span
    for name, mib, side in (("margin limit", limit, "right"), ("capacity", capacity, "left")):
        text, above = f" {name} \n {wording.number(mib)} ", axes.get_xaxis_transform()
        alignment = side if crowded else "center"
        axes.annotate(
            text, (mib, 1), (0, 3), xycoords=above, textcoords="offset points", ha=alignment
        )
    return beyond


def _verdict(row: LabelledConfiguration) -> str:
    if row.room_mib is not None:
        return wording.room(row.room_mib)
    if row.label == MEMORY_FAILURE:
        return "ran out of memory"
    return f"{row.eligible_seeds} of {wording.counted(row.seeds, 'seed')} usable"
