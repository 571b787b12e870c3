"""What the report says of a `measure`: each step's growth, and when the margin would be reached."""

from typing import Any

from ...protocols.vocabulary import Reason
from ..audit.audited_folder import AuditedFolder
from ..run.growth import Growth, run_growth
from ..run.trend import LEAST_STEPS
from .provenance import utc
from .wording import number, rate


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
