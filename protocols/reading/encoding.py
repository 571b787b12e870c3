"""Read a user's file, within a size limit, as bytes or as text."""

import json
import os
import re
from pathlib import Path

from ..errors import InputError, Problem

MAX_FILE_BYTES = 16 * 2**20
# Signs that a file which reads only as Windows-1252 is damaged Unicode: a byte order mark, or
# UTF-8 for a Latin letter, for a symbol, or for two characters in a row.
_UNICODE = re.compile(
    rb"\A(?:\xff\xfe|\xfe\xff)|[\xc2-\xc5][\x80-\xbf]|[\xe2\xef\xf0][\x80-\xbf]{2}"
    rb"|(?:[\xc2-\xef][\x80-\xbf]{1,2}){2}"
)


def expand_home(path: str | Path) -> Path:
    """Expand `~`. Path.expanduser raises for an unknown `~user`; here it is a missing file."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:  # ValueError: the name holds a NUL
        cause = f"cannot be read ({getattr(error, 'strerror', error)})."
        raise InputError(Problem(str(path), cause, "give the path of a readable file.")) from None
    if len(content) > MAX_FILE_BYTES:
        cause = f"is larger than the limit of {MAX_FILE_BYTES >> 20} MiB."
        raise InputError(Problem(str(path), cause, "check that it is the right file, or split it."))
    return content


def decode(content: bytes, place: str, is_stored: bool = False) -> str:
    """Decode Unicode or Windows-1252 to text with Unix line ends and no byte order mark.

    A campaign's stored protocol must always open, so garbled accents are accepted in it.
    """
    from charset_normalizer import from_bytes

    encodings = [json.detect_encoding(content).removesuffix("-sig"), "cp1252"]
    # With chunk_size=0, valid Unicode always wins. Otherwise the library scores how natural each
    # reading looks, and takes some short UTF-8 files for Windows-1252.
    match = from_bytes(
        content, steps=1, chunk_size=0, cp_isolation=encodings, preemptive_behaviour=False
    ).best()
    if match is None or "\0" in (text := str(match)):
        cause = "is a workbook, or otherwise not text in a known encoding."
        raise InputError(Problem(place, cause, "save it as UTF-8 text or CSV."))
    if match.encoding == "cp1252" and _UNICODE.search(content) and not is_stored:
        cause = "is damaged, or mixes Unicode with another encoding."
        raise InputError(Problem(place, cause, "check its accents, and save it as UTF-8."))
    text = text.lstrip("\ufeff").rstrip("\x1a")  # DOS tools end a file with Ctrl-Z
    return text.replace("\r\n", "\n").replace("\r", "\n")
