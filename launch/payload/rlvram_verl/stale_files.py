"""Refuse a trial in which verl reads a file that the whole script would have rewritten.

The gate swaps a written file for its copy where an argument names it. This catches the others.
"""

import json
import os
import sys
from collections.abc import Callable
from pathlib import PurePath
from typing import Any


def refuse_stale_files(refuse: Callable[[str], object]) -> None:
    stale = json.loads(os.environ.get("RLVRAM_SCRIPT_STALE", "{}"))  # path -> why, and the fix
    names = {PurePath(path).name for path in stale}

    def check(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or isinstance(arguments[0], int):
            return
        name, is_read = os.fsdecode(arguments[0]), arguments[2] & os.O_ACCMODE == os.O_RDONLY
        if is_read and name.rpartition("/")[2] in names and os.path.realpath(name) in stale:
            refuse(f"verl reads {name}, {stale[os.path.realpath(name)]}")

    if stale:
        sys.addaudithook(check)
