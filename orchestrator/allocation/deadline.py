"""When an allocation's runs must have ended: by its time limit, its job's, and the GPU-hour cap."""

import time
from dataclasses import dataclass

from ...protocols import timing
from ...protocols.schema import ResourceCap
from ...protocols.vocabulary import Reason
from ...results.store.campaign import Campaign
from ...results.store.files import numbered
from ...results.store.history import History
from ...results.store.records import SUBMISSIONS
from ...slurm.squeue import job_times, own_job_id
from ..nodes.session import AllocationEndsError
from .admission import budget_seconds


def submitted_cap(campaign: Campaign, submission: int | None) -> ResourceCap:
    """The protocol's limits, with the wall limit that the submission asked for."""
    cap = campaign.sealed_plan.protocol.resource_cap
    record = History(campaign).read(numbered(SUBMISSIONS, submission)) if submission else None
    if not (minutes := record and record.get("wall_minutes")):
        return cap
    return cap.model_copy(update={"wall_minutes_per_allocation": minutes})


def wall_ends(cap: ResourceCap, started_monotonic: float) -> float:
    """When this allocation is ended, by the monotonic clock. Slurm may allow less than the cap."""
    _, job_ends = job_times(job_id) if (job_id := own_job_id()) else (None, None)
    ends = started_monotonic + timing.wall_seconds(cap)
    return min(ends, job_ends or ends)


@dataclass(frozen=True)
class Deadline:
    """The time that one allocation has left."""

    campaign: Campaign
    number: int
    cap: ResourceCap
    started_monotonic: float

    def require_time_for_a_whole_run(self) -> None:
        needed = timing.run_seconds(self.cap)
        for reason, left in self._seconds_left().items():
            if left < needed:
                detail = f"A run may need {needed:g} s; {left:.0f} s were left."
                raise AllocationEndsError(reason, detail)

    def left_for_a_run(self) -> tuple[float, str]:
        """The seconds in which a run that starts now must end, and the limit that says so."""
        left = self._seconds_left()
        # This run may well last to the cap, and closing the allocation is charged too.
        by_cap, by_wall = left[Reason.OVER_CAP] - self._closing_seconds, left[Reason.NO_TIME_LEFT]
        # A submission shortens its wall limit to the whole minutes that the cap leaves.
        reason = Reason.OVER_CAP if by_cap < by_wall + 60 else Reason.NO_TIME_LEFT
        return round(min(by_cap, by_wall) - timing.CLEANUP_RESERVE_SECONDS, 1), reason.value

    @property
    def _closing_seconds(self) -> int:
        return timing.closing_seconds(self.cap, on_slurm=own_job_id() is not None)

    def _seconds_left(self) -> dict[str, float]:
        closing = self._closing_seconds
        # The budget is worked out each time, as allocations that end early leave more of it.
        deadlines = {
            Reason.NO_TIME_LEFT: wall_ends(self.cap, self.started_monotonic) - closing,
            Reason.OVER_CAP: self.started_monotonic + budget_seconds(self.campaign, self.number),
        }
        return {str(reason): max(0, at - time.monotonic()) for reason, at in deadlines.items()}
