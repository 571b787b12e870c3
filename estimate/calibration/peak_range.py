"""The range of a run's peak: its floor and ceiling, corrected, under every release it may have."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..memory.case import Case
from ..memory.moments import Moments, startup_check_mib
from ..memory.overheads import Constants
from .bounds import arithmetic_floor, calibrated_floor, ceiling
from .corrections import Shift
from .coverage import Departure
from .doubts import combined

_UNRETURNED_SHARE = 0.5  # of free blocks: the allocator can return only segments that are all free


class PeakRange(NamedTuple):
    """The bounds of a run's peak, and of what its KV cache has beyond one sequence."""

    lower_mib: float
    upper_mib: float
    least_kv_spare_mib: float
    most_kv_spare_mib: float


def is_strict(case: Case, departures: Sequence[Departure]) -> bool:
    """Whether the question is the peak that NVML will show, and not just whether the run trains.

    Outside what was measured, nothing tells how far torch's cache grows into free memory.
    """
    return bool(case.row.margin_limit_mib) or not departures


def peak_range(
    case: Case,
    constants: Constants,
    allowance_mib: float,
    departures: Sequence[Departure],
    shifts: Sequence[Shift],
) -> PeakRange:
    if not is_strict(case, departures):
        constants = constants._replace(cached_share=_UNRETURNED_SHARE)
    doubt = combined(each.doubt for each in departures)
    upper_shifts, lower_shifts = [x.upper_mib for x in shifts], [x.lower_mib for x in shifts]

    def in_one_release(case: Case) -> PeakRange:
        high = ceiling(case, constants, doubt)
        upper = max(shifted(high.moments, upper_shifts)) + allowance_mib
        if departures:
            low = arithmetic_floor(case, doubt)
            lower = max(low.moments)
        else:
            low = calibrated_floor(case, constants)
            lower = max(shifted(low.moments, lower_shifts)) - allowance_mib

        # The engine's refusal to start is about the whole device, whatever the margin limit.
        most_checked = startup_check_mib(case, high.sizes) + doubt.context_mib + allowance_mib
        least_checked = startup_check_mib(case, low.sizes) - allowance_mib
        if most_checked > case.capacity_mib:
            upper = max(upper, most_checked)
        if least_checked > case.capacity_mib:
            lower = max(lower, least_checked)

        least_spare, most_spare = sorted(each.kv_spare_mib for each in (low, high))
        if doubt.may_save:
            return PeakRange(0, upper, least_spare, math.inf)
        return PeakRange(lower, upper, least_spare, most_spare)

    ranges = map(in_one_release, (case, *case.under_other_releases()))
    lower, upper, least_spare, most_spare = zip(*ranges, strict=True)
    return PeakRange(min(lower), max(upper), min(least_spare), max(most_spare))


def shifted(moments: Moments, offsets: Sequence[float]) -> Moments:
    """Add an offset to each moment. A moment that the run lacks stays at 0."""
    return Moments(
        *(mib + offset if mib else 0 for mib, offset in zip(moments, offsets, strict=True))
    )
