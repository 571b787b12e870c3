"""The builtins that control a script: set, shift, source, eval, exit, cd and others."""

import os
import re
from collections.abc import Callable
from functools import partial

from ..expansion.arithmetic import evaluate, integer
from ..expansion.variables import Assignment, assign
from ..files import UNKNOWN_LINE, file_mark, find_script, missing_path_mark
from ..shell import Shell
from ..state import Variable
from ..unknown import (
    LOOSE,
    MARK,
    UNKNOWN,
    Truth,
    blamed,
    mark_in,
    plain,
    shown,
    skipped_mark,
    unknown,
    unknown_source,
)
from . import declarations
from .conditions import test
from .machine import is_npu_probe, prepares_software

_FOLDER_STACK = "(pushd)"  # no script can name this variable
_LONG_OPTIONS = {"errexit": "e", "allexport": "a", "noglob": "f"}


def _set(shell: Shell, words: list[str]) -> None:
    state, words = shell.state, list(words)
    state.status = 0
    while words and re.fullmatch(r"[-+]\w+", words[0]):
        sign, *letters = list(words.pop(0))
        names = {words.pop(0) if each == "o" and words else each for each in letters}
        names = {_LONG_OPTIONS.get(name, name) for name in names}
        state.options = state.options | names if sign == "-" else state.options - names
    if words:
        state.arguments = words[1:] if words[0] in ("--", "-") else words


def _shopt(shell: Shell, words: list[str]) -> None:
    options, names = declarations.options_of(words)
    state = shell.state
    state.options = state.options.union(names) if "s" in options else state.options - set(names)
    state.status = 0


def _shift(shell: Shell, words: list[str]) -> None:
    count, state = integer(shell, words[0]) if words else 1, shell.state
    if isinstance(count, str):
        mark = count
    else:
        mark = mark_in(*(each for each in state.arguments[:count] if LOOSE in each))
    if mark:
        state.arguments, state.status = [mark_in(mark, *state.arguments) + LOOSE], mark
    elif 0 <= int(count) <= len(state.arguments):
        state.arguments, state.status = state.arguments[int(count) :], 0
    else:
        state.status = 1


def _leave(kind: str, shell: Shell, words: list[str]) -> None:
    if words:
        status = integer(shell, words[0])
        shell.state.status = status if isinstance(status, str) else status % 256
    if kind == "exit":
        shell.exit()
    elif shell.function_depth or shell.source_depth:
        shell.jump(kind)
    else:
        shell.state.status = 2


def _leave_loop(kind: str, shell: Shell, words: list[str]) -> None:
    levels = integer(shell, words[0]) if words else 1
    shell.state.status = 0
    if shell.loop_depth:
        shell.jump(kind, min(max(1, levels), shell.loop_depth) if isinstance(levels, int) else 1)


def _source(shell: Shell, words: list[str]) -> None:
    name = words[0] if words else ""
    shell.state.status = 0
    script = None if prepares_software(name) else find_script(shell, name)
    if script:
        outer = shell.state.arguments
        shell.state.arguments = words[1:] or outer
        shell.source_depth += 1
        with shell.landing("return"):
            shell.run_text(*script)
        shell.source_depth -= 1
        shell.state.arguments = outer if words[1:] else shell.state.arguments
    elif prepares_software(name) or _is_activation_output(name):
        shell.assume(f"The file {shown(name)} ({shell.place}) is taken to change no setting")
        if mark := skipped_mark(name, missing_path_mark(shell, name)):
            shell.state.forget_all(mark)  # the trainer would start in another environment
    elif changed := file_mark(shell, name):
        shell.findings.unread.append(shown(name))
        shell.findings.obstacles.append(changed)
        _forget_all(shell, changed)
    elif name in shell.tested_files:
        shell.assume(
            f"The file {shown(name)} ({shell.place}) is not here, and is taken to be absent"
        )
    else:
        shell.findings.unread.append(shown(name))
        reason = f"depends on {shown(name)}, which {shell.place} sources but is not here"
        shell.state.forget_all(unknown(f"{reason} (put it there)"))


def _is_activation_output(text: str) -> bool:
    return prepares_software(unknown_source(text)) and not skipped_mark(text)


def _forget_all(shell: Shell, mark: str) -> None:
    """Make the variables, the output and the status unknown, after code that cannot be read."""
    shell.state.forget_all(mark)
    shell.state.write(mark)
    shell.state.status = mark


def _eval(shell: Shell, words: list[str]) -> None:
    text = " ".join(words)
    if not mark_in(text) or shown(MARK.sub("", text)).strip():
        shell.run_text(text)
        if mark := skipped_mark(*UNKNOWN_LINE.findall(text)):
            _forget_all(shell, mark)
    elif _is_activation_output(text):
        shell.assume(f"The `eval` at {shell.place} is taken to change no setting")
    else:
        shell.findings.obstacles.append(mark_in(text))
        _forget_all(shell, mark_in(text))


def _cd(shell: Shell, words: list[str]) -> None:
    """Change the folder. It is assumed to exist, unless only a skipped command would make it."""
    state = shell.state
    names = [word for word in words if word not in ("-P", "-L", "--")] or [state.text("HOME")]
    old = state.text("PWD")
    target = state.text("OLDPWD", old) if names[0] == "-" else plain(names[0])
    new = os.path.join(old, target)  # noqa: PTH118
    if mark := skipped_mark(missing_path_mark(shell, target)):
        shell.findings.obstacles.append(mark)
        new = old if shell.is_walkthrough else mark
    assign(shell, Assignment("OLDPWD", old))
    assign(shell, Assignment("PWD", mark_in(new) or os.path.normpath(new)))
    state.write(target + "\n" if names[0] == "-" else "")
    shell.set_truth(not mark if shell.is_walkthrough else mark or True)


def _pushd(shell: Shell, words: list[str]) -> None:
    old, stack = shell.state.text("PWD"), shell.state.get(_FOLDER_STACK) or Variable()
    is_plain = len(words) == 1 and not words[0].startswith(("+", "-"))
    mark = shell.depends_on("the stack of folders")
    _cd(shell, words if is_plain else [mark])
    folders = [*stack.elements(), old] if is_plain else [mark + LOOSE]
    shell.state.put(_FOLDER_STACK, Variable(dict(enumerate(folders)), frozenset("a")))
    shell.state.write(mark)


def _popd(shell: Shell, words: list[str]) -> None:
    stack = shell.state.get(_FOLDER_STACK) or Variable()
    if words or not stack.values or stack.index_mark():
        _pushd(shell, [])
        return
    *folders, last = stack.elements()
    _cd(shell, [last])
    shell.state.put(_FOLDER_STACK, Variable(dict(enumerate(folders)), frozenset("a")))
    shell.state.write(shell.depends_on("the stack of folders"))


def _exec(shell: Shell, words: list[str]) -> None:
    words = declarations.options_of(words, "a")[1]
    shell.state.status = 0
    if words:
        with shell.wrapped("exec"):
            shell.run_words(words, functions=False)
        if shell.state.is_reached:
            shell.exit()


def _command(shell: Shell, words: list[str]) -> None:
    options, words = declarations.options_of(words)
    if options.keys() & {"v", "V"}:
        _which(shell, words)
    elif words:
        shell.run_words(words, functions=False)


def _which(shell: Shell, words: list[str]) -> None:
    name = plain(words[-1]) if words else ""
    truth: Truth = name in shell.state.functions
    if not (truth or is_npu_probe(shell, [name])):
        truth = shell.depends_on(f"whether {shown(name)[:50]} is installed")
    mark = blamed(shell.depends_on(f"where {shown(name)} is"), name)
    shell.findings.patterns[mark] = f"/{UNKNOWN}/{name}"
    shell.state.write(mark if truth else "")
    shell.set_truth(truth)


def _let(shell: Shell, words: list[str]) -> None:
    value = ["0", *(evaluate(shell, word) for word in words)][-1]
    if mark := mark_in(*(word for word in words if MARK.match(word))):
        shell.state.forget_all(mark)  # it may assign to any variable
    shell.set_truth(mark_in(value) or plain(value) != "0")


def _trap(shell: Shell, words: list[str]) -> None:
    text, *signals = declarations.options_of(words)[1] or ["-"]
    is_at_exit = bool({"EXIT", "0"} & {each.upper() for each in signals or [text]})
    if is_at_exit:
        shell.traps = [trap for trap in shell.traps if not trap[1]]
    if signals and text != "-" and (text, is_at_exit) not in shell.traps:
        shell.traps = [*shell.traps, (text, is_at_exit)]
    shell.state.status = 0


def _wait(shell: Shell, words: list[str]) -> None:
    mark = blamed(shell.depends_on("a background job"), shell.last_job_mark)
    shell.set_truth(mark if words else True)


BUILTINS: dict[str, Callable[[Shell, list[str]], None]] = {
    ".": _source,
    "[": lambda shell, words: shell.set_truth(test(shell, words[:-1])),
    "break": partial(_leave_loop, "break"),
    "builtin": _command,
    "cd": _cd,
    "command": _command,
    "continue": partial(_leave_loop, "continue"),
    "eval": _eval,
    "exec": _exec,
    "exit": partial(_leave, "exit"),
    "false": lambda shell, words: shell.set_truth(False),
    "getopts": declarations.getopts,
    "hash": _which,
    "let": _let,
    "mapfile": declarations.mapfile,
    "popd": _popd,
    "pushd": _pushd,
    "read": declarations.read,
    "readarray": declarations.mapfile,
    "return": partial(_leave, "return"),
    "set": _set,
    "shift": _shift,
    "shopt": _shopt,
    "source": _source,
    "test": lambda shell, words: shell.set_truth(test(shell, words)),
    "trap": _trap,
    "type": _which,
    "unset": declarations.unset,
    "wait": _wait,
    "which": _which,
}
