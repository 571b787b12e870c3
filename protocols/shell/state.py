"""What a shell holds at one point of a script, and what holds after two paths meet."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from .syntax.tree import Command
from .unknown import LOOSE, Truth, doubt, merge_lists, merge_text

FAILED = -1  # some status other than 0
Status = int | str  # a mark, if it is unknown


@dataclass(frozen=True)
class Variable:
    """A scalar is the element 0. The flags are those of `declare`, or ? if they are unknown.

    The flag t is of an assignment before a command, which lasts only as long.
    """

    values: dict[int | str, str] = field(default_factory=dict)
    flags: frozenset[str] = frozenset()

    @property
    def is_array(self) -> bool:
        return bool(self.flags & {"a", "A"})

    def keys(self) -> list[int | str]:
        return list(self.values) if "A" in self.flags else sorted(self.values)

    def elements(self) -> list[str]:
        return [self.values[key] for key in self.keys()]

    def doubt_of_places(self) -> str:
        """A mark if it is unknown which elements there are, or where."""
        return doubt(*(value for value in self.values.values() if LOOSE in value))

    def forgotten(self, mark: str) -> "Variable":
        return Variable({0: mark + LOOSE}, self.flags)


class Function(NamedTuple):
    """A function's body, and the file that defines it."""

    body: Command
    file: Path


@dataclass
class State:
    """One path through a script, or several that have met."""

    scopes: list[dict[str, Variable]]  # the global one, then one for each function call
    arguments: list[str] = field(default_factory=list)
    functions: dict[str, frozenset[Function]] = field(default_factory=dict)
    options: frozenset[str] = frozenset()  # of set and shopt, and NAME() for an exported function
    status: Status = 0
    stdin: str | None = None  # None if it is unknown
    output: str | None = None  # None unless something reads it
    unlisted: str = ""  # a mark, once unreadable code may have set any variable
    is_reached: bool = True

    def copy(self) -> "State":
        scopes = [dict(scope) for scope in self.scopes]
        return replace(self, scopes=scopes, functions=dict(self.functions))

    def succeeded(self) -> Truth:
        return self.status if isinstance(self.status, str) else self.status == 0

    def set_truth(self, truth: Truth) -> None:
        self.status = truth if isinstance(truth, str) else int(not truth)

    def scope_of(self, name: str) -> dict[str, Variable]:
        return next((each for each in reversed(self.scopes) if name in each), self.scopes[0])

    def resolve(self, name: str) -> str:
        """The variable that a name stands for, after `declare -n`."""
        for _ in range(8):
            variable = self.scope_of(name).get(name)
            if not (variable and "n" in variable.flags and variable.values):
                break
            name = variable.elements()[0]
        return name

    def get(self, name: str) -> Variable | None:
        name = self.resolve(name)
        found = self.scope_of(name).get(name)
        if found is None and (mark := self.unlisted or doubt(name)):
            return Variable().forgotten(mark)
        return found

    def text(self, name: str, default: str = "") -> str:
        return (self.get(name) or Variable()).values.get(0, default)

    def put(self, name: str, variable: Variable) -> None:
        name = self.resolve(name)
        if mark := doubt(name):
            self.forget_all(mark)
        else:
            self.scope_of(name)[name] = variable

    def forget_all(self, mark: str) -> None:
        self.unlisted = mark
        for scope in self.scopes:
            for name in scope.keys() - {"IFS", "0"}:
                scope[name] = scope[name].forgotten(mark)

    def exported(self) -> dict[str, str]:
        visible = {name: each for scope in self.scopes for name, each in scope.items()}
        return {
            name: each.values[0]
            for name, each in visible.items()
            if "x" in each.flags and 0 in each.values and not each.is_array
        }

    def write(self, text: str) -> None:
        if self.output is not None:
            self.output += text


def nowhere() -> State:
    """The state of a path that is not taken."""
    return State([], is_reached=False)


def new_process(environment: Mapping[str, str], parent: State) -> State:
    """The state in which a new shell starts."""
    scope = {name: Variable({0: value}, frozenset("x")) for name, value in environment.items()}
    scope["IFS"] = Variable({0: " \t\n"})
    scope["OPTIND"] = Variable({0: "1"})
    scope["PWD"] = Variable({0: parent.text("PWD")})
    functions = {
        name: each for name, each in parent.functions.items() if f"{name}()" in parent.options
    }
    return State(
        [scope], [], functions, stdin=parent.stdin, output=parent.output, unlisted=parent.unlisted
    )


def changed_texts(first: State, second: State) -> list[str]:
    """All that a merge has to compare."""
    texts = [*first.arguments, first.output or ""]
    for one, other in zip(first.scopes, second.scopes, strict=True):
        for name, variable in (*one.items(), *other.items()):
            if one.get(name) is not other.get(name):
                texts += variable.values.values()
    return texts


def merge(first: State, second: State, mark: str) -> State:
    """What holds on both paths. Whatever differs becomes `mark`."""
    if not (first.is_reached and second.is_reached):
        return first if first.is_reached else second
    merged = first.copy()
    for depth, (one, other) in enumerate(zip(first.scopes, second.scopes, strict=True)):
        for name in one | other:
            if one.get(name) is other.get(name):
                continue
            left, right = (
                scope.get(name)
                or (Variable().forgotten(mark) if depth or path.unlisted else Variable())
                for scope, path in ((one, first), (other, second))
            )
            merged.scopes[depth][name] = _merge_variables(left, right, mark)
            if depth and (name in one) != (name in other):  # it may be local, or not
                outer = State(merged.scopes[:depth]).scope_of(name)
                outer[name] = outer.get(name, Variable()).forgotten(mark)
    for name, bodies in second.functions.items():
        merged.functions[name] = bodies | first.functions.get(name, frozenset())
    merged.arguments = merge_lists(first.arguments, second.arguments, mark)
    merged.options = first.options & second.options
    merged.unlisted = first.unlisted or second.unlisted
    merged.stdin = first.stdin if first.stdin == second.stdin else None
    if first.output is not None and second.output is not None:
        merged.output = merge_text(first.output, second.output, mark)
    if first.status != second.status:
        both_failed = first.succeeded() is False and second.succeeded() is False
        merged.status = FAILED if both_failed else mark
    return merged


def _merge_variables(first: Variable, second: Variable, mark: str) -> Variable:
    if first == second:
        return first
    flags = first.flags | second.flags
    if (first.flags ^ second.flags) - {"x", "a"}:
        return Variable({0: mark + LOOSE}, flags - {"n", "r"} | {"?"})
    values: dict[int | str, str]
    if "a" in flags and all(
        each.keys() == list(range(len(each.values))) for each in (first, second)
    ):
        values = dict(enumerate(merge_lists(first.elements(), second.elements(), mark)))
    else:
        values = {}
        for key in first.values | second.values:
            values[key] = merge_text(first.values.get(key, ""), second.values.get(key, ""), mark)
            if (key in first.values) != (key in second.values) and LOOSE not in values[key]:
                values[key] = (values[key] if doubt(values[key]) else mark) + LOOSE
    if ("x" in first.flags) != ("x" in second.flags) and first.values and second.values:
        return Variable(values, flags).forgotten(mark)  # a child may see it, or not
    return Variable(values, flags)
