"""The outcome rule: from the facts of a run to its state, and from slots to a label."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ...protocols.vocabulary import Label, Reason

# Raise this whenever the same evidence could get another state, reason or peak: by a change here,
# in a log rule, or in how a trace or a step is read. Results without one are of version 1.
RULE_VERSION = 3

_BEST_FIRST = (Label.WITHIN_MARGIN, Label.ABOVE_MARGIN, Label.MEMORY_FAILURE, Label.UNRESOLVED)
_CUT_SHORT = ("interrupt", "start_failure", "sampler_lost")  # the trainer may not have started yet
_ENDED_BY_SAMPLING = ("start_failure", "sampler_lost", "capacity")
_KILLED = (-9, 128 + 9)  # SIGKILL, as Python and as a shell report it
# Releases up to 5871471 stored no code, and began their advice for this cause with these words.
_UNCODED_CACHE_TOO_SMALL = "The rollout engine's share of the GPU is too small for its cache."


@dataclass(frozen=True)
class RunFacts:
    """The facts of a run that decide its label. The defaults describe a clean run."""

    peak_mib: float | None
    limit_mib: float
    ended_by: str = "exit"
    exit_code: int | None = 0
    signalled: bool = False  # a signal for the job came along with the exit
    trainer_in_doubt: bool = False  # its script exited with 0, but the trainer may not have
    required_steps: int = 1
    missing_steps: int = 0
    proof_cut_off: bool = False  # it ended in the stages that follow its steps
    failed_rollouts: bool = False
    valid_trace: bool = True
    damaged_trace: bool = False  # worse than a gap: even its samples are in doubt
    used_its_gpus: bool = True
    used_other_gpus: bool = False
    contaminated: bool = False
    pins_held: bool = True
    wrong_settings: bool = False  # its settings did not arrive, or did not force the lengths
    cleaned_up: bool = True
    disk_failed: bool = False
    host_memory_kill: bool = False
    diagnosis: Reason = Reason.NONE  # what ended it, even if a pipe made the exit code 0
    on_gpus: bool = True
    enforced_capacity_mib: float | None = None

    def with_a_good_ending(self) -> "RunFacts":
        """These facts as if the command had ended well, to judge the measurement alone."""
        if self.ended_by in _ENDED_BY_SAMPLING or self.host_memory_kill:
            return self
        of_steps = replace(self, missing_steps=0, failed_rollouts=False, wrong_settings=False)
        exited = replace(of_steps, ended_by="exit", exit_code=0, trainer_in_doubt=False)
        return replace(exited, diagnosis=Reason.NONE, proof_cut_off=False)

    def out_of_gpu_memory(self) -> "RunFacts":
        """These facts as if GPU memory had run out, to judge whether that label would hold."""
        if self.ended_by in _ENDED_BY_SAMPLING:
            return self
        unfinished = replace(self, required_steps=0, wrong_settings=False, on_gpus=True)
        return replace(unfinished, ended_by="exit", exit_code=1, diagnosis=Reason.GPU_MEMORY)


def run_outcome(run: RunFacts) -> tuple[Label, Reason]:
    """The state of the run's slot, and its reason. The first condition that holds decides."""
    ending = _ending(run)
    if run.contaminated:
        return Label.UNRESOLVED, Reason.CONTAMINATED
    cut_short = run.ended_by in _CUT_SHORT or run.signalled or run.disk_failed
    if run.wrong_settings and not cut_short:
        return Label.UNRESOLVED, Reason.WRONG_SETTINGS
    out_of_memory = ending == Reason.OVER_CAPACITY or (ending == Reason.GPU_MEMORY and run.on_gpus)
    if ending != Reason.COMPLETED and not out_of_memory:
        return Label.UNRESOLVED, Reason.DISK if run.disk_failed else ending
    # More samples could only raise the peak, so a gap leaves no doubt about one that is too high.
    fits = not out_of_memory and (run.peak_mib or 0) <= run.limit_mib
    findings_lost = run.damaged_trace or run.disk_failed
    if run.peak_mib is None or (not run.valid_trace and (fits or findings_lost)):
        return Label.UNRESOLVED, Reason.DISK if run.disk_failed else Reason.INVALID_TRACE
    doubts = {
        Reason.WRONG_SETTINGS: run.wrong_settings,
        Reason.CLEANUP_FAILED: not run.cleaned_up,
        Reason.PIN_CHANGED: not run.pins_held,
        Reason.WRONG_GPU: run.used_other_gpus,
        # The first allocation may be the one that fails, and then no sample shows any.
        Reason.GPU_UNUSED: run.on_gpus and not run.used_its_gpus and not out_of_memory,
    }
    if doubt := next((reason for reason, holds in doubts.items() if holds), None):
        return Label.UNRESOLVED, doubt
    if out_of_memory:
        return Label.MEMORY_FAILURE, ending
    return Label.WITHIN_MARGIN if fits else Label.ABOVE_MARGIN, Reason.COMPLETED


def _ending(run: RunFacts) -> Reason:
    """How the run ended, whatever the quality of its measurement."""
    if run.ended_by == "start_failure":
        return Reason.CONFIGURATION if run.exit_code else Reason.INVALID_TRACE
    if run.enforced_capacity_mib and (run.peak_mib or 0) > run.enforced_capacity_mib:
        return Reason.OVER_CAPACITY
    if run.ended_by == "interrupt":
        return Reason.INTERRUPTED
    if run.ended_by == "timeout":
        return Reason.TIMEOUT
    if run.ended_by in ("capacity", "sampler_lost"):
        return Reason.INVALID_TRACE  # the trace lacks its end, or the sample that ended the run
    if run.ended_by == "exit" and run.exit_code == 0 and run.diagnosis == Reason.NONE:
        if run.trainer_in_doubt:
            return Reason.UNKNOWN
        if run.missing_steps:
            return Reason.INTERRUPTED if run.signalled else Reason.NO_STEP_EVIDENCE
        if run.proof_cut_off:
            return Reason.INTERRUPTED if run.signalled else Reason.UNCLEAN_EXIT
        return Reason.FAILED_ROLLOUTS if run.failed_rollouts else Reason.COMPLETED
    if run.required_steps and not run.missing_steps and not run.proof_cut_off:
        return Reason.UNCLEAN_EXIT
    if run.host_memory_kill:
        return Reason.HOST_MEMORY
    if run.ended_by == "exit" and run.exit_code in _KILLED and run.diagnosis == Reason.GPU_MEMORY:
        return Reason.UNKNOWN  # running out of GPU memory sends no SIGKILL
    return Reason.UNKNOWN if run.diagnosis == Reason.NONE else run.diagnosis


def configuration_label(slot_states: Iterable[str]) -> Label:
    """The worst state among a configuration's planned seeds."""
    return Label(max(slot_states, key=label_rank, default=Label.UNRESOLVED))


def cache_was_too_small(diagnosis: Mapping[str, Any] | None) -> bool:
    """Whether a stored diagnosis says that the KV cache needs a higher utilization."""
    if not diagnosis:
        return False
    if "code" in diagnosis:
        return bool(diagnosis["code"] == "cache_too_small")
    return bool(diagnosis["advice"].startswith(_UNCODED_CACHE_TOO_SMALL))


def label_rank(label: str) -> int:
    """0 for the best label, within_margin, up to 3 for unresolved."""
    return _BEST_FIRST.index(label)
