"""What a wrapper changes for the command that it starts: its variables, folder and words."""

import json
import os
import re
from itertools import pairwise
from pathlib import Path
from typing import Any

from ...protocols.errors import InputError
from ...protocols.reading.documents import parse_document
from ..expansion.variables import Assignment, assign
from ..files import find_script, text_of_file
from ..shell import Shell
from ..state import Variable, new_process
from ..tokens import ASSIGNMENT
from ..trial.words import has_option, values_of
from ..trial.wrappers import Wrapped, parse_export, ray_job_variables
from ..unknown import LOOSE, blamed, mark_in, plain, shown, skipped_mark

_CLEAN_OPTIONS = {
    "env": {"-i", "-", "--ignore-environment"},
    "apptainer": {"-e", "--cleanenv", "-C", "--containall"},
    "singularity": {"-e", "--cleanenv", "-C", "--containall"},
}
_MAX_XARGS_COMMANDS = 100


def enter_wrapper(shell: Shell, wrapped: Wrapped) -> list[str]:
    """Apply a wrapper's variables and folder. Returns other texts that may affect its command."""
    name, prefix = wrapped.name.split()[0], wrapped.prefix
    export, exported = parse_export(plain(wrapped.export)), shell.state.exported()
    inherited = None  # the names of the variables that the command gets; None for all
    if name in ("docker", "podman"):
        inherited = [word for word in prefix if word.isidentifier()]
    elif _CLEAN_OPTIONS.get(name, set()) & set(prefix):
        inherited = []
    elif not (mark_in(*export.names) or all(map(export.passes_on, exported))):
        inherited = list(filter(export.passes_on, exported))
    if inherited is not None:
        passed = {each: shell.state.get(each) for each in inherited}
        shell.state = new_process({}, shell.state)
        shell.state.scopes[0].update({each: value for each, value in passed.items() if value})
    # rlvram takes the place of Slurm and Ray, so their own options do not matter.
    causes = [] if name in ("srun", "ray") else [w for w in prefix if not ASSIGNMENT.match(w)]
    folder = wrapped.folder
    if wrapped.name == "ray job submit":
        environment = _runtime_environment(shell, wrapped, causes)
        folder = folder or environment.get("working_dir")
        for variable, value in ray_job_variables(environment, exported).items():
            _export(shell, variable, value)
    for option, word in pairwise(prefix):
        if name == "env" and option in ("-u", "--unset"):
            shell.findings.unset.add(word)
            shell.state.put(word, Variable())
        else:
            export_from(shell, option, word)
    if isinstance(folder, str):
        is_remote = "://" in folder or folder.endswith(".zip")
        new = os.path.join(shell.state.text("PWD"), plain(folder))  # noqa: PTH118
        mark = shell.depends_on("the contents of a packed folder") if is_remote else mark_in(new)
        assign(shell, Assignment("PWD", mark or os.path.normpath(new)))
    return causes


def export_from(shell: Shell, option: str, word: str) -> None:
    """Export NAME=VALUE, as given to `env`, --env or --export."""
    is_list = word.startswith("--export=") or option == "--export"
    word = word.removeprefix("--export=").removeprefix("--env=")
    for each in word.split(",") if is_list else [word]:
        if found := ASSIGNMENT.fullmatch(each):
            _export(shell, found[1], found[4])
        elif is_list and (mark := skipped_mark(each)):
            shell.state.forget_all(mark)


def _export(shell: Shell, name: str, value: str) -> None:
    shell.state.put(name, Variable(flags=frozenset("x")))
    assign(shell, Assignment(name, value))


def _runtime_environment(shell: Shell, wrapped: Wrapped, causes: list[str]) -> dict[str, Any]:
    """Read a Ray job's runtime environment. If that fails, add its text to `causes`."""
    given = values_of(wrapped.options, "--runtime-env-json")
    files = values_of(wrapped.options, "--runtime-env")
    if not (given or files):
        return {}
    found = None if given else find_script(shell, files[-1])
    text = given[-1] if given else found[0] if found else text_of_file(shell, files[-1]) or ""
    text = plain(text).replace(LOOSE, "")
    try:
        if given:
            document = json.loads(text, strict=False)
        else:
            document = parse_document(text.encode(errors="replace"), Path("runtime_env.yaml"))
    except (ValueError, RecursionError, InputError):
        document = None
    if isinstance(document, dict):
        return document
    causes += [*files, text]
    what = "The runtime environment" if given else f"The file {shown(files[-1])}"
    shell.assume(f"{what} ({shell.place}) cannot be read, and is taken to change no setting")
    return {}


def commands_of_xargs(shell: Shell, wrapped: Wrapped) -> list[list[str]]:
    """List the commands that `xargs` builds. With unknown input, one stands for them all."""
    options, command = wrapped.options, wrapped.command
    text, shell.state.stdin = shell.state.stdin, ""
    for name in values_of(options, "-a --arg-file"):
        text = text_of_file(shell, name)
    holder = next(reversed(values_of(options, "-I --replace")), None)
    if holder == "" or (holder is None and has_option(options, "-i")):
        holder = "{}"
    size = next(reversed(values_of(options, "-n --max-args")), "1000000")
    simple = "-I -n -P -a -r -t --max-args --max-procs --arg-file --no-run-if-empty --replace"
    is_simple = all(name in simple.split() for name, _ in options) and re.fullmatch(
        r"[1-9]\d*", size
    )
    if text is not None and is_simple and not (mark_in(text) or re.search(r"""['"\\]""", text)):
        if holder:
            lines = filter(None, (line.lstrip(" \t") for line in plain(text).split("\n")))
            found = [[word.replace(holder, line) for word in command] for line in lines]
        else:
            items = plain(text).split()
            found = [command + items[at:][: int(size)] for at in range(0, len(items), int(size))]
            found = found or ([] if has_option(options, "-r --no-run-if-empty") else [command])
        if len(found) <= _MAX_XARGS_COMMANDS:
            return found
    mark = blamed(mark_in(text or "", shell.depends_on("the input of `xargs`")), *wrapped.prefix)
    if holder:
        return [[word.replace(holder, mark) for word in command]]
    return [[*command, mark + LOOSE]]
