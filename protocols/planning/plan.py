"""The plan: a protocol's configurations and seeds, as claims in a balanced random order."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ..configuration import Configuration
from ..designs import DESIGNS
from ..errors import InputError, Problem
from ..schema import Protocol
from .randomization import balanced_orders, balanced_subsets, shuffled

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
    """The work of one allocation: one seed of one configuration, or of a pair."""

    index: int
    seed: int
    workload_id: str
    runs: tuple[PlannedRun, ...]


@dataclass(frozen=True)
class Plan:
    """A checked protocol, expanded."""

    name: str
    path: Path  # absolute; the protocol's relative paths start at its folder
    content: bytes
    protocol_sha256: str
    protocol: Protocol
    configurations: dict[str, Configuration]
    claims: list[Claim]
    warnings: list[str]

    @property
    def run_count(self) -> int:
        return sum(len(claim.runs) for claim in self.claims)

    @property
    def pair_count(self) -> int:
        return len(self.claims) if self.protocol.runs_per_claim == 2 else 0

    @property
    def max_reserved_gpu_hours(self) -> float:
        minutes = self.protocol.resource_cap.wall_minutes_per_allocation
        return len(self.claims) * self.protocol.allocation_gpus * minutes / 60


def check_claim_limit(protocol: Protocol, configuration_count: int) -> None:
    count = configuration_count // protocol.runs_per_claim * len(protocol.evaluation_seeds)
    if count > MAX_CLAIMS:
        cause = f"make {count:,} claims, over the limit of {MAX_CLAIMS:,}."
        raise InputError(Problem("configurations and evaluation_seeds", cause, "split the study."))


def plan_claims(protocol: Protocol, configurations: Iterable[Configuration]) -> list[Claim]:
    # Sorted, so that the seeds alone decide the plan and the order of rows does not.
    rows = sorted(configurations, key=lambda row: row.configuration_id)
    groups = DESIGNS[protocol.design].groups(rows, protocol.trainer_description.is_users_command)
    units = [(seed, group) for group in groups for seed in sorted(protocol.evaluation_seeds)]
    strata = [(group[0].workload_id, group[0].configuration_id) for _, group in units]
    smaller_first = balanced_orders(strata, protocol.order_seed)
    sizes = [row.gpu_count for _, group in units for row in group]
    subsets = iter(balanced_subsets(sizes, protocol.allocation_gpus, protocol.subset_seed))
    arranged = []
    for (seed, group), ascending in zip(units, smaller_first, strict=True):
        runs = tuple(PlannedRun(r.configuration_id, r.gpu_count, next(subsets)) for r in group)
        arranged.append((seed, group[0].workload_id, runs if ascending else runs[::-1]))
    order = shuffled(range(len(units)), protocol.acquisition_seed, "acquisition")
    return [Claim(index, *arranged[position]) for index, position in enumerate(order)]
