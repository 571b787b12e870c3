"""Where a search stands, what it has proven, and whether its choices follow the rule."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ...protocols.errors import Problem
from ...protocols.search.candidates import Candidate, search_space
from ...protocols.search.findings import Findings, Trial
from ...protocols.search.rule import SEARCH_RULE_VERSION, Step, next_step
from ...protocols.vocabulary import Label, Reason
from ..logs.gpu_memory import CACHE_TOO_SMALL
from ..store.files import numbered
from ..store.history import History
from ..store.records import CHOICES, Choice, claim_folder
from .slots import Slot

GUIDING_METHOD = "rlvram"  # whose sealed predictions a search follows
_NEW_SEARCH = "the labels still hold; for a search that kept to its rule, use a new campaign."


@dataclass(frozen=True)
class Answer:
    """The best candidate that is within the margin on every seed, and what was left open."""

    configuration_id: str | None  # None if nothing is proven
    runs: int
    maximize: str
    value: float | None  # of what is maximized
    finished: bool
    max_runs: int
    undecided: list[str]  # these may be better: nothing shows that they do not fit
    never_timed: list[str]  # only where speed is maximized
    choices: list[Choice]


class SearchState:
    """Give it slots that were listed before it, so that each taken claim has its choice."""

    def __init__(self, history: History, slots: list[Slot]) -> None:
        campaign, plan = history.campaign, history.campaign.plan
        self._history, self._slots = history, slots
        guide = campaign.predictions.get(GUIDING_METHOD, {})
        self.space = search_space(plan.protocol, plan.configurations, guide)
        self.choices = list(history.choices.values())
        self._taken = history.claims.keys() | history.spent_claims()
        self.runs = len(self._taken)
        # Past a lost choice the rule cannot be followed. The audit names the record.
        is_damaged = any(name.startswith(CHOICES) for name in history.broken)
        in_order = list(history.choices) == list(range(1, len(self.choices) + 1)) and not is_damaged
        self._misfits = [
            n for n, choice in history.choices.items() if not self._is_sound(n, choice)
        ]
        all_chosen = self._taken <= {each["claim"] for each in self.choices}
        self.is_intact = in_order and all_chosen and not self._misfits

    @property
    def pending_claim(self) -> int | None:
        """Chosen, and not yet taken."""
        last = self.choices[-1]["claim"] if self.choices else None
        return None if last in self._taken else last

    @property
    def is_running(self) -> bool:
        taken = self._history.claims.get(self.choices[-1]["claim"]) if self.choices else None
        return taken is not None and taken["allocation"] in self._history.running_allocations

    @property
    def is_over(self) -> bool:
        awaits = self.pending_claim is not None or self.is_running
        return self.is_intact and not awaits and self.next_choice is None

    @cached_property
    def next_choice(self) -> Choice | None:
        """What the rule chooses now, if the last choice has had its run."""
        if not self.is_intact or self.pending_claim is not None or self.is_running:
            return None
        last = [_trial(self._slots[choice["claim"]]) for choice in self.choices[-1:]]
        step = next_step(self.space, [*self._seen(len(self.choices)), *last])
        if step is None:
            return None
        [slot] = [each for each in self._slots if (each.configuration_id, each.seed) == step[:2]]
        return Choice(
            rule_version=SEARCH_RULE_VERSION,
            claim=slot.claim,
            configuration_id=step.configuration_id,
            seed=step.seed,
            purpose=step.purpose,
            previous=last[0]._asdict() if last else None,
        )

    def wanted_claims(self) -> list[int]:
        claim = self.next_choice["claim"] if self.next_choice else self.pending_claim
        return [] if claim is None else [claim]

    def mark_unneeded_slots(self) -> None:
        for slot in self._slots if self.is_over else ():
            if slot.claim not in self._taken:
                slot.unresolve(Reason.NOT_NEEDED, "")

    def answer(self) -> Answer:
        """From the labels as they are now, and not as the rule saw them."""
        trials = [_trial(slot) for slot in self._slots if slot.claim in self._taken]
        found, search = Findings(self.space, trials), self._history.campaign.plan.protocol.search
        best, for_speed = found.answer, self.space.for_speed

        def merit_of(candidate: Candidate) -> float | None:
            return found.speed(candidate) if for_speed else candidate.value

        value = merit_of(best) if best else None
        undecided = []
        for each in self.space.candidates:
            merit = merit_of(each)
            may_be_better = value is None or merit is None or merit > value
            if may_be_better and not (found.is_too_large(each) or found.is_excluded(each)):
                undecided.append(each.configuration_id)
        untimed = [each for each in self.space.candidates if for_speed and not found.speed(each)]
        return Answer(
            configuration_id=best.configuration_id if best else None,
            runs=self.runs,
            maximize=search.maximize if search else "",
            value=value and round(value, 6),
            finished=self.is_over,
            max_runs=self.space.max_runs,
            undecided=undecided,
            never_timed=[each.configuration_id for each in untimed],
            choices=self.choices,
        )

    def replay_problems(self) -> Iterator[Problem]:
        chosen = {choice["claim"] for choice in self.choices}
        for claim in sorted(self._taken - chosen):
            yield Problem(claim_folder(claim), "was run, but no choice names it.", _NEW_SEARCH)
        for number in self._misfits:
            cause = "does not match its claim or the choice before it, or has no known rule."
            yield Problem(numbered(CHOICES, number), cause, _NEW_SEARCH)
        for number, choice in enumerate(self.choices if self.is_intact else (), 1):
            if cause := self._departure(number, choice):
                yield Problem(numbered(CHOICES, number), cause, _NEW_SEARCH)

    def _is_sound(self, number: int, choice: Choice) -> bool:
        """What must hold under any version of the rule."""
        before, previous = self._history.choices.get(number - 1), choice["previous"] or {}
        follows = number == 1 or (
            previous.keys() == set(Trial._fields)
            and (not before or _slot_of(previous) == _slot_of(before))
        )
        slots = self._slots[choice["claim"] : choice["claim"] + 1]
        is_its_claim = [_slot_of(vars(slot)) for slot in slots] == [_slot_of(choice)]
        return follows and is_its_claim and 1 <= choice["rule_version"] <= SEARCH_RULE_VERSION

    def _departure(self, number: int, choice: Choice) -> str:
        if number > 1:
            slot = self._slots[self.choices[number - 2]["claim"]]
            if cause := _misread(Trial(**choice["previous"] or {}), slot):
                return cause
        if choice["rule_version"] != SEARCH_RULE_VERSION:
            return ""
        step = next_step(self.space, self._seen(number))
        if step == (*_slot_of(choice), choice["purpose"]):
            return ""
        made = f"{_named(*_slot_of(choice))} to {choice['purpose']}"
        return f"chose {made}, but the rule would have {_instead(step)}."

    def _seen(self, number: int) -> list[Trial]:
        """The runs before that choice, as they were seen: a label can still arrive later."""
        return [Trial(**each["previous"]) for each in self.choices[:number] if each["previous"]]


def _slot_of(record: Mapping[str, Any]) -> tuple[str, int]:
    return record["configuration_id"], record["seed"]


def _trial(slot: Slot) -> Trial:
    advice = slot.diagnosis["advice"] if slot.diagnosis else ""
    measured = slot.state, slot.peak_mib, slot.tokens_per_second
    return Trial(slot.configuration_id, slot.seed, *measured, advice.startswith(CACHE_TOO_SMALL))


def _misread(seen: Trial, slot: Slot) -> str:
    is_explained = Label.UNRESOLVED in (seen.label, slot.state) or slot.stored_state
    if seen == _trial(slot) or is_explained:
        return ""
    said = f"{seen.label} at {seen.peak_mib} MiB for {_named(*seen[:2])}"
    return f"rests on {said}, but that run's evidence gives another result."


def _named(configuration_id: str, seed: int) -> str:
    return f"{configuration_id} with seed {seed}"


def _instead(step: Step | None) -> str:
    return f"chosen {_named(*step[:2])} to {step.purpose}" if step else "ended the search"
