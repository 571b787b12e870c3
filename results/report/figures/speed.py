"""The figure of each configuration's speed against the memory that it leaves free."""

from dataclasses import dataclass

from markupsafe import Markup
from matplotlib.axes import Axes

from ....protocols.vocabulary import Label
from ...audit.summary import Summary
from .. import wording
from . import canvas
from .canvas import Gallery

_MOST_NAMES, _NAME_LENGTH = 24, 32
_LEFT, _RIGHT, _HEIGHT, _LINE_HEIGHT = 0.9, 0.3, 2.8, 0.17


@dataclass(frozen=True)
class Point:
    """A configuration's speed and headroom, both over the seeds that completed."""

    name: str
    label: str
    room_mib: float
    speed: float


def _counts_tokens(summary: Summary) -> bool:
    return any(row.tokens_per_second for row in summary.configurations)


def speed_points(summary: Summary) -> list[Point]:
    """The points to draw, those that fit and the fastest first. Memory failures have none."""
    in_tokens, limit_mib = _counts_tokens(summary), summary.plan.protocol.memory_margin_limit_mib
    failed = {slot.configuration_id for slot in summary.slots if slot.state == Label.MEMORY_FAILURE}
    points = []
    for row in summary.configurations:
        speed = row.tokens_per_second if in_tokens else row.step_seconds
        peak_mib = row.partial_peak_mib if row.peak_mib is None else row.peak_mib
        if speed and peak_mib is not None and row.configuration_id not in failed:
            points.append(Point(row.configuration_id, row.label, limit_mib - peak_mib, speed))
    sign = -1 if in_tokens else 1
    return sorted(points, key=lambda each: (each.label != Label.WITHIN_MARGIN, sign * each.speed))


def draw_speed(gallery: Gallery, summary: Summary) -> Markup | None:
    if not (points := speed_points(summary)):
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
    _scale(axes, points, gallery.audited.capacity_mib)
    axes.set_xlabel(f"headroom: MiB of {wording.memory(gallery.audited)} below the margin limit")
    axes.set_ylabel("tokens per second" if in_tokens else "seconds per step")
    _name_points(axes, points)
    canvas.label_legend(figure, (point.label for point in points))
    return gallery.finish(figure, "speed", f"Speed against headroom. {subtitle}")


def _scale(axes: Axes, points: list[Point], capacity_mib: float) -> None:
    """Set the axes. Speed starts at zero, so that noise does not look like a difference."""
    rooms = [0, *(point.room_mib for point in points)]
    span = max(max(rooms) - min(rooms), 0.02 * capacity_mib)
    left = min(rooms) - 0.08 * span
    axes.set_xlim(left, max(rooms) + 0.2 * span)
    axes.set_ylim(0, 1.12 * max(point.speed for point in points))
    axes.axvspan(left, 0, color="#f3f4f5", linewidth=0, zorder=0)
    axes.axvline(0, **canvas.LIMIT_LINE)
    axes.text(0, 1.02, "margin limit", ha="center", transform=axes.get_xaxis_transform())
    axes.grid(axis="y")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(canvas.THOUSANDS)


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
