"""Say why a run failed, from its log: streamed, in bounded memory, with the standard library."""

import codecs
import copy
import re
import zlib
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

from .classify import MAX_LINE_BYTES, Mark, Meaning, meanings_of, printable, source_of
from .root_cause import Diagnosis, Finding, judge
from .rules import CUES, STEP_CUES
from .tracebacks import Findings, Traceback

# The supervisor writes this line when step files prove progress after a fatal error.
WENT_ON = b"[rlvram: training went on after the errors above]"
BLOCK_BYTES = 256 * 1024
MAX_PROCESSES_FOLLOWED = 64
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"000000000")
_GZIP_FORMAT = 16 + zlib.MAX_WBITS


class LogScanner:
    """Reads a log in chunks of any size. It can be asked for a diagnosis at any time."""

    def __init__(self) -> None:
        self.fatal_count = 0  # finished lines that report an error which a run does not survive
        self._unfinished_line = b""
        self._findings = Findings()
        self._in_sample = Findings()  # in what may be generated text; dropped if that text ends
        self._open_samples: dict[str, str] = {}  # both by the process that prints them
        self._tracebacks: dict[str, Traceback] = {}

    def feed(self, chunk: bytes) -> None:
        for start in range(0, len(chunk), BLOCK_BYTES):
            piece = chunk[start : start + BLOCK_BYTES].replace(b"\r", b"\n")
            block, newline, rest = (self._unfinished_line + piece).rpartition(b"\n")
            if len(rest) > 2 * MAX_LINE_BYTES:  # only its ends will be read
                rest = rest[:MAX_LINE_BYTES] + rest[-MAX_LINE_BYTES:]
            self._unfinished_line = rest
            if newline:
                self._read(block)

    def kept_lines(self) -> list[str]:
        """A bounded set of lines, without line ends, that gives the same diagnosis as the log."""
        log = self._finished()
        earlier, recent = map(_lines, log._findings.around_steps())
        sample = _lines(log._in_sample.in_order())
        openings = log._open_samples.values() if sample else ()
        return [*earlier, *log._findings.steps, *recent, *openings, *sample]

    def diagnosis(self, exit_code: int | None = None) -> Diagnosis:
        log = self._finished()
        return judge(*log._findings.around_steps(), log._in_sample.in_order(), exit_code)

    def _finished(self) -> "LogScanner":
        """A copy in which the log ends here, so that an unfinished line can still go on."""
        finished = copy.deepcopy(self)
        finished._read(self._unfinished_line)
        return finished

    def _read(self, block: bytes) -> None:
        # Most of a long log is a few lines with changing figures: read each shape once.
        shapes = block.translate(_DIGITS_TO_ZERO).split(b"\n")
        distinct = set(shapes)
        meanings = meanings_of(distinct, CUES)
        if self._findings.awaits_steps or any(meaning.rule for meaning in meanings.values()):
            meanings |= meanings_of(distinct, STEP_CUES)
        if not meanings:
            return
        for shape, raw in zip(shapes, block.split(b"\n"), strict=True):
            if meaning := meanings.get(shape):
                self._take(meaning, raw)

    def _take(self, meaning: Meaning, raw: bytes) -> None:
        if meaning.mark is Mark.STEP:
            if self._findings.awaits_steps:
                self._findings.add_step(printable(raw))
            return
        line = printable(raw)
        source = source_of(line)
        traceback = self._tracebacks.pop(source, None) or Traceback()
        if meaning.rule:
            self._record(traceback.ended_by(meaning.rule, meaning.stage, line), source, traceback)
        elif meaning.mark is Mark.SAMPLE_START:
            _remember(self._open_samples, source, line)
            self._in_sample = Findings()
        elif meaning.mark is Mark.SAMPLE_END:
            if self._open_samples.pop(source, None):
                self._in_sample = Findings()
        elif meaning.mark:
            followed = traceback.followed_by(meaning.mark, meaning.stage, line)
            _remember(self._tracebacks, source, followed)

    def _record(self, finding: Finding, source: str, traceback: Traceback) -> None:
        rule = finding.rule
        if traceback.ignored and not (rule.ends_run or rule.at_any_level):
            return
        if rule.unless and re.search(rule.unless, finding.line):
            return
        if source in self._open_samples:
            self._in_sample.add(finding)
        else:
            self._findings.add(finding)
            self.fatal_count += rule.fatal


def diagnose_file(
    path: Path | str,
    exit_code: int | None = None,
    *,
    settings: Mapping[str, Any] | None = None,
    stage: str | None = None,
) -> Diagnosis:
    """`settings` are a campaign's columns; `stage` is the last one that the run reported."""
    with Path(path).open("rb") as stream:
        return diagnose_stream(stream, exit_code)


def diagnose_stream(stream: BinaryIO, exit_code: int | None = None) -> Diagnosis:
    """Diagnose a log in UTF-8 or UTF-16, plain or gzipped."""
    scanner = LogScanner()
    decoder = None
    for index, chunk in enumerate(_chunks(stream)):
        if index == 0 and (encoding := _utf_16_encoding(chunk)):
            decoder = codecs.getincrementaldecoder(encoding)(errors="ignore")
        scanner.feed(decoder.decode(chunk).encode() if decoder else chunk)
    return scanner.diagnosis(exit_code)


def _lines(findings: list[Finding]) -> list[str]:
    return [line for finding in findings for line in (*finding.frames, finding.line)]


def _remember(by_source: dict[str, Any], source: str, value: Any) -> None:
    by_source[source] = value
    if len(by_source) > MAX_PROCESSES_FOLLOWED:
        del by_source[next(iter(by_source))]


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
