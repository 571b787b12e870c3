"""Keep the files that a script writes as copies in the run's own folder."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ...shell.trial.rule import LOG_SUFFIXES
from .orders import RefusalError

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
        self._deleted: set[Path] = set()
        self._folders: set[Path] = set()

    def _copy_of(self, path: Path) -> Path:
        return self._tree / path.relative_to("/")

    def with_original_paths(self, text: str) -> str:
        """The text with the user's paths in place of their copies'."""
        return text.replace(f"{self._tree}/", "/")

    def to_write(self, path: Path, keeps_content: bool) -> Path:
        """Give the copy to write in place of `path`. An append starts from the file's content."""
        copy = self._copy_of(path)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if path not in self._logged_bytes and self._deleted & {path, *path.parents}:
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

    def note_deleted(self, path: Path) -> None:
        """Note a skipped deletion, so that a later append starts from an empty file."""
        self._deleted.add(path)

    def make_folder(self, path: Path) -> None:
        """Make a stand-in for a folder that a skipped `mkdir` would have made."""
        if not os.path.lexists(path):
            self._copy_of(path).mkdir(parents=True, exist_ok=True)
            self._folders |= {path, *(each for each in path.parents if not os.path.lexists(each))}

    def make_real(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folders -= {folder, *folder.parents}

    def has(self, path: Path) -> bool:
        return path in self._logged_bytes or path in self._folders

    def is_stand_in(self, folder: Path) -> bool:
        return folder in self._folders

    def to_read(self, path: Path) -> Path:
        return self._copy_of(path) if self.has(path) else path

    def configs(self) -> list[Path]:
        return [path for path in self._logged_bytes if path.suffix in CONFIG_SUFFIXES]

    def changed(self) -> list[Path]:
        """List the files whose copies differ from the originals."""
        return [
            path
            for path in self._logged_bytes
            if _is_small_file(copy := self._copy_of(path))
            and not (_is_small_file(path) and path.read_bytes() == copy.read_bytes())
        ]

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
