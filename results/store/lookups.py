"""Look for files past NFS's cache of "no such file", which can be a minute old.

Listing a folder drops what is cached about its entries. So a miss counts only if it repeats after
a listing, and a hit costs nothing more.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

_Found = TypeVar("_Found")


def look_up(path: str, look: Callable[[str], _Found]) -> _Found | None:
    """What `look` gives for the path; None if there is no such path now."""
    try:
        try:
            return look(path)
        except FileNotFoundError:
            folder = Path(path).parent
            return look(path) if folder != Path(path) and refresh(folder) else None
    except (FileNotFoundError, NotADirectoryError):
        return None


def exists(path: Path) -> bool:
    return look_up(str(path), os.stat) is not None


def refresh(folder: Path) -> bool:
    """Forget this folder's cached misses, and any that hides the folder. False if there is none."""
    try:
        return bool(look_up(str(folder), _begin_listing))
    except PermissionError:  # a folder above the campaign may let us through, but not list it
        return True


def make_folder(folder: Path) -> None:
    """`mkdir(exist_ok=True)` fails if another node made it, and a cached miss still hides it."""
    if not exists(folder):
        make_folder(folder.parent)
        with suppress(FileExistsError):
            folder.mkdir()
        refresh(folder.parent)


def _begin_listing(folder: str) -> bool:
    """The cache is checked as a listing starts. Whole ones would make many misses quadratic."""
    with os.scandir(folder) as entries:
        next(entries, None)
    return True
