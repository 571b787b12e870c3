"""Figures of one thing against another: the runs of a pair, and predictions against outcomes."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

from markupsafe import Markup

from ...audit.comparisons import PairedDifference
from ...audit.summary import Summary
from .. import wording
from . import canvas
from .canvas import Gallery

MAX_PAIRS, MAX_METHODS = 24, 6
_PANELS_ACROSS = 3


@dataclass(frozen=True)
class Pairing:
    """Two configurations, and the differences between their runs, seed by seed."""

    smaller: str
    larger: str
    seeds: list[PairedDifference]

    @property
    def peak_mib(self) -> float:
        return fmean(pair.peak_difference_mib for pair in self.seeds)

    @property
    def seconds(self) -> float:
        return fmean(pair.time_difference_seconds for pair in self.seeds)


def pairings(differences: list[PairedDifference]) -> list[Pairing]:
    """Group the differences by configuration. Those whose peaks differ most come first."""
    groups = defaultdict(list)
    for pair in differences:
        groups[pair.smaller, pair.larger].append(pair)
    found = (Pairing(*names, seeds) for names, seeds in sorted(groups.items()))
    return sorted(found, key=lambda pairing: -abs(pairing.peak_mib))


def draw_pairs(gallery: Gallery, pairs: list[Pairing]) -> Markup:
    shown = pairs[:MAX_PAIRS]
    title, subtitle = "The larger run of a pair minus the smaller", "One dot a seed."
    if len(shown) < len(pairs):
        subtitle += f" The {len(shown)} of {len(pairs):,} whose peaks differ most."
    names = [[canvas.plain(p.larger), f"− {canvas.plain(p.smaller)}"] for p in shown]
    left, height = canvas.room_for(line for name in names for line in name), 0.4 * len(shown)
    width = (canvas.WIDTH - left - 0.8) / 2
    figure = gallery.figure(title, subtitle, height + 0.6)
    peaks = canvas.place(figure, left, 0.05, width + 0.8, height)
    times = canvas.place(figure, left + width + 0.5, 0.05, 0.3, height)
    canvas.name_rows(peaks, ["\n".join(name) for name in names])
    canvas.name_rows(times, [""] * len(names))
    for axes, field, label in (
        (peaks, "peak_difference_mib", "difference in peak, MiB"),
        (times, "time_difference_seconds", "difference in time, seconds"),
    ):
        points = [(getattr(pair, field), y) for y, p in enumerate(shown) for pair in p.seeds]
        axes.axvline(0, color=canvas.INK, linewidth=0.8)
        axes.plot(*zip(*points, strict=True), "o", color="#2a62a8", alpha=0.65, markersize=5)
        axes.margins(x=0.1)
        axes.locator_params(axis="x", nbins=4)
        axes.xaxis.set_major_formatter(canvas.THOUSANDS)
        axes.grid(axis="y", linestyle=":", linewidth=0.7)
        axes.set_xlabel(label)
    return gallery.finish(figure, "pairs", f"{title}. {subtitle}")


def draw_predictions(gallery: Gallery, summary: Summary) -> Markup | None:
    """Plot predicted against observed peaks. None if no configuration has both."""
    points = defaultdict(list)  # by method: the label, the observed peak and the predicted one
    for method, by_id in list(summary.campaign.predictions.items())[:MAX_METHODS]:
        for row in summary.configurations:
            predicted = by_id.get(row.configuration_id)
            if predicted and predicted.peak_mib is not None and row.peak_mib is not None:
                points[method].append((row.label, row.peak_mib, predicted.peak_mib))
    if not points:
        return None
    title = "Predicted peak against observed peak"
    subtitle = "Below the diagonal, a method underestimated. Dashes: the margin limit."
    rows = -(-len(points) // _PANELS_ACROSS)
    figure = gallery.figure(title, subtitle, 3.1 * rows + 0.3)
    limit = gallery.audited.limit_mib
    values = [limit, *(mib for own in points.values() for _, *pair in own for mib in pair)]
    pad = max(0.06 * (max(values) - min(values)), 0.005 * limit)
    ends = (min(values) - pad, max(values) + pad)
    for n, (method, own) in enumerate(points.items()):
        left = 0.85 + 3.15 * (n % _PANELS_ACROSS)
        top = 0.3 + 3.1 * (n // _PANELS_ACROSS)
        axes = canvas.place(figure, left, top, canvas.WIDTH - left - 2.25, 2.25)
        axes.plot(ends, ends, color=canvas.FAINT, linewidth=1.2)
        axes.axvline(limit, **canvas.LIMIT_LINE)
        axes.axhline(limit, **canvas.LIMIT_LINE)
        for label in wording.LOOKS:
            x, y = ([point[i] for point in own if point[0] == label] for i in (1, 2))
            axes.plot(x, y, **canvas.marks(label, 7 if len(own) < 50 else 4))
        axes.set(xlim=ends, ylim=ends, xlabel="observed, MiB", ylabel="predicted, MiB")
        axes.set_title(canvas.plain(method, 30), size=9, loc="left", weight="bold")
        axes.locator_params(nbins=4)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(canvas.THOUSANDS)
    canvas.label_legend(figure, (point[0] for own in points.values() for point in own))
    return gallery.finish(figure, "predictions", f"{title}. {subtitle}")
