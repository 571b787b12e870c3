"""Where a search stands, and which slot it wants next."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

from ...protocols.designs import AdaptiveDesign
from ...protocols.planning.open_slots import claim_for
from ...protocols.planning.search_space import search_space
from ...protocols.probing.records import ProbeOrders
from ...protocols.search.findings import Conclusion, Ending
from ...protocols.search.runs import NextSlot, Run, SlotResult
from ..store.history import History
from ..store.records import CHOICES, Choice

_GUIDING_METHOD = "rlvram"  # a search follows the sealed predictions of this method
FIRST_RESULT_FIELDS = SlotResult._fields[: SlotResult._fields.index("reason")]  # of rule version 1


class SearchState:
    """A snapshot of a campaign whose design is adaptive.

    The rule is always asked with the results that the choices recorded, so that its choices can be
    replayed. The conclusion rests on today's results, which an audit may have corrected.
    """

    def __init__(
        self, design: AdaptiveDesign, history: History, results: Mapping[int, SlotResult]
    ) -> None:
        """`results` holds today's result of each chosen claim, by its index."""
        self.design, self.history = design, history
        self._sealed = sealed = history.campaign.sealed_plan
        predictions = history.campaign.predictions.get(_GUIDING_METHOD, {})
        self.space = search_space(sealed.protocol, sealed.configurations, predictions)
        self.choices = list(history.choices.values())
        self.runs = [
            _run(each, results.get(each["claim"]) or SlotResult(*_slot_of(each)))
            for each in self.choices
        ]
        chosen = [each["claim"] for each in self.choices]
        self.taken_claims = {*history.claims, *history.spent_claims(), *chosen[:-1]}
        self.unchosen_claims = self.taken_claims.difference(chosen)
        self.unsound = [n for n, each in history.choices.items() if not self._is_sound(n, each)]
        # The rule cannot be followed past a choice that is lost or damaged. The audit names it.
        has_gap = list(history.choices) != list(range(1, len(self.choices) + 1))
        is_damaged = any(name.startswith(CHOICES) for name in history.broken)
        self.is_intact = not (has_gap or is_damaged or self.unchosen_claims or self.unsound)

    @property
    def pending_claim(self) -> int | None:
        """The claim of the latest choice, until an allocation takes it."""
        last = self.choices[-1]["claim"] if self.choices else None
        return None if last in self.taken_claims else last

    @property
    def is_running(self) -> bool:
        taken = self.history.claims.get(self.choices[-1]["claim"]) if self.choices else None
        return taken is not None and taken["allocation"] in self.history.running_allocations

    @cached_property
    def is_over(self) -> bool:
        if not self._may_choose:
            return False
        if len(self.choices) >= self.space.max_runs:
            return True
        return self.design.conclude(self.space, self._runs_so_far).finished

    @cached_property
    def wanted_claim(self) -> int | None:
        """The claim that would run next if time were no object. None while a run goes on."""
        choice = self.next_choice(None)
        return choice["claim"] if choice else self.pending_claim

    def next_choice(self, seconds_left: float | None) -> Choice | None:
        """The choice to record now. None until the latest has had its run, or if time is short."""
        if not self._may_choose or self.is_over:
            return None
        return self.choice_after(self._runs_so_far, seconds_left)

    def choice_after(self, runs: Sequence[Run], seconds_left: float | None) -> Choice | None:
        """What the design chooses when it knows only these runs of the first choices."""
        if len(runs) >= self.space.max_runs:
            return None
        if (wanted := self.design.next_slot(self.space, runs, seconds_left)) is None:
            return None
        earlier = [each["claim"] for each in self.choices[: len(runs)]]
        choice = {
            "rule_version": self.design.rule_version,
            "claim": claim_for(self._sealed, earlier, wanted),
            **wanted._replace(seconds_left=seconds_left)._asdict(),
            "previous": runs[-1].result._asdict() if runs else None,
        }
        return cast(Choice, as_stored(choice))

    def runs_before(self, number: int) -> list[Run]:
        """The runs before choice `number`, with their results as the choices recorded them."""
        pairs = zip(self.choices, self.choices[1:number], strict=False)
        return [_run(choice, SlotResult(**after["previous"] or {})) for choice, after in pairs]

    def probe_orders(self, number: int, seconds_left: float | None) -> ProbeOrders | None:
        """The orders of choice `number`, for a run that starts with this much time left.

        A choice may have been left by an allocation that died, and had another deadline.
        """
        choice = self.choices[number - 1]
        orders, then = choice.get("probe_orders"), choice.get("seconds_left")
        if not orders or seconds_left is None or then is None or seconds_left == then:
            return orders
        now = self.choice_after(self.runs_before(number), seconds_left)
        if now and now.get("settings") == choice.get("settings") and (new := now["probe_orders"]):
            return new
        # What was to be left for the later runs must still be left.
        seconds = max(0, orders["seconds"] - max(0, then - seconds_left))
        aim_seconds = min(orders.get("aim_seconds", seconds), seconds)
        return {**orders, "seconds": seconds, "aim_seconds": aim_seconds}

    def conclusion(self) -> Conclusion:
        """What the runs that have ended show. Broken records of the choices show nothing."""
        ended = self.runs if self.is_intact else []
        if ended and not self._may_choose and ended[-1].result.seconds is None:
            ended = ended[:-1]
        found = self.design.conclude(self.space, ended)
        if found.finished == self.is_over:
            return found
        ending = Ending.ANSWERED if found.configuration_id else Ending.UNRESOLVED
        if self.is_over:
            return replace(found, ending=ending, wanted="", seconds_needed=None)
        return replace(found, ending=Ending.UNFINISHED)

    @property
    def _may_choose(self) -> bool:
        return self.is_intact and self.pending_claim is None and not self.is_running

    @property
    def _runs_so_far(self) -> list[Run]:
        return [*self.runs_before(len(self.choices)), *self.runs[-1:]]

    def _is_sound(self, number: int, choice: Choice) -> bool:
        """Whether a choice meets the conditions that hold under every version of the rule."""
        choices, previous = self.history.choices, choice["previous"] or {}
        if number == 1:
            follows = not previous
        else:
            has_result = {*FIRST_RESULT_FIELDS} <= previous.keys() <= {*SlotResult._fields}
            before = choices.get(number - 1)
            follows = has_result and (not before or _slot_of(previous) == _slot_of(before))
        claims = self.history.plan.claims[choice["claim"] : choice["claim"] + 1]
        is_its_claim = [(c.runs[0].configuration_id, c.seed) for c in claims] == [_slot_of(choice)]
        is_new = all(
            other["claim"] != choice["claim"] for n, other in choices.items() if n < number
        )
        has_rule = 1 <= choice["rule_version"] <= self.design.rule_version
        return follows and is_its_claim and is_new and has_rule


def as_stored(value: Any) -> Any:
    """The value as it reads back from a record, with lists for tuples and text for enums."""
    return json.loads(json.dumps(value))


def _run(choice: Mapping[str, Any], result: SlotResult) -> Run:
    chosen = NextSlot(**{key: choice[key] for key in NextSlot._fields if key in choice})
    return Run(chosen, result, choice["rule_version"])


def _slot_of(record: Mapping[str, Any]) -> tuple[str, int]:
    return record["configuration_id"], record["seed"]
