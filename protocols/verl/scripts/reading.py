"""What a protocol's `script` does, as far as reading it tells. It is never run here."""

import os
import shlex
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ...errors import InputError, Problem
from ...shell.commands.programs import SHELLS, program_of
from ...shell.reader import read_shell_script
from ...shell.unknown import UNKNOWN, settled
from ..launch_script import Launch, read_script
from ..overrides import Overrides


@dataclass(frozen=True)
class Script:
    """A launch command, with the folder in which it runs."""

    folder: Path
    launch: Launch  # it has no arguments if `unread`
    unread: tuple[Problem, ...] = ()  # why the start of verl was not found in it
    allow: tuple[str, ...] = ()  # leading words of the commands that a trial also runs

    @property
    def launch_folder(self) -> Path | None:
        """The folder in which verl starts. None if it is unknown."""
        return self.folder

    @property
    def python_path(self) -> str:
        """The PYTHONPATH that verl gets."""
        return self.launch.variables.get("PYTHONPATH", os.environ.get("PYTHONPATH", ""))

    def written_text(self, path: Path) -> str | None:
        """What the script writes there before the launch, by a redirection or `tee`."""
        return None

    @cached_property
    def overrides(self) -> Overrides:
        return Overrides(self.launch.arguments)

    def text(self, key: str) -> str | None:
        """The script's own value for one of verl's keys, if it has one that can be read."""
        text = self.overrides.texts.get(key)
        return None if text is None or UNKNOWN in text or "${" in text else text


def read_command(
    words: Sequence[str], folder: Path, environment: Mapping[str, str], allow: Sequence[str] = ()
) -> Script:
    """Raises InputError if its file is missing, or is no shell script that can be followed."""
    with _working_in(folder), _as_file(words, folder) as (path, arguments):
        unread: tuple[Problem, ...] = ()
        try:
            launch = read_script(path, environment, arguments)
        except InputError as error:
            found = read_shell_script(path, environment, arguments)
            commands = [list(map(settled, call.words)) for call in found.calls]
            wrappers = [name for call in found.calls for name in call.wrappers]
            launch = Launch([], "", list(found.files), commands=commands, wrappers=wrappers)
            unread = tuple(replace(each, place="script") for each in error.problems)
    launch = replace(launch, files=list(filter(Path.is_file, launch.files)))
    return Script(folder, launch, unread, tuple(allow))


@contextmanager
def _as_file(words: Sequence[str], folder: Path) -> Iterator[tuple[Path, Sequence[str]]]:
    """The shell script that the words start, and its arguments."""
    if program_of(words[0]) in SHELLS and words[1:] and not words[1].startswith(("-", "+")):
        yield folder / words[1], words[2:]
    else:
        with tempfile.TemporaryDirectory(prefix="rlvram-") as temporary:
            path = Path(temporary, "script")
            path.write_text(shlex.join(words), encoding="utf-8")
            yield path, []


@contextmanager
def _working_in(folder: Path) -> Iterator[None]:
    before = Path.cwd()
    try:
        os.chdir(folder)
    except OSError as error:
        cause = f"cannot be entered ({error.strerror}), and the script runs there."
        raise InputError(Problem(str(folder), cause, "restore it.")) from None
    try:
        yield
    finally:
        os.chdir(before)
