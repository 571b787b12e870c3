"""SHA-256 of bytes, files and JSON values."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any, TypedDict


def sha256_of_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def sha256_of_file(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def sha256_of_json(value: Any) -> str:
    """The same for equal values, whatever the order of their keys."""
    return sha256_of_bytes(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())


class PinnedFile(TypedDict):
    """A file and the hash that it must keep."""

    path: str
    sha256: str
    stamp: str  # its size and times when it last had that hash


def still_holds(pin: PinnedFile) -> bool:
    """Hashes the file only if it has been touched, and then updates the stamp."""
    path = Path(pin["path"])
    try:
        stamp = _stamp_of(path)
        if stamp != pin["stamp"] and not (path.is_file() and sha256_of_file(path) == pin["sha256"]):
            return False
    except OSError:
        return False
    pin["stamp"] = stamp
    return True


def was_written(pin: PinnedFile) -> bool:
    """Since it was last checked. Its content may have been put back, so no hash can clear it."""
    try:
        stamp = _stamp_of(Path(pin["path"]))
    except OSError:
        return True
    # Without ctime, which a backup or chmod changes too: then the hash decides.
    if pin["stamp"] and stamp.split()[:-1] != pin["stamp"].split()[:-1]:
        return True
    return stamp != pin["stamp"] and not still_holds(pin)


def _stamp_of(path: Path) -> str:
    # Opened, so that NFS asks its server and not its cache.
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        status = os.fstat(file.fileno())
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
