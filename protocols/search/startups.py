"""Give the rule of probing what a search's start-ups and proofs have found."""

from ..probing.history import RESPONSE_LENGTH, Proof, Startup
from ..probing.records import Settings
from ..vocabulary import Label, Reason
from .evidence import Evidence
from .faults import is_doubtful_fault, is_outside_fault
from .runs import Purpose, Run, SlotResult


def is_flake(evidence: Evidence, number: int) -> bool:
    """Whether the start-up of choice `number` was to probe, and a spare slot may repeat it."""
    run = evidence.runs[number - 1]
    log = run.result.probes
    if run.chosen.purpose != Purpose.PROBE:
        return False
    if run.result.reason == Reason.CONTAMINATED:
        return True
    if log and (log["ended"] or log["unavailable"]):
        return False
    if is_outside_fault(run.result, evidence.space.timeout_seconds):
        return True
    # Once probes run, a crash is likely theirs. So is one that comes twice.
    has_probed = bool(log and log["job"])
    return (
        not has_probed
        and is_doubtful_fault(run)
        and not any(
            earlier.chosen.settings == run.chosen.settings and is_doubtful_fault(earlier)
            for earlier in evidence.runs[: number - 1]
        )
    )


def seen_startups(evidence: Evidence) -> list[Startup]:
    """The start-ups that were to probe, without those that a flake left with nothing to show."""
    startups = []
    for number, (chosen, result, _) in enumerate(evidence.runs, 1):
        if chosen.purpose != Purpose.PROBE:
            continue
        log, has_flaked = result.probes, is_flake(evidence, number)
        # Another process on the GPUs falsifies both peaks and times.
        if has_flaked and (not (log and log["job"]) or result.reason == Reason.CONTAMINATED):
            continue
        startups.append(
            Startup(
                settings=chosen.settings or {},
                log=log,
                out_of_memory=result.reason in (Reason.GPU_MEMORY, Reason.OVER_CAPACITY),
                cache_too_small=result.cache_too_small,
                failed_stage=result.failed_stage,
                seconds=result.seconds,
                interrupted=has_flaked,
            )
        )
    return startups


def seen_proofs(evidence: Evidence) -> list[Proof]:
    """The runs of advised settings that showed whether those fit."""
    return [
        Proof(
            changes=changes,
            fits=run.result.label == Label.WITHIN_MARGIN,
            peak_mib=run.result.peak_mib,
            failed_stage=_stage_out_of_memory(run.result, evidence.space.limit_mib),
            stage_peaks_mib=run.result.stage_peaks_mib,
            stage_seconds=run.result.stage_seconds,
            cache_too_small=run.result.cache_too_small,
        )
        for run in evidence.runs
        if (run.result.label != Label.UNRESOLVED or run.result.lacked_memory)
        and (changes := advised_changes(evidence, run)) is not None
    ]


def _stage_out_of_memory(result: SlotResult, limit_mib: float) -> str | None:
    """The stage to blame. A fault may have ended the run after another had passed the margin."""
    has_shown_where = max((result.stage_peaks_mib or {}).values(), default=0) > limit_mib
    return None if result.lacked_memory and has_shown_where else result.failed_stage


def advised_changes(evidence: Evidence, run: Run) -> Settings | None:
    """What a run changed of the baseline. None for a run that probes cannot have advised."""
    space, name = evidence.space, run.chosen.configuration_id
    if run.chosen.purpose == Purpose.PROBE:
        return None
    if name == space.baseline:
        return {}
    if space.for_speed:
        return run.chosen.settings
    return {RESPONSE_LENGTH: round(space.by_id[name].value)}
