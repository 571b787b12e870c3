"""Tell what a search has found: what to change, the gain, the headroom, and what that rests on.

The word "proven" is kept for an answer that passed the worst-case batch.
"""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil, floor

from ....protocols.counts import counted
from ....protocols.search.candidates import SPEED
from ....protocols.search.findings import Basis, Ending, Speedup, Standing
from ...audit.overrides import answer_overrides
from ...audit.summary import Summary
from ...search.answer import Answer
from .candidates import Tried, tried_candidates
from .facts import Fact, answer_facts, baseline_of, own_words, search_facts
from .names import amount, capitalized, mib, rate


@dataclass(frozen=True)
class Story:
    """A search's result, in the order in which a user needs it."""

    sentence: str  # all of it in one, for a page's title
    headline: str  # it leads up to the overrides
    overrides: list[str]  # to paste after the script's arguments
    lead: list[Fact]  # the gain and the headroom; without an answer, what to do
    facts: list[Fact]

    @property
    def pasted(self) -> str:
        """The overrides as lines for a shell."""
        return " \\\n".join(f"    {shlex.quote(each)}" for each in self.overrides)


def tell(
    summary: Summary, answer: Answer, overrides: list[str] | None = None, most_names: int = 8
) -> Story:
    """Tell a search's result. The overrides are those of its records, unless they are given."""
    tried = {each.configuration_id: each for each in tried_candidates(summary)}
    chosen = tried.get(answer.configuration_id or "")
    closing = search_facts(summary, answer, most_names)
    if chosen is None:
        why, what_to_do = _no_answer(summary, answer)
        return Story(why, why, [], [Fact("What to do", what_to_do)], closing)
    overrides = answer_overrides(summary) if overrides is None else overrides
    lead = [*_gain(summary, answer, tried), _headroom(summary, answer)]
    if not answer.finished:
        lead.append(Fact("Unfinished", _going_on(summary, answer), is_warning=True))
    elif answer.time_note:
        closing.insert(0, Fact("Note", answer.time_note))
    facts = [*answer_facts(summary, answer, chosen, overrides), *closing]
    sentence, headline = _sentence(summary, answer, overrides), _headline(answer, overrides)
    return Story(sentence, headline, overrides or [], lead, facts)


def _value(answer: Answer) -> str:
    value = answer.value or 0
    return f"{answer.maximize} {rate(value) if answer.maximize == SPEED else amount(value)}"


def _room(summary: Summary, answer: Answer) -> str:
    room_mib = summary.plan.protocol.memory_margin_limit_mib - (answer.peak_mib or 0)
    return "under 1 MiB" if 0 < room_mib < 1 else mib(room_mib)


def _times(gain: Speedup) -> str:
    """A gain with its interval, rounded outwards. One that is clear of 1 gets digits to show it."""
    distance = max(gain["low"] - 1, 1 - gain["high"])
    digits = 4 if 0 < distance < 0.001 else 3 if 0 < distance < 0.01 else 2
    scale = 10**digits
    low, high = floor(round(gain["low"] * scale, 6)), ceil(round(gain["high"] * scale, 6))
    interval = f"{low / scale:.{digits}f} to {high / scale:.{digits}f}"
    return f"{gain['estimate']:.{digits}f} times as fast ({interval})"


def _sentence(summary: Summary, answer: Answer, overrides: list[str] | None) -> str:
    so_far, spare = "" if answer.finished else " so far", f"{_room(summary, answer)} to spare"
    if overrides is None:
        found = f"{answer.configuration_id}, with {_value(answer)} and {spare}"
        return f"The answer{so_far} is {found}."
    changes = counted(len(overrides), "override")
    if answer.maximize != SPEED:
        return f"The largest that passed{so_far} is {_value(answer)}, with {spare}."
    if not overrides:
        return f"Keep your settings{so_far}: they passed, with {spare}."
    if answer.speedup and answer.speedup["low"] > 1:
        return f"With {changes}{so_far}, a step is {_times(answer.speedup)}, and has {spare}."
    return f"With {changes}{so_far}, your script passed, and had {spare}."


def _headline(answer: Answer, overrides: list[str] | None) -> str:
    so_far, found = "" if answer.finished else " so far", _value(answer)
    if overrides is None:
        return f"Answer{so_far}: {answer.configuration_id}, with {found}."
    todo = "add these after your script's own settings:" if overrides else "keep your settings."
    if answer.maximize != SPEED:
        return f"The largest that passed{so_far} is {found}. {capitalized(todo)}"
    return capitalized(todo) if answer.finished else f"The best so far: {todo}"


def _gain(summary: Summary, answer: Answer, tried: dict[str, Tried]) -> Iterator[Fact]:
    name, baseline, own = str(answer.configuration_id), baseline_of(summary), own_words(summary)
    speed = tried[name].tokens_per_second
    measured = f" The answer ran at {rate(speed)} tokens/s." if speed else ""
    if answer.maximize != SPEED or baseline is None:
        if speed and answer.maximize != SPEED:
            yield Fact("Speed", f"{rate(speed)} tokens/s.")
        return
    own_speed = tried[baseline].tokens_per_second if baseline in tried else None
    if name == baseline:
        text = f"No change was shown to be faster than {own}."
        measured = f" They ran at {rate(speed)} tokens/s." if speed else ""
    elif gain := answer.speedup:
        text = f"A whole step is {_times(gain)} as with {own}."
        if answer.basis == Basis.BASELINE_TOO_LARGE and gain["low"] <= 1:
            text += " The change is for memory."
        elif gain["low"] <= 1 <= gain["high"]:
            text += " That is within the noise of the timings."
    elif answer.baseline_fits is False:
        text = f"Not timed: the change is for memory, since {own} do not fit."
    elif speed and own_speed:
        text = f"{rate(speed)} tokens/s, against {rate(own_speed)} with {own}."
        measured = " There are too few timings for an interval, so this may be noise."
    else:
        text = f"Not known, since {own} were not timed."
    yield Fact("Gain", text + measured)


def _headroom(summary: Summary, answer: Answer) -> Fact:
    limit_mib, peak_mib = summary.plan.protocol.memory_margin_limit_mib, answer.peak_mib or 0
    when = " at the worst case" if answer.proof and answer.proof["worst_case"] else ""
    room = f"{_room(summary, answer)} below the margin limit of {limit_mib:,}"
    return Fact("Headroom", f"{room}. The highest peak{when} was {peak_mib:,.0f}.")


def _going_on(summary: Summary, answer: Answer) -> str:
    """Say what an unfinished search still needs."""
    if summary.search and summary.search.is_running:
        return "The search is still running."
    wanted = (
        f"The search still wants {answer.wanted}." if answer.wanted and not answer.time_note else ""
    )
    again = "Unless it is in the queue, run the same command again: it goes on from its records."
    if summary.stopped:
        wanted = "The search was stopped."
        again = "Once the cause is gone, use `rlvram stop --lift`, and run the same command again."
    return " ".join(filter(None, (wanted, answer.time_note, again)))


def _no_answer(summary: Summary, answer: Answer) -> tuple[str, str]:
    """Say why there is no answer, and what to do about it."""
    is_script = bool(summary.plan.protocol.script)
    if summary.search and not summary.search.is_intact:
        why = "No answer: a record of the search's choices is lost or damaged."
        return why, "Restore what `rlvram audit` names, or search again in a new folder."
    if answer.ending == Ending.UNFINISHED:
        return "No answer yet.", _going_on(summary, answer)
    if answer.ending == Ending.NO_SPEED:
        return "No answer: the runs report no speed.", 'Add "tokens" to each step\'s event.'
    if answer.ending == Ending.OUT_OF_RUNS:
        more = "--max-runs or --max-gpu-hours" if is_script else "max_runs"
        why = f"No answer: the search used up its {counted(answer.max_runs, 'run')}."
        return why, answer.time_note or f"Search again with a higher {more}."
    if answer.ending == Ending.NOTHING_FITS:
        fix = "Add candidates that need less memory, or use more GPUs."
        if is_script:
            fix = "Use more GPUs or shorter responses. `rlvram predict` names changes that fit."
        return "No answer: nothing that the search may try fits within the margin.", fix
    why = "No answer: the runs of what might fit are unresolved."
    if not {Standing.FITS, Standing.ABOVE_MARGIN, Standing.MEMORY_FAILURE} & {
        *answer.standings.values()
    }:
        why = "No answer: no run has a label, so nothing is known either way."
    return why, answer.time_note or "Remove the cause of the unresolved runs, and search again."
