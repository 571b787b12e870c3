"""Read a user's text file, however their editor or spreadsheet encoded it."""

import math
import os
import re
from pathlib import Path

from ..errors import InputError, Problem

MAX_FILE_BYTES = 16 * 2**20

_ENCODINGS = ["utf_8", "cp1252", "utf_16", "utf_32", "utf_16_le", "utf_16_be"]  # likeliest first
# Almost any bytes pass as UTF-16. The formats that we read have runs of ASCII, and no NUL.
_TEXT = re.compile(r"(?=.?\Z|.*?[\x01-\x7f]{2})[^\0]*", re.DOTALL)
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def expand_home(path: str | Path) -> Path:
    """Unlike Path.expanduser, this leaves `~nobody-known` as it is, to be reported as missing."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:  # ValueError: no file can have such a name
        cause = f"cannot be read ({getattr(error, 'strerror', error)})."
        raise InputError(Problem(str(path), cause, "give the path of a readable file.")) from None
    if len(content) > MAX_FILE_BYTES:
        cause = f"is larger than the limit of {MAX_FILE_BYTES >> 20} MiB."
        raise InputError(Problem(str(path), cause, "check that it is the right file, or split it."))
    return content


def decode(content: bytes, place: str) -> str:
    """The text, without a byte order mark and with Unix line ends."""
    from charset_normalizer import from_bytes

    if content.startswith(_WORKBOOK_SIGNATURES):
        raise InputError(Problem(place, "is a workbook or an archive.", "save it as CSV or text."))
    matches = from_bytes(
        content, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    # Not matches.best(), which reads some short UTF-8 files as UTF-16.
    readings = {each.encoding: each for match in matches for each in (match, *match.submatch)}
    for reading in filter(None, map(readings.get, _ENCODINGS)):
        if _TEXT.fullmatch(text := str(reading).lstrip("\ufeff").rstrip("\x1a")):
            return text.replace("\r\n", "\n").replace("\r", "\n")
    raise InputError(Problem(place, "is not text in a known encoding.", "save it as UTF-8."))


def read_text(path: Path) -> str:
    return decode(read_bytes(path), str(path))
