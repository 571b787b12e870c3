"""The plan: a protocol's configurations and seeds, as claims in a balanced random order."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ..configuration import Configuration, Row, complete
from ..designs import DESIGNS, Design
from ..errors import InputError, Problem, refuse
from ..schema import Protocol
from ..search.candidates import MAX_CANDIDATES
from .randomization import balanced_orders, balanced_subsets, shuffled
from .search_space import most_runs

MAX_CLAIMS = 100_000
DEFAULT_INTERVAL_MS = 100


@dataclass(frozen=True)
class PlannedRun:
    """One run of a claim."""

    configuration_id: str
    gpu_count: int
    ordinals: tuple[int, ...]  # positions among the allocation's GPUs


@dataclass(frozen=True)
class Claim:
    """What an allocation takes at once: one seed of one configuration, or of a pair."""

    index: int
    seed: int
    workload_id: str
    runs: tuple[PlannedRun, ...]


@dataclass(frozen=True)
class Plan:
    """A checked protocol with its configurations and its claims."""

    name: str
    path: Path  # absolute; the protocol's relative paths start at its folder
    content: bytes
    protocol_sha256: str
    protocol: Protocol
    configurations: dict[str, Row]
    claims: list[Claim]
    warnings: list[str]
    open_slots: int = 0  # a search may add this many claims, whose settings its choices give

    @property
    def complete_rows(self) -> list[Configuration]:
        """The configurations of a protocol that has no `script`, so that every column is there."""
        return list(map(complete, self.configurations.values()))

    @property
    def design(self) -> Design:
        return DESIGNS[self.protocol.design]

    @property
    def run_count(self) -> int:
        return sum(len(claim.runs) for claim in self.claims)

    @property
    def pair_count(self) -> int:
        return len(self.claims) if self.protocol.runs_per_claim == 2 else 0

    @property
    def one_allocation(self) -> bool:
        return self.protocol.one_allocation

    @property
    def most_runs(self) -> int:
        """How many runs may take place. An adaptive design runs only some of its slots."""
        return self.open_slots if self.design.is_adaptive else self.run_count

    @property
    def most_allocations(self) -> int:
        """How many jobs a submission queues at most."""
        return 1 if self.one_allocation else self.most_runs // self.protocol.runs_per_claim

    @property
    def most_at_once(self) -> int:
        """How many allocations may run together. An adaptive design waits for each result."""
        cap = self.protocol.resource_cap
        return 1 if self.design.is_adaptive else cap.max_concurrent_allocations

    @property
    def max_reserved_gpu_hours(self) -> float:
        cap = self.protocol.resource_cap
        minutes = self.most_allocations * cap.wall_minutes_per_allocation
        hours = self.protocol.allocation_gpus * minutes / 60
        # A search with a deadline ends its job when it reaches the cap.
        return min(hours, cap.maximum_reserved_gpu_hours) if self.one_allocation else hours


def count_open_slots(protocol: Protocol, configuration_count: int) -> int:
    """Any run of a search may need an open slot, so it has one for each."""
    is_adaptive = DESIGNS[protocol.design].is_adaptive
    return most_runs(protocol, configuration_count) if is_adaptive else 0


def check_claim_limit(protocol: Protocol, configuration_count: int) -> None:
    if DESIGNS[protocol.design].is_adaptive and configuration_count > MAX_CANDIDATES:
        cause = f"are {configuration_count:,}, over a search's limit of {MAX_CANDIDATES:,}."
        raise InputError(Problem("configurations", cause, "use a coarser grid."))
    count = configuration_count // protocol.runs_per_claim * len(protocol.evaluation_seeds)
    if count > MAX_CLAIMS:
        cause = f"make {count:,} claims, over the limit of {MAX_CLAIMS:,}."
        raise InputError(Problem("configurations and evaluation_seeds", cause, "split the study."))


def plan_claims(protocol: Protocol, configurations: Iterable[Row]) -> list[Claim]:
    # The rows are sorted, so that their order in the protocol has no effect on the plan.
    rows = sorted(configurations, key=lambda row: row.configuration_id)
    framework, extra = protocol.framework, {name for row in rows for name in row.model_extra or ()}
    has_own_settings = framework.is_users_command or not extra.isdisjoint(framework.own_columns)
    groups = DESIGNS[protocol.design].groups(rows, has_own_settings)
    refuse(_skipping_problems(protocol, groups))
    units = [(seed, group) for group in groups for seed in _seeds_of(group[0], protocol)]
    strata = [(group[0].workload_id, group[0].configuration_id) for _, group in units]
    smaller_first = balanced_orders(strata, protocol.order_seed)
    subsets = iter(draw_ordinals(protocol, [row.gpu_count for _, group in units for row in group]))
    arranged = []
    for (seed, group), ascending in zip(units, smaller_first, strict=True):
        runs = tuple(PlannedRun(r.configuration_id, r.gpu_count, next(subsets)) for r in group)
        arranged.append((seed, group[0].workload_id, runs if ascending else runs[::-1]))
    order = shuffled(range(len(units)), protocol.acquisition_seed, "acquisition")
    return [Claim(index, *arranged[position]) for index, position in enumerate(order)]


def draw_ordinals(protocol: Protocol, gpu_counts: Iterable[int]) -> list[tuple[int, ...]]:
    """Draw the GPUs of runs of these sizes. A run gets the same GPU positions on every node."""
    nodes, per_node = protocol.allocation_nodes, protocol.gpus_per_node
    sizes = [count // nodes for count in gpu_counts]
    return [
        tuple(node * per_node + ordinal for node in range(nodes) for ordinal in subset)
        for subset in balanced_subsets(sizes, per_node, protocol.subset_seed)
    ]


def _seeds_of(row: Row, protocol: Protocol) -> list[int]:
    skipped = protocol.skipped_seeds.get(row.configuration_id, ())
    return sorted(set(protocol.evaluation_seeds).difference(skipped))


def _skipping_problems(protocol: Protocol, groups: list[list[Row]]) -> Iterator[Problem]:
    """Check `skipped_seeds`. Seeds that the protocol lacks, as in a smoke test, are ignored."""
    seeds = set(protocol.evaluation_seeds)
    skipping = [name for name, own in protocol.skipped_seeds.items() if seeds.intersection(own)]
    if not skipping:
        return
    group_of = {row.configuration_id: group for group in groups for row in group}
    for name in skipping:
        place = f"skipped_seeds.{name}"
        left = [_seeds_of(row, protocol) for row in group_of.get(name, ())]
        if DESIGNS[protocol.design].is_adaptive:
            cause = "cannot be in a search, whose answer needs every seed."
            yield Problem(place, cause, "remove it.")
        elif not left:
            yield Problem(place, "is not a configuration.", "remove or rename it.")
        elif left[0] != left[-1]:
            fix = 'make them agree, or set design to "single".'
            yield Problem(place, "differs between the two configurations of a pair.", fix)
        elif not left[0]:
            yield Problem(place, "leaves no seed to run.", "remove the configuration instead.")
