"""Read a user's log, which may be compressed or in UTF-16, as chunks of UTF-8."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

import webencodings
from xopen import xopen

from ...protocols.errors import InputError, Problem

_CHUNK_BYTES = 256 * 1024
_UNMARKED_UTF_16 = re.compile(r"\0?(?:[^\0]\0){4}")  # what it looks like when read as UTF-8
_ASCII = re.compile(r"[\t-~]{2}")  # UTF-8 that is read as UTF-16 has none


def log_chunks(log: Path | str | BinaryIO) -> Iterator[bytes]:
    """Raises InputError for a log that cannot be read, or that would be misread."""
    place = str(log) if isinstance(log, Path | str) else "standard input"
    for index, (text, encoding) in enumerate(_decoded(log, place)):
        if index == 0 and _UNMARKED_UTF_16.match(text):
            fix = "convert it with `iconv -f UTF-16LE -t UTF-8` (or UTF-16BE)."
            raise InputError(Problem(place, "looks like UTF-16 without a byte order mark.", fix))
        if index == 0 and encoding != "utf-8" and not _ASCII.search(text):
            cause = "starts with UTF-16's byte order mark, but does not look like a log in UTF-16."
            raise InputError(Problem(place, cause, "drop the mark with `tail -c +3`."))
        yield text.encode()


def _decoded(log: Path | str | BinaryIO, place: str) -> Iterator[tuple[str, str]]:
    try:
        with xopen(log, "rb", threads=0) as stream:
            chunks = iter(partial(stream.read, _CHUNK_BYTES), b"")
            texts, encoding = webencodings.iter_decode(chunks, "utf-8", errors="ignore")
            yield from ((text, encoding.name) for text in texts)
    except Exception as error:  # each decompressor has an error class of its own
        reason = getattr(error, "strerror", None)
        salvage = "it is damaged or cut off; unpack what is left with `zcat`, and give that."
        fix = "give the path of a readable log." if reason else salvage
        raise InputError(Problem(place, f"cannot be read ({reason or error}).", fix)) from None
