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
    """Hash a JSON value. The order of its keys does not matter."""
    return sha256_of_bytes(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())


class PinnedFile(TypedDict):
    """A file and the hash that it must keep."""

    path: str
    sha256: str
    stamp: str  # its size and times when it last had that hash


def pinned_file(path: Path, sha256: str | None = None) -> PinnedFile:
    """Pin a file to a hash, by default the one that it has now. Its first check stamps it."""
    digest = sha256_of_file(path) if sha256 is None else sha256
    return PinnedFile(path=str(path), sha256=digest, stamp="")


def still_holds(pin: PinnedFile) -> bool:
    """Whether the file has its pinned hash. Only a touched file is hashed, and stamped anew."""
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
    """Whether the file was written since its last check, even if its content was then restored."""
    try:
        stamp = _stamp_of(Path(pin["path"]))
    except OSError:
        return True
    # A backup or chmod changes ctime, the last field. If only that differs, the hash decides.
    if pin["stamp"] and stamp.split()[:-1] != pin["stamp"].split()[:-1]:
        return True
    return stamp != pin["stamp"] and not still_holds(pin)


def _stamp_of(path: Path) -> str:
    # Opening the file makes NFS ask its server, where stat would answer from a cache.
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        status = os.fstat(file.fileno())
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
