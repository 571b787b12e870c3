"""The figures of each configuration's headroom: against the limits, and against its speed."""

import math
from dataclasses import dataclass

from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.transforms import blended_transform_factory

from ....protocols.counts import counted
from ....protocols.vocabulary import Label
from ...audit.audited_folder import AuditedFolder
from ...audit.slots import LabelledConfiguration
from ...audit.summary import Summary
from ...run.outcome import label_rank
from .. import wording
from ..search.candidates import shown_rows
from . import canvas
from .canvas import Gallery

MAX_ROWS = 24
_ROW_HEIGHT, _VERDICT_WIDTH = 0.3, 2
_MOST_NAMES, _NAME_LENGTH = 24, 32
_LEFT, _RIGHT, _HEIGHT, _LINE_HEIGHT = 0.9, 0.3, 2.8, 0.17


def best_first(rows: list[LabelledConfiguration]) -> list[LabelledConfiguration]:
    return sorted(
        rows,
        key=lambda row: (
            label_rank(row.label),
            not row.eligible_seeds,
            row.peak_mib or row.partial_peak_mib or math.inf,
        ),
    )


def closest_first(rows: list[LabelledConfiguration]) -> list[LabelledConfiguration]:
    """Sort by distance from the margin limit, followed by failures and then the unresolved."""
    return sorted(
        rows, key=lambda row: (row.room_mib is None, abs(row.room_mib or 0), label_rank(row.label))
    )


def draw_headroom(gallery: Gallery, summary: Summary) -> Markup | None:
    audited, rows = gallery.audited, shown_rows(summary)
    if not rows:  # a search before its first whole run
        return None
    if len(rows) > MAX_ROWS:
        labelled = [row for row in rows if row.label != Label.UNRESOLVED]
        rows = closest_first(labelled or rows)[:MAX_ROWS]
    rows = best_first(rows)
    subtitle = "The mark is the highest peak of a configuration's seeds; ticks are its other seeds."
    if len(rows) < (count := len(shown_rows(summary))):
        subtitle = f"{len(rows)} of {count:,}, nearest the limit. {subtitle}"
    height = _ROW_HEIGHT * len(rows) + 0.1
    title = f"Peak {wording.memory(audited)} against the margin limit"
    figure = gallery.figure(title, subtitle, height + 1.25)
    names = canvas.row_names([row.configuration_id for row in rows])
    axes = canvas.place(figure, canvas.room_for(names), 0.4, _VERDICT_WIDTH, height)
    canvas.name_rows(axes, names)
    slots = (summary.slots_of[row.configuration_id] for row in rows)
    peaks = [[slot.peak_mib for slot in own if slot.peak_mib is not None] for own in slots]
    _scale(axes, audited, [mib for own in peaks for mib in own])
    beside = blended_transform_factory(figure.dpi_scale_trans, axes.transData)
    verdict_x = canvas.WIDTH - _VERDICT_WIDTH + 0.35
    for y, row in enumerate(rows):
        colour = wording.LOOKS[row.label].colour
        others = [mib for mib in peaks[y] if mib != row.peak_mib]
        axes.plot(others, [y] * len(others), "|", color=colour, markersize=8)
        if row.peak_mib is not None:
            axes.plot([row.peak_mib, audited.limit_mib], [y, y], color=colour, alpha=0.3, lw=3)
            axes.plot([row.peak_mib], [y], **canvas.marks(row.label, 9))
        axes.plot([verdict_x], [y], transform=beside, scalex=False, **canvas.marks(row.label))
        verdict = _verdict(row)
        axes.text(verdict_x + 0.14, y, verdict, c=colour, va="center", transform=beside)
    canvas.label_legend(figure, (row.label for row in rows))
    return gallery.finish(figure, "headroom", f"{title}. {wording.headline(audited)}")


def _scale(axes: Axes, audited: AuditedFolder, peaks: list[float]) -> None:
    limit, capacity = audited.limit_mib, audited.capacity_mib
    low, high = min([limit, *peaks]), max([capacity, *peaks])
    span = max(high - low, 0.02 * capacity)
    axes.set_xlim(max(0, high - 1.15 * span), high + 0.005 * span)
    axes.locator_params(axis="x", nbins=6)
    axes.xaxis.set_major_formatter(canvas.THOUSANDS)
    axes.set_xlabel("MiB" if audited.on_host else "MiB on the fullest GPU")
    axes.grid(axis="y", linestyle=":", linewidth=0.7)
    axes.axvspan(limit, capacity, color="#f3f4f5", linewidth=0, zorder=0)
    axes.axvline(limit, **canvas.LIMIT_LINE)
    axes.axvline(capacity, **canvas.CAPACITY_LINE)
    crowded = capacity - limit < 0.25 * span
    for name, mib, side in (("margin limit", limit, "right"), ("capacity", capacity, "left")):
        text, above = f" {name} \n {wording.number(mib)} ", axes.get_xaxis_transform()
        alignment = side if crowded else "center"
        axes.annotate(
            text, (mib, 1), (0, 3), xycoords=above, textcoords="offset points", ha=alignment
        )


def _verdict(row: LabelledConfiguration) -> str:
    if row.room_mib is not None:
        return wording.room(row.room_mib)
    if row.label == Label.MEMORY_FAILURE:
        return "ran out of memory"
    return f"{row.eligible_seeds} of {counted(row.seeds, 'seed')} usable"


@dataclass(frozen=True)
class Point:
    """A configuration's speed and headroom, both over the seeds that completed."""

    name: str
    label: str
    room_mib: float
    speed: float


def _counts_tokens(summary: Summary) -> bool:
    return any(row.tokens_per_second for row in shown_rows(summary))


def speed_points(summary: Summary) -> list[Point]:
    """The points to draw, those that fit and the fastest first. Memory failures have none."""
    in_tokens, limit_mib = _counts_tokens(summary), summary.plan.protocol.memory_margin_limit_mib
    failed = {slot.configuration_id for slot in summary.slots if slot.state == Label.MEMORY_FAILURE}
    points = []
    for row in shown_rows(summary):
        speed = row.tokens_per_second if in_tokens else row.step_seconds
        peak_mib = row.partial_peak_mib if row.peak_mib is None else row.peak_mib
        if speed and peak_mib is not None and row.configuration_id not in failed:
            points.append(Point(row.configuration_id, row.label, limit_mib - peak_mib, speed))
    sign = -1 if in_tokens else 1
    return sorted(points, key=lambda each: (each.label != Label.WITHIN_MARGIN, sign * each.speed))


def draw_speed(gallery: Gallery, summary: Summary) -> Markup | None:
    points = speed_points(summary)
    if len(points) < (2 if summary.answer else 1):  # a search may have run only its answer
        return None
    in_tokens = _counts_tokens(summary)
    subtitle = f"{'Higher' if in_tokens else 'Lower'} is faster. The first step is left out."
    if any(point.label == Label.UNRESOLVED for point in points):
        subtitle += " A hollow mark has only some of its seeds."
    figure = gallery.figure("Speed against headroom", subtitle, _HEIGHT + 1.15)
    axes = canvas.place(figure, _LEFT, 0.25, _RIGHT, _HEIGHT)
    for label in wording.LOOKS:
        own = [point for point in points if point.label == label]
        axes.plot([p.room_mib for p in own], [p.speed for p in own], **canvas.marks(label, 8))
    rooms = [0, *(point.room_mib for point in points)]
    span = max(max(rooms) - min(rooms), 0.02 * gallery.audited.capacity_mib)
    left = min(rooms) - 0.08 * span
    axes.set_xlim(left, max(rooms) + 0.2 * span)
    axes.set_ylim(0, 1.12 * max(p.speed for p in points))  # from 0, so noise does not stand out
    axes.axvspan(left, 0, color="#f3f4f5", linewidth=0, zorder=0)
    axes.axvline(0, **canvas.LIMIT_LINE)
    axes.text(0, 1.02, "margin limit", ha="center", transform=axes.get_xaxis_transform())
    axes.grid(axis="y")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(canvas.THOUSANDS)
    axes.set_xlabel(f"headroom: MiB of {wording.memory(gallery.audited)} below the margin limit")
    axes.set_ylabel("tokens per second" if in_tokens else "seconds per step")
    _name_points(axes, points)
    canvas.label_legend(figure, (point.label for point in points))
    return gallery.finish(figure, "speed", f"Speed against headroom. {subtitle}")


def _name_points(axes: Axes, points: list[Point]) -> None:
    """Write each point's name beside it, unless that would cover an earlier name."""
    (left, right), top = axes.get_xlim(), axes.get_ylim()[1]
    width, named = canvas.WIDTH - _LEFT - _RIGHT, points[:_MOST_NAMES]
    taken: list[tuple[float, float, float]] = []  # each name's ends and height, in inches
    for point, whole in zip(named, canvas.row_names([p.name for p in named]), strict=True):
        name = canvas.plain(whole, _NAME_LENGTH)
        x, y = width * (point.room_mib - left) / (right - left), _HEIGHT * point.speed / top
        length = canvas.room_for([name]) - 0.2
        to_the_left = x + length > width + _RIGHT
        start, end = (x - length, x) if to_the_left else (x, x + length)
        if not any(start < b and a < end and abs(y - at) < _LINE_HEIGHT for a, b, at in taken):
            taken.append((start, end, y))
            offset, side = (-4, "right") if to_the_left else (4, "left")
            at = (point.room_mib, point.speed)
            axes.annotate(name, at, (offset, 5), textcoords="offset points", ha=side, size=8.5)
