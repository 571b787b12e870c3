"""How an allocation's wall time is shared out."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:  # every run's supervisor imports this, and pydantic would slow its start
    from .schema import ResourceCap

TERM_GRACE_SECONDS = 15
CLEANUP_RESERVE_SECONDS = 20
# Slurm looks at time limits twice a minute, and sends the warning at the look before it is due.
SLURM_EARLY_SIGNAL_SECONDS = 30


def wall_seconds(cap: ResourceCap) -> int:
    return cap.wall_minutes_per_allocation * 60


def warning_seconds(cap: ResourceCap) -> int:
    """How long before the wall limit the scheduler sends USR2."""
    return min(30, wall_seconds(cap) // 6)


def run_seconds(cap: ResourceCap) -> float:
    """What must be left before the warning for a run to start."""
    return cap.payload_timeout_seconds + CLEANUP_RESERVE_SECONDS


def closing_seconds(cap: ResourceCap, on_slurm: bool) -> int:
    """The end of an allocation that no run may count on."""
    return warning_seconds(cap) + (SLURM_EARLY_SIGNAL_SECONDS if on_slurm else 0)
