"""Say why a run failed, from its log: streamed, in bounded memory, with the standard library."""

import codecs
import copy
import gzip
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path

from .log_lines import BLOCK_BYTES, Blocks, printable, shortened, source_of
from .log_meaning import CUES, STAGES, STEP_CUES, Mark, Meaning, cued, meaning_of
from .log_rules import CUDA_CALL, PINNED_MEMORY, Rule
from .log_verdict import Diagnosis, Finding, judge

__all__ = ["Diagnosis", "LogScanner", "diagnose_file", "diagnose_stream"]

# Ray forwards each process's lines with a delay, so one step after an error proves nothing.
STEPS_TO_RECOVER = 2
MAX_OPEN_TRACEBACKS = 256
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"000000000")


class LogScanner:
    """Reads a log in chunks of any size. It can be asked for a diagnosis at any time."""

    def __init__(self) -> None:
        self._blocks = Blocks()
        self._reader = _Reader()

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

    def _finished(self) -> "_Reader":
        """The state if the log ended here, which leaves an unfinished line free to go on."""
        reader = copy.deepcopy(self._reader)
        reader.read(self._blocks.unfinished)
        return reader


def diagnose_file(path: Path | str, exit_code: int | None = None) -> Diagnosis:
    with Path(path).open("rb") as stream:
        return diagnose_stream(stream, exit_code)


def diagnose_stream(stream: BufferedReader, exit_code: int | None = None) -> Diagnosis:
    """Diagnose a log in UTF-8 or UTF-16, plain or gzipped."""
    scanner = LogScanner()
    decoder = None
    for index, chunk in enumerate(_chunks(stream)):
        if index == 0 and (encoding := _wide_encoding(chunk)):
            decoder = codecs.getincrementaldecoder(encoding)(errors="ignore")
        scanner.feed(decoder.decode(chunk).encode() if decoder else chunk)
    return scanner.diagnosis(exit_code)


def _chunks(stream: BufferedReader) -> Iterator[bytes]:
    if not stream.peek(2).startswith(b"\x1f\x8b"):
        yield from iter(lambda: stream.read(BLOCK_BYTES), b"")
        return
    with gzip.GzipFile(fileobj=stream) as unpacked:
        try:
            yield from iter(lambda: unpacked.read1(BLOCK_BYTES), b"")
        except EOFError:
            return  # its writer was killed; what it wrote still counts
        except zlib.error as error:
            raise gzip.BadGzipFile(str(error)) from None


def _wide_encoding(start: bytes) -> str | None:
    if re.match(rb"(?:\xff\xfe)?(?:[^\0]\0){4}|\xff\xfe.[\0\x25]", start, re.DOTALL):
        return "utf-16-le"
    if re.match(rb"(?:\xfe\xff)?(?:\0[^\0]){4}|\xfe\xff[\0\x25]", start):
        return "utf-16-be"
    return None


class _Findings:
    """The first and the last finding of each rule, and the last steps that followed a finding."""

    def __init__(self) -> None:
        self._by_rule: dict[str, list[tuple[int, Finding]]] = {}
        self._count = 0
        self._new_steps: list[str] = []
        self.steps: list[str] = []
        self._count_before_steps = 0

    @property
    def awaits_steps(self) -> bool:
        return self._count > self._count_before_steps

    def add(self, finding: Finding) -> None:
        self._count += 1
        self._by_rule.setdefault(finding.rule.pattern, [])[1:] = [(self._count, finding)]
        self._new_steps = []

    def add_step(self, line: str) -> None:
        self._new_steps.append(line)
        if len(self._new_steps) == STEPS_TO_RECOVER:
            self.steps, self._count_before_steps = self._new_steps, self._count

    def in_order(self) -> list[Finding]:
        earlier, recent = self.around_steps()
        return earlier + recent

    def around_steps(self) -> tuple[list[Finding], list[Finding]]:
        numbered = sorted(entry for entries in self._by_rule.values() for entry in entries)
        return (
            [finding for number, finding in numbered if number <= self._count_before_steps],
            [finding for number, finding in numbered if number > self._count_before_steps],
        )


@dataclass
class _Traceback:
    stage: str | None = None
    stage_line: str = ""
    pinning_line: str = ""
    ignored: bool = False
    begun: bool = False


class _Reader:
    """Follows tracebacks and printed samples, each by the process that prints it."""

    def __init__(self) -> None:
        self.fatal_count = 0
        self.findings = _Findings()
        self.in_sample = _Findings()  # dropped when the sample ends
        self._sample_start = ""
        self._tracebacks: dict[str, _Traceback] = {}

    def read(self, block: bytes) -> None:
        shapes = block.translate(_DIGITS_TO_ZERO).split(b"\n")
        distinct = set(shapes)
        meanings = _meanings(distinct, CUES)
        if self.findings.awaits_steps or any(meaning.rule for meaning in meanings.values()):
            meanings |= _meanings(distinct, STEP_CUES)
        if not meanings:
            return
        for shape, raw in zip(shapes, block.split(b"\n"), strict=True):
            meaning = meanings.get(shape)
            if meaning and (meaning.mark is not Mark.STEP or self.findings.awaits_steps):
                self._take(meaning, printable(raw))

    def kept_lines(self) -> list[str]:
        def lines(findings: list[Finding]) -> list[str]:
            return [line for finding in findings for line in (*finding.frames, finding.line)]

        earlier, recent = self.findings.around_steps()
        sample = lines(self.in_sample.in_order())
        opening = [self._sample_start] if sample else []
        return [*lines(earlier), *self.findings.steps, *lines(recent), *opening, *sample]

    def _take(self, meaning: Meaning, line: str) -> None:
        if meaning.mark is Mark.STEP:
            self.findings.add_step(line)
        elif meaning.mark is Mark.SAMPLE_START:
            self._sample_start, self.in_sample = line, _Findings()
        elif meaning.mark is Mark.SAMPLE_END:
            self._tracebacks.pop(source_of(self._sample_start), None)
            self._sample_start, self.in_sample = "", _Findings()
        else:
            source = source_of(line)
            traceback = _followed(self._tracebacks.pop(source, _Traceback()), meaning, line)
            if meaning.rule:
                self._record(meaning.rule, line, source, traceback)
                # Ray names the remote call in a header, before that call's own frames.
                traceback = _Traceback(meaning.stage, line if meaning.stage else "")
            if len(self._tracebacks) >= MAX_OPEN_TRACEBACKS:
                del self._tracebacks[next(iter(self._tracebacks))]
            self._tracebacks[source] = traceback

    def _record(self, rule: Rule, line: str, source: str, traceback: _Traceback) -> None:
        if (traceback.ignored and not rule.ends_run) or (
            rule.unless and re.search(rule.unless, line)
        ):
            return
        if rule is CUDA_CALL and traceback.pinning_line:
            rule = PINNED_MEMORY
        frames = (traceback.stage_line, traceback.pinning_line)
        finding = Finding(rule, line, traceback.stage, tuple(f for f in frames if f and f != line))
        if self._sample_start and source == source_of(self._sample_start):
            self.in_sample.add(finding)
        else:
            self.findings.add(finding)
            self.fatal_count += rule.fatal


def _followed(traceback: _Traceback, meaning: Meaning, line: str) -> _Traceback:
    """The traceback after one more of its lines."""
    if meaning.mark is Mark.IGNORED_TRACEBACK:
        return _Traceback(ignored=True)
    if meaning.mark is Mark.TRACEBACK:
        return _Traceback(ignored=traceback.ignored and not traceback.begun, begun=True)
    if meaning.mark:
        traceback.pinning_line = line if meaning.mark is Mark.PINNING else ""
    if meaning.stage and (
        traceback.stage is None or STAGES.index(meaning.stage) < STAGES.index(traceback.stage)
    ):
        traceback.stage, traceback.stage_line = meaning.stage, line
    return traceback


def _meanings(shapes: set[bytes], cues: tuple[bytes, ...]) -> dict[bytes, Meaning]:
    found = ((shape, meaning_of(shortened(shape))) for shape in set(cued(shapes, cues)))
    return {shape: meaning for shape, meaning in found if meaning}
