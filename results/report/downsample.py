"""Thin a long series for drawing, without hiding a peak, a trough or a gap."""

from itertools import pairwise

import numpy as np

from ...monitors.trace import Floats

BUCKETS = 400  # about two pixels each


def downsample(x: Floats, y: Floats, buckets: int = BUCKETS) -> tuple[Floats, Floats]:
    """Real samples only: the ends, and each bucket's highest, lowest and first missing one."""
    if len(x) <= 2 * buckets:
        return x, y
    starts = np.searchsorted(x, np.linspace(x[0], x[-1], buckets, endpoint=False))
    kept = {0, len(x) - 1}
    for start, end in pairwise(np.unique([0, *starts, len(x)])):
        missing = np.isnan(y[start:end])
        if missing.any():
            kept.add(start + missing.argmax())
        if not missing.all():
            kept |= {start + np.nanargmax(y[start:end]), start + np.nanargmin(y[start:end])}
    indices = sorted(kept)
    return x[indices], y[indices]


def break_at_gaps(x: Floats, y: Floats, longest: float) -> tuple[Floats, Floats]:
    """A line must not claim to know what happened in a gap."""
    after = np.flatnonzero(np.diff(x) > longest) + 1
    return np.insert(x, after, (x[after - 1] + x[after]) / 2), np.insert(y, after, np.nan)


def isolated(y: Floats) -> list[int]:
    """Samples between two gaps, which a line alone would leave out."""
    missing = np.concatenate([[True], np.isnan(y), [True]])
    return [int(i) for i in np.flatnonzero(missing[:-2] & ~missing[1:-1] & missing[2:])]


def merge_spans(spans: list[tuple[float, float]], closest: float) -> list[tuple[float, float]]:
    """Join (start, end) spans, in order, that the eye could not tell apart."""
    merged: list[tuple[float, float]] = []
    for start, end in spans:
        if merged and start - merged[-1][1] < closest:
            start = merged.pop()[0]
        merged.append((start, end))
    return merged
