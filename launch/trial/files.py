"""The files as a gated shell sees them: the user's, with the script's copies laid over them."""

from __future__ import annotations

import os
import re
import shlex
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ...protocols.secrets import hidden_words
from ...shell.trial import effects
from ...shell.trial.rule import allow_fix, allow_words
from ...shell.trial.words import program_name
from ...shell.trial.wrappers import innermost
from .copies import CONFIG_SUFFIXES, Copies
from .orders import RefusalError, TrialOrders
from .requests import Request
from .wrapped import Place

_NO_FILE = re.compile(r"/dev/(null|zero|full|std(in|out|err)|fd/\d+)|/proc/self/fd/\d+")
_LOCAL_PORT = re.compile(r"/dev/tcp/(localhost|127\.0\.0\.1)/\d+")


def quoted(words: Sequence[str]) -> str:
    """Quote a command for a message, without its secrets."""
    return f"`{shlex.join(hidden_words(words))[:80]}`"


def fix_for(skipped: Sequence[str]) -> str:
    return allow_fix(allow_words(skipped))


def made_by(writer: Sequence[str]) -> str:
    return f"which the skipped {quoted(writer)} would write"


class Files:
    """Redirects a gated shell's reads and writes. Hold `lock` to use `copies` directly."""

    def __init__(self, orders: TrialOrders, folder: Path) -> None:
        self.copies, self.lock = Copies(Path(orders.copies)), threading.RLock()
        self.places = [Place()]
        self._may_reach_servers = bool(orders.allow)
        self._output = folder / "output"
        self._flag = folder / "has-copies"  # gate.sh asks about reads only once this exists
        self._skipped_writers: dict[Path, Sequence[str]] = {}

    def path(self, request: Request, name: str) -> Path:
        """Resolve a word to the user's file that it names."""
        path = self.copies.with_original_paths(str(Path(request.folder, name)))
        return self.places[request.place].on_node(Path(path))

    def to_read(self, request: Request, name: str) -> str:
        with self.lock:
            path = self.path(request, name)
            is_in_stand_in = self.copies.is_stand_in(self.path(request, ""))
            if name and (self.copies.has(path) or (is_in_stand_in and os.path.lexists(path))):
                return str(self.copies.to_read(path))
        return name

    def to_write(self, request: Request, name: str, appends: bool) -> str:
        is_port = self._may_reach_servers and _LOCAL_PORT.fullmatch(name)
        if not name or is_port or _NO_FILE.fullmatch(name):
            return name
        if name == "/dev/tty":
            return str(self._output)
        with self.lock:
            self._flag.touch()
            try:
                return str(self.copies.to_write(self.path(request, name), appends))
            except OSError:  # such as a name that is too long; bash fails as it would have
                return "/"

    def start_of(self, request: Request, name: str, size: int = 2**20) -> str | None:
        """Read the first `size` bytes of a file or its copy. None if that fails."""
        with suppress(OSError):
            path = self.copies.to_read(self.path(request, name))
            if path.is_file():
                with path.open("rb") as file:
                    return file.read(size).decode(errors="replace")
        return None

    def note_skipped(self, request: Request, words: Sequence[str]) -> None:
        program = program_name(innermost(words)[0])
        with self.lock:
            for path in (self.path(request, name) for name in effects.changed_paths(words)):
                if effects.only_deletes(words):
                    if program != "find":
                        self.copies.note_deleted(path)
                    continue
                self._skipped_writers.setdefault(path, words)
                if program == "mkdir":
                    self._flag.touch()
                    with suppress(OSError):
                        self.copies.make_folder(path)

    def require_script(self, request: Request, name: str, is_missing: bool) -> None:
        """Refuse a script that a skipped command would have made or edited."""
        path = self.path(request, name)
        for place in (path, *path.parents) if is_missing else [path]:
            writer = self._skipped_writers.get(place)
            is_needed = writer and (is_missing or effects.edits_files(writer))
            if writer and is_needed and not self.copies.is_stand_in(place):
                raise RefusalError(f"The script runs {name}, {made_by(writer)}.", fix_for(writer))

    def require_config(self, request: Request, name: str) -> None:
        """Refuse a config that a skipped command would have copied or edited."""
        writer = name.endswith(CONFIG_SUFFIXES) and self._skipped_writers.get(
            self.path(request, name)
        )
        if writer and effects.edits_files(writer):
            raise RefusalError(f"verl reads {name}, {made_by(writer)}.", fix_for(writer))

    def require_real_folder(self, request: Request, what: str) -> None:
        folder = self.path(request, "")
        if self.copies.is_stand_in(folder):
            writer = self._skipped_writers.get(folder, ["mkdir"])
            raise RefusalError(f"{what} starts in {folder}, {made_by(writer)}.", fix_for(writer))

    def make_named_folders(self, request: Request, words: Sequence[str], code: str) -> None:
        """Create the folders that an allowed command names and a skipped `mkdir` would make."""
        names = [word.rpartition("=")[2] for word in words[1:]]
        names += re.findall(r"""['"]([\w./~-]{1,200})['"]""", code)
        with self.lock:
            for path in (self.path(request, name) for name in names):
                for folder in filter(self.copies.is_stand_in, (path, *path.parents)):
                    self.copies.make_real(folder)

    def stale(self) -> dict[str, str]:
        """Map each file that is not as the script would have left it to the cause and a fix."""
        own = (
            "which the script writes, and a trial does not. Fix: name it in an override, so that "
            "verl gets the script's copy; or write it once yourself."
        )
        stale = dict.fromkeys(map(str, self.copies.changed()), own)
        for path, writer in self._skipped_writers.items():
            if effects.edits_files(writer) and not os.path.isdir(path):  # noqa: PTH112
                stale[str(path)] = f"{made_by(writer)}. Fix: {fix_for(writer)}"
        return stale
