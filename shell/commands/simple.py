"""Follow one simple command: its assignments, its redirections, and its builtin or program."""

import re
from dataclasses import replace

from ..expansion.variables import Assignment, assign
from ..expansion.words import arithmetic, assignment_of, fields
from ..shell import Shell
from ..state import Variable
from ..syntax_tree import Command
from ..tokens import ASSIGNMENT
from ..unknown import mark_in, plain
from .builtins import BUILTINS
from .conditions import double_brackets
from .declarations import DECLARATIONS, declare
from .machine import with_assumed_device
from .programs import run_program
from .redirections import redirected
from .utilities import SILENT_COMMANDS, output_of


def run_simple(shell: Shell, command: Command) -> None:
    written = command.words
    count = next((i for i, word in enumerate(written) if not ASSIGNMENT.match(word)), len(written))
    assignments, written = written[:count], written[count:]
    first = written[0] if written else ""
    if first == "exec":  # in `exec {NAME}>FILE`, the name is part of the redirection
        written = [word for word in written if not re.fullmatch(r"\{\w+\}", word)]
    if first.startswith("(("):
        value = arithmetic(shell, first[2:-2])
        shell.set_truth(mark_in(value) or plain(value) != "0")
    elif re.match(r"\[\[\s", first):
        shell.set_truth(double_brackets(shell, first[2:-2]))
    elif first in DECLARATIONS:
        operands = [each for word in written[1:] for each in _operands(shell, word)]
        declare(shell, first, operands)
    elif words := [each for word in written for each in fields(shell, word)]:
        with redirected(shell, command.redirections, lasts=words == ["exec"]):
            _run_with(shell, assignments, words)
    else:
        captures = shell.captures
        for word in assignments:
            assign(shell, _assignment(shell, word))
        with redirected(shell, command.redirections):
            if not assignments and any(each.operator == "<" for each in command.redirections):
                text = shell.state.stdin  # $(< FILE)
                shell.state.write(shell.depends_on("a file") if text is None else text)
        shell.state.status = shell.state.status if shell.captures > captures else 0


def _assignment(shell: Shell, word: str) -> Assignment:
    assignment = assignment_of(shell, word)
    assert assignment
    return with_assumed_device(shell, assignment, word)


def _operands(shell: Shell, word: str) -> list[Assignment | str]:
    return [_assignment(shell, word)] if ASSIGNMENT.match(word) else [*fields(shell, word)]


def _run_with(shell: Shell, assignments: list[str], words: list[str]) -> None:
    """Run a command with the assignments before it, which are exported to it alone."""
    if not assignments:
        shell.run_words(words)
        return
    with shell.scope():
        for word in assignments:
            assignment = _assignment(shell, word)
            old = shell.variable(assignment.name) or Variable()
            shell.state.scopes[-1][assignment.name] = replace(old, flags=old.flags | {"x", "t"})
            assign(shell, assignment)
        shell.run_words(words)


def run_words(shell: Shell, words: list[str]) -> None:
    """Follow a builtin or a program. The interpreter has already looked for a function."""
    name = plain(words[0])
    if name in DECLARATIONS:
        declare(shell, name, words[1:])
    elif name in BUILTINS:
        BUILTINS[name](shell, words[1:])
    elif name in SILENT_COMMANDS:
        shell.state.status = 0
    elif (output := output_of(shell, words)) is not None:
        shell.spend(0, len(output) + len(shell.state.output or ""))
        shell.state.write(output)
        if name not in ("echo", "printf", "pwd"):
            shell.record(words)
    else:
        run_program(shell, words)
