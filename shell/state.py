"""A shell's state at one point of a script, and how the states of two paths merge."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from .syntax_tree import Command
from .unknown import LOOSE, Truth, blamed, mark_in, merge_lists, merge_text, skipped_mark

FAILED = -1  # some status other than 0
Status = int | str  # a mark, if it is unknown


@dataclass(frozen=True)
class Variable:
    """A scalar, stored as element 0, or an array. Its flags are those of `declare`.

    Two flags are ours: ? means that the flags are unknown, and t marks `NAME=VALUE COMMAND`.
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

    def index_mark(self) -> str:
        """Give a mark if it is unknown which elements exist, or at which indexes."""
        return mark_in(*(value for value in self.values.values() if LOOSE in value))

    def forgotten(self, mark: str) -> "Variable":
        return Variable({0: mark_in(mark, *self.values.values()) + LOOSE}, self.flags)


class Function(NamedTuple):
    """A function's body, and the file that defines it."""

    body: Command
    file: Path
    chosen_by: str = ""  # a mark, if another path defines it differently


class Route(NamedTuple):
    """The branches that a path may have taken on skipped commands, with one bit for each fork."""

    yes: int = 0
    no: int = 0

    def joined(self, other: "Route") -> "Route":
        return Route(self.yes | other.yes, self.no | other.no)

    def parting(self, other: "Route") -> int | None:
        """Find the last fork that both routes passed in different ways."""
        passed = (self.yes | self.no) & (other.yes | other.no)
        differing = passed & ((self.yes ^ other.yes) | (self.no ^ other.no))
        return differing.bit_length() - 1 if differing else None


@dataclass
class State:
    """The shell's state on one path through a script, or on several paths that have merged."""

    scopes: list[dict[str, Variable]]  # the global one, then one for each function call
    arguments: list[str] = field(default_factory=list)
    functions: dict[str, frozenset[Function]] = field(default_factory=dict)
    options: frozenset[str] = frozenset()  # of set and shopt, and NAME() for an exported function
    status: Status = 0
    stdin: str | None = None  # None if it is unknown
    output: str | None = None  # None unless something reads it
    unlisted: str = ""  # a mark, once unreadable code may have set any variable
    is_reached: bool = True
    # What redirections and `tee` wrote, by absolute path. States share it, so never change it.
    written: Mapping[str, str] = field(default_factory=dict)
    route: Route = field(default=Route(), compare=False)

    def copy(self) -> "State":
        scopes = [dict(scope) for scope in self.scopes]
        return replace(self, scopes=scopes, functions=dict(self.functions))

    def succeeded(self) -> Truth:
        return self.status if isinstance(self.status, str) else self.status == 0

    def scope_of(self, name: str) -> dict[str, Variable]:
        return next((each for each in reversed(self.scopes) if name in each), self.scopes[0])

    def resolve(self, name: str) -> str:
        """Follow `declare -n` references to the name of the real variable."""
        for _ in range(8):
            variable = self.scope_of(name).get(name)
            if not (variable and "n" in variable.flags and variable.values):
                break
            name = variable.elements()[0]
        return name

    def get(self, name: str) -> Variable | None:
        name = self.resolve(name)
        found = self.scope_of(name).get(name)
        if found is None and (mark := self.unlisted or mark_in(name)):
            return Variable().forgotten(mark)
        return found

    def text(self, name: str, default: str = "") -> str:
        return (self.get(name) or Variable()).values.get(0, default)

    def put(self, name: str, variable: Variable) -> None:
        name = self.resolve(name)
        if mark := mark_in(name):
            self.forget_all(mark)
        else:
            self.scope_of(name)[name] = variable

    def forget_all(self, mark: str) -> None:
        self.unlisted = mark_in(mark, self.unlisted)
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


def unreachable() -> State:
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
    return replace(
        parent, scopes=[scope], arguments=[], functions=functions, options=frozenset(), status=0
    )


def changed_texts(first: State, second: State) -> list[str]:
    """List the texts that a merge has to compare, to count its cost."""
    texts = [*first.arguments, first.output or ""]
    if first.written is not second.written:
        texts += second.written.values()
    for one, other in zip(first.scopes, second.scopes, strict=True):
        for name, variable in (*one.items(), *other.items()):
            if one.get(name) is not other.get(name):
                texts += variable.values.values()
    return texts


def merge(first: State, second: State, mark: str) -> State:
    """Merge the states of two paths. Whatever differs becomes `mark`.

    Equal marks may stand for different values, as for $((N * 2)) and $((N * 3)). So a skipped
    command that decides between the paths is blamed for each unknown that one of them changed.
    """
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
            variable = _merge_variables(left, right, mark)
            if skipped_mark(mark):
                values = {key: blamed(text, mark) for key, text in variable.values.items()}
                variable = replace(variable, values=values)
            merged.scopes[depth][name] = variable
            if depth and (name in one) != (name in other):  # it may be local, or not
                outer = State(merged.scopes[:depth]).scope_of(name)
                outer[name] = outer.get(name, Variable()).forgotten(mark)
    for name, bodies in second.functions.items():
        if bodies != (others := first.functions.get(name, frozenset())):
            merged.functions[name] = frozenset(
                each._replace(chosen_by=mark_in(each.chosen_by, mark)) for each in bodies | others
            )
    if first.arguments is not second.arguments:
        words = merge_lists(first.arguments, second.arguments, mark)
        merged.arguments = [blamed(word, mark) for word in words]
    merged.options = first.options & second.options
    merged.unlisted = mark_in(first.unlisted, second.unlisted)
    merged.route = first.route.joined(second.route)
    if first.stdin != second.stdin:
        merged.stdin = skipped_mark(first.stdin or "", second.stdin or "", mark) or None
    if first.output is not None and second.output is not None:
        merged.output = _merge_contents(first.output, second.output, mark)
    if first.written is not second.written:
        absent = mark + LOOSE
        merged.written = {
            path: _merge_contents(
                first.written.get(path, absent), second.written.get(path, absent), mark
            )
            for path in (*first.written, *second.written)
        }
    if first.status != second.status or isinstance(first.status, str):
        both_failed = first.succeeded() is False and second.succeeded() is False
        cause = first.status if first.status == second.status else mark
        causes = (cause, mark, first.status, second.status)
        merged.status = FAILED if both_failed else mark_in(*map(str, causes))
    return merged


def _merge_contents(first: str, second: str, mark: str) -> str:
    return first if first is second else blamed(merge_text(first, second, mark), mark)


def _merge_variables(first: Variable, second: Variable, mark: str) -> Variable:
    if first == second:
        return first
    flags = first.flags | second.flags
    if (first.flags ^ second.flags) - {"x", "a"}:
        mark = mark_in(mark, *first.elements(), *second.elements())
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
                values[key] = (values[key] if mark_in(values[key]) else mark) + LOOSE
    if ("x" in first.flags) != ("x" in second.flags) and first.values and second.values:
        return Variable(values, flags).forgotten(mark)  # a child may see it, or not
    return Variable(values, flags)
