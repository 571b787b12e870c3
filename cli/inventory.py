"""Print a campaign's labels, slots and costs, and a search's answer."""

from collections import Counter
from typing import TYPE_CHECKING

from ..protocols.counts import counted
from ..protocols.notes import ReplayNote
from ..protocols.vocabulary import Label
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

if TYPE_CHECKING:
    from ..results.audit.slots import LabelledConfiguration, Slot
    from ..results.audit.summary import Summary
    from ..results.search.state import Answer

REHEARSAL = "REHEARSAL on simulated GPUs: nothing here is a measurement."
MAX_ROWS = 200
MAX_ALIKE = 10  # the most notes shown, and the most causes shown for one reason
_MOST_NAMES = 8


def print_audit(summary: "Summary") -> None:
    if summary.ok:
        marked = " (rehearsal, simulated)" if summary.rehearsal else ""
        say(f"Audit passed{marked}: every record matches its evidence.", style="green")
    else:
        say(f"Audit FAILED: {len(summary.problems)} problems.", style="red")
    print_summary(summary)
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


def print_summary(summary: "Summary") -> None:
    """Print the labels and the causes of failure, for both `status` and `audit`."""
    protocol = summary.plan.protocol
    memory = "GPU memory" if protocol.vendor.is_gpu else "host memory"
    limit = f"{protocol.memory_margin_limit_mib:,} of {protocol.device_capacity_mib:,} MiB"
    say(f"{summary.plan.name}: {memory}, margin limit {limit}", style="bold")
    if summary.rehearsal:
        say(REHEARSAL, style="yellow")
    if summary.stopped and summary.stops:
        say(f"Stopped by {summary.stops[-1]['by']}: {summary.stops[-1]['reason']}", style="red")
    rows, slots = summary.configurations, summary.slots
    if summary.answer:  # a search runs only a few of its slots, so show only those
        _print_answer(summary, summary.answer)
        chosen = {choice["claim"] for choice in summary.answer.choices}
        slots = [slot for slot in slots if slot.claim in chosen]
        tried = {slot.configuration_id for slot in slots}
        rows = [row for row in rows if row.configuration_id in tried]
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
    _print_causes(slots)
    if show_or_hint("each run"):
        _print_slots(slots)
    if show_or_hint("the costs"):
        _print_costs(summary)


def _print_answer(summary: "Summary", answer: "Answer") -> None:
    """Say what a search has proven, and what it has not."""
    from ..protocols.search.candidates import SPEED

    runs = f"{answer.runs} of {counted(len(summary.slots), 'run')}"
    state = "" if answer.finished else " so far"
    if answer.configuration_id is None:
        nothing = f"Nothing is proven{state}: no candidate is within the margin on every seed"
        if answer.maximize == SPEED:
            nothing += ", with a speed"
        if not any(row.eligible_seeds for row in summary.configurations):
            nothing = f"Nothing is proven{state}, either way: no run has a label"
        say(wrapped(f"{nothing} ({runs})."), style="yellow")
    else:
        value = f"{answer.value:,.6g}"
        proven = f"Answer{state}: {answer.configuration_id}, with {answer.maximize} {value}."
        say(wrapped(f"{proven} It is within the margin on every seed ({runs})."), style="green")
    completed = [slot for slot in summary.slots if slot.peak_mib]
    if answer.never_timed and completed and not any(slot.tokens_per_second for slot in completed):
        say('The runs report no speed. Add "tokens" to each step\'s event.')
    if answer.finished and answer.never_timed:
        say(wrapped(f"Never timed: {_listed(answer.never_timed)}."))
    if answer.finished and (rest := [n for n in answer.undecided if n not in answer.never_timed]):
        say(wrapped(f"Neither proven nor ruled out: {_listed(rest)}."))


def _listed(names: list[str]) -> str:
    more = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {figure(more)} more" if more > 0 else "")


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
            "label": f"unresolved: {slot.reason}" if slot.state == Label.UNRESOLVED else slot.state,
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


def _peak(row: "Slot | LabelledConfiguration") -> str:
    partial = row.partial_peak_mib
    return figure(row.peak_mib) if partial is None else f"({figure(partial)})"


def _print_footnotes(rows: "list[Slot] | list[LabelledConfiguration]") -> None:
    if len(rows) > MAX_ROWS:
        say(f"... and {len(rows) - MAX_ROWS:,} more; --json and `rlvram export` list them all.")
    if any(row.partial_peak_mib is not None for row in rows):
        say("A peak in brackets is partial: the true peak may be higher.")
