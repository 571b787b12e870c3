"""The files that a script's programs may change, and whether that bears on a file that is read."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from .paths import ANY_FOLDERS, absolute, belongs_to_the_system, covers, is_here, overlap
from .trial.effects import COPIERS, changed_paths, edits_files, is_download, only_deletes
from .trial.words import all_options, program_name, values_of
from .unknown import UNKNOWN, doubt, skipped_mark

_INSTALLS = re.compile(
    r"(python\S* -m )?(pip[\d.]*|uv|conda|(micro)?mamba|apt(-get)?|yum|dnf|npm|poetry) "
    r"|python\S* setup\.py (install|develop)"
)
_KEEPS_OR_SENDS = re.compile(
    r"git (config|add|commit|diff|push|fetch|lfs install)|zip |tar (-?[a-z]*c[a-z]* |--create)"
    r"|hdfs dfs -put"
)
_COPIES_REMOTELY = re.compile(r"(aws s3|gsutil( -m)?|gcloud storage|rclone) (cp|copy|r?sync) ")
_EDITS_ITS_FOLDER = re.compile(
    r"git (checkout|switch|pull|apply|reset|restore|merge|stash)|patch\b"
)
_UNPACKS = re.compile(r"tar (-?[a-z]*x|--extract)|unzip ")


class Kind(Enum):
    """What a program does to its paths."""

    MAKES_FOLDERS = auto()
    MAKES_FILES = auto()  # it leaves those that are there
    DOWNLOADS = auto()  # what is there already is taken to be the same
    DELETES = auto()
    EDITS = auto()
    LINKS = auto()
    MOVES = auto()  # it edits its target, and deletes its sources
    UNKNOWN = auto()  # it may do anything, above all to what it names


_REWRITING = (Kind.EDITS, Kind.LINKS, Kind.MOVES, Kind.UNKNOWN)


@dataclass(frozen=True)
class Change:
    """What one program may do to files."""

    kind: Kind
    paths: tuple[str, ...]  # absolute, perhaps patterns
    folder: str  # in which it runs
    mark: str  # it names the program
    code: str = ""  # the program's own text, where that could be read

    def names(self, path: str) -> bool:
        """Whether it names the path, a folder that holds it, or something inside it."""
        if self.kind is Kind.MAKES_FOLDERS:
            return any(covers(path, each) for each in self.paths)
        # A program that is given `.` or $HOME seldom rewrites all that lies below.
        is_vague = self.kind in (Kind.UNKNOWN, Kind.DOWNLOADS)
        if any(
            overlap(each, path) and not (is_vague and covers(each, self.folder))
            for each in self.paths
        ):
            return True
        name = path.rpartition("/")[2]
        if "." not in name:
            return False
        is_spelled = re.search(rf"(?<![\w.-]){re.escape(name)}\b", self.code)
        return bool(is_spelled) or _may_be_built_by(self.code, path)

    @property
    def deletes_by_name(self) -> bool:
        return self.kind is Kind.DELETES and not any(ANY_FOLDERS in each for each in self.paths)

    def may_rewrite(self, path: str) -> bool:
        return self.kind in _REWRITING and self.names(path)


def _may_be_built_by(code: str, path: str) -> bool:
    """Whether the code names the file's folder, and builds a name as in f"{split}.parquet"."""
    folder, _, name = path.rpartition("/")
    stem, _, suffix = name.rpartition(".")
    folder_name = folder.rpartition("/")[2]
    if not re.search(rf"""[/"']{re.escape(folder_name)}[/"']""", code):
        return False
    endings = re.findall(rf"""(?:\}}|%s|\+ *["'])([\w-]*)\.{re.escape(suffix)}["']""", code)
    return any(map(stem.endswith, endings))


def change_of(words: Sequence[str], folder: str, mark: str, code: str) -> Change | None:
    """None for a program that changes no file which a script or verl reads."""
    name = program_name(words[0])
    line, paths = _leading_words(words), changed_paths(words)
    writes_what_it_names = bool(changed_paths([*words, "FILE"]))
    if installs(words) or _KEEPS_OR_SENDS.match(line) or not (paths or writes_what_it_names):
        return None
    if name in ("mkdir", "touch"):
        kind = Kind.MAKES_FOLDERS if name == "mkdir" else Kind.MAKES_FILES
    elif only_deletes(words):
        kind, paths = Kind.DELETES, found_by(words) if name == "find" else paths
    elif is_download(words):
        kind, paths = Kind.DOWNLOADS, [*paths, *map(_downloaded_name, paths)]
    elif _COPIES_REMOTELY.match(line):
        kind, paths = Kind.DOWNLOADS, paths[-1:]
    elif _EDITS_ITS_FOLDER.match(line):
        kind, paths = Kind.EDITS, ["."]
    elif _UNPACKS.match(line):
        folders = values_of(all_options(words[1:], "-C --directory -d")[0], "-C --directory -d")
        kind, paths = Kind.EDITS, folders or ["."]
    elif edits_files(words):
        is_into = (
            name in COPIERS and bool(paths) and _copies_into(words, absolute(folder, paths[0]))
        )
        kind = {"mv": Kind.MOVES, "ln": Kind.LINKS}.get(name, Kind.EDITS)
        paths = paths[1:] if is_into else paths
    else:
        kind = Kind.UNKNOWN
    found = tuple(absolute(folder, path) for path in paths[:200])
    return Change(kind, found, absolute(folder, "."), mark, code if kind is Kind.UNKNOWN else "")


def installs(words: Sequence[str]) -> bool:
    return bool(_INSTALLS.match(_leading_words(words)))


def _leading_words(words: Sequence[str]) -> str:
    return " ".join([program_name(words[0]), *(word[:100] for word in words[1:4])])


def _downloaded_name(address: str) -> str:
    return address.rpartition("/")[2].partition("?")[0].removesuffix(".git") or address


def _copies_into(words: Sequence[str], target: str) -> bool:
    """Whether the copies go into the target under their own names, and leave the rest of it."""
    replaces = any(re.fullmatch(r"-\w*T\w*|--no-(target-dir|deref).*", word) for word in words)
    if program_name(words[0]) == "ln":
        replaces |= any(re.fullmatch(r"-\w*n\w*", word) for word in words)
    elif program_name(words[0]) == "rsync":
        replaces |= any(word.endswith("/") for word in words[:-1])
    return not replaces and UNKNOWN not in target and os.path.isdir(target)  # noqa: PTH112


def found_by(words: Sequence[str]) -> list[str]:
    """Patterns for what a `find` may list."""
    end = next((at for at, word in enumerate(words) if re.match(r"-..|[(!]", word)), len(words))
    roots = [word for word in words[1:end] if not word.startswith("-")] or ["."]
    names = [words[at + 1] for at, word in enumerate(words[:-1]) if word == "-name"]
    if not names or {"!", "-not", "-o", "-or"} & {*words}:
        names = ["*"]
    return [f"{root}/{ANY_FOLDERS}/{names[0]}" for root in roots]


def doubt_of_existence(changes: Iterable[Change], path: str) -> str:
    """The mark of a program that may have made or removed the path. Empty if there is none."""
    if is_here(path):
        return doubt(*(each.mark for each in changes if _removes(each, path)))
    return doubt(*(each.mark for each in makers(changes, path)))


def _removes(change: Change, path: str) -> bool:
    is_removal = change.kind in (Kind.DELETES, Kind.MOVES)
    return is_removal and any(covers(each, path) for each in change.paths)


def makers(changes: Iterable[Change], path: str) -> list[Change]:
    """Those that name a missing path, or else the programs of which nothing is known."""
    writers = [each for each in changes if each.kind is not Kind.DELETES]
    named = [each for each in writers if each.names(path)]
    if named or belongs_to_the_system(path) or path.startswith(UNKNOWN):
        return named
    unknown = [each for each in writers if each.kind is Kind.UNKNOWN]
    return [each for each in unknown if not skipped_mark(each.mark)] or unknown


def doubt_of_contents(changes: Sequence[Change], path: str) -> str:
    """The mark of a program that may have changed a file, or what a folder or pattern lists."""
    if not is_here(path):
        return doubt(*(each.mark for each in makers(changes, path) if _fills(each, path)))
    return doubt(*(each.mark for each in changes if each.names(path) and _alters(each, path)))


def _fills(change: Change, path: str) -> bool:
    return change.kind is not Kind.MAKES_FOLDERS or path not in change.paths  # else it stays empty


def _alters(change: Change, path: str) -> bool:
    if change.kind in _REWRITING:
        return True
    paths = [each for each in change.paths if overlap(each, path)]
    if change.kind is Kind.DELETES:
        return any(ANY_FOLDERS in each or is_here(each) for each in paths)
    return not all(map(is_here, paths))
