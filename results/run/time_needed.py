"""Estimate how long a run that hit its time limit would have needed, from its progress."""

from typing import NamedTuple

from ...protocols.counts import counted
from ...protocols.vocabulary import Stage
from .evidence import Evidence
from .proof import read_proof_record

_STALL_FACTOR = 2  # a step that lasts this many times the usual one may have hung
_BEFORE_STEPS = (Stage.INITIALIZING, Stage.WEIGHT_SYNC, Stage.VALIDATION)


class TimeNeeded(NamedTuple):
    """An estimate where the steps give one, and otherwise a lower bound."""

    seconds: float
    is_estimate: bool
    progress: str  # what the run got done, in words


def time_needed(evidence: Evidence) -> TimeNeeded:
    began, required = evidence.ended["start_seconds"], evidence.launch["rule"]["required_steps"]
    ran, left = evidence.ended["end_seconds"] - began, evidence.events.missing_steps(required)
    steps = evidence.sampled_steps()
    ends = [step.seconds - began for n, step, _ in steps if n > 0 and step.seconds is not None]
    changes = evidence.events.stage_changes
    start_up = next((at - began for at, stage in changes if stage not in _BEFORE_STEPS), None)
    progress = f"did {required - left} of {counted(required, 'step')}"
    if start_up is not None:
        progress = f"took {duration(start_up)} to start and {progress}"
    if not left and read_proof_record(evidence.folder, evidence.launch).was_cut_off:
        return TimeNeeded(ran, False, f"{progress}, but not the stages after them")
    if not left:
        return TimeNeeded(ran, False, f"{progress}, but did not exit")
    if not ends:
        # Each later step is taken to last as long as the first has so far.
        seconds = ran if start_up is None else start_up + left * (ran - start_up)
        return TimeNeeded(seconds, False, progress)
    # With one step and no stages, the start-up counts as part of the step, which errs high.
    pace = (ends[-1] - ends[0]) / (len(ends) - 1) if ends[1:] else ends[0] - (start_up or 0)
    since = ran - ends[-1]
    if since > _STALL_FACTOR * pace:
        stalled = f"{progress}, then none for {duration(since)}, so it may have hung"
        return TimeNeeded(ran + (left - 1) * max(0, pace), False, stalled)
    return TimeNeeded(ends[-1] + left * max(pace, since), True, progress)


def duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:,.0f} min"
