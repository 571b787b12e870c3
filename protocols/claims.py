"""Expand configurations and seeds into claims, in a balanced random arrangement."""

import json
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from .configuration import DESCRIPTIONS, Configuration
from .errors import InputError, Problem, refuse
from .randomization import balanced_orders, balanced_subsets, shuffled
from .schema import Protocol

MAX_CLAIMS = 100_000

_shared_by_a_pair = operator.attrgetter(
    *(key for key in Configuration.model_fields if key not in (*DESCRIPTIONS, "gpu_count"))
)


@dataclass(frozen=True)
class PlannedRun:
    configuration_id: str
    gpu_count: int
    ordinals: tuple[int, ...]  # positions among the allocation's GPUs


@dataclass(frozen=True)
class Claim:
    index: int
    seed: int
    workload_id: str
    runs: tuple[PlannedRun, ...]


def check_claim_limit(protocol: Protocol, configuration_count: int) -> None:
    runs_in_a_claim = 2 if protocol.design == "paired" else 1
    count = configuration_count // runs_in_a_claim * len(protocol.evaluation_seeds)
    if count > MAX_CLAIMS:
        cause = f"make {count:,} claims, over the limit of {MAX_CLAIMS:,}."
        raise InputError(Problem("configurations and evaluation_seeds", cause, "split the study."))


def plan_claims(protocol: Protocol, configurations: Iterable[Configuration]) -> list[Claim]:
    # Sorted, so that the seeds alone decide the plan and the order of rows does not.
    rows = sorted(configurations, key=lambda row: row.configuration_id)
    groups = _pairs(protocol, rows) if protocol.design == "paired" else [[row] for row in rows]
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


def _pairs(protocol: Protocol, rows: Sequence[Configuration]) -> list[list[Configuration]]:
    alike: dict[object, list[Configuration]] = defaultdict(list)
    # Columns of the user's own are settings to their own command, and notes to any other trainer.
    own_settings = protocol.trainer_name == "command"
    for row in rows:
        own = json.dumps(row.model_extra, sort_keys=True) if own_settings else ""
        alike[_shared_by_a_pair(row), own].append(row)
    refuse(
        Problem(
            "configuration " + ", ".join(row.configuration_id for row in group[:4]),
            "does not form a pair: two rows whose settings differ only in gpu_count.",
            'give each setting exactly two GPU counts, or set design to "single".',
        )
        for group in alike.values()
        if len(group) != 2 or group[0].gpu_count == group[1].gpu_count
    )
    return [sorted(group, key=lambda row: row.gpu_count) for group in alike.values()]
