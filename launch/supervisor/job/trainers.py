"""Find the trainers among a job's programs, and decide whether they ended well.

A trainer is a program that the measured memory serves. Its script's exit code may hide its end.
"""

import math
import os
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress

from ....monitors.process_tree import is_running, read_kernel_file, seconds_since_boot
from ....results.store.records import JobEnding, TrainerFailure
from .kinds import WORKING_KINDS, Kind, is_inline_python, queues_a_ray_job
from .program import Program

_GPU_FILES = ("/dev/nvidia-uvm", "/dev/kfd")  # open in a process that computes; NVML needs neither
_DRIVER_SECONDS = 10  # a program that ends sooner is not the one that Ray or srun works for
_MIB_PER_PAGE = os.sysconf("SC_PAGE_SIZE") / 2**20
_CLEANUP_SECONDS = 120  # a program that is killed later than this may have been at work
_STOPPING_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGKILL, signal.SIGTERM)
_STOPPED = (None, *(-number for number in _STOPPING_SIGNALS), *(128 + n for n in _STOPPING_SIGNALS))


class TrainerFinder:
    """Sets each program's `is_trainer`, at every poll."""

    def __init__(self, on_host: bool) -> None:
        self._on_host = on_host
        self._driver_lists_ours = False
        self._outside: set[int] = set()  # the job's GPU processes outside our tree, as srun's are

    def mark(
        self,
        owners: Mapping[int, Program],
        ended: Sequence[Program],
        on_gpus: set[int],
        past_holders: set[Program],
    ) -> None:
        """Mark the trainers.

        `owners` has the program of each live process, by pid. `on_gpus` are the live processes
        that have come onto a GPU since the last poll, and `past_holders` the programs of the rest.
        """
        self._driver_lists_ours |= bool(on_gpus or past_holders)
        self._outside = set(filter(is_running, (self._outside | on_gpus) - owners.keys()))
        live = set(owners.values())
        working = {program for program in live if program.kind in WORKING_KINDS}
        found = {owners[pid] for pid in on_gpus & owners.keys()} | past_holders
        for program in found:
            program.holds_a_gpu = True
        known = {program for program in (*working, *ended) if program.kind is Kind.KNOWN_TRAINER}
        found |= known
        if self._on_host:
            found |= _largest_on_host(owners, [*working, *ended])
        elif not self._driver_lists_ours:  # as in a container, where it lists other pids
            unsure = (pid for pid, p in owners.items() if p in working and not p.is_trainer)
            found |= {owners[pid] for pid in unsure if _computes_on_a_gpu(pid)}
        works_elsewhere = self._outside or any(p.kind is Kind.RAY for p in live)
        if works_elsewhere and not known:
            now = seconds_since_boot()
            found |= {program for program in working if now - program.started > _DRIVER_SECONDS}
        for program in found:
            if program.kind in WORKING_KINDS and not queues_a_ray_job(program.words):
                _mark_with_those_above(program)


def _mark_with_those_above(trainer: Program) -> None:
    """Mark a trainer, and each shell or launcher above it that has not ended before it."""
    trainer.is_trainer, above = True, trainer.parent
    while above and above.kind is not Kind.RAY:
        if above.ended is not None and (trainer.ended is None or above.ended < trainer.ended):
            return
        above.is_trainer, above = True, above.parent


def _largest_on_host(owners: Mapping[int, Program], programs: Sequence[Program]) -> set[Program]:
    """The trainers on a host: programs with at least half the memory of the largest."""
    resident_mib = dict.fromkeys(owners.values(), 0.0)
    for pid, program in owners.items():
        pages = read_kernel_file(f"/proc/{pid}/statm").split()[1:2] or [b"0"]
        resident_mib[program] += int(pages[0]) * _MIB_PER_PAGE
    for program, mib in resident_mib.items():
        program.resident_mib = max(mib, program.resident_mib)
    working = [program for program in programs if program.kind in WORKING_KINDS]
    least_mib = max((program.resident_mib for program in working), default=0) / 2
    for program in working:
        if program.kind is not Kind.KNOWN_TRAINER and program.resident_mib < least_mib:
            program.is_trainer = False
    return {program for program in resident_mib if program.resident_mib >= least_mib}


def _computes_on_a_gpu(pid: int) -> bool:
    with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as descriptors:
        return any(os.readlink(each) in _GPU_FILES for each in descriptors)  # noqa: PTH115
    return False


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
    for part in (p for p in parts if p.ended is not None and not p.ended_well):
        had_a_client = (part.parent and part.parent.holds_a_gpu) or any(p.ended_well for p in parts)
        if part.exit_code not in _STOPPED or not had_a_client:  # a part that served may be killed
            failed.append(part)
    # The next trainer may fail before it reaches a GPU.
    last_seen = max((trainer.last_seen for trainer in good), default=math.inf)
    failed += [p for p in programs if p.crashed and not p.began_before(last_seen)]
    if first := min(failed, key=lambda trainer: trainer.started, default=None):
        failure = TrainerFailure(exit_code=first.exit_code, detail=_sentence(first))
        return JobEnding(trainer_failure=failure), first.error if first.is_trainer else b""
    lived_on = any((each.ended or 0) > last_seen + _CLEANUP_SECONDS for each in servers)
    exited_with_0 = {each.exit_code for each in (*good, *parts)} == {0}
    return JobEnding(trainers_exited_with_0=exited_with_0 and not lived_on), b""


def _served(server: Program, client: Program) -> bool:
    """Whether it served the client: it outlived it, reported no step, and was then killed."""
    if (
        server.kind is Kind.KNOWN_TRAINER
        or server.exit_code not in _STOPPED
        or server.met_its_time_limit
    ):
        return False
    ended = server.ended or 0
    # If it is not known which of them ended first, the server is the one that began first.
    may_have_outlived = ended > client.last_seen and server.started < client.started
    outlived = ended > (client.ended or 0) or may_have_outlived
    was_silent = server.events_bytes <= client.events_bytes
    return outlived and was_silent and server.began_before(client.last_seen)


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
    if trainer.has_unread_output:
        return (
            f"How the trainer {trainer.name} ended is not known: it gave no exit code, and its "
            "last output could not be read in time. Send the output of `measure` to a file."
        )
    if trainer.is_watched:
        return f"The trainer {trainer.name} did not exit by itself: a signal ended it."
    return (
        f"How the trainer {trainer.name} ended is not known, as the script hides its exit code and "
        "its errors. Let its standard error through, or send it to a file."
    )
