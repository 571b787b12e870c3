"""Tell the faults that say nothing of a candidate from those that may be its own."""

from ..vocabulary import Label, Reason
from .runs import Purpose, Run, SlotResult

_OUTSIDE = frozenset(
    {
        *(Reason.INTERRUPTED, Reason.PREEMPTED, Reason.STOPPED, Reason.NO_TIME_LEFT),
        *(Reason.NODE_FAILURE, Reason.MISSING_NODE, Reason.HARDWARE, Reason.COMMUNICATION),
        *(Reason.DISK, Reason.CONTAMINATED, Reason.INVALID_TRACE, Reason.CLEANUP_FAILED),
        *(Reason.NOT_STARTED, Reason.NOT_IDLE, Reason.OVER_CAP, Reason.PIN_CHANGED),
    }
)
_DOUBTFUL = frozenset({Reason.UNKNOWN, Reason.UNCLEAN_EXIT, Reason.FAILED_ROLLOUTS})


def is_outside_fault(result: SlotResult, timeout_seconds: float) -> bool:
    """Whether a run lost its label to something that its settings cannot have caused."""
    if result.label != Label.UNRESOLVED:
        return False
    if result.reason == Reason.TIMEOUT:  # Slurm's own time limit has this reason too
        return (result.seconds or 0) < 0.95 * timeout_seconds
    return result.reason in _OUTSIDE


def is_doubtful_fault(run: Run) -> bool:
    """Whether a run failed for no known cause, and matters enough to be tried once more.

    A search can go round a candidate that it was only screening, so that gets no second try.
    """
    is_doubtful = run.result.label == Label.UNRESOLVED and run.result.reason in _DOUBTFUL
    return is_doubtful and run.chosen.purpose != Purpose.SCREEN
