"""Where a command's input comes from, and where its output goes."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from ..expansion.words import document_of, text_of
from ..files import text_of_file, write_file
from ..paths import absolute
from ..shell import Shell
from ..tokens import Redirection
from ..trial.rule import Action
from ..unknown import blamed, mark_in, plain, skipped, skipped_mark

_NO_FILE = re.compile(r"/dev/(null|stdout|stderr|tty|fd/[12])")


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
    other = _other_output(shell, calls)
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


def _other_output(shell: Shell, first_call: int) -> str:
    """Give a mark for what the latest calls wrote to descriptors other than standard output."""
    mark = shell.depends_on("a command's other output")
    verdicts = (call.setting.verdict for call in shell.findings.calls[first_call:])
    first = next((each for each in verdicts if each and each.action is Action.SKIP), None)
    return skipped(mark, first.allow) if first and shell.trial else mark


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
