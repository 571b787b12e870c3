"""The figure of how each run's peak changes from step to step."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from markupsafe import Markup
from matplotlib.ticker import MaxNLocator

from ....monitors.trace.read import Floats
from ...audit.audited_folder import AuditedFolder
from ...audit.slots import Slot
from ...run.growth import Growth, StageGrowth, run_growth
from .. import wording
from . import canvas
from .canvas import Gallery
from .downsample import downsample

MAX_LINES = 6
_COLOURS = ("#1d2329", "#2a62a8", "#a8552a", "#12695f", "#7a4fa8", "#5b6470")
_MARKERS = "osv<>P"


@dataclass(frozen=True)
class GrowthLine:
    """One run's peak in each step, and the step from which its growth counts."""

    slot: Slot
    steps: Floats
    peaks_mib: Floats  # of the fullest device in each of those steps
    baseline_step: int
    baseline_mib: float
    growing_stages: dict[str, StageGrowth]  # each with the name and peaks of the GPU that grows

    @property
    def change_mib(self) -> float:
        return float(self.peaks_mib[-1]) - self.baseline_mib

    @property
    def change_per_step_mib(self) -> float:
        return self.change_mib / float(self.steps[-1] - self.baseline_step)


def measure_growth(audited: AuditedFolder) -> list[GrowthLine]:
    """The growth of each run with samples from two steps or more, the largest first."""
    found = []
    for slot in audited.slots:
        if slot.steps_done < 2 or not (evidence := audited.evidence(slot)):
            continue
        growth = run_growth(evidence)
        known = list(growth.step_peaks_mib.items())
        if len(known) >= 2:
            baseline = known[1 if len(known) > 2 else 0]  # the first step holds the start-up
            line = _line(growth.step_peaks_mib)
            found.append(GrowthLine(slot, *line, *baseline, _growing(growth)))
    return sorted(found, key=lambda growth: (-growth.change_mib, audited.run_name(growth.slot)))


def _growing(growth: Growth) -> dict[str, StageGrowth]:
    """The growing stages, each with the peaks that its rate was fitted to."""
    growing = growth.growing_stages() or ({"whole steps": growth} if growth.gpu else {})
    return {
        each.with_gpu(name): replace(each, step_peaks_mib=(each.gpu or each).step_peaks_mib)
        for name, each in growing.items()
    }


def _line(peaks_mib: dict[int, float]) -> tuple[Floats, Floats]:
    return downsample(*np.array(list(peaks_mib.items()), dtype=float).T)


def draw_growth(gallery: Gallery, runs: list[GrowthLine]) -> Markup:
    audited, shown = gallery.audited, runs[:MAX_LINES]
    title = f"Peak {wording.memory(audited)} in each step"
    subtitle = "The first step includes the start-up."
    if len(shown) < len(runs):
        subtitle = f"The {len(shown)} of {len(runs):,} runs that grew most. {subtitle}"
    figure = gallery.figure(title, subtitle, 2.9)
    axes = canvas.place(figure, 0.9, 0.1, 3.4, 2.3)
    lines = []
    for growth in shown:
        partial = " (partial)" if growth.slot.peak_mib is None else ""
        name = canvas.plain(audited.run_name(growth.slot), 40 - len(partial))
        lines.append((f"{name}{partial}", growth.steps, growth.peaks_mib))
    if len(runs) == 1:
        stages = runs[0].growing_stages.items()
        lines += [(canvas.plain(name, 40), *_line(each.step_peaks_mib)) for name, each in stages]
    for (label, steps, peaks_mib), colour, marker in zip(lines, _COLOURS, _MARKERS, strict=False):
        every = max(1, len(steps) // 12)
        style: dict[str, Any] = {"color": colour, "marker": marker, "markevery": every}
        # The space keeps a name that starts with `_` in the legend.
        axes.plot(steps, peaks_mib, lw=1.1, markersize=4, label=f" {label}", **style)
    low, high = axes.get_ylim()
    pad = max(0, 0.01 * high - (high - low) / 2)  # so that noise does not look like a trend
    axes.set_ylim(max(0, low - pad), high + pad)
    if low - pad < audited.limit_mib < high + pad:
        axes.axhline(audited.limit_mib, label=" margin limit", **canvas.LIMIT_LINE)
    axes.legend(loc="upper left", bbox_to_anchor=(1.02, 1))
    axes.set(xlabel="step", ylabel="MiB")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(canvas.THOUSANDS)
    axes.grid(axis="y")
    return gallery.finish(figure, "growth", f"{title}. {subtitle}")
