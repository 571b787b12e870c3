"""Draw each stage's memory and time against its size. The figures are narrow enough for a phone."""

import textwrap
from collections.abc import Sequence

from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ....protocols.probing.stages import ROLLOUT
from ....protocols.vocabulary import Label
from .. import wording
from ..search.curves import ADVISED, OWN, Curve, Size
from ..search.names import capitalized, listed, stage_name
from . import canvas
from .canvas import Gallery

_WIDTH, _LEFT, _RIGHT, _PLOT_HEIGHT, _GAP, _LINE_HEIGHT = 4.6, 0.85, 0.15, 1.3, 0.2, 0.16
_MOST_TICKS, _KEY_CHARACTERS = 8, 62
_ROLE_TINTS = {OWN: "#e4e7ea", ADVISED: "#cfe2f7"}
_TIME_COLOUR = "#2a62a8"


def draw_sizes(gallery: Gallery, curves: Sequence[Curve]) -> list[Markup]:
    """Generation comes last, so that a stage's micro batches and budgets stand side by side."""
    ordered = sorted(curves, key=lambda curve: curve.stage in (ROLLOUT, ""))
    return [_draw(gallery, curve, curves, number) for number, curve in enumerate(ordered, 1)]


def _draw(gallery: Gallery, curve: Curve, curves: Sequence[Curve], number: int) -> Markup:
    sizes, limit_mib = curve.sizes, gallery.audited.limit_mib
    is_named = sizes[0].value is None
    key = _key_lines(curve)
    plots = 2 if any(size.seconds for size in sizes) else 1
    bottom = 0.15 + plots * (_PLOT_HEIGHT + _GAP) + 0.35
    title = capitalized(stage_name(curve.stage) or "the whole run") + f", by {curve.unit}"
    subtitle = "From probes." if curve.from_probes else "From whole runs."
    height = bottom + _LINE_HEIGHT * len(key) + 0.45
    figure = gallery.figure(canvas.plain(title, 46), subtitle, height, _WIDTH)
    panels = [
        canvas.place(figure, _LEFT, 0.15 + n * (_PLOT_HEIGHT + _GAP), _RIGHT, _PLOT_HEIGHT)
        for n in range(plots)
    ]
    _draw_memory(panels[0], sizes, limit_mib, joined=not is_named)
    at_worst = curve.from_probes and curve.stage != ROLLOUT
    panels[0].set_ylabel("worst case, MiB" if at_worst else "peak, MiB")
    if plots > 1:
        # A stage's micro batches and token budgets share a scale, so that they can be compared.
        alike = (size for each in curves if each.stage == curve.stage for size in each.sizes)
        _draw_time(panels[1], sizes, max(s.seconds or 0 for s in alike), joined=not is_named)
        is_one_generation = curve.from_probes and curve.stage == ROLLOUT
        panels[1].set_ylabel("seconds" if is_one_generation else "seconds a step")
    for axes in panels:
        _lay_out(axes, sizes, is_lowest=axes is panels[-1])
    panels[-1].set_xlabel(canvas.plain(curve.unit))
    for n, line in enumerate(key):
        y = figure.get_figheight() - canvas.TITLE_HEIGHT - bottom - _LINE_HEIGHT * (n + 0.7)
        figure.text(canvas.EDGE, y, line, size=8.5, transform=figure.dpi_scale_trans)
    _legend(figure, sizes, limit_mib)
    told = "; ".join(map(_in_words, sizes[:40]))
    return gallery.finish(figure, f"sizes-{number}", f"{curve.title}. {told}.")


def _label(size: Size, limit_mib: float) -> str | None:
    if size.is_out_of_memory:
        return Label.MEMORY_FAILURE
    if size.peak_mib is None:
        return None
    return Label.WITHIN_MARGIN if size.peak_mib <= limit_mib else Label.ABOVE_MARGIN


def _draw_memory(axes: Axes, sizes: list[Size], limit_mib: float, joined: bool) -> None:
    peaks = {x: size.peak_mib for x, size in enumerate(sizes) if size.peak_mib is not None}
    top = 1.16 * max([limit_mib, *peaks.values()])
    if joined:
        for unlike in sorted(
            {size.unlike for size in sizes}
        ):  # a line joins only what can be compared
            alike = {x: peak for x, peak in peaks.items() if sizes[x].unlike == unlike}
            axes.plot(list(alike), list(alike.values()), color=canvas.MUTED, linewidth=0.8)
    for x, size in enumerate(sizes):
        if label := _label(size, limit_mib):  # what ran out of memory has no peak: it is on top
            axes.plot([x], [peaks.get(x, 0.97 * top)], **canvas.marks(label, 7))
    axes.axhline(limit_mib, **canvas.LIMIT_LINE)
    axes.set_ylim(0, top)


def _draw_time(axes: Axes, sizes: list[Size], slowest: float, joined: bool) -> None:
    times = {x: size.seconds for x, size in enumerate(sizes) if size.seconds}
    style = "s-" if joined else "s"
    axes.plot(list(times), list(times.values()), style, c=_TIME_COLOUR, lw=0.8, markersize=4.5)
    axes.set_ylim(0, 1.12 * slowest)  # from 0, so noise does not stand out


def _lay_out(axes: Axes, sizes: list[Size], is_lowest: bool) -> None:
    """Give each size an equal share of the axis, since sizes mostly double, and shade the roles."""
    axes.set_xlim(-0.5, len(sizes) - 0.5)
    shown = range(0, len(sizes), -(-len(sizes) // _MOST_TICKS))
    names = [str(x + 1) if sizes[x].value is None else sizes[x].name for x in shown]
    axes.set_xticks(shown, names if is_lowest else [""] * len(shown), size=8)
    axes.locator_params(axis="y", nbins=4)
    axes.yaxis.set_major_formatter(canvas.THOUSANDS)
    axes.yaxis.set_label_coords(-0.19, 0.5)
    axes.grid(axis="y")
    half = min(0.4, 0.05 * len(sizes))
    for x, size in enumerate(sizes):
        if size.role:
            tint = _ROLE_TINTS[ADVISED if ADVISED in size.role else OWN]
            axes.axvspan(x - half, x + half, color=tint, linewidth=0, zorder=0)
            if axes is axes.figure.axes[0]:
                _name_role(axes, x, size.role, sizes)


def _name_role(axes: Axes, x: int, role: str, sizes: list[Size]) -> None:
    """Write the role over its band. Two that lie close together lean away from each other."""
    other = next((n for n, size in enumerate(sizes) if size.role and n != x), None)
    side = "center"
    if other is not None and abs(other - x) < 0.14 * len(sizes):
        side = "right" if x < other else "left"
    elif x > 0.85 * len(sizes) - 0.5:
        side = "right"
    axes.text(x, 1.04, role, ha=side, size=8.5, weight="bold", transform=axes.get_xaxis_transform())


def _key_lines(curve: Curve) -> list[str]:
    """Say which settings each number on the axis stands for, and which differ from the advice."""
    named, unlike = [], dict[str, list[str]]()
    for n, size in enumerate(curve.sizes, 1):
        if size.value is None:
            named.append(f"{n}: {canvas.plain(size.name, 180)}")
        for way in size.unlike:
            unlike.setdefault(way, []).append(str(n) if size.value is None else size.name)
    for way, names in unlike.items():
        named.append(
            f"Measured with {way}" + ("." if way in curve.unlike else f": {listed(names)}.")
        )
    wrapper = textwrap.TextWrapper(_KEY_CHARACTERS, subsequent_indent="    ")
    return [line for name in named for line in wrapper.wrap(name)]


def _legend(figure: Figure, sizes: list[Size], limit_mib: float) -> None:
    present = {_label(size, limit_mib) for size in sizes}
    words = {name: look.words for name, look in wording.LOOKS.items() if name in present}
    if Label.MEMORY_FAILURE in words:
        words[Label.MEMORY_FAILURE] = "out of memory"
    keys = [Line2D([], [], label=text, **canvas.marks(name)) for name, text in words.items()]
    limit = f"margin limit {wording.number(limit_mib)}"
    keys.insert(0, Line2D([], [], label=limit, **canvas.LIMIT_LINE))
    corner = (canvas.EDGE / _WIDTH, canvas.EDGE / figure.get_figheight())
    figure.legend(handles=keys, loc=corner, ncols=2, handlelength=1.6, fontsize=8.5)


def _in_words(size: Size) -> str:
    """One size, for a reader who cannot see the figure."""
    parts = ["out of memory"] if size.is_out_of_memory else []
    if size.peak_mib is not None:
        parts.append(f"{wording.number(size.peak_mib)} MiB")
    if size.seconds:
        parts.append(f"{wording.rate(size.seconds)} s")
    return (
        f"{size.name}{f' ({size.role})' if size.role else ''}: {', '.join(parts) or 'not measured'}"
    )
