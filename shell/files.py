"""The other files that a script names: finding, testing, reading and writing them."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ..protocols.errors import InputError, Problem
from .changes import contents_mark, existence_mark, makers
from .paths import SYSTEM_FOLDERS, covers, is_here, overlap
from .script_text import script_text
from .shell import Shell
from .trial.effects import Effect
from .unknown import (
    LOOSE,
    MARK,
    NOT_UTF8,
    UNKNOWN,
    Truth,
    blamed,
    mark_in,
    plain,
    shown,
    skipped,
    skipped_mark,
)

MAX_SCRIPT_CHARACTERS = 2**20
MAX_WRITTEN_CHARACTERS = 2**16  # a longer file that the script writes is unknown
UNKNOWN_LINE = re.compile(rf"(?:^|[;&|(])\s*({MARK.pattern})", re.MULTILINE)
_SETTINGS_SUFFIXES = (".yaml", ".yml", ".json", ".toml", ".sh", ".env", ".py")
_TESTS: dict[str, Callable[[str], bool]] = {
    "-e": os.path.exists,
    "-r": os.path.exists,
    "-f": os.path.isfile,
    "-d": os.path.isdir,
    "-s": lambda path: os.path.exists(path) and Path(path).stat().st_size > 0,  # noqa: PTH110
}


def find_file(shell: Shell, name: str) -> Path | None:
    """Find a file in the working folder or, if that is uncertain, in the script's folders."""
    shell.spend(10)
    folder = shell.state.text("PWD")
    if mark_in(name) or len(name) > 4000:
        return None
    folders = [] if mark_in(folder) else [Path(plain(folder))]
    try:
        if not folders or folders == [Path.cwd()] or not folders[0].is_dir():
            folders += [shell.file.parent, *shell.script.parents]
        return next(filter(Path.is_file, (each / plain(name) for each in folders)), None)
    except OSError:
        return None


def find_beside(shell: Shell, name: str) -> Path | None:
    """Find a file in the script's own folder. Only those are assumed to be there when it runs."""
    path = find_file(shell, name)
    return path if path and path.resolve().is_relative_to(shell.script.parent.resolve()) else None


def file_mark(shell: Shell, name: str, is_surely_a_path: bool = True) -> str:
    """Give a mark if the script may have changed a file, or a folder's listing."""
    path, changes = shell.path_of(name), shell.findings.changes
    if not (changes or shell.state.written):
        return skipped_mark(name, path)
    found = None if shell.trial else find_file(shell, name)
    paths = {path, os.path.realpath(found)} if found else {path}
    if not (is_surely_a_path and shell.trial):
        changes = [each for each in changes if any(map(each.names, paths))]
    marks = [contents_mark(changes, each) for each in sorted(paths)]
    last = path.rpartition("/")[2]
    for target, text in shell.state.written.items():
        may_share_folder = not shell.trial or UNKNOWN in path + target
        if overlap(target, path) or (may_share_folder and target.endswith(f"/{last}")):
            mark = blamed(shell.depends_on(f"what the script writes to {shown(last)}"), text)
            # In a trial, a listing lacks the files that the script wrote, even with --allow.
            is_listed = shell.trial and target != path and covers(path, target)
            is_new = not (skipped_mark(mark) or is_here(target) or UNKNOWN in path)
            marks.append(skipped(mark, "") if is_listed and is_new else mark)
    return mark_in(skipped_mark(name, path), *marks)


def missing_path_mark(shell: Shell, name: str) -> str:
    """Give a mark if only an earlier program makes the path. A trial can stand in for `mkdir`."""
    path = shell.path_of(name)
    found = [] if is_here(path) else makers(shell.findings.changes, path)
    if any(each.kind is Effect.MAKES_FOLDERS for each in found):
        return ""
    return mark_in(*(each.mark for each in found if each.names(path)))


def test_file(shell: Shell, sign: str, name: str) -> Truth:
    """Whether a test such as `-f NAME` holds."""
    shell.tested_files.add(name)
    path, changes = shell.path_of(name), shell.findings.changes
    mark = mark_in(name, shell.depends_on_command([sign, name], "the test"), skipped_mark(path))
    if (text := shell.state.written.get(path)) is not None:
        return True if sign in ("-e", "-f", "-r") and LOOSE not in text else blamed(mark, text)
    is_made = any(each.kind is Effect.MAKES_FOLDERS and each.names(path) for each in changes)
    if sign in ("-e", "-d") and is_made and not is_here(path):
        return mark  # a trial has a stand-in for it
    changed = file_mark(shell, name) if sign == "-s" else existence_mark(changes, path)
    is_seen = sign in _TESTS and UNKNOWN not in path and not path.startswith(SYSTEM_FOLDERS)
    if shell.is_walkthrough and is_seen and skipped_mark(changed):
        is_named = any(each.names(path) for each in changes)
        return _TESTS[sign](path) if is_named else mark
    if shell.trial and is_seen and not changed and is_here(path):
        return _TESTS[sign](path)
    may_have_changed = changed and (shell.trial or is_here(path))
    if sign in ("-e", "-f", "-r") and not may_have_changed and find_beside(shell, name):
        return True
    return blamed(mark, changed)


def text_of_file(shell: Shell, name: str) -> str | None:
    """Give a file's text at this point of the script, a mark if it was changed, or else None."""
    text = shell.pipes.get(name, shell.state.written.get(shell.path_of(name)))
    if text is not None:
        return text
    if mark := file_mark(shell, name):
        return mark
    path = find_beside(shell, name)
    if path and path.stat().st_size < MAX_SCRIPT_CHARACTERS:
        with suppress(InputError):  # the script only reads this file, so it may be binary
            return read_file(shell, path)
    return None


def find_script(shell: Shell, name: str) -> tuple[str, Path] | None:
    """Give the text and path of a file to source or call. None if it is missing or unknown."""
    path = shell.path_of(name)
    text = shell.pipes.get(name, shell.state.written.get(path))
    if text is not None:
        return None if UNKNOWN_LINE.search(text) else (text, Path(shown(path)))
    found = None if file_mark(shell, name) else find_file(shell, name)
    return (read_file(shell, found), found) if found else None


def write_file(shell: Shell, name: str, text: str, appends: bool) -> None:
    """Note what a redirection or `tee` writes."""
    state, path = shell.state, shell.path_of(name)
    if path.startswith(("/dev/", "/proc/")) and not path.startswith("/dev/shm/"):
        return
    if appends:
        text = (state.written[path] if path in state.written else _old_text(shell, name)) + text
    if len(text) > MAX_WRITTEN_CHARACTERS:
        text = blamed(shell.depends_on("a long file"), text)
    shell.spend(len(state.written) / 100)
    state.written = {**state.written, path: text}


def _old_text(shell: Shell, name: str) -> str:
    """Give a file's text before an append. A log is not read, since that would pin it."""
    path = shell.path_of(name)
    if not (is_here(path) or (not shell.trial and find_file(shell, name))):
        return file_mark(shell, name, is_surely_a_path=False) or mark_in(name)
    changes = [each for each in shell.findings.changes if each.names(path)]
    if shell.trial and changes and all(each.deletes_by_name for each in changes):
        return shell.depends_on(f"whether {shown(name)[-50:]} is deleted")  # a trial tracks that
    text = text_of_file(shell, name) if plain(name).endswith(_SETTINGS_SUFFIXES) else None
    old = mark_in(shell.depends_on(f"what {shown(name)[-50:]} held"), file_mark(shell, name))
    return old if text is None else text


def read_file(shell: Shell, path: Path) -> str:
    files, real = shell.findings.files, Path(os.path.realpath(path))
    if files and real == shell.script.resolve():
        return next(iter(files.values()))
    if real in files:
        return files[real]
    text = script_text(path)
    if len(text) > MAX_SCRIPT_CHARACTERS:
        cause = f"is longer than the limit of {MAX_SCRIPT_CHARACTERS >> 20} MiB."
        raise InputError(Problem(str(path), cause, "give the overrides themselves."))
    text = files[real if files else path] = text.replace("\ufffd", NOT_UTF8)
    return text
