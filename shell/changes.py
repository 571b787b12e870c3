"""Record which files a script's programs may change, and tell if a given path is affected."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from .paths import ANY_FOLDERS, SYSTEM_FOLDERS, absolute, covers, is_here, overlap
from .trial.effects import COPIERS, Effect, effect_of
from .trial.words import program_name
from .unknown import UNKNOWN, mark_in, skipped_mark

_REWRITING = (Effect.EDITS, Effect.LINKS, Effect.MOVES, Effect.UNKNOWN)


@dataclass(frozen=True)
class Change:
    """What one program may do to files."""

    kind: Effect
    paths: tuple[str, ...]  # absolute paths or glob patterns
    folder: str  # the program's working folder
    mark: str  # the mark that blames this program for an unknown value
    code: str = ""  # the program's own text, where that could be read

    def names(self, path: str) -> bool:
        """Whether the program names this path, a folder that holds it, or something inside it."""
        if self.kind is Effect.MAKES_FOLDERS:
            return any(covers(path, each) for each in self.paths)
        # A program that is given `.` or $HOME seldom rewrites all that lies below.
        is_vague = self.kind in (Effect.UNKNOWN, Effect.DOWNLOADS)
        if any(
            overlap(each, path) and not (is_vague and covers(each, self.folder))
            for each in self.paths
        ):
            return True
        folder, _, name = path.rpartition("/")
        stem, dot, suffix = name.rpartition(".")
        if not dot:
            return False
        if re.search(rf"(?<![\w.-]){re.escape(name)}\b", self.code):
            return True
        # The code may also name the folder, and build the file's name as in f"{split}.parquet".
        folder_name = folder.rpartition("/")[2]
        if not re.search(rf"""[/"']{re.escape(folder_name)}[/"']""", self.code):
            return False
        built = rf"""(?:\}}|%s|\+ *["'])([\w-]*)\.{re.escape(suffix)}["']"""
        return any(map(stem.endswith, re.findall(built, self.code)))

    @property
    def deletes_by_name(self) -> bool:
        return self.kind is Effect.DELETES and not any(ANY_FOLDERS in each for each in self.paths)

    def may_rewrite(self, path: str) -> bool:
        return self.kind in _REWRITING and self.names(path)


def change_of(words: Sequence[str], folder: str, mark: str, code: str) -> Change | None:
    """Work out what a program in `folder` may do. None if it changes no file that is read later."""
    effect, paths = effect_of(words)
    if not effect:
        return None
    is_copy = program_name(words[0]) in COPIERS
    if is_copy and paths and _copies_into(words, absolute(folder, paths[0])):
        paths = paths[1:]
    found = tuple(absolute(folder, path) for path in paths[:200])
    code = code if effect is Effect.UNKNOWN else ""
    return Change(effect, found, absolute(folder, "."), mark, code)


def _copies_into(words: Sequence[str], target: str) -> bool:
    """Whether the copies go into the target folder, and leave its other files alone."""
    replaces = any(re.fullmatch(r"-\w*T\w*|--no-(target-dir|deref).*", word) for word in words)
    if program_name(words[0]) == "ln":
        replaces |= any(re.fullmatch(r"-\w*n\w*", word) for word in words)
    elif program_name(words[0]) == "rsync":
        replaces |= any(word.endswith("/") for word in words[:-1])
    return not replaces and UNKNOWN not in target and os.path.isdir(target)  # noqa: PTH112


def existence_mark(changes: Iterable[Change], path: str) -> str:
    """Give the mark of a program that may have made or removed the path, or else ""."""
    if is_here(path):
        removers = (each for each in changes if each.kind in (Effect.DELETES, Effect.MOVES))
        return mark_in(*(x.mark for x in removers if any(covers(each, path) for each in x.paths)))
    return mark_in(*(each.mark for each in makers(changes, path)))


def makers(changes: Iterable[Change], path: str) -> list[Change]:
    """List the programs that may make a missing path: those that name it, or else unknown ones."""
    writers = [each for each in changes if each.kind is not Effect.DELETES]
    named = [each for each in writers if each.names(path)]
    if named or path.startswith((*SYSTEM_FOLDERS, UNKNOWN)):
        return named
    unknown = [each for each in writers if each.kind is Effect.UNKNOWN]
    return [each for each in unknown if not skipped_mark(each.mark)] or unknown


def contents_mark(changes: Sequence[Change], path: str) -> str:
    """Give the mark of a program that may have changed a file, or a folder's listing."""
    if not is_here(path):
        found = makers(changes, path)  # `mkdir PATH` is left out, as it leaves the folder empty
        found = [x for x in found if x.kind is not Effect.MAKES_FOLDERS or path not in x.paths]
        return mark_in(*(each.mark for each in found))
    return mark_in(*(each.mark for each in changes if each.names(path) and _alters(each, path)))


def _alters(change: Change, path: str) -> bool:
    if change.kind in _REWRITING:
        return True
    paths = [each for each in change.paths if overlap(each, path)]
    if change.kind is Effect.DELETES:
        return any(ANY_FOLDERS in each or is_here(each) for each in paths)
    return not all(map(is_here, paths))
