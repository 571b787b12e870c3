"""Cut a run into visits, each one stage within one step, and find each visit's own peak.

A stage often begins with the memory of the stage before it, which is released a moment later. That
memory would hide the growth of a lower stage, so each visit is read in three parts. Only their
lowest and highest samples matter, which a condensed trace keeps exactly.
"""

import math
from collections.abc import Sequence

import numpy as np

from ...monitors.trace.read import Floats, Trace

_PART_STARTS = np.array([0, 0.2, 0.6])  # as shares of a visit's time
_SAME_LEVEL = 1.01  # readings within this ratio of each other


def visit_bounds(cuts_seconds: Sequence[float], end_seconds: float) -> Floats:
    """The start of each visit and the end of the last, from the times of stages and steps."""
    return np.unique([*cuts_seconds, math.nextafter(max(end_seconds, *cuts_seconds), math.inf)])


def part_bounds(visits_seconds: Floats) -> Floats:
    """The start of each part of these visits, and the end of the last."""
    starts = visits_seconds[:-1, None] + np.diff(visits_seconds)[:, None] * _PART_STARTS
    return np.append(starts, visits_seconds[-1])


def own_peaks_mib(trace: Trace, visits_seconds: Floats, continues: Sequence[bool]) -> Floats:
    """Each visit's peak on each device, or NaN if no sample is its own.

    `continues` marks the visits that follow one of the same stage, and so inherit nothing.
    """
    lows, highs = _part_ranges_mib(trace, part_bounds(visits_seconds))
    # For each part, find each device's highest reading in the nearest earlier part that has one.
    shifted = np.vstack([np.full(highs.shape[1], np.nan), highs[:-1]])
    known_rows = np.where(np.isnan(shifted), 0, np.arange(len(shifted))[:, None])
    before = np.take_along_axis(shifted, np.maximum.accumulate(known_rows), axis=0)
    by_part = -1, len(_PART_STARTS), trace.used_mib.shape[1]
    lows, highs, before = (values.reshape(by_part) for values in (lows, highs, before))
    inherited, is_sampled = before[:, :1], ~np.isnan(highs)

    is_own = ~(highs <= before * _SAME_LEVEL)  # it rose, or nothing came before
    is_own[np.array(continues)] = True
    has_fallen = lows[:, 0] * _SAME_LEVEL < highs[:, 0]
    is_own[:, 1] |= has_fallen & (highs[:, 1] >= lows[:, 0])  # and falls no further
    # What is still held in the last part is the stage's own, unless that is its first reading.
    sampled_parts = is_sampled.cumsum(axis=1)
    is_last = sampled_parts == sampled_parts[:, -1:]
    is_own |= is_last & ((sampled_parts > 1) | (highs * _SAME_LEVEL < inherited))
    is_own = np.logical_or.accumulate(is_own & is_sampled, axis=1)
    return np.asarray(np.fmax.reduce(np.where(is_own, highs, np.nan), axis=1))


def _part_ranges_mib(trace: Trace, bounds_seconds: Floats) -> tuple[Floats, Floats]:
    """Each part's lowest and highest reading of each device. NaN where there is none."""
    firsts = np.maximum.accumulate(np.searchsorted(trace.seconds, bounds_seconds))
    padded = np.vstack([trace.used_mib, np.full(trace.used_mib.shape[1], np.nan)])
    lows, highs = (pick.reduceat(padded, firsts)[:-1] for pick in (np.fmin, np.fmax))
    is_empty = np.diff(firsts) == 0
    lows[is_empty] = highs[is_empty] = np.nan
    return lows, highs
