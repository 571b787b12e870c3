"""Read a user's text file, however their editor or spreadsheet encoded it."""

import codecs
import os
from pathlib import Path

from ..errors import InputError, Problem

MAX_FILE_BYTES = 16 * 2**20

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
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
    if content.startswith(_WORKBOOK_SIGNATURES):
        raise InputError(Problem(place, "is a workbook or an archive.", "save it as CSV or text."))
    for encoding in _likely_encodings(content):
        try:
            text = content.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            text = text.lstrip("\ufeff").rstrip("\x1a")
            return text.replace("\r\n", "\n").replace("\r", "\n")
    raise InputError(Problem(place, "is not text in a known encoding.", "save it as UTF-8."))


def read_text(path: Path) -> str:
    return decode(read_bytes(path), str(path))


def _likely_encodings(content: bytes) -> list[str]:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if content.startswith(mark):
            return [encoding]
    if b"\0" in content[:2]:
        return ["utf-16-be" if content[0] == 0 else "utf-16-le"]
    return ["utf-8", "cp1252"]
