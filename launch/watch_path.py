"""The PYTHONPATH with which `measure` follows verl's stages, in whatever the command starts."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from .environment import STARTUP, inherited_environment

_MOST_SCRIPT_BYTES = 2**20
_FILLS_IN_IF_UNSET = re.compile(
    rb"\$\{PYTHONPATH:?[-=](?![\"']*\})|-[zn] +\"?\$\{?PYTHONPATH\b|-v +PYTHONPATH\b"
)
_ADDS_TO_IT = re.compile(rb"\$\{?PYTHONPATH\b")
_ADDS_ONLY_IF_SET = re.compile(rb"\$\{PYTHONPATH:?\+")


def watch_variables(command: Sequence[str]) -> dict[str, str]:
    """The PYTHONPATH to put in front of the user's. Empty if their script needs it to be unset."""
    if inherited_environment().get("PYTHONPATH"):
        return {"PYTHONPATH": STARTUP}
    text = b""
    for word in command:  # a word that names a small file stands for its content
        content = os.fsencode(word)
        with suppress(OSError, ValueError):
            if Path(word).is_file() and Path(word).stat().st_size <= _MOST_SCRIPT_BYTES:
                content = Path(word).read_bytes()
        text += content + b"\n"
    if _FILLS_IN_IF_UNSET.search(text):
        return {}
    # `$PYTHONPATH:more` leaves an empty entry then, which Python takes for the current folder.
    has_empty_entry = _ADDS_TO_IT.search(text) and not _ADDS_ONLY_IF_SET.search(text)
    return {"PYTHONPATH": STARTUP + os.pathsep if has_empty_entry else STARTUP}
