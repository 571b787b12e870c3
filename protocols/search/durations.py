"""Estimate how long a search's next runs take, from those that it has seen."""

import math

from ..probing.startups import proof_seconds
from ..vocabulary import Label, Reason
from .evidence import Evidence
from .runs import Purpose, Run
from .startups import seen_startups

_START_MARGIN, _PLANNING_MARGIN = 1.1, 1.2  # a step's time varies by 4% to 10%
_PROOF_FACTOR = 1.2  # for the validation and the save, until a proof has shown what they take
_CUT_OFF_FACTOR = 1.5
_BETWEEN_RUNS_SECONDS = 10  # the idle checks, and writing the records
_LEAST_SECONDS = 20  # with less, no run starts even if none has shown how long one takes


def expected_seconds(evidence: Evidence, name: str | None = None) -> float | None:
    """How long a whole run should take: of one configuration, or else of the slowest so far."""
    everything = [run for runs in evidence.by_name.values() for run in runs]
    own = evidence.by_name.get(name or "", [])
    seconds = _completed_seconds(evidence, own) or _completed_seconds(evidence, everything)
    if not seconds and evidence.space.probes:
        seconds = proof_seconds(seen_startups(evidence)) or 0
    # A run that was ended early shows only that it takes longer.
    unprobed = [
        run for run in evidence.runs if not (run.result.probes and run.result.probes["job"])
    ]
    for run in own if seconds else unprobed:
        is_cut_off = run.result.reason in (Reason.NO_TIME_LEFT, Reason.OVER_CAP, Reason.TIMEOUT)
        if run.result.seconds and not _has_completed(run) and run.result.seconds >= seconds:
            seconds = run.result.seconds * (_CUT_OFF_FACTOR if is_cut_off else 1)
    # Whole seconds keep a replay exact on a Python that rounds its sums in another way.
    return math.ceil(min(seconds, evidence.space.timeout_seconds)) or None


def seconds_to_start(evidence: Evidence, name: str) -> float:
    """The time that must be left for a whole run of a configuration to start."""
    seconds = expected_seconds(evidence, name)
    if seconds is None:
        return min(_LEAST_SECONDS, evidence.space.timeout_seconds)
    # Probes only guess at the first proof's length, and the time that is left has no other use.
    if not evidence.by_name and (hopeful := proof_seconds(seen_startups(evidence), hopeful=True)):
        return min(math.ceil(hopeful), seconds)
    return min(seconds * _START_MARGIN, evidence.space.timeout_seconds)


def planned_seconds(evidence: Evidence, name: str | None = None) -> float | None:
    """The time to keep for each whole run that is planned."""
    seconds = expected_seconds(evidence, name)
    return seconds and seconds * _PLANNING_MARGIN + _BETWEEN_RUNS_SECONDS


def affordable_runs(
    evidence: Evidence, seconds_left: float | None, has_answer: bool, name: str | None = None
) -> int:
    """How many more whole runs fit both the budget and the time.

    A search that has an answer counts no more time than it had after its last run. So if it ended
    for lack of time, a new allocation does not start it again.
    """
    if has_answer and (had := (last := evidence.runs[-1]).chosen.seconds_left) is not None:
        # This errs low, so that it is below what the rule was really told after that run.
        had -= (last.result.seconds or 0) + 2 * _BETWEEN_RUNS_SECONDS
        seconds_left = had if seconds_left is None else min(had, seconds_left)
    if seconds_left is None or not (each := planned_seconds(evidence, name)):
        return evidence.runs_left
    return max(0, min(evidence.runs_left, int(seconds_left // each)))


def _has_completed(run: Run) -> bool:
    return run.result.label in (Label.WITHIN_MARGIN, Label.ABOVE_MARGIN)


def _completed_seconds(evidence: Evidence, runs: list[Run]) -> float:
    completed = [run for run in runs if _has_completed(run)]
    seconds = max((run.result.seconds or 0 for run in completed), default=0)
    has_proof = any(run.chosen.purpose == Purpose.PROOF for run in completed)
    return seconds * _PROOF_FACTOR if evidence.space.worst_case and not has_proof else seconds
