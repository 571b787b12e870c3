"""A campaign at one moment: its slots, labels and costs."""

from dataclasses import asdict, dataclass, field
from typing import Any

from ...protocols.errors import Problem
from ...protocols.planning.plan import Plan
from ..store.campaign import Campaign
from ..store.history import History
from ..store.records import Stop
from .comparisons import MethodScore, PairedDifference, paired_differences, score_method
from .costs import AllocationCost, Costs, allocation_costs, total_costs
from .slots import LabelledConfiguration, Slot, label_configurations


@dataclass
class Summary:
    campaign: Campaign
    configurations: list[LabelledConfiguration]
    slots: list[Slot]
    costs: Costs
    allocations: list[AllocationCost]
    predictions: dict[str, MethodScore]
    paired_differences: list[PairedDifference]
    stops: list[Stop]
    stopped: bool
    untaken_claims: list[int]
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.problems

    @property
    def plan(self) -> Plan:
        return self.campaign.plan

    @property
    def rehearsal(self) -> bool:
        return self.campaign.rehearsal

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
            "configurations": [vars(row) | simulated for row in self.configurations],
            "slots": [vars(slot) | simulated for slot in self.slots],
            "costs": vars(self.costs),
            "allocations": [vars(allocation) for allocation in self.allocations],
            "predictions": {method: vars(score) for method, score in self.predictions.items()},
            "paired_differences": [vars(pair) for pair in self.paired_differences],
            "stopped": self.stopped,
            "stops": self.stops,
            "untaken_claims": self.untaken_claims,
        }


def summarize(history: History, slots: list[Slot]) -> Summary:
    campaign, plan = history.campaign, history.campaign.plan
    labels = label_configurations(slots, plan.configurations, plan.protocol.memory_margin_limit_mib)
    allocations = allocation_costs(history)
    return Summary(
        campaign=campaign,
        configurations=labels,
        slots=slots,
        costs=total_costs(history, slots, allocations),
        allocations=allocations,
        predictions={name: score_method(p, labels) for name, p in campaign.predictions.items()},
        paired_differences=paired_differences(slots),
        stops=list(history.stops.values()),
        stopped=history.stop is not None,
        untaken_claims=[claim.index for claim in plan.claims if claim.index not in history.claims],
    )
