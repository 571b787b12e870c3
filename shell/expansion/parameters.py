"""Expand ${NAME} with its operators: defaults, lengths, slices and replacements."""

import re
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

from ..shell import Shell
from ..tokens import partition
from ..unknown import (
    LOOSE,
    OVERRIDE,
    UNKNOWN,
    Truth,
    blamed,
    is_filled,
    mark_in,
    merge_text,
    not_given,
    plain,
    unset_mark,
    unset_names,
)
from . import patterns
from .arithmetic import integer
from .variables import Assignment, assign, element, elements

_PARAMETER = re.compile(
    r"(?P<prefix>[#!](?=[\w@*]))?(?P<name>[A-Za-z_]\w*|\d+|[@*#?$!-])"
    r"(?:\[(?P<index>(?:[^\[\]]|\[[^\[\]]*\])*)\])?"
    r"(?P<operator>:?[-=+?]|##?|%%?|/[/#%]?|\^\^?|,,?|[:@]|\Z)(?P<operand>.*)",
    re.ASCII | re.DOTALL,
)


class Kind(Enum):
    """What may still happen to a piece of a word."""

    QUOTED = auto()
    WRITTEN = auto()  # it may be a pattern
    EXPANDED = auto()  # it may be a pattern, and is split at blanks
    BREAK = auto()  # between the elements of an array


class Chunk(NamedTuple):
    """A piece of an expanded word."""

    text: str
    kind: Kind


def joined(chunks: list[Chunk]) -> str:
    return "".join(chunk.text for chunk in chunks)


def as_pattern(chunks: list[Chunk]) -> str:
    special = re.compile(r"[\\*?\[\]()&]")
    texts = (special.sub(r"\\\g<0>", x.text) if x.kind is Kind.QUOTED else x.text for x in chunks)
    return plain("".join(texts))


class Parameter:
    """One ${...} expansion. `expand` takes a word, and whether it stands in double quotes."""

    def __init__(
        self, shell: Shell, expand: Callable[[str, bool], list[Chunk]], quoted: bool
    ) -> None:
        self.shell, self._expand, self.quoted = shell, expand, quoted
        self.causes: list[str] = []  # every text that went into the result
        self.kind = Kind.QUOTED if quoted else Kind.EXPANDED
        self.source = self.name = ""
        self.list_sign = ""  # @ or *, if a whole list is expanded
        self.index: str | None = None

    def chunks(self, source: str) -> list[Chunk]:
        found = self._expand_source(source)
        cause = mark_in(*self.causes)
        return [Chunk(blamed(text, cause), kind) for text, kind in found] if cause else found

    def expand(self, word: str, quoted: bool) -> list[Chunk]:
        found = self._expand(word, quoted)
        self.causes.append(joined(found))
        return found

    def _expand_source(self, source: str) -> list[Chunk]:
        self.source = source
        found = _PARAMETER.fullmatch(source)
        if not found or (found["prefix"] and found["operator"] == "@"):
            return self._chunks([self._unknown()])
        self._select(found["name"], found["index"])
        lists_keys = found["prefix"] == "!" and bool(self.list_sign)
        if found["prefix"] == "!" and not lists_keys:
            target = plain(element(self.shell, self.name, self.index) or "")
            inner = _PARAMETER.fullmatch(target)
            if not inner or inner["operator"] or inner["prefix"]:
                return self._chunks([(mark_in(target) or self._unknown()) + LOOSE])
            self._select(inner["name"], inner["index"])
        if self.list_sign:
            values = elements(self.shell, self.name, lists_keys)
        else:
            value = element(self.shell, self.name, self.index)
            values = [] if value is None else [value]
        operator, operand = found["operator"], found["operand"]
        if operator and not self.list_sign:
            self.causes += values
        if found["prefix"] == "#":
            return [Chunk(self._length(values), self.kind)]
        if operator and operator[-1] in "-=+?":
            return self._default_or_alternative(values, operator, operand)
        if operator == ":":
            values = self._sliced(values, operand)
        elif operator:
            values = [self._edited(value, operator, operand) for value in values]
        return self._chunks(values)

    def _select(self, name: str, index: str | None) -> None:
        self.name = name
        self.list_sign = next((each for each in (name, index) if each in ("@", "*")), "") or ""
        self.index = None if self.list_sign or index is None else self._text(index)

    def _text(self, word: str) -> str:
        return joined(self.expand(word, False))

    def _unknown(self) -> str:
        return self.shell.depends_on_command([f"${{{self.source}}}"], "the expansion")

    def _chunks(self, values: list[str]) -> list[Chunk]:
        if not (self.list_sign or values or self.shell.variable(self.name)):
            values = [unset_mark(self.name)]  # the user might have set it
        if not self.list_sign:
            return [Chunk(values[0] if values else "", self.kind)]
        separator = " "
        if self.list_sign == "*":
            separators = self.shell.state.text("IFS", " ")
            separator = mark_in(separators) or separators[:1]
        if self.list_sign == "*" and self.quoted:
            text = separator.join(values)
            if separator != " " and UNKNOWN not in text:
                text += mark_in(text)
            return [Chunk(text, self.kind)]
        between = Chunk(separator, Kind.BREAK)
        return [each for value in values for each in (between, Chunk(value, self.kind))][1:]

    def _length(self, values: list[str]) -> str:
        if self.list_sign:
            loose = [each for each in values if LOOSE in each]
            is_exact = UNKNOWN not in "".join(loose) and not any(map(OVERRIDE.match, loose))
            return str(len(values)) if is_exact else mark_in(*loose)
        text = plain("".join(values))
        return mark_in(text) or (str(len(text)) if text.isascii() else self._unknown())

    def _default_or_alternative(
        self, values: list[str], operator: str, operand: str
    ) -> list[Chunk]:
        is_set: Truth
        if operator[0] == ":":
            is_set = is_filled(" ".join(values))
        else:
            is_set = any(LOOSE not in each for each in values) or mark_in(*values) or False
        sign = operator[-1]
        if sign == "?":  # bash would stop here, so the user's real environment has the variable
            if is_set is False:
                values = [not_given([*unset_names("".join(values)), self.name][0])]
                if self.name.isidentifier() and not self.list_sign:
                    assign(self.shell, Assignment(self.name, values[0], self.index))
            return self._chunks(values)
        if is_set is (sign != "+"):
            return self._chunks(values) if is_set or self.list_sign else [Chunk("", self.kind)]
        before = self.shell.snapshot() if isinstance(is_set, str) else None
        other = [
            Chunk(text, self.kind if kind is Kind.WRITTEN else kind)
            for text, kind in self.expand(operand, self.quoted)
        ] or [Chunk("", self.kind)]
        if before:
            mark = str(is_set)
            self.shell.state = self.shell.merged(before, self.shell.state, mark)
            own = "" if sign == "+" else " ".join(values)
            if sign == "+" and self.source == f'{self.name}[@]+"${{{self.name}[@]}}"':
                return other  # the usual way to expand an array that may be empty
            if self.list_sign and sign == "-" and not operand:
                return self._chunks(values)
            other = [Chunk(merge_text(own, joined(other), mark), self.kind)]
        if sign == "=":
            assign(self.shell, Assignment(self.name, joined(other), self.index))
            return self._chunks([element(self.shell, self.name, self.index) or ""])
        return other

    def _sliced(self, values: list[str], operand: str) -> list[str]:
        first, second = partition(operand, ":")
        start = integer(self.shell, self._text(first))
        count = None if second is None else integer(self.shell, self._text(second))
        if isinstance(start, str) or isinstance(count, str):
            return [mark_in(str(start), str(count), *values) + LOOSE]
        if not self.list_sign:
            text = plain("".join(values))
            if not text.isascii() or mark_in(text):
                return [mark_in(text) or self._unknown()]
            end = None if count is None or start < -len(text) else count
            return [text[start:][:end] if start >= -len(text) else ""] if values else []
        if self.name in ("@", "*"):
            values = [self.shell.state.text("0"), *values]
        elif elements(self.shell, self.name, keys=True) != list(map(str, range(len(values)))):
            return [(mark_in(*values) or self._unknown()) + LOOSE]
        counted = values[:start] if start >= 0 and count is None else values
        if loose := [each for each in counted if LOOSE in each]:
            return [mark_in(*loose, *values) + LOOSE]
        return values[start:][:count] if start >= -len(values) else []

    def _edited(self, value: str, operator: str, operand: str) -> str:
        text = plain(value)
        if mark := mark_in(text):
            if "$" in operand or "`" in operand:
                self.expand(operand, False)  # so that the commands in it are recorded
            return mark + LOOSE if LOOSE in text else mark
        if operator == "@":
            operator, operand = {"U": ("^^", ""), "u": ("^", ""), "L": (",,", "")}.get(
                operand, ("@", operand)
            )
        if operator[0] in "^,@":
            if operand or operator == "@" or not text.isascii():
                return self._unknown()
            count = len(text) if operator[1:] else 1
            change = str.upper if operator[0] == "^" else str.lower
            return change(text[:count]) + text[count:] or value
        written, new = partition(operand, "/") if operator[0] == "/" else (operand, None)
        if operator == "//" and operand.startswith("/"):  # the pattern starts with a slash
            written, new = partition(operand[1:], "/")
            written = "/" + written
        pattern = as_pattern(self.expand(written, False))
        regex = patterns.compiled(self.shell, pattern)
        if isinstance(regex, str):
            return regex
        if operator[0] != "/":
            return patterns.trimmed(self.shell, text, regex, operator) if text else value
        new = self._text(new or "")
        if "&" in new:  # its meaning changed in bash 5.2
            return self._unknown()
        if not pattern and operator in ("/", "//"):
            return value
        return patterns.replaced(self.shell, text, regex, operator, new)
