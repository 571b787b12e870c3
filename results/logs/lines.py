"""Cut a byte stream into lines, and tell a line's message from what launchers put before it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

BLOCK_BYTES = 256 * 1024
MAX_LINE_BYTES = 4096
_KEPT_END_BYTES = MAX_LINE_BYTES // 2 - 2

_UNPRINTABLE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f\ufeff\ufffd]")
_SOURCE = re.compile(r"\([^()]{0,80}pid=\d+[^()]{0,40}\)|\[rank\d+\]")
_PREFIXES = re.compile(
    r"""(?: [\s|+:,-]+
      | [^|"']{0,80}\d%\|[^|]*\|[^\[]{0,40}\[[^\]]*\]  # a progress bar that left its line open
      | \([^()]{0,120}\)                               # (WorkerDict pid=7)
      | \[[^\[\]]{0,160}\]                             # [rank0], [core.py:708]
      | (?:ERROR|CRITICAL|FATAL|WARNING|WARN|INFO|DEBUG)\b(?::[\w./-]+:)?
      | (?:Mon|Tue|Wed|Thu|Fri|Sat|Sun|Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec|UTC)\b
      | (?![\w.:]*(?:Error|Exception))[A-Za-z_./<>-]*\d[\w./:,+<>-]*\]?(?=\s)  # times, hosts
      | [\w.]+(?=\s+[-|]\s+(?:ERROR|CRITICAL|WARNING|INFO|DEBUG)\b)         # a logger's name
      | (?:[Rr]ank|[Ww]orker)\ \d+: | stderr: | [\w.-]+\ +\|
    )*""",
    re.VERBOSE,
)
_ERROR_LEVEL = re.compile(r"\b(?:ERROR|CRITICAL|FATAL|[EF]\d{3,4})\b|\d [EFC] \d")
_CALM_LEVEL = re.compile(r"(?i:\b(?:warning|warn|info|debug)\b)|\b[WI]\d{3,4}\b|\d [WI] \d")
_EXCEPTION = re.compile(
    r"(?:[\w.]|::)*(?:Error|Exception|Interrupt|NotFound|Timeout|Expired)(?:\(\w+\))?(?::|$)"
    r"|what\(\):"
)


@dataclass(frozen=True)
class Line:
    prefix: str
    message: str

    @property
    def is_calm(self) -> bool:
        """Logged as a warning or below, so the program went on."""
        return bool(_CALM_LEVEL.search(self.prefix))

    @property
    def is_exception(self) -> bool:
        return bool(_EXCEPTION.match(self.message))

    @property
    def is_logged_error(self) -> bool:
        return bool(_ERROR_LEVEL.search(self.prefix))


def printable(raw: bytes) -> str:
    """The line without colours, control characters and invalid bytes."""
    return _UNPRINTABLE.sub("", shortened(raw).decode(errors="ignore")).strip()


def parse(text: str) -> Line:
    prefixes = _PREFIXES.match(text)
    end = prefixes.end() if prefixes else 0
    return Line(text[:end], text[end:])


def source_of(text: str) -> str:
    """Which process printed the line, as far as Ray, vLLM or torch marked it."""
    return "".join(_SOURCE.findall(text, 0, 160)[:1])


def shortened(raw: bytes) -> bytes:
    if len(raw) <= MAX_LINE_BYTES:
        return raw
    return raw[:_KEPT_END_BYTES] + b"..." + raw[-_KEPT_END_BYTES:]


class Blocks:
    """Regroups chunks into blocks of whole lines. A carriage return ends a line too."""

    def __init__(self) -> None:
        self.unfinished = b""

    def cut(self, chunk: bytes) -> Iterator[bytes]:
        for start in range(0, len(chunk), BLOCK_BYTES):
            piece = chunk[start : start + BLOCK_BYTES].replace(b"\r", b"\n")
            block, newline, rest = (self.unfinished + piece).rpartition(b"\n")
            self.unfinished = rest
            if len(rest) > 2 * MAX_LINE_BYTES:  # only its ends will be read
                self.unfinished = rest[:MAX_LINE_BYTES] + rest[-MAX_LINE_BYTES:]
            if newline:
                yield block
