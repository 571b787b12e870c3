"""The outcome rule: from the facts of a run to its state, and from slots to a label."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ...protocols.vocabulary import Label, Reason

# Raise this whenever the same evidence could get another state, reason or peak: by a change here,
# in a log rule, or in how a trace or a step is read. Results without one are of version 1.
RULE_VERSION = 1

_KILLED = (-9, 128 + 9)


@dataclass(frozen=True)
class RunFacts:
    """The defaults describe a clean run."""

    peak_mib: float | None
    limit_mib: float
    ended_by: str = "exit"
    exit_code: int | None = 0
    required_steps: int = 1
    missing_steps: int = 0
    failed_rollouts: bool = False
    valid_trace: bool = True
    contaminated: bool = False
    cleaned_up: bool = True
    disk_failed: bool = False
    host_memory_kill: bool = False
    diagnosis: str = "none"
    on_gpus: bool = True
    enforced_capacity_mib: float | None = None


class Outcome(NamedTuple):
    state: str
    reason: str


def run_outcome(run: RunFacts) -> Outcome:
    """The first condition that holds decides."""
    ending = _ending(run)
    if run.contaminated:
        return Outcome(Label.UNRESOLVED, "contaminated")
    if ending not in (Reason.COMPLETED, "over_capacity") and not (
        ending == "gpu_memory" and run.on_gpus
    ):
        return Outcome(Label.UNRESOLVED, "disk" if run.disk_failed else ending)
    if not run.valid_trace or run.peak_mib is None:
        return Outcome(Label.UNRESOLVED, "disk" if run.disk_failed else "invalid_trace")
    if not run.cleaned_up:
        return Outcome(Label.UNRESOLVED, "cleanup_failed")
    if ending != Reason.COMPLETED:
        return Outcome(Label.MEMORY_FAILURE, ending)
    return Outcome(
        Label.WITHIN_MARGIN if run.peak_mib <= run.limit_mib else Label.ABOVE_MARGIN,
        Reason.COMPLETED,
    )


def _ending(run: RunFacts) -> str:
    """How the run ended, whatever the quality of its measurement."""
    if run.ended_by == "start_failure":
        return "configuration" if run.exit_code else "invalid_trace"
    if run.enforced_capacity_mib and (run.peak_mib or 0) > run.enforced_capacity_mib:
        return "over_capacity"
    if run.ended_by == "interrupt":
        return "interrupted"
    if run.ended_by == "timeout":
        return "timeout"
    if run.ended_by in ("capacity", "sampler_lost"):
        return "invalid_trace"  # it lacks the sample that ended the run, or the end
    if run.ended_by == "exit" and run.exit_code == 0:
        if run.missing_steps:
            return "no_step_evidence"
        return "failed_rollouts" if run.failed_rollouts else Reason.COMPLETED
    if run.required_steps and not run.missing_steps:
        return "unclean_exit"
    if run.host_memory_kill:
        return "host_memory"
    if run.ended_by == "exit" and run.exit_code in _KILLED and run.diagnosis == "gpu_memory":
        return "unknown"  # running out of GPU memory sends no SIGKILL
    return "unknown" if run.diagnosis == "none" else run.diagnosis


def configuration_label(slot_states: Iterable[str]) -> str:
    """The label of a configuration, from the state of each of its planned seeds."""
    states = set(slot_states)
    if not states or Label.UNRESOLVED in states:
        return Label.UNRESOLVED
    return next(
        label
        for label in (Label.MEMORY_FAILURE, Label.ABOVE_MARGIN, Label.WITHIN_MARGIN)
        if label in states
    )
