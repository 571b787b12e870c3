"""Where a command's input comes from, and where its output goes."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from ...trial.rule import Action
from ..expansion.words import document_of, text_of
from ..files import text_of_file, write_file
from ..shell import Shell
from ..state import State
from ..syntax.tokens import Redirection
from ..unknown import blamed, doubt, plain, skipped, skipped_mark

_NO_FILE = re.compile(r"/dev/(null|stdout|stderr|tty|fd/[12])")


@contextmanager
def redirected(
    shell: Shell, redirections: list[Redirection], lasts: bool = False
) -> Iterator[None]:
    """Input and output are as the redirections say within the block, on every path out of it.

    With `lasts`, as for a bare `exec`, what they will carry is unknown.
    """
    if not redirections:
        yield
        return
    stdin, output = shell.state.stdin, shell.state.output
    jumps, calls = len(shell.jumps), len(shell.findings.calls)
    targets: list[tuple[Redirection, str]] = []
    main, has_input, gets_errors = None, False, False
    for each in redirections:
        descriptor, operator = re.split(r"(?=\D)", each.operator, maxsplit=1)
        if operator.startswith("<"):
            text = _input(shell, operator, each)
            if descriptor.strip("0"):
                shell.open_inputs.append(doubt(text or ""))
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
    present = shell.state
    for state in filter(lambda each: each.is_reached, (present, *_jumped(shell, jumps))):
        text = state.output or ""
        if main:
            is_piped = any(each is main and target.startswith(">(") for each, target in targets)
            state.output = output
            state.write(blamed(other, text) if is_piped else other if gets_errors else "")
        if has_input:
            state.stdin = skipped_mark(state.stdin or "") or None if lasts else stdin
        for each, target in targets:
            _send(shell, state, each, target, text if each is main and not lasts else other)
    if lasts:
        shell.open_files += [
            target for _, target in targets if not re.match(r">\(|\d*-?\Z", target)
        ]


def _jumped(shell: Shell, start: int) -> list[State]:
    return [state for _, _, state in shell.jumps[start:]]


def _other_output(shell: Shell, first_call: int) -> str:
    """A mark for what the latest calls wrote to descriptors other than 1."""
    mark = shell.because("a command's other output")
    verdicts = (call.setting.verdict for call in shell.findings.calls[first_call:])
    first = next((each for each in verdicts if each and each.action is Action.SKIP), None)
    return skipped(mark, first.allow) if first and shell.trial else mark


def _send(shell: Shell, state: State, redirection: Redirection, target: str, text: str) -> None:
    if target.startswith(">("):
        child = replace(state.copy(), stdin=text, output=None)
        present, shell.state = shell.state, state
        shell.subshell(partial(shell.run_text, target[2:-1]), child)
        shell.state = present
    elif redirection.operator.endswith("&") and re.fullmatch(r"\d*-?", plain(target)):
        for name in shell.open_files if target not in ("2", "-") else []:
            write_file(shell, state, name, doubt(text), appends=True)
    elif not _NO_FILE.fullmatch(target):
        write_file(shell, state, target, text, appends=redirection.operator.endswith(">>"))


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
