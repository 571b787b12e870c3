"""Find what ended a run: diagnose its log, and check that against its steps and its exit."""

import signal
from dataclasses import replace
from functools import partial

from ...protocols.vocabulary import Reason
from ..logs import advice
from ..logs.root_cause import Diagnosis
from ..logs.scanner import BLOCK_BYTES, scan
from ..store.records import LOG
from .evidence import Evidence

_UNWINDING_SECONDS = 30  # a program that exits with 0 later than this may have recovered
_STEP_LAG_SECONDS = 1  # a step that was done before an error may be reported this long after it


def diagnose_run(evidence: Evidence) -> Diagnosis | None:
    """Diagnose a run from its log. None if the run shows no failure of its own."""
    if evidence.is_unfinished:
        return None
    ended, log = evidence.ended, evidence.folder / LOG
    # If rlvram ended the run, its signal is the cause, whatever the exit code was.
    by_itself = ended["ended_by"] in ("exit", "start_failure")
    exit_code = ended["exit_code"] if by_itself else -signal.SIGTERM
    if exit_code is None or ended["ended_by"] == "capacity" or not log.is_file():
        return None
    if exit_code == 0 and _is_clean_beyond_doubt(evidence):
        return None
    last_stage = evidence.events.last_stage
    with log.open("rb") as stream:  # as raw bytes, so that nothing a trainer prints is refused
        scanner = scan(iter(partial(stream.read, BLOCK_BYTES), b""))
    found = scanner.diagnosis(
        exit_code,
        settings=evidence.configuration(),
        stage=last_stage,
        command=evidence.launch["command"],
        timed_out=ended["ended_by"] == "timeout",
    )
    if found.kind == Reason.NONE and exit_code == 0:
        # Any evidence is an error with step lines after it, which a pipe may have held back.
        return _in_doubt(found) if found.evidence else None
    if ended["ended_by"] == "interrupt" and found.kind == Reason.UNKNOWN:
        return None
    if found.kind == Reason.GPU_MEMORY and _may_have_recovered(evidence, exit_code):
        return _in_doubt(found)
    return replace(found, stage=found.stage or last_stage)


def checked_against_head(
    found: Diagnosis, node: Evidence, head: Evidence, shift_seconds: float
) -> Diagnosis | None:
    """Check another node's error against the steps that the head then did. None if it survived."""
    if (fatal := node.ended["last_fatal_seconds"]) is None:
        return found
    earliest = fatal + _STEP_LAG_SECONDS + shift_seconds
    latest = node.ended["end_seconds"] + shift_seconds
    steps = head.sampled_steps()
    seen = [n for n, step, _ in steps if step.seconds and earliest < step.seconds <= latest]
    # A step can end while a node unwinds, and a pipe can hide its exit code. So only the run's last
    # step proves that it survived.
    if head.launch["rule"]["required_steps"] in seen and node.ended["exit_code"] == 0:
        return None
    return _in_doubt(found) if seen or _stepped_while_unread(node, head, shift_seconds) else found


def _in_doubt(found: Diagnosis) -> Diagnosis:
    return replace(found, kind=Reason.UNKNOWN, advice=advice.NO_KNOWN_CAUSE, code="unknown")


def _may_have_recovered(evidence: Evidence, exit_code: int) -> bool:
    ended = evidence.ended
    printed, fatal = ended.get("steps_printed_after_error", 0), ended["last_fatal_seconds"]
    exited_late = fatal is not None and ended["end_seconds"] - fatal > _UNWINDING_SECONDS
    if exit_code == 0 and (printed or exited_late):
        return True
    # Ray can forward one step's line late.
    if printed > 1 or _unmarked_step(evidence, _STEP_LAG_SECONDS):
        return True
    return _stepped_while_unread(evidence, evidence, shift_seconds=0)


def _stepped_while_unread(node: Evidence, head: Evidence, shift_seconds: float) -> bool:
    """Whether the head ended a step while the node's error may have been waiting to be read."""
    fatal, lag_seconds = node.ended["last_fatal_seconds"], node.ended.get("error_lag_seconds")
    if fatal is None or not lag_seconds:
        return False
    earliest = fatal - lag_seconds + shift_seconds
    return any((step.seconds or 0) > earliest for _, step, _ in head.sampled_steps())


def _is_clean_beyond_doubt(evidence: Evidence) -> bool:
    """Whether an exit code of 0 can be trusted. A pipe can give it to a run that failed."""
    if evidence.ended["last_fatal_seconds"] is not None:
        return _unmarked_step(evidence, 0)
    if evidence.ended.get("trainers_exited_with_0"):
        return True
    required = evidence.launch["rule"]["required_steps"]
    return required > 0 and not evidence.events.missing_steps(required)


def _unmarked_step(evidence: Evidence, lag_seconds: float) -> bool:
    """Whether a step followed the last fatal line, in a run too old to mark that in its log."""
    fatal = evidence.ended["last_fatal_seconds"]
    if fatal is None or "changed_pins" in evidence.ended:  # that key came with the marks
        return False
    ends = (step.seconds or 0 for _, step, _ in evidence.sampled_steps())
    return max(ends, default=0) > fatal + lag_seconds
