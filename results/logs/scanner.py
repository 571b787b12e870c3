"""Say why a run failed, from its log: streamed, in bounded memory, with the standard library."""

import codecs
import copy
import re
import zlib
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

from ...protocols.vocabulary import SCRIPT_LINE
from .classify import (
    WENT_ON_LINE,
    Mark,
    Meaning,
    is_unfinished_bar,
    meanings_of,
    printable,
    source_of,
)
from .log_rule import Finding
from .logged_settings import COMMAND_END_BYTES, LoggedSettings
from .root_cause import Diagnosis, judge
from .rules import CUES, STEP_CUES
from .settings import Settings
from .tracebacks import Findings, Story, Traceback

# The supervisor writes this line when step files prove progress after a fatal error.
WENT_ON = WENT_ON_LINE.encode()
_SCRIPT_LINES = re.compile(re.escape(SCRIPT_LINE) + rb".*\n?")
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
        self._settings = LoggedSettings()
        self._went_on = False
        self._last_line = ""

    def feed(self, chunk: bytes) -> None:
        for start in range(0, len(chunk), BLOCK_BYTES):
            piece = chunk[start : start + BLOCK_BYTES].replace(b"\r", b"\n")
            block, newline, rest = (self._unfinished_line + piece).rpartition(b"\n")
            if len(rest) > 2 * COMMAND_END_BYTES:  # only its ends will be read
                rest = rest[:COMMAND_END_BYTES] + rest[-COMMAND_END_BYTES:]
            self._unfinished_line = rest
            if newline:
                self._read(block)

    def kept_lines(self) -> list[str]:
        """A bounded set of lines, without line ends, that gives the same diagnosis as the log."""
        log = self._finished()
        lines = [WENT_ON_LINE] if log._went_on else []
        lines += log._findings.lines()
        if sample := log._in_sample.lines():
            lines += [*log._open_samples.values(), *sample]
        story = log._story()
        if story.latest and not story.ends_with_finding and story.is_uncaught(story.latest[-1]):
            lines.append("...")  # that traceback was not the log's end
        return lines + log._settings.kept_lines()

    def diagnosis(
        self,
        exit_code: int | None = None,
        *,
        settings: Mapping[str, Any] | None = None,
        stage: str | None = None,
    ) -> Diagnosis:
        log = self._finished()
        return judge(log._story(), exit_code, Settings(log._settings.arguments(), settings), stage)

    def _story(self) -> Story:
        return self._findings.story(self._in_sample, self._last_line)

    def _finished(self) -> "LogScanner":
        """A copy in which the log ends here, so that an unfinished line can still go on."""
        finished = copy.deepcopy(self)
        finished._read(self._unfinished_line)
        return finished

    def _read(self, block: bytes) -> None:
        if SCRIPT_LINE in block:
            block = _SCRIPT_LINES.sub(b"", block)
        self._last_line = _last_line(block) or self._last_line
        # Most of a long log is a few lines with changing figures: read each shape once.
        shapes = block.translate(_DIGITS_TO_ZERO).split(b"\n")
        distinct = set(shapes)
        self._settings.read(block, b"\n".join(distinct))
        meanings = meanings_of(distinct, CUES)
        if self._awaits_steps or any(m.rule or m.mark is Mark.FINISH for m in meanings.values()):
            meanings |= meanings_of(distinct, STEP_CUES)
        if not meanings:
            return
        step, awaits_steps = Mark.STEP, self._awaits_steps
        for shape, raw in zip(shapes, block.split(b"\n"), strict=True):
            meaning = meanings.get(shape)
            if meaning and (awaits_steps or meaning.mark is not step):
                self._take(meaning, raw)
                awaits_steps = self._awaits_steps

    @property
    def _awaits_steps(self) -> bool:
        return self._findings.awaits_steps or self._in_sample.awaits_steps

    def _take(self, meaning: Meaning, raw: bytes) -> None:
        if meaning.mark is Mark.WENT_ON:
            self._went_on, self._findings, self._in_sample = True, Findings(), Findings()
        elif meaning.mark is Mark.STEP:
            self._findings.add_step(printable(raw))
            self._in_sample = Findings()
        elif meaning.mark is Mark.FINISH:
            if not is_unfinished_bar(line := printable(raw)):
                self._findings.add_finish(line)
                self._in_sample = Findings()
        else:
            self._take_from_process(meaning, raw)

    def _take_from_process(self, meaning: Meaning, raw: bytes) -> None:
        line = printable(raw)
        source = source_of(line)
        traceback = self._tracebacks.pop(source, None) or Traceback()
        if meaning.rule:
            self._record(traceback.ended_by(meaning.rule, meaning, line, source), traceback)
        elif meaning.mark is Mark.SAMPLE_START:
            _remember(self._open_samples, source, line)
            self._in_sample = Findings()
        elif meaning.mark is Mark.SAMPLE_END:
            if self._open_samples.pop(source, None):
                self._in_sample = Findings()
        else:
            _remember(self._tracebacks, source, traceback.followed_by(meaning, line))

    def _record(self, finding: Finding, traceback: Traceback) -> None:
        rule = finding.rule
        if traceback.ignored and not (rule.ends_run or rule.at_any_level):
            return
        if rule.unless and re.search(rule.unless, finding.line):
            return
        if finding.source in self._open_samples:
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
        return diagnose_stream(stream, exit_code, settings=settings, stage=stage)


def diagnose_stream(
    stream: BinaryIO,
    exit_code: int | None = None,
    *,
    settings: Mapping[str, Any] | None = None,
    stage: str | None = None,
) -> Diagnosis:
    """Diagnose a log in UTF-8 or UTF-16, plain or gzipped."""
    scanner = LogScanner()
    for chunk in utf_8_chunks(stream):
        scanner.feed(chunk)
    return scanner.diagnosis(exit_code, settings=settings, stage=stage)


def _last_line(block: bytes) -> str:
    """The last one with any text, but for the supervisor's own notes."""
    end = len(block.rstrip(b"\n"))
    while end > 0:
        start = block.rfind(b"\n", 0, end) + 1
        line = printable(block[start:end])
        if line and not line.startswith("[rlvram: "):
            return line
        end = start - 1
    return ""


def _remember(by_source: dict[str, Any], source: str, value: Any) -> None:
    by_source[source] = value
    if len(by_source) > MAX_PROCESSES_FOLLOWED:
        del by_source[next(iter(by_source))]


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
