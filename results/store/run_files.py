"""The hashes of a run's evidence files."""

import os
from collections.abc import Iterator
from pathlib import Path

from ...protocols.hashing import sha256_of_file
from .files import DRAFT_PREFIX
from .records import EXIT, IDLE_AFTER, RESULT

_WRITTEN_LATER = (EXIT, IDLE_AFTER, RESULT)
# Left by interrupted writes, by NFS, and by file browsers on a laptop.
_LITTER = (DRAFT_PREFIX, ".nfs", ".DS_Store", "._", "Thumbs.db", "desktop.ini")


def is_litter(name: str) -> bool:
    return name.startswith(_LITTER)


def hash_run_files(folder: Path) -> dict[str, str]:
    return {
        name: sha256_of_file(folder / name)
        for name in sorted(_regular_files(folder))
        if name not in _WRITTEN_LATER
    }


def _regular_files(folder: Path) -> Iterator[str]:
    for entry in os.scandir(folder):
        if is_litter(entry.name):
            continue
        if entry.is_dir(follow_symlinks=False):
            yield from (f"{entry.name}/{name}" for name in _regular_files(Path(entry.path)))
        elif entry.is_file():
            yield entry.name
