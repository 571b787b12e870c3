"""How long an allocation may go on: its wall limit, and the campaign's GPU-hour cap."""

import time

from ...protocols import timing
from ...protocols.vocabulary import Reason
from ...results.audit.costs import allocation_costs
from ...results.store.campaign import Campaign
from ...results.store.history import History, job_key_of
from ...slurm.squeue import job_times, own_job_id
from ..nodes.session import AllocationEndsError


class Deadlines:
    """Decides whether another run may start."""

    def __init__(self, campaign: Campaign, number: int, started_monotonic: float) -> None:
        cap, job_id = campaign.plan.protocol.resource_cap, own_job_id()
        end = started_monotonic + timing.wall_seconds(cap)
        if job_id and (job_end := job_times(job_id).ends_monotonic) is not None:
            end = min(end, job_end)  # the job may have less than the protocol asks
        self._campaign, self._number, self._started = campaign, number, started_monotonic
        self._last_run_ends = end - timing.closing_seconds(cap, on_slurm=job_id is not None)

    def require_time_for_a_run(self) -> None:
        needed = timing.run_seconds(self._campaign.plan.protocol.resource_cap)
        # The budget is worked out each time, as allocations that end early leave more of it.
        budget_ends = self._started + budget_seconds(self._campaign, self._number)
        deadlines = {Reason.NO_TIME_LEFT: self._last_run_ends, Reason.OVER_CAP: budget_ends}
        for reason, deadline in deadlines.items():
            if (left := max(0, deadline - time.monotonic())) < needed:
                detail = f"A run may need {needed:g} s; {left:.0f} s were left."
                raise AllocationEndsError(reason, detail)


def budget_seconds(campaign: Campaign, number: int | None = None) -> float:
    """How long allocation `number`, or a new one, may last under the GPU-hour cap."""
    protocol = campaign.plan.protocol
    wall = timing.wall_seconds(protocol.resource_cap)
    total = protocol.resource_cap.maximum_reserved_gpu_hours * 3600 / protocol.allocation_gpus
    if number and number * wall <= total + 1e-6:
        return wall  # the cap holds even if every earlier allocation used its whole wall time
    history = History(campaign)
    own = history.allocations.get(number or 0)
    own_job = job_key_of(own) if own and own["job_id"] else None
    history.accounts_by_key.pop(own_job or "", None)
    history.allocations = {
        n: allocation
        for n, allocation in history.allocations.items()
        if (not number or n < number) and job_key_of(allocation) != own_job
    }
    for cost in allocation_costs(history):
        # An allocation that may still be running, or whose end is unknown, is charged in full.
        measured = cost.state != "running" and (cost.seconds is not None or cost.least_seconds)
        total -= cost.least_seconds if measured else wall
    return total
