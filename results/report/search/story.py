"""Tell what a search has found: what to change, the gain, the headroom, and what that rests on.

The word "proven" is kept for an answer that passed the worst-case batch.
"""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil, floor
from typing import NamedTuple

from ....frameworks.verl.split_loss import explain
from ....protocols.counts import counted
from ....protocols.probing.stages import SPLIT_COLUMNS
from ....protocols.search.candidates import SPEED
from ....protocols.search.findings import Basis, Ending, Speedup, Standing
from ....protocols.vocabulary import Reason, Stage
from ...audit.summary import Summary
from ...search.answer import Answer
from ...search.overrides import answer_overrides
from .candidates import Tried, tried_candidates
from .names import amount, capitalized, listed, mib, rate, settings_text, span, stage_name
from .runs import search_runs


class Fact(NamedTuple):
    """A few sentences under a heading of a word or two."""

    heading: str
    text: str
    is_warning: bool = False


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
    closing = [
        *_own_settings(summary, answer),
        *split_facts(answer),
        *(Fact("Note", note) for note in answer.notes),
        *_left_open(answer, most_names),
        *_unresolved(summary, answer),
        _cost(summary, answer),
    ]
    if chosen is None:
        why, what_to_do = _no_answer(summary, answer)
        return Story(why, why, [], [Fact("What to do", what_to_do)], closing)
    overrides = answer_overrides(summary) if overrides is None else overrides
    lead = [*_gain(summary, answer, tried), _headroom(summary, answer)]
    if not answer.finished:
        lead.append(Fact("Unfinished", _going_on(summary, answer), is_warning=True))
    elif answer.time_note:
        closing.insert(0, Fact("Note", answer.time_note))
    facts = [*_settings(summary, answer, overrides), *_proof(summary, answer, chosen), *closing]
    sentence, headline = _sentence(summary, answer, overrides), _headline(answer, overrides)
    return Story(sentence, headline, overrides or [], lead, facts)


def _baseline(summary: Summary) -> str | None:
    search = summary.plan.protocol.search
    return search.baseline if search else None


def _own(summary: Summary) -> str:
    """What to call the baseline in a sentence, where it is a plural."""
    if summary.plan.protocol.script:
        return "your own settings"
    return f"the settings of the baseline {_baseline(summary)}"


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
        return f"The largest that fits{so_far} is {_value(answer)}, with {spare}."
    if not overrides:
        return f"Keep your settings{so_far}: they fit, with {spare}."
    if answer.speedup and answer.speedup["low"] > 1:
        return f"With {changes}{so_far}, a step is {_times(answer.speedup)}, and has {spare}."
    return f"With {changes}{so_far}, your script fits, and has {spare}."


def _headline(answer: Answer, overrides: list[str] | None) -> str:
    so_far, found = "" if answer.finished else " so far", _value(answer)
    if overrides is None:
        return f"Answer{so_far}: {answer.configuration_id}, with {found}."
    todo = "add these after your script's own settings:" if overrides else "keep your settings."
    if answer.maximize != SPEED:
        return f"The largest that fits{so_far} is {found}. {capitalized(todo)}"
    return capitalized(todo) if answer.finished else f"The best so far: {todo}"


def _gain(summary: Summary, answer: Answer, tried: dict[str, Tried]) -> Iterator[Fact]:
    name, baseline, own = str(answer.configuration_id), _baseline(summary), _own(summary)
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


def _settings(summary: Summary, answer: Answer, overrides: list[str] | None) -> Iterator[Fact]:
    """Where there is nothing to paste, give the answer's columns that not all candidates share."""
    if overrides is not None:
        return
    rows = {name: row.settings() for name, row in summary.plan.configurations.items()}
    differing = answer.settings or {
        column: value
        for column, value in rows[str(answer.configuration_id)].items()
        if value is not None and any(other.get(column) != value for other in rows.values())
    }
    if differing.keys() - {answer.maximize}:
        yield Fact("Settings", settings_text(differing))


def _proof(summary: Summary, answer: Answer, chosen: Tried) -> Iterator[Fact]:
    row, proof = summary.plan.configurations[chosen.configuration_id], answer.proof
    stages = proof["stages"] if proof else []
    is_proven = bool(proof and proof["worst_case"])
    passed = [counted(row.total_training_steps, "real step")]
    if is_proven:
        passed.append("the worst-case batch in every training stage")
    for stage in dict.fromkeys(stage for stage in stages if stage not in SPLIT_COLUMNS):
        after = " after an update" if stage == Stage.WEIGHT_SYNC else ""
        passed.append(stage_name(stage) + after)
    seeds = counted(len(answer.seeds), "seed")
    text = f"These settings passed {listed(passed)}, within the margin on {seeds}."
    yield Fact("Proven" if is_proven else "Checked", text)
    gaps = (
        [f"{capitalized(gap).removesuffix('.')}." for gap in proof["not_covered"]] if proof else []
    )
    if not is_proven and summary.plan.protocol.script:
        longest = max(run.slot.longest_response_tokens or 0 for run in chosen.runs)
        seen = f": the longest here had {longest:,.0f} tokens" if longest else ""
        if not any("worst" in gap for gap in gaps):
            gaps.insert(0, "The worst-case batch.")
        if not row.force_response_length:
            gaps.append(f"Longer responses need more memory{seen}.")
    if gaps:
        yield Fact("Not covered", " ".join(gaps), is_warning=not is_proven)


def _own_settings(summary: Summary, answer: Answer) -> Iterator[Fact]:
    if answer.baseline_fits is not False:
        return
    text = f"{capitalized(_own(summary))} do not fit within the margin."
    if tokens := answer.holds_to_response_tokens:
        text += f" They would hold for responses of up to about {tokens:,} tokens."
    elif tokens == 0:
        text += " Shorter responses would not help."
    yield Fact("Too large", text, is_warning=True)


def split_facts(answer: Answer) -> Iterator[Fact]:
    """Say which splits were left alone for the sake of the loss, and which were changed anyway."""
    if answer.changes_loss:
        yield Fact("Changes training", answer.changes_loss, is_warning=True)
    for effect in answer.loss_effects:
        stage, difference = stage_name(effect.stage), effect.gradient_difference
        why = "No probe could show that another split keeps the gradient."
        if difference is not None:
            why = explain(effect.stage, effect.loss_settings)
            why = f"In a probe, the gradient differed by {difference:.0%} of its norm. {why}"
        if effect.changed:
            yield Fact("Changes training", f"The split of {stage} is changed. {why}", True)
        else:
            yield Fact("Left alone", f"The split of {stage} stays as it is. {why}")


def _left_open(answer: Answer, most_names: int) -> Iterator[Fact]:
    """Name the candidates that may be better. Probes stand in for their runs."""
    if answer.used_probes or not answer.finished:
        return
    if answer.not_told_apart:
        names = listed(answer.not_told_apart, most_names)
        yield Fact("As fast", f"{names}, within the noise of the timings.")
    if answer.never_timed:
        yield Fact("Never timed", f"{listed(answer.never_timed, most_names)}.")
    named = {*answer.never_timed, *answer.not_told_apart}
    if rest := [name for name in answer.undecided if name not in named]:
        better = " better" if answer.configuration_id else " small enough"
        yield Fact("Left open", f"{listed(rest, most_names)} may be{better}. No run decided that.")


def _unresolved(summary: Summary, answer: Answer) -> Iterator[Fact]:
    """List the runs that gave no label, with each start-up that failed before it had probed."""
    lost = {run["choice"] for run in answer.unresolved_runs}
    for run in search_runs(summary):
        slot = run.slot
        has_failed = run.is_probing and run.has_ended and slot.reason != Reason.PROBED
        if run.number not in lost and (not has_failed or run.met_the_limit):
            continue
        detail = " ".join(slot.detail.split())[:300].removesuffix(".")
        text = f"Run {run.number} ({run.aim}): {slot.reason}." + (f" {detail}." if detail else "")
        if slot.replaced_by:
            text += f" Run {slot.replaced_by} took its place."
        elif slot.folder:
            text += f" Its evidence is in {slot.folder}."
        yield Fact("Unresolved", text, is_warning=not slot.replaced_by)


def _cost(summary: Summary, answer: Answer) -> Fact:
    counts = [counted(answer.startups, "start-up"), counted(answer.allocations, "allocation")]
    if answer.probes:
        counts.insert(1, counted(len(answer.probes), "probe"))
    seconds = sum(run.slot.seconds or 0 for run in search_runs(summary))
    runs = f"{answer.runs:,} of at most {counted(answer.max_runs, 'run')}"
    return Fact("Took", f"{runs}, in {span(seconds)}: {listed(counts)}.")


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
