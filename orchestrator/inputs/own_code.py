"""Find the user's own files that a command runs, without running it."""

import ast
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path

CODE_SUFFIXES = (".py", ".sh", ".bash")

_MOST_FILES = 500
_CONFIG_OR_DATA = re.compile(r"\.(ya?ml|toml|parquet)$|(conf|cfg|deepspeed|ds_|zero)[^/]*\.json$")
_NAMES_AN_OUTPUT = re.compile(
    r"(?i)(?<![a-z])(out(put|file)?|save|dump|log|result|write)s?(?![a-z])"
)
_REDIRECTION_OR_COMMENT = re.compile(r"(>|\btee) *\S+|(^|\s)#.*", re.MULTILINE)


def files_of_command(words: Sequence[str], folder: Path) -> list[Path]:
    """The programs, configs and data that its words name. Any other file may be its output."""
    files = list(_programs_among(words, folder))
    for before, word in pairwise(words):
        option, _, name = word.rpartition("=")
        option = option or (before if before.startswith("-") else "")
        if _CONFIG_OR_DATA.search(name) and not _NAMES_AN_OUTPUT.search(option):
            files.append(folder / name)
    files = list(filter(os.path.isfile, files))
    called = (each for file in files if file.suffix != ".py" for each in _called_by(file, folder))
    return [*files, *called]


def with_imported(files: Iterable[Path], folder: Path) -> list[Path]:
    """The files, and the modules beside them or in `folder` that they import, however deeply."""
    found = list(dict.fromkeys(files))
    roots = list(dict.fromkeys([*(file.parent for file in found), folder]))
    for file in found:
        if file.suffix == ".py" and len(found) < _MOST_FILES:
            found += [
                each for each in dict.fromkeys(_imported_by(file, roots)) if each not in found
            ]
    return found


def _programs_among(words: Sequence[str], folder: Path) -> Iterator[Path]:
    for before, word in pairwise(["", *words]):
        if word.endswith(CODE_SUFFIXES) or (not before and word.startswith("./")):
            yield folder / word
        elif before == "-m":
            yield from _module_files(folder, f"{word}.__main__")


def _called_by(script: Path, folder: Path) -> Iterator[Path]:
    if script.suffix in ("", *CODE_SUFFIXES):
        text = _REDIRECTION_OR_COMMENT.sub("", os.fsdecode(_content(script)))
        yield from filter(os.path.isfile, _programs_among(re.findall(r"[\w./-]+", text), folder))


def _imported_by(file: Path, roots: Sequence[Path]) -> Iterator[Path]:
    try:
        nodes = ast.walk(ast.parse(_content(file)))
    except (SyntaxError, ValueError, RecursionError):  # the trainer's Python may be a newer one
        return
    for node in nodes:
        if isinstance(node, ast.Import):
            names, bases = [alias.name for alias in node.names], roots
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module or ''}.{alias.name}" for alias in node.names]
            bases = file.parents[node.level - 1 : node.level] if node.level else roots
        else:
            continue
        yield from (each for base in bases for name in names for each in _module_files(base, name))


def _module_files(root: Path, dotted_name: str) -> Iterator[Path]:
    """Each file that importing the name runs. A copy of verl has a fingerprint of its own."""
    parts = list(filter(None, dotted_name.split(".")))
    for count in range(1, 0 if parts[:1] == ["verl"] else len(parts) + 1):
        stem = root.joinpath(*parts[:count])
        yield from filter(os.path.isfile, (stem / "__init__.py", Path(f"{stem}.py")))


def _content(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError:
        return b""
