"""A measurement with no exit record: it is still running, or it was cut off."""

import time
from typing import TypedDict

from ...protocols.vocabulary import Reason
from ..store.liveness import is_alive
from ..store.records import Exit, Launch, ProcessId

STARTED = "started.json"  # in the run's folder, only under `measure`
_SILENT_SECONDS = 300  # a shared file system can hold new samples back for minutes
_STARTING_SECONDS = 90


class Started(TypedDict):
    """started.json: what is needed to read a measurement before its end."""

    origin_at: float
    start_seconds: float
    supervisor: ProcessId


def is_unfinished(ended: Exit) -> bool:
    return ended["ended_by"] in (Reason.RUNNING, Reason.INTERRUPTED)


def ending_so_far(launch: Launch, started: Started | None, sampled_seconds: float) -> Exit:
    """A stand-in for the exit record, as of the last sample. `ended_by` holds the reason."""
    origin_at = started["origin_at"] if started else launch["launched_at"]
    start_seconds = started["start_seconds"] if started else 0
    end_seconds = max(start_seconds, sampled_seconds)
    silent_seconds = time.time() - origin_at - end_seconds
    running = is_alive(started["supervisor"]) if started else silent_seconds < _STARTING_SECONDS
    if running is None:  # it is on another machine, so only its samples can tell
        running = silent_seconds < _SILENT_SECONDS + launch["interval_ms"] / 1000
    cut_off = "The measurement was cut off, so how the command ended is not known."
    return Exit(
        origin_at=origin_at,
        clock_step_seconds=0,
        start_seconds=start_seconds,
        end_seconds=end_seconds,
        cleaned_seconds=end_seconds,
        last_fatal_seconds=None,
        exit_code=None,
        ended_by=Reason.RUNNING if running else Reason.INTERRUPTED,
        detail="The command is still running." if running else cut_off,
        survivors=[],
        host_memory_kills=0,
        sampler_error="",
        write_error="",
        files={},
    )
