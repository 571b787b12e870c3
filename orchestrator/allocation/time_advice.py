"""Say how long a search's run needs when it lacked time, and which limit to raise."""

import math

from ...protocols.search.findings import Conclusion
from ...protocols.search.runs import Purpose
from ...protocols.timing import MINUTES_AROUND_RUNS
from ...protocols.vocabulary import Reason
from ...results.run.evidence import read_evidence
from ...results.run.time_needed import duration, time_needed
from ..nodes.run import Run

# The advised time limit is this many times what a run is estimated to need, or needs at least.
_OVER_AN_ESTIMATE, _OVER_A_LOWER_BOUND = 1.25, 2


def minutes_to_allow(needed_seconds: float, is_estimate: bool) -> int:
    allowance = _OVER_AN_ESTIMATE if is_estimate else _OVER_A_LOWER_BOUND
    return math.ceil(allowance * needed_seconds / 60)


def after_timeout(run: Run) -> str:
    """The advice for a run that was ended at its time limit, or at the deadline."""
    had_seconds = needed_seconds = run.timeout_seconds or 0
    is_estimate = False
    # A start-up that probes does no whole steps from which to tell its pace.
    if run.purpose != Purpose.PROBE and (found := read_evidence(run.store, run.folder, True)):
        need = time_needed(found)
        needed_seconds, is_estimate = max(need.seconds, had_seconds), need.is_estimate
    return (
        f"The run of {run.configuration_id} needs {'about' if is_estimate else 'more than'} "
        f"{duration(needed_seconds)}, and had {duration(had_seconds)}. "
        + _fix(run.deadline, minutes_to_allow(needed_seconds, is_estimate))
    )


def before_run(found: Conclusion, seconds_left: float, deadline: str) -> str:
    """The advice for a search whose next run does not fit in the time that is left."""
    need = f"The search wants {found.wanted}, and needs" if found.wanted else "The search needs"
    left = duration(max(0, seconds_left))
    if found.seconds_needed is None:
        return f"{need} more than the {left} that were left. {_fix(deadline, None)}"
    fix = _fix(deadline, minutes_to_allow(found.seconds_needed, is_estimate=True))
    return f"{need} about {duration(found.seconds_needed)} to end. Only {left} were left. {fix}"


def _fix(deadline: str | None, run_minutes: int | None) -> str:
    if deadline == Reason.OVER_CAP:
        return "Raise --max-gpu-hours (in a protocol, maximum_reserved_gpu_hours)."
    if deadline is None:
        return f"Raise --run-minutes to {run_minutes} (in a protocol, payload_timeout_seconds)."
    least = f", of {run_minutes + MINUTES_AROUND_RUNS}m or more" if run_minutes else ""
    return f"Allow a longer time with --within{least} (in a protocol, wall_minutes_per_allocation)."
