"""Which processes descend from one root, read from /proc.

psutil parses every process of the machine on each call, which would cost more than all the
sampling together. This reads each new process once.
"""

import math
import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_EXITING, _FORKED_WITHOUT_EXEC = 0x4, 0x40
_CLOCK_BOOTTIME = 7  # conda's older builds of Python lack time.CLOCK_BOOTTIME
_FORK_SECONDS = 0.5  # a process shows in /proc well within this time of getting its pid
_RELIST_SECONDS = 3  # one that `hidepid` hid shows after its exec, with no new pid


class ProcessStatus(NamedTuple):
    """What /proc/PID/stat says of a process."""

    running: bool  # false for a zombie
    parent: int
    forked: bool  # it was forked, and has not called exec since
    start_ticks: int  # since boot, so a step of the wall clock does not move it
    exiting: bool  # true for a zombie too


def read_kernel_file(path: str) -> bytes:
    """Read a small file of /proc or /sys. The result is empty if it is gone or hidden."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return b""
    try:
        return os.read(descriptor, 65536)  # `status` lists every group before the memory
    except OSError:
        return b""
    finally:
        os.close(descriptor)


def process_status(pid: int) -> ProcessStatus | None:
    fields = read_kernel_file(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    if not fields:
        return None
    forked, exiting = (bool(int(fields[6]) & flag) for flag in (_FORKED_WITHOUT_EXEC, _EXITING))
    return ProcessStatus(fields[0] not in b"ZX", int(fields[1]), forked, int(fields[19]), exiting)


def seconds_since_boot() -> float:
    """The clock that a process's start is given in."""
    return time.clock_gettime(_CLOCK_BOOTTIME)


def is_running(pid: int) -> bool:
    status = process_status(pid)
    return status is not None and status.running


def children_of(pid: int) -> list[int]:
    """The children of a process's main thread, including those that `hidepid` hides."""
    return list(map(int, read_kernel_file(f"/proc/{pid}/task/{pid}/children").split()))


class ProcessTree:
    """The descendants of a subreaper, which adopts their orphans. It excludes this process."""

    def __init__(self, root_pid: int) -> None:
        self._root_pid = root_pid
        self._seen: set[str] = set()
        self._members: set[int] = set()
        self._last_pid, self._last_pid_at = b"", 0.0  # the kernel's newest, and since when
        self._listed_at = -math.inf  # of a listing that surely held the newest pid

    def contains(self, pid: int) -> bool | None:
        """Whether the process is in the tree. None if there is no such process."""
        for _ in range(3):  # an ancestor may end during the walk; the orphan then has a new parent
            last = pid
            while (status := process_status(last)) and status.parent not in (0, self._root_pid):
                last = status.parent
            if status:
                return status.parent == self._root_pid
            # Judge by its session a setuid process, such as Apptainer's, that `hidepid` hides.
            with suppress(OSError):
                return not {last, os.getsid(last)}.isdisjoint(children_of(self._root_pid))
            if last == pid:
                return None
        return False

    def members(self) -> set[int]:
        # Listing /proc is the costly part, and finds no new process unless a pid was given out.
        last_pid, now = read_kernel_file("/proc/sys/kernel/ns_last_pid"), time.monotonic()
        is_fresh = now - self._listed_at < _RELIST_SECONDS
        if not last_pid or last_pid != self._last_pid:
            self._last_pid, self._last_pid_at = last_pid, now
        elif is_fresh and all(os.access(f"/proc/{pid}", os.F_OK) for pid in self._members):
            return self._members
        self._listed_at = now if now - self._last_pid_at > _FORK_SECONDS else -math.inf
        names = set(os.listdir("/proc"))  # noqa: PTH208 - several times faster
        if names != self._seen:
            new = {int(name) for name in names - self._seen if name.isdigit()} - {os.getpid()}
            self._members = {pid for pid in self._members if str(pid) in names}
            self._members |= {pid for pid in new if self.contains(pid)}
            self._seen = names
        return self._members


class InheritingProcesses(ProcessTree):
    """The tree, plus every process that inherited a variable, such as those that srun starts."""

    def __init__(self, root_pid: int, variable: str, value: str) -> None:
        super().__init__(root_pid)
        self._variable, self._value = variable.encode(), os.fsencode(value)

    def contains(self, pid: int) -> bool | None:
        """Also None for a process that is exiting, because its variables are no longer shown."""
        if (inside := super().contains(pid)) or self._belongs(pid):
            return True
        status = process_status(pid)
        return None if status and status.exiting else inside

    def _belongs(self, pid: int) -> bool:
        # Ray's workers overwrite their environment with a title, so look at their ancestors too.
        while status := process_status(pid):
            with suppress(OSError):
                variables = Path(f"/proc/{pid}/environ").read_bytes()
                if found := re.search(rb"(?:^|\0)%b=([^\0]*)" % self._variable, variables):
                    return found[1] == self._value
            pid = status.parent
        return False


class JobProcesses(InheritingProcesses):
    """The tree, plus every other process of one Slurm job."""

    def __init__(self, root_pid: int, job_id: str) -> None:
        super().__init__(root_pid, "SLURM_JOB_ID", job_id)
        self._own_cgroup = _job_cgroup("self")

    def _belongs(self, pid: int) -> bool:
        cgroup = _job_cgroup(pid)
        if cgroup and cgroup.startswith(b"job_"):
            return cgroup == b"job_" + self._value
        if cgroup and self._own_cgroup:  # from Slurm 26.05, its name is not the job's id
            return cgroup == self._own_cgroup
        return super()._belongs(pid)


def _job_cgroup(pid: int | str) -> bytes | None:
    """The name of the cgroup that Slurm made for a process's job, above those of its steps."""
    found = re.search(rb"/(job_\d+\b|[^/\n]+(?=/step_))", read_kernel_file(f"/proc/{pid}/cgroup"))
    return found[1] if found else None
