"""Read the text of a user's script. Every reader of scripts goes through here."""

from pathlib import Path

from ..protocols.errors import InputError, Problem
from ..protocols.reading.encoding import read_bytes


def script_text(path: Path) -> str:
    """Read a script as UTF-8, without a byte order mark and with Unix line ends.

    bash accepts other bytes too, such as Latin-1 in a comment. Each of those becomes U+FFFD.
    """
    text = read_bytes(path).decode("utf-8-sig", errors="replace")
    if "\0" in text:
        cause = "has NUL bytes, as UTF-16 and binary files do, so it is not a script for bash."
        fix = "save it as UTF-8, for example with `iconv -f UTF-16 -t UTF-8`."
        raise InputError(Problem(str(path), cause, fix))
    return text.replace("\r\n", "\n")
