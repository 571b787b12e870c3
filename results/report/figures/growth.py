"""What the report shows of growth: each run's peaks by step, and the outlook of a `measure`."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from markupsafe import Markup
from matplotlib.ticker import MaxNLocator

from ....monitors.trace.read import Floats
from ....protocols.vocabulary import Reason
from ...audit.audited_folder import AuditedFolder
from ...audit.slots import Slot
from ...run.growth import Growth, StageGrowth, run_growth
from ...run.trend import LEAST_STEPS
from .. import wording
from ..provenance import utc
from ..wording import number, rate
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


def measure_content(audited: AuditedFolder) -> dict[str, Any]:
    if (evidence := audited.evidence(audited.slots[0])) is None:
        return {}
    growth = run_growth(evidence)
    peaks_mib = growth.step_peaks_mib
    steps = [
        (step, mib, mib - peaks_mib[step - 1] if step - 1 in peaks_mib else None)
        for step, mib in sorted(peaks_mib.items(), reverse=True)
    ]
    is_running = evidence.ended["ended_by"] == Reason.RUNNING
    return {"outlook": outlook(growth, is_running) if steps else None, "latest_steps": steps}


def outlook(growth: Growth, is_running: bool) -> str:
    limit, growing = growth.limit, growth.growing_stages()
    # The forecast may come from whole steps, where no stage has samples enough.
    stage = limit.stage if limit else next(iter(growing), None)
    peak = f"The peak of {stage}" if stage else "The peak"
    others = [name for name in growing if name != stage]
    also = f" Memory also grows in {', '.join(others)}." if others else ""
    followed = growth.stages[stage] if stage else growth
    slope = followed.mib_per_step
    if limit and limit.passed:
        return f"{peak} passed the margin limit in step {number(limit.step)}.{also}"
    if slope is None:
        return f"A trend needs {LEAST_STEPS + 1} steps with samples, so none is given."
    if slope <= 0:
        return "The peak shows no growth from step to step."
    peak = followed.with_gpu(peak)
    if limit is None:
        return f"{peak} grows by {rate(slope)} MiB a step, and is levelling off.{also}"
    when = f"in step {number(limit.step)}"
    if limit.seconds is not None:
        when += f", {_span(limit.seconds)} after the start"
        # A far date says nothing, and may lie beyond the calendar.
        when += f" ({utc(limit.at)})" if is_running and limit.at and limit.seconds < 3e7 else ""
    return (
        f"{peak} grows by {rate(slope)} MiB a step. "
        f"If that lasts, it would pass the margin limit {when}.{also}"
    )


def _span(seconds: float) -> str:
    for unit, unit_seconds in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{rate(seconds / unit_seconds)} {unit}"
    return f"{rate(seconds)} seconds"
