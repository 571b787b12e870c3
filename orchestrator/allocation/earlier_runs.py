"""Compare an allocation with the campaign's earlier runs, to decide whether it may go on.

It must have the packages and the GPU model that the first result was measured with. And if runs
keep failing for one cause, that would spoil the remaining claims too.
"""

import os
import re
import signal
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ...estimate.gpus import find_gpu
from ...monitors.devices.base import Device
from ...protocols.errors import InputError, Problem
from ...protocols.search.runs import Purpose
from ...protocols.timing import MINUTES_AROUND_RUNS
from ...protocols.vocabulary import Label, Reason
from ...results.logs.classify import meaning_of, printable
from ...results.run.evidence import read_evidence
from ...results.run.time_needed import duration, time_needed
from ...results.store import records
from ...results.store.campaign import Campaign
from ...results.store.history import History
from ...results.store.records import Launch, RunResult, TakenClaim
from ..nodes.run import Run
from ..nodes.session import AllocationEndsError
from .time_advice import minutes_to_allow

# These may differ, because a site upgrades them node by node, and its users cannot go back.
_NOT_HELD = ("driver", "cuda_driver", "python")
_EARLY_FAILURES = (
    *(Reason.UNKNOWN, Reason.COMMUNICATION, Reason.DISK, Reason.HARDWARE),
    Reason.NO_STEP_EVIDENCE,
)
# No setting causes these, so they count even after runs that completed.
_OF_THE_MACHINE = (
    *(Reason.CONTAMINATED, Reason.INVALID_TRACE, Reason.GPU_UNUSED, Reason.WRONG_GPU),
    *(Reason.MISSING_NODE, Reason.CLEANUP_FAILED, Reason.PIN_CHANGED),
    *(Reason.DISK, Reason.HARDWARE, Reason.NODE_FAILURE),
)
_ENDED_ON_PURPOSE = (Reason.INTERRUPTED, Reason.PREEMPTED)
_IN_A_ROW = 3
# These exit codes mean a kill from outside, perhaps because the host ran out of memory.
_KILLED = (-signal.SIGKILL, 128 + signal.SIGKILL)
_VARYING = re.compile(r"(?<!\w)/\S+|\b[\da-fx]*\d[\da-f]*\b|\d+")  # paths, ids, pids and times
_TAIL_BYTES = 4096


class _Run(NamedTuple):
    """A run that has its result. Such runs sort by their time of launch."""

    launched_at: float
    folder: str
    configuration_id: str
    result: RunResult


class _TakenRun(NamedTuple):
    """A run of a taken claim. A record is None if it is damaged, or not yet written."""

    folder: str
    configuration_id: str
    claim: TakenClaim | None
    launch: Launch | None
    result: RunResult | None


def _taken_runs(history: History) -> Iterator[_TakenRun]:
    """The runs of the campaign's taken claims, in the plan's order. Each is read on demand."""
    taken = set(history.store.numbers(records.CLAIMS))
    for claim in history.plan.claims:
        for position, planned in enumerate(claim.runs if claim.index in taken else ()):
            run = records.run_folder(claim.index, position)
            result = history.read(f"{run}/{records.RESULT}")  # first, as it is written last
            launch = history.read(f"{run}/{records.LAUNCH}")
            record = history.read(records.claim_record(claim.index))
            yield _TakenRun(run, planned.configuration_id, record, launch, result)


def require_same_setup(
    campaign: Campaign, versions: Mapping[str, str], devices: Sequence[Device]
) -> None:
    """End the allocation if its GPUs differ. Raise InputError if its packages do.

    Another node may have the right GPUs, but all nodes have the same packages.
    """
    require_same_gpu(campaign, devices)
    launches = (run.launch for run in _runs_that_count(campaign) if run.launch)
    if not (first := next(launches, None)):
        return
    changes = [
        f"{package} {version}, not {first['versions'][package]}"
        for package, version in versions.items()
        if package not in _NOT_HELD and first["versions"].get(package, version) != version
    ]
    if changes:
        cause = f"has changed since the campaign's first result: it has {'; '.join(changes)}."
        fix = "install the earlier versions again, or start a new campaign with --out."
        raise InputError(Problem("The trainer's environment", cause, fix))


def require_same_gpu(campaign: Campaign, devices: Sequence[Device]) -> None:
    """Compare with the first claim's GPUs, since tasks that start together have no run yet."""
    found = (run.claim["devices"] for run in _runs_that_count(campaign) if run.claim)
    if not (first := next(filter(None, found), None)):
        return
    name, first_name = devices[0]["name"], first[0]["name"]
    if (find_gpu(name) or name) != (find_gpu(first_name) or first_name):
        raise AllocationEndsError(
            Reason.WRONG_NODE,
            f"{os.uname().nodename} has {name}, but the campaign began on {first_name}. "
            "Choose that GPU with constraint or gpu_type in the site file.",
        )


def _runs_that_count(campaign: Campaign) -> Iterator[_TakenRun]:
    """The runs that probed, have a label, or may get one. A set-up that failed may be mended."""
    history = History(campaign)
    for run in _taken_runs(history):
        if not run.claim:
            continue  # the audit names a damaged claim
        if run.result:
            counts = run.result["state"] != Label.UNRESOLVED
        else:
            counts = run.claim["allocation"] in history.running_allocations
        if counts or history.store.exists(f"{run.folder}/{records.PROBES}"):
            yield run


def set_up_failure(campaign: Campaign, run: Run, result: RunResult) -> str:
    """The reason to stop the campaign, if every run would be refused as this one was; else empty.

    Settings that a search added may themselves be the cause, and its rule then tries others.
    """
    is_as_sealed = run.configuration_id in campaign.sealed_plan.configurations
    is_refused = result["reason"] in (Reason.CONFIGURATION, Reason.WRONG_SETTINGS)
    if is_refused and is_as_sealed and run.purpose != Purpose.PROBE:
        return f"{run.configuration_id} failed on set-up: {result['detail']}"
    return ""


def repeated_failure(campaign: Campaign, run: str, result: RunResult) -> str:
    """The reason to stop the campaign, if other runs have failed as this one did; else empty."""
    if result["state"] != Label.UNRESOLVED or result["reason"] in _ENDED_ON_PURPOSE:
        return ""
    history = History(campaign)
    runs = sorted(_telling_runs(history))
    any_completed = any(each.result["reason"] == Reason.COMPLETED for each in runs)
    # Whoever lifted a stop has dealt with the runs before it.
    lifted_at = max((s["at"] for s in history.stops.values() if s["action"] == "lift"), default=0)
    runs = [each for each in runs if each.launched_at > lifted_at or each.folder == run]
    latest = next((each for each in runs if each.folder == run), None)
    if latest is None:
        return ""
    if result["reason"] == Reason.TIMEOUT:
        return "" if any_completed else _all_time_out(campaign, runs)
    if cause := _failed_early_alike(campaign, latest, runs):
        return cause
    plan = campaign.sealed_plan
    claims_are_left = len(history.claims) * plan.protocol.runs_per_claim < plan.most_runs
    return _failed_in_a_row(campaign, latest, runs, any_completed) if claims_are_left else ""


def _telling_runs(history: History) -> Iterator[_Run]:
    """The runs whose ending tells how the next would end.

    That leaves out a search's probing, whose failure leads to whole runs, and the runs that a
    deadline cut off, and faults that passed when a spare slot ran the same again.
    """
    ended = [(run, run.launch, run.result) for run in _taken_runs(history)]
    labelled_at = {
        (run.configuration_id, launch["seed"]): launch["launched_at"]
        for run, launch, result in ended
        if launch and result and result["state"] != Label.UNRESOLVED
    }
    for run, launch, result in ended:
        if not (launch and result) or launch.get("purpose") == Purpose.PROBE:
            continue
        was_cut_off = result["reason"] == Reason.TIMEOUT and "deadline" in launch
        has_passed = result["state"] == Label.UNRESOLVED and launch[
            "launched_at"
        ] < labelled_at.get((run.configuration_id, launch["seed"]), 0)
        if not (was_cut_off or has_passed):
            yield _Run(launch["launched_at"], run.folder, run.configuration_id, result)


def _all_time_out(campaign: Campaign, runs: list[_Run]) -> str:
    """The reason to stop if two configurations have timed out, or the only one has twice."""
    late = [run for run in runs if run.result["reason"] == Reason.TIMEOUT]
    names = {run.configuration_id for run in late}
    if len(late) < 2 or len(names) < min(2, len(campaign.sealed_plan.configurations)):
        return ""
    protocol = campaign.plan.protocol
    limit_seconds = protocol.resource_cap.payload_timeout_seconds
    cause = f"{len(late)} runs reached the time limit of {duration(limit_seconds)}"
    cause += ", and none has completed."
    found = (read_evidence(campaign.store, run.folder, memory_only=True) for run in late)
    needs = [time_needed(evidence) for evidence in found if evidence]
    if not needs:
        return f"{cause} Raise payload_timeout_seconds."
    need = max([each for each in needs if each.is_estimate] or needs)
    minutes = minutes_to_allow(max(need.seconds, limit_seconds), need.is_estimate)
    wall_minutes = protocol.runs_per_claim * minutes + MINUTES_AROUND_RUNS
    fix = f"set payload_timeout_seconds to {minutes * 60}"
    if wall_minutes > protocol.resource_cap.wall_minutes_per_allocation:
        fix += f" and wall_minutes_per_allocation to {wall_minutes}"
    if protocol.one_allocation or (protocol.script and protocol.search):
        fix = f"give `fit` --run-minutes {minutes}, or {fix}"
    return (
        f"{cause} One {need.progress}. A run needs {'about' if need.is_estimate else 'more than'} "
        f"{duration(need.seconds)}. For a new campaign, {fix}."
    )


def _failed_early_alike(campaign: Campaign, latest: _Run, runs: list[_Run]) -> str:
    if not _failed_early(latest.result):
        return ""
    failure = _failure(campaign, latest)
    for run in runs:
        if run is not latest and _failed_early(run.result) and _failure(campaign, run) == failure:
            line = _error_line(campaign, latest)
            return (
                f"{run.folder} and {latest.folder} failed alike before their first step "
                f"({latest.result['reason']}): {line[:300] or latest.result['detail']}"
            )
    return ""


def _failed_in_a_row(
    campaign: Campaign, latest: _Run, runs: list[_Run], any_completed: bool
) -> str:
    reason, streak = latest.result["reason"], list[_Run]()
    failure = _failure(campaign, latest)
    for run in reversed(runs):
        is_alike = run.result["reason"] == reason and not _may_lack_gpu_memory(run.result)
        if not is_alike or (reason == Reason.UNKNOWN and _failure(campaign, run) != failure):
            break
        streak.append(run)
    # One bad moment can spoil all the runs that go on at once.
    first_end = min((run.launched_at + run.result["seconds"] for run in streak), default=0)
    if len(streak) < _IN_A_ROW or streak[0].launched_at < first_end:
        return ""
    may_be_the_settings = any_completed or len({run.configuration_id for run in streak}) < 2
    if reason not in _OF_THE_MACHINE and may_be_the_settings:
        return ""
    return (
        f"{len(streak)} runs in a row are unresolved for the same cause ({reason}). "
        f"In {latest.folder}: {latest.result['detail'][:300]}"
    )


def _failed_early(result: RunResult) -> bool:
    if result["reason"] not in _EARLY_FAILURES or result["steps_done"]:
        return False
    return result["exit_code"] not in _KILLED and not _may_lack_gpu_memory(result)


def _may_lack_gpu_memory(result: RunResult) -> bool:
    """Whether an unresolved run's log says that it ran out of GPU memory."""
    if result["reason"] in (Reason.CONTAMINATED, Reason.WRONG_GPU):
        return False  # another process, or the wrong GPU, may be why it did
    meaning = meaning_of(_deciding_line(result).encode())
    return bool(meaning and meaning.rule and meaning.rule.kind == Reason.GPU_MEMORY)


def _failure(campaign: Campaign, run: _Run) -> tuple[str, int | None, str]:
    """A key that is equal for runs that failed in the same way."""
    line = _VARYING.sub("#", _error_line(campaign, run))
    return run.result["reason"], run.result["exit_code"], line


def _deciding_line(result: RunResult) -> str:
    diagnosis = result["diagnosis"]
    return str(diagnosis["evidence"][0]) if diagnosis and diagnosis["evidence"] else ""


def _error_line(campaign: Campaign, run: _Run) -> str:
    """The line that the diagnosis rests on, or else the log's last."""
    if line := _deciding_line(run.result):
        return line
    path = campaign.folder / run.folder / records.LOG
    try:
        with path.open("rb") as log:
            log.seek(max(0, path.stat().st_size - _TAIL_BYTES))
            return printable(log.read().rstrip().rpartition(b"\n")[2])
    except OSError:
        return ""
