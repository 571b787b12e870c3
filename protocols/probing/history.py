"""What a search tells the rule of probing between start-ups, and what it gets back."""

from __future__ import annotations

from typing import Any, NamedTuple

from .records import ProbeLog, ProbeOrders, Settings

SPEED, RESPONSE_LENGTH = "tokens_per_second", "max_response_length"  # the goals


class ProbeSpace(NamedTuple):
    """What a search may try. The last four fields are the protocol's `search.probes`."""

    goal: str
    limit_mib: float
    capacity_mib: float
    on_gpus: bool
    starts: list[Settings]
    held: list[str]
    values: dict[str, list[Any]]
    restarts: dict[str, list[Any]]


class NextStartup(NamedTuple):
    """A start-up to run: its columns beyond the baseline's, and what it is to find out."""

    settings: Settings
    orders: ProbeOrders


class Startup(NamedTuple):
    """A start-up that was to probe, and how it ended."""

    settings: Settings
    log: ProbeLog | None
    out_of_memory: bool = False
    cache_too_small: bool = False
    failed_stage: str | None = None
    seconds: float | None = None
    interrupted: bool = False  # by a fault that was not its own, so no probe is to blame


class Proof(NamedTuple):
    """A run of advised changes that showed whether they fit."""

    changes: Settings
    fits: bool
    peak_mib: float | None = None
    failed_stage: str | None = None
    stage_peaks_mib: dict[str, float] | None = None
    stage_seconds: dict[str, float] | None = None
    cache_too_small: bool = False


class LossEffect(NamedTuple):
    """An update whose split changes the gradient, or was not shown to leave it alone."""

    stage: str
    gradient_difference: float | None  # as a share of its norm; None if it was not measured
    changed: bool  # the advice changes the split all the same
    loss_settings: Settings  # by verl's key, for the reason and the setting that would free it


class Advice(NamedTuple):
    """The settings to prove."""

    changes: Settings  # only the columns that differ from the script's; none if its own are best
    own_fits: bool | None  # None if the probes leave it open
    peak_mib: float | None  # expected at the worst case
    loss_effects: list[LossEffect]
