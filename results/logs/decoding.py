"""A log's bytes in blocks, unzipped and in UTF-8."""

import codecs
import re
import zlib
from collections.abc import Iterator
from itertools import chain
from typing import BinaryIO

BLOCK_BYTES = 256 * 1024
_GZIP_FORMAT = 16 + zlib.MAX_WBITS


def utf_8_chunks(stream: BinaryIO) -> Iterator[bytes]:
    """The log may be gzipped, or in UTF-16."""
    decoder = None
    for index, chunk in enumerate(_chunks(stream)):
        if index == 0 and (encoding := _utf_16_encoding(chunk)):
            decoder = codecs.getincrementaldecoder(encoding)(errors="ignore")
        yield decoder.decode(chunk).encode() if decoder else chunk


def _chunks(stream: BinaryIO) -> Iterator[bytes]:
    first = stream.read(BLOCK_BYTES)
    chunks = chain([first], iter(lambda: stream.read(BLOCK_BYTES), b""))
    return _unzipped(chunks) if first.startswith(b"\x1f\x8b\x08") else chunks


def _unzipped(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Unlike the gzip module, this needs no seeking and keeps what a killed writer left."""
    member = zlib.decompressobj(_GZIP_FORMAT)
    for chunk in chunks:
        while chunk:
            try:
                yield member.decompress(chunk, BLOCK_BYTES)
            except zlib.error as error:
                raise OSError(f"damaged gzip data: {error}") from None
            chunk = member.unconsumed_tail
            if member.eof:
                chunk, member = member.unused_data, zlib.decompressobj(_GZIP_FORMAT)
    yield member.flush()


def _utf_16_encoding(start: bytes) -> str | None:
    """By the first bytes alone: a general detector gives up on a log that is torn or damaged."""
    if re.match(rb"(?:\xff\xfe)?(?:[^\0]\0){4}|\xff\xfe.[\0\x25]", start, re.DOTALL):
        return "utf-16-le"
    if re.match(rb"(?:\xfe\xff)?(?:\0[^\0]){4}|\xfe\xff[\0\x25]", start):
        return "utf-16-be"
    return None
