"""Find the trainers among a job's programs, which are those that the measured memory serves."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress

from ....monitors.process_tree import read_kernel_file
from .kinds import WORKING_KINDS, Kind, queues_a_ray_job
from .program import Program, seconds_since_boot

_GPU_FILES = ("/dev/nvidia-uvm", "/dev/kfd")  # open in a process that computes; NVML needs neither
_DRIVER_SECONDS = 10  # a program that ends sooner is not the one that Ray or srun works for
_MIB_PER_PAGE = os.sysconf("SC_PAGE_SIZE") / 2**20


class TrainerFinder:
    """Sets each program's `is_trainer`, at every poll."""

    def __init__(self, on_host: bool) -> None:
        self._on_host = on_host
        self._driver_lists_ours = False

    def mark(
        self, owners: Mapping[int, Program], ended: Sequence[Program], on_gpus: set[int]
    ) -> None:
        """Mark the trainers. `owners` has the program of each live process, by pid."""
        self._driver_lists_ours |= bool(on_gpus)
        live = set(owners.values())
        working = {program for program in live if program.kind in WORKING_KINDS}
        found = {owners[pid] for pid in on_gpus & owners.keys()}
        for program in found:
            program.holds_a_gpu = True
        found |= {program for program in working if program.kind is Kind.VERL}
        if self._on_host:
            found |= _largest_on_host(owners, [*working, *ended])
        elif not self._driver_lists_ours:  # as in a container, where it lists other pids
            unsure = (pid for pid, p in owners.items() if p in working and not p.is_trainer)
            found |= {owners[pid] for pid in unsure if _computes_on_a_gpu(pid)}
        works_elsewhere = on_gpus - owners.keys() or any(p.kind is Kind.RAY for p in live)
        if works_elsewhere and all(p.kind is not Kind.VERL for p in (*working, *ended)):
            now = seconds_since_boot()
            found |= {program for program in working if now - program.started > _DRIVER_SECONDS}
        for program in found & working:
            if not queues_a_ray_job(program.words):
                _mark_with_those_above(program)


def _mark_with_those_above(program: Program) -> None:
    program.is_trainer = True
    if (above := program.parent) and above.ended is None and above.kind is not Kind.RAY:
        _mark_with_those_above(above)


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
        if program.kind is not Kind.VERL and program.resident_mib < least_mib:
            program.is_trainer = False
    return {program for program in resident_mib if program.resident_mib >= least_mib}


def _computes_on_a_gpu(pid: int) -> bool:
    with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as descriptors:
        return any(os.readlink(each) in _GPU_FILES for each in descriptors)  # noqa: PTH115
    return False
