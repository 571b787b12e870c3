"""Keep what a script writes as copies, and lay them over the user's files for a gated shell."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ...protocols.secrets import hidden_words
from ...shell.trial import effects
from ...shell.trial.rule import LOG_SUFFIXES, allow_fix, allow_words
from ...shell.trial.words import program_name
from ...shell.trial.wrappers import innermost
from .orders import RefusalError, TrialOrders
from .shells import Request
from .wrapped import Place

_NO_FILE = re.compile(r"/dev/(null|zero|full|std(in|out|err)|fd/\d+)|/proc/self/fd/\d+")
_LOCAL_PORT = re.compile(r"/dev/tcp/(localhost|127\.0\.0\.1)/\d+")
MAX_COPIED_BYTES = 16 * 2**20  # a longer file that is appended to counts as an old log
CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".toml", ".py", ".jinja", ".j2")


class Copies:
    """Maps the user's paths to their copies. Every path here is absolute, and has no links."""

    def __init__(self, root: Path) -> None:
        self._tree, self._for_verl = root / "files", root / "for-verl"
        root.mkdir(mode=0o700, parents=True)
        self._tree.mkdir()
        self._for_verl.mkdir()
        self._logged_bytes: dict[Path, int] = {}  # how much of each file's copy the log has seen
        self._incomplete: set[Path] = set()  # too long to copy, so only appended text is there
        self.deleted: set[Path] = set()  # by skipped commands, so an append starts from nothing
        self.stand_ins: set[Path] = set()  # the folders that a skipped `mkdir` would have made

    def _copy_of(self, path: Path) -> Path:
        return self._tree / path.relative_to("/")

    def with_original_paths(self, text: str) -> str:
        """The text with the user's paths in place of their copies'."""
        return text.replace(f"{self._tree}/", "/")

    def to_write(self, path: Path, keeps_content: bool) -> Path:
        """Give the copy to write in place of `path`. An append starts from the file's content."""
        copy = self._copy_of(path)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if path not in self._logged_bytes and self.deleted & {path, *path.parents}:
            keeps_content = False
        if path not in self._logged_bytes and keeps_content and _is_small_file(path):
            shutil.copyfile(path, copy)
            self._logged_bytes[path] = copy.stat().st_size
        elif path not in self._logged_bytes or not keeps_content:
            self._logged_bytes[path] = 0
            self._incomplete.discard(path)
            if keeps_content and path.is_file():
                self._incomplete.add(path)
        return copy

    def make_stand_in(self, folder: Path) -> None:
        if not os.path.lexists(folder):
            self._copy_of(folder).mkdir(parents=True, exist_ok=True)
            self.stand_ins |= {folder, *(x for x in folder.parents if not os.path.lexists(x))}

    def changed(self) -> list[Path]:
        """List the files whose copies differ from the originals."""
        return [
            path
            for path in self._logged_bytes
            if _is_small_file(copy := self._copy_of(path))
            and not (_is_small_file(path) and path.read_bytes() == copy.read_bytes())
        ]

    def has(self, path: Path) -> bool:
        return path in self._logged_bytes or path in self.stand_ins

    def to_read(self, path: Path) -> Path:
        return self._copy_of(path) if self.has(path) else path

    def configs(self) -> list[Path]:
        return [path for path in self._logged_bytes if path.suffix in CONFIG_SUFFIXES]

    def for_verl(self, path: Path) -> Path | None:
        """Give verl a path to a file's copy, or to a view of a folder with its copied configs."""
        if path in self._incomplete and path.suffix not in LOG_SUFFIXES:
            cause = (
                f"The script appends to {path}, which verl reads, and which is too long to copy."
            )
            raise RefusalError(
                cause, "append to it once yourself, and take that out of the script."
            )
        if path in self._logged_bytes:
            name = re.sub(r"[^\w.-]", "_", path.name, flags=re.ASCII)  # safe in a Hydra override
            link = Path(tempfile.mkdtemp(dir=self._for_verl), name)
            link.symlink_to(self._copy_of(path))
            return link
        if not any(path in each.parents for each in self.configs()):
            return None
        view = Path(tempfile.mkdtemp(dir=self._for_verl))
        self._fill(view, path)
        return view

    def _fill(self, view: Path, folder: Path) -> None:
        written = {each for path in self._logged_bytes for each in (path, *path.parents)}
        own = {*folder.iterdir()} if folder.is_dir() else set()
        for path in own | {each for each in written if each.parent == folder != each}:
            if path in written and path not in self._logged_bytes:
                (view / path.name).mkdir()
                self._fill(view / path.name, path)
            else:
                (view / path.name).symlink_to(self.to_read(path))

    def new_output(self) -> Iterator[tuple[Path, bytes]]:
        """Yield what was written to each copy since the last call."""
        for path, start in self._logged_bytes.items():
            copy = self._copy_of(path)
            if copy.is_file() and copy.stat().st_size > start:
                with copy.open("rb") as file:
                    file.seek(start)
                    content = file.read(MAX_COPIED_BYTES)
                self._logged_bytes[path] = start + len(content)
                yield path, content


def _is_small_file(path: Path) -> bool:
    return os.access(path, os.R_OK) and path.is_file() and path.stat().st_size <= MAX_COPIED_BYTES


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
            is_in_stand_in = self.path(request, "") in self.copies.stand_ins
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
                        self.copies.deleted.add(path)
                    continue
                self._skipped_writers.setdefault(path, words)
                if program == "mkdir":
                    self._flag.touch()
                    with suppress(OSError):
                        self.copies.make_stand_in(path)

    def require_script(self, request: Request, name: str, is_missing: bool) -> None:
        """Refuse a script that a skipped command would have made or edited."""
        path = self.path(request, name)
        for place in (path, *path.parents) if is_missing else [path]:
            writer = self._skipped_writers.get(place)
            is_needed = writer and (is_missing or effects.edits_files(writer))
            if writer and is_needed and place not in self.copies.stand_ins:
                raise RefusalError(f"The script runs {name}, {made_by(writer)}.", fix_for(writer))

    def require_config(self, request: Request, name: str) -> None:
        """Refuse a config that a skipped command would have copied or edited."""
        is_config = name.endswith(CONFIG_SUFFIXES)
        writer = is_config and self._skipped_writers.get(self.path(request, name))
        if writer and effects.edits_files(writer):
            raise RefusalError(f"verl reads {name}, {made_by(writer)}.", fix_for(writer))

    def require_real_folder(self, request: Request, what: str) -> None:
        folder = self.path(request, "")
        if folder in self.copies.stand_ins:
            writer = self._skipped_writers.get(folder, ["mkdir"])
            raise RefusalError(f"{what} starts in {folder}, {made_by(writer)}.", fix_for(writer))

    def make_named_folders(self, request: Request, words: Sequence[str], code: str) -> None:
        """Create the folders that an allowed command names and a skipped `mkdir` would make."""
        names = [word.rpartition("=")[2] for word in words[1:]]
        names += re.findall(r"""['"]([\w./~-]{1,200})['"]""", code)
        with self.lock:
            for path in (self.path(request, name) for name in names):
                for folder in (path, *path.parents):
                    if folder in self.copies.stand_ins:
                        folder.mkdir(parents=True, exist_ok=True)
                        self.copies.stand_ins -= {folder, *folder.parents}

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
