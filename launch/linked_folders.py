"""The folders that a container must see for paths to lead to the same files as they do outside.

A link on the way may be visible inside, through one of the site's own binds, or a bind may stand
in its place. So a folder is bound under every name by which it can be reached.
"""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path

# A protocol's folder may hold whole campaigns, and the search is paid for in GPU time.
_MOST_SEARCHED_FOLDERS = 200
_MOST_ENTRIES_PER_FOLDER = 10_000
_MOST_NEIGHBOURS = 4
# The machine's copy of these would hide the image's own.
_OF_THE_IMAGE = re.compile(
    r"/(usr|usr/local|usr/share|opt|var|run)?"
    r"|(/usr|/usr/local)?/(s?bin|lib|lib32|lib64|libexec|include|etc|dev|proc|sys)(/.*)?"
)


def folders_to_bind(paths: Iterable[Path], searched: Iterable[Path] = ()) -> list[Path]:
    """The folders to bind for these paths, and for the links inside the `searched` folders.

    Paths that do not exist are left out: a runtime refuses them, and `missing_inputs` reports them.
    """
    named = [path.absolute() for path in paths]
    others = [link for folder in searched for link in _links_in(folder.absolute())]
    # a/../b resolves only if a is visible.
    others += [
        up.parent for path in named for up in path.parents if up.name == ".." != up.parent.name
    ]
    given = {_folder_of(_without_dots(path)) for path in filter(_exists, named)}
    followed = [path for path in [*named, *others] if _exists(path) and not _is_interpreter(path)]
    reached = _folders_reached(followed)
    added = {folder for folder in reached if not _OF_THE_IMAGE.fullmatch(str(folder))}
    added = _outermost(given | added) - given
    # Replace many sibling folders by their parent, as caches spread files over ab/ or ab/cd/.
    for levels in (1, 2):
        above = Counter(f.parents[levels - 1] for f in added if len(f.parents) > levels)
        crowded = (folder for folder, count in above.items() if count > _MOST_NEIGHBOURS)
        added = _outermost(added | {f for f in crowded if not _OF_THE_IMAGE.fullmatch(str(f))})
    return sorted(_outermost(given | added))


def _links_in(top: Path) -> Iterator[Path]:
    """The links below a folder, the nearest first. Linked folders are searched too."""
    folders, seen = [top], set()
    for folder in islice(folders, _MOST_SEARCHED_FOLDERS):  # it grows as we go
        real = os.path.realpath(folder)
        if real in seen or _OF_THE_IMAGE.fullmatch(real):
            continue
        seen.add(real)
        entries = []
        with suppress(OSError), os.scandir(folder) as listing:
            entries = list(islice(listing, _MOST_ENTRIES_PER_FOLDER))
        for entry in sorted(entries, key=lambda entry: entry.name):
            with suppress(OSError):  # a loop of links, or one into a closed folder
                if entry.is_symlink():
                    yield folder / entry.name
                if entry.is_dir() and not entry.name.startswith("."):
                    folders.append(folder / entry.name)


def _is_interpreter(path: Path) -> bool:
    """Whether it is a virtual environment's link to Python, which must lead to the image's own."""
    return path.parent.name == "bin" and _exists(path.parents[1] / "pyvenv.cfg")


def _folders_reached(paths: Iterable[Path]) -> set[Path]:
    @cache
    def links_on_way(path: Path) -> tuple[Path, ...]:
        above = links_on_way(path.parent) if path.name else ()
        return (*above, path) if path.is_symlink() else above

    waiting = {_without_dots(path) for path in paths}
    names, holders = set(waiting), set()
    while waiting:
        path = waiting.pop()
        for link in links_on_way(path):
            target = Path(os.path.normpath(link.parent / link.readlink()))
            if not _same(target, link):
                # Its `..` leaves a linked folder, so that link must be seen as a link.
                holders |= {above.parent for above in links_on_way(link.parent)}
                target = link.resolve()
            if (name := target / path.relative_to(link)) not in names:
                names.add(name)
                waiting.add(name)
    return holders | set(map(_folder_of, names))


def _outermost(folders: set[Path]) -> set[Path]:
    return {folder for folder in folders if folders.isdisjoint(folder.parents)}


def _without_dots(path: Path) -> Path:
    plain = Path(os.path.normpath(path))
    return plain if plain == path or _same(plain, path) else path.parent.resolve() / path.name


def _folder_of(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def _same(one: Path, other: Path) -> bool:
    return _exists(one) and one.samefile(other)


def _exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110 - Path.exists raises for a closed folder
