"""Print what a search has proven, and what it has not."""

from typing import TYPE_CHECKING

from ..protocols.counts import counted
from .output import figure, say, wrapped

if TYPE_CHECKING:
    from ..results.search.answer import Answer
    from ..results.audit.summary import Summary

_MOST_NAMES = 8


def print_answer(summary: "Summary", answer: "Answer") -> None:
    from ..protocols.search.candidates import SPEED

    runs = f"{answer.runs} of {counted(len(summary.slots), 'run')}"
    state = "" if answer.finished else " so far"
    if answer.configuration_id is None:
        nothing = f"Nothing is proven{state}: no candidate is within the margin on every seed"
        nothing += ", with a speed" if answer.maximize == SPEED else ""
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
