"""Learn the secrets in the variables and arguments of a run's processes, while they live."""

import os
import threading
from contextlib import suppress
from pathlib import Path

from ...monitors.process_tree import ProcessTree
from ...protocols.noted_secrets import SecretNotes

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 2.0
_PAUSE_GROWTH = 1.2  # a script starts most of its programs early
_LAST_LOOK_SECONDS = 1.0


class SecretWatch:
    """It has its own thread, as reading a process that is stuck in the GPU driver can block."""

    def __init__(self, folder: Path) -> None:
        self._notes, self._processes = SecretNotes(folder), ProcessTree(os.getpid())
        self._notes.create()
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def end(self, wait: bool) -> None:
        """It looks once more, so call it before the remaining processes are ended."""
        self._ending.set()
        if wait:
            self._thread.join(_LAST_LOOK_SECONDS)

    def _watch(self) -> None:
        pause, is_last = _FIRST_PAUSE_SECONDS, False
        while not is_last:
            is_last = self._ending.wait(pause)
            pause = min(pause * _PAUSE_GROWTH, _LONGEST_PAUSE_SECONDS)
            for pid in self._processes.members():  # known ones too: `exec` brings new variables
                with suppress(OSError):
                    self._notes.learn(_words(pid, "environ"), _words(pid, "cmdline"))


def _words(pid: int, name: str) -> list[str]:
    return os.fsdecode(Path(f"/proc/{pid}/{name}").read_bytes()).strip("\0").split("\0")
