"""Print a campaign's labels, slots and costs, and a search's answer."""

from collections import Counter
from typing import TYPE_CHECKING

from ..protocols.notes import ReplayNote
from ..protocols.vocabulary import Label, Reason
from .output import (
    figure,
    print_problems,
    print_skipped,
    print_table,
    print_warnings,
    say,
    show_or_hint,
    wrapped,
)
from .search_result import print_search

if TYPE_CHECKING:
    from ..results.audit.slots import LabelledConfiguration, Slot
    from ..results.audit.summary import Summary

REHEARSAL = "REHEARSAL on simulated GPUs: nothing here is a measurement."
MAX_ROWS = 200
MAX_ALIKE = 10  # the most notes shown, and the most causes shown for one reason


def print_audit(summary: "Summary") -> None:
    print_audit_line(summary)
    print_summary(summary)
    print_details(summary)


def print_audit_line(summary: "Summary") -> None:
    if summary.ok:
        marked = " (rehearsal, simulated)" if summary.rehearsal else ""
        say(f"Audit passed{marked}: every record matches its evidence.", style="green")
    else:
        say(f"Audit FAILED: {len(summary.problems)} problems.", style="red")


def print_details(summary: "Summary") -> None:
    """Print what follows the labels: the skipped commands, the notes and the audit's problems."""
    print_skipped("\nThe runs skipped these commands of the script:", summary.skipped)
    if summary.predictions and show_or_hint("the predictions' scores"):
        _print_predictions(summary)
    notes = Counter(note for slot in summary.slots for note in slot.notes)
    for note, count in notes.most_common(MAX_ALIKE):
        is_implied = summary.rehearsal and note in list(ReplayNote)  # by the line REHEARSAL
        if not is_implied or show_or_hint("each run"):
            print_warnings([f"{count} × {note}"])
    print_warnings(summary.notes)
    print_problems(summary.problems)


def print_summary(
    summary: "Summary", overrides: list[str] | None = None, titled: bool = True
) -> None:
    """Print the labels or a search's result, and the causes of failure."""
    protocol, slots = summary.plan.protocol, summary.slots
    if titled:
        memory = "GPU memory" if protocol.vendor.is_gpu else "host memory"
        limit = f"{protocol.memory_margin_limit_mib:,} of {protocol.device_capacity_mib:,} MiB"
        say(f"{summary.plan.name}: {memory}, margin limit {limit}", style="bold")
    if summary.rehearsal:
        say(REHEARSAL, style="yellow")
    if summary.stopped and summary.stops:
        say(f"Stopped by {summary.stops[-1]['by']}: {summary.stops[-1]['reason']}", style="red")
    if summary.answer:
        from ..results.report.search.runs import search_runs

        print_search(summary, summary.answer, overrides)
        runs = [run for run in search_runs(summary) if run.has_ended]
        slots = [run.slot for run in runs]
        # To a search that found an answer, a run that was too large is no failure to explain.
        if summary.answer.configuration_id is None or show_or_hint("each run"):
            _print_causes([slot for slot in slots if slot.reason != Reason.PROBED])
        _print_causes(_refused(summary))
    else:
        _print_labels(summary.configurations)
        _print_causes(slots)
    if show_or_hint("each run"):
        _print_slots(slots)
    if show_or_hint("the costs"):
        _print_costs(summary)


def _refused(summary: "Summary") -> list["Slot"]:
    """The slot that a search wants next, if an allocation has said why it did not start it."""
    return [s for s in summary.slots if s.claim in summary.untaken_claims and s.detail]


def _print_labels(rows: list["LabelledConfiguration"]) -> None:
    is_timed = any(row.tokens_per_second for row in rows)
    say()
    print_table(
        {
            "configuration": row.configuration_id,
            "label": row.label,
            "peak MiB": _peak(row),
            "room": row.room_mib,
            "seeds": f"{row.eligible_seeds}/{row.seeds}",
        }
        | ({"tokens/s": row.tokens_per_second} if is_timed else {})
        for row in rows[:MAX_ROWS]
    )
    _print_footnotes(rows)


def _print_causes(slots: list["Slot"]) -> None:
    """Say why slots failed or have no label. Each cause and each piece of advice comes once."""
    causes: dict[tuple[str, str], list[Slot]] = {}
    for slot in slots:
        if slot.detail or slot.state == Label.UNRESOLVED:
            causes.setdefault((slot.reason, slot.detail[:300]), []).append(slot)
    per_reason: Counter[str] = Counter()
    advised = {""}
    for (reason, detail), alike in sorted(causes.items(), key=lambda cause: -len(cause[1])):
        per_reason[reason] += 1
        if per_reason[reason] > MAX_ALIKE and not show_or_hint("more causes"):
            continue
        first = alike[0]
        which = f" ({first.configuration_id} seed {first.seed})" if len(alike) == 1 else ""
        say(f"\n{len(alike)} × {reason}{which}" + (f": {detail}" if detail else ""))
        if first.diagnosis and (advice := first.diagnosis["advice"]) not in advised:
            advised.add(advice)
            say(wrapped(f"  {advice}", indent=2))


def _print_costs(summary: "Summary") -> None:
    costs, parts = summary.costs, []
    for name in ("task", "invocation", "allocation"):
        key = f"{name}_gpu_seconds"
        known = getattr(costs, key) is not None
        parts.append(f"{name} {'' if known else 'at least '}{costs.at_least[key]:,.0f}")
    unit = "GPU-seconds" if summary.plan.protocol.vendor.is_gpu else "Seconds"
    say(f"\n{unit}: {', '.join(parts)}.")
    if any(allocation.job_id for allocation in summary.allocations):
        wait = costs.queue_wait_seconds
        total = "unknown without sacct" if wait is None else f"{wait:,.0f} s in all"
        say(f"Queue wait: {total}.")


def _print_slots(slots: list["Slot"]) -> None:
    ordered = sorted(slots, key=lambda slot: (slot.configuration_id, slot.seed))
    say()
    print_table(
        {
            "configuration": slot.configuration_id,
            "seed": str(slot.seed),
            "label": _label(slot),
            "peak MiB": _peak(slot),
        }
        for slot in ordered[:MAX_ROWS]
    )
    _print_footnotes(slots)


def _print_predictions(summary: "Summary") -> None:
    say("\nThe configurations that each method predicted to fit, and the error of its peaks:")
    print_table(
        {
            "method": method,
            "useful": score.useful_approvals,
            "failing": score.failing_approvals,
            "above margin": score.above_margin_approvals,
            "unscored": score.unscored_approvals,
            "error MiB": score.peak_mae_mib,
        }
        for method, score in summary.predictions.items()
    )
    for method, score in summary.predictions.items():
        if count := len(score.retrospective):
            say(f"{method}: {count} retrospective, for settings already in its calibration data.")


def _label(slot: "Slot") -> str:
    if slot.reason == Reason.PROBED:
        return slot.reason
    return f"unresolved: {slot.reason}" if slot.state == Label.UNRESOLVED else slot.state


def _peak(row: "Slot | LabelledConfiguration") -> str:
    partial = row.partial_peak_mib
    return figure(row.peak_mib) if partial is None else f"({figure(partial)})"


def _print_footnotes(rows: "list[Slot] | list[LabelledConfiguration]") -> None:
    if len(rows) > MAX_ROWS:
        say(f"... and {len(rows) - MAX_ROWS:,} more; --json and `rlvram export` list them all.")
    if any(row.partial_peak_mib is not None for row in rows):
        say("A peak in brackets is partial: the true peak may be higher.")
