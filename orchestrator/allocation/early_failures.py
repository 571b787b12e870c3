"""Two runs that fail alike before their first step show a fault that would spoil every claim."""

import re
import signal
from collections.abc import Iterator
from pathlib import Path

from ...protocols.vocabulary import Reason
from ...results.logs.classify import meaning_of, printable
from ...results.store.campaign import Campaign
from ...results.store.history import History
from ...results.store.records import CLAIMS, LAUNCH, LOG, RESULT, RunResult, run_folder

_OWN_FAILURES = (
    *(Reason.UNKNOWN, Reason.COMMUNICATION, Reason.DISK, Reason.HARDWARE),
    *(Reason.TIMEOUT, Reason.NO_STEP_EVIDENCE),
)
# From outside, and the first perhaps for want of host memory.
_KILLED = (-signal.SIGKILL, 128 + signal.SIGKILL)
_VARYING = re.compile(r"(?<!\w)/\S+|\b[\da-fx]*\d[\da-f]*\b|\d+")  # paths, ids, pids and times
_TAIL_BYTES = 4096


def repeated_early_failure(campaign: Campaign, run: str, result: RunResult) -> str:
    """The reason to stop the campaign, if another run has failed as this one did; else empty."""
    if not _failed_early(result):
        return ""
    line = _telling_line(campaign.folder / run, result)
    for other, earlier in _early_failures(History(campaign)):
        if other != run and (earlier["reason"], earlier["exit_code"]) == (
            result["reason"],
            result["exit_code"],
        ):
            other_line = _telling_line(campaign.folder / other, earlier)
            if _VARYING.sub("#", other_line) == _VARYING.sub("#", line):
                return (
                    f"{other} and {run} failed alike before their first step "
                    f"({result['reason']}): {line[:300] or result['detail']}"
                )
    return ""


def _failed_early(result: RunResult) -> bool:
    killed = result["exit_code"] in _KILLED and result["reason"] != Reason.TIMEOUT
    if result["reason"] not in _OWN_FAILURES or result["steps_done"] or killed:
        return False
    # A run may have run out of memory, although too much is in doubt for a label.
    meaning = meaning_of(_deciding_line(result).encode())
    return not (meaning and meaning.rule and meaning.rule.kind == Reason.GPU_MEMORY)


def _early_failures(history: History) -> Iterator[tuple[str, RunResult]]:
    """Since the last stop was lifted: whoever lifted it has dealt with those before."""
    lifted_at = max((s["at"] for s in history.stops.values() if s["action"] == "lift"), default=0)
    taken = set(history.store.numbers(CLAIMS))
    for claim in history.campaign.plan.claims:
        for position in range(len(claim.runs)) if claim.index in taken else ():
            run = run_folder(claim.index, position)
            if (result := history.read(f"{run}/{RESULT}")) and _failed_early(result):
                launch = history.read(f"{run}/{LAUNCH}")
                if launch and launch["launched_at"] > lifted_at:
                    yield run, result


def _deciding_line(result: RunResult) -> str:
    diagnosis = result["diagnosis"]
    return str(diagnosis["evidence"][0]) if diagnosis and diagnosis["evidence"] else ""


def _telling_line(folder: Path, result: RunResult) -> str:
    """The line that the diagnosis rests on, or else the log's last."""
    if line := _deciding_line(result):
        return line
    try:
        with (folder / LOG).open("rb") as log:
            log.seek(max(0, (folder / LOG).stat().st_size - _TAIL_BYTES))
            return printable(log.read().rstrip().rpartition(b"\n")[2])
    except OSError:
        return ""
