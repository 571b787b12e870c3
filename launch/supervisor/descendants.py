"""End a whole process tree, daemons and orphans included."""

import ctypes
import os
import signal
import time
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress

from ...monitors.process_tree import ProcessStatus, children_of, process_status, read_kernel_file
from ...protocols.timing import TERM_GRACE_SECONDS

_PR_SET_CHILD_SUBREAPER = 36
_KILL_WAIT_SECONDS = 60  # a process can spend long inside the GPU driver as it dies
_TRACKER_GRACE_SECONDS = 3


class Descendants:
    """Makes this process adopt every orphan below it, so that none escapes the cleanup."""

    def __init__(self) -> None:
        if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
            raise OSError(ctypes.get_errno(), "cannot become a subreaper")
        self.exit_codes: dict[int, int] = {}

    def reap(self, pid: int = -1) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(pid, os.WNOHANG))[0]:
                self.exit_codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])

    def end(
        self, spare: Collection[int] = (), grace_seconds: float = TERM_GRACE_SECONDS
    ) -> list[int]:
        """Send TERM, then KILL, to all but the subtrees in `spare`. Returns those that survive."""
        kill_at = time.monotonic() + grace_seconds
        warned: set[tuple[int, int]] = set()
        pause = 0.005
        while True:
            everyone = _all_processes()
            # A zombie counts until it is reaped, because it may have left orphans not yet seen.
            left = _below_us(everyone, set(spare))
            overdue_seconds = time.monotonic() - kill_at
            if not left or overdue_seconds >= _KILL_WAIT_SECONDS:
                return list(left)
            spares_trackers = overdue_seconds < _TRACKER_GRACE_SECONDS
            if not spares_trackers:
                _kill_groups(left, everyone.keys() - left.keys())
            for pid, status in left.items():
                if overdue_seconds >= 0 and not (spares_trackers and _is_resource_tracker(pid)):
                    _send(pid, status, signal.SIGKILL)
                elif (pid, status.start_ticks) not in warned:
                    warned.add((pid, status.start_ticks))
                    _send(pid, status, signal.SIGTERM, signal.SIGCONT)
                if not status.running:
                    self.reap(pid)
            time.sleep(pause)
            pause = min(pause * 2, 0.1)


def _all_processes() -> dict[int, ProcessStatus]:
    pids = map(int, filter(str.isdigit, os.listdir("/proc")))  # noqa: PTH208 - several times faster
    visible = {pid: status for pid in pids if (status := process_status(pid))}
    # `hidepid` hides a setuid child, such as Apptainer. It began after us, and may have ended.
    hidden = visible[os.getpid()]._replace(running=False, parent=os.getpid())
    unlisted = (pid for pid in children_of(os.getpid()) if pid not in visible)
    return {pid: process_status(pid) or hidden for pid in unlisted} | visible


def _below_us(everyone: dict[int, ProcessStatus], spare: set[int]) -> dict[int, ProcessStatus]:
    """Our descendants outside the subtrees in `spare`, with parents before their children."""
    children = defaultdict(list)
    for pid, status in everyone.items():
        parent = everyone.get(status.parent)
        if parent and parent.start_ticks <= status.start_ticks:  # else the pid was used again
            children[status.parent].append(pid)
    found = [pid for pid in children.pop(os.getpid(), []) if pid not in spare]
    for pid in found:  # the list grows during the loop
        found.extend(children.pop(pid, []))
    return {pid: everyone[pid] for pid in found}


def _send(pid: int, seen: ProcessStatus, *signals: int) -> None:
    """Signal a process, unless its pid has gone to another process since it was seen."""
    now = process_status(pid)
    is_unreaped_child = seen.parent == os.getpid()  # so its pid is still its own
    if is_unreaped_child or (now and now.start_ticks == seen.start_ticks):
        with suppress(ProcessLookupError, PermissionError):
            for number in signals:
                os.kill(pid, number)


def _kill_groups(ours: dict[int, ProcessStatus], others: Collection[int]) -> None:
    """Kill our children's process groups, since one that keeps forking outruns any listing.

    Only our own children's groups are safe: their ids cannot be reused until we reap them.
    """
    children = [pid for pid, status in ours.items() if status.parent == os.getpid()]
    for group in _groups(children) - _groups(others) - {0, 1}:  # 0 means our group, and 1 all
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(group, signal.SIGKILL)


def _groups(pids: Collection[int]) -> set[int]:
    groups = set()
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            groups.add(os.getpgid(pid))
    return groups


def _is_resource_tracker(pid: int) -> bool:
    """Python's resource tracker must outlive the others: it then removes their shared memory."""
    command = read_kernel_file(f"/proc/{pid}/cmdline")
    return b"from multiprocessing.resource_tracker import" in command
