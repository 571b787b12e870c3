"""Bash's arithmetic on 64-bit integers, some of which are unknown."""

import operator
import re
from collections.abc import Callable
from dataclasses import replace

from ..shell import Shell
from ..state import Variable
from ..unknown import LOOSE, MARK, mark_in, not_given, plain, unset_mark, unset_names

MAX_EXPRESSION_CHARACTERS = 4000

Number = int | str  # a mark, if it is unknown
_Thunk = Callable[[], Number]

_NAME = r"[A-Za-z_]\w*(?:\[[^\]]*\])?"
_TOKEN = re.compile(
    rf"\w*(?:{MARK.pattern}\w*)+|{_NAME}|\d[\w#]*|(?:<<|>>|[-+*/%&|^=!<>])=|\*\*|<<|>>|&&|\|\|"
    r"|(?<=[\w\]])(?:\+\+|--)(?!\s*[\w(])|(?:\+\+|--)(?=\s*(?:[A-Za-z_]|$))|\S",
    re.ASCII,
)
_ASSIGNED = re.compile(
    r"\b(\w+)(?:\[[^\]]{0,99}\])?\s*(?:[-+*/%&|^]?=(?!=)|<<=|>>=|\+\+|--)|(?:\+\+|--)\s*(\w+)"
)
_LEVELS = ["||", "&&", "|", "^", "&", "== !=", "< > <= >=", "<< >>", "+ -", "* / %", "**"]
_PRECEDENCE = {sign: level for level, signs in enumerate(_LEVELS) for sign in signs.split()}


def _quotient(left: int, right: int) -> int:
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


def _power(base: int, exponent: int) -> int:
    if exponent < 0:
        raise ValueError("bash has no negative exponents")
    return pow(base, exponent, 2**64)


BINARY: dict[str, Callable[[int, int], int]] = {
    "|": operator.or_,
    "^": operator.xor,
    "&": operator.and_,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
    "<=": operator.le,
    ">=": operator.ge,
    "<<": lambda left, right: left << (right & 63),
    ">>": lambda left, right: left >> (right & 63),
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _quotient,
    "%": lambda left, right: left - right * _quotient(left, right),
    "**": _power,
}
_UNARY = {"-": ("-", 0), "+": ("+", 0), "!": ("==", 0), "~": ("^", -1)}


def evaluate(shell: Shell, text: str) -> str:
    """Evaluate an expression to text, with the mark of the first unset variable that it read."""
    expression = _Expression(shell, unset_names(text), [])
    try:
        value = expression.value_of(text)
    except (ValueError, ArithmeticError, IndexError):
        names = expression.unset
        value = mark_in(text) or (not_given(names[0]) if names else "")
        value = mark_in(
            value or shell.depends_on_command([text], "the arithmetic"), *expression.loaded
        )
        for assigned in _ASSIGNED.findall(text[:MAX_EXPRESSION_CHARACTERS]):
            name = "".join(assigned)
            shell.state.put(name, (shell.state.get(name) or Variable()).forgotten(value))
    if isinstance(value, str):
        return value
    return str(value) + "".join(map(unset_mark, expression.unset[:1]))


def integer(shell: Shell, text: str) -> Number:
    value = evaluate(shell, text)
    return mark_in(value) or int(plain(value))


def _apply(sign: str, left: Number, right: Number) -> Number:
    if isinstance(left, str) or isinstance(right, str):
        return mark_in(str(left), str(right))
    return (BINARY[sign](left, right) + 2**63) % 2**64 - 2**63


def _literal(token: str) -> int:
    base, _, digits = token.rpartition("#")
    if not digits.isalnum():
        raise ValueError(token)
    if base:
        return int(digits, int(base))
    return int(digits, 16 if digits[:2].lower() == "0x" else 8 if digits[0] == "0" else 10)


class _Expression:
    """Parses into functions that run later, so that a branch which bash skips has no effect."""

    def __init__(self, shell: Shell, unset: list[str], loaded: list[str], depth: int = 0) -> None:
        self.shell, self.unset, self.depth = shell, unset, depth
        self.loaded = loaded  # the texts of the variables that it read
        self.tokens: list[str] = []  # the next one is last
        self.condition_mark = ""  # set while it is unknown whether this part is evaluated

    def value_of(self, text: str) -> Number:
        text = plain(text).replace(LOOSE, mark_in(text))
        if len(MARK.sub("?", text)) > MAX_EXPRESSION_CHARACTERS or self.depth > 8:
            raise ValueError("too large")
        self.tokens = _TOKEN.findall(text)[::-1]
        self.shell.spend(len(self.tokens) / 10)
        thunk = self._list() if self.tokens else lambda: 0
        if self.tokens:
            raise ValueError(self.tokens[-1])
        return thunk()

    def _inner(self, text: str) -> Number:
        return _Expression(self.shell, self.unset, self.loaded, self.depth + 1).value_of(text)

    def _take(self, *signs: str) -> str:
        return self.tokens.pop() if self.tokens and self.tokens[-1] in signs else ""

    def _expect(self, sign: str) -> None:
        if not self._take(sign):
            raise ValueError(sign)

    def _list(self) -> _Thunk:
        thunks = [self._assignment()]
        while self._take(","):
            thunks.append(self._assignment())
        return lambda: [thunk() for thunk in thunks][-1]

    def _assignment(self) -> _Thunk:
        sign = "".join(self.tokens[-2:-1])
        if sign.endswith("=") and sign not in _PRECEDENCE:
            name, sign, value = self.tokens.pop(), self.tokens.pop()[:-1], self._assignment()
            if not sign:
                return lambda: self._store(name, value())
            return lambda: self._store(name, _apply(sign, self._load(name), value()))
        condition = self._binary(0)
        if not self._take("?"):
            return condition
        yes = self._list()
        self._expect(":")
        no = self._assignment()
        return lambda: self._choose(condition(), yes, no)

    def _choose(self, condition: Number, yes: _Thunk, no: _Thunk) -> Number:
        if isinstance(condition, int):
            return yes() if condition else no()
        before, self.condition_mark = self.condition_mark, mark_in(condition, self.condition_mark)
        one, other = yes(), no()
        self.condition_mark = before
        if one == other and isinstance(one, int):
            return one
        return mark_in(condition, str(one), str(other))

    def _binary(self, lowest: int) -> _Thunk:
        left = self._unary()
        while self.tokens and _PRECEDENCE.get(self.tokens[-1], -1) >= lowest:
            sign = self.tokens.pop()
            level = _PRECEDENCE[sign] if sign == "**" else _PRECEDENCE[sign] + 1  # ** binds right
            left = self._combined(sign, left, self._binary(level))
        return left

    def _combined(self, sign: str, left: _Thunk, right: _Thunk) -> _Thunk:
        if sign == "&&":
            return lambda: self._choose(left(), lambda: _apply("!=", right(), 0), lambda: 0)
        if sign == "||":
            return lambda: self._choose(left(), lambda: 1, lambda: _apply("!=", right(), 0))
        return lambda: _apply(sign, left(), right())

    def _unary(self) -> _Thunk:
        token = self.tokens.pop()
        if token in _UNARY:
            operand = self._unary()
            return lambda: _apply(*_UNARY[token], operand())
        if token in ("++", "--"):
            name = self.tokens.pop()
            return lambda: self._store(name, _apply(token[0], self._load(name), 1))
        if token == "(":
            inner = self._list()
            self._expect(")")
            return inner
        if mark_in(token) or token[0].isdigit():
            return lambda: mark_in(token) or _apply("+", _literal(token), 0)
        step = self._take("++", "--")

        def load() -> Number:
            value = self._load(token)
            if step:
                self._store(token, _apply(step[0], value, 1))
            return value

        return load

    def _element(self, token: str) -> tuple[str, Variable, int | str]:
        if not re.fullmatch(_NAME, token, re.ASCII):
            raise ValueError(token)
        name, _, index = token.removesuffix("]").partition("[")
        variable = self.shell.variable(name) or Variable()
        key = index if "A" in variable.flags else self._inner(index) if index else 0
        if mark_in(str(key)) or str(key).startswith("-"):
            raise ValueError(token)
        return name, variable, key

    def _load(self, token: str) -> Number:
        name, variable, key = self._element(token)
        text = variable.values.get(key, "")
        self.unset += unset_names(text) if self.shell.variable(name) else [name]
        self.loaded.append(text)
        return mark_in(variable.index_mark(), text) or self._inner(text)

    def _store(self, token: str, value: Number) -> Number:
        name, variable, key = self._element(token)
        mark = self.condition_mark or (variable.is_array and variable.index_mark())
        flags = variable.flags | ({"a"} if key and not variable.is_array else set())
        changed = replace(variable, values=variable.values | {key: str(value)}, flags=flags)
        if "r" not in flags:
            self.shell.state.put(name, changed.forgotten(mark) if mark else changed)
        return value
