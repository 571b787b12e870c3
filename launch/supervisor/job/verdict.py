"""Whether a job's trainers ended well, which its script's exit code need not tell."""

import signal
from collections.abc import Sequence

from ....results.store.records import JobEnding, TrainerFailure
from .kinds import WORKING_KINDS, Kind, is_inline_python
from .program import Program

_STOPPING_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGKILL, signal.SIGTERM)
_STOPPED = (None, *(-number for number in _STOPPING_SIGNALS), *(128 + n for n in _STOPPING_SIGNALS))


def ended_trainers(programs: Sequence[Program]) -> list[Program]:
    """`python -c` that uses a GPU only probes for it, unless nothing else could be the trainer."""
    trainers = [p for p in programs if p.is_trainer and p.kind in WORKING_KINDS and not p.is_part]
    scripts = [trainer for trainer in trainers if not is_inline_python(trainer.words)]
    return [trainer for trainer in scripts or trainers if trainer.ended is not None]


def trainers_ending(programs: Sequence[Program]) -> JobEnding:
    """Names the first trainer that failed, or whose end is not known."""
    trainers = ended_trainers(programs)
    if not any(program.is_trainer for program in programs):  # too brief to be seen on a GPU
        ended = (p for p in programs if p.kind in WORKING_KINDS and p.ended is not None)
        trainers = sorted(ended, key=_lifetime_seconds)[-1:]
    parts = [p for p in programs if p.is_part and not is_inline_python(p.words)]
    good = [trainer for trainer in trainers if trainer.ended_well]
    failed = [t for t in trainers if not t.ended_well and not any(_served(t, by) for by in good)]
    failed += [part for part in parts if part.exit_code not in (0, *_STOPPED)]
    for trainer in sorted(failed, key=lambda trainer: trainer.started):
        if not any(_retried(trainer, by) for by in (*trainers, *parts) if by.ended_well):
            failure = TrainerFailure(exit_code=trainer.exit_code, detail=_sentence(trainer))
            return JobEnding(trainer_failure=failure)
    return JobEnding(trainers_exited_with_0={each.exit_code for each in (*good, *parts)} == {0})


def _lifetime_seconds(program: Program) -> float:
    return (program.ended or 0) - program.started


def _retried(trainer: Program, by: Program) -> bool:
    return by.words == trainer.words and by.started > trainer.started


def _served(server: Program, client: Program) -> bool:
    """A server on the GPU outlives the trainer, and the script then kills it."""
    if server.kind is Kind.VERL or server.exit_code not in _STOPPED:
        return False
    # Where one look saw both go, the server is the one that began first.
    outlived = (server.ended, -server.started) > (client.ended, -client.started)
    return outlived and server.started < client.last_seen


def _sentence(trainer: Program) -> str:
    if trainer.exit_code is not None:
        return f"The trainer {trainer.name} ended with exit code {trainer.exit_code}."
    if trainer.ended_on_an_error:
        return f"The trainer {trainer.name} ended right after an error."
    if trainer.is_watched:
        return f"The trainer {trainer.name} did not exit by itself: a signal ended it."
    return (
        f"How the trainer {trainer.name} ended is not known, as the script hides its exit code and "
        "its errors. Let its standard error through, or send it to a file."
    )
