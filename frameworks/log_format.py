"""The record with which a framework describes its log, as `LOG` in frameworks/NAME/log.py.

A run's supervisor scans the log as it is written, so those modules must not import pydantic.
"""

import pkgutil
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache
from importlib.util import find_spec
from typing import Protocol

from ..protocols.trainers import FRAMEWORKS
from .log_settings import Settings

_NEVER_LAUNCHED = ("slime",)  # rlvram only reads their logs
_OPENRLHF_STEP = r"(?:✨ )?Global step (\d{1,9}): \{"
LINE_END_BYTES = 16 * 1024  # the scanner reads this much from each end of a longer line
# How Ray, vLLM and torch mark the process that printed a line.
PROCESS_MARK = re.compile(r"\([^()]{0,80}pid=\d+[^()]{0,40}\)|\[rank\d+\]")


class Sign(IntEnum):
    """How surely a piece of text shows which framework wrote a log, the surest first."""

    OWN = 1  # only this framework prints it
    FOUNDATION = 2  # other frameworks are built on this one, and print it too
    HELPER = 3  # any training script may borrow the code that prints it


class SettingsReader(Protocol):
    """Collects a framework's settings from its log, in bounded memory."""

    def read(self, block: bytes, distinct: bytes) -> None:
        """Read whole lines. `distinct` holds each of them once, with its digits as 0."""

    def overrides(self) -> dict[str, str] | None:
        """The values that advice can use, by key. None if the log has shown no settings."""

    def kept_lines(self) -> list[str]:
        """Lines from which a new reader would get the same overrides."""


@dataclass(frozen=True)
class LogFormat:
    """How to recognise a framework's log, follow its progress, and word advice for its users."""

    # Pieces of text, separated by `|`, with every digit as 0. An environment is often named after
    # a framework, so a path must name a folder inside the package.
    signs: Mapping[Sign, str]
    words: Mapping[str, str] = field(default_factory=dict)  # where they differ from GENERAL_WORDS
    step_line: str = ""  # a pattern for the start of the line; its group is the step's number
    finish_line: str = ""  # a pattern for the start of the line that says that training is over
    # For speed, a line is tried against those two only if it holds this text, with digits as 0.
    # Write both in lower case. The step's cue must also be printed in lower case.
    step_cue: bytes = b""
    finish_cue: bytes = b""
    host_memory_metric: str = ""  # what stands before the gigabytes of RAM in a step's line
    saving_cues: tuple[bytes, ...] = ()  # printed as it begins to save a checkpoint
    loading_cues: tuple[bytes, ...] = ()  # printed as it begins to load one
    option_cue: bytes = b""  # marks its command line, if its settings are `--name value` options
    settings_reader: Callable[[], SettingsReader] | None = None  # if they have another form
    settings: type[Settings] = Settings


@cache
def log_formats() -> dict[str, LogFormat]:
    """The format of each framework that has one, by the framework's name."""
    modules = {name: f"{__package__}.{name}.log" for name in (*FRAMEWORKS, *_NEVER_LAUNCHED)}
    return {
        name: pkgutil.resolve_name(f"{module}:LOG")
        for name, module in modules.items()
        if find_spec(module)
    }


def step_line_pattern() -> str:
    """Matches the line with which any known framework reports a finished step."""
    known = [each.step_line for each in log_formats().values() if each.step_line]
    return f"(?:{'|'.join([*known, _OPENRLHF_STEP])})"


def step_number(step: re.Match[bytes]) -> int | None:
    """The number in a match of that pattern, or None if the framework prints none."""
    return int(step[step.lastindex]) if step.lastindex else None


def cues_in(text: bytes, cues: Sequence[bytes]) -> set[bytes]:
    """The cues that occur in the text."""
    # A search for one byte is far quicker than one for a word, and can rule out many cues.
    absent = {byte for byte in set(b"".join(cues)) if byte not in text}
    return {cue for cue in cues if absent.isdisjoint(cue) and cue in text}


def both_ends(line: bytes, end_bytes: int = LINE_END_BYTES) -> bytes:
    """The line without its middle, if it is longer than its two ends."""
    return line[:end_bytes] + line[-end_bytes:] if len(line) > 2 * end_bytes else line
