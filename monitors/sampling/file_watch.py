"""Sleep until a file is written to, through inotify: polling it would double the sampler's CPU."""

import ctypes
import os
import select
from contextlib import suppress

_IN_MODIFY = 0x2
_POLL_SECONDS = 0.1  # where inotify is not to be had


class FileWatch:
    def __init__(self, path: str) -> None:
        libc = ctypes.CDLL(None)
        self._wake_end, self._waker = os.pipe()
        with suppress(OSError):
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666))
        watch = libc.inotify_init1(os.O_CLOEXEC)
        self._watching = (
            watch >= 0 and libc.inotify_add_watch(watch, os.fsencode(path), _IN_MODIFY) >= 0
        )
        self._descriptors = [self._wake_end, watch] if self._watching else [self._wake_end]

    def wait(self, timeout_seconds: float) -> None:
        """Returns early after a write or a `wake`."""
        timeout_seconds = timeout_seconds if self._watching else min(timeout_seconds, _POLL_SECONDS)
        for descriptor in select.select(self._descriptors, [], [], timeout_seconds)[0]:
            os.read(descriptor, 4096)

    def wake(self) -> None:
        os.write(self._waker, b"\0")
