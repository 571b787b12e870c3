"""How an allocation's time limit is divided between its runs, their cleanup and its shutdown."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:  # every run's supervisor imports this module, and pydantic would slow its start
    from .schema import Protocol, ResourceCap

TERM_GRACE_SECONDS = 15
CLEANUP_RESERVE_SECONDS = 20
# Slurm checks time limits twice a minute, and sends its warning at the last check before it is due.
SLURM_EARLY_SIGNAL_SECONDS = 30
# A wall limit that rlvram writes or advises adds this to the time limits of the claim's runs.
MINUTES_AROUND_RUNS = 5
# A search with a deadline starts no run with less time than this before the cleanup.
SHORTEST_RUN_SECONDS = 1


def wall_seconds(cap: ResourceCap) -> int:
    return cap.wall_minutes_per_allocation * 60


def warning_seconds(cap: ResourceCap) -> int:
    """How long before the wall limit the scheduler sends USR2."""
    return min(30, wall_seconds(cap) // 6)


def run_seconds(cap: ResourceCap) -> float:
    """The longest that one run may take, with its cleanup."""
    return cap.payload_timeout_seconds + CLEANUP_RESERVE_SECONDS


def least_run_seconds(protocol: Protocol) -> float:
    """The time that must be left to start a run. A search with a deadline shortens its runs."""
    if protocol.one_allocation:
        return SHORTEST_RUN_SECONDS + CLEANUP_RESERVE_SECONDS
    return run_seconds(protocol.resource_cap)


def closing_seconds(cap: ResourceCap, on_slurm: bool) -> int:
    """How long before the wall limit the last run must have ended."""
    return warning_seconds(cap) + (SLURM_EARLY_SIGNAL_SECONDS if on_slurm else 0)
