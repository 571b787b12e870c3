"""What the protocols that rlvram writes ask for, unless the user or the script says otherwise."""

import math
from typing import Any

from ...protocols.timing import MINUTES_AROUND_RUNS

PAYLOAD_SECONDS = 1500  # as in the published host-capacity protocol
CPUS_PER_GPU = 16
HOST_MIB_PER_GPU = 96 * 1024


def reserved_gpu_hours(claims: int, gpus: int, wall_minutes: int) -> float:
    """The most that these claims can reserve, rounded up to a hundredth of a GPU-hour."""
    return math.ceil(claims * gpus * wall_minutes * 100 / 60) / 100


def resource_cap(
    claims: int, gpus: int, payload_seconds: int = PAYLOAD_SECONDS, runs_per_claim: int = 1
) -> dict[str, Any]:
    """A protocol's `resource_cap` that covers every claim, each with time for all its runs."""
    wall_minutes = math.ceil(runs_per_claim * payload_seconds / 60) + MINUTES_AROUND_RUNS
    return {
        "payload_timeout_seconds": payload_seconds,
        "wall_minutes_per_allocation": wall_minutes,
        "maximum_reserved_gpu_hours": reserved_gpu_hours(claims, gpus, wall_minutes),
    }
