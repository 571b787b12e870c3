"""The feasibility map: every configuration's label, laid out by the settings that vary."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from markupsafe import Markup
from matplotlib.collections import PolyCollection

from ....protocols.configuration import REQUIRED_SETTINGS, Row
from ....protocols.vocabulary import Label
from ...audit.slots import LabelledConfiguration
from .. import wording
from . import canvas
from .canvas import Gallery

MAX_COLUMNS, MAX_ROWS, _FOLDED_ROWS = 40, 100, 60
_WORDED_CELL, _TALL_ROWS = 0.85, 20  # narrower cells, or more rows, get marks alone
# Settings that people choose, before those that tend to follow from them.
_FIRST = ("model_id", "workload_id", "gpu_count", "actor_micro_batch")

Key = tuple[str, ...]


@dataclass(frozen=True)
class Layout:
    """Which settings run down and across the map, and where each configuration stands."""

    row_settings: list[str]
    column_settings: list[str]
    rows: list[Key]
    columns: list[Key]
    cells: dict[str, tuple[int, int]]  # configuration_id to row and column


def lay_out(configurations: Mapping[str, Row]) -> Layout:
    """Give each configuration a cell of its own, by the settings that vary."""
    rows = [row.settings() | {"configuration_id": name} for name, row in configurations.items()]
    others = sorted({name for row in rows for name in row} - {"configuration_id"})
    varied: list[str] = []
    for name in dict.fromkeys([*_FIRST, *REQUIRED_SETTINGS, *others, "configuration_id"]):
        if len(_keys(rows, [*varied, name])) > len(_keys(rows, varied)):
            varied.append(name)
    across: list[str] = []
    numeric = [name for name in varied if not any(isinstance(r.get(name), str) for r in rows)]
    for name in sorted(numeric, key=lambda name: -len(_keys(rows, [name]))):
        tall = len(_keys(rows, [n for n in varied if n not in across])) > _TALL_ROWS
        if (tall or not across) and len(_keys(rows, [*across, name])) <= MAX_COLUMNS:
            across.append(name)
    down = [name for name in varied if name not in across]
    ys, xs = ({key: n for n, key in enumerate(_keys(rows, names))} for names in (down, across))
    cells = {r["configuration_id"]: (ys[_key(r, down)], xs[_key(r, across)]) for r in rows}
    per_line = min(MAX_COLUMNS // len(xs), len(ys) // _TALL_ROWS)
    if len(ys) <= _FOLDED_ROWS or per_line < 2:
        return Layout(down, across, list(ys), list(xs), cells)
    # Fold a tall, narrow map like text, with several of its rows on each line.
    names = [" · ".join(key) for key in ys]
    lines = (names[start : start + per_line] for start in range(0, len(names), per_line))
    return Layout(
        down,
        ["place in the line", *across],
        [(f"{line[0]} to {line[-1]}",) for line in lines],
        [(str(place + 1), *key) for place in range(per_line) for key in xs],
        {n: (y // per_line, y % per_line * len(xs) + x) for n, (y, x) in cells.items()},
    )


def draw_feasibility(
    gallery: Gallery, layout: Layout, configurations: list[LabelledConfiguration]
) -> Markup:
    names = canvas.row_names([" · ".join(key) for key in layout.rows[:MAX_ROWS]])
    shown = [row for row in configurations if layout.cells[row.configuration_id][0] < MAX_ROWS]
    headings = [canvas.plain(" · ".join(key), 20) for key in layout.columns]
    corner = [canvas.plain(name, 30) for name in layout.row_settings]
    corner = [f"{name} ·" for name in corner[:-1]] + corner[-1:]
    left = canvas.room_for([*names, *corner])
    width = min(canvas.WIDTH - left - canvas.EDGE, 1.7 * len(headings))
    has_words = width / len(headings) >= _WORDED_CELL and len(names) <= _TALL_ROWS
    upright = canvas.room_for(headings) - 0.25 > width / len(headings)
    top = 0.3 + (canvas.room_for(headings) if upright else 0.2)
    top = max(top, 0.15 + 0.16 * len(corner))
    height = len(names) * (0.56 if has_words else 0.2)
    subtitle = "Room to the margin limit, in MiB." if has_words else "One mark a configuration."
    if len(layout.cells) < len(layout.rows) * len(layout.columns):
        subtitle += " A blank was not planned."
    if len(layout.rows) > MAX_ROWS:
        subtitle += f" The first {MAX_ROWS} of {len(layout.rows):,} rows."
    figure = gallery.figure("What fits, by setting", subtitle, top + height + 0.45)
    axes = canvas.place(figure, left, top, canvas.WIDTH - left - width, height)
    canvas.name_rows(axes, names)
    axes.set_xlim(-0.5, len(headings) - 0.5)
    rotation = 90 if upright else 0
    axes.set_xticks(range(len(headings)), headings, color=canvas.INK, rotation=rotation)
    axes.tick_params(axis="x", length=0, labeltop=True, labelbottom=False)
    axes.spines["bottom"].set_visible(False)
    axes.xaxis.set_label_position("top")
    axes.set_xlabel(canvas.plain(" · ".join(layout.column_settings), 90), labelpad=6)
    beside: dict[str, Any] = {"xycoords": "axes fraction", "textcoords": "offset points"}
    axes.annotate("\n".join(corner), (0, 1), (-6, 4), ha="right", color=canvas.MUTED, **beside)
    for label in Label:
        cells = [layout.cells[row.configuration_id] for row in shown if row.label == label]
        corners = ((-0.5, -0.5), (0.5, -0.5), (0.5, 0.5), (-0.5, 0.5))
        tiles = [[(x + dx, y + dy) for dx, dy in corners] for y, x in cells]
        tint = wording.LOOKS[label].tint
        axes.add_collection(PolyCollection(tiles, facecolor=tint, edgecolor="white", lw=2))
        lifted = [y - 0.17 if has_words else y for y, _ in cells]
        axes.plot([x for _, x in cells], lifted, **canvas.marks(label, 9 if has_words else 6))
    for row in shown if has_words else []:
        y, x = layout.cells[row.configuration_id]
        look = wording.LOOKS[row.label]
        text = look.words if row.room_mib is None else wording.room(row.room_mib)
        if width / len(headings) < 1.35:
            text = text.replace(" MiB", "").replace(" to ", " ").removeprefix("memory ")
        axes.text(x, y + 0.22, text, ha="center", va="center", size=8.5)
    canvas.label_legend(figure, (row.label for row in shown))
    return gallery.finish(figure, "feasibility", f"Feasibility map. {subtitle}")


def _key(row: Mapping[str, Any], names: list[str]) -> Key:
    return tuple(wording.UNKNOWN if row.get(name) is None else str(row[name]) for name in names)


def _keys(rows: Iterable[Mapping[str, Any]], names: list[str]) -> list[Key]:
    """The distinct values of these settings: numbers by size, and text after them."""
    keys = {_key(row, names): row for row in rows}
    return sorted(keys, key=lambda key: [_rank(keys[key].get(name)) for name in names])


def _rank(value: object) -> tuple[bool, float, str]:
    return (False, value, "") if isinstance(value, int | float) else (True, 0, str(value))
