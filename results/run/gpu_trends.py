"""The trend of peaks on many GPUs, where a fuller GPU may hide one that grows.

The highest peak of each step is always fitted. Every further fit takes time and is a chance of a
false alarm, so a single GPU is fitted only if it first passes a quick and stricter test.
benchmarks/growth.py measures the false alarms and the errors.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...monitors.trace.read import Floats
from .trend import LEAST_STEPS, MAD_TO_DEVIATION, fit_growth, stretches

_MOST_FITTED_GPUS = 4
# Each quarter of a stretch of steps must lie above the one before by both of these.
_LEAST_RISE_IN_NOISES = 2.5
_LEAST_RISE_OF_ROOM = 0.01


@dataclass(frozen=True)
class GpuPeaks:
    """One row a step, in rising order, and one column a GPU. NaN where a GPU has no sample."""

    steps: Floats
    mib: Floats

    def by_step(self, column: int | None = None) -> dict[int, float]:
        """One GPU's peaks, or else the fullest one's in each step."""
        mib = np.fmax.reduce(self.mib, axis=1) if column is None else self.mib[:, column]
        is_known = ~np.isnan(mib)
        steps = self.steps[is_known].astype(int)
        return dict(zip(steps.tolist(), mib[is_known].tolist(), strict=True))


class Trend(NamedTuple):
    """What `fit_growth` gives, and for which GPU."""

    mib_per_step: float | None
    limit_step: int | None
    column: int | None  # None for the fullest GPU of each step


def fit_gpus(peaks: GpuPeaks, limit_mib: float, latest_step: int = 0) -> Trend:
    """The trend of the growing GPU that passes the limit first, or else that grows most."""
    fullest_mib = peaks.by_step()
    fullest = Trend(*fit_growth(fullest_mib, limit_mib, latest_step), None)
    trends = [fullest]
    for column in _rising_columns(peaks, limit_mib)[:_MOST_FITTED_GPUS]:
        if (own_mib := peaks.by_step(column)) != fullest_mib:
            trends.append(Trend(*fit_growth(own_mib, limit_mib, latest_step), column))
    first = min(
        (trend for trend in trends if (trend.mib_per_step or 0) > 0),
        key=lambda trend: (trend.limit_step or math.inf, -(trend.mib_per_step or 0)),
        default=fullest,
    )
    # A limit that has been passed stays so, even by a GPU that does not grow.
    has_passed = fullest.limit_step in fullest_mib
    return first._replace(limit_step=fullest.limit_step) if has_passed else first


def _rising_columns(peaks: GpuPeaks, limit_mib: float) -> list[int]:
    """The GPUs that rise clearly throughout some stretch of latest steps, the most urgent first."""
    steps, mib = peaks.steps[1:], peaks.mib[1:]  # the first step holds the start-up
    if len(steps) < LEAST_STEPS or mib.shape[1] == 1:
        return []
    changes = np.diff(mib, axis=0)
    noise_mib = _medians(np.abs(changes - _medians(changes))) * MAD_TO_DEVIATION / math.sqrt(2)
    # Over a few steps, one GPU of many looks quiet by chance.
    noise_mib = np.fmax(noise_mib, _medians(noise_mib[:, None]))
    latest_rows = len(mib) - 1 - np.isnan(mib[::-1]).argmin(axis=0)
    room_mib = np.maximum(0, limit_mib - mib[latest_rows, np.arange(mib.shape[1])])
    least_mib = np.fmax(_LEAST_RISE_IN_NOISES * noise_mib, _LEAST_RISE_OF_ROOM * room_mib)

    slopes = np.zeros(mib.shape[1])
    for count in (len(steps), *stretches(len(steps))):
        levels_mib = np.array([_medians(part) for part in np.array_split(mib[-count:], 4)])
        middles = np.array([part.mean() for part in np.array_split(steps[-count:], 4)])
        rises_mib = np.diff(levels_mib, axis=0)
        is_rising = (rises_mib > least_mib).all(axis=0)
        if is_rising.any() and count < len(steps):
            # A cache that is emptied now and then climbs only to where it has been before.
            is_rising &= ~(levels_mib[-1] <= _quantiles(mib[:-count], 0.98) + least_mib)
        least_slopes = (rises_mib / np.diff(middles)[:, None]).min(axis=0)
        slopes = np.maximum(slopes, np.where(is_rising, least_slopes, 0))
    rising: list[int] = np.flatnonzero(slopes).tolist()
    return sorted(rising, key=lambda column: (room_mib[column] / slopes[column], -slopes[column]))


def _medians(rows: Floats) -> Floats:
    return _quantiles(rows, 0.5)


def _quantiles(rows: Floats, share: float) -> Floats:
    """Of each column's known values. np.nanquantile is far slower, and warns if there is none."""
    ranks = share * ((~np.isnan(rows)).sum(axis=0) - 1)
    neighbours = np.array([np.floor(ranks), np.ceil(ranks)], dtype=int)
    return np.asarray(np.take_along_axis(np.sort(rows, axis=0), neighbours, axis=0).mean(axis=0))
