"""The other files that a script names: finding them, and reading each once."""

import os
from pathlib import Path

from ..errors import InputError, Problem
from ..reading.encoding import read_text
from .shell import Shell
from .unknown import doubt, plain

MAX_SCRIPT_CHARACTERS = 2**20


def find_file(shell: Shell, name: str) -> Path | None:
    """A file that the script names. Where it is started is open, so its folders count too."""
    shell.spend(10)
    folder = shell.state.text("PWD")
    if doubt(name) or len(name) > 4000 or is_written(shell, name):
        return None
    folders = [] if doubt(folder) else [Path(plain(folder))]
    try:
        if not folders or folders == [Path.cwd()] or not folders[0].is_dir():
            folders += [shell.file.parent, *shell.script.parents]
        return next(filter(Path.is_file, (each / plain(name) for each in folders)), None)
    except OSError:
        return None


def is_written(shell: Shell, name: str) -> bool:
    return plain(name).rpartition("/")[2] in shell.written_files


def find_beside(shell: Shell, name: str) -> Path | None:
    """Only what lies with the script is taken to be the same where it runs."""
    path = find_file(shell, name)
    return path if path and path.resolve().is_relative_to(shell.script.parent.resolve()) else None


def text_beside(shell: Shell, name: str) -> str | None:
    path = find_beside(shell, name)
    return read_file(shell, path) if path and path.stat().st_size < MAX_SCRIPT_CHARACTERS else None


def read_file(shell: Shell, path: Path) -> str:
    files, real = shell.findings.files, Path(os.path.realpath(path))
    if files and real == shell.script.resolve():
        return next(iter(files.values()))
    if real in files:
        return files[real]
    text = read_text(path)
    if len(text) > MAX_SCRIPT_CHARACTERS:
        cause = f"is longer than the limit of {MAX_SCRIPT_CHARACTERS >> 20} MiB."
        raise InputError(Problem(str(path), cause, "give the overrides themselves."))
    files[real if files else path] = text
    return text
