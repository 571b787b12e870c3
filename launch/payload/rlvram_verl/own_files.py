"""Keep a project's own code, such as a reward that dumps its samples, from the user's files.

A file is the user's if it is older than the campaign. What the code would write over one goes to
a copy, and deleting or replacing one ends the trial. Installed libraries keep their caches.
The trial also ends if verl reads a file that a skipped command would have rewritten.
"""

from __future__ import annotations

import builtins
import functools
import io
import json
import os
import shutil
import stat
import sys
import sysconfig
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePath
from types import FrameType
from typing import Any

_PAYLOAD = str(Path(__file__).parents[1])
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_WRITE_FOR_THEIR_CALLER = ("pandas", "numpy")
_SYSTEM_FOLDERS = ("/dev/", "/proc/", "/sys/")


def protect_own_files(campaign_started_at: float, refuse: Callable[[str], object]) -> None:
    """Protect the user's files from now on, in this process. `refuse` ends the process."""
    scratch = os.path.realpath(os.environ["RLVRAM_SCRATCH"])

    def users_file(name: Any, folder_descriptor: int = -1, *, follows: bool) -> Path | None:
        """Resolve a name to a user's file, if it is one and the project's code is the caller."""
        if not isinstance(name, (str, bytes, os.PathLike)) or not _is_called_by_the_project():
            return None
        folder = f"/proc/self/fd/{folder_descriptor}" if folder_descriptor >= 0 else ""
        path = Path(folder, os.fsdecode(name))
        try:
            status = path.stat() if follows else path.lstat()
        except (OSError, ValueError):
            return None  # the call itself reports that
        # Compare ctime and not mtime, since a copy can keep the mtime of its source.
        if not stat.S_ISREG(status.st_mode) or status.st_ctime >= campaign_started_at:
            return None
        path = path.resolve()
        return None if str(path).startswith((*_SYSTEM_FOLDERS, f"{scratch}/")) else path

    def check(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "os.remove":
            names = [arguments]
        elif event == "os.rename":
            names = [arguments[::2], arguments[1::2]]  # each with the descriptor of its folder
        else:
            return
        for name, folder_descriptor in names:
            if path := users_file(name, folder_descriptor, follows=False):
                refuse(
                    f"The project's code would delete, move or replace {path}. "
                    "Move that file away, or make the code use trainer.default_local_dir."
                )

    sys.addaudithook(check)
    find = functools.partial(users_file, follows=True)
    builtins.open = io.open = _OpenCopies(io.open, find, Path(scratch, "own-files"))
    if sys.version_info < (3, 11):  # there, pathlib has a way of its own to open files
        Path.open = lambda *args, **options: builtins.open(*args, **options)  # noqa: PTH123, SIM115


class _OpenCopies:
    """`open`, with a copy in place of a user's file once it is written over or appended to.

    It is a class, because a function would become a method where `open` is a class's attribute.
    """

    def __init__(
        self, original: Callable[..., Any], users_file: Callable[[Any], Path | None], folder: Path
    ) -> None:
        self._original, self._users_file, self._folder = original, users_file, folder
        functools.update_wrapper(self, original)
        self.__module__ = "builtins"

    def __call__(self, file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        if not options.get("opener") and (path := self._users_file(file)):
            copy = self._folder / path.relative_to(path.anchor)
            # An append would make the file newer than the campaign, and so end its protection.
            if "w" in mode or "a" in mode or copy.exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                if "w" not in mode:  # start with the file's content, unless another process has
                    with suppress(FileExistsError), self._original(path, "rb") as source:  # noqa: SIM117
                        with self._original(copy, "xb") as target:
                            shutil.copyfileobj(source, target)
                file = copy
        return self._original(file, mode, *args, **options)

    def __reduce__(self) -> str:
        """Pickle it as the builtin `open`, since Ray and datasets pickle functions that use it."""
        return "open"


def _is_called_by_the_project() -> bool:
    """Whether the nearest caller, past Python's own modules, is in no installed package."""
    frame: FrameType | None = sys._getframe()
    while frame:
        name = frame.f_code.co_filename
        _, is_installed, inside = name.rpartition("-packages/")
        if is_installed and not name.startswith(_PAYLOAD):
            if inside.partition("/")[0] not in _WRITE_FOR_THEIR_CALLER:
                return False
        elif name.startswith("<frozen importlib"):  # it renews its cache of compiled code
            return False
        elif not name.startswith((_PAYLOAD, _STANDARD_LIBRARY, "<")):
            return True
        frame = frame.f_back
    return False


def refuse_stale_files(refuse: Callable[[str], object]) -> None:
    """Refuse a read of a stale file. The gate can swap only those that an argument names."""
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
