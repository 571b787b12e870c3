"""Follow one simple command: its assignments, its redirections, and its builtin or program."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from ..expansion.variables import Assignment, assign
from ..expansion.words import arithmetic, assignment_of, document_of, fields, text_of
from ..files import text_of_file, write_file
from ..paths import absolute
from ..shell import Shell
from ..state import Variable
from ..syntax_tree import Command
from ..tokens import ASSIGNMENT, Redirection
from ..trial.rule import Action
from ..unknown import blamed, mark_in, plain, skipped, skipped_mark
from .builtins import BUILTINS
from .conditions import double_brackets
from .declarations import DECLARATIONS, declare
from .machine import with_assumed_device
from .programs import run_program
from .utilities import SILENT_COMMANDS, output_of

_NO_FILE = re.compile(r"/dev/(null|stdout|stderr|tty|fd/[12])")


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
        operands: list[Assignment | str] = []
        for word in written[1:]:
            is_assignment = ASSIGNMENT.match(word)
            operands += [_assignment(shell, word)] if is_assignment else fields(shell, word)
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
    return with_assumed_device(shell, assignment_of(shell, word), word)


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


@contextmanager
def redirected(
    shell: Shell, redirections: list[Redirection], lasts: bool = False
) -> Iterator[None]:
    """Apply the redirections within the block, and undo them on every path out of it.

    `lasts` is for a bare `exec`: its files stay open, so their content becomes unknown.
    """
    if not redirections:
        yield
        return
    stdin, output, folder = shell.state.stdin, shell.state.output, shell.state.text("PWD")
    jumps, calls = len(shell.jumps), len(shell.findings.calls)
    targets: list[tuple[Redirection, str]] = []
    main, has_input, gets_errors = None, False, False
    for each in redirections:
        descriptor, operator = re.split(r"(?=\D)", each.operator, maxsplit=1)
        if operator.startswith("<"):
            text = _input(shell, operator, each)
            if descriptor.strip("0"):
                shell.open_inputs.append(mark_in(text or ""))
            else:
                shell.state.stdin, has_input = text, True
            continue
        target = each.word if each.word.startswith(">(") else text_of(shell, each.word)
        if target in ("1", "/dev/stdout") and (operator.endswith("&") or target != "1"):
            gets_errors |= descriptor not in ("", "1") and not main
            continue
        targets.append((each, target))
        main = each if descriptor in ("", "1") else main
    if main:
        shell.state.output = ""
    yield
    other = shell.depends_on("a command's other output")  # all but its standard output
    verdicts = (call.setting.verdict for call in shell.findings.calls[calls:])
    first = next((each for each in verdicts if each and each.action is Action.SKIP), None)
    other = skipped(other, first.allow) if first and shell.trial else other
    present, jumped = shell.state, [state for _, _, state in shell.jumps[jumps:]]
    for state in filter(lambda each: each.is_reached, (present, *jumped)):
        shell.state, text = state, state.output or ""
        if main:
            state.output = output
            if main.word.startswith(">("):
                state.write(blamed(other, text))
            elif gets_errors:
                state.write(other)
        if has_input:
            state.stdin = (skipped_mark(state.stdin or "") or None) if lasts else stdin
        for each, target in targets:
            _send(shell, each, target, folder, text if each is main and not lasts else other)
    shell.state = present
    if lasts:
        shell.open_files += [name for _, name in targets if not re.match(r">\(|\d*-?\Z", name)]


def _send(shell: Shell, redirection: Redirection, target: str, folder: str, text: str) -> None:
    """Deliver a redirected output. `folder` is the working folder when the file was opened."""
    if target.startswith(">("):
        child = replace(shell.snapshot(), stdin=text, output=None)
        shell.subshell(partial(shell.run_text, target[2:-1]), child)
    elif redirection.operator.endswith("&") and re.fullmatch(r"\d*-?", plain(target)):
        for name in shell.open_files if target not in ("2", "-") else []:
            write_file(shell, name, mark_in(text), appends=True)
    elif not _NO_FILE.fullmatch(target):
        name = target if folder == shell.state.text("PWD") else absolute(folder, target)
        write_file(shell, name, text, appends=redirection.operator.endswith(">>"))


def _input(shell: Shell, operator: str, redirection: Redirection) -> str | None:
    word = redirection.word
    if operator == "<<<":
        return text_of(shell, word) + "\n"
    if operator.startswith("<<"):
        return word if redirection.is_literal else document_of(shell, word)
    if word.startswith("<("):
        return shell.capture(word[2:-1])
    if operator == "<&":
        return skipped_mark(*shell.open_inputs) or None
    name = text_of(shell, word)
    return "" if name == "/dev/null" else text_of_file(shell, name)
