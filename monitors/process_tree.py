"""Which processes descend from one root, read from /proc.

psutil parses every process of the machine on each call, which would cost more than all the
sampling together. This reads each new process once.
"""

import os
from typing import NamedTuple

from .source import MIB

_PAGE_MIB = os.sysconf("SC_PAGE_SIZE") / MIB
_FORKED_WITHOUT_EXEC = 0x40


class _Status(NamedTuple):
    state: bytes
    parent: int
    flags: int


def _read(pid: int, name: str) -> bytes:
    """A file of the process; empty if the process is gone or hidden."""
    try:
        descriptor = os.open(f"/proc/{pid}/{name}", os.O_RDONLY)
    except OSError:
        return b""
    try:
        return os.read(descriptor, 4096)
    except OSError:
        return b""
    finally:
        os.close(descriptor)


def _status(pid: int) -> _Status | None:
    fields = _read(pid, "stat").rpartition(b")")[2].split()
    return _Status(fields[0], int(fields[1]), int(fields[6])) if fields else None


def is_running(pid: int) -> bool:
    status = _status(pid)
    return status is not None and status.state not in b"ZX"


class ProcessTree:
    """The descendants of a subreaper, which keeps orphans in the tree. Never this process."""

    def __init__(self, root_pid: int) -> None:
        self._root_pid = root_pid
        self._seen: set[str] = set()
        self._members: set[int] = set()

    def contains(self, pid: int) -> bool | None:
        """None if the process cannot be seen."""
        for _ in range(3):  # an ancestor may end during the walk; the orphan then has a new parent
            status = _status(pid)
            if status is None:
                return None
            while status and status.parent not in (0, self._root_pid):
                status = _status(status.parent)
            if status:
                return status.parent == self._root_pid
        return False

    def members(self) -> set[int]:
        names = set(os.listdir("/proc"))  # noqa: PTH208 - several times faster
        if names != self._seen:
            new = {int(name) for name in names - self._seen if name.isdigit()} - {os.getpid()}
            self._members = {pid for pid in self._members if str(pid) in names}
            self._members |= {pid for pid in new if self.contains(pid)}
            self._seen = names
        return self._members

    def resident_mib(self) -> float:
        """Quick, but counts a shared page once for each process that maps it."""
        return sum(_resident_pages(pid)[0] for pid in self.members()) * _PAGE_MIB

    def exact_mib(self) -> float:
        """Counts each page once. Slower with several processes: it walks their page tables."""
        pids = [pid for pid in self.members() if not _borrows_address_space(pid)]
        if len(pids) == 1:
            return _resident_pages(pids[0])[0] * _PAGE_MIB
        return sum(_proportional_mib(pid) for pid in pids)


def _resident_pages(pid: int) -> tuple[int, int]:
    """All resident pages, and those of them that files back."""
    fields = _read(pid, "statm").split()
    return (int(fields[1]), int(fields[2])) if fields else (0, 0)


def _proportional_mib(pid: int) -> float:
    _, found, rest = _read(pid, "smaps_rollup").partition(b"\nPss:")
    return int(rest.split()[0]) / 1024 if found else _resident_pages(pid)[0] * _PAGE_MIB


def _borrows_address_space(pid: int) -> bool:
    """Between vfork and exec, a child shows all its parent's memory as its own."""
    status = _status(pid)
    return (
        status is not None
        and bool(status.flags & _FORKED_WITHOUT_EXEC)
        and _resident_pages(pid)[1] == _resident_pages(status.parent)[1]
    )
