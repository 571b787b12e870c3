"""Where a search stands, what it has proven, and whether its choices follow its design's rule."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ...protocols.designs import AdaptiveDesign, SlotRecord
from ...protocols.errors import Problem
from ...protocols.planning.search_space import search_space
from ...protocols.search.rule import SlotResult, Standings
from ...protocols.vocabulary import Label
from ..store.files import numbered
from ..store.history import History
from ..store.records import CHOICES, Choice, claim_folder

_GUIDING_METHOD = "rlvram"  # a search follows the sealed predictions of this method
_NEW_SEARCH = "the labels still hold; for a search that kept to its rule, use a new campaign."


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


class SearchState:
    """A snapshot of a campaign whose design is adaptive.

    `slots` must be listed from `history` before this is made. A choice is written before its claim
    is taken, so reading the choices last finds one for every taken claim.
    """

    def __init__(self, design: AdaptiveDesign, history: History, slots: list[SlotRecord]) -> None:
        plan = history.campaign.plan
        predictions = history.campaign.predictions.get(_GUIDING_METHOD, {})
        self.space = search_space(plan.protocol, plan.configurations, predictions)
        self._design, self._history = design.within(self.space), history
        self.slots = slots  # each claim has one, so they are in the order of the claims' indices
        self.choices = list(history.choices.values())
        self.taken_claims = history.claims.keys() | history.spent_claims()
        self._unchosen_claims = self.taken_claims - {each["claim"] for each in self.choices}
        self._unsound = [n for n, each in history.choices.items() if not self._is_sound(n, each)]
        # The rule cannot be followed past a choice that is lost or damaged. The audit names it.
        has_gap = list(history.choices) != list(range(1, len(self.choices) + 1))
        is_damaged = any(name.startswith(CHOICES) for name in history.broken)
        self.is_intact = not (has_gap or is_damaged or self._unchosen_claims or self._unsound)

    @property
    def pending_claim(self) -> int | None:
        """The claim of the latest choice, until an allocation takes it."""
        last = self.choices[-1]["claim"] if self.choices else None
        return None if last in self.taken_claims else last

    @property
    def is_running(self) -> bool:
        taken = self._history.claims.get(self.choices[-1]["claim"]) if self.choices else None
        return taken is not None and taken["allocation"] in self._history.running_allocations

    @property
    def is_over(self) -> bool:
        return self._may_choose and self.next_choice is None

    @property
    def _may_choose(self) -> bool:
        return self.is_intact and self.pending_claim is None and not self.is_running

    @cached_property
    def next_choice(self) -> Choice | None:
        """The choice to record now. None until the latest one has had its run, and at the end."""
        if not self._may_choose:
            return None
        latest = [self.slots[choice["claim"]].result for choice in self.choices[-1:]]
        slot = self._ask_design([*self._results_seen(len(self.choices)), *latest])
        if slot is None:
            return None
        return Choice(
            rule_version=self._design.rule_version,
            claim=slot.claim,
            configuration_id=slot.configuration_id,
            seed=slot.seed,
            purpose=slot.purpose,
            previous=latest[0]._asdict() if latest else None,
        )

    def answer(self) -> Answer:
        """The answer by today's labels, which may differ from those that the rule saw."""
        known = Standings(self.space, [slot.result for slot in self.slots if slot.spent])
        best, search = known.answer, self._history.campaign.plan.protocol.search
        value = known.merit(best) if best else None
        undecided, never_timed = [], []
        for each in self.space.candidates:
            if (merit := known.merit(each)) is None:
                never_timed.append(each.configuration_id)
            may_be_better = value is None or merit is None or merit > value
            if may_be_better and not (known.is_too_large(each) or known.is_excluded(each)):
                undecided.append(each.configuration_id)
        return Answer(
            configuration_id=best.configuration_id if best else None,
            runs=len(self.taken_claims),
            maximize=search.maximize if search else "",
            value=value and round(value, 6),
            finished=self.is_over,
            max_runs=self.space.max_runs,
            undecided=undecided,
            never_timed=never_timed,
            choices=self.choices,
        )

    def replay_problems(self, corrected_claims: Collection[int]) -> Iterator[Problem]:
        """Check each choice. The audit has given `corrected_claims` a label by a newer rule."""
        for claim in sorted(self._unchosen_claims):
            yield Problem(claim_folder(claim), "was run, but no choice names it.", _NEW_SEARCH)
        for number in self._unsound:
            cause = "does not match its claim or the choice before it, or has no known rule."
            yield Problem(numbered(CHOICES, number), cause, _NEW_SEARCH)
        for number in range(1, len(self.choices) + 1) if self.is_intact else ():
            if cause := self._why_wrong(number, corrected_claims):
                yield Problem(numbered(CHOICES, number), cause, _NEW_SEARCH)

    def _ask_design(self, results: Sequence[SlotResult]) -> SlotRecord | None:
        """The slot that the design picks when it knows only these results of the first choices."""
        if len(results) >= self.space.max_runs:
            return None
        records = {
            choice["claim"]: SlotRecord(choice["claim"], True, *result, choice["purpose"])
            for choice, result in zip(self.choices, results, strict=False)
        }
        for slot in self.slots:
            if slot.claim not in records:
                records[slot.claim] = SlotRecord(
                    slot.claim, False, slot.configuration_id, slot.seed
                )
        wanted = self._design.next_slots(list(records.values()))
        return next((slot for slot in wanted if not slot.spent), None)

    def _results_seen(self, number: int) -> list[SlotResult]:
        """The results before choice `number`, as they were then. A label can still change later."""
        return [SlotResult(**each["previous"] or {}) for each in self.choices[1:number]]

    def _is_sound(self, number: int, choice: Choice) -> bool:
        """Whether a choice meets the conditions that hold under every version of the rule."""
        before, previous = self._history.choices.get(number - 1), choice["previous"] or {}
        if number == 1:
            follows = not previous
        else:
            has_result = previous.keys() == set(SlotResult._fields)
            follows = has_result and (not before or _slot_of(previous) == _slot_of(before))
        slots = self.slots[choice["claim"] : choice["claim"] + 1]
        is_its_claim = [_slot_of(slot._asdict()) for slot in slots] == [_slot_of(choice)]
        return follows and is_its_claim and 1 <= choice["rule_version"] <= self._design.rule_version

    def _why_wrong(self, number: int, corrected_claims: Collection[int]) -> str:
        """How a choice departs from the evidence or from the rule. Empty if it does not."""
        choice, results = self.choices[number - 1], self._results_seen(number)
        if results:
            seen, slot = results[-1], self.slots[self.choices[number - 2]["claim"]]
            may_differ = Label.UNRESOLVED in (seen.label, slot.label)
            if seen != slot.result and not may_differ and slot.claim not in corrected_claims:
                said = f"{seen.label} at {seen.peak_mib} MiB for {_named(slot._asdict())}"
                return f"rests on {said}, but that run's evidence gives another result."
        if choice["rule_version"] != self._design.rule_version:
            return ""
        right = self._ask_design(results)
        if right and (right.claim, right.purpose) == (choice["claim"], choice["purpose"]):
            return ""
        made, instead = f"{_named(choice)} to {choice['purpose']}", "ended the search"
        if right:
            instead = f"chosen {_named(right._asdict())} to {right.purpose}"
        return f"chose {made}, but the rule would have {instead}."


def _slot_of(record: Mapping[str, Any]) -> tuple[str, int]:
    return record["configuration_id"], record["seed"]


def _named(record: Mapping[str, Any]) -> str:
    return f"{record['configuration_id']} with seed {record['seed']}"
