"""Write reports and tables: whole or not at all, and never over a record or a user's own file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ...protocols.errors import Problem
from ..store.campaign import HEADER, is_measure
from ..store.files import DRAFT_PREFIX
from ..store.lookups import exists
from ..store.records import MEASURED_RUN
from .integrity import TOP_LEVEL_RECORDS

_FIX = "give another path."
_CAMPAIGN_RECORDS = (*TOP_LEVEL_RECORDS, "protocol.json", "protocol.yaml")
_SIGNATURE_BYTES = 4096


def destination_problems(folder: Path) -> list[Problem]:
    if folder.exists() and not folder.is_dir():
        return [Problem(str(folder), "is a file, not a folder.", _FIX)]
    return _record_problems(folder)


def file_problems(path: Path, signature: bytes) -> list[Problem]:
    """Why `path` may not be written. An existing file must be empty or have our signature."""
    if (problems := _record_problems(path)) or not path.exists():
        return problems
    if not path.is_file():
        return [Problem(str(path), "is not a file.", "give the name of a file.")]
    with path.open("rb") as file:
        start = file.read(_SIGNATURE_BYTES)
    if start and signature not in start:
        cause = "exists, and is no earlier output of this command."
        return [Problem(str(path), cause, f"remove it, or {_FIX}")]
    return []


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a draft file to write, which replaces `path` unless the block raises."""
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(DRAFT_PREFIX + os.urandom(8).hex())
    try:
        yield draft
        draft.replace(path)
    except OSError as error:
        if error.filename in (None, str(draft)):
            error.filename = str(path)
        raise
    finally:
        draft.unlink(missing_ok=True)


def _record_problems(path: Path) -> list[Problem]:
    """Refuse a path among a folder's records, where even a new file would fail the audit."""
    real = Path(os.path.realpath(path))
    for entry in (real, *real.parents):
        in_campaign = entry.name in _CAMPAIGN_RECORDS and exists(entry.parent / HEADER)
        if in_campaign or (entry.name == MEASURED_RUN and is_measure(entry.parent)):
            return [Problem(str(path), f"is among the records of {entry.parent}.", _FIX)]
    return []
