"""The builtins that set variables: export, local, declare, unset, read and others."""

import re
from collections.abc import Sequence
from dataclasses import replace

from ..expansion.variables import Assignment, assign, key_of
from ..expansion.words import split_pattern
from ..shell import Shell
from ..state import State, Variable
from ..tokens import ASSIGNMENT
from ..trial.words import leading_options
from ..unknown import LOOSE, blamed, mark_in, plain

DECLARATIONS = {"export": "x", "readonly": "r", "declare": "", "typeset": "", "local": ""}
_FLAGS = frozenset("aAilnrux")


def options_of(words: list[str], with_values: str = "") -> tuple[dict[str, str], list[str]]:
    """Split a builtin's one-letter options from the words after them."""
    options, rest = leading_options(words, " ".join(f"-{letter}" for letter in with_values))
    return {name[1:]: value for name, value in options}, rest


def declare(shell: Shell, command: str, operands: Sequence[Assignment | str]) -> None:
    signed = [each for each in operands if isinstance(each, str) and each.startswith(("-", "+"))]
    added, removed = (set("".join(each for each in signed if each[0] == sign)) for sign in "-+")
    added |= set(DECLARATIONS[command])
    if command == "export" and "n" in added:
        added, removed = set(), {"x"}
    if added >= {"x", "f"}:
        shell.state.options |= {f"{name}()" for name in operands}
        shell.state.status = 0
        return
    if added & set("pfF"):
        shell.state.write(shell.depends_on_command([command]))
        shell.state.status = shell.depends_on_command([command], "the status of")
        return
    shell.state.status = int(command == "local" and not shell.function_depth)
    is_local = bool(shell.function_depth) and not DECLARATIONS[command] and "g" not in added
    for operand in operands if not shell.state.status else []:
        if operand not in signed:
            _declare_one(shell, operand, added & _FLAGS, removed, is_local)


def _declare_one(
    shell: Shell, operand: Assignment | str, added: set[str], removed: set[str], is_local: bool
) -> None:
    if isinstance(operand, str) and (found := ASSIGNMENT.fullmatch(plain(operand))):
        array = blamed(shell.depends_on("an array in quotes"), operand) + LOOSE
        value = array if found[4][:1] == "(" else found[4]
        operand = Assignment(found[1], value, found[2], bool(found[3]))
    name = operand if isinstance(operand, str) else operand.name
    state = shell.state
    if mark_in(name):
        state.forget_all(mark_in(name))
        return
    if is_local and name not in state.scopes[-1]:
        state.scopes[-1][name] = Variable(flags=(state.get(name) or Variable()).flags & {"x"})
    if "n" in added and isinstance(operand, Assignment):
        state.scope_of(name)[name] = Variable({0: plain(str(operand.value))}, frozenset("n"))
        return
    if "x" in removed:
        shell.findings.unset.add(name)
    old = shell.variable(name) or Variable()
    if added & {"x", "r"}:
        old = _keep_after_call(shell, name, old)
    state.put(name, replace(old, flags=(old.flags | added - {"r"}) - removed))
    if isinstance(operand, Assignment):
        assign(shell, operand)
    if "r" in added and (new := shell.state.get(name)):
        shell.state.put(name, replace(new, flags=new.flags | {"r"}))


def _keep_after_call(shell: Shell, name: str, variable: Variable) -> Variable:
    """After `NAME=VALUE FUNCTION`, bash keeps NAME if the function exports it."""
    state = shell.state
    if "t" in variable.flags:
        state.scope_of(name).pop(name, None)
        return replace(variable, flags=variable.flags - {"t"})
    for depth, scope in enumerate(state.scopes):
        if "t" in scope.get(name, Variable()).flags:  # a local hides it, and may leak out
            outer = State(state.scopes[:depth]).scope_of(name)
            outer[name] = outer.get(name, Variable()).forgotten(
                shell.depends_on(f"an export of ${name}")
            )
    return variable


def unset(shell: Shell, words: list[str]) -> None:
    options, names = options_of(words)
    state = shell.state
    state.status = 0
    for word in map(plain, names):
        name, _, index = word.removesuffix("]").partition("[")
        old = shell.variable(name)
        if "f" in options or (old is None and name in state.functions):
            state.functions.pop(name, None)
        elif old and "r" in old.flags:
            state.status = 1
        elif old and index not in ("", "@", "*"):
            key = key_of(shell, old, index)
            new = replace(old, values={at: text for at, text in old.values.items() if at != key})
            mark = mark_in(str(key)) or old.index_mark()
            state.put(name, old.forgotten(mark) if mark else new)
        else:
            shell.findings.unset.add(name)
            scope = state.scope_of(name)
            if name in scope and scope is not state.scopes[0] and scope is not state.scopes[-1]:
                del scope[name]  # a caller's local variable no longer hides the outer one
            else:
                state.put(name, Variable())


def read(shell: Shell, words: list[str]) -> None:
    options, names = options_of(words, "adinNptu")
    names = [options["a"]] if "a" in options else names or ["REPLY"]
    state = shell.state
    text, separators = state.stdin, state.text("IFS", " \t\n")
    ending = options.get("d", "\n")[:1]
    is_unsupported = options.keys() & set("nNu") or ("r" not in options and "\\" in (text or ""))
    if text is None or is_unsupported or mark_in(text, separators, ending):
        opened = shell.open_inputs if "u" in options else []
        mark = mark_in(text or "", shell.depends_on("what `read` gets"), separators, *opened)
        for name in names:
            assign(shell, Assignment(name, [(None, mark + LOOSE)] if "a" in options else mark))
        state.stdin, state.status = text and mark, mark
        return
    line, found, state.stdin = plain(text).partition(ending or "\0")
    blanks = "".join(each for each in separators if each in " \t\n")
    line = line if names == ["REPLY"] else line.strip(blanks)
    values: list[str] = []
    shell.spend(len(line) / 50)
    while line and names != ["REPLY"]:
        gap = split_pattern(separators).search(line)
        is_last = "a" not in options and len(values) == len(names) - 1
        if not gap or (is_last and gap.end() < len(line)):
            break
        values.append(line[: gap.start()])
        line = line[gap.end() :]
        shell.spend(0.1, len(line))
    if line:
        values.append(line)
    if "a" in options:
        assign(shell, Assignment(names[0], [(None, value) for value in values]))
    else:
        for name, value in zip(names, values + [""] * len(names), strict=False):
            assign(shell, Assignment(name, value))
    state.status = int(not found)


def mapfile(shell: Shell, words: list[str]) -> None:
    options, names = options_of(words, "dnOsuCc")
    text = shell.state.stdin
    if text is None or mark_in(text) or options.keys() != {"t"}:
        opened = shell.open_inputs if "u" in options else []
        lines = [mark_in(text or "", shell.depends_on("what `mapfile` gets"), *opened) + LOOSE]
    else:
        lines = plain(text).removesuffix("\n").split("\n") if text else []
    shell.spend(len(lines) / 20)
    assign(shell, Assignment((names or ["MAPFILE"])[0], [(None, line) for line in lines]))
    shell.state.stdin, shell.state.status = text and "", 0


def getopts(shell: Shell, words: list[str]) -> None:
    letters, name, *own = words if words[1:] else ["", "_"]
    position = shell.state.text("OPTIND", "1")
    done = int(position) - 1 if re.fullmatch(r"[1-9]\d{0,5}", position) else 0
    word, following = [*(own or shell.state.arguments)[done:], "", ""][:2]
    takes_value = f"{word[1:2]}:" in letters
    is_simple = word[1:2].isalnum() and word[1] in letters and (takes_value or not word[2:])
    mark = blamed(mark_in(position, word, letters), *(own or shell.state.arguments))
    if not (mark or re.match("-.", word)):
        values, shell.state.status = ["?", "", position], 1
    elif mark or not is_simple or (takes_value and not word[2:] + following):
        shell.state.status = mark = mark or shell.depends_on("what `getopts` finds")
        values = [mark] * 3
    else:
        value = (word[2:] or following) if takes_value else ""
        words_used = 2 if takes_value and not word[2:] else 1
        values = [word[1], value, str(done + 1 + words_used)]
        shell.state.status = 0
    for variable, value in zip((name, "OPTARG", "OPTIND"), values, strict=True):
        assign(shell, Assignment(variable, value))
