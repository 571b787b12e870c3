"""Say what a search's result rests on, what it leaves open, and what it took."""

from collections.abc import Iterator
from typing import NamedTuple

from ....frameworks.verl.split_loss import explain
from ....protocols.counts import counted
from ....protocols.probing.stages import SPLIT_COLUMNS
from ....protocols.vocabulary import Stage
from ...audit.summary import Summary
from ...search.answer import Answer
from .candidates import Tried
from .names import capitalized, listed, settings_text, span, stage_name
from .runs import counted_probes, search_runs


class Fact(NamedTuple):
    """A few sentences under a heading of a word or two."""

    heading: str
    text: str
    is_warning: bool = False


def answer_facts(
    summary: Summary, answer: Answer, chosen: Tried, overrides: list[str] | None
) -> list[Fact]:
    """What the answer is, where there is nothing to paste, and what it has passed."""
    return [*_settings(summary, answer, overrides), *_proof(summary, answer, chosen)]


def search_facts(summary: Summary, answer: Answer, most_names: int) -> list[Fact]:
    """What there is to say of a search, with an answer or without."""
    return [
        *_own_settings(summary, answer),
        *split_facts(answer),
        *(Fact("Note", note) for note in answer.notes),
        *_left_open(answer, most_names),
        *_unresolved(summary, answer),
        _cost(summary, answer),
    ]


def baseline_of(summary: Summary) -> str | None:
    search = summary.plan.protocol.search
    return search.baseline if search else None


def own_words(summary: Summary) -> str:
    """What to call the baseline in a sentence, where it is a plural."""
    if summary.plan.protocol.script:
        return "your own settings"
    return f"the settings of the baseline {baseline_of(summary)}"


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
    text = f"{capitalized(own_words(summary))} do not fit within the margin."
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
    lost = {run["choice"] for run in answer.unresolved_runs}
    for run in search_runs(summary):
        if run.number not in lost:
            continue
        slot = run.slot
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
        counts.insert(1, counted_probes(answer.probes))
    seconds = sum(run.slot.seconds or 0 for run in search_runs(summary))
    runs = f"{answer.runs:,} of at most {counted(answer.max_runs, 'run')}"
    return Fact("Took", f"{runs}, in {span(seconds)}: {listed(counts)}.")
