"""Without Slurm, a user's campaigns take turns on the GPUs of one machine."""

import errno
import hashlib
import os
import socket
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path


def lock_gpus(uuids: Iterable[str]) -> ExitStack | None:
    """Lock all of these GPUs until the result is closed. None if another process has one.

    A lock is the name of an abstract socket, which nothing connects to. It needs no folder, and the
    kernel frees it however its holder ends.
    """
    with ExitStack() as locks:
        for uuid in sorted(uuids):
            digest = hashlib.sha256(os.fsencode(f"{Path.home()} {uuid}")).hexdigest()
            try:
                locks.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0rlvram-gpu-{digest}")
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    return None
                raise
        return locks.pop_all()
