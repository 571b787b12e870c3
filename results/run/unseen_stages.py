"""Find a stage that gaps in the trace hid, although each gap was short enough to be allowed."""

from collections import defaultdict
from statistics import fmean

import numpy as np

from ...monitors.trace.coverage import Coverage
from ...protocols.vocabulary import Stage
from .evidence import Evidence

_LEAST_SHARE = 0.5
# vLLM goes to sleep at the end of these stages. With LoRA, that blocks NVML every time.
_ENDING_IN_SLEEP = (Stage.INITIALIZING, Stage.ROLLOUT, Stage.VALIDATION)
_LEAST_SHARE_WITH_SLEEP = 0.1


def unseen_stage(evidence: Evidence, coverage: Coverage) -> str:
    """Why the peak of a stage is unknown; empty if each was sampled well in at least one step.

    A command that reports no stages counts as one stage.
    """
    interval_ms, events = evidence.launch["interval_ms"], evidence.events
    if not (holes := coverage.holes(interval_ms)):
        return ""
    starts, names = zip(*events.stage_changes, strict=True)
    times = np.array([*starts, max(starts[-1], evidence.ended["end_seconds"])])
    # The time spent in holes so far rises through each hole, and is flat between them.
    edges = np.ravel(holes)
    in_holes_so_far = np.cumsum([(0, end - start) for start, end in holes])
    lengths = np.diff(times)
    sampled = lengths - np.diff(np.interp(times, edges, in_holes_so_far))
    visits: dict[str, list[int]] = defaultdict(list)
    for position, name in enumerate(names):
        visits[name].append(position)
    for name, positions in visits.items():
        usual_seconds, best_seconds = fmean(lengths[positions]), max(sampled[positions])
        may_sleep = events.last_stage is not None and name in _ENDING_IN_SLEEP
        share = _LEAST_SHARE_WITH_SLEEP if may_sleep else _LEAST_SHARE
        # A stage that is briefer than the interval can fall between any two samples.
        if usual_seconds * 1000 >= interval_ms and best_seconds < share * usual_seconds:
            what = f"the stage {name}" if events.last_stage else "the run"
            return (
                f"Gaps in the trace hid {what}: it took {usual_seconds:,.1f} s, "
                f"and at most {abs(best_seconds):,.1f} s of that was sampled."
            )
    return ""
