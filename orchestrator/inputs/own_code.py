"""Find the user's own files that a command runs, without running it."""

import ast
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path

CODE_SUFFIXES = (".py", ".sh", ".bash")
IN_FOLDER = ("sh", "-c", 'cd "$0" && exec "$@"')  # then a folder, and the command to run there

_MOST_FILES = 500
_CONFIG_OR_DATA = re.compile(r"\.(ya?ml|toml|parquet)$|(conf|cfg|deepspeed|ds_|zero)[^/]*\.json$")
_NAMES_AN_OUTPUT = re.compile(
    r"(?i)(?<![a-z])(out(put|file)?|save|dump|log|result|write)s?(?![a-z])"
)
_NAMES_AN_INPUT = re.compile(
    r"(?i)(^-c|(?<![a-z])(conf(ig)?|cfg|recipe|h?param|setting|arg|deepspeed|ds|data(set)?|train"
    r"|input|prompt)s?([-_.](file|path)s?)?)$"
)
_REDIRECTION_OR_COMMENT = re.compile(r"(?:>|\btee) *(\S+)|(?:^|\s)#.*", re.MULTILINE)


def files_of_command(words: Sequence[str], folder: Path) -> list[Path]:
    """The programs, configs and data that its words name. Any other file may be its output."""
    words, folder = _where_it_runs(words, folder)
    files = list(_programs_among(words, folder))
    files += [folder / name for option, name in _named_files(words) if _is_input(option, name)]
    files = list(filter(os.path.isfile, files))
    scripts = [os.fsdecode(_content(file)) for file in files if file.suffix in ("", ".sh", ".bash")]
    scripts += [word for before, word in pairwise(words) if before in ("-c", "-lc")]
    for script in scripts:  # add the programs that it calls, but for those that it writes itself
        written = {folder / name.strip("\"';") for name in _REDIRECTION_OR_COMMENT.findall(script)}
        own_words = re.findall(r"[\w./-]+", _REDIRECTION_OR_COMMENT.sub("", script))
        called = filter(os.path.isfile, _programs_among(own_words, folder))
        files += [file for file in called if file not in written]
    return files


def files_of_unknown_use(words: Sequence[str], folder: Path) -> list[Path]:
    """The files that look like configs or data, but that the command may just as well write."""
    words, folder = _where_it_runs(words, folder)
    names = (name for option, name in _named_files(words) if not _is_input(option, name))
    return list(filter(os.path.isfile, (folder / name for name in names)))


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


def _where_it_runs(words: Sequence[str], folder: Path) -> tuple[Sequence[str], Path]:
    while tuple(words[:3]) == IN_FOLDER and words[3:]:
        words, folder = words[4:], folder / words[3]
    return words, folder


def _named_files(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each config or data file that is not plainly an output, with its option if it has one."""
    for before, word in pairwise(words):
        option, _, name = word.rpartition("=")
        option = option or (before if before.startswith("-") and "=" not in before else "")
        if _CONFIG_OR_DATA.search(name) and not _NAMES_AN_OUTPUT.search(option):
            yield option, name


def _is_input(option: str, name: str) -> bool:
    if option:
        return bool(_NAMES_AN_INPUT.search(option))
    return not (name.endswith(".parquet") or _NAMES_AN_OUTPUT.search(name))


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
