"""Read a user's log, which may be compressed or in UTF-16, as chunks of UTF-8."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import webencodings
from xopen import xopen

from ...protocols.errors import InputError, Problem

_CHUNK_BYTES = 256 * 1024
# A run of NULs counts once, since a crash can leave a hole of them in a good log.
_CONTROL = re.compile(r"\0+|[\x01-\x07\x0e-\x1a\x1c-\x1f]")
_MOST_CONTROL_SHARE = 0.1  # packed data has about 0.2, and UTF-16 that is read as UTF-8 has 0.5
_ASCII = re.compile(r"[\t-~]{2}")  # UTF-8 that is read as UTF-16 has none


def log_chunks(log: Path | str | BinaryIO, may_be_empty: bool = True) -> Iterator[bytes]:
    """Raises InputError for a log that cannot be read, or that would be misread."""
    place = str(log) if isinstance(log, Path | str) else "standard input"
    try:
        with xopen(log, "rb", threads=0) as stream:  # with threads, it may start other programs
            chunks = iter(partial(stream.read, _CHUNK_BYTES), b"")
            texts, encoding = webencodings.iter_decode(chunks, "utf-8", errors="ignore")
            start = next(texts, "")
            if len(_CONTROL.findall(start)) > _MOST_CONTROL_SHARE * len(start):
                cause = "is not text, or is in UTF-32, or in UTF-16 without a byte order mark."
                fix = "unpack it, or convert it, as with `iconv -f UTF-16LE -t UTF-8`."
            elif start and encoding.name != "utf-8" and not _ASCII.search(start):
                cause = "starts with UTF-16's mark, but does not look like a log in UTF-16."
                fix = "drop the mark with `tail -c +3`."
            elif not (start or may_be_empty):
                cause, fix = "is empty.", "give the run's standard output and standard error."
            else:
                yield from (text.encode() for text in chain([start], texts))
                return
    except Exception as error:  # each decompressor has an error class of its own
        reason = getattr(error, "strerror", None)
        cause = f"cannot be read ({reason or error})."
        salvage = "if it is cut off, give what `zcat` unpacks. If it is not packed, rename it."
        fix = "give the path of a readable log." if reason else salvage
    raise InputError(Problem(place, cause, fix))
