"""Say why a run failed, from its log: streamed, in bounded memory, with the standard library."""

import codecs
import copy
import re
import zlib
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from .lines import BLOCK_BYTES, Blocks
from .root_cause import Diagnosis, judge
from .tracebacks import LogReader

__all__ = ["Diagnosis", "LogScanner", "diagnose_file", "diagnose_stream"]

_GZIP_FORMAT = 16 + zlib.MAX_WBITS


class LogScanner:
    """Reads a log in chunks of any size. It can be asked for a diagnosis at any time."""

    def __init__(self) -> None:
        self._blocks = Blocks()
        self._reader = LogReader()

    @property
    def fatal_count(self) -> int:
        """How many finished lines so far report an error that a run does not survive."""
        return self._reader.fatal_count

    def feed(self, chunk: bytes) -> None:
        for block in self._blocks.cut(chunk):
            self._reader.read(block)

    def kept_lines(self) -> list[str]:
        """A bounded set of lines, without line ends, that gives the same diagnosis as the log."""
        return self._finished().kept_lines()

    def diagnosis(self, exit_code: int | None = None) -> Diagnosis:
        reader = self._finished()
        return judge(*reader.findings.around_steps(), reader.in_sample.in_order(), exit_code)

    def _finished(self) -> LogReader:
        """The state if the log ended here, which leaves an unfinished line free to go on."""
        reader = copy.deepcopy(self._reader)
        reader.read(self._blocks.unfinished)
        return reader


def diagnose_file(path: Path | str, exit_code: int | None = None) -> Diagnosis:
    with Path(path).open("rb") as stream:
        return diagnose_stream(stream, exit_code)


def diagnose_stream(stream: BinaryIO, exit_code: int | None = None) -> Diagnosis:
    """Diagnose a log in UTF-8 or UTF-16, plain or gzipped."""
    scanner = LogScanner()
    decoder = None
    for index, chunk in enumerate(_chunks(stream)):
        if index == 0 and (encoding := _wide_encoding(chunk)):
            decoder = codecs.getincrementaldecoder(encoding)(errors="ignore")
        scanner.feed(decoder.decode(chunk).encode() if decoder else chunk)
    return scanner.diagnosis(exit_code)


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


def _wide_encoding(start: bytes) -> str | None:
    if re.match(rb"(?:\xff\xfe)?(?:[^\0]\0){4}|\xff\xfe.[\0\x25]", start, re.DOTALL):
        return "utf-16-le"
    if re.match(rb"(?:\xfe\xff)?(?:\0[^\0]){4}|\xfe\xff[\0\x25]", start):
        return "utf-16-be"
    return None
