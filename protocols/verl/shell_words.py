"""Expand shell words as bash would, without running anything.

Whatever only running could tell, such as a command's output, becomes the character UNKNOWN.
"""

import ast
import operator
import re
from collections.abc import Callable

UNKNOWN = "\0"
_SPLIT = "\1"  # between the fields of one word
_MAX_EXPANDED_CHARACTERS = 2**24

_NAME = re.compile(r"[A-Za-z_]\w*|[\d@*#?$!-]", re.ASCII)
_BRACED = re.compile(r"([A-Za-z_]\w*|\d+|[@*])(?:\[([@*]|\d{1,6})\])?(\}|:?[-=+?])", re.ASCII)
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda left, right: int(left / right),
    ast.Mod: lambda left, right: left - right * int(left / right),
}


class ShellError(Exception):
    """The text is not a script that bash would read."""


class WordReader:
    """A position in a script, from which it reads and expands one word at a time."""

    def __init__(self, text: str, variables: dict[str, list[str]]) -> None:
        self.text = text
        self.position = 0
        self.variables = variables  # a scalar is an array of one
        self._expanded_characters = 0

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Step over `pattern` if it comes next."""
        if found := pattern.match(self.text, self.position):
            self.position = found.end()
        return found

    def fields(self) -> list[str]:
        """The next word as arguments: none, one or several."""
        return [each for each in self._read(" \t\n;&|<>()", split=True).split(_SPLIT) if each]

    def value(self) -> str:
        """The next word as the right side of an assignment."""
        return self._read(" \t\n;&|<>()", split=False).replace(_SPLIT, " ")

    def _read(self, stops: str, split: bool, quoted: bool = False) -> str:
        parts = []
        while self.position < len(self.text) and self.text[self.position] not in stops:
            character = self._take()
            if character == "\\":
                escaped = self._take()
                keeps_backslash = quoted and escaped not in '$`"\\'
                parts.append("" if escaped == "\n" else "\\" * keeps_backslash + escaped)
            elif character == "'" and not quoted:
                parts.append(self._up_to("'"))
            elif character == '"':
                parts.append(self._read('"', split=False, quoted=True))
                self._up_to('"')
            elif character == "`":
                self._up_to("`")
                parts.append(UNKNOWN)
            elif character == "$":
                parts.append(self._expansion(split, quoted))
            else:
                parts.append(character)
        return "".join(parts)

    def _take(self) -> str:
        character = self.text[self.position : self.position + 1]
        self.position += len(character)
        return character

    def _up_to(self, closing: str) -> str:
        end = self.text.find(closing, self.position)
        if end < 0:
            raise ShellError(f"lacks a closing {closing}")
        text, self.position = self.text[self.position : end], end + 1
        return text

    def _expansion(self, split: bool, quoted: bool) -> str:
        if self.text.startswith("(", self.position):
            self.position += 1
            inner = self._parenthesised()
            return self._arithmetic(inner) if inner.startswith("(") else UNKNOWN
        if self.text.startswith("{", self.position):
            self.position += 1
            return self._braced(split, quoted)
        name = self.match(_NAME)
        return self._joined(self._lookup(name[0], None), split) if name else "$"

    def _parenthesised(self) -> str:
        """Up to the matching parenthesis, with variables expanded."""
        text = self._read("()", split=False)
        while (bracket := self._take()) == "(":
            text += f"({self._parenthesised()})" + self._read("()", split=False)
        if not bracket:
            raise ShellError("lacks a closing )")
        return text

    def _braced(self, split: bool, quoted: bool) -> str:
        head = self.match(_BRACED)
        if head and head[3] == "}":
            return self._joined(self._lookup(head[1], head[2]), split)
        word = self._read("}", split, quoted)
        self._up_to("}")
        if not head:
            return UNKNOWN  # a pattern, a length or a slice
        name, index, test = head.groups()
        values = self._lookup(name, index)
        is_set = any(values) if test.startswith(":") else bool(values)
        if test.endswith("+"):
            return word if is_set else ""
        if is_set or test.endswith("?"):
            return self._joined(values, split)
        if test.endswith("="):
            self.variables[name] = [word.replace(_SPLIT, " ")]
        return word

    def _lookup(self, name: str, index: str | None) -> list[str]:
        if name in "#?$!-":
            return [UNKNOWN]
        values = self.variables.get(name, [])
        return values if index in ("@", "*") else values[int(index or 0) :][:1]

    def _joined(self, values: list[str], split: bool) -> str:
        text = _SPLIT.join(values)
        self._expanded_characters += len(text)
        if self._expanded_characters > _MAX_EXPANDED_CHARACTERS:
            raise ShellError(f"expands to more than {_MAX_EXPANDED_CHARACTERS >> 20} MiB")
        return re.sub(r"[ \t\n]+", _SPLIT, text) if split else text

    def _arithmetic(self, expression: str) -> str:
        numeric = re.sub(r"\b[A-Za-z_]\w*", lambda name: self._number(name[0]), expression)
        if len(numeric) > 1000 or not re.fullmatch(r"[0-9\s()*/%+-]*", numeric):
            return UNKNOWN
        try:
            return str(_evaluate(ast.parse(numeric, mode="eval").body))
        except (SyntaxError, ValueError, ArithmeticError):
            return UNKNOWN

    def _number(self, name: str) -> str:
        value = "".join(self._lookup(name, None)) or "0"
        return value if re.fullmatch(r"-?\d{1,18}", value) else "?"


def _evaluate(node: ast.expr) -> int:
    if isinstance(node, ast.Constant) and type(node.value) is int:
        return node.value
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return -_evaluate(node.operand)
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        return _OPERATORS[type(node.op)](_evaluate(node.left), _evaluate(node.right))
    raise ValueError("not integer arithmetic")
