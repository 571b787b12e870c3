"""Compare paths as a script names them, which may hold glob patterns and unknown parts."""

import glob
import os
from fnmatch import fnmatchcase

from .unknown import LOOSE, MARK, UNKNOWN, plain

ANY_FOLDERS = "**"
SYSTEM_FOLDERS = ("/dev/", "/etc/", "/opt/", "/proc/", "/sys/", "/usr/")


def absolute(folder: str, name: str) -> str:
    """Make a path absolute and resolve its links. It starts with a mark if its root is unknown."""
    name = plain(name).replace(LOOSE, "")[:4000]
    path = name if name.startswith(("/", UNKNOWN)) else f"{plain(folder).replace(LOOSE, '')}/{name}"
    if UNKNOWN in path:
        return "/".join(
            part for at, part in enumerate(path.split("/")) if part.strip(".") or not at
        )
    return os.path.realpath(path.encode(errors="replace")).decode(errors="replace")


def is_here(path: str) -> bool:
    """Whether a file or folder on this machine has that name, or matches that pattern."""
    if UNKNOWN in path:
        return False
    return os.path.lexists(path) or next(glob.iglob(path), None) is not None  # noqa: PTH207


def covers(outer: str, inner: str) -> bool:
    """Whether `outer` may be `inner`, or a folder that holds it."""
    folders, parts = outer.rstrip("/").split("/"), inner.split("/")
    if folders[0] != parts[0]:  # an unknown root is the same only as itself
        return False
    for at, folder in enumerate(folders[1:], 1):
        if at >= len(parts):
            return False
        if folder == ANY_FOLDERS:
            return any(_may_be_equal(folders[-1], part) for part in parts[at:])
        if parts[at] == ANY_FOLDERS:
            return _may_be_equal(folders[-1], parts[-1])
        if not _may_be_equal(folder, parts[at]):
            return False
    return True


def overlap(one: str, other: str) -> bool:
    return covers(one, other) or covers(other, one)


def _may_be_equal(one: str, other: str) -> bool:
    if one == other:
        return True
    one, other = MARK.sub("*", one)[:255], MARK.sub("*", other)[:255]
    if "*" in one and "*" in other:
        starts = sorted(each.partition("*")[0] for each in (one, other))
        ends = sorted((each.rpartition("*")[2] for each in (one, other)), key=len)
        return starts[1].startswith(starts[0]) and ends[1].endswith(ends[0])
    return fnmatchcase(one, other) or fnmatchcase(other, one)
