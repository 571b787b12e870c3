"""Cut a script into words and operators, by bash's rules of quoting."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(?:\[(.*?)\])?(\+?)=(.*)", re.ASCII | re.DOTALL)

_BLANKS = re.compile(r"(?:[ \t]|\\\n)*(?:#[^\n]*)?")
_OPERATOR = re.compile(r";;&|;;|;&|&&|\|\||\|&|[\n;&|()]")
_REDIRECTION = re.compile(r"(?:\d{0,4}(?:<<<|<<-|<<|<>|<&|>&|>>|>\||[<>](?!\())|&>>?)")
_ORDINARY = re.compile(r"[^\\'\"`$\s;&|<>(){}\[\]/:,]+")
_SIMPLE_PARAMETER = re.compile(r"\$(?:[A-Za-z_]\w*|[\d@*#?$!-])", re.ASCII)
_ARRAY_START = re.compile(r"[A-Za-z_]\w*\+?=", re.ASCII)
_SIMPLE_QUOTES = {
    "'": re.compile(r"'[^']*'"),
    "`": re.compile(r"`(?:[^`\\]|\\.)*`", re.DOTALL),
    "$'": re.compile(r"\$'(?:[^'\\]|\\.)*'", re.DOTALL),
}
_TIMED = re.compile(r"(?:(?:[ \t]|\\\n)+(?:-p\b)?)+(?=[^\s;&|)#-])|(?=\()")
_OPENERS = ("if", "then", "elif", "else", "while", "until", "do", "{", "!")
_CLOSERS = ("fi", "done", "esac", "}")
_NAMERS = ("for", "select", "case", "function")


class ShellError(Exception):
    """A script that cannot be read. The cause is a predicate, such as "lacks a closing }"."""

    def __init__(self, cause: str, line: int = 0, fix: str = "check it with bash -n.") -> None:
        super().__init__(cause)
        self.cause, self.line, self.fix = cause, line, fix


@dataclass
class Redirection:
    """An operator such as `2>` and its word. A here-document's word is its body."""

    operator: str
    word: str
    is_literal: bool = False


@dataclass
class Token:
    """A word as it is written, a redirection, or an operator or keyword of the grammar."""

    text: str
    line: int
    is_word: bool = True
    redirections: list[Redirection] = field(default_factory=list)


def end_of(text: str, start: int, quoted: bool = False) -> int:
    """Where the quotation, expansion, escape or run of plain characters at `start` ends."""
    if run := _ORDINARY.match(text, start) or _SIMPLE_PARAMETER.match(text, start):
        return run.end()
    one, two = text[start], text[start : start + 2]
    if one == "\\":
        return start + len(two)
    for opening, pattern in _SIMPLE_QUOTES.items():
        if two.startswith(opening) and (opening == "`" or not quoted):
            if found := pattern.match(text, start):
                return found.end()
            raise ShellError(f"lacks a closing {opening[-1]}")
    if one == '"':
        return _after(text, start + 1, '"', quoted=True)
    if two in ("${", "$["):
        return _after(text, start + 2, "}" if two == "${" else "]")
    if two == "$(":
        if end := arithmetic_end(text, start + 1):
            return end
        return Scanner(text, start + 2).end_of_parentheses()
    return start + 1


def _after(text: str, position: int, closing: str, quoted: bool = False) -> int:
    while position < len(text):
        if text[position] == closing:
            return position + 1
        if text[position] + closing in ("()", "[]"):
            position = _after(text, position + 1, closing)
        else:
            position = end_of(text, position, quoted)
    raise ShellError(f"lacks a closing {closing}")


@lru_cache(maxsize=1024)  # without it, nested parentheses take exponential time
def arithmetic_end(text: str, start: int) -> int | None:
    """Find the end of `(( ... ))`. None if these are two subshells that open together."""
    if not text.startswith("((", start):
        return None
    end = _after(text, start + 2, ")")
    return end + 1 if text.startswith(")", end) else None


@lru_cache(maxsize=4096)
def pieces(text: str, quoted: bool = False) -> tuple[str, ...]:
    found, position = [], 0
    while position < len(text):
        end = end_of(text, position, quoted)
        found.append(text[position:end])
        position = end
    return tuple(found)


def partition(text: str, separator: str) -> tuple[str, str | None]:
    """Cut at the first separator outside quotations and expansions."""
    parts = pieces(text)
    if separator not in parts:
        return text, None
    at = parts.index(separator)
    return "".join(parts[:at]), "".join(parts[at + 1 :])


class Scanner:
    """A position in a script, from which it reads tokens."""

    def __init__(self, text: str, position: int = 0, line: int = 1) -> None:
        self.text, self.position, self.line = text, position, line
        self._counted = position
        self._documents: list[Redirection] = []

    def tokens(self) -> Iterator[Token]:
        """Yield the tokens. A word such as `if` is a keyword only where a command starts."""
        previous = earlier = Token("\n", self.line, is_word=False)
        while self._skip_blanks():
            after_closer = not previous.is_word and previous.text in (*_CLOSERS, ")")
            names = not previous.is_word and previous.text in _NAMERS
            starts = not (previous.is_word or names or previous.text == "in")
            token = self._token(may_be_compound=starts or names)
            if token.redirections and after_closer:
                previous.redirections += token.redirections
                continue
            if token.is_word and not token.redirections:
                is_keyword = starts and token.text in (*_OPENERS, *_CLOSERS, *_NAMERS)
                follows_name = not earlier.is_word and earlier.text in _NAMERS
                follows_name &= token.text in ("in", "do", "{")
                token.is_word = not (is_keyword or follows_name)
                if starts and token.text == "time" and self._take(_TIMED):
                    continue  # the keyword changes nothing about the command after it
            earlier, previous = previous, token
            yield token

    def end_of_parentheses(self) -> int:
        open_blocks = ["("]
        for token in self.tokens():
            if token.is_word:
                continue
            if token.text in ("(", "case"):
                open_blocks.append(token.text)
            elif (open_blocks[-1], token.text) in (("(", ")"), ("case", "esac")):
                open_blocks.pop()
            if not open_blocks:
                return self.position
        raise ShellError("lacks a closing )")

    def words(self) -> list[str]:
        """Read the remaining text as the elements of an array."""
        found = []
        while self._skip_blanks():
            if self.text[self.position] == "\n":
                self.position += 1
            else:
                found.append(self._word())
        return found

    def _take(self, pattern: re.Pattern[str]) -> str:
        found = pattern.match(self.text, self.position)
        self.position = found.end() if found else self.position
        return found[0] if found else ""

    def _skip_blanks(self) -> bool:
        self._take(_BLANKS)
        self.line += self.text.count("\n", self._counted, self.position)
        self._counted = self.position
        return self.position < len(self.text)

    def _token(self, may_be_compound: bool) -> Token:
        start, line = self.position, self.line
        if may_be_compound and (end := arithmetic_end(self.text, start)):
            self.position = end
        elif may_be_compound and re.match(r"\[\[\s", self.text[start : start + 3]):
            while self.text[self.position - 1 : self.position + 2].lstrip(" \t\n)") != "]]":
                if self.position >= len(self.text):
                    raise ShellError("lacks a closing ]]")
                self.position = end_of(self.text, self.position)
            self.position += 2
        elif operator := self._take(_REDIRECTION):
            self._take(_BLANKS)
            redirection = Redirection(operator, self._word())
            if operator.lstrip("0123456789") in ("<<", "<<-"):
                self._documents.append(redirection)
            return Token("", line, redirections=[redirection])
        elif operator := self._take(_OPERATOR):
            while operator == "\n" and self._documents:
                self._read_document(self._documents.pop(0))
            return Token(operator, line, is_word=False)
        else:
            return Token(self._word(), line)
        return Token(self.text[start : self.position], line)

    def _word(self) -> str:
        start, text = self.position, self.text
        while (at := self.position) < len(text):
            if text.startswith(("<(", ">("), at):
                self.position = Scanner(text, at + 2).end_of_parentheses()
            elif text[at] == "(" and _ARRAY_START.fullmatch(text, start, at):
                self.position = Scanner(text, at + 1).end_of_parentheses()
            elif text[at] == "(" and at > start and text[at - 1] in "?*+@!":
                self.position = _after(text, at + 1, ")")
            elif text[at] in " \t\n;&|<>()":
                break
            else:
                self.position = end_of(text, at)
        if self.position == start:
            raise ShellError("lacks a word")
        # Join a keyword or name that is split over lines.
        return re.sub(r"\A([\w=]*)\\\n", r"\1", text[start : self.position])

    def _read_document(self, document: Redirection) -> None:
        name = re.sub(r"""['"\\]""", "", document.word)
        tabs = r"\t*" if document.operator.endswith("-") else ""
        closing = re.compile(rf"^{tabs}{re.escape(name)}$\n?", re.MULTILINE)
        found = closing.search(self.text, self.position)
        body = self.text[self.position : found.start() if found else None]
        self.position = found.end() if found else len(self.text)
        document.is_literal = name != document.word
        document.word = re.sub(r"(?m)^\t+", "", body) if tabs else body
