"""Decide whether a job's trainers ended well, which the script's exit code may not show."""

import math
import signal
from collections.abc import Sequence

from ....results.store.records import JobEnding, TrainerFailure
from .kinds import WORKING_KINDS, Kind, is_inline_python
from .program import Program

_CLEANUP_SECONDS = 120  # a program that is killed later than this may have been at work
_STOPPING_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGKILL, signal.SIGTERM)
_STOPPED = (None, *(-number for number in _STOPPING_SIGNALS), *(128 + n for n in _STOPPING_SIGNALS))


def ended_trainers(programs: Sequence[Program]) -> list[Program]:
    """The trainers that have ended. `python -c` counts only if there is no other trainer."""
    trainers = [p for p in programs if p.is_trainer and p.kind in WORKING_KINDS and not p.is_part]
    scripts = [trainer for trainer in trainers if not is_inline_python(trainer.words)]
    return [trainer for trainer in scripts or trainers if trainer.ended is not None]


def trainers_ending(programs: Sequence[Program]) -> tuple[JobEnding, bytes]:
    """The job's ending, and the error of the first trainer that failed or whose end is unknown."""
    trainers = ended_trainers(programs)
    if not any(program.is_trainer for program in programs):  # too brief to be seen on a GPU
        ended = (p for p in programs if p.kind in WORKING_KINDS and p.ended is not None)
        trainers = sorted(ended, key=lambda p: (p.ended or 0) - p.started)[-1:]  # the longest
    good = [trainer for trainer in trainers if trainer.ended_well]
    parts = [p for p in programs if p.is_part and not is_inline_python(p.words)]
    servers = [each for each in trainers if any(_served(each, client) for client in good)]
    failed = [trainer for trainer in trainers if trainer not in (*good, *servers)]
    failed += [part for part in parts if _part_failed(part, parts)]
    # The next trainer may fail before it reaches a GPU.
    last_seen = max((trainer.last_seen for trainer in good), default=math.inf)
    failed += [
        p for p in programs if p.crashed and p.kind in WORKING_KINDS and p.started > last_seen
    ]
    if first := min(failed, key=lambda trainer: trainer.started, default=None):
        failure = TrainerFailure(exit_code=first.exit_code, detail=_sentence(first))
        return JobEnding(trainer_failure=failure), first.error
    lived_on = any((each.ended or 0) > last_seen + _CLEANUP_SECONDS for each in servers)
    exited_with_0 = {each.exit_code for each in (*good, *parts)} == {0}
    return JobEnding(trainers_exited_with_0=exited_with_0 and not lived_on), b""


def _part_failed(part: Program, parts: Sequence[Program]) -> bool:
    """Whether a launched process failed. Being killed is fine if it served a trainer."""
    if part.ended is None or part.ended_well:
        return False
    had_a_client = (part.parent and part.parent.holds_a_gpu) or any(p.ended_well for p in parts)
    return part.exit_code not in _STOPPED or not had_a_client


def _served(server: Program, client: Program) -> bool:
    """Whether it served the client: it outlived it, reported no step, and was then killed."""
    if server.kind is Kind.VERL or server.exit_code not in _STOPPED or server.met_its_time_limit:
        return False
    # If one poll saw both end, the server is the one that began first.
    outlived = (server.ended, -server.started) > (client.ended, -client.started)
    was_silent = server.events_bytes == client.events_bytes
    return outlived and was_silent and server.started < client.last_seen


def _sentence(trainer: Program) -> str:
    if trainer.exit_code is not None:
        role = "trainer" if trainer.is_trainer else "program"
        return f"The {role} {trainer.name} ended with exit code {trainer.exit_code}."
    if trainer.met_its_time_limit:
        return f"The script's `timeout` ended the trainer {trainer.name}."
    if trainer.ended_on_an_error:
        return f"The trainer {trainer.name} ended right after an error."
    if trainer.may_have_been_killed:
        return f"The trainer {trainer.name} may have been killed, and gave no exit code."
    if trainer.is_watched:
        return f"The trainer {trainer.name} did not exit by itself: a signal ended it."
    return (
        f"How the trainer {trainer.name} ended is not known, as the script hides its exit code and "
        "its errors. Let its standard error through, or send it to a file."
    )
