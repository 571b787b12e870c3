"""Thin a long series for drawing, without hiding a peak, a trough or a gap."""

import numpy as np

from ....monitors.trace.read import Floats

BUCKETS = 300  # about two pixels each


def downsample(x: Floats, y: Floats, buckets: int = BUCKETS) -> tuple[Floats, Floats]:
    """Keep the ends, and each bucket's highest, lowest and first sample (or first gap)."""
    if len(x) <= 3 * buckets:
        return x, y
    bucket = np.searchsorted(np.linspace(x[0], x[-1], buckets, endpoint=False), x, side="right")
    firsts = np.flatnonzero(np.diff(bucket, prepend=-1))
    # Each order puts one of the three first in its bucket. NaN sorts last.
    chosen = (np.lexsort((key, bucket))[firsts] for key in (-y, y, ~np.isnan(y)))
    kept = np.unique(np.concatenate([[0, len(x) - 1], *chosen]))
    return x[kept], y[kept]


def break_at_gaps(x: Floats, y: Floats, longest: float) -> tuple[Floats, Floats]:
    """Insert a NaN into each gap longer than `longest`, so that no line is drawn across it."""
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
