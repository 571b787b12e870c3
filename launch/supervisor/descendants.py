"""End a whole process tree, daemons and orphans included."""

import ctypes
import os
import signal
import time
from collections.abc import Collection
from contextlib import suppress

import psutil

from ...protocols.timing import TERM_GRACE_SECONDS

_PR_SET_CHILD_SUBREAPER = 36
_KILL_WAIT_SECONDS = 60  # a process can spend long inside the GPU driver as it dies
_TRACKER_GRACE_SECONDS = 3


class Descendants:
    """Makes this process the parent of every orphan below it, so that none can slip away."""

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
        """TERM, then KILL, for all but the subtrees in `spare`. Returns those that outlive both."""
        kill_at = time.monotonic() + grace_seconds
        warned: set[psutil.Process] = set()
        pause = 0.005
        while (left := self._remaining(spare)) and time.monotonic() < kill_at + _KILL_WAIT_SECONDS:
            for process in left:
                with suppress(psutil.Error):
                    if time.monotonic() >= kill_at + _extra_grace_seconds(process):
                        process.kill()
                    elif process not in warned:
                        process.terminate()
                        process.send_signal(signal.SIGCONT)
            warned.update(left)
            time.sleep(pause)
            pause = min(pause * 2, 0.1)
        return [process.pid for process in left]

    def _remaining(self, spare: Collection[int]) -> list[psutil.Process]:
        children = [child for child in psutil.Process().children() if child.pid not in spare]
        found = list(children)  # those reaped now count once more: their orphans come to us
        for child in children:
            self.reap(child.pid)
            with suppress(psutil.Error):
                found += child.children(recursive=True)
        return found


def _extra_grace_seconds(process: psutil.Process) -> float:
    """Python's resource tracker must outlive the others: it then removes their shared memory."""
    with suppress(psutil.Error):
        if "from multiprocessing.resource_tracker import" in " ".join(process.cmdline()):
            return _TRACKER_GRACE_SECONDS
    return 0
