"""Print a campaign's labels, slots and costs."""

import sys
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING

from .output import figure, print_json, print_problems, print_table, print_warnings, say

if TYPE_CHECKING:
    from ..results.audit.audited_folder import AuditedFolder
    from ..results.audit.slots import Slot
    from ..results.audit.summary import Summary

REHEARSAL = "REHEARSAL on simulated GPUs: nothing here is a measurement."
MAX_ROWS = 200
MAX_CAUSES = 10


def print_heading(summary: "Summary") -> None:
    protocol = summary.plan.protocol
    device = "host memory" if protocol.device == "host" else "GPU memory"
    say(
        f"{summary.plan.name}: {device}, margin limit {protocol.memory_margin_limit_mib:,} of "
        f"{protocol.device_capacity_mib:,} MiB",
        style="bold",
    )
    say(str(summary.campaign.folder))
    if summary.rehearsal:
        say(REHEARSAL, style="yellow")
    if summary.stopped and summary.stops:
        say(f"Stopped by {summary.stops[-1]['by']}: {summary.stops[-1]['reason']}", style="red")


def print_labels(summary: "Summary") -> None:
    say()
    print_table(
        ("configuration", "label", "peak MiB", "room", "seeds"),
        (
            (
                row.configuration_id,
                row.label,
                _peak(row.peak_mib, row.partial_peak_mib),
                figure(row.room_mib),
                f"{row.eligible_seeds}/{row.seeds}",
            )
            for row in summary.configurations[:MAX_ROWS]
        ),
        right=("peak MiB", "room", "seeds"),
    )
    _say_hidden(len(summary.configurations))


def print_audit(summary: "Summary") -> None:
    print_heading(summary)
    _print_slots(summary.slots)
    print_causes(summary.slots)
    print_labels(summary)
    _print_predictions(summary)
    print_costs(summary)
    remarks = Counter(note for slot in summary.slots for note in slot.notes)
    print_warnings(f"{count} × {note}" for note, count in remarks.most_common(MAX_CAUSES))
    print_warnings(summary.notes)
    print_problems(summary.problems)
    say()
    if summary.ok:
        marked = " (rehearsal, simulated)" if summary.rehearsal else ""
        say(f"Audit passed{marked}: every record matches its evidence.", style="green")
    else:
        say(f"Audit FAILED: {len(summary.problems)} problems.", style="red")


def print_causes(slots: list["Slot"]) -> None:
    causes = Counter((slot.reason, slot.detail[:300]) for slot in slots if slot.detail)
    advice = {(s.reason, s.detail[:300]): s.diagnosis["advice"] for s in slots if s.diagnosis}
    for (reason, detail), count in causes.most_common(MAX_CAUSES):
        say(f"\n{count} × {reason}: {detail}")
        if advice.get((reason, detail)):
            say(f"  {advice[reason, detail]}", wrap=True)


def print_costs(summary: "Summary") -> None:
    costs, parts = summary.costs, []
    for name in ("task", "invocation", "allocation"):
        key = f"{name}_gpu_seconds"
        known = getattr(costs, key) is not None
        parts.append(f"{name} {'' if known else 'at least '}{costs.at_least[key]:,.0f}")
    unit = "Seconds" if summary.plan.protocol.device == "host" else "GPU-seconds"
    say(f"\n{unit}: {', '.join(parts)}.")
    if any(allocation.job_id for allocation in summary.allocations):
        wait = costs.queue_wait_seconds
        say(
            "Queue wait: "
            + ("unknown without sacct." if wait is None else f"{wait:,.0f} s in all.")
        )


def _print_slots(slots: list["Slot"]) -> None:
    ordered = sorted(slots, key=lambda slot: (slot.configuration_id, slot.seed))
    say()
    print_table(
        ("configuration", "seed", "state", "peak MiB"),
        (
            (
                slot.configuration_id,
                str(slot.seed),
                slot.state + (f": {slot.reason}" if slot.state == "unresolved" else ""),
                _peak(slot.peak_mib, slot.partial_peak_mib),
            )
            for slot in ordered[:MAX_ROWS]
        ),
        right=("seed", "peak MiB"),
    )
    _say_hidden(len(slots))
    if any(slot.partial_peak_mib is not None for slot in slots):
        say("A peak in brackets is partial evidence, not a completed peak.")


def _print_predictions(summary: "Summary") -> None:
    if not summary.predictions:
        return
    columns = ("useful", "failing", "above margin", "unscored", "error MiB")
    say("\nApprovals of the sealed predictions:")
    print_table(
        ("method", *columns),
        (
            (
                method,
                str(score.useful_approvals),
                str(score.failing_approvals),
                str(score.above_margin_approvals),
                str(score.unscored_approvals),
                figure(score.peak_mae_mib),
            )
            for method, score in summary.predictions.items()
        ),
        right=columns,
    )
    for method, score in summary.predictions.items():
        if count := len(score.retrospective):
            say(f"{method}: {count} retrospective, for settings already in its calibration data.")


def _peak(completed: float | None, partial: float | None) -> str:
    return figure(completed) if partial is None else f"({figure(partial)})"


def _say_hidden(rows: int) -> None:
    if rows > MAX_ROWS:
        say(f"... and {rows - MAX_ROWS:,} more; --json and `rlvram export` list them all.")


def finish(audited: "AuditedFolder", written: Mapping[str, object], as_json: bool) -> None:
    """Say what limits the worth of what was written, and exit."""
    print_problems(audited.problems)
    if as_json:
        print_json({**audited.as_json(), **written})
    else:
        if audited.simulated:
            say(REHEARSAL, style="yellow")
        if audited.problems:
            say("Audit FAILED: what was written says so.", style="red")
    sys.exit(1 if audited.problems else 0)
