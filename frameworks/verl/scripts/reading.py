"""Read a user's script to learn how it starts verl. It is never run here."""

import os
import shlex
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from pathlib import Path
from typing import NamedTuple

from ....protocols.errors import InputError, Problem
from ....protocols.hashing import PinnedFile, pinned_file, still_holds
from ....protocols.secrets import remember
from ....shell.commands.programs import program_of
from ....shell.paths import absolute
from ....shell.reader import read_shell_script
from ....shell.shell import Call, Findings, Trial
from ....shell.trial.rule import Action
from ....shell.trial.words import SHELLS
from ....shell.trial.wrappers import innermost
from ....shell.unknown import (
    LOOSE,
    OVERRIDE,
    UNKNOWN,
    mark_in,
    merge_lists,
    not_given,
    plain,
    settled,
    shown,
    unknown,
    unknown_source,
)
from ..launch_signs import VERL_SIGNS
from ..overrides import Overrides

_MAX_READINGS = 12
_MAX_LAUNCHES = 200
_NEVER_LAUNCH = ("grep", "pgrep", "pkill", "sed", "cp", "mv", "ln", "ls", "cat", "diff", "git")
_SET_BY_SHELL = ("PWD", "OLDPWD", "_")


@dataclass(frozen=True)
class Launch:
    """What all of a script's starts of verl have in common. Any word may hold UNKNOWN."""

    arguments: list[str]  # the words after the entry point
    entry: str  # a module or a file; empty for a file of nothing but overrides
    files: list[Path]  # the script, and all that it sources or calls
    variables: dict[str, str] = field(default_factory=dict)  # what it exports to the launch
    commands: list[list[str]] = field(default_factory=list)  # every program that may run
    assumptions: list[str] = field(default_factory=list)
    unset: list[str] = field(default_factory=list)  # inherited variables that verl does not get
    folder: str = UNKNOWN  # the working folder of verl
    written: dict[str, str] = field(default_factory=dict)  # text that it redirects to files first
    slurm_variables: dict[str, str] = field(default_factory=dict)  # from its #SBATCH lines


class Start(NamedTuple):
    """A command that may start verl, divided into its entry point and its arguments."""

    call: Call
    entry: str
    arguments: list[str]
    is_python: bool


class Reading(NamedTuple):
    """What the shell reader found in a script, with the commands that start verl."""

    findings: Findings
    starts: list[Start]
    environment: Mapping[str, str]  # with unknown values for the variables that it demands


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


_Readings = dict[object, tuple[Script, list[PinnedFile]]]
_kept: ContextVar[_Readings | None] = ContextVar("kept", default=None)


@contextmanager
def one_reading() -> Iterator[None]:
    """Inside the block, read a script again only if it or a file that it sources has changed."""
    token = _kept.set({})
    try:
        yield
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
            launch = Launch([], "", files, commands=commands)
            unread = tuple(replace(each, place="script") for each in error.problems)
    files = list(filter(Path.is_file, launch.files))
    launch = replace(launch, files=files, slurm_variables=reading.findings.slurm_variables)
    script = Script(folder, launch, unread, tuple(allow), tuple(words), environment)
    if kept is not None:
        kept[key] = script, [pinned_file(each) for each in files]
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


def launch_of(path: Path, reading: Reading, arguments: Sequence[str]) -> Launch:
    """Merge the script's starts of verl. Raises InputError, with the cause, if it has none."""
    findings, starts, environment = reading
    if findings.only_words is not None:
        return Launch([*map(settled, findings.only_words), *arguments], "", [path])
    if not starts:
        raise InputError(_why_no_launch(path, findings))
    lists = list(dict.fromkeys(tuple(start.arguments) for start in starts))
    if len(lists) > _MAX_LAUNCHES:
        cause = f"starts verl in more than {_MAX_LAUNCHES} ways."
        raise InputError(Problem(str(path), cause, "give a script with one launch."))
    places = ", ".join(list(dict.fromkeys(start.call.place for start in starts))[:3])
    # Whatever differs between the starts becomes this unknown value.
    mark = unknown(f"differs between the script's {len(lists)} launches ({places})")
    merged = reduce(partial(merge_lists, mark=mark), lists[1:], list(lists[0]))
    entries = list(dict.fromkeys(settled(start.entry) for start in starts))
    exported = [start.call.variables for start in starts]
    variables = {}
    for name in dict.fromkeys(name for each in exported for name in each):
        values = {each.get(name) for each in exported}
        is_own = name in findings.assigned or values != {environment.get(name)}
        if is_own and name not in (*_SET_BY_SHELL, *findings.from_slurm):
            variables[name] = settled(values.pop() or "") if len(values) == 1 else mark
    lost = {*environment, *findings.unset} - {*_SET_BY_SHELL}
    commands = dict.fromkeys(tuple(map(settled, call.words)) for call in findings.calls)
    folders = {settled(start.call.folder) for start in starts}
    written = {}
    for name in dict.fromkeys(name for start in starts for name in start.call.written):
        texts = {start.call.written.get(name) for start in starts}
        written[name] = plain(texts.pop() or "").replace(LOOSE, "") if len(texts) == 1 else mark
    return Launch(
        arguments=list(map(settled, merged)),
        entry=entries[0] if len(entries) == 1 else mark,
        files=list(findings.files),
        variables=variables,
        commands=list(map(list, commands)),
        assumptions=list(dict.fromkeys(findings.assumptions)),
        unset=sorted(name for name in lost if any(name not in each for each in exported)),
        folder=folders.pop() if len(folders) == 1 else mark,
        written=written,
        slurm_variables=findings.slurm_variables,
    )


def follow_script(
    path: Path, environment: Mapping[str, str], arguments: Sequence[str], trial: Trial | None = None
) -> Reading:
    """Read a script as far as its starts of verl, if it has any.

    If it stops for want of a variable or an argument, it is read again with an unknown one.
    """
    given, words, steps, failures = dict(environment), list(arguments), 0.0, []
    for _ in range(_MAX_READINGS):
        findings = read_shell_script(path, given, words, signs=VERL_SIGNS, steps=steps, trial=trial)
        starts = _starts(findings.calls)
        # Note the script's secrets, so that they stay hidden where a command has only the value.
        pairs = findings.values | {x for call in findings.calls for x in call.variables.items()}
        remember(*({name: plain(text)} for name, text in pairs if not mark_in(text)))
        remember(*map(list, {tuple(map(shown, call.words)) for call in findings.calls}))
        if starts or findings.only_words is not None:
            return Reading(findings, starts, given)
        failures.append(findings)
        steps, name = findings.steps, next(iter(findings.demanded), "")
        if name.isidentifier() and name not in given:
            given[name] = not_given(name)
        elif findings.last_exit and findings.reads_arguments:
            words.append(not_given(str(len(words) + 1)))
        else:
            break
    return Reading(failures[0], [], environment)


def _split_at_entry(call: Call) -> Start:
    words = call.words
    end = next((at for at, word in enumerate(words) if VERL_SIGNS.key.match(word)), len(words))
    for at, word in enumerate(words[:end]):
        is_module = at > 0 and words[at - 1] in ("-m", "--module") and not word.startswith("torch.")
        if is_module or (plain(word).endswith(".py") and not OVERRIDE.match(word)):
            return Start(call, word, words[at + 1 :], True)
    # The entry point is unknown, or is a command that the project installs.
    at = next((at for at, word in enumerate(words) if at and OVERRIDE.match(word)), 1)
    at = next((i for i in range(1, at) if words[i].startswith(("--config", "-c"))), at)
    return Start(call, words[at - 1], words[at:], False)


def _starts(calls: list[Call]) -> list[Start]:
    found = []
    for call in calls:
        is_other = call.starts_another or call.setting.is_on_signal
        if is_other or program_of(call.words[0]) in _NEVER_LAUNCH:
            continue
        start = _split_at_entry(call)
        entry = shown(start.entry)[-200:]
        is_verl = VERL_SIGNS.entry.search(entry) or any(map(VERL_SIGNS.key.match, start.arguments))
        if is_verl and not VERL_SIGNS.other_entry.search(entry):
            found.append(start)
    # If a trial recognises a launch, other programs that merely get verl's keys do not count.
    if any(own_action(start) is Action.LAUNCH for start in found):
        found = [start for start in found if own_action(start) in (Action.LAUNCH, None)]
    return [start for start in found if start.is_python] or found


def own_action(start: Start) -> Action | None:
    """What a trial does with this start. None if an outer command, such as docker, decides."""
    verdict = start.call.setting.verdict
    is_own = verdict and len(innermost(verdict.words)) == len(start.call.words)
    return verdict.action if verdict and (is_own or verdict.action is Action.LAUNCH) else None


def _why_no_launch(path: Path, findings: Findings) -> Problem:
    fix = "give the script that starts verl's trainer, or its overrides."
    starts = [_split_at_entry(call) for call in findings.calls if not call.starts_another]
    entries = [shown(start.entry)[:100] for start in starts if start.is_python]
    other = next(filter(VERL_SIGNS.other_entry.search, entries), None)
    unknown_programs = [call.words[0] for call in findings.calls if mark_in(call.words[0])]
    if other:
        cause = f"starts {other}, which is not reinforcement learning."
    elif findings.last_exit:
        cause = f"does not start verl: it stops at {findings.last_exit}."
        fix = "give it the arguments and exported variables that it asks for there."
    elif findings.unread and (mark := mark_in(*findings.obstacles)):
        cause = (
            f"does not start verl itself, and {findings.unread[-1][:200]} {unknown_source(mark)}."
        )
        fix = "give that other script, as it is when it runs."
    elif findings.unread:
        cause = f"does not start verl itself, and {findings.unread[-1][:200]} is not here."
        fix = "run this in the folder where the script is started, or give that other script."
    elif unknown_programs:
        cause = f"runs a command that {unknown_source(unknown_programs[-1])}."
    else:
        cause = "does not start verl.trainer.main_ppo, or another module with verl's overrides."
    return Problem(str(path), cause, fix)
