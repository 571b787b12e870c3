"""What a search has proven, and what it has left open."""

from dataclasses import dataclass

from ...protocols.search.standings import Standings
from ..store.records import Choice
from .state import SearchState


@dataclass(frozen=True)
class Answer:
    """The best candidate that is within the margin on every seed, and those that may be better."""

    configuration_id: str | None  # None if nothing is proven
    runs: int
    maximize: str
    value: float | None  # of what is maximized
    finished: bool
    max_runs: int
    undecided: list[str]  # these may be better, and no run has ruled them out
    never_timed: list[str]  # only where speed is maximized
    choices: list[Choice]


def answer_of(state: SearchState) -> Answer:
    """Work out the answer from today's labels, which may differ from those that the rule saw."""
    known = Standings(state.space, [slot.result for slot in state.slots if slot.spent])
    best, search = known.answer, state.plan.protocol.search
    value = known.merit(best) if best else None
    undecided, never_timed = [], []
    for each in state.space.candidates:
        if (merit := known.merit(each)) is None:
            never_timed.append(each.configuration_id)
        may_be_better = value is None or merit is None or merit > value
        if may_be_better and not (known.is_too_large(each) or known.is_excluded(each)):
            undecided.append(each.configuration_id)
    return Answer(
        configuration_id=best.configuration_id if best else None,
        runs=len(state.taken_claims),
        maximize=search.maximize if search else "",
        value=value and round(value, 6),
        finished=state.is_over,
        max_runs=state.space.max_runs,
        undecided=undecided,
        never_timed=never_timed,
        choices=state.choices,
    )
