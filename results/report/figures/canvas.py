"""What all figures share: their style, their title and warnings, and how they become files."""

import io
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import Any

import matplotlib.style
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter

from ....protocols.vocabulary import Label
from ...audit.audited_folder import AuditedFolder
from ..wording import LOOKS, printable

# Lengths are in inches, counted from the top left.
WIDTH, TITLE_HEIGHT, EDGE, CHARACTER = 9.6, 0.62, 0.08, 0.072
NAME_LENGTH = 50
INK, MUTED, FAINT = "#1d2329", "#5b6470", "#d9dde1"
LIMIT_LINE: dict[str, Any] = {"color": INK, "linewidth": 0.9, "linestyle": (0, (4, 3))}
CAPACITY_LINE: dict[str, Any] = {"color": "#9aa2ab", "linewidth": 2, "zorder": 1.5}
THOUSANDS = FuncFormatter(lambda value, _: f"{value:,.10g}".replace("-", "−"))
_STYLE: dict[str, Any] = {
    "font.size": 9,
    "text.color": INK,
    "text.parse_math": False,  # a `$` in a name is text
    "axes.edgecolor": MUTED,
    "axes.labelcolor": MUTED,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "grid.color": FAINT,
    "grid.linewidth": 0.5,
    "legend.frameon": False,
    "legend.handletextpad": 0.4,
    "legend.borderaxespad": 0,
    "legend.borderpad": 0,
    "path.simplify": False,  # we thin lines ourselves, keeping the peaks
    "svg.fonttype": "none",
}
SIGNATURE = b"Drawn by rlvram"  # a later report replaces only files that have it
_DECIMALS = re.compile(r"(\.\d\d)\d+")  # a path's coordinates keep only two
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))


@dataclass
class Gallery:
    """The figures of one report."""

    audited: AuditedFolder
    keep_files: bool = False
    prefix: str = ""  # of the figures' names, where a page shows several campaigns
    files: dict[str, bytes] = field(default_factory=dict)

    def figure(self, title: str, subtitle: str, height: float, width: float = WIDTH) -> Figure:
        """A new figure with its titles and warnings. `height` is the room below the title."""
        figure = Figure(figsize=(width, TITLE_HEIGHT + height))
        inches, top = figure.dpi_scale_trans, TITLE_HEIGHT + height
        common: dict[str, Any] = {"transform": inches, "va": "baseline"}
        figure.text(EDGE, top - 0.2, plain(title, 66), size=10.5, weight="bold", **common)
        figure.text(EDGE, top - 0.41, plain(subtitle, 135), color=MUTED, **common)
        flags = {"SIMULATED rehearsal": self.audited.simulated}
        flags["AUDIT FAILED"] = bool(self.audited.problems)
        if warning := ", ".join(text for text, applies in flags.items() if applies):
            look: dict[str, Any] = {"ha": "right", "weight": "bold", "color": "#5b3fa3"}
            below_top = 0.2 if width == WIDTH else 0.41  # a narrow figure's title fills its line
            figure.text(width - EDGE, top - below_top, warning, **look, **common)
        return figure

    def finish(self, figure: Figure, name: str, description: str) -> Markup:
        """The figure as an element of the page. `name` must be safe as a file's name."""
        name = self.prefix + name
        with matplotlib.rc_context({"svg.hashsalt": name}):  # ids that no other figure has
            svg = _saved(figure, format="svg", metadata=_NO_METADATA)
        if self.keep_files:
            self.files[f"{name}.svg"] = svg.replace(b"<svg", b"<!-- %s -->\n<svg" % SIGNATURE, 1)
            signed = {"Software": SIGNATURE.decode()}
            self.files[f"{name}.png"] = _saved(figure, format="png", dpi=160, metadata=signed)
        return _inline(svg.decode(), description)


@contextmanager
def house_style() -> Iterator[None]:
    """Apply our style, and shut out the user's matplotlibrc, which may ask for TeX."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(Glyph|Matplotlib currently does not support)")
        yield


def place(figure: Figure, left: float, top: float, right: float, height: float) -> Axes:
    """Axes at `top` below the title, with `left` and `right` free beside them."""
    width, whole = figure.get_figwidth(), figure.get_figheight()
    bottom = whole - TITLE_HEIGHT - top - height
    box = (left / width, bottom / whole, 1 - (left + right) / width, height / whole)
    return figure.add_axes(box)


def name_rows(axes: Axes, names: list[str]) -> None:
    """Label the rows of the axes, with row 0 at the top."""
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.set_yticks(range(len(names)), names, color=INK)
    axes.tick_params(axis="y", length=0, pad=6)
    axes.spines["left"].set_visible(False)


def room_for(names: Iterable[str]) -> float:
    return 0.3 + CHARACTER * max(map(len, names), default=0)


def plain(text: str, length: int = NAME_LENGTH) -> str:
    """One printable line. A long one is cut in the middle, as names tend to differ at the ends."""
    text, head = " ".join(printable(text).split()), length // 3
    return text if len(text) <= length else f"{text[:head]}…{text[head + 1 - length :]}"


def row_names(names: list[str]) -> list[str]:
    """Shorten long names, dropping their common prefix before what tells them apart."""
    shared = len(commonprefix(names)) if len(set(names)) > 1 else 0  # noqa: RUF071 - no paths
    cut = min(shared, max(map(len, names)) - NAME_LENGTH + 1)
    return [plain(f"…{name[cut:]}" if cut > 1 else name) for name in names]


def marks(label: str, size: float = 7) -> dict[str, Any]:
    """Arguments for `plot` that draw points in a label's shape."""
    look = LOOKS[label]
    return {
        "linestyle": "none",
        "marker": look.marker,
        "markersize": size * (0.75 if label == Label.UNRESOLVED else 1),
        "color": look.colour,
        "markerfacecolor": "white" if label == Label.UNRESOLVED else look.colour,
        "markeredgewidth": 1 if label == Label.UNRESOLVED else 0,
        "clip_on": False,
    }


def label_legend(figure: Figure, labels: Iterable[str]) -> None:
    present = set(labels)
    keys = [Line2D([], [], label=LOOKS[n].words, **marks(n)) for n in LOOKS if n in present]
    corner = (EDGE / WIDTH, EDGE / figure.get_figheight())
    figure.legend(handles=keys, loc=corner, ncols=len(keys), handlelength=1)


def _saved(figure: Figure, **options: Any) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, **options)
    return buffer.getvalue()


def _inline(svg: str, description: str) -> Markup:
    """Make an SVG file an element of the page. Users' `<` are escaped, so only tags match."""
    box, body = re.split(r'<svg [^>]*viewBox="([^"]*)"[^>]*>', svg, maxsplit=1)[1:]
    body = re.sub(r'<g id="[^"]*"', "<g", body)  # each figure numbers its groups from 1
    body = re.sub(r"<path [^>]*>", lambda t: _DECIMALS.sub(r"\1", t[0]).replace(" \n", ""), body)
    opening = Markup('<svg viewBox="{}" role="img" aria-label="{}">')
    return opening.format(box, printable(description)) + Markup(re.sub(r">\s+<", "><", body))
