"""A campaign at one moment: its slots, labels and costs."""

from dataclasses import asdict
from functools import cached_property
from typing import Any

from ...protocols.designs import AdaptiveDesign
from ...protocols.errors import Problem
from ..run.events import json_lines
from ..search.answer import Answer
from ..search.state import SearchState
from ..store.history import History
from ..store.records import SKIPPED
from .comparisons import paired_differences, score_method
from .costs import allocation_costs, total_costs
from .search_slots import mark_slots, search_answer, search_of
from .slots import Slot, label_configuration


class Summary:
    """What follows from a campaign's slots and history. An audit adds its problems and notes."""

    def __init__(self, history: History, slots: list[Slot]) -> None:
        self.campaign = history.campaign
        self.plan = plan = history.plan
        self.rehearsal = self.campaign.rehearsal
        self.slots = slots
        self.untaken_claims = [c.index for c in plan.claims if c.index not in history.claims]
        self.search: SearchState | None = None
        self.answer: Answer | None = None
        if isinstance(plan.design, AdaptiveDesign):
            self.search = search_of(plan.design, history, slots)
            self.answer = search_answer(self.search, slots)
            mark_slots(self.search, self.answer, slots)
            wanted = self.search.wanted_claim
            self.untaken_claims = [] if wanted is None else [wanted]
        self.slots_of: dict[str, list[Slot]] = {name: [] for name in plan.configurations}
        for slot in sorted(slots, key=lambda slot: not slot.counts):
            self.slots_of[slot.configuration_id].append(slot)
        limit = plan.protocol.memory_margin_limit_mib
        least_seeds = self.search.space.least_seeds if self.search else 0
        self.configurations = [
            label_configuration(*each, limit, least_seeds) for each in self.slots_of.items()
        ]
        self.allocations = allocation_costs(history)
        self.costs = total_costs(history, slots, self.allocations)
        self.predictions = {
            method: score_method(predictions, self.configurations)
            for method, predictions in self.campaign.predictions.items()
        }
        self.paired_differences = paired_differences(slots)
        self.stops = list(history.stops.values())
        self.stopped = history.stop is not None
        self.problems: list[Problem] = []
        self.notes: list[str] = []

    @property
    def ok(self) -> bool:
        return not self.problems

    @cached_property
    def skipped(self) -> list[str]:
        """The commands of the user's script that were skipped, by the run that got furthest."""
        folders = [slot.folder for slot in self.slots if slot.folder and self.plan.protocol.script]
        records = (json_lines(self.campaign.folder / folder / SKIPPED) for folder in folders)
        lists = ([str(line.get("skipped")) for _, line in lines] for lines in records)
        return max(lists, key=len, default=[])

    def as_json(self) -> dict[str, Any]:
        protocol = self.plan.protocol
        simulated = {"simulated": self.rehearsal}  # on each row too, as rows get copied out
        return {
            "ok": self.ok,
            "problems": [asdict(problem) for problem in self.problems],
            "notes": self.notes,
            "folder": str(self.campaign.folder),
            "name": self.plan.name,
            "protocol_sha256": self.plan.protocol_sha256,
            "rehearsal": self.rehearsal,
            "device": protocol.device,
            "device_capacity_mib": protocol.device_capacity_mib,
            "memory_margin_limit_mib": protocol.memory_margin_limit_mib,
            "answer": self.answer.as_json() if self.answer else None,
            "configurations": [vars(row) | simulated for row in self.configurations],
            "slots": [vars(slot) | simulated for slot in self.slots],
            "costs": vars(self.costs),
            "allocations": [vars(allocation) for allocation in self.allocations],
            "predictions": {method: vars(score) for method, score in self.predictions.items()},
            "paired_differences": [vars(pair) for pair in self.paired_differences],
            "skipped": self.skipped,
            "stopped": self.stopped,
            "stops": self.stops,
            "untaken_claims": self.untaken_claims,
        }
