"""Reading and assigning variables and their elements."""

from dataclasses import dataclass

from ..shell import Shell
from ..state import FAILED, Variable
from ..unknown import LOOSE, blamed, mark_in, plain
from .arithmetic import evaluate, integer


@dataclass(frozen=True)
class Assignment:
    """NAME=VALUE, NAME[INDEX]+=VALUE or NAME=(ELEMENTS), expanded."""

    name: str
    value: str | list[tuple[str | None, str]]  # an array's elements, each with its index or None
    index: str | None = None
    appends: bool = False


def key_of(shell: Shell, variable: Variable, index: str | None) -> int | str:
    """Evaluate an array's index to its key, or to a mark if it is unknown."""
    if "A" in variable.flags:
        return "0" if index is None else mark_in(index) or plain(index)
    key = integer(shell, index) if index else 0
    if isinstance(key, int) and key < 0:
        return variable.index_mark() or key + _next_index(variable.values)
    return key


def _next_index(values: dict[int | str, str]) -> int:
    return max((key for key in values if isinstance(key, int)), default=-1) + 1


def elements(shell: Shell, name: str, keys: bool = False) -> list[str]:
    if name in ("@", "*"):
        return shell.state.arguments
    variable = shell.variable(name) or Variable()
    if keys and (mark := variable.index_mark()):
        return [mark + LOOSE]
    found = list(map(str, variable.keys())) if keys else variable.elements()
    shell.spend(len(found) / 50)
    if "A" in variable.flags and len(found) > 1:  # their order differs between versions of bash
        return [each + LOOSE for each in found]
    return found


def element(shell: Shell, name: str, index: str | None = None) -> str | None:
    """Read one variable, argument or array element. None if it is unset."""
    state = shell.state
    shell.findings.reads_arguments |= name in ("#", "1")
    if name == "#":
        loose = [each for each in state.arguments if LOOSE in each]
        return mark_in(*loose) or str(len(state.arguments))
    if name == "?":
        failure = blamed(shell.depends_on("a command's status"), shell.last_fork_mark)
        return failure if state.status == FAILED else str(state.status)
    if name.isdigit() and int(name[:9]):
        before = state.arguments[: int(name[:9])]
        if loose := [each for each in before if LOOSE in each]:
            return mark_in(*loose, *state.arguments) + LOOSE
        return before[-1] if len(before) == int(name[:9]) else None
    variable = shell.variable(name) or Variable()
    key = key_of(shell, variable, index)
    if variable.is_array or key:
        before = [
            value
            for place, value in variable.values.items()
            if LOOSE in value and (place in (key, 0) or "A" not in variable.flags)
        ]
        if mark := mark_in(str(key), *before):
            return mark_in(mark, *variable.values.values()) + LOOSE
    return variable.values.get(key)


def assign(shell: Shell, assignment: Assignment) -> None:
    name, value = assignment.name, assignment.value
    old = shell.variable(name) or Variable()
    if "r" in old.flags:
        shell.state.status = 1
        return
    shell.spend(len(old.values) / 200)
    shell.findings.assigned.add(name)
    is_array = not isinstance(value, str) or assignment.index is not None
    flags = old.flags | ({"a"} if is_array and not old.is_array else set())
    flags |= {"x"} if "a" in shell.state.options else set()
    new = Variable(dict(old.values) if isinstance(value, str) or assignment.appends else {}, flags)
    mark = shell.depends_on(f"how ${name} was declared") if "?" in flags else ""
    if isinstance(value, str):
        shell.findings.values.add((name, value[:2000]))
        key = key_of(shell, new, assignment.index)
        mark = mark_in(mark, str(key), old.index_mark() if "a" in flags else "")
        before = new.values.get(key, "") if assignment.appends else ""
        new.values[key] = _converted(shell, flags, before, value)
    else:
        following = _next_index(new.values)
        for index, text in value:
            key = following if index is None else key_of(shell, new, index)
            if index is None and "A" in flags:
                mark = shell.depends_on("an associative array without keys")
            mark = mark_in(mark, str(key))
            new.values[key] = _converted(shell, flags, "", text)
            following = key + 1 if isinstance(key, int) else 0
    shell.state.put(name, new.forgotten(mark) if mark else new)


def _converted(shell: Shell, flags: frozenset[str], before: str, text: str) -> str:
    if "i" in flags:
        return evaluate(
            shell, f"{before}+({text})" if plain(before) and plain(text) else before + text
        )
    text = before + text
    shell.spend(0, len(text))
    return text.lower() if "l" in flags else text.upper() if "u" in flags else text
