"""Read a protocol's `script` to learn what it does. It is never run here."""

import os
import shlex
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from ....protocols.errors import InputError, Problem
from ....protocols.hashing import PinnedFile, sha256_of_file, still_holds
from ....shell.commands.programs import program_of
from ....shell.paths import absolute
from ....shell.shell import Trial
from ....shell.trial.words import SHELLS
from ....shell.unknown import UNKNOWN, settled
from ..overrides import Overrides
from .launch import Launch, Reading, follow_script, launch_of


@dataclass(frozen=True, eq=False)
class Script:
    """A launch command as it was read, with the folder and the environment in which it runs."""

    folder: Path
    launch: Launch  # has no arguments if `unread` is set
    unread: tuple[Problem, ...] = ()  # why the start of verl was not found in it
    allow: tuple[str, ...] = ()  # leading words of the commands that a trial also runs
    words: tuple[str, ...] = ()
    environment: Mapping[str, str] = field(default_factory=dict, repr=False)

    @cached_property
    def overrides(self) -> Overrides:
        return Overrides(self.launch.arguments)

    @cached_property
    def trial(self) -> Reading:
        """The script as a trial would run it, with what each skipped command would have changed."""
        return self.read_for(Trial(self.allow))

    def read_for(self, trial: Trial) -> Reading:
        with _working_in(self.folder), _as_file(self.words, self.folder) as (path, arguments):
            return follow_script(path, self.environment, arguments, trial)

    @property
    def launch_folder(self) -> Path | None:
        """The folder in which verl starts. None if it is unknown."""
        return None if UNKNOWN in self.launch.folder else Path(self.launch.folder)

    @property
    def python_path(self) -> str:
        """The PYTHONPATH that verl gets. It may hold UNKNOWN."""
        inherited = {} if "PYTHONPATH" in self.launch.unset else self.environment
        return self.launch.variables.get("PYTHONPATH", inherited.get("PYTHONPATH", ""))

    def written_text(self, path: Path) -> str | None:
        """What the script writes there before the launch, by a redirection or `tee`."""
        return self.launch.written.get(absolute(self.launch.folder, str(path)))

    def text(self, key: str) -> str | None:
        """The script's own value for one of verl's keys, if it has one that can be read."""
        text = self.overrides.texts.get(key)
        return None if text is None or UNKNOWN in text or "${" in text else text


_Readings = dict[object, tuple[Script, list[PinnedFile]]]
_kept: ContextVar[_Readings | None] = ContextVar("kept", default=None)


@contextmanager
def one_reading() -> Iterator[_Readings]:
    """Inside the block, read a script again only if it or a file that it sources has changed.

    Clear the dict where anything else that it uses, such as a config, may have changed.
    """
    kept: _Readings = {}
    token = _kept.set(kept)
    try:
        yield kept
    finally:
        _kept.reset(token)


def read_command(
    words: Sequence[str], folder: Path, environment: Mapping[str, str], allow: Sequence[str] = ()
) -> Script:
    """Read the command `words`, as it would run in that folder and environment.

    Raises InputError if its file is missing, or is no shell script that can be followed.
    """
    # A trial sets this too. Inside rlvram's own job, Slurm's value would be another folder.
    environment = {**environment, "SLURM_SUBMIT_DIR": str(folder.absolute())}
    kept = _kept.get()
    key = tuple(words), folder.absolute(), frozenset(environment.items()), tuple(allow)
    if kept and key in kept and all(map(still_holds, kept[key][1])):
        return kept[key][0]
    with _working_in(folder), _as_file(words, folder) as (path, arguments):
        unread: tuple[Problem, ...] = ()
        reading = follow_script(path, environment, arguments)
        try:
            launch = launch_of(path, reading, arguments)
        except InputError as error:
            calls, files = reading.findings.calls, list(reading.findings.files)
            commands = [list(map(settled, call.words)) for call in calls]
            wrappers = [name for call in calls for name in call.setting.wrappers]
            launch = Launch([], "", files, commands=commands, wrappers=wrappers)
            unread = tuple(replace(each, place="script") for each in error.problems)
    files = list(filter(Path.is_file, launch.files))
    launch = replace(launch, files=files, slurm_variables=reading.findings.slurm_variables)
    script = Script(folder, launch, unread, tuple(allow), tuple(words), environment)
    if kept is not None:
        pins = [PinnedFile(path=str(each), sha256=sha256_of_file(each), stamp="") for each in files]
        kept[key] = script, pins
    return script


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
