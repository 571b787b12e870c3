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
    """The result of `look(path)`, or None if the path is still missing after a refresh."""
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
    """Drop the cached misses in and above a folder. Returns False if it does not exist."""
    try:
        return bool(look_up(str(folder), _begin_listing))
    except PermissionError:  # a folder above the campaign may let us through, but not list it
        return True


def make_folder(folder: Path) -> None:
    """Create a folder. `mkdir(exist_ok=True)` fails if a cached miss hides another node's."""
    if not exists(folder):
        make_folder(folder.parent)
        with suppress(FileExistsError):
            folder.mkdir()
        refresh(folder.parent)


def _begin_listing(folder: str) -> bool:
    """Start a listing, which refreshes the cache. Finishing it would make misses quadratic."""
    with os.scandir(folder) as entries:
        next(entries, None)
    return True
